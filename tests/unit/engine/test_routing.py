"""The backend "auto" on a machine with a GPU, which the CPU emulates."""

from unittest.mock import Mock

import numpy as np
import pytest

import persist
from persist.compute import backends
from persist.compute.calibration import UNLIMITED
from persist.compute.cpu_jobs import BANK_ROWS
from persist.engine import routing
from tests.support.oracle import compute_expected_projections, make_particles, make_scaling_bank

MATRIX_COUNT = 100
ROW_BYTES = 24 * MATRIX_COUNT
BANK = make_scaling_bank(MATRIX_COUNT)
NEVER = [UNLIMITED, UNLIMITED]
LONG_GAP_NS = 10**12


@pytest.fixture(autouse=True)
def emulated_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("persist.compute.backends.cpu.EMULATED_BACKEND", "gpu")
    monkeypatch.setattr(backends, "describe_gpu", lambda: "Emulated GPU")
    monkeypatch.setattr(backends, "select_backend", lambda _, __, start_on_cpu: (start_on_cpu(), "emulated"))


def make_range(start_rows, end_rows):
    return [(row_count + BANK_ROWS) * ROW_BYTES for row_count in (start_rows, end_rows)]


def install_measurement(monkeypatch, measurement):
    measure = Mock(return_value=measurement)
    monkeypatch.setattr(routing, "measure_routes", measure)
    return measure


def uses_gpu(engine, count, **options):
    """Also checks the result. Only particles for the GPU advance the ring."""
    position = engine._ring.head_position
    particles = make_particles(position, count)
    expected = compute_expected_projections(particles, engine.matrices)
    assert np.array_equal(engine.project(particles, **options), expected)
    return engine._ring.head_position > position


def test_gpu_takes_the_range_measured_for_the_kind_of_result(monkeypatch):
    install_measurement(monkeypatch, [0, *make_range(2, 5), *NEVER, *make_range(10, 2000), *NEVER])
    with persist.Engine(BANK) as engine:
        counts = (1, 2, 3, 5, 6, 10, 11, 500, 2000, 2001, 20_000)
        assert [count for count in counts if uses_gpu(engine, count)] == [11, 500, 2000]
        assert [count for count in counts[:-1] if uses_gpu(engine, count, copy=False)] == [3, 5]
        assert not uses_gpu(engine, 500, out=np.empty((500, MATRIX_COUNT, 3)))
        assert engine.stats()["cpu_particles"] == 2
        engine.set_bank(make_scaling_bank(10 * MATRIX_COUNT))
        assert [count for count in (1, 197, 198) if uses_gpu(engine, count)] == [1, 197]


@pytest.mark.parametrize("gpu_range", [NEVER, [0, UNLIMITED]])
def test_bank_whose_row_exceeds_the_copy_limit_is_routed(monkeypatch, gpu_range):
    install_measurement(monkeypatch, [0, 0, UNLIMITED, *NEVER, *gpu_range, *NEVER])
    with persist.Engine(make_scaling_bank(5000)) as engine:
        assert {uses_gpu(engine, count) for count in (1, 1, 3, 30, 1)} == {gpu_range != NEVER}


def test_route_follows_the_recent_gaps_between_calls(monkeypatch):
    install_measurement(monkeypatch, [LONG_GAP_NS, *NEVER, *NEVER, *make_range(10, 100), *NEVER])
    with persist.Engine(BANK) as engine:
        routes = [uses_gpu(engine, 50) for _ in range(12)]
        assert routes == [True] * 4 + [False] * 8
        engine._router.words[routing.MAX_FREQUENT_GAP_NS] = 0
        assert [uses_gpu(engine, 50) for _ in range(5)] == [False] * 3 + [True] * 2


@pytest.mark.parametrize("end_bytes", [UNLIMITED, 1 << 20])
def test_stream_uses_the_gpu_only_if_it_is_faster_for_large_blocks(monkeypatch, end_bytes):
    install_measurement(monkeypatch, [0, *NEVER, 10 * ROW_BYTES, end_bytes, *NEVER, *NEVER])
    particles = make_particles(0, 30_000)
    with persist.Engine(BANK) as engine:
        position = engine._ring.head_position
        actual = np.concatenate(list(engine.stream([particles[:1], particles[1:]])))
        assert np.array_equal(actual, compute_expected_projections(particles, MATRIX_COUNT))
        assert (engine._ring.head_position > position) == (end_bytes == UNLIMITED)


def test_measurement_is_cached_for_each_dtype_and_size_class(monkeypatch):
    measure = install_measurement(monkeypatch, [0, *NEVER * 4])
    for matrix_count, dtype, expected_count in [
        (100, "f8", 1),
        (110, "f8", 1),
        (200, "f4", 2),
        (900, "f8", 3),
    ]:
        persist.Engine(make_scaling_bank(matrix_count), dtype=dtype).close()
        assert measure.call_count == expected_count


def test_failed_measurement_leaves_every_call_to_the_gpu(monkeypatch):
    monkeypatch.setattr(routing, "measure_routes", Mock(side_effect=persist.InputError("out of memory")))
    with persist.Engine(BANK) as engine:
        assert uses_gpu(engine, 1)


def test_real_measurement_does_not_affect_the_engine(monkeypatch):
    monkeypatch.setattr(routing, "MAX_MEASURED_BYTES", 1 << 18)
    with persist.Engine(BANK, t0="first", buffer_bytes=1 << 16) as engine:
        stats = engine.stats()
        assert (stats["particles"], stats["t0"]) == (0, None)
        assert stats["cpu_particles"] >= routing.MIN_MEASURED_BYTES // ROW_BYTES - 1
