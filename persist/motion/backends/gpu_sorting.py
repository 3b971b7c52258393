"""The sorting kernel, which prepares a window on the GPU. On the host that would take as long as scoring.

It is launched once for each phase, since each phase needs the whole grid to have finished the previous one:

1. Copy the packed window from the host, and clear the counters.
2. Convert its values to floats, and count the events at each pixel.
3. Drop the events of hot pixels, and rank the others within their rows.
4. Scatter the events to their sorted positions.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from persist.gpu.intrinsics import add_atomically, device_function
from persist.motion.backends import hot_pixels, timestamps, voting
from persist.motion.backends.base import DT_COLUMN, WEIGHT_COLUMN
from persist.motion.backends.gpu_layout import (
    CONVERT_PHASE,
    COPY_PHASE,
    FLOAT_KIND,
    HEADER_ITEMSIZES,
    HEADER_KINDS,
    HEADER_OFFSETS,
    HEADER_POLARITY_OFFSET,
    HEADER_STRIDES,
    HEADER_TIME_ORIGIN,
    RANK_PHASE,
    ROW_COUNTER_STRIDE,
    SORTING_THREADS,
    T_FIELD,
    UNSIGNED_KIND,
    X_FIELD,
    Y_FIELD,
    SortingArguments,
)
from persist.motion.backends.gpu_voting import find_nearest_cell
from persist.motion.backends.voting import INVALID_INDEX, ZERO

_GRID_THREADS = SORTING_THREADS * SORTING_THREADS
_TIME_RANGE_WORDS = 2 * SORTING_THREADS
_UNSORTED_WEIGHT_COLUMN = 2
_INFINITY = float("inf")
_NAN = np.float32("nan")

find_nearest_row = device_function(voting.find_nearest_row)
compute_dt = device_function(timestamps.compute_dt)
is_finite = device_function(timestamps.is_finite)
subtract_origin = device_function(timestamps.subtract_origin)
is_hot_pixel = device_function(hot_pixels.is_hot_pixel)


class _TimeRange(NamedTuple):
    earliest: float
    latest: float


@device_function
def _get_thread_indices(count: int) -> range:
    """Returns this thread's part of a grid-stride loop over `count` items."""
    return range(cuda.blockIdx.x * SORTING_THREADS + cuda.threadIdx.x, count, _GRID_THREADS)


@device_function
def _find_pixel(arguments: SortingArguments, index: int) -> Any:
    """Returns INVALID_INDEX for an event that is off the sensor or not finite."""
    x = arguments.unsorted_columns[index]
    y = arguments.unsorted_columns[arguments.column_stride + index]
    pixel = find_nearest_cell(x, y, arguments.width, 0, arguments.height)
    return pixel if is_finite(arguments.times[index]) else INVALID_INDEX


@device_function
def _reduce_time_range(shared: Any, time_range: _TimeRange) -> _TimeRange:
    """Returns the union of the ranges of the block's threads."""
    thread = np.int64(cuda.threadIdx.x)
    shared[thread] = time_range.earliest
    shared[SORTING_THREADS + thread] = time_range.latest
    distance = SORTING_THREADS // 2
    while True:  # the compiler would duplicate a barrier in the loop's condition
        cuda.syncthreads()
        if distance == 0:
            break
        if thread < distance:
            shared[thread] = min(shared[thread], shared[thread + distance])
            shared[SORTING_THREADS + thread] = max(
                shared[SORTING_THREADS + thread], shared[SORTING_THREADS + thread + distance]
            )
        distance >>= 1
    return _TimeRange(shared[0], shared[SORTING_THREADS])


@device_function
def _copy_and_clear(arguments: SortingArguments, detects_hot_pixels: bool) -> None:
    for index in _get_thread_indices(arguments.packed_word_count):
        arguments.packed_words[index] = arguments.host_words[index]
    for row in _get_thread_indices(arguments.height + 1):
        arguments.row_counters[row * ROW_COUNTER_STRIDE] = 0
    if detects_hot_pixels:
        for pixel in _get_thread_indices(arguments.width * arguments.height):
            arguments.pixel_counts[pixel] = 0


@device_function
def _load_bits(header: Any, packed_bytes: Any, field: int, index: int) -> Any:
    """Returns one value's bits, extended to 64. It is read bytewise, since records may be unaligned."""
    offset = header[HEADER_OFFSETS + field] + index * header[HEADER_STRIDES + field]
    itemsize = header[HEADER_ITEMSIZES + field]
    bits = np.int64(0)
    for byte in range(8):
        if byte < itemsize:
            bits |= np.int64(packed_bytes[offset + byte]) << 8 * byte
    unused_bit_count = 64 - 8 * itemsize
    return (
        bits
        if header[HEADER_KINDS + field] == UNSIGNED_KIND
        else bits << unused_bit_count >> unused_bit_count
    )


@device_function
def _decode_value(header: Any, field: int, bits: Any, origin: Any) -> Any:
    """Returns a float64. `origin` is subtracted from integers only."""
    if header[HEADER_KINDS + field] == UNSIGNED_KIND:
        return subtract_origin(np.uint64(bits), np.uint64(origin))
    if header[HEADER_KINDS + field] != FLOAT_KIND:
        return subtract_origin(bits, origin)
    if header[HEADER_ITEMSIZES + field] == 4:
        return np.float64(np.int32(bits).view(np.float32))
    return np.int64(bits).view(np.float64)


@device_function
def _convert_events(arguments: SortingArguments, detects_hot_pixels: bool, has_polarity: bool) -> None:
    header = arguments.packed_words
    packed_bytes = arguments.packed_bytes
    columns = arguments.unsorted_columns
    stride = arguments.column_stride
    for index in _get_thread_indices(arguments.event_count):
        x_bits = _load_bits(header, packed_bytes, X_FIELD, index)
        columns[index] = _decode_value(header, X_FIELD, x_bits, 0)
        y_bits = _load_bits(header, packed_bytes, Y_FIELD, index)
        columns[stride + index] = _decode_value(header, Y_FIELD, y_bits, 0)
        t_bits = _load_bits(header, packed_bytes, T_FIELD, index)
        arguments.times[index] = _decode_value(header, T_FIELD, t_bits, header[HEADER_TIME_ORIGIN])
        if has_polarity:
            polarity = np.int8(packed_bytes[header[HEADER_POLARITY_OFFSET] + index])
            columns[_UNSORTED_WEIGHT_COLUMN * stride + index] = polarity
        pixel = _find_pixel(arguments, index)
        if detects_hot_pixels and pixel != INVALID_INDEX:
            add_atomically(arguments.pixel_counts, pixel, np.int32(1))


@device_function
def _rank_events(arguments: SortingArguments, detects_hot_pixels: bool) -> _TimeRange:
    """Returns the time range of the events that this thread ranked."""
    height = arguments.height
    earliest = _INFINITY
    latest = -_INFINITY
    for index in _get_thread_indices(arguments.event_count):
        pixel = _find_pixel(arguments, index)
        arguments.ranks[index] = INVALID_INDEX
        if pixel == INVALID_INDEX:
            continue
        row = find_nearest_row(arguments.unsorted_columns[arguments.column_stride + index])
        if is_hot_pixel(arguments.pixel_counts, detects_hot_pixels, pixel, row, arguments.width, height):
            add_atomically(arguments.row_counters, height * ROW_COUNTER_STRIDE, np.int32(1))
        else:
            arguments.ranks[index] = add_atomically(
                arguments.row_counters, row * ROW_COUNTER_STRIDE, np.int32(1)
            )
            earliest = min(earliest, arguments.times[index])
            latest = max(latest, arguments.times[index])
    return _TimeRange(earliest, latest)


@device_function
def _compute_row_starts(row_counters: Any, height: int, subtotals: Any, row_starts: Any) -> None:
    """An exclusive prefix sum over the block, in which each thread takes consecutive rows."""
    thread = int(np.int64(cuda.threadIdx.x))
    rows_per_thread = (height + SORTING_THREADS) // SORTING_THREADS
    start_row = min(thread * rows_per_thread, height + 1)
    stop_row = min((thread + 1) * rows_per_thread, height + 1)
    thread_total = 0
    for row in range(start_row, stop_row):
        row_starts[row] = thread_total
        thread_total += row_counters[row * ROW_COUNTER_STRIDE]
    inclusive_total = thread_total
    distance = 1
    while True:
        subtotals[thread] = inclusive_total
        cuda.syncthreads()
        if distance == SORTING_THREADS:
            break
        inclusive_total += subtotals[thread - distance] if thread >= distance else 0
        cuda.syncthreads()
        distance *= 2
    for row in range(start_row, stop_row):
        row_starts[row] += inclusive_total - thread_total
    cuda.syncthreads()


@device_function
def _scatter_events(
    arguments: SortingArguments, row_starts: Any, earliest_time: float, has_polarity: bool
) -> None:
    columns = arguments.unsorted_columns
    out = arguments.sorted_columns
    stride = arguments.column_stride
    for index in _get_thread_indices(arguments.event_count):
        rank = arguments.ranks[index]
        if rank != INVALID_INDEX:
            y = columns[stride + index]
            target = row_starts[find_nearest_row(y)] + rank
            out[target] = columns[index]
            out[stride + target] = y
            dt = compute_dt(arguments.times[index], earliest_time, arguments.seconds_per_tick)
            out[DT_COLUMN * stride + target] = dt
            if has_polarity:
                out[WEIGHT_COLUMN * stride + target] = columns[_UNSORTED_WEIGHT_COLUMN * stride + index]


@device_function
def _finish_window(arguments: SortingArguments, row_starts: Any, time_range: _TimeRange) -> None:
    """Stores the row starts, the padding and the counts."""
    sorted_count = row_starts[arguments.height]
    for row in _get_thread_indices(arguments.height + 1):
        arguments.row_starts[row] = row_starts[row]
    # Scoring loads groups of four events. An event with x = NaN votes for no cell.
    for index in _get_thread_indices(-sorted_count & 3):
        arguments.sorted_columns[sorted_count + index] = _NAN
    if cuda.blockIdx.x == 0 and cuda.threadIdx.x == 0:
        earliest, latest = time_range
        span = compute_dt(latest, earliest, arguments.seconds_per_tick) if sorted_count else ZERO
        arguments.time_ranges[_TIME_RANGE_WORDS] = span
        hot_event_count = arguments.row_counters[arguments.height * ROW_COUNTER_STRIDE]
        arguments.window_counts[0] = sorted_count
        arguments.window_counts[1] = hot_event_count
        arguments.window_counts[2] = span


def create_sorting_kernel(detects_hot_pixels: bool, has_polarity: bool) -> Callable[[SortingArguments], None]:
    """The launch's dynamic shared memory must hold `height + 1` int32."""

    def sort_events(arguments: SortingArguments) -> None:
        shared_times = cuda.shared.array(_TIME_RANGE_WORDS, np.float64)
        subtotals = cuda.shared.array(SORTING_THREADS, np.int32)
        row_starts = cuda.shared.array(0, np.int32)  # every block computes them, which saves a launch
        time_ranges = arguments.time_ranges
        thread = np.int64(cuda.threadIdx.x)
        if arguments.phase == COPY_PHASE:
            _copy_and_clear(arguments, detects_hot_pixels)
        elif arguments.phase == CONVERT_PHASE:
            _convert_events(arguments, detects_hot_pixels, has_polarity)
        elif arguments.phase == RANK_PHASE:
            block_range = _reduce_time_range(shared_times, _rank_events(arguments, detects_hot_pixels))
            if thread == 0:
                time_ranges[cuda.blockIdx.x] = block_range.earliest
                time_ranges[SORTING_THREADS + cuda.blockIdx.x] = block_range.latest
        else:
            block_range = _TimeRange(time_ranges[thread], time_ranges[SORTING_THREADS + thread])
            window_range = _reduce_time_range(shared_times, block_range)
            _compute_row_starts(arguments.row_counters, arguments.height, subtotals, row_starts)
            _scatter_events(arguments, row_starts, window_range.earliest, has_polarity)
            _finish_window(arguments, row_starts, window_range)

    return sort_events
