"""The reducer for Gate."""

from typing import TYPE_CHECKING, Any, override

import numpy as np
from numba import types

from persist.array_types import Array
from persist.compute.kernels import cpu_gate
from persist.compute.reductions import layout, small_jobs
from persist.compute.reductions.kernel_variants import select_gate_kernel
from persist.compute.reductions.layout import MAX_CHUNK_HITS
from persist.compute.reductions.plan import Plan, round_up_to_dtype
from persist.compute.reductions.reducer import ROUND_MATRICES, UNLIMITED, Allocator, Processors, Reducer
from persist.jit.compiler import compile_entry_point
from persist.reductions import Gate, GateResult
from persist.system.memory import get_available_memory, require_memory

if TYPE_CHECKING:
    from persist.compute.reductions.device import BulkGrid, ChunkSlot

MAX_CPU_CHUNK_PAIRS = 1 << 26  # its mask takes 8 MiB
MAX_RESIDENT_STEPS = 48
SPARE_CAPACITY = 1.25  # over the hits that the rate so far predicts


def count_hit_bytes(dtype: np.dtype[Any]) -> int:
    return 8 + 3 * dtype.itemsize + 4


def view_hits(memory: Array, hit_count: int, dtype: np.dtype[Any]) -> GateResult:
    """Return the arrays of `hit_count` hits that lie in bytes as `small_jobs.try_reduce` describes."""
    return GateResult(
        np.ndarray(hit_count, np.int64, memory),
        np.ndarray(hit_count, np.int32, memory, hit_count * (8 + 3 * dtype.itemsize)),
        np.ndarray((hit_count, 3), dtype, memory, 8 * hit_count),
    )


class _HitBuffer:
    """Collects the hits of `particle_count` particles, up to `max_hit_count`."""

    def __init__(
        self, dtype: np.dtype[Any], particle_count: int, max_hit_count: int, allocate: Allocator
    ) -> None:
        self._dtype = dtype
        self._particle_count = particle_count
        self._max_hit_count = max_hit_count
        self._allocate = allocate
        self._arrays = view_hits(np.empty(0, np.uint8), 0, dtype)
        self._hit_count = 0
        self.is_truncated = False

    def extend(self, hit_count: int, end_particle: int) -> GateResult:
        """Return room for the next hits, which belong to particles before `end_particle`; or for as many as fit."""
        end = min(self._hit_count + hit_count, self._max_hit_count)
        self.is_truncated = end < self._hit_count + hit_count
        if end > len(self._arrays.matrix_indices):
            self._grow(end, end_particle)
        room = GateResult(*(array[self._hit_count : end] for array in self._arrays))
        self._hit_count = end
        return room

    def _grow(self, min_capacity: int, end_particle: int) -> None:
        hit_bytes = count_hit_bytes(self._dtype)
        require_memory(min_capacity * hit_bytes, "the gate's hits", "narrow the gate, or use reduce_prefix()")
        capacity = min_capacity
        if end_particle < self._particle_count:  # pages that are never touched cost nothing
            predicted = int(SPARE_CAPACITY * min_capacity * self._particle_count / end_particle)
            capacity = max(
                capacity, min(predicted, self._max_hit_count, get_available_memory() // hit_bytes // 2)
            )
        elif len(self._arrays.matrix_indices):
            capacity = min(
                2 * capacity, self._max_hit_count, max(get_available_memory() // hit_bytes // 2, capacity)
            )
        arrays = view_hits(self._allocate((capacity * hit_bytes,), np.dtype(np.uint8)), capacity, self._dtype)
        for new, old in zip(arrays, self._arrays, strict=True):
            new[: self._hit_count] = old[: self._hit_count]
        self._arrays = arrays

    def finish(self) -> tuple[int, GateResult]:
        """Return how many particles have all their hits here, and those hits."""
        particle_count = self._particle_count
        hit_count = self._hit_count
        if self.is_truncated:
            particle_indices = self._arrays.particle_indices[:hit_count]
            particle_count = int(particle_indices[-1])
            hit_count = int(np.searchsorted(particle_indices, particle_count))
        return particle_count, GateResult(*(array[:hit_count] for array in self._arrays))


class GateReducer(Reducer):
    def __init__(self, reduction: Gate, matrices: Array, processors: Processors) -> None:
        plan = Plan(layout.GATE, reduction, matrices, processors.control)
        super().__init__(plan, processors)
        plan.parameters[:3] = np.maximum(
            round_up_to_dtype(reduction.lower, plan.dtype), np.finfo(plan.dtype).min
        )
        plan.parameters[3:6] = round_up_to_dtype(reduction.upper, plan.dtype)
        plan.set_task(cpu_gate.run_float32_task, cpu_gate.run_float64_task)
        plan.allocate_scratch(8 * layout.SEGMENT_SLOTS + MAX_CPU_CHUNK_PAIRS // 8)
        self._max_limited_count = (
            UNLIMITED  # so that a call does not mark far more particles than it can take
        )
        self._mark_hits = compile_entry_point(cpu_gate.mark_hits, *[types.int64] * 3)
        self._emit_hits = compile_entry_point(cpu_gate.emit_hits, *[types.int64] * 8)
        self._finish_job = compile_entry_point(small_jobs.finish_gate, *[types.int64] * 3)
        if device := processors.device:
            self._kernel = select_gate_kernel(plan.has_offsets)
            device.load_kernel(self._kernel)
            self._divide_resident_blocks(ROUND_MATRICES)
            self._set_max_resident_count(
                MAX_RESIDENT_STEPS, layout.RESULT_WORDS * layout.MASK_BITS // plan.padded_count
            )
            self._plan_device_address = device.upload_plan(plan, {}, self._resources)

    @override
    def create_small_result(self) -> GateResult:
        hit_count = self.plan.words[layout.HIT_COUNT]
        projections = np.empty((hit_count, 3), self.plan.dtype)
        return GateResult(np.empty(hit_count, np.int64), np.empty(hit_count, np.int32), projections)

    @override
    def reduce(self, rows: Array, max_result_bytes: int = UNLIMITED) -> tuple[int, GateResult]:
        if max_result_bytes < UNLIMITED:
            rows = rows[: self._max_limited_count]
        # One more than a particle can have, so that a truncated result still has a whole particle.
        max_hit_count = max(max_result_bytes // count_hit_bytes(self.plan.dtype), self.plan.matrix_count + 1)
        hits = _HitBuffer(self.plan.dtype, len(rows), max_hit_count, self._processors.allocate)
        if len(rows) <= self._max_cpu_count:
            self._find_on_cpu(rows, hits)
        elif self._is_resident_job(len(rows)):
            self._run_resident_job(rows)
            self._emit_marked(rows, 0, self._finish_job(self.plan.address, rows.ctypes.data, len(rows)), hits)
        else:
            self._find_with_launches(rows, hits)
        count, result = hits.finish()
        self._max_limited_count = count if hits.is_truncated else max(self._max_limited_count, 2 * count)
        self._advance_position(self.plan.address, count)
        return count, result

    def _find_on_cpu(self, rows: Array, hits: _HitBuffer) -> None:
        step = MAX_CPU_CHUNK_PAIRS // self.plan.padded_count
        for first in range(0, len(rows), step):
            chunk = rows[first : first + step]
            self._emit_marked(
                chunk, first, self._mark_hits(self.plan.address, chunk.ctypes.data, len(chunk)), hits
            )
            if hits.is_truncated:
                return

    def _emit_marked(self, chunk: Array, first: int, hit_count: int, hits: _HitBuffer) -> None:
        if hit_count:
            room = hits.extend(hit_count, first + len(chunk))
            addresses = (array.ctypes.data for array in room)
            self._emit_hits(
                self.plan.address, chunk.ctypes.data, len(chunk), len(room.matrix_indices), first, *addresses
            )

    def _find_with_launches(self, rows: Array, hits: _HitBuffer) -> None:
        device = self._get_device()

        def launch_phases(
            slot: "ChunkSlot", first: int, count: int, grid: "BulkGrid", first_hit: int
        ) -> None:
            job = self._plan_device_address, slot.input_device_address, count
            division = grid.shard_size, grid.shard_count, grid.item_count
            output = first_hit, first, slot.output_device_address, slot.status_device_address
            for phase in range(
                layout.GATE_LIST_PHASE if first_hit else layout.GATE_MARK_PHASE, layout.GATE_EMIT_PHASE + 1
            ):
                arguments = (phase, *job, *division, slot.scratch_address, *output)
                slot.launch(self._kernel, arguments, grid.block_count, layout.BULK_THREADS)

        def launch(slot: "ChunkSlot", first: int, count: int) -> "BulkGrid":
            grid = device.choose_grid(
                self.plan, count, layout.BULK_THREADS * layout.PARTICLES_PER_THREAD, UNLIMITED
            )
            launch_phases(slot, first, count, grid, 0)
            return grid

        max_chunk_count = layout.MAX_GATE_CHUNK_PAIRS // self.plan.padded_count
        for slot, first, count, grid in self._pipeline_chunks(rows, max_chunk_count, launch):
            hit_count = int(slot.status[0])
            room = hits.extend(hit_count, first + count)
            for first_hit in range(0, len(room.matrix_indices), MAX_CHUNK_HITS):
                if first_hit:
                    launch_phases(slot, first, count, grid, first_hit)
                    slot.wait()
                for target, source in zip(
                    room, view_hits(slot.output, MAX_CHUNK_HITS, self.plan.dtype), strict=True
                ):
                    part = target[first_hit : first_hit + MAX_CHUNK_HITS]
                    self._copy_memory(part.ctypes.data, source.ctypes.data, part.nbytes)
            if hits.is_truncated:
                return
