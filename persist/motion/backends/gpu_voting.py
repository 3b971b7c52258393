"""Device functions that add one vote to a band in shared memory, and keep a thread's running sums.

The band is never read back. An atomic add returns the cell's old value, and adding w to the cell raises the sum
of squares by w * (2 * old + w).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from persist.gpu.intrinsics import add_shared_float64, device_function
from persist.motion.backends import voting
from persist.motion.backends.voting import INVALID_INDEX, Band

find_nearest_cell = device_function(voting.find_nearest_cell)
compute_bilinear_vote = device_function(voting.compute_bilinear_vote)


class Moments(NamedTuple):
    """One thread's contribution to an image: int64 for nearest voting, and float64 for bilinear."""

    total: Any
    sum_of_squares: Any


def create_nearest_vote_function(has_polarity: bool) -> Callable[..., Moments]:
    @device_function
    def add_nearest_vote(cells: Any, u: Any, v: Any, weight: Any, band: Band, moments: Moments) -> Moments:
        """A miss adds 0 to the cell with the thread's index, since a branch would serialize the thread's votes."""
        cell = find_nearest_cell(u, v, band.width, band.top, band.bottom)
        increment = np.int32(np.int32(weight) if cell != INVALID_INDEX else np.int32(0))
        old = cuda.atomic.add(
            cells, np.uint32(cell if cell != INVALID_INDEX else cuda.threadIdx.x), increment
        )
        total = moments.total + increment
        if has_polarity:
            return Moments(total, moments.sum_of_squares + increment * (old + old + increment))
        # The increment is 0 or 1, so a 32-bit unsigned multiplication suffices.
        return Moments(
            total, moments.sum_of_squares + np.int64(np.uint32(increment)) * np.uint32(old + old + 1)
        )

    return add_nearest_vote


@device_function
def _add_share(cells: Any, cell: int, share: Any, moments: Moments) -> Moments:
    total, sum_of_squares = moments
    if cell != INVALID_INDEX:
        old = add_shared_float64(cells, np.uint32(cell), share)
        total = total + share
        sum_of_squares = sum_of_squares + share * (old + old + share)
    return Moments(total, sum_of_squares)


@device_function
def _add_row_shares(
    cells: Any, right_column: int, row: int, left_share: Any, right_share: Any, band: Band, moments: Moments
) -> Moments:
    if 0 <= row < band.bottom - band.top:
        cell = row * band.width + right_column
        left_cell = cell - 1 if right_column > 0 else INVALID_INDEX
        moments = _add_share(cells, left_cell, np.float64(left_share), moments)
        right_cell = cell if right_column < band.width else INVALID_INDEX
        moments = _add_share(cells, right_cell, np.float64(right_share), moments)
    return moments


@device_function
def add_bilinear_vote(cells: Any, u: Any, v: Any, weight: Any, band: Band, moments: Moments) -> Moments:
    vote = compute_bilinear_vote(u, v, weight, band)
    if vote.overlaps_band:
        column = vote.right_column
        row = vote.lower_row
        moments = _add_row_shares(cells, column, row - 1, vote.upper_left, vote.upper_right, band, moments)
        moments = _add_row_shares(cells, column, row, vote.lower_left, vote.lower_right, band, moments)
    return moments
