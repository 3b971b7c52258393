"""Every backend gives NumPy's results, with the same bits however the stream is cut into calls."""

import itertools

import numpy as np
import pytest

from persist import Engine
from persist.reductions import Gate, Histogram, Nearest
from tests.support import reduction_oracle as oracle

# Sizes on both sides of each change of path: one particle, a few, lanes, the resident kernel's limit, launches.
CALL_SIZES = (1, 1, 1, 2, 0, 5, 1, 13, 31, 64, 97, 1, 3, 2500)
MATRIX_COUNTS = (1, 33, 1024, 2085)


def cut_into_calls(particle_count, sizes=CALL_SIZES):
    edges = [0, *(edge for edge in itertools.accumulate(sizes) if edge < particle_count), particle_count]
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def make_case(rng, particle_count, matrix_count, dtype):
    bank, particles, offsets = oracle.make_integer_case(rng, particle_count, matrix_count, dtype)
    particles[[1, 7, -3], [0, 2, 1]] = np.nan, np.inf, -np.inf
    return bank, particles, offsets


def reduce_in_calls(engine, particles, sizes=CALL_SIZES):
    """Return the results of Nearest or Gate, joined as if from one call."""
    calls = cut_into_calls(len(particles), sizes)
    results = [engine.reduce(particles[call]) for call in calls]
    for call, result in zip(calls, results, strict=True):
        if hasattr(result, "particle_indices"):
            result.particle_indices[:] += call.start
    return [np.concatenate(arrays) for arrays in zip(*results, strict=True)]


def assert_equal_arrays(actual, expected):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array)


@pytest.mark.parametrize(
    ("k", "has_offsets", "weights"), [(1, False, 1), (1, True, (2, 0, 1)), (16, True, 1)]
)
def test_nearest(backend, dtype, rng, k, has_offsets, weights):
    for matrix_count in (1, 5, *MATRIX_COUNTS[1:]):
        bank, particles, offsets = make_case(rng, 2800 if matrix_count < 100 else 400, matrix_count, dtype)
        reduction = Nearest(k, offsets=offsets if has_offsets else None, axis_weights=weights)
        expected = oracle.find_nearest(reduction, oracle.compute_q(reduction, bank, particles))
        with Engine(bank, backend, dtype, reduction=reduction) as engine:
            result = engine.reduce(particles)
            assert (result.indices.dtype, result.squared_distances.dtype) == (np.int32, dtype)
            assert_equal_arrays(result, expected)
            assert_equal_arrays(reduce_in_calls(engine, particles), expected)
            assert engine.stats()["particles"] == 2 * len(particles)


@pytest.mark.parametrize(
    ("lower", "upper"), [((-9, -20.5, -np.inf), (4, 11, 3)), (-np.inf, np.inf), (500, 500)]
)
def test_gate(backend, dtype, rng, lower, upper):
    for matrix_count in MATRIX_COUNTS:
        bank, particles, offsets = make_case(rng, 2800 if matrix_count < 100 else 400, matrix_count, dtype)
        reduction = Gate(lower, upper, offsets=offsets)
        expected = oracle.find_hits(reduction, oracle.compute_q(reduction, bank, particles))
        with Engine(bank, backend, dtype, reduction=reduction) as engine:
            assert_equal_arrays(engine.reduce(particles), expected)
            assert_equal_arrays(reduce_in_calls(engine, particles), expected)


HISTOGRAMS = {
    "pixels": {"bins": (40, 30), "range": ((-20.5, 19.5), (-15, 15))},
    "uneven peak": {"bins": 21, "range": (-49, 98), "axes": 2, "score": "peak", "return_counts": True},
    "three axes": {"bins": (7, 3, 49), "range": ((-30, 30), (-10, 10), (0, 49)), "axes": (2, 0, 1)},
    "two bands": {"bins": (320, 200), "range": ((-40, 40), (-25, 25))},
}


@pytest.mark.parametrize("name", HISTOGRAMS)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_histogram(backend, dtype, rng, name, is_weighted):
    for matrix_count in (1, 33) if name == "two bands" else (1, 33, 1100):
        bank, particles, offsets = make_case(rng, 12_000 if matrix_count < 100 else 400, matrix_count, dtype)
        window_size = len(particles) * 3 // 4
        reduction = Histogram(**HISTOGRAMS[name], offsets=offsets, window_size=window_size)
        weights = (
            rng.integers(0 if reduction.score == "peak" else -5, 9, len(particles)) if is_weighted else None
        )
        q = oracle.compute_q(reduction, bank, particles)

        def select_weights(part, weights=weights):
            return None if weights is None else weights[part]

        for sizes in ((), CALL_SIZES):
            with Engine(bank, backend, dtype, reduction=reduction) as engine:
                windows = []
                for call in cut_into_calls(len(particles), sizes):
                    result = engine.reduce(particles[call], select_weights(call))
                    windows += result.windows
                    if call.stop < 30 or call.stop == len(particles):
                        open_part = slice(window_size * len(windows), call.stop)
                        counts = oracle.count_votes(reduction, q[open_part], select_weights(open_part))
                        scores = oracle.compute_scores(reduction, counts)
                        assert (result.best_index, result.best_score) == (scores.argmax(), scores.max())
                np.testing.assert_array_equal(engine.get_counts(), counts)
                np.testing.assert_array_equal(engine.get_counts([matrix_count - 1, 0]), counts[[-1, 0]])
                windows.append(engine.close_window())
                assert not engine.get_counts().any()
                assert engine.close_window() is None
            for window, part in zip(windows, (slice(0, window_size), open_part), strict=True):
                oracle.assert_window(reduction, window, part.start, q[part], select_weights(part))


def test_rounded_inputs_give_the_bits_of_project_and_of_the_cpu(backend, dtype, rng):
    bank, offsets = rng.normal(size=(777, 3, 3)), rng.normal(size=(777, 3)).astype(dtype)
    particles = rng.normal(size=(700, 3)).astype(dtype)
    gate = Gate(-0.7, (0.3, 0.1, 0.9), offsets=offsets)
    with Engine(bank, backend, dtype, reduction=gate) as engine:
        q = engine.project(particles) + offsets
        assert_equal_arrays(reduce_in_calls(engine, particles), oracle.find_hits(gate, q))
    histogram = Histogram((30, 17), ((-1.1, 2.3), (-0.7, 0.7)), offsets=offsets, return_counts=True)
    with Engine(bank, backend, dtype, reduction=histogram) as engine:
        for call in cut_into_calls(len(particles)):
            engine.reduce(particles[call])
        oracle.assert_window(histogram, engine.close_window(), 0, q)
    nearest = Nearest(3, offsets=offsets, axis_weights=(0.3, 1.7, 1))
    with Engine(bank, "cpu", dtype, reduction=nearest) as engine:
        expected = engine.reduce(particles)
    np.testing.assert_allclose(expected.squared_distances, oracle.find_nearest(nearest, q)[1], rtol=1e-6)
    with Engine(bank, backend, dtype, reduction=nearest) as engine:
        assert_equal_arrays(reduce_in_calls(engine, particles), expected)


@pytest.mark.parametrize("max_sms", [None, 2])
def test_large_bank(backend, rng, max_sms):
    bank, particles, offsets = make_case(rng, 24, 70_001, "float32")
    for reduction in (
        Nearest(4, offsets=offsets),
        Gate(-2, 2, offsets=offsets),
        Histogram(4, (-8, 8), axes=0),
    ):
        q = oracle.compute_q(reduction, bank, particles)
        with Engine(bank, backend, "float32", reduction=reduction, max_sms=max_sms) as engine:
            if isinstance(reduction, Histogram):
                for call in cut_into_calls(len(particles)):
                    best_index = engine.reduce(particles[call]).best_index
                oracle.assert_window(reduction, window := engine.close_window(), 0, q)
                assert best_index == window.best_index
            else:
                find = oracle.find_nearest if isinstance(reduction, Nearest) else oracle.find_hits
                assert_equal_arrays(reduce_in_calls(engine, particles), find(reduction, q))


def test_batch_of_many_chunks(backend, rng):
    """It repeats a short pattern, so that the oracle stays small."""
    bank, pattern, offsets = make_case(rng, 1009, 40, "float32")
    repeats = 700
    particles = np.tile(pattern, (repeats, 1))
    for reduction in (Nearest(offsets=offsets), Nearest(3), Gate(-25, 25), Histogram((8, 8), [(-9, 9)] * 2)):
        q = oracle.compute_q(reduction, bank, pattern)
        with Engine(bank, backend, "float32", reduction=reduction) as engine:
            result = engine.reduce(particles)
            if isinstance(reduction, Nearest):
                assert_equal_arrays(
                    result, [np.tile(part, (repeats, 1)) for part in oracle.find_nearest(reduction, q)]
                )
            elif isinstance(reduction, Gate):
                particle_indices, matrix_indices, projections = oracle.find_hits(reduction, q)
                particle_indices = (particle_indices + len(pattern) * np.arange(repeats)[:, None]).ravel()
                expected = (
                    particle_indices,
                    np.tile(matrix_indices, repeats),
                    np.tile(projections, (repeats, 1)),
                )
                assert all(map(np.array_equal, result, expected))
            else:
                np.testing.assert_array_equal(engine.get_counts(), repeats * oracle.count_votes(reduction, q))
