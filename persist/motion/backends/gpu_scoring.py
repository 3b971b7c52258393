"""The scoring kernel. Each block takes one candidate, and builds its image in shared memory, one band at a time.

Events are loaded in groups of four.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from persist.gpu.intrinsics import device_function, fma, load_float32x4
from persist.motion.backends.base import DT_COLUMN, WEIGHT_COLUMN
from persist.motion.backends.gpu_layout import BAND_RANGE_WORDS, SCORING_THREADS, ScoringArguments
from persist.motion.backends.gpu_voting import Moments, add_bilinear_vote, create_nearest_vote_function
from persist.motion.backends.voting import ONE, Band, get_cell_dtype
from persist.motion.warps import linear
from persist.motion.warps.linear import PARAMETER_COUNT

load_parameters = device_function(linear.load_parameters)
warp_event = device_function(linear.create_warp_function(fma))
find_source_rows = device_function(linear.find_source_rows)


@device_function
def _find_band_ranges(
    arguments: ScoringArguments, parameters: Any, first_top: int, is_bilinear: bool, band_ranges: Any
) -> None:
    """Stores the start and stop group of each band from row `first_top` on.

    One thread takes each band, since this takes as long as filling a small band.
    """
    span = arguments.span[0]
    for band_index in range(cuda.threadIdx.x, BAND_RANGE_WORDS // 2, SCORING_THREADS):
        top = first_top + band_index * arguments.band_height
        if top < arguments.height:
            bottom = min(top + arguments.band_height, arguments.height)
            start_row, stop_row = find_source_rows(
                parameters, arguments.width, arguments.height, span, top, bottom, is_bilinear
            )
            start_group = arguments.row_starts[start_row] >> 2
            stop_group = (arguments.row_starts[stop_row] + 3) >> 2
            band_ranges[2 * band_index] = start_group
            band_ranges[2 * band_index + 1] = stop_group


@device_function
def _clear_band(words: Any, size_bytes: int) -> None:
    index = np.uint32(2 * cuda.threadIdx.x)
    while index < np.uint32((size_bytes + 7) >> 3):
        words[index] = words[index + np.uint32(1)] = 0  # compiles to one 128-bit store
        index = np.uint32(index + np.uint32(2 * SCORING_THREADS))


@device_function
def _store_block_moments(words: Any, moments: Moments, out: Any) -> None:
    """Sums the threads' moments in the shared `words`, and stores the result in the block's row of `out`."""
    thread = np.int64(cuda.threadIdx.x)
    words[thread] = moments.total
    words[SCORING_THREADS + thread] = moments.sum_of_squares
    distance = SCORING_THREADS // 2
    while True:  # the compiler would duplicate a barrier in the loop's condition
        cuda.syncthreads()
        if distance == 0:
            break
        if thread < distance:
            words[thread] += words[thread + distance]
            words[SCORING_THREADS + thread] += words[SCORING_THREADS + thread + distance]
        distance >>= 1
    if thread < 2:
        out[2 * cuda.blockIdx.x + thread] = words[thread * SCORING_THREADS]


def create_scoring_kernel(is_bilinear: bool, has_polarity: bool) -> Callable[[ScoringArguments], None]:
    """The launch's dynamic shared memory must hold one band, and two float64 for each thread."""
    add_vote = add_bilinear_vote if is_bilinear else create_nearest_vote_function(has_polarity)
    cell_type = get_cell_dtype(is_bilinear).type
    cell_bytes = get_cell_dtype(is_bilinear).itemsize
    sum_type: Any = np.float64 if is_bilinear else np.int64

    @device_function
    def fill_band(
        arguments: ScoringArguments,
        parameters: Any,
        start_group: int,
        stop_group: int,
        cells: Any,
        band: Band,
        moments: Moments,
    ) -> Moments:
        """The extra events in the first and last groups cannot reach the band."""
        columns = arguments.sorted_columns
        groups_per_column = arguments.column_stride >> 2
        group = np.uint32(start_group + cuda.threadIdx.x)
        while group < stop_group:
            x = load_float32x4(columns, group)
            y = load_float32x4(columns, groups_per_column + group)
            dt = load_float32x4(columns, DT_COLUMN * groups_per_column + group)
            if has_polarity:
                weights = load_float32x4(columns, WEIGHT_COLUMN * groups_per_column + group)
            else:
                weights = (ONE, ONE, ONE, ONE)
            for index in range(4):
                u, v = warp_event(parameters, x[index], y[index], dt[index])
                moments = add_vote(cells, u, v, weights[index], band, moments)
            group = np.uint32(group + np.uint32(SCORING_THREADS))
        return moments

    def score_candidates(arguments: ScoringArguments) -> None:
        cells = cuda.shared.array(0, cell_type)
        words = cuda.shared.array(0, np.float64, alignment=16)  # aliases `cells`
        band_ranges = cuda.shared.array(BAND_RANGE_WORDS, np.uint32)
        parameters = load_parameters(arguments.parameters, PARAMETER_COUNT * np.int64(cuda.blockIdx.x))  # type: ignore[arg-type]
        moments = Moments(sum_type(0), sum_type(0))
        top = 0
        range_index = 0
        while top < arguments.height:
            bottom = min(top + arguments.band_height, arguments.height)
            if range_index == 0:
                _find_band_ranges(arguments, parameters, top, is_bilinear, band_ranges)
            _clear_band(words, (bottom - top) * arguments.width * cell_bytes)
            cuda.syncthreads()  # the band is clear and its range is stored before the first vote
            band = Band(np.int32(arguments.width), np.int32(top), np.int32(bottom))
            start_group = band_ranges[range_index]
            stop_group = band_ranges[range_index + 1]
            moments = fill_band(arguments, parameters, start_group, stop_group, cells, band, moments)
            cuda.syncthreads()  # every vote is added before the memory is reused
            top = bottom
            range_index = (range_index + 2) & (BAND_RANGE_WORDS - 1)
        _store_block_moments(words, moments, arguments.moments)

    return score_candidates
