"""The reducer for Histogram. Its counts stay on one processor."""

import math
from collections.abc import Callable
from typing import override

import numpy as np
from numba import types
from numpy.typing import ArrayLike

from persist.array_types import Array
from persist.compute.kernels.cpu_histogram import MIN_LANE_PARTICLES
from persist.compute.layout import LOW_32_BITS
from persist.compute.reductions import layout, rules, small_jobs
from persist.compute.reductions.bin_edges import describe_bins
from persist.compute.reductions.counts import MEMORY_HINT, Counts, CpuCounts, GpuCounts
from persist.compute.reductions.plan import Plan
from persist.compute.reductions.reducer import UNLIMITED, Processors, Reducer
from persist.compute.reductions.windows import OpenWindow, Segment, compute_end_time, divide_into_segments
from persist.data.arrays import as_array
from persist.data.particles import ParticleConverter, get_times
from persist.errors import BackendError, BackendFailure, InputError
from persist.jit.compiler import compile_entry_point
from persist.reductions import MAX_WINDOW_WEIGHT, Histogram, HistogramResult, HistogramWindow
from persist.system.memory import require_memory

PAIRS_PER_VOTE = 64  # on the CPU, one particle's vote takes as long as this many pairs of Nearest
MAX_RESIDENT_VOTES = 12  # by one thread in one job: each waits for device memory
_create_record = tuple.__new__


class HistogramReducer(Reducer):
    def __init__(self, reduction: Histogram, matrices: Array, processors: Processors) -> None:
        plan = Plan(layout.HISTOGRAM, reduction, matrices, processors.control, reduction.axes)
        super().__init__(plan, processors)
        self.reduction = reduction
        self._is_peak = reduction.score == "peak"
        plan.words[layout.IS_PEAK] = self._is_peak
        plan.words[layout.USES_TIME] = reduction.relative_time or reduction.window_duration is not None
        self._edges = describe_bins(plan, reduction)
        self._finish_job = compile_entry_point(small_jobs.finish_histogram, types.int64)
        self._first_time: int | float | None = None
        self._is_damaged = False  # a call was interrupted while it counted
        self._counts = self._create_gpu_counts() or self._create_cpu_counts()
        window_bytes = 8 * plan.matrix_count * (1 + self._is_peak * len(reduction.axes))
        self.window_bytes = window_bytes + self._counts.size_bytes * reduction.return_counts

    def _create_gpu_counts(self) -> Counts | None:
        processors = self._processors
        if processors.device is None or self.plan.matrix_count * PAIRS_PER_VOTE <= processors.max_cpu_pairs:
            return None
        self._max_cpu_count = self.plan.words[layout.MAX_CPU_COUNT] = 0
        votes_per_particle = math.ceil(
            self._divide_resident_blocks(layout.RESIDENT_THREADS) / layout.RESIDENT_THREADS
        )
        self.plan.words[layout.GROUP_COUNT] = 1
        self._set_max_resident_count(MAX_RESIDENT_VOTES, MAX_RESIDENT_VOTES // votes_per_particle)
        try:
            return GpuCounts(self.plan, self._edges, processors.device, self._resources)
        except BackendError as error:
            self._resources.close()
            if error.reason is not BackendFailure.OUT_OF_MEMORY:
                raise
            if not processors.may_use_cpu:
                raise InputError(f"the histograms do not fit the GPU: {error}; {MEMORY_HINT}") from None
            return None

    def _create_cpu_counts(self) -> Counts:
        self._max_cpu_count = UNLIMITED
        self.plan.words[layout.MAX_CPU_COUNT] = MIN_LANE_PARTICLES - 1
        self.plan.words[layout.MAX_RESIDENT_COUNT] = 0
        return CpuCounts(self.plan)

    @property
    def window_particle_count(self) -> int:
        return self.plan.words[layout.WINDOW_COUNT]

    @property
    def first_time(self) -> int | float | None:
        return self._first_time

    def resume_window(self, particle_count: int, first_time: float | None) -> None:
        """Continue a window whose earlier counts are lost. It keeps its boundaries, and will not be complete."""
        self._set_open_window(OpenWindow(particle_count, particle_count, first_time))
        self._is_damaged = True

    @override
    def create_small_result(self) -> HistogramResult:
        words = self.plan.words
        return _create_record(HistogramResult, (words[layout.BEST_INDEX], words[layout.BEST_SCORE], []))

    @override
    def reduce(
        self, rows: Array, max_result_bytes: int = UNLIMITED, weights: ArrayLike | None = None
    ) -> tuple[int, HistogramResult]:
        return self.reduce_batch(
            rows, ParticleConverter(self.plan.dtype), lambda batch: batch, weights, max_result_bytes
        )

    def reduce_batch(
        self,
        batch: Array,
        converter: ParticleConverter,
        convert: Callable[[Array], Array],
        weights: ArrayLike | None = None,
        max_result_bytes: int = UNLIMITED,
    ) -> tuple[int, HistogramResult]:
        """As `reduce`, for a batch from `as_batch`. Windows follow its own times, whatever `convert` makes of them.

        `convert` is a quick form of `converter`. Nothing is counted unless all of the batch is valid.
        """
        self._finish_pending_job()
        integer_weights = self._validate_weights(batch, weights)
        segments = self._choose_segments(batch, integer_weights, max_result_bytes)
        count = segments[-1].stop if segments else 0
        if self.reduction.relative_time:
            parts = [_subtract_first_time(converter, batch, segment) for segment in segments]
        else:
            rows = convert(batch[:count])
            parts = [rows[segment.start : segment.stop] for segment in segments]
        windows = []
        for segment, part in zip(segments, parts, strict=True):
            part_weights = None if integer_weights is None else integer_weights[segment.start : segment.stop]
            if window := self._add_segment(
                part, part_weights, segment.window, segment.closes, segment.is_complete
            ):
                windows.append(window)
        if not self.window_particle_count:
            return count, HistogramResult(None, None, windows)
        return count, self.create_small_result()._replace(windows=windows)

    @override
    def close_window(self, is_complete: bool = True) -> HistogramWindow | None:
        self._finish_pending_job()
        if not self.window_particle_count:
            return None
        require_memory(self.window_bytes, "the closed window", "omit return_counts")
        return self._add_segment(
            self.plan.particle_buffer[:0], None, self._get_open_window(), True, is_complete
        )

    def get_counts(self, matrix_indices: ArrayLike | None = None) -> Array:
        """Return the open window's histograms: all of them, or those of `matrix_indices`."""
        self._finish_pending_job()
        matrix_count = self.plan.matrix_count
        if matrix_indices is None:
            require_memory(self._counts.size_bytes, "the counts", "pass matrix_indices")
            counts = np.empty((matrix_count, *self.reduction.bins), np.int32)
            self._counts.read(0, counts)
            return counts
        indices = as_array(matrix_indices, "matrix_indices must be integers")
        if indices.size and not (
            indices.dtype.kind in "iu" and 0 <= indices.min() <= indices.max() < matrix_count
        ):
            raise InputError(
                f"matrix_indices must be integers from 0 to {matrix_count - 1:,}, not {matrix_indices!r:.80}"
            )
        require_memory(4 * indices.size * self._counts.cell_count, "the counts", "pass fewer matrix_indices")
        counts = np.empty((indices.size, *self.reduction.bins), np.int32)
        for number, index in enumerate(indices.ravel().tolist()):
            self._counts.read(index, counts[number : number + 1])
        return counts.reshape(*indices.shape, *self.reduction.bins)

    def _finish_pending_job(self) -> None:
        """Compiled code may have left its job to the resident kernel."""
        if self.plan.words[layout.IS_JOB_ON_GPU]:
            self._get_device().wait_for_job()
            self._finish_job(self.plan.address)

    def _get_open_window(self) -> OpenWindow:
        return OpenWindow(self.window_particle_count, self.plan.words[layout.WINDOW_WEIGHT], self._first_time)

    def _validate_weights(self, batch: Array, weights: ArrayLike | None) -> Array | None:
        name = "weights"
        if (field := self.reduction.weight_field) is not None and weights is None and len(batch):
            if field not in (batch.dtype.names or ()):
                raise InputError(
                    f"weight_field={field!r} is not a field of the particles; pass records, or weights"
                )
            name = f"the field {field!r}"
            weights = batch[field]
        if weights is None:
            return None
        values = np.atleast_1d(as_array(weights, f"{name} must have one integer for each particle"))
        if values.shape != (len(batch),) or (len(batch) and values.dtype.kind not in "biu"):
            raise InputError(
                f"{name} must be {len(batch):,} integers, not shape {values.shape} of {values.dtype}"
            )
        minimum = 0 if self._is_peak else -MAX_WINDOW_WEIGHT
        if len(values) and not minimum <= int(values.min()) <= int(values.max()) <= MAX_WINDOW_WEIGHT:
            raise InputError(
                f"with score={self.reduction.score!r}, {name} must lie from {minimum:,} to {MAX_WINDOW_WEIGHT:,}, "
                f"not from {values.min()} to {values.max()}"
            )
        return np.ascontiguousarray(values, np.int32)

    def _choose_segments(self, batch: Array, weights: Array | None, max_result_bytes: int) -> list[Segment]:
        times = get_times(batch)
        segments = []
        result_bytes = 0
        for segment in divide_into_segments(self.reduction, self._get_open_window(), times, weights):
            if result_bytes + self.window_bytes > max_result_bytes and segment.start:
                break
            segments.append(segment)
            result_bytes += self.window_bytes * segment.closes
        require_memory(result_bytes, "the windows that this call closes", "use reduce_prefix()")
        return segments

    def _add_segment(
        self, rows: Array, weights: Array | None, window: OpenWindow, closes: bool, is_complete: bool
    ) -> HistogramWindow | None:
        """`window` includes `rows`. If this is interrupted, that window stays open, and will not be complete."""
        was_damaged = self._is_damaged
        is_empty = not self.window_particle_count
        self._is_damaged = True
        self._set_open_window(window)
        self._advance_position(self.plan.address, len(rows))
        if not closes:
            self._count(rows, weights, is_empty)
            self._is_damaged = was_damaged
            return None
        counts = None
        if self.reduction.return_counts:
            self._counts.add(rows, weights, is_empty, False)
            counts = self.get_counts()
            running_scores = self._counts.add(rows[:0], None, False, True)
        else:
            running_scores = self._counts.add(rows, weights, is_empty, True)
        scores = np.array(rules.get_final_score(running_scores, self._is_peak))
        closed = HistogramWindow(
            self.position - window.particle_count,
            window.particle_count,
            scores,
            int(scores.argmax()),
            self._find_peak_bins(running_scores) if self._is_peak else None,
            counts,
            is_complete and not was_damaged,
        )
        self._set_open_window(OpenWindow())
        self._is_damaged = False
        return closed

    def _count(self, rows: Array, weights: Array | None, is_empty: bool) -> None:
        """Add to the open window, and leave its best matrix in the plan."""
        if self._is_resident_job(len(rows)):
            self._run_resident_job(rows, 0 if weights is None else weights.ctypes.data)
            self._finish_job(self.plan.address)
        else:
            scores = rules.get_final_score(self._counts.add(rows, weights, is_empty, False), self._is_peak)
            self.plan.words[layout.BEST_INDEX] = best_index = int(scores.argmax())
            self.plan.words[layout.BEST_SCORE] = int(scores[best_index])

    def _find_peak_bins(self, running_scores: Array) -> Array:
        cells = np.where(running_scores != 0, ~running_scores & LOW_32_BITS, 0)
        return np.stack(np.unravel_index(cells, self.reduction.bins), axis=1)

    def _set_open_window(self, window: OpenWindow) -> None:
        """Also tell compiled code how far it may continue the window by itself."""
        words = self.plan.words
        reduction = self.reduction
        words[layout.MAX_WINDOW_COUNT] = 0
        words[layout.WINDOW_COUNT] = window.particle_count
        words[layout.WINDOW_WEIGHT] = window.total_weight
        first_time = self._first_time = window.first_time
        if not window.particle_count or reduction.weight_field is not None:
            return
        if words[layout.USES_TIME]:
            if first_time is None or float(first_time) != first_time:
                return
            times = self.plan.array.view(np.float64)
            times[layout.TIME_ORIGIN] = first_time if reduction.relative_time else 0
            duration = reduction.window_duration
            times[layout.END_TIME] = (
                math.inf if duration is None else compute_end_time(first_time, duration, False)
            )
        words[layout.MAX_WINDOW_COUNT] = (reduction.window_size or UNLIMITED) - 1


def _subtract_first_time(converter: ParticleConverter, batch: Array, segment: Segment) -> Array:
    window_converter = ParticleConverter(converter.dtype, segment.window.first_time, converter.time_unit)
    window_converter.bank_time_unit = converter.bank_time_unit
    return np.ascontiguousarray(window_converter.convert_batch(batch[segment.start : segment.stop]))
