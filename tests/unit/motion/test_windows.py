"""Windows do not depend on batch boundaries, and handle every kind of clock fault."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from persist.motion.windows import Windows

EPOCH_US = 1_605_537_493_718_345
WINDOW_OPTIONS = [{"count": 100}, {"duration_s": 0.01}]  # equivalent for uniform times


def make_uniform_times(count, start=0):
    return start + 100 * np.arange(count)


def make_events(times):
    """x is the event's index."""
    times = np.asarray(times)
    return np.column_stack([np.arange(len(times)), np.zeros_like(times), times])


def split_into_windows(times, batch_boundaries=(), unit="us", peek=False, **window_option):
    windows = Windows(unit, **window_option)
    closed_windows = []
    for batch in np.split(make_events(times), batch_boundaries):
        closed_windows += windows.add(batch, batch[:, 0] % 2)
        if peek:
            windows.peek()
    return [*closed_windows, *windows.flush()]


def get_event_counts(windows):
    return [len(window.events) for window in windows]


@pytest.mark.parametrize("window_option", WINDOW_OPTIONS)
def test_integer_times_stay_exact(window_option):
    start = 1000 * EPOCH_US + 1
    windows = split_into_windows(start + 1000 * make_uniform_times(250), unit="ns", **window_option)
    assert [(w.index, len(w.events), w.start - start, w.span_s, w.partial) for w in windows] == [
        (0, 100, 0, 0.0099, False),
        (1, 100, 10_000_000, 0.0099, False),
        (2, 50, 20_000_000, 0.0049, True),
    ]


def test_decimal_seconds_on_window_boundary():
    assert get_event_counts(split_into_windows(np.arange(100) / 100, unit="s", duration_s=0.1)) == [10] * 10


@pytest.mark.parametrize("window_option", WINDOW_OPTIONS)
@pytest.mark.parametrize("index", [1, 150, 299, 300])
def test_stray_future_time_is_dropped(window_option, index):
    windows = split_into_windows(np.insert(make_uniform_times(300), index, 2**62), **window_option)
    assert get_event_counts(windows)[:3] == [100] * 3
    assert sum(window.stray for window in windows) == 1
    assert {window.segment for window in windows} == {0}


@pytest.mark.parametrize("window_option", WINDOW_OPTIONS)
def test_future_first_time_does_not_stall_stream(window_option):
    assert get_event_counts(split_into_windows([2**62, *make_uniform_times(200)], **window_option)) == [
        1,
        100,
        100,
    ]


@pytest.mark.parametrize("window_option", WINDOW_OPTIONS)
@pytest.mark.parametrize("late_count", [1, 500])
def test_late_events_are_counted(window_option, late_count):
    windows = split_into_windows(
        np.insert(make_uniform_times(300), 250, np.full(late_count, 50)), **window_option
    )
    assert [(len(w.events), w.late, w.segment) for w in windows] == [
        (100, 0, 0),
        (100, 0, 0),
        (100, late_count, 0),
    ]


@pytest.mark.parametrize("window_option", WINDOW_OPTIONS)
@pytest.mark.parametrize("start", [0, EPOCH_US])
def test_clock_restart_begins_segment(window_option, start):
    windows = split_into_windows([*make_uniform_times(150, start), *make_uniform_times(200)], **window_option)
    assert [(len(w.events), w.segment) for w in windows] == [(100, 0), (50, 0), (100, 1), (100, 1)]
    assert windows[1].partial


def test_jitter_causes_no_restart_or_loss(rng):
    windows = split_into_windows(np.arange(200_000) + rng.integers(0, 900, 200_000), count=20_000)
    assert get_event_counts(windows) == [20_000] * 10


def test_pause_yields_one_empty_window():
    windows = split_into_windows(
        [*make_uniform_times(100), *make_uniform_times(100, 10**15)], duration_s=0.01
    )
    assert get_event_counts(windows) == [100, 0, 100]
    assert (windows[1].start, windows[1].span_s) == (None, 0)


def test_sparse_stream_keeps_all_events():
    assert get_event_counts(split_into_windows(make_uniform_times(30) * 10**5, count=10)) == [10, 10, 10]


def test_peek_keeps_window_open():
    windows = Windows("us", count=100)
    events = make_events(make_uniform_times(100))
    assert not list(windows.add(events[:60]))
    assert [(len(w.events), w.index, w.partial) for w in windows.peek()] == [(60, 0, True)]
    assert [(len(w.events), w.index, w.partial) for w in windows.add(events[60:])] == [(100, 0, False)]
    assert windows.peek() == []


@pytest.mark.parametrize("window_option", WINDOW_OPTIONS)
@pytest.mark.parametrize("stray_count", [1, 5])
def test_early_first_times_are_stray(window_option, stray_count):
    windows = split_into_windows([0] * stray_count + [*make_uniform_times(200, 5_000_000)], **window_option)
    assert [(len(w.events), w.stray, w.start) for w in windows] == [
        (100, stray_count, 5_000_000),
        (100, 0, 5_010_000),
    ]


def make_chip_events(rng, count):
    """Returns 0.1 s from four chips, each of which delivers 20 ms at a time. The first event is the earliest."""
    events = rng.integers(0, (256, 256, 100_000), (count, 3))
    events[0] = 0
    chips = events[:, 0] // 128 * 2 + events[:, 1] // 128
    return events[np.lexsort((events[:, 2], chips, events[:, 2] // 20_000))]


def split_batches(batches, **window_option):
    windows = Windows("us", **window_option)
    closed_windows = []
    for batch in batches:
        closed_windows += windows.add(batch)
        windows.peek()
    return [*closed_windows, *windows.flush()]


@pytest.mark.parametrize("batch_count", [1, 7, 150])
def test_chips_in_chunks_are_one_clock(rng, batch_count):
    events = make_chip_events(rng, 4000)
    batches = np.array_split(events, batch_count)
    by_count = split_batches(batches, count=1500)
    assert [(len(w.events), w.segment, w.late) for w in by_count] == [
        (1500, 0, 0),
        (1500, 0, 0),
        (1000, 0, 0),
    ]
    by_duration = split_batches(batches, duration_s=0.025)
    assert [w.partial for w in by_duration] == [False, False, False, True]
    for index, window in enumerate(by_duration):
        assert np.array_equal(window.events, events[events[:, 2] // 25_000 == index])


def test_restart_of_chips_begins_segment(rng):
    events = make_chip_events(rng, 4000)
    windows = split_batches([events, events], duration_s=0.025)
    assert [window.segment for window in windows] == [0] * 4 + [1] * 4
    assert sum(get_event_counts(windows)) == 8000


def test_short_restart_in_same_region_begins_segment(rng):
    events = np.column_stack([rng.integers(0, 256, (200, 2)), make_uniform_times(200)])
    assert [window.segment for window in split_batches([events, events], count=1000)] == [0, 1]


TIME_RUNS = st.lists(
    st.tuples(st.sampled_from([0, 500, 5000, 40_000, 1e12, np.nan]), st.integers(1, 150)), min_size=1
)


@given(TIME_RUNS, st.lists(st.integers(0, 600)), st.sampled_from([{"count": 7}, *WINDOW_OPTIONS]))
def test_windows_do_not_depend_on_batches_or_peeks(runs, batch_boundaries, window_option):
    times = np.concatenate([make_uniform_times(count, start) for start, count in runs])
    unbatched = split_into_windows(times, **window_option)
    batched = split_into_windows(times, sorted(batch_boundaries), peek=True, **window_option)

    def get_fields(window):
        return vars(window) | {"events": window.events[:, 0].tolist(), "polarity": window.polarity.tolist()}

    assert list(map(get_fields, unbatched)) == list(map(get_fields, batched))
    assert sum(len(w.events) + w.late + w.stray for w in unbatched) == len(times)
    assert all(np.array_equal(w.polarity, w.events[:, 0] % 2 * 2 - 1) for w in unbatched)
