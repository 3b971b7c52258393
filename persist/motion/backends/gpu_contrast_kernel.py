"""The estimator's kernel. Each candidate has a canvas in device memory, and several blocks that share its work.

A search evaluates about ten candidates at a time, so one block for each would leave most of the GPU idle. The
kernel is launched once for each phase, since each needs the whole grid to have finished the previous one:

1. Clear the canvases and fetch the candidates. In a window's first launch, also undistort and hash its events.
2. Add the votes.
3. Measure: each block stores its part of the contrast, of the gradient's moments, or of the pixel counts.
"""

from typing import Any

import numpy as np
from numba import cuda

from persist.gpu.intrinsics import add_atomically, device_function, fma
from persist.motion.backends import contrast
from persist.motion.backends.base import DT_COLUMN, WEIGHT_COLUMN, X_COLUMN, Y_COLUMN
from persist.motion.backends.contrast import BLUR_RADIUS, MOMENT_COUNT, Canvas, PixelCounts
from persist.motion.backends.gpu_layout import (
    CLEAR_PHASE,
    CONTRAST_THREADS,
    GRADIENT_TASK,
    PIXEL_TASK,
    VOTE_PHASE,
    ContrastArguments,
)
from persist.motion.backends.voting import ONE
from persist.motion.warps import models

_HASH_COLUMN = DT_COLUMN + 1
_PIXEL_FIELD_COUNT = len(PixelCounts._fields)

warp_event = device_function(models.create_warp_function(device_function, fma))
load_parameters = device_function(models.load_parameters)
hash_event = device_function(contrast.hash_event)
normalize_time = device_function(contrast.create_time_function(fma))
interpolate_ray = device_function(contrast.create_ray_function(fma))
locate_vote = device_function(contrast.create_vote_function(fma))
split_vote = device_function(contrast.split_vote)
blur_values = device_function(contrast.create_blur_function(fma))
compute_position_gradient = device_function(contrast.compute_position_gradient)
round_gradient = device_function(contrast.round_gradient)
find_pixel_cell = device_function(contrast.find_pixel_cell)
is_near_border = device_function(contrast.is_near_border)
count_partners = device_function(contrast.count_partners)


@device_function
def _get_candidate(arguments: ContrastArguments) -> Any:
    return np.int64(np.uint32(cuda.blockIdx.x) // np.uint32(arguments.blocks_per_candidate))


@device_function
def _get_candidate_indices(arguments: ContrastArguments, count: int) -> range:
    """Returns this thread's part of a loop over `count` items that its candidate's blocks share."""
    block = cuda.blockIdx.x - _get_candidate(arguments) * arguments.blocks_per_candidate
    return range(
        block * CONTRAST_THREADS + cuda.threadIdx.x, count, arguments.blocks_per_candidate * CONTRAST_THREADS
    )


@device_function
def _get_grid_indices(count: int) -> range:
    return range(
        cuda.blockIdx.x * CONTRAST_THREADS + cuda.threadIdx.x, count, cuda.gridDim.x * CONTRAST_THREADS
    )


@device_function
def _load_canvas(arguments: ContrastArguments) -> Canvas:
    return Canvas(
        np.float32(arguments.u_scale),
        np.float32(arguments.v_scale),
        np.float32(arguments.u_offset),
        np.float32(arguments.v_offset),
        np.int32(arguments.width),
        np.int32(arguments.height),
    )


@device_function
def _load_event(columns: Any, stride: int, index: int) -> tuple[Any, Any, Any]:
    return (
        columns[X_COLUMN * stride + index],
        columns[Y_COLUMN * stride + index],
        columns[DT_COLUMN * stride + index],
    )


@device_function
def _load_weight(arguments: ContrastArguments, index: int) -> Any:
    weight_index = WEIGHT_COLUMN * arguments.column_stride + index
    return np.int32(arguments.sorted_columns[weight_index] if arguments.has_polarity else ONE)


@device_function
def _is_in_sample(arguments: ContrastArguments, index: int, threshold: int) -> Any:
    return arguments.prepared_columns[_HASH_COLUMN * arguments.column_stride + index] < np.float32(threshold)


@device_function
def _prepare_events(arguments: ContrastArguments) -> None:
    stride = arguments.column_stride
    out = arguments.prepared_columns
    for index in _get_grid_indices(arguments.event_count):
        x, y, dt = _load_event(arguments.sorted_columns, stride, index)
        time = normalize_time(dt, np.float32(arguments.inverse_span))
        out[DT_COLUMN * stride + index] = time
        out[_HASH_COLUMN * stride + index] = np.int32(hash_event(x, y, time))
        if arguments.table_width:
            out[X_COLUMN * stride + index] = interpolate_ray(
                arguments.ray_table, arguments.table_width, x, y, 0
            )
            out[Y_COLUMN * stride + index] = interpolate_ray(
                arguments.ray_table, arguments.table_width, x, y, 1
            )
        else:
            out[X_COLUMN * stride + index] = x
            out[Y_COLUMN * stride + index] = y


@device_function
def _clear_and_fetch(arguments: ContrastArguments) -> None:
    for index in _get_grid_indices(arguments.parameter_count):
        arguments.parameters[index] = arguments.host_parameters[index]
    cell_count = arguments.width * arguments.height
    first_cell = _get_candidate(arguments) * cell_count
    for cell in _get_candidate_indices(arguments, cell_count):
        arguments.cells[first_cell + cell] = 0


@device_function
def _add_votes(arguments: ContrastArguments) -> None:
    canvas = _load_canvas(arguments)
    candidate = _get_candidate(arguments)
    parameters = load_parameters(arguments.parameters, candidate)
    first_cell = candidate * arguments.width * arguments.height
    stride = arguments.column_stride
    for index in _get_candidate_indices(arguments, arguments.event_count):
        if not _is_in_sample(arguments, index, arguments.threshold):
            continue
        x, y, time = _load_event(arguments.prepared_columns, stride, index)
        u, v = warp_event(arguments.model_code, parameters, x, y, time)
        vote = locate_vote(u, v, canvas)
        if vote.is_inside:
            upper_left, upper_right, lower_left, lower_right = split_vote(
                vote, _load_weight(arguments, index)
            )
            cell = first_cell + vote.cell
            add_atomically(arguments.cells, cell, upper_left)
            add_atomically(arguments.cells, cell + 1, upper_right)
            add_atomically(arguments.cells, cell + arguments.width, lower_left)
            add_atomically(arguments.cells, cell + arguments.width + 1, lower_right)


@device_function
def _store_block_sum(shared: Any, value: Any, out: Any, index: int) -> None:
    """Stores the sum of the threads' values. Its order is fixed, so that runs repeat exactly."""
    thread = np.int64(cuda.threadIdx.x)
    shared[thread] = value
    distance = CONTRAST_THREADS // 2
    while True:  # the compiler would duplicate a barrier in the loop's condition
        cuda.syncthreads()
        if distance == 0:
            break
        if thread < distance:
            shared[thread] += shared[thread + distance]
        distance >>= 1
    if thread == 0:
        out[index] = shared[0]


@device_function
def _blur_column(cells: Any, top: int, width: int) -> Any:
    return blur_values(
        cells[top], cells[top + width], cells[top + 2 * width], cells[top + 3 * width], cells[top + 4 * width]
    )


@device_function
def _sum_blurred_squares(arguments: ContrastArguments) -> float:
    """The image is blurred as one long row: its margins keep the ends of adjacent rows apart."""
    cells = arguments.cells
    width = arguments.width
    first_cell = _get_candidate(arguments) * width * arguments.height
    end = width * (arguments.height - 2 * BLUR_RADIUS) - 2 * BLUR_RADIUS
    total = 0.0
    for cell in _get_candidate_indices(arguments, end):
        corner = first_cell + cell
        value = blur_values(
            _blur_column(cells, corner, width),
            _blur_column(cells, corner + 1, width),
            _blur_column(cells, corner + 2, width),
            _blur_column(cells, corner + 3, width),
            _blur_column(cells, corner + 4, width),
        )
        total += np.float64(value * value)
    return total


@device_function
def _compute_change(arguments: ContrastArguments, axis: int, event: Any, position: Any, gradient: Any) -> Any:
    x, y, time = event
    u, v = warp_event(arguments.model_code, load_parameters(arguments.parameters, axis + 1), x, y, time)
    return round_gradient(gradient, u - position[0], v - position[1], _load_canvas(arguments))


@device_function
def _store_gradient_moments(arguments: ContrastArguments, shared: Any) -> None:
    canvas = _load_canvas(arguments)
    parameters = load_parameters(arguments.parameters, 0)
    xx = xy = yy = xz = yz = zz = 0.0
    for index in _get_grid_indices(arguments.event_count):
        if not _is_in_sample(arguments, index, arguments.gradient_threshold):
            continue
        event = _load_event(arguments.prepared_columns, arguments.column_stride, index)
        position = warp_event(arguments.model_code, parameters, event[0], event[1], event[2])
        vote = locate_vote(position[0], position[1], canvas)
        if vote.is_inside:
            gradient = compute_position_gradient(arguments.cells, vote, arguments.width)
            x = _compute_change(arguments, 0, event, position, gradient)
            y = _compute_change(arguments, 1, event, position, gradient)
            z = _compute_change(arguments, 2, event, position, gradient)
            xx += x * x
            xy += x * y
            yy += y * y
            xz += x * z
            yz += y * z
            zz += z * z
    first = MOMENT_COUNT * cuda.blockIdx.x
    _store_block_sum(shared, xx, arguments.block_sums, first)
    _store_block_sum(shared, xy, arguments.block_sums, first + 1)
    _store_block_sum(shared, yy, arguments.block_sums, first + 2)
    _store_block_sum(shared, xz, arguments.block_sums, first + 3)
    _store_block_sum(shared, yz, arguments.block_sums, first + 4)
    _store_block_sum(shared, zz, arguments.block_sums, first + 5)


@device_function
def _find_event_pixel(arguments: ContrastArguments, index: int) -> Any:
    x, y, _ = _load_event(arguments.sorted_columns, arguments.column_stride, index)
    return find_pixel_cell(x, y, arguments.width)


@device_function
def _add_pixel_votes(arguments: ContrastArguments) -> None:
    for index in _get_grid_indices(arguments.event_count):
        add_atomically(arguments.cells, _find_event_pixel(arguments, index), _load_weight(arguments, index))


@device_function
def _store_pixel_counts(arguments: ContrastArguments, shared: Any) -> None:
    same = right = below = diagonal = border = 0.0
    for index in _get_grid_indices(arguments.event_count):
        weight = _load_weight(arguments, index)
        partners = count_partners(arguments.cells, _find_event_pixel(arguments, index), arguments.width)
        same += weight * partners[0]
        right += weight * partners[1]
        below += weight * partners[2]
        diagonal += weight * partners[3]
        x, y, _ = _load_event(arguments.sorted_columns, arguments.column_stride, index)
        if is_near_border(x, y, arguments.width, arguments.height):
            border += 1.0
    first = _PIXEL_FIELD_COUNT * cuda.blockIdx.x
    _store_block_sum(shared, same, arguments.block_sums, first)
    _store_block_sum(shared, right, arguments.block_sums, first + 1)
    _store_block_sum(shared, below, arguments.block_sums, first + 2)
    _store_block_sum(shared, diagonal, arguments.block_sums, first + 3)
    _store_block_sum(shared, border, arguments.block_sums, first + 4)


def measure_contrast(arguments: ContrastArguments) -> None:
    shared = cuda.shared.array(CONTRAST_THREADS, np.float64)
    if arguments.phase == CLEAR_PHASE:
        _clear_and_fetch(arguments)
        if arguments.needs_preparation:
            _prepare_events(arguments)
    elif arguments.phase == VOTE_PHASE:
        if arguments.task == PIXEL_TASK:
            _add_pixel_votes(arguments)
        else:
            _add_votes(arguments)
    elif arguments.task == PIXEL_TASK:
        _store_pixel_counts(arguments, shared)
    elif arguments.task == GRADIENT_TASK:
        _store_gradient_moments(arguments, shared)
    else:
        _store_block_sum(shared, _sum_blurred_squares(arguments), arguments.block_sums, cuda.blockIdx.x)
