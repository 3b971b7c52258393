"""Without a GPU: the kernels assemble, and in an emulator their source matches the CPU backend."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

from persist.gpu.compiler import assemble_ptx
from persist.motion import Scorer
from persist.motion.backends.gpu_compiler import (
    compile_contrast_ptx,
    compile_scoring_ptx,
    compile_sorting_ptx,
)
from persist.motion.backends.gpu_layout import ContrastArguments, ScoringArguments, SortingArguments
from tests.support.gpu_emulator import install_emulator
from tests.support.motion import (
    TIME_STEP_US,
    assert_contrasts_match_cpu,
    generate_layouts,
    make_edge_case_bank,
    make_random_events,
)

dispatcher = pytest.importorskip("numba.cuda.dispatcher")
pytest.importorskip("cuda.bindings.nvjitlink")


@pytest.fixture(params=[(7, 5), (9, 0), (12, 0)], ids=str)
def capability(request, monkeypatch):
    device = SimpleNamespace(compute_capability=request.param)
    monkeypatch.setattr(dispatcher, "get_current_device", lambda: device)
    return request.param


@pytest.fixture
def emulator(monkeypatch):
    install_emulator(monkeypatch)


def assert_assembles(ptx, record_type, capability):
    assert assemble_ptx(ptx, capability).startswith(b"\x7fELF")
    assert ".local" not in ptx
    assert ".ftz" not in ptx
    # The launcher passes each field of the record as a separate 64-bit parameter.
    entry_parameters = re.search(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL)[1]
    assert re.findall(r"\.param \.[buf](\d+)", entry_parameters) == ["64"] * len(record_type._fields)


@pytest.mark.slow
def test_contrast_kernel_assembles(capability):
    assert_assembles(compile_contrast_ptx(capability), ContrastArguments, capability)


@pytest.mark.slow
@pytest.mark.parametrize(("is_bilinear", "has_polarity"), [(False, False), (True, True)])
def test_kernels_assemble(capability, is_bilinear, has_polarity):
    scoring_ptx = compile_scoring_ptx(is_bilinear, has_polarity, capability)
    sorting_ptx = compile_sorting_ptx(not is_bilinear, has_polarity, capability)
    assert_assembles(scoring_ptx, ScoringArguments, capability)
    assert_assembles(sorting_ptx, SortingArguments, capability)
    assert "atom.shared" in scoring_ptx
    assert "atom.global" not in scoring_ptx


def assert_scores_match(actual, expected):
    for name, value in vars(expected).items():
        assert getattr(actual, name) == (None if value is None else pytest.approx(value, rel=1e-12)), name


@pytest.mark.parametrize(
    ("voting", "polarity", "hot_pixels"),
    [
        ("nearest", False, "filter"),
        ("nearest", True, "mask"),
        ("bilinear", False, "keep"),
        ("bilinear", True, "filter"),
    ],
)
def test_emulated_kernels_match_cpu(emulator, rng, voting, polarity, hot_pixels):
    sensor = (21, 19)
    bank = make_edge_case_bank(rng, 14)
    bank[8:, :2, 2] /= 8
    if hot_pixels == "mask":
        hot_pixels = rng.random(sensor[::-1]) < 0.2
    options = {"hot_pixels": hot_pixels, "voting": voting, "polarity": polarity}
    with Scorer(bank, sensor, "gpu", **options) as gpu, Scorer(bank, sensor, "cpu", **options) as cpu:
        for count in (30, 250, 0, 1, 20):
            events = make_random_events(rng, count, (22, 20))
            events[["x", "y"]][:20] = (3, 4)  # a hot pixel
            events["t"][:1] = 5 - TIME_STEP_US  # which has the earliest event
            assert_scores_match(gpu.score(events, image=True), cpu.score(events, image=True))
            assert_scores_match(gpu.rescore(bank[9], image=True), cpu.rescore(bank[9], image=True))


@pytest.mark.slow
def test_emulated_kernels_read_every_layout(emulator, rng):
    sensor = (9, 7)
    events = make_random_events(rng, 30, sensor)
    bank = make_edge_case_bank(rng, 14)[8:10]
    with Scorer(bank, sensor, "gpu") as gpu, Scorer(bank, sensor, "cpu") as cpu:
        for layout in generate_layouts(events):
            actual = gpu.score(layout, image=True)
            expected = cpu.score(layout, image=True)
            assert actual.left_out == expected.left_out, layout.dtype
            assert np.array_equal(actual.scores, expected.scores), layout.dtype
            assert np.array_equal(actual.image, expected.image), layout.dtype


@pytest.mark.parametrize(
    ("model", "has_camera", "polarity"), [("translation", False, True), ("rotation", True, False)]
)
def test_emulated_contrast_kernel_matches_cpu(emulator, rng, model, has_camera, polarity):
    assert_contrasts_match_cpu(rng, (13, 9), (40, 130), model, has_camera, polarity)
