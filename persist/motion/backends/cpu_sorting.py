"""Prepares a window on the CPU: drops the events of hot pixels, converts times to dt, and sorts by row."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from persist.array_types import Array
from persist.jit.compiler import compile_entry_point, compiled
from persist.motion.backends import hot_pixels, timestamps, voting
from persist.motion.backends.base import (
    DT_COLUMN,
    WEIGHT_COLUMN,
    X_COLUMN,
    Y_COLUMN,
    EventColumns,
    ScoringOptions,
    SortedWindow,
    WindowCounts,
)
from persist.motion.backends.events import compile_for_columns, find_nearest_cell, find_time_origin
from persist.motion.backends.voting import INVALID_INDEX

# Events come in bursts from one pixel, and consecutive additions to one cell serialize. So each group of a
# row's events is shuffled, by multiplying the ranks by a prime that exceeds the group's size.
_SHUFFLE_GROUP_SIZE = 4096
_SHUFFLE_PRIME = 40_507

compute_dt = compiled(inline=True)(timestamps.compute_dt)
subtract_origin = compiled(inline=True)(timestamps.subtract_origin)
is_finite = compiled(inline=True)(timestamps.is_finite)
find_nearest_row = compiled(inline=True)(voting.find_nearest_row)
is_hot_pixel = compiled(inline=True)(hot_pixels.is_hot_pixel)


class _ConvertedEvents(NamedTuple):
    x: Array  # float32
    y: Array
    times: Array  # float64, in ticks
    weights: Array  # float32; not filled without polarity
    seconds_per_tick: float


@compiled(nogil=True)
def _convert_events(
    x: Any,
    y: Any,
    t: Any,
    has_integer_times: bool,
    width: int,
    height: int,
    out_x: Any,
    out_y: Any,
    out_times: Any,
) -> None:
    origin = find_time_origin(x, y, t, width, height)
    for index in range(len(t)):
        out_x[index] = x[index]
        out_y[index] = y[index]
        out_times[index] = subtract_origin(t[index], origin) if has_integer_times else np.float64(t[index])


_CONVERTER_TYPES = (
    types.boolean,
    types.int64,
    types.int64,
    types.float32[::1],
    types.float32[::1],
    types.float64[::1],
)


@compiled(inline=True)
def _find_pixels(events: _ConvertedEvents, width: int, height: int, pixels: Any) -> None:
    for index in range(len(pixels)):
        if is_finite(events.times[index]):
            pixels[index] = find_nearest_cell(events.x[index], events.y[index], width, 0, height)
        else:
            pixels[index] = INVALID_INDEX


@compiled(inline=True)
def _count_events_per_pixel(pixels: Any, pixel_counts: Any) -> None:
    pixel_counts[:] = 0
    for pixel in pixels:
        if pixel != INVALID_INDEX:
            pixel_counts[pixel] += 1


@compiled(inline=True)
def _scatter_events(
    events: _ConvertedEvents, ranks: Any, row_starts: Any, earliest_time: float, out: Any
) -> None:
    for index in range(len(ranks)):
        rank = ranks[index]
        if rank == INVALID_INDEX:
            continue
        row = find_nearest_row(events.y[index])
        group_start = row_starts[row] + (rank & -_SHUFFLE_GROUP_SIZE)
        group_size = min(row_starts[row + 1] - group_start, _SHUFFLE_GROUP_SIZE)
        rank_in_group = rank & (_SHUFFLE_GROUP_SIZE - 1)
        target = group_start + np.uint32(rank_in_group * _SHUFFLE_PRIME) % np.uint32(group_size)
        out[X_COLUMN, target] = events.x[index]
        out[Y_COLUMN, target] = events.y[index]
        out[DT_COLUMN, target] = compute_dt(events.times[index], earliest_time, events.seconds_per_tick)
        if len(out) > WEIGHT_COLUMN:
            out[WEIGHT_COLUMN, target] = events.weights[index]


@compiled(nogil=True)
def _sort_by_row(
    events: _ConvertedEvents,
    pixel_counts: Any,
    detects_hot_pixels: bool,
    width: int,
    ranks: Any,
    row_starts: Any,
    out: Any,
) -> tuple[int, float]:
    """A counting sort. `row_starts` must be zeroed. Returns the number of events on hot pixels, and the span."""
    height = len(row_starts) - 1
    _find_pixels(events, width, height, ranks)  # the loop below replaces each pixel with a rank in its row
    if detects_hot_pixels:
        _count_events_per_pixel(ranks, pixel_counts)
    hot_event_count = 0
    earliest_time = np.inf
    latest_time = -np.inf
    for index in range(len(ranks)):
        pixel = ranks[index]
        if pixel == INVALID_INDEX:
            continue
        row = find_nearest_row(events.y[index])
        if is_hot_pixel(pixel_counts, detects_hot_pixels, pixel, row, width, height):
            ranks[index] = INVALID_INDEX
            hot_event_count += 1
        else:
            ranks[index] = row_starts[row + 1]
            row_starts[row + 1] += 1
            earliest_time = min(earliest_time, events.times[index])
            latest_time = max(latest_time, events.times[index])
    for row in range(height):
        row_starts[row + 1] += row_starts[row]
    if row_starts[height] == 0:
        return hot_event_count, 0.0
    _scatter_events(events, ranks, row_starts, earliest_time, out)
    return hot_event_count, np.float64(compute_dt(latest_time, earliest_time, events.seconds_per_tick))


@functools.cache
def _compile_sorter() -> Callable[..., tuple[int, float]]:
    """Returns `_sort_by_row` without numba's dispatch, which is slow for a named tuple."""
    floats = types.float32[::1]
    integers = types.int32[::1]
    events = types.NamedTuple([floats, floats, types.float64[::1], floats, types.float64], _ConvertedEvents)
    return compile_entry_point(
        _sort_by_row, events, integers, types.boolean, types.int64, integers, integers, types.float32[:, ::1]
    )


# The rows of a sorter's buffer, each of one 32-bit word for each event. The sorted columns come last.
_TIME_ROWS = slice(0, 2)
_RANK_ROW, _X_ROW, _Y_ROW, _WEIGHT_ROW, _FIRST_SORTED_ROW = range(2, 7)


class CpuSorter:
    def __init__(self, options: ScoringOptions) -> None:
        mask = options.hot_pixel_mask
        self._width = options.width
        self._height = options.height
        self._detects_hot_pixels = mask is None
        self._pixel_counts = np.empty(options.width * options.height, np.int32) if mask is None else mask
        self._buffer = np.empty(0, np.float32)  # reused, since faulting in new pages costs as much as sorting

    def sort_events(self, events: EventColumns) -> tuple[SortedWindow, WindowCounts]:
        """The window is valid until the next call."""
        x, y, t, polarity, seconds_per_tick = events
        column_count = WEIGHT_COLUMN if polarity is None else WEIGHT_COLUMN + 1
        table = self._reserve_table(_FIRST_SORTED_ROW + column_count, len(t))
        times = table[_TIME_ROWS].reshape(-1).view(np.float64)
        converted = _ConvertedEvents(
            table[_X_ROW], table[_Y_ROW], times, table[_WEIGHT_ROW], seconds_per_tick
        )
        convert = compile_for_columns(_convert_events, (x.dtype, y.dtype, t.dtype), *_CONVERTER_TYPES)
        convert(x, y, t, t.dtype.kind != "f", self._width, self._height, converted.x, converted.y, times)
        if polarity is not None:
            converted.weights[:] = polarity
        ranks = table[_RANK_ROW].view(np.int32)
        row_starts = np.zeros(self._height + 1, np.int32)
        columns = table[_FIRST_SORTED_ROW:]
        hot_event_count, span = _compile_sorter()(
            converted, self._pixel_counts, self._detects_hot_pixels, self._width, ranks, row_starts, columns
        )
        counts = WindowCounts(int(row_starts[-1]), hot_event_count, span)
        return SortedWindow(row_starts, columns, span), counts

    def _reserve_table(self, row_count: int, event_count: int) -> Array:
        word_count = row_count * event_count
        if word_count > len(self._buffer):
            self._buffer = np.empty(2 * word_count, np.float32)
        return self._buffer[:word_count].reshape(row_count, event_count)
