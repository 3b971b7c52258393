"""Splits one stream of events into windows, by count or by duration."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from persist.array_types import Array
from persist.data.particles import as_batch, extract_polarity, get_times
from persist.data.tables import get_column_time_unit
from persist.data.time_units import TIME_UNITS, merge_stated_units
from persist.errors import InputError
from persist.motion import window_scan as scan
from persist.validation import require_between, require_one_of

MAX_WINDOW_EVENTS = 1 << 24  # bounds the memory of a window by duration if the stream's clock stops
_MAX_CHIP_DELAY_SECONDS = 0.25  # a longer jump back is a restart, wherever its events lie
_CHIP_DELAY_MARGIN = 2


@dataclass(frozen=True, eq=False)
class Window:
    events: Array  # in the caller's layout: (N, 3), or records
    polarity: Array | None
    index: int  # not reset by a new segment
    segment: int  # incremented when the clock restarts
    start: int | float | None  # the earliest time, in the stream's unit; None if no event has a finite time
    end: int | float | None  # the latest time
    span_s: float
    partial: bool  # not full: it is still open, or the stream or its segment ended
    late: int  # events dropped because their window had closed
    stray: int  # events dropped because their time jumped forward and the later events' did not
    time_unit: str
    run: int  # incremented by a restart and by `flush`: only the windows of one run are contiguous


class _Batch(NamedTuple):
    events: Array
    polarity: Array | None

    def select_rows(self, rows: slice | Array) -> "_Batch":
        return _Batch(self.events[rows], None if self.polarity is None else self.polarity[rows])


class Windows:
    """Yields the same windows however the stream is split into batches. Pass `count` or `duration_s`.

    Batches are referenced, not copied, until their windows close. With `yields_empty_ends`, each run ends with a
    partial window even if no event is left for it.
    """

    def __init__(
        self,
        time_unit: str,
        count: int | None = None,
        duration_s: float | None = None,
        *,
        yields_empty_ends: bool = False,
    ) -> None:
        if (count is None) == (duration_s is None):
            raise InputError(f"windows need either count or duration_s, not {count=} and {duration_s=}")
        require_one_of("time_unit", time_unit, TIME_UNITS)
        if count is not None:
            require_between("count", count, 1, MAX_WINDOW_EVENTS, int)
        if duration_s is not None and not 0 < duration_s < math.inf:
            raise InputError(f"duration_s must be a number above zero, not {duration_s!r}")
        self.count = count or MAX_WINDOW_EVENTS  # may be changed between windows
        self._time_unit = time_unit
        self._ticks_per_second = _get_ticks_per_second(time_unit)
        self._duration_ticks = (duration_s or 0.0) * self._ticks_per_second
        self._times: Array = np.zeros(scan.TIME_FIELD_COUNT, np.int64)
        self._counters = np.zeros(scan.COUNTER_FIELD_COUNT, np.int64)
        self._batches: list[_Batch] = []  # of the open window
        self._deferred: _Batch | None = None  # events that cannot be classified until more arrive
        self._postponed: list[_Batch] = []  # events of later windows
        self._yields_empty_ends = yields_empty_ends
        self._run = 0
        self._window_index = 0
        self._segment = 0

    def add(self, events: ArrayLike, polarity: ArrayLike | None = None) -> Iterator[Window]:
        """Yields the windows that these events close. Exhaust the iterator before the next call."""
        events, _ = as_batch(events)
        merge_stated_units(self._time_unit, get_column_time_unit(events.dtype))
        batch = _Batch(events, extract_polarity(events, polarity))
        if self._deferred is not None:
            batch = _concatenate_batches([self._deferred, batch])
        return self._split_batch(batch, is_final=False)

    def flush(self) -> Iterator[Window]:
        """Closes the open window, at the end of the stream or at a gap. More events may be added afterwards."""
        if self._deferred is not None:
            yield from self._split_batch(self._deferred, is_final=True)
        while self._postponed:
            yield self._close_elapsed_window()
            yield from self._split_batch(self._take_postponed(), is_final=True)
        yield from self._end_run()

    def peek(self) -> list[Window]:
        """Returns the windows that `flush` would yield, all marked partial, without closing any."""
        snapshot = copy.copy(self)
        snapshot._times = self._times.copy()
        snapshot._counters = self._counters.copy()
        snapshot._batches = self._batches.copy()
        snapshot._postponed = self._postponed.copy()
        return [replace(window, partial=True) for window in snapshot.flush()]

    def _split_batch(self, batch: _Batch, is_final: bool) -> Iterator[Window]:
        t = self._extract_times(batch.events)
        outcomes = np.full(len(t), scan.KEPT, np.int8)
        self._deferred = None
        start = 0
        while start < len(t):
            stop, reason = scan.scan_times(
                t,
                start,
                outcomes,
                self._times,
                self._counters,
                self.count,
                self._duration_ticks,
                self._ticks_per_second,
                is_final,
            )
            self._store_scanned(batch.select_rows(slice(start, stop)), outcomes[start:stop])
            start = stop
            if reason == scan.NEEDS_MORE_EVENTS:
                self._deferred = batch.select_rows(slice(stop, None))
                return
            if reason == scan.END_OF_BATCH:
                return
            if reason == scan.COUNT_REACHED:
                yield self._close_window(partial=bool(self._duration_ticks))
            elif reason == scan.START_WAS_STRAY:
                self._drop_stray_start()
            elif reason == scan.CLOCK_RESTARTED and self._is_other_chip(batch.events[stop:], t[stop]):
                delay = self._times[scan.STREAM_TIME] - t[stop]
                self._times[scan.MAX_DISORDER] = _CHIP_DELAY_MARGIN * delay
            elif self._postponed:  # before a restart too, the postponed events get their own windows
                yield self._close_elapsed_window()
                batch = self._take_postponed(batch.select_rows(slice(stop, None)))
                t = self._extract_times(batch.events)
                outcomes = np.full(len(t), scan.KEPT, np.int8)
                start = 0
            elif reason == scan.DURATION_ELAPSED:
                yield self._close_elapsed_window()
            else:
                yield from self._end_run()
                self._counters[:] = 0
                self._times[scan.MAX_DISORDER] = 0
                self._segment += 1

    def _store_scanned(self, scanned: _Batch, outcomes: Array) -> None:
        is_kept = outcomes == scan.KEPT
        if is_kept.any():
            self._batches.append(scanned if is_kept.all() else scanned.select_rows(is_kept))
        if self._counters[scan.POSTPONED_COUNT] and (is_postponed := outcomes == scan.POSTPONED).any():
            self._postponed.append(scanned.select_rows(is_postponed))

    def _take_postponed(self, *later_batches: _Batch) -> _Batch:
        batch = _concatenate_batches([*self._postponed, *later_batches])
        self._postponed = []
        self._counters[scan.POSTPONED_COUNT] = 0
        return batch

    def _drop_stray_start(self) -> None:
        counters = self._counters
        counters[scan.STRAY_COUNT] += counters[scan.EVENT_COUNT]
        counters[[scan.EVENT_COUNT, scan.FINITE_COUNT, scan.HAS_SEGMENT_STARTED]] = 0
        self._batches = []

    def _is_other_chip(self, later_events: Array, time: Any) -> bool:
        """After a jump back to `time`, returns whether `later_events` begin in another region of the sensor.

        A detector with several chips delivers a stretch of time from each in turn. Its times alone look like
        those of a clock that restarts.
        """
        delay = float(self._times[scan.STREAM_TIME]) - float(time)
        is_plausible = 0 < delay <= _MAX_CHIP_DELAY_SECONDS * self._ticks_per_second
        if not is_plausible or self._counters[scan.EVENT_COUNT] < scan.MIN_RESTART_EVENTS:
            return False
        low, high = _compute_bounds(_concatenate_batches(self._batches).events)
        later_low, later_high = _compute_bounds(later_events[: scan.MIN_RESTART_EVENTS])
        are_regions = (low < high).all() and (later_low < later_high).all()
        return bool(are_regions and ((later_low > high) | (later_high < low)).any())

    def _extract_times(self, events: Array) -> Array:
        """Returns int64 times, or float64 from the stream's first batch of floats on."""
        t = get_times(events)
        if t.dtype.kind == "f":
            self._times = self._times.astype(np.float64, copy=False)
        return t.astype(self._times.dtype)

    def _close_elapsed_window(self) -> Window:
        """A pause of any length yields exactly one empty window, which then skips the rest of the pause."""
        counters = self._counters
        if counters[scan.EVENT_COUNT] or self._postponed:
            counters[scan.INTERVAL] += 1
        else:
            counters[scan.INTERVAL] = counters[scan.NEXT_INTERVAL]
        return self._close_window(partial=False)

    def _end_run(self) -> Iterator[Window]:
        if self._yields_empty_ends or self._counters[scan.WINDOW_COUNTERS].any():
            yield self._close_window(partial=True)
        self._run += 1

    def _close_window(self, partial: bool) -> Window:
        _, finite_count, late_count, stray_count = self._counters[scan.WINDOW_COUNTERS].tolist()
        start = end = None
        span_s = 0.0
        if finite_count:
            start = self._times[scan.WINDOW_EARLIEST].item()
            end = self._times[scan.WINDOW_LATEST].item()
            span_s = (end - start) / self._ticks_per_second
        batch = _concatenate_batches(self._batches)
        window = Window(
            events=batch.events,
            polarity=batch.polarity,
            index=self._window_index,
            segment=self._segment,
            start=start,
            end=end,
            span_s=span_s,
            partial=partial,
            late=late_count,
            stray=stray_count,
            time_unit=self._time_unit,
            run=self._run,
        )
        self._counters[scan.WINDOW_COUNTERS] = 0
        self._counters[scan.HAS_CLOSED_WINDOW] = 1
        self._batches = []
        self._window_index += 1
        return window


def merge_windows(windows: list[Window]) -> Window:
    """Joins consecutive windows of one run. The last one gives the index, and whether the result is partial."""
    if len(windows) == 1:
        return windows[0]
    batch = _concatenate_batches(
        [_Batch(window.events, window.polarity) for window in windows if len(window.events)]
    )
    start = min((window.start for window in windows if window.start is not None), default=None)
    end = max((window.end for window in windows if window.end is not None), default=None)
    return replace(
        windows[-1],
        events=batch.events,
        polarity=batch.polarity,
        start=start,
        end=end,
        span_s=0.0
        if start is None or end is None
        else (end - start) / _get_ticks_per_second(windows[0].time_unit),
        late=sum(window.late for window in windows),
        stray=sum(window.stray for window in windows),
    )


def get_pixel_columns(events: Array) -> tuple[Array, Array]:
    return (events["x"], events["y"]) if events.dtype.names else (events[:, 0], events[:, 1])


def _get_ticks_per_second(time_unit: str) -> float:
    return float(round(1 / TIME_UNITS[time_unit]))


def _compute_bounds(events: Array) -> tuple[Array, Array]:
    """Returns the lowest (x, y) and the highest."""
    pixels = np.array(get_pixel_columns(events), np.float64)
    return np.fmin.reduce(pixels, axis=1), np.fmax.reduce(pixels, axis=1)


def _concatenate_batches(batches: list[_Batch]) -> _Batch:
    """The result has polarity only if every batch has."""
    if not batches:
        return _Batch(np.empty((0, 3)), np.empty(0, np.int8))
    if len(batches) == 1:
        return batches[0]
    events = np.concatenate([batch.events for batch in batches])
    polarities = [batch.polarity for batch in batches if batch.polarity is not None]
    return _Batch(events, np.concatenate(polarities) if len(polarities) == len(batches) else None)
