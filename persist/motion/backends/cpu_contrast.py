"""Evaluates the estimator's objective on the CPU. Each thread takes whole candidates."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types

from persist.array_types import Array
from persist.jit.compiler import compile_entry_point, compiled
from persist.jit.intrinsics import fma, prefer_wide_vectors
from persist.motion.backends import contrast
from persist.motion.backends.base import DT_COLUMN, WEIGHT_COLUMN, X_COLUMN, Y_COLUMN, SortedWindow
from persist.motion.backends.contrast import (
    BLUR_RADIUS,
    HASH_RANGE,
    MOMENT_COUNT,
    Canvas,
    ContrastOptions,
    PixelCounts,
)
from persist.motion.backends.task_pool import TaskPool
from persist.motion.backends.voting import ONE, ZERO
from persist.motion.warps import models
from persist.motion.warps.models import MAX_PARAMETERS

_CHUNK_SIZE = 512  # a vectorised loop computes this many votes, and then a scalar loop adds them
_BLUR_CHUNK_SIZE = 2048
_CELLS_PER_VOTE = 8  # blurring this many cells takes as long as one vote
_VOTES_PER_TASK = 1 << 17  # about 0.2 ms, which is several times the cost of waking a thread
_HASH_COLUMN = WEIGHT_COLUMN + 1
_COLUMN_COUNT = _HASH_COLUMN + 1
_NO_RAY_TABLE = np.empty(0, np.float32)

_inline = compiled(inline=True)
warp_event = _inline(models.create_warp_function(_inline, fma))
load_parameters = _inline(models.load_parameters)
hash_event = _inline(contrast.hash_event)
normalize_time = _inline(contrast.create_time_function(fma))
interpolate_ray = _inline(contrast.create_ray_function(fma))
locate_vote = _inline(contrast.create_vote_function(fma))
split_vote = _inline(contrast.split_vote)
blur_values = _inline(contrast.create_blur_function(fma))
compute_position_gradient = _inline(contrast.compute_position_gradient)
round_gradient = _inline(contrast.round_gradient)
find_pixel_cell = _inline(contrast.find_pixel_cell)
is_near_border = _inline(contrast.is_near_border)
count_partners = _inline(contrast.count_partners)


class _Sample(NamedTuple):
    columns: Array  # float32: those of a sorted window, undistorted and with normalized times; then the hash
    event_count: int


class _Scratch(NamedTuple):
    """One thread's working memory."""

    cells: Array  # int32, and zero between candidates
    votes: Array  # int32: a chunk's cell indices, then each of its four shares
    blurred: Array  # float32: a chunk of cells after the vertical blur


@compiled(nogil=True)
def _prepare_events(
    columns: Any, event_count: int, inverse_span: Any, ray_table: Any, table_width: int, out: Any
) -> None:
    prefer_wide_vectors()
    x = columns[X_COLUMN]
    y = columns[Y_COLUMN]
    for index in range(event_count):
        time = normalize_time(columns[DT_COLUMN, index], inverse_span)
        out[DT_COLUMN, index] = time
        out[_HASH_COLUMN, index] = np.int32(hash_event(x[index], y[index], time))
    for index in range(event_count):
        out[WEIGHT_COLUMN, index] = columns[WEIGHT_COLUMN, index] if len(columns) > WEIGHT_COLUMN else ONE
    if len(ray_table):
        for index in range(event_count):
            out[X_COLUMN, index] = interpolate_ray(ray_table, table_width, x[index], y[index], 0)
            out[Y_COLUMN, index] = interpolate_ray(ray_table, table_width, x[index], y[index], 1)
    else:
        for index in range(event_count):
            out[X_COLUMN, index] = x[index]
            out[Y_COLUMN, index] = y[index]


@compiled(nogil=True)
def _count_pixels(
    columns: Any, weights: Any, image_width: int, image_height: int, cells: Any
) -> tuple[float, ...]:
    """`cells` is zero before and after."""
    x = columns[X_COLUMN]
    y = columns[Y_COLUMN]
    for index in range(len(weights)):
        cells[np.uint32(find_pixel_cell(x[index], y[index], image_width))] += np.int32(weights[index])
    same = right = below = diagonal = border = 0.0
    for index in range(len(weights)):
        partners = count_partners(
            cells, np.uint32(find_pixel_cell(x[index], y[index], image_width)), image_width
        )
        same += weights[index] * partners[0]
        right += weights[index] * partners[1]
        below += weights[index] * partners[2]
        diagonal += weights[index] * partners[3]
        border += is_near_border(x[index], y[index], image_width, image_height)
    cells[:] = 0
    return same, right, below, diagonal, border


@compiled(nogil=True)
def _select_events(columns: Any, event_count: int, threshold: int, out: Any) -> int:
    """Returns the number selected. Every event is stored, and overwritten if rejected, which avoids a branch."""
    selected_count = np.uint64(0)
    for index in range(event_count):
        for column in range(_COLUMN_COUNT):
            out[column, selected_count] = columns[column, index]
        selected_count += np.uint64(columns[_HASH_COLUMN, index] < threshold)
    return int(selected_count)


@compiled()
def _add_chunk_votes(
    model_code: int, parameters: Any, columns: Any, start: int, stop: int, canvas: Canvas, scratch: _Scratch
) -> None:
    prefer_wide_vectors()
    cells, votes, _ = scratch
    x = columns[X_COLUMN, start:stop]
    y = columns[Y_COLUMN, start:stop]
    times = columns[DT_COLUMN, start:stop]
    weights = columns[WEIGHT_COLUMN, start:stop]
    for index in range(len(x)):
        weight = weights[index]
        u, v = warp_event(model_code, parameters, x[index], y[index], times[index])
        vote = locate_vote(u, v, canvas)
        shares = split_vote(vote, np.int32(weight if vote.is_inside else ZERO))
        votes[index] = vote.cell
        votes[_CHUNK_SIZE + index] = shares[0]
        votes[2 * _CHUNK_SIZE + index] = shares[1]
        votes[3 * _CHUNK_SIZE + index] = shares[2]
        votes[4 * _CHUNK_SIZE + index] = shares[3]
    lower_cells = cells[canvas.width :]
    for index in range(len(x)):
        left = np.uint64(np.uint32(votes[index]))
        right = left + np.uint64(1)
        cells[left] += votes[_CHUNK_SIZE + index]
        cells[right] += votes[2 * _CHUNK_SIZE + index]
        lower_cells[left] += votes[3 * _CHUNK_SIZE + index]
        lower_cells[right] += votes[4 * _CHUNK_SIZE + index]


@compiled(nogil=True)
def _add_votes(
    model_code: int, table: Any, candidate: int, sample: _Sample, canvas: Canvas, scratch: _Scratch
) -> None:
    parameters = load_parameters(table, candidate)
    for start in range(0, sample.event_count, _CHUNK_SIZE):
        stop = min(start + _CHUNK_SIZE, sample.event_count)
        _add_chunk_votes(model_code, parameters, sample.columns, start, stop, canvas, scratch)


@compiled()
def _blur_vertically(cells: Any, width: int, out: Any) -> None:
    """`cells` starts BLUR_RADIUS rows above `out`."""
    prefer_wide_vectors()
    second = cells[width:]
    third = cells[2 * width :]
    fourth = cells[3 * width :]
    fifth = cells[4 * width :]
    for index in range(len(out)):
        out[index] = blur_values(cells[index], second[index], third[index], fourth[index], fifth[index])


@numba.njit(fastmath={"reassoc"}, _nrt=False)  # type: ignore[untyped-decorator]
def _sum_blurred_squares(values: Any) -> Any:
    """Blurs horizontally. A float sum is vectorised only if it may be reassociated."""
    prefer_wide_vectors()
    total = ZERO
    for index in range(len(values) - 2 * BLUR_RADIUS):
        value = blur_values(
            values[index], values[index + 1], values[index + 2], values[index + 3], values[index + 4]
        )
        total += value * value
    return total


@compiled(inline=True)
def _measure_and_clear(canvas: Canvas, scratch: _Scratch) -> float:
    """The image is blurred as one long row: its margins keep the ends of adjacent rows apart."""
    cells, _, blurred = scratch
    width = np.int64(canvas.width)
    end = width * (canvas.height - 2 * BLUR_RADIUS) - 2 * BLUR_RADIUS
    total = 0.0
    for start in range(0, end, _BLUR_CHUNK_SIZE):
        size = min(_BLUR_CHUNK_SIZE, end - start)
        values = blurred[: size + 2 * BLUR_RADIUS]
        _blur_vertically(cells[start:], width, values)  # type: ignore[arg-type]
        total += _sum_blurred_squares(values)
        cells[start : start + size] = 0
    return total


@compiled(nogil=True)
def _compute_contrasts(
    model_code: int, table: Any, sample: _Sample, canvas: Canvas, scratch: _Scratch, out: Any
) -> None:
    for candidate in range(len(out)):
        _add_votes(model_code, table, candidate, sample, canvas, scratch)
        out[candidate] = _measure_and_clear(canvas, scratch) * contrast.CONTRAST_SCALE


@compiled(nogil=True)
def _sum_gradient_moments(
    model_code: int, table: Any, sample: _Sample, canvas: Canvas, scratch: _Scratch, out: Any
) -> None:
    """`scratch.cells` holds the image of candidate 0."""
    changes = scratch.blurred
    for index in range(sample.event_count):
        x = sample.columns[X_COLUMN, index]
        y = sample.columns[Y_COLUMN, index]
        time = sample.columns[DT_COLUMN, index]
        u, v = warp_event(model_code, load_parameters(table, 0), x, y, time)
        vote = locate_vote(u, v, canvas)
        if not vote.is_inside:
            continue
        gradient = compute_position_gradient(scratch.cells, vote, canvas.width)
        moment_index = 0
        for axis in range(MAX_PARAMETERS):
            moved_u, moved_v = warp_event(model_code, load_parameters(table, axis + 1), x, y, time)
            change = round_gradient(gradient, moved_u - u, moved_v - v, canvas)
            changes[axis] = change
            for other_axis in range(axis + 1):
                out[moment_index] += change * changes[other_axis]
                moment_index += 1


class _Kernels(NamedTuple):
    add_votes: Callable[..., None]
    compute_contrasts: Callable[..., None]
    sum_gradient_moments: Callable[..., None]


@functools.cache
def _compile_kernels() -> _Kernels:
    """Returns the entry points without numba's dispatch, which is slow for named tuples."""
    floats = types.float32[::1]
    integers = types.int32[::1]
    sample = types.NamedTuple([types.float32[:, ::1], types.int64], _Sample)
    canvas = types.NamedTuple([*[types.float32] * 4, types.int32, types.int32], Canvas)
    scratch = types.NamedTuple([integers, integers, floats], _Scratch)
    signature = (types.int64, floats, sample, canvas, scratch, types.float64[::1])
    return _Kernels(
        compile_entry_point(_add_votes, types.int64, floats, types.int64, sample, canvas, scratch),
        compile_entry_point(_compute_contrasts, *signature),
        compile_entry_point(_sum_gradient_moments, *signature),
    )


class CpuContrastBackend:
    def __init__(
        self, options: ContrastOptions, read_window: Callable[[], SortedWindow], pool: TaskPool
    ) -> None:
        self._model_code = options.model_code
        self._pixel_image_shape = contrast.get_pixel_image_shape(options.width, options.height)
        ray_table = options.ray_table
        self._ray_table = _NO_RAY_TABLE if ray_table is None else ray_table.ravel()
        self._table_width = 0 if ray_table is None else ray_table.shape[1]
        self._read_window = read_window
        self._pool = pool
        self._scratches: dict[int, _Scratch] = {}  # by thread index
        self._samples: dict[int, _Sample] = {}  # of the loaded window, by threshold
        self._buffers: dict[int, Array] = {}  # reused, since faulting in new pages is slow

    def load_window(self, event_count: int, span: float) -> None:
        self._sorted_columns = self._read_window().columns
        self._samples.clear()
        columns = self._reserve_columns(event_count)
        inverse_span = np.float32(1 / span if span else 0)
        _prepare_events(
            self._sorted_columns, event_count, inverse_span, self._ray_table, self._table_width, columns
        )
        self._samples[HASH_RANGE] = _Sample(columns, event_count)

    def count_pixels(self) -> PixelCounts:
        columns, event_count = self._samples[HASH_RANGE]
        height, width = self._pixel_image_shape
        cells = self._get_scratch(0, width * height).cells[: width * height]
        weights = columns[WEIGHT_COLUMN, :event_count]
        return PixelCounts(*_count_pixels(self._sorted_columns, weights, width, height, cells))

    def compute_contrasts(self, candidates: Array, canvas: Canvas, threshold: int) -> Array:
        compute_contrasts = _compile_kernels().compute_contrasts
        sample = self._get_sample(threshold)
        table = candidates.astype(np.float32)
        contrasts = np.empty(len(table))

        def run_task(thread_index: int, task: slice) -> None:
            scratch = self._get_scratch(thread_index, canvas.width * canvas.height)
            compute_contrasts(self._model_code, table[task].ravel(), sample, canvas, scratch, contrasts[task])

        cost_in_votes = sample.event_count + canvas.width * canvas.height // _CELLS_PER_VOTE
        self._pool.run_tasks(run_task, len(table), _VOTES_PER_TASK // cost_in_votes + 1)
        return contrasts

    def compute_gradient_moments(
        self, candidates: Array, canvas: Canvas, threshold: int, gradient_threshold: int
    ) -> Array:
        kernels = _compile_kernels()
        table = candidates.astype(np.float32).ravel()
        scratch = self._get_scratch(0, canvas.width * canvas.height)
        moments = np.zeros(MOMENT_COUNT)
        try:
            kernels.add_votes(self._model_code, table, 0, self._get_sample(threshold), canvas, scratch)
            sample = self._get_sample(gradient_threshold)
            kernels.sum_gradient_moments(self._model_code, table, sample, canvas, scratch, moments)
        finally:
            scratch.cells[: canvas.width * canvas.height] = 0
        return moments * contrast.GRADIENT_MOMENT_SCALE

    def render_image(self, candidate: Array, canvas: Canvas, threshold: int) -> Array:
        """Returns the (height, width) image before the blur, in events."""
        scratch = _allocate_scratch(canvas.width * canvas.height)
        sample = self._get_sample(threshold)
        _compile_kernels().add_votes(
            self._model_code, candidate.astype(np.float32), 0, sample, canvas, scratch
        )
        image: Array = scratch.cells.reshape(canvas.height, canvas.width) / contrast.VOTE_WEIGHT
        return image

    def _get_sample(self, threshold: int) -> _Sample:
        if threshold not in self._samples:
            superset = self._samples[min(key for key in self._samples if key > threshold)]
            columns = self._reserve_columns(superset.event_count)
            self._samples[threshold] = _Sample(columns, _select_events(*superset, threshold, columns))
        return self._samples[threshold]

    def _reserve_columns(self, event_count: int) -> Array:
        """Returns the buffer for the window's next sample."""
        buffer = self._buffers.get(len(self._samples))
        if buffer is None or buffer.shape[1] < event_count:
            # An odd length keeps the columns out of each other's cache sets.
            buffer = np.empty((_COLUMN_COUNT, 2 * event_count + 1), np.float32)
            self._buffers[len(self._samples)] = buffer
        return buffer

    def _get_scratch(self, thread_index: int, cell_count: int) -> _Scratch:
        scratch = self._scratches.get(thread_index)
        if scratch is None or len(scratch.cells) < cell_count:
            scratch = self._scratches[thread_index] = _allocate_scratch(2 * cell_count)
        return scratch


def _allocate_scratch(cell_count: int) -> _Scratch:
    return _Scratch(
        cells=np.zeros(cell_count, np.int32),
        votes=np.empty(5 * _CHUNK_SIZE, np.int32),
        blurred=np.empty(_BLUR_CHUNK_SIZE + 2 * BLUR_RADIUS, np.float32),
    )
