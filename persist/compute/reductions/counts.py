"""A histogram's counts and running scores, in host memory or in device memory."""

import contextlib
import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, override

import numpy as np
from numba import types

from persist.array_types import Array
from persist.compute.kernels import cpu_histogram
from persist.compute.kernels.cpu_lanes import LANE_MULTIPLE
from persist.compute.reductions import layout
from persist.compute.reductions.kernel_variants import MAX_HISTOGRAM_THREADS, select_histogram_kernel
from persist.compute.reductions.plan import Plan
from persist.jit.compiler import compile_entry_point
from persist.system.memory import allocate_aligned_array, require_memory

if TYPE_CHECKING:
    from persist.compute.reductions.device import ReductionDevice

MAX_CPU_CHUNK_VOTES = 1 << 29  # Ctrl-C is handled between chunks
MAX_GPU_CHUNK_VOTES = 1 << 32
MAX_BANDS = 4  # each band projects every particle again
CELLS_PER_GLOBAL_VOTE = (
    16  # a pass over this many cells in shared memory costs as much as one vote in device memory
)
STATIC_SHARED_BYTES = 2048
MIN_BLOCK_THREADS = 128
MEMORY_HINT = "use fewer bins or matrices"


class Counts(ABC):
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.cell_count = plan.words[layout.CELL_COUNT]
        self.size_bytes = 4 * plan.matrix_count * self.cell_count

    @abstractmethod
    def add(self, rows: Array, weights: Array | None, is_empty: bool, closes: bool) -> Array:
        """Count contiguous rows, of which there may be none. Return the running scores, valid until the next call.

        `is_empty` says that nothing is counted yet. If it `closes`, the counts and scores are then cleared.
        """

    @abstractmethod
    def read(self, first_matrix: int, target: Array) -> None:
        """Fill a contiguous int32 array with the histograms from `first_matrix` on."""


class CpuCounts(Counts):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        require_memory(self.size_bytes, "the histograms", MEMORY_HINT)
        self._counts = allocate_aligned_array((plan.matrix_count, self.cell_count), np.int32)
        self._scores = np.zeros(plan.matrix_count, np.int64)
        plan.words[layout.COUNTS_ADDRESS] = self._counts.ctypes.data
        plan.words[layout.SCORES_ADDRESS] = self._scores.ctypes.data
        plan.set_task(cpu_histogram.run_float32_task, cpu_histogram.run_float64_task)
        self._cast_votes = compile_entry_point(cpu_histogram.cast_votes, *[types.int64] * 5)

    @override
    def add(self, rows: Array, weights: Array | None, is_empty: bool, closes: bool) -> Array:
        step = MAX_CPU_CHUNK_VOTES // self._plan.matrix_count
        is_whole_window = is_empty and closes and len(rows) <= step
        for first in range(0, len(rows), step):
            particles = chunk = rows[first : first + step]
            if len(chunk) >= cpu_histogram.MIN_LANE_PARTICLES or is_whole_window:
                particles = np.empty((3, math.ceil(len(chunk) / LANE_MULTIPLE) * LANE_MULTIPLE), rows.dtype)
                particles[:, : len(chunk)] = chunk.T
                particles[:, len(chunk) :] = np.nan
            weights_address = 0 if weights is None else weights[first:].ctypes.data
            self._cast_votes(
                self._plan.address, particles.ctypes.data, weights_address, len(chunk), is_whole_window
            )
        if not closes:
            return self._scores
        scores = self._scores.copy()
        self._scores[:] = 0
        if not is_whole_window:
            self._counts[:] = 0
        return scores

    @override
    def read(self, first_matrix: int, target: Array) -> None:
        target.reshape(-1, self.cell_count)[:] = self._counts[first_matrix : first_matrix + len(target)]


class GpuCounts(Counts):
    """The resident kernel updates the same memory. The caller waits for its job before any call here."""

    def __init__(
        self, plan: Plan, edges: Array, device: "ReductionDevice", resources: contextlib.ExitStack
    ) -> None:
        super().__init__(plan)
        words = plan.words
        self._device = device
        self._slot = device.slots[0]
        self._counts_address = device.allocate_zeros(self.size_bytes, resources)
        self._kernel = select_histogram_kernel(
            words[layout.AXIS_COUNT], bool(words[layout.HAS_EXACT_WIDTHS]), bool(words[layout.IS_PEAK])
        )
        max_band_bytes = device.max_shared_bytes - STATIC_SHARED_BYTES
        device.load_kernel(self._kernel, max_band_bytes)
        self._band_count = math.ceil(4 * self.cell_count / max_band_bytes)
        addresses = {
            layout.COUNTS_ADDRESS: self._counts_address,
            layout.SCORES_ADDRESS: device.allocate_zeros(8 * plan.padded_count, resources),
            layout.EDGES_ADDRESS: device.upload_array(edges, resources),
        }
        self._plan_device_address = device.upload_plan(plan, addresses, resources)
        self._scores = self._slot.output[: 8 * plan.matrix_count].view(np.int64)

    @override
    def add(self, rows: Array, weights: Array | None, is_empty: bool, closes: bool) -> Array:
        self._device.make_room_for_launches(len(rows) * self._plan.matrix_count)
        step = min(MAX_GPU_CHUNK_VOTES // self._plan.matrix_count, layout.MAX_CHUNK_PARTICLES)
        for first in range(0, max(len(rows), 1), step):
            chunk_weights = None if weights is None else weights[first : first + step]
            is_last = first + step >= len(rows)
            self._add_chunk(
                rows[first : first + step], chunk_weights, is_empty and first == 0, closes and is_last
            )
        return self._scores

    def _add_chunk(self, rows: Array, weights: Array | None, is_empty: bool, closes: bool) -> None:
        slot = self._slot
        slot.wait()
        staged = slot.input[: rows.nbytes + (0 if weights is None else weights.nbytes)]
        staged[: rows.nbytes] = rows.reshape(-1).view(np.uint8)
        weights_address = 0
        if weights is not None:
            staged[rows.nbytes :] = weights.view(np.uint8)
            weights_address = slot.scratch_address + rows.nbytes
        if len(staged):  # every block reads every particle, so they must not stay across the bus
            slot.is_in_flight = True
            slot.gpu.enqueue_upload(slot.scratch_address, staged)
        band_cells = 0
        work_count = max(len(rows), self.cell_count if closes else 0)
        is_worth_bands = (is_empty and closes) or len(
            rows
        ) * CELLS_PER_GLOBAL_VOTE >= self._band_count * self.cell_count
        if is_worth_bands and self._band_count <= MAX_BANDS:
            band_cells = math.ceil(self.cell_count / self._band_count)
            work_count = max(work_count, band_cells)
        threads = min(max(1 << (work_count // 8).bit_length(), MIN_BLOCK_THREADS), MAX_HISTOGRAM_THREADS)
        job = self._plan_device_address, slot.scratch_address, weights_address, len(rows)
        arguments = (*job, band_cells, is_empty, closes, slot.output_device_address)
        block_count = self._device.limit_block_count(self._plan.matrix_count)
        slot.launch(self._kernel, arguments, block_count, threads, 4 * band_cells)
        slot.wait()

    @override
    def read(self, first_matrix: int, target: Array) -> None:
        self._slot.gpu.download(target, self._counts_address + 4 * first_matrix * self.cell_count)
