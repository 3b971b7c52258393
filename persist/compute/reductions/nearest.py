"""The reducer for Nearest."""

import math
from typing import TYPE_CHECKING, override

import numpy as np
from numba import types

from persist.array_types import Array
from persist.compute.kernels import cpu_nearest
from persist.compute.reductions import layout, small_jobs
from persist.compute.reductions.kernel_variants import select_nearest_kernel
from persist.compute.reductions.plan import Plan, convert_finite
from persist.compute.reductions.reducer import (
    MAX_CPU_CHUNK_PAIRS,
    ROUND_MATRICES,
    UNLIMITED,
    Processors,
    Reducer,
)
from persist.compute.thread_pool import MAX_THREADS, compile_task
from persist.jit.compiler import compile_entry_point
from persist.reductions import Nearest, NearestResult

if TYPE_CHECKING:
    from persist.compute.reductions.device import ChunkSlot

MAX_GPU_CHUNK_PAIRS = 1 << 32  # bounds a launch's duration, for Ctrl-C and for a display's watchdog
MAX_RESIDENT_STEPS = 48  # searches by one block in one job; more take longer than a launch
_INDEX_DTYPE = np.dtype(np.int32)
_create_record = tuple.__new__


class NearestReducer(Reducer):
    def __init__(self, reduction: Nearest, matrices: Array, processors: Processors) -> None:
        plan = Plan(layout.NEAREST, reduction, matrices, processors.control)
        super().__init__(plan, processors)
        self._k = reduction.k
        self._candidate_bytes = plan.dtype.itemsize + _INDEX_DTYPE.itemsize
        plan.parameters[:3] = convert_finite("axis_weights", reduction.axis_weights, plan.dtype)
        is_weighted = reduction.axis_weights != (1, 1, 1)
        plan.words[layout.K] = reduction.k
        plan.words[layout.IS_WEIGHTED] = is_weighted
        plan.words[layout.MERGE_TASK_ADDRESS] = compile_task(cpu_nearest.run_merge_task)
        if processors.may_use_cpu:
            plan.set_task(cpu_nearest.run_float32_task, cpu_nearest.run_float64_task)
        plan.allocate_scratch(
            MAX_THREADS * cpu_nearest.MAX_SHARDED_PARTICLES * reduction.k * self._candidate_bytes
        )
        self._find_on_cpu = compile_entry_point(cpu_nearest.find_nearest, *[types.int64] * 5)
        self._merge_candidates = compile_entry_point(cpu_nearest.merge_candidates, *[types.int64] * 7)
        self._finish_job = compile_entry_point(small_jobs.finish_nearest, *[types.int64] * 5)
        if device := processors.device:
            self._kernel = select_nearest_kernel(reduction.k == 1, plan.has_offsets, is_weighted)
            device.load_kernel(self._kernel)
            round_count = math.ceil(self._divide_resident_blocks(ROUND_MATRICES) / ROUND_MATRICES)
            result_words = layout.CANDIDATE_WORDS * plan.words[layout.SHARD_COUNT] * reduction.k
            self._set_max_resident_count(
                MAX_RESIDENT_STEPS // (reduction.k * round_count), layout.RESULT_WORDS // result_words
            )
            self._plan_device_address = device.upload_plan(plan, {}, self._resources)

    @override
    def create_small_result(self) -> NearestResult:
        shape = self.plan.words[layout.JOB_COUNT], self._k
        return _create_record(
            NearestResult, (np.empty(shape, _INDEX_DTYPE), np.empty(shape, self.plan.dtype))
        )

    @override
    def reduce(self, rows: Array, max_result_bytes: int = UNLIMITED) -> tuple[int, NearestResult]:
        rows = rows[: max(max_result_bytes // (self._k * self._candidate_bytes), 1)]
        shape = len(rows), self._k
        allocate = self._processors.allocate
        result = NearestResult(allocate(shape, _INDEX_DTYPE), allocate(shape, self.plan.dtype))
        if len(rows) <= self._max_cpu_count:
            step = max(MAX_CPU_CHUNK_PAIRS // self.plan.padded_count, 1)
            for first in range(0, len(rows), step):
                chunk = rows[first : first + step]
                self._find_on_cpu(
                    self.plan.address, chunk.ctypes.data, len(chunk), *_get_addresses(result, first)
                )
        elif self._is_resident_job(len(rows)):
            self._run_resident_job(rows)
            self._finish_job(self.plan.address, rows.ctypes.data, len(rows), *_get_addresses(result, 0))
        else:
            self._find_with_launches(rows, result)
        self._advance_position(self.plan.address, len(rows))
        return len(rows), result

    def _find_with_launches(self, rows: Array, result: NearestResult) -> None:
        device = self._get_device()
        max_lists = len(device.slots[0].output) // (self._k * self._candidate_bytes)
        particles_per_block = layout.BULK_THREADS * (layout.PARTICLES_PER_THREAD if self._k == 1 else 1)
        indices_offset = max_lists * self._k * self.plan.dtype.itemsize

        def launch(slot: "ChunkSlot", first: int, count: int) -> int:
            grid = device.choose_grid(self.plan, count, particles_per_block, max_lists // count)
            job = self._plan_device_address, slot.input_device_address, count
            output = slot.output_device_address, slot.output_device_address + indices_offset
            arguments = (*job, grid.shard_size, grid.shard_count, grid.item_count, *output)
            slot.launch(self._kernel, arguments, grid.block_count, layout.BULK_THREADS)
            return grid.shard_count

        max_chunk_count = min(max_lists, MAX_GPU_CHUNK_PAIRS // self.plan.padded_count)
        for slot, first, count, shard_count in self._pipeline_chunks(rows, max_chunk_count, launch):
            candidates = slot.output_address, slot.output_address + indices_offset
            self._merge_candidates(
                self.plan.address, count, shard_count, *candidates, *_get_addresses(result, first)
            )


def _get_addresses(result: NearestResult, first: int) -> tuple[int, int]:
    """Return the addresses of the distances and of the indices of particle `first`."""
    return result.squared_distances[first:].ctypes.data, result.indices[first:].ctypes.data
