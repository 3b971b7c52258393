"""The CPU's scoring kernels. Each image is built in bands that fit the L2 cache.

For bilinear voting a band has a margin of one cell, so that no corner needs a bounds check. One column serves
as both the right margin of a row and the left margin of the next.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types

from persist.array_types import Array
from persist.jit.compiler import compile_entry_point, compiled
from persist.jit.intrinsics import add_pair, fma, prefer_wide_vectors
from persist.motion.backends import voting
from persist.motion.backends.base import DT_COLUMN, WEIGHT_COLUMN, X_COLUMN, Y_COLUMN, SortedWindow
from persist.motion.backends.events import find_nearest_cell
from persist.motion.backends.voting import INVALID_INDEX, ONE, Band, get_cell_dtype
from persist.motion.warps import linear

# A vectorised loop computes the cell indices of one chunk of events, and then a scalar loop adds their votes.
_NEAREST_CHUNK_SIZE = 2048
_BILINEAR_CHUNK_SIZE = 256  # smaller, since the shares take cache too
_DISCARD_CELL_COUNT = 16  # these precede the band and take the votes that miss it, which avoids a branch
_SPARSE_CELLS_PER_VOTE = 8  # above this ratio, revisiting the voted cells is faster than scanning the band

load_parameters = compiled(inline=True)(linear.load_parameters)
warp_event = compiled(inline=True)(linear.create_warp_function(fma))
find_source_rows = compiled(inline=True)(linear.find_source_rows)
compute_bilinear_vote = compiled(inline=True)(voting.compute_bilinear_vote)


class Scratch(NamedTuple):
    """One thread's working memory."""

    cells: Array  # the discard cells, then one band
    cell_indices: Array  # of the events in a chunk
    shares: Array  # of a chunk's bilinear votes; empty for nearest voting


def allocate_scratch(
    width: int, band_height: int, is_bilinear: bool, allocate_zeros: Callable[..., Array] = np.zeros
) -> Scratch:
    cell_count = _DISCARD_CELL_COUNT + (band_height + 2) * (width + 1) + 1
    share_count = 4 * _BILINEAR_CHUNK_SIZE if is_bilinear else 0
    return Scratch(
        cells=allocate_zeros((cell_count,), get_cell_dtype(is_bilinear)),
        cell_indices=allocate_zeros((_NEAREST_CHUNK_SIZE,), np.uint32),
        shares=allocate_zeros((share_count,), np.float32),
    )


@compiled()
def _add_nearest_votes(
    parameters: Any, columns: Any, start: int, stop: int, band: Band, cells: Any, cell_indices: Any
) -> None:
    prefer_wide_vectors()
    x = columns[X_COLUMN, start:stop]
    y = columns[Y_COLUMN, start:stop]
    dt = columns[DT_COLUMN, start:stop]
    for index in range(len(x)):
        u, v = warp_event(parameters, x[index], y[index], dt[index])
        cell = find_nearest_cell(u, v, band.width, band.top, band.bottom)
        if cell == INVALID_INDEX:
            cell_indices[index] = np.int32(index & (_DISCARD_CELL_COUNT - 1))
        else:
            cell_indices[index] = np.int32(_DISCARD_CELL_COUNT + cell)
    if len(columns) > WEIGHT_COLUMN:
        weights = columns[WEIGHT_COLUMN, start:stop]
        for index in range(len(x)):
            cells[cell_indices[index]] += np.int32(weights[index])
    else:
        for index in range(len(x)):
            cells[cell_indices[index]] += 1


@compiled()
def _add_bilinear_votes(
    parameters: Any, columns: Any, start: int, stop: int, band: Band, scratch: Scratch
) -> None:
    prefer_wide_vectors()
    cells, cell_indices, shares = scratch
    x = columns[X_COLUMN, start:stop]
    y = columns[Y_COLUMN, start:stop]
    dt = columns[DT_COLUMN, start:stop]
    has_polarity = len(columns) > WEIGHT_COLUMN
    weights = columns[-1, start:stop]  # read even without polarity, so that the loop has no conditional load
    row_stride = band.width + 1
    for index in range(len(x)):
        u, v = warp_event(parameters, x[index], y[index], dt[index])
        weight = weights[index]
        vote = compute_bilinear_vote(u, v, weight if has_polarity else ONE, band)
        cell_indices[index] = (
            np.int32(_DISCARD_CELL_COUNT + vote.lower_row * row_stride + vote.right_column)
            if vote.overlaps_band
            else np.int32(2 * index & (_DISCARD_CELL_COUNT - 1))
        )
        # All upper pairs, then all lower pairs. LLVM does not vectorise the loop if the 2 is factored out.
        shares[2 * index] = vote.upper_left
        shares[2 * index + 1] = vote.upper_right
        shares[2 * _BILINEAR_CHUNK_SIZE + 2 * index] = vote.lower_left
        shares[2 * _BILINEAR_CHUNK_SIZE + 2 * index + 1] = vote.lower_right
    upper_row_address = np.int64(cells.ctypes.data)
    lower_row_address = upper_row_address + 8 * row_stride
    shares_address = np.int64(shares.ctypes.data)
    for index in range(len(x)):  # a cell and a pair of shares are 8 bytes each
        add_pair(upper_row_address + 8 * np.int64(cell_indices[index]), shares_address + 8 * index)
        add_pair(
            lower_row_address + 8 * np.int64(cell_indices[index]),
            shares_address + 8 * (_BILINEAR_CHUNK_SIZE + index),
        )


@compiled(nogil=True)
def _fill_band(
    candidate: Array, window: SortedWindow, width: int, top: int, bottom: int, scratch: Scratch
) -> int:
    """Returns the number of events warped. Up to _NEAREST_CHUNK_SIZE, `cell_indices` then lists all their cells."""
    row_starts, columns, span = window
    cells, cell_indices, shares = scratch
    is_bilinear = len(shares) > 0
    parameters = load_parameters(candidate, 0)
    height = len(row_starts) - 1
    start_row, stop_row = find_source_rows(parameters, width, height, span, top, bottom, is_bilinear)
    start = row_starts[start_row]
    stop = row_starts[stop_row]
    band = Band(np.int32(width), np.int32(top), np.int32(bottom))
    if is_bilinear:
        for chunk_start in range(start, stop, _BILINEAR_CHUNK_SIZE):
            chunk_stop = min(chunk_start + _BILINEAR_CHUNK_SIZE, stop)
            chunk_scratch = Scratch(
                cells, cell_indices[(chunk_start - start) % _NEAREST_CHUNK_SIZE :], shares
            )
            _add_bilinear_votes(parameters, columns, chunk_start, chunk_stop, band, chunk_scratch)
    else:
        for chunk_start in range(start, stop, _NEAREST_CHUNK_SIZE):
            chunk_stop = min(chunk_start + _NEAREST_CHUNK_SIZE, stop)
            _add_nearest_votes(parameters, columns, chunk_start, chunk_stop, band, cells, cell_indices)
    return int(stop - start)


@numba.njit(fastmath={"reassoc"}, _nrt=False)  # type: ignore[untyped-decorator]
def _sum_and_clear(cells: Any) -> tuple[Any, Any]:
    """Returns the sum and the sum of squares. Float sums are vectorised only if they may be reassociated."""
    prefer_wide_vectors()
    total = sum_of_squares = cells[0] * 0
    for index in range(len(cells)):
        value = cells[index]
        cells[index] = 0
        total = total + value
        sum_of_squares = sum_of_squares + value * value
    return total, sum_of_squares


@compiled(inline=True)
def _sum_and_clear_sparse(cells: Any, cell_indices: Any) -> tuple[Any, Any]:
    total = sum_of_squares = cells[0] * 0
    for index in cell_indices:
        value = cells[index]
        cells[index] = 0
        total = total + value
        sum_of_squares = sum_of_squares + value * value
    return total, sum_of_squares


@compiled()
def _reduce_band(scratch: Scratch, event_count: int, width: int, band_height: int, moments: Any) -> None:
    """Adds the band's sum and sum of squares to `moments`, and clears every cell."""
    cells, cell_indices, shares = scratch
    cells[:_DISCARD_CELL_COUNT] = 0
    row_stride = width + 1  # of a bilinear band
    if len(shares):
        cells_per_vote = 4
        end = _DISCARD_CELL_COUNT + (band_height + 1) * row_stride
        cells[_DISCARD_CELL_COUNT : _DISCARD_CELL_COUNT + row_stride] = 0  # the top margin
        cells[_DISCARD_CELL_COUNT:end:row_stride] = 0  # the side margins
        cells[end : end + row_stride + 1] = 0  # the bottom margin
    else:
        cells_per_vote = 1
        end = _DISCARD_CELL_COUNT + band_height * width
    if event_count <= _NEAREST_CHUNK_SIZE and event_count * cells_per_vote * _SPARSE_CELLS_PER_VOTE < end:
        for corner in range(cells_per_vote):
            corner_offset = (corner >> 1) * row_stride + (corner & 1)
            total, sum_of_squares = _sum_and_clear_sparse(cells[corner_offset:], cell_indices[:event_count])
            moments[0] += total
            moments[1] += sum_of_squares
    else:
        total, sum_of_squares = _sum_and_clear(cells[:end])
        moments[0] += total
        moments[1] += sum_of_squares


@compiled(nogil=True)
def _accumulate_moments(
    parameters: Array, window: SortedWindow, width: int, band_height: int, scratch: Scratch, moments: Array
) -> None:
    """Adds the sum and the sum of squares of each candidate's image to its row of `moments`."""
    height = len(window.row_starts) - 1
    for candidate in range(len(parameters)):
        for top in range(0, height, band_height):
            bottom = min(top + band_height, height)
            event_count = _fill_band(parameters[candidate], window, width, top, bottom, scratch)
            if event_count:
                _reduce_band(scratch, event_count, width, bottom - top, moments[candidate])


@functools.cache
def compile_moment_accumulator(is_bilinear: bool) -> Callable[..., None]:
    """Returns `_accumulate_moments` without numba's dispatch, which is slow for named tuples."""
    table = types.float32[:, ::1]
    window = types.NamedTuple([types.int32[::1], table, types.float64], SortedWindow)
    cells = numba.from_dtype(get_cell_dtype(is_bilinear))[::1]
    scratch = types.NamedTuple([cells, types.uint32[::1], types.float32[::1]], Scratch)
    return compile_entry_point(
        _accumulate_moments, table, window, types.int64, types.int64, scratch, types.float64[:, ::1]
    )


def render_image(candidate: Array, window: SortedWindow, width: int, height: int, is_bilinear: bool) -> Array:
    """Returns the image for one row of warp parameters. Both backends use this: one image is too little for a GPU."""
    scratch = allocate_scratch(width, height, is_bilinear)
    _fill_band(candidate, window, width, 0, height, scratch)
    margin = 1 if is_bilinear else 0
    cell_count = (height + margin) * (width + margin)
    cells = scratch.cells[_DISCARD_CELL_COUNT:][:cell_count].reshape(height + margin, -1)
    return cells[margin:, margin:].astype(np.float64)
