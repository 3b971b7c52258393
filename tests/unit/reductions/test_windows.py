"""A histogram's windows: where they close, their times, their limits, and bank swaps."""

import itertools

import numpy as np
import pytest

from persist import Engine, InputError
from persist.reductions import MAX_WINDOW_WEIGHT, Histogram
from tests.support import reduction_oracle as oracle

RECORD = [("x", "u2"), ("y", "u2"), ("t", "i8"), ("tot", "u2")]
BINS = {"bins": (8, 8), "range": ((-40, 40), (-40, 40))}


def collect_windows(engine, particles, call_sizes):
    windows = []
    sizes = itertools.cycle(call_sizes)
    while len(particles):
        size = next(sizes)
        windows += engine.reduce(particles[:size]).windows
        particles = particles[size:]
    return [*windows, *filter(None, [engine.close_window()])]


def find_window_starts(times, size, duration):
    starts = [0]
    for index, time in enumerate(times):
        if index - starts[-1] == size or time - times[starts[-1]] >= duration:
            starts.append(index)
    return starts


@pytest.mark.parametrize("call_sizes", [(1,), (3, 1, 17), (500,)], ids=str)
@pytest.mark.parametrize("first_time", [5, 1_700_000_000_000_000_001])
def test_duration_and_size_with_exact_relative_times(backend, dtype, rng, call_sizes, first_time):
    bank = rng.integers(-2, 3, (300, 3, 3)).astype(float)
    events = np.zeros(200, RECORD)
    events["x"], events["y"] = rng.integers(0, 9, (2, 200))
    events["t"] = first_time + np.cumsum(rng.choice([-1, 0, 1, 2, 30], 200, p=[0.1, 0.4, 0.3, 0.17, 0.03]))
    histogram = Histogram(**BINS, window_size=20, window_duration=12, relative_time=True)
    with Engine(bank, backend, dtype, reduction=histogram) as engine:
        windows = collect_windows(engine, events, call_sizes)
    starts = find_window_starts(events["t"].tolist(), 20, 12)
    assert len(starts) > 10
    for window, (start, stop) in zip(windows, itertools.pairwise([*starts, 200]), strict=True):
        part = events[start:stop]
        particles = np.column_stack([part["x"], part["y"], part["t"] - part["t"][0]])
        oracle.assert_window(histogram, window, start, oracle.compute_q(histogram, bank, particles))


@pytest.mark.parametrize("call_sizes", [(1,), (9,)], ids=str)
def test_times_that_are_not_finite_neither_start_nor_end_a_window(call_sizes):
    particles = np.zeros((7, 3))
    particles[:, 2] = np.nan, 0.1, np.inf, 0.2, 0.30000000000000004, 0.35, -np.inf
    histogram = Histogram(**BINS, window_duration=0.2, relative_time=True)
    with Engine(np.eye(3), "cpu", reduction=histogram) as engine:
        windows = collect_windows(engine, particles, call_sizes)
    assert [(window.particle_count, window.scores[0]) for window in windows] == [(4, 4), (3, 4)]


def test_empty_window_has_no_best_matrix(backend):
    with Engine(np.eye(3), backend, reduction=Histogram(**BINS, window_size=2)) as engine:
        assert engine.reduce(np.empty((0, 3))) == (None, None, [])
        assert engine.reduce([1, 1, 1]) == (0, 1, [])
        assert engine.reduce(np.empty((0, 3))) == (0, 1, [])
        best_index, best_score, [window] = engine.reduce([1, 1, 1])
        assert (best_index, best_score, window.scores.tolist()) == (None, None, [4])


@pytest.mark.parametrize("call_size", [1, 5])
def test_window_closes_before_a_count_could_overflow(backend, call_size):
    weights = np.array([MAX_WINDOW_WEIGHT - 1, 1, 1, MAX_WINDOW_WEIGHT, -MAX_WINDOW_WEIGHT])
    with Engine(np.tile(np.eye(3), (400, 1, 1)), backend, reduction=Histogram(**BINS)) as engine:
        parts = np.split(weights, len(weights) // call_size)
        windows = [
            window for part in parts for window in engine.reduce(np.zeros((len(part), 3)), part).windows
        ]
        windows.append(engine.close_window())
    summary = [(window.particle_count, window.scores[-1], window.is_complete) for window in windows]
    square = MAX_WINDOW_WEIGHT**2
    assert summary == [(2, square, False), (1, 1, False), (1, square, False), (1, square, True)]


def test_unweighted_particle_does_not_overflow_a_full_window(backend):
    with Engine(np.eye(3), backend, reduction=Histogram(**BINS)) as engine:
        engine.reduce(np.zeros(3), MAX_WINDOW_WEIGHT - 1)
        assert engine.reduce(np.zeros(3)).best_score == MAX_WINDOW_WEIGHT**2
        result = engine.reduce(np.zeros(3))
    assert (result.best_score, result.windows[0].is_complete) == (1, False)


def test_weight_field(backend):
    events = np.array([(1, 1, 0, 5), (1, 1, 0, 7)], RECORD)
    with Engine(np.eye(3), backend, reduction=Histogram(**BINS, weight_field="tot", score="peak")) as engine:
        assert [engine.reduce(events[n : n + 1]).best_score for n in (0, 1, 1)] == [5, 12, 19]
        with pytest.raises(InputError, match="weight_field='tot'"):
            engine.reduce(np.ones(3))


def test_bank_swap_closes_the_window_and_keeps_positions(backend, rng):
    histogram = Histogram(**BINS, return_counts=True)
    banks = [oracle.make_integer_case(rng, 0, count)[0] for count in (400, 7, 400)]
    particles = oracle.make_integer_case(rng, 30, 1)[1].reshape(3, 10, 3)
    with Engine(banks[0], backend, reduction=histogram) as engine:
        windows = []
        for number, bank in enumerate(banks):
            if number:
                engine.set_bank(bank)
            windows += [
                window for particle in particles[number] for window in engine.reduce(particle).windows
            ]
        windows.append(engine.close_window())
    for number, window in enumerate(windows):
        oracle.assert_window(
            histogram, window, 10 * number, oracle.compute_q(histogram, banks[number], particles[number])
        )
    assert len(windows) == 3


@pytest.mark.parametrize(
    ("particles", "weights", "message"),
    [
        (np.array([[1, 1, 0], [1, 1, 0], [2**24 + 1, 0, 0]]), None, "cannot hold exactly"),
        (np.ones((2, 3)), [1], "2 integers"),
        (np.ones((2, 3)), [1.0, 2.0], "2 integers"),
        (np.ones((2, 3)), [1, -1], "from 0 to"),
        (np.ones((2, 3)), [1, 2**31], "from 0 to"),
    ],
)
def test_invalid_call_counts_nothing(particles, weights, message):
    histogram = Histogram(**BINS, window_size=2, score="peak", relative_time=True)
    with Engine(np.eye(3), "cpu", "float32", reduction=histogram) as engine:
        engine.reduce(np.ones(3, int))
        with pytest.raises(InputError, match=message):
            engine.reduce(particles, weights)
        assert engine.get_counts().sum() == engine.close_window().particle_count == 1


def test_interrupted_count_marks_the_window_incomplete(monkeypatch):
    with Engine(np.eye(3), "cpu", reduction=Histogram(**BINS)) as engine:
        with monkeypatch.context() as patch:
            patch.setattr("persist.compute.reductions.counts.CpuCounts.add", lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                engine.reduce(np.ones((50, 3)))
        engine.reduce(np.ones((50, 3)))
        assert not engine.close_window().is_complete
        engine.reduce(np.ones((50, 3)))
        assert engine.close_window().is_complete
