"""The compiled scan that finds where a window ends, and which timestamps are invalid.

Each decision depends only on the sequence of times. One that needs later events is deferred until they arrive,
so the result does not depend on how the stream is split into batches.
"""

import math

import numpy as np

from persist.array_types import Array
from persist.jit.compiler import compiled

# The reasons for which `scan_times` returns.
END_OF_BATCH, NEEDS_MORE_EVENTS, COUNT_REACHED, DURATION_ELAPSED, CLOCK_RESTARTED, START_WAS_STRAY = range(6)

# What happens to an event. One is postponed if it belongs to a later window, and the open one may get more.
KEPT, DROPPED, POSTPONED = range(3)

# Indices into `times`, which has the type of the stream's times, so that integers stay exact.
SEGMENT_START = 0
STREAM_TIME = 1  # the latest time accepted in this segment
WINDOW_FIRST = 2  # in order of arrival
WINDOW_EARLIEST = 3
WINDOW_LATEST = 4
MAX_DISORDER = 5  # how far behind STREAM_TIME a chip of the sensor may deliver; 0 if none has
TIME_FIELD_COUNT = 6

# Indices into `counters`.
EVENT_COUNT = 0
FINITE_COUNT = 1  # events with a finite time
LATE_COUNT = 2
STRAY_COUNT = 3
HAS_SEGMENT_STARTED = 4
INTERVAL = 5  # the number of whole durations from SEGMENT_START to the open window
NEXT_INTERVAL = 6  # the same for the event that ended the window
POSTPONED_COUNT = 7
HAS_CLOSED_WINDOW = 8  # in this segment
COUNTER_FIELD_COUNT = 9
WINDOW_COUNTERS = slice(EVENT_COUNT, STRAY_COUNT + 1)  # cleared when a window closes

_JITTER_SECONDS = 0.001  # a time step within this is always accepted
_MAX_STEP_IN_MEAN_GAPS = 16  # so is a forward step within this, or a sparse stream would always be deferred
_STRAY_MAJORITY = 8  # this many later events must agree on whether a forward jump was real
_MIN_STRAY_START_SECONDS = 0.1  # a segment's first few events are stray if the others begin this much later
_MIN_STRAY_START_GAPS = 1000  # and this many of their own mean intervals later
MIN_RESTART_EVENTS = 32  # random disorder stays behind for this many events once in 2^32
_MAX_LATE_BURST = 1024  # more consecutive late events than this are a restart

_NO, _YES, _UNKNOWN = range(3)


@compiled(nogil=True)
def _compute_mean_gap(times: Array, counters: Array) -> float:
    if not counters[FINITE_COUNT]:
        return 0.0
    return float((times[WINDOW_LATEST] - times[WINDOW_EARLIEST]) / counters[FINITE_COUNT])


@compiled(nogil=True)
def _detect_stray(t: Array, index: int, stream_time: float, max_pause: float, is_final: bool) -> int:
    """After a forward jump at `index`, returns whether most of the next events go back to `stream_time`."""
    jump = float(t[index] - stream_time)
    returned_count = 0
    stayed_count = 0
    for later_index in range(index + 1, min(index + 2 * _STRAY_MAJORITY, len(t))):
        if abs(float(t[later_index] - stream_time)) < jump / 2:
            returned_count += 1
        else:
            stayed_count += 1
        if max(returned_count, stayed_count) == _STRAY_MAJORITY:
            return _YES if returned_count > stayed_count else _NO
    if not is_final:
        return _UNKNOWN
    return _YES if returned_count > stayed_count or (not stayed_count and jump > max_pause) else _NO


@compiled(nogil=True)
def _detect_stray_start(t: Array, index: int, jump: float, counters: Array, ticks_per_second: float) -> bool:
    """After a forward jump at `index` that later events confirmed, returns whether the events before it were stray."""
    if (
        counters[HAS_CLOSED_WINDOW]
        or counters[EVENT_COUNT] >= _STRAY_MAJORITY
        or index + _STRAY_MAJORITY >= len(t)
    ):
        return False
    mean_gap = abs(float(t[index + _STRAY_MAJORITY] - t[index])) / _STRAY_MAJORITY
    return jump > _MIN_STRAY_START_GAPS * mean_gap and jump > _MIN_STRAY_START_SECONDS * ticks_per_second


@compiled(nogil=True)
def _detect_restart(t: Array, index: int, stream_time: float, is_final: bool) -> int:
    """After a backward jump at `index`, returns whether the clock restarted.

    A burst of late events ends with a jump back to `stream_time`. A restarted clock approaches it gradually.
    """
    jump = float(stream_time - t[index])
    burst = t[index : index + _MAX_LATE_BURST]
    for length in range(len(burst)):
        lag = float(stream_time - burst[length])
        if lag < jump / 2:
            return _YES if length >= MIN_RESTART_EVENTS and lag > jump / 4 else _NO
    if len(burst) < _MAX_LATE_BURST and not is_final:
        return _UNKNOWN
    return _YES if len(burst) >= MIN_RESTART_EVENTS else _NO


@compiled(inline=True)
def _find_interval(time: float, segment_start: float, duration: float) -> int:
    """The margin of 1e-9 puts 0.3 s in the fourth window of 0.1 s."""
    return math.floor(max(min(float(time - segment_start) / duration + 1e-9, 2.0**62), -1.0))


@compiled(inline=True)
def _add_regular_events(
    t: Array, start: int, times: Array, counters: Array, max_count: int, duration: float, jitter: float
) -> int:
    """The fast path, which keeps its state in registers. Returns the index of the first event that it did not add.

    It stops at an event that may be invalid or may end the window.
    """
    if not counters[FINITE_COUNT]:
        return start
    stream_time = times[STREAM_TIME]
    latest = times[WINDOW_LATEST]
    earliest = times[WINDOW_EARLIEST]
    segment_start = times[SEGMENT_START]
    interval = counters[INTERVAL]
    stop = min(len(t), start + max_count - counters[EVENT_COUNT] - 1)
    index = start
    while index < stop:
        time = t[np.uint64(index)]  # an unsigned index needs no check for wraparound
        if not (time >= earliest and abs(float(time - stream_time)) <= jitter):
            break
        if duration:
            if _find_interval(time, segment_start, duration) != interval:
                break
        elif float(times[WINDOW_FIRST] - time) > jitter:
            break
        stream_time = max(stream_time, time)
        latest = max(latest, time)
        index += 1
    times[STREAM_TIME] = stream_time
    times[WINDOW_LATEST] = latest
    counters[FINITE_COUNT] += index - start
    counters[EVENT_COUNT] += index - start
    return index


@compiled(inline=True)
def _record_time(time: float, times: Array, counters: Array) -> None:
    if not counters[FINITE_COUNT]:
        times[WINDOW_FIRST] = times[WINDOW_EARLIEST] = times[WINDOW_LATEST] = time
    counters[FINITE_COUNT] += 1
    times[STREAM_TIME] = max(times[STREAM_TIME], time)
    times[WINDOW_EARLIEST] = min(times[WINDOW_EARLIEST], time)
    times[WINDOW_LATEST] = max(times[WINDOW_LATEST], time)


@compiled(nogil=True)
def scan_times(
    t: Array,
    start: int,
    outcomes: Array,
    times: Array,
    counters: Array,
    max_count: int,
    duration: float,
    ticks_per_second: float,
    is_final: bool,
) -> tuple[int, int]:
    """Adds `t[start:]` to the open window. Returns the index at which it stopped, and the reason.

    It sets `outcomes` for the events that are not KEPT. `duration` is in the unit of `t`, and 0 for windows by
    count. `is_final` means that no events follow.
    """
    max_disorder = times[MAX_DISORDER]
    jitter = max(_JITTER_SECONDS * ticks_per_second, float(max_disorder))
    index = start - 1
    while True:
        index = _add_regular_events(t, index + 1, times, counters, max_count, duration, jitter)
        if index >= len(t):
            return len(t), END_OF_BATCH
        time = t[index]
        if np.isfinite(time):  # other events stay in the window, and the scorer counts them as left out
            if not counters[HAS_SEGMENT_STARTED]:
                counters[HAS_SEGMENT_STARTED] = 1
                times[SEGMENT_START] = times[STREAM_TIME] = time
            step = float(time - times[STREAM_TIME])
            if step < -jitter:
                verdict = _detect_restart(t, index, times[STREAM_TIME], is_final)
                if verdict == _UNKNOWN:
                    return index, NEEDS_MORE_EVENTS
                if verdict == _YES:
                    return index, CLOCK_RESTARTED
            elif step > jitter and step > _MAX_STEP_IN_MEAN_GAPS * _compute_mean_gap(times, counters):
                max_pause = max(ticks_per_second, float(times[STREAM_TIME] - times[SEGMENT_START]))
                verdict = _detect_stray(t, index, times[STREAM_TIME], max_pause, is_final)
                if verdict == _UNKNOWN:
                    return index, NEEDS_MORE_EVENTS
                if verdict == _YES:
                    outcomes[index] = DROPPED
                    counters[STRAY_COUNT] += 1
                    continue
                if _detect_stray_start(t, index, step, counters, ticks_per_second):
                    return index, START_WAS_STRAY
            if duration:
                interval = _find_interval(time, times[SEGMENT_START], duration)
                if interval > counters[INTERVAL]:
                    slowest_interval = _find_interval(time - max_disorder, times[SEGMENT_START], duration)
                    if slowest_interval <= counters[INTERVAL] and counters[POSTPONED_COUNT] < max_count:
                        outcomes[index] = POSTPONED
                        counters[POSTPONED_COUNT] += 1
                        continue
                    counters[NEXT_INTERVAL] = interval
                    return index, DURATION_ELAPSED
                is_late = interval < counters[INTERVAL]
            else:
                window_start = times[WINDOW_FIRST if counters[FINITE_COUNT] else STREAM_TIME]
                is_late = float(window_start - time) > jitter
            if is_late:
                outcomes[index] = DROPPED
                counters[LATE_COUNT] += 1
                continue
            _record_time(time, times, counters)
        counters[EVENT_COUNT] += 1
        if counters[EVENT_COUNT] >= max_count:
            return index + 1, COUNT_REACHED
