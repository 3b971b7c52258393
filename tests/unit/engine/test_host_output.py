"""`project(out=...)` with a NumPy array."""

import sys

import numpy as np
import pytest

import persist
from persist.engine import fast_path
from tests.support.oracle import compute_expected_projections, make_particles, make_scaling_bank


@pytest.mark.parametrize("has_fast_path", [True, False])
def test_result_is_written_to_out_and_nowhere_else(execution_path, dtype, has_fast_path, monkeypatch):
    monkeypatch.setattr(fast_path, "FORCE_PYTHON_PATH", not has_fast_path)
    with persist.Engine(make_scaling_bank(101), execution_path, dtype, buffer_bytes=1 << 20) as engine:
        counts = [1, 1, 0, 7, 7, 300, 5000]
        for first, count in enumerate(counts):
            particles = make_particles(first, count, dtype)
            memory = np.full((count + 2, 101, 3), -1, dtype)
            out = memory[1:-1]
            assert engine.project(particles, out=out) is out
            assert np.array_equal(out, compute_expected_projections(particles, 101))
            assert (memory[[0, -1]] == -1).all()
        assert engine.stats()["particles"] == sum(counts)


def test_single_particle_list_subclass_and_copy_argument(execution_path, tmp_path):
    out = np.memmap(tmp_path / "out", "float64", "w+", shape=(4, 3))
    with persist.Engine(make_scaling_bank(4), execution_path) as engine:
        assert engine.project([1, 2, 3], out=out) is out
        assert out[3].tolist() == [4, 8, 12]
        plain = np.zeros((4, 3))
        assert engine.project(np.ones(3), False, out=plain) is plain
        assert engine.project(np.full(3, 2.0), out=plain, copy=False) is plain
        assert plain[3].tolist() == [8, 8, 8]
        assert engine.project(np.ones(3), out=None)[3].tolist() == [4, 4, 4]
        with pytest.raises(TypeError):
            engine.project(np.ones(3), True, plain)


def test_valid_out_takes_fast_path_and_keeps_its_reference_count(execution_path, monkeypatch):
    particles = make_particles(0, 2)
    out = np.empty((2, 4, 3))
    with persist.Engine(make_scaling_bank(4), execution_path) as engine:
        engine.project(particles, out=out)
        monkeypatch.setattr("persist.engine.engine.validate_host_output", None)
        reference_count = sys.getrefcount(out)
        engine.project(particles, out=out)
        assert sys.getrefcount(out) == reference_count


def test_invalid_out_is_refused_and_unchanged(execution_path):
    particles = make_particles(1, 2)
    read_only = np.zeros((2, 4, 3))
    read_only.flags.writeable = False
    with persist.Engine(make_scaling_bank(4), execution_path) as engine:
        borrowed = engine.project(np.zeros((2, 3)), copy=False)  # also enables the fast path
        for out, message in [
            (np.zeros((3, 4, 3)), r"shape \(2, 4, 3\), not \(3, 4, 3\)"),
            (np.zeros((2, 12)), "shape"),
            (np.zeros((2, 4, 3), "f4"), "dtype float64, not float32"),
            (np.zeros((2, 4, 3), ">f8"), "dtype"),
            (np.zeros((2, 8, 3))[:, ::2], "strides"),
            (np.zeros((2, 4, 3), order="F"), "C-contiguous"),
            (np.zeros(193, "u1")[1:].view("f8").reshape(2, 4, 3), "aligned"),
            (read_only, "read-only"),
            (borrowed, "borrowed"),
            (np.ma.zeros((2, 4, 3)), "not MaskedArray"),
            ([0], "not list"),
        ]:
            with pytest.raises(persist.InputError, match=f"^out .*{message}"):
                engine.project(particles, out=out)
            assert not np.any(out)
        out = np.zeros((2, 4, 3))
        for overlapping in out[0, :2], out[::-1, 3], out[1, 2:]:
            with pytest.raises(persist.InputError, match="out overlaps particles"):
                engine.project(overlapping, out=out)
        assert engine.stats()["particles"] == 2
