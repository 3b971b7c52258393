"""The reductions as values, and what an engine accepts, refuses and bounds."""

import copy
import dataclasses
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

from persist import Closed, Engine, InputError
from persist.reductions import Gate, Histogram, Nearest
from tests.support import reduction_oracle as oracle
from tests.support.services import wait_until

UNIT_RANGE = [(0, 1), (0, 1)]


def test_import_loads_no_compiler():
    script = "import sys, persist.reductions; sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_reductions_are_immutable_values():
    offsets = np.ones((2, 3))
    nearest = Nearest(np.int64(3), offsets=offsets)
    offsets[:] = 2
    equal_values = {
        nearest,
        Nearest(3, offsets=[[1] * 3] * 2),
        pickle.loads(pickle.dumps(nearest)),
        copy.copy(nearest),
    }
    assert len(equal_values) == 1
    assert nearest not in (Nearest(3, offsets=offsets), Nearest(3), Gate(0, 1))
    with pytest.raises(dataclasses.FrozenInstanceError):
        nearest.k = 4
    with pytest.raises(ValueError, match="read-only"):
        nearest.offsets[0] = 0


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: Nearest(17), "k must"),
        (lambda: Nearest(1.5), "k must"),
        (lambda: Nearest(axis_weights=(1, -1, 1)), "axis_weights"),
        (lambda: Nearest(axis_weights=(1, 1)), "axis_weights"),
        (lambda: Nearest(offsets=np.ones((4, 2))), "offsets must have shape"),
        (lambda: Nearest(offsets=[0, np.nan, 0]), "offsets must be finite"),
        (lambda: Gate(1, 0), "must not exceed"),
        (lambda: Gate(np.nan, 0), "NaN"),
        (lambda: Gate("0", 1), "lower must hold real numbers"),
        (lambda: Histogram(0, UNIT_RANGE), "bins must"),
        (lambda: Histogram((2, 2, 2), UNIT_RANGE), "one count for each"),
        (lambda: Histogram(2**20, UNIT_RANGE), "more than"),
        (lambda: Histogram(2, (0, 1)), "one .lower, upper. pair"),
        (lambda: Histogram(2, [(0, 1), (1, 1)]), "range must be finite"),
        (lambda: Histogram(2, UNIT_RANGE, axes=(1, 1)), "axes must"),
        (lambda: Histogram(2, UNIT_RANGE, window_size=0), "window_size"),
        (lambda: Histogram(2, UNIT_RANGE, window_duration=np.nan), "window_duration"),
        (lambda: Histogram(2, UNIT_RANGE, score="variance"), "score must"),
    ],
)
def test_invalid_parameter_is_named(create, message):
    with pytest.raises(InputError, match=message):
        create()


@pytest.mark.parametrize(
    ("reduction", "message"),
    [
        ("nearest", "reduction must be one of"),
        (Nearest(offsets=np.ones((2, 3))), "offsets has 2 rows"),
        (Nearest(offsets=[1e300, 0, 0]), "too large for dtype float32"),
        (Histogram(1000, (1e9, 1e9 + 1), axes=2), "cannot tell 1,000 bins apart"),
        (Histogram(2**14, UNIT_RANGE), "the histograms"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_reduction_is_refused(backend, reduction, message):
    with pytest.raises(InputError, match=message):
        Engine(np.tile(np.eye(3), (4096, 1, 1)), backend, "float32", reduction=reduction)


def test_methods_name_the_reduction_that_they_need():
    with Engine(np.eye(3), "cpu") as engine, pytest.raises(InputError, match="no reduction"):
        engine.reduce([1, 2, 3])
    with Engine(np.eye(3), "cpu", reduction=Nearest()) as engine:
        for call in (engine.get_counts, engine.close_window, lambda: engine.reduce([1, 2, 3], [1])):
            with pytest.raises(InputError, match="for a Histogram"):
                call()


def test_input_is_converted_as_for_project(backend):
    records = np.array([(1, 2, 10**18 + 3)] * 2, [("x", "u2"), ("y", "u2"), ("t", "i8")])
    with Engine(np.eye(3), backend, "float32", t0=10**18, reduction=Gate(-9, 9)) as engine:
        for particles in (records, records, records[::-1], [[1, 2, 10**18 + 3]] * 2):
            assert engine.reduce(particles).projections.tolist() == [[1, 2, 3]] * 2
        assert engine.project(records).tolist() == [[[1, 2, 3]]] * 2


def test_bank_swap(backend, rng):
    reduction = Nearest(2, offsets=(1, 2, 3))
    with Engine(np.eye(3), backend, reduction=reduction) as engine:
        for matrix_count in (3000, 3000, 5, 3000):
            bank, particles, _ = oracle.make_integer_case(rng, 40, matrix_count)
            engine.set_bank(bank)
            expected, _ = oracle.find_nearest(reduction, oracle.compute_q(reduction, bank, particles))
            np.testing.assert_array_equal([engine.reduce(row).indices[0] for row in particles], expected)


def test_bank_that_does_not_fit_the_offsets_is_refused():
    with Engine(np.eye(3), "cpu", reduction=Nearest(offsets=[[1, 0, 0]])) as engine:
        with pytest.raises(InputError, match="offsets has 1 rows"):
            engine.set_bank(np.ones((2, 3, 3)))
        assert engine.reduce([1, 0, 0]).squared_distances.tolist() == [[4]]
        assert engine.matrices == 1


@pytest.mark.parametrize(
    "reduction",
    [Nearest(5), Gate(-30, 30), Histogram(4, [(-9, 9)] * 2, window_size=7)],
    ids=["nearest", "gate", "histogram"],
)
def test_reduce_prefix_streams_a_bounded_result(backend, rng, reduction):
    bank, particles, _ = oracle.make_integer_case(rng, 3000, 50)

    def flatten(result, first=0):
        if isinstance(reduction, Histogram):
            return np.array([window.scores for window in result.windows]).ravel()
        return (
            result.indices.ravel() if isinstance(reduction, Nearest) else result[1] + 50 * (result[0] + first)
        )

    with Engine(bank, backend, reduction=reduction) as engine:
        expected = flatten(engine.reduce(particles))
    parts = []
    first = 0
    with Engine(bank, backend, reduction=reduction) as engine:
        while first < len(particles):
            count, result = engine.reduce_prefix(particles[first:], 20_000)
            parts.append(flatten(result, first))
            assert count > 0
            assert parts[-1].nbytes <= 20_000
            first += count
    assert len(parts) > 5
    np.testing.assert_array_equal(np.concatenate(parts), expected)


def test_hits_beyond_memory_are_refused(monkeypatch):
    with Engine(np.ones((1000, 3, 3)), "cpu", reduction=Gate(-np.inf, np.inf)) as engine:
        monkeypatch.setattr("persist.system.memory.get_available_memory", lambda: 50 << 20)
        with pytest.raises(InputError, match="the gate's hits"):
            engine.reduce(np.ones((10_000, 3)))
        assert len(engine.reduce(np.ones(3)).matrix_indices) == 1000


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_closed_or_inherited_engine_refuses(backend):
    particle = np.ones(3)
    with Engine(np.eye(3), backend, reduction=Nearest()) as engine:
        engine.reduce(particle)
        if (pid := os.fork()) == 0:
            try:
                engine.reduce(particle)
            finally:
                os._exit(0 if sys.exc_info()[0] is Closed else 1)
        assert os.waitpid(pid, 0)[1] == 0
        assert engine.reduce(particle).squared_distances.item() == 3
    with pytest.raises(Closed):
        engine.reduce(particle)


@pytest.mark.parametrize(
    "reduction", [Nearest(), Gate(0, 2), Histogram(2, [(0, 2)] * 2)], ids=["nearest", "gate", "histogram"]
)
def test_small_jobs_need_no_launch_and_wake_a_parked_kernel(gpu, monkeypatch, reduction):
    monkeypatch.setattr("persist.compute.backends.resident.PARK_SECONDS", 0.05)
    particle = np.ones(3)
    with Engine(np.tile(np.eye(3), (2000, 1, 1)), "gpu", reduction=reduction) as engine:
        for _ in range(3):
            wait_until(lambda: engine.stats()["parked"])
            for _ in range(300):
                result = engine.reduce(particle)
        assert engine.stats()["particles"] == 900
        assert engine.stats()["launches"] < 300
    if isinstance(reduction, Histogram):
        assert result.best_score == 900**2
    else:
        assert result[1].size == (1 if isinstance(reduction, Nearest) else 2000)


def test_large_batch_parks_the_resident_kernels_until_the_next_particle(gpu, monkeypatch):
    monkeypatch.setattr("persist.compute.backends.resident.PARK_SECONDS", 1000)
    monkeypatch.setattr("persist.compute.reductions.device.MIN_INTERRUPTING_PAIRS", 1 << 20)
    with Engine(np.tile(np.eye(3), (100, 1, 1)), "gpu", reduction=Nearest()) as engine:
        for value in range(1, 4):
            assert engine.reduce([value, 0, 0]).squared_distances.item() == value**2
            assert engine.project([value, 0, 0])[-1, 0] == value
            assert not engine.stats()["parked"]
            assert (engine.reduce(np.ones((20_000, 3))).squared_distances == 3).all()
            wait_until(lambda: engine.stats()["parked"])
