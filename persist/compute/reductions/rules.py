"""What each reduction computes for one particle and one matrix. Every kernel, CPU or GPU, calls these.

Each multiplication that feeds an addition is an explicit `fma`, so that no compiler changes the bits. `plan` and
`parameters` are the two parts of a plan (see `layout`).
"""

from typing import Any, NamedTuple

import numpy as np

from persist.compute.layout import LOW_32_BITS
from persist.compute.reductions.layout import AXIS_COUNT, BIN_COUNTS, EDGE_OFFSETS, HAS_EXACT_WIDTHS
from persist.jit.intrinsics import fma
from persist.jit.portable import portable

NO_MATRIX = -1
NO_CELL = -1
_HALF = np.float32(0.5)
_ZERO = np.float32(0)


@portable
def load_triple(numbers: Any, first: int) -> Any:
    return numbers[first], numbers[first + 1], numbers[first + 2]


@portable
def load_row(coefficients: Any, pitch: int, matrix_index: int, axis: int) -> Any:
    """Return the factors of x, y and t, and the offset."""
    first = 4 * axis * pitch + matrix_index
    return (
        coefficients[first],
        coefficients[first + pitch],
        coefficients[first + 2 * pitch],
        coefficients[first + 3 * pitch],
    )


@portable
def load_matrix(coefficients: Any, pitch: int, matrix_index: int) -> Any:
    return (
        load_row(coefficients, pitch, matrix_index, 0),
        load_row(coefficients, pitch, matrix_index, 1),
        load_row(coefficients, pitch, matrix_index, 2),
    )


@portable
def project_row(row: Any, particle: Any, has_offsets: bool) -> Any:
    """An absent offset is stored as -0.0, which changes no value, so `has_offsets` affects only the speed."""
    product = fma(row[2], particle[2], fma(row[1], particle[1], row[0] * particle[0]))
    return product + row[3] if has_offsets else product


@portable
def project_matrix(matrix: Any, particle: Any, has_offsets: bool) -> Any:
    return (
        project_row(matrix[0], particle, has_offsets),
        project_row(matrix[1], particle, has_offsets),
        project_row(matrix[2], particle, has_offsets),
    )


# Nearest


@portable
def compute_squared_distance(q: Any, weights: Any, is_weighted: bool) -> Any:
    """Return NaN or inf, and so nothing that is less than a distance, unless `q` is finite."""
    scaled = (weights[0] * q[0], weights[1] * q[1], weights[2] * q[2]) if is_weighted else q
    return fma(scaled[2], q[2], fma(scaled[1], q[1], scaled[0] * q[0]))


@portable
def insert_candidate(
    distances: Any, indices: Any, first: int, k: int, distance: Any, matrix_index: int
) -> Any:
    """Put a matrix into the sorted list of `k` at `first`, whose last distance it beats. Return the new last one.

    Candidates arrive in the order of their indices, so one that ties goes behind.
    """
    position = first + k - 1
    while position > first and distance < distances[position - 1]:
        distances[position] = distances[position - 1]
        indices[position] = indices[position - 1]
        position -= 1
    distances[position] = distance
    indices[position] = matrix_index
    return distances[first + k - 1]


@portable
def clear_candidates(distances: Any, indices: Any, first: int, count: int) -> None:
    for position in range(first, first + count):
        distances[position] = np.inf
        indices[position] = NO_MATRIX


# Gate


@portable
def is_inside_gate(q: Any, lower: Any, upper: Any) -> Any:
    """`lower` is finite, so that -inf is outside."""
    is_inside_x = (lower[0] <= q[0]) & (q[0] < upper[0])
    is_inside_y = (lower[1] <= q[1]) & (q[1] < upper[1])
    return is_inside_x & is_inside_y & (lower[2] <= q[2]) & (q[2] < upper[2])


# Histogram


class Axis(NamedTuple):
    lower: Any
    scale: Any  # bins for each unit of q
    width: Any
    bin_count: Any  # int32
    edge_offset: Any  # int32


class Grid(NamedTuple):
    """A histogram's bins. The coefficient table has the histogram's axes first."""

    axes: tuple[Axis, Axis, Axis]
    axis_count: int
    edges: Any
    has_exact_widths: bool


@portable
def load_axis(plan: Any, parameters: Any, axis: int) -> Axis:
    lower, scale, width = load_triple(parameters, 3 * axis)
    return Axis(lower, scale, width, np.int32(plan[BIN_COUNTS + axis]), np.int32(plan[EDGE_OFFSETS + axis]))


@portable
def load_grid(plan: Any, parameters: Any, edges: Any) -> Grid:
    axes = load_axis(plan, parameters, 0), load_axis(plan, parameters, 1), load_axis(plan, parameters, 2)
    return Grid(axes, plan[AXIS_COUNT], edges, plan[HAS_EXACT_WIDTHS] != 0)


@portable
def find_nearest_edge(value: Any, axis: Axis) -> Any:
    """Return an index from 0 to `bin_count`; 0 for NaN. Rounding can move it only near the middle of a bin."""
    position = fma(value - axis.lower, axis.scale, _HALF)
    position = position if position > _ZERO else _ZERO
    last = np.float32(axis.bin_count)
    return np.int32(position if position < last else last)


@portable
def compute_edge(axis: Axis, index: Any) -> Any:
    return fma(axis.width, np.float32(index), axis.lower)


@portable
def extend_cell(cell: Any, value: Any, axis: Axis, edges: Any, has_exact_widths: bool) -> Any:
    """Add an axis to a flat bin index. Comparing `value` with the nearest edge makes the bin exact."""
    index = find_nearest_edge(value, axis)
    edge = compute_edge(axis, index) if has_exact_widths else edges[axis.edge_offset + index]
    index = np.int32(index if value >= edge else index - 1)
    is_inside = (cell >= 0) & (np.uint32(index) < np.uint32(axis.bin_count))
    return np.int32(cell * axis.bin_count + index if is_inside else NO_CELL)


@portable
def find_cell(matrix: Any, particle: Any, grid: Grid) -> Any:
    """Return the flat index of the bin that a particle falls in under a matrix, or NO_CELL."""
    edges = grid.edges
    is_exact = grid.has_exact_widths
    cell = extend_cell(np.int32(0), project_row(matrix[0], particle, True), grid.axes[0], edges, is_exact)
    if grid.axis_count > 1:
        cell = extend_cell(cell, project_row(matrix[1], particle, True), grid.axes[1], edges, is_exact)
    if grid.axis_count > 2:
        cell = extend_cell(cell, project_row(matrix[2], particle, True), grid.axes[2], edges, is_exact)
    return cell


@portable
def combine_scores(score: int, other: int, is_peak: bool) -> int:
    """Combine the running scores of two sets of votes for one matrix, in any order."""
    return max(score, other) if is_peak else score + other


@portable
def score_vote(old_count: Any, weight: Any, cell: Any, is_peak: bool) -> Any:
    """Return the running score of one vote, given the count that its cell had.

    For the sum of squares that is the increase. For the peak it is the new count above the cell's complement, so
    that the greatest has the highest count and the lowest cell; weights are then never negative.
    """
    count = np.int64(old_count) + weight
    if is_peak:
        return count << 32 | LOW_32_BITS - cell if count else 0
    return weight * (count + old_count)


@portable
def get_final_score(running_score: Any, is_peak: bool) -> Any:
    return running_score >> 32 if is_peak else running_score
