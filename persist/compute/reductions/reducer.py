"""The base of the three reducers: one reduction of one bank, on the processors that its owner allows."""

import contextlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numba import types

from persist.array_types import Array
from persist.compute import cpu_jobs
from persist.compute.kernels.cpu_lanes import BANK_READ_PARTICLES
from persist.compute.reductions import layout, small_jobs
from persist.compute.reductions.plan import Plan
from persist.jit.compiler import compile_entry_point
from persist.reductions import HistogramWindow, ReductionResult

if TYPE_CHECKING:
    from persist.compute.reductions.device import ChunkSlot, ReductionDevice

type Allocator = Callable[[tuple[int, ...], np.dtype[Any]], Array]

UNLIMITED = 1 << 62
MAX_SMALL_CPU_PAIRS = 1 << 22  # a small job may hold the GIL
MAX_CPU_CHUNK_PAIRS = 1 << 28  # Ctrl-C is handled between chunks
ROUND_MATRICES = layout.RESIDENT_THREADS * layout.HELD_MATRICES
PIPELINE_CHUNKS = 8  # the GPU is idle while the first chunk is copied in and the last is copied out
MIN_CHUNK_PARTICLES = 1 << 16


class Processors(NamedTuple):
    """Where a reducer may compute."""

    control: int  # the projector's control words, which name the thread pool
    device: "ReductionDevice | None"
    max_cpu_pairs: int  # a job of more goes to `device`
    may_use_cpu: bool
    allocate: Allocator  # for large results


class Reducer(ABC):
    """Takes one call at a time, also across all reducers with the same processors. Any thread may create one."""

    def __init__(self, plan: Plan, processors: Processors) -> None:
        self.plan = plan
        self._processors = processors
        self._resources = contextlib.ExitStack()
        self._start_job = compile_entry_point(small_jobs.start_job, *[types.int64] * 4)
        self._advance_position = compile_entry_point(small_jobs.advance_position, types.int64, types.int64)
        self._copy_in_parallel = compile_entry_point(cpu_jobs.copy_memory, *[types.int64] * 4)
        self._max_cpu_count = UNLIMITED
        if processors.device is not None:
            self._max_cpu_count = max(processors.max_cpu_pairs // plan.padded_count - BANK_READ_PARTICLES, 0)
        max_small_count = max(MAX_SMALL_CPU_PAIRS // plan.padded_count, 1)
        plan.words[layout.MAX_CPU_COUNT] = min(self._max_cpu_count, max_small_count, layout.MAX_JOB_PARTICLES)

    @property
    def position(self) -> int:
        """The position of the next particle. It starts at 0, and the owner may move it between windows."""
        return self.plan.words[layout.POSITION]

    @position.setter
    def position(self, value: int) -> None:
        self.plan.words[layout.POSITION] = value

    @abstractmethod
    def reduce(self, rows: Array, max_result_bytes: int = UNLIMITED) -> tuple[int, ReductionResult]:
        """Reduce the first of `rows`, a contiguous (N, 3) array of the plan's dtype. Return how many, and the result.

        It takes all of them unless the result would exceed `max_result_bytes`, and always at least one.
        """

    @abstractmethod
    def create_small_result(self) -> ReductionResult:
        """Return the result object for the current small job; its arrays are not yet filled."""

    def close_window(self, is_complete: bool = True) -> HistogramWindow | None:
        """Close a histogram's open window and return it; None if there is none."""
        return None

    def close(self) -> None:
        """Let other reducers reuse this one's device memory."""
        if self._processors.device is not None and not self._processors.device.is_closed:
            self._wait_until_idle()
        self._resources.close()

    def _wait_until_idle(self) -> None:
        if device := self._processors.device:
            device.wait_for_job()
            for slot in device.slots:
                slot.wait()

    def _get_device(self) -> "ReductionDevice":
        assert self._processors.device is not None
        return self._processors.device

    def _divide_resident_blocks(self, min_shard_size: int) -> int:
        """Put the resident kernel's shards and groups into the plan. Return the size of a shard."""
        block_count = self._get_device().resident_block_count
        shard_size, shard_count = self.plan.divide_into_shards(block_count, min_shard_size)
        self.plan.words[layout.SHARD_SIZE] = shard_size
        self.plan.words[layout.SHARD_COUNT] = shard_count
        self.plan.words[layout.GROUP_COUNT] = block_count // shard_count
        return shard_size

    def _set_max_resident_count(self, max_group_size: int, max_count: int) -> None:
        """Beyond these, a launch is quicker or the results do not fit. A job of the CPU's size stays there."""
        words = self.plan.words
        if self._get_device().has_resident_kernel and self._max_cpu_count == words[layout.MAX_CPU_COUNT]:
            group_size = min(max(max_group_size, 1), layout.MAX_GROUP_PARTICLES)
            words[layout.MAX_RESIDENT_COUNT] = min(words[layout.GROUP_COUNT] * group_size, max_count)

    def _is_resident_job(self, count: int) -> bool:
        return self._max_cpu_count < count <= self.plan.words[layout.MAX_RESIDENT_COUNT]

    def _run_resident_job(self, rows: Array, weights_address: int = 0) -> None:
        device = self._get_device()
        device.wait_for_job()
        self._start_job(self.plan.address, rows.ctypes.data, weights_address, len(rows))
        device.wait_for_job()

    def _copy_memory(self, target_address: int, source_address: int, size_bytes: int) -> None:
        self._copy_in_parallel(self._processors.control, target_address, source_address, size_bytes)

    def _pipeline_chunks[Launch](
        self, rows: Array, max_chunk_count: int, launch: Callable[["ChunkSlot", int, int], Launch]
    ) -> Iterator[tuple["ChunkSlot", int, int, Launch]]:
        """Call `launch(slot, first, count)` for each chunk, and yield those with its value once the chunk is done."""
        self._get_device().make_room_for_launches(len(rows) * self.plan.matrix_count)
        slots = self._get_device().slots
        step = min(
            max(len(rows) // PIPELINE_CHUNKS, MIN_CHUNK_PARTICLES),
            max_chunk_count,
            layout.MAX_CHUNK_PARTICLES,
        )
        address = rows.ctypes.data
        particle_bytes = 3 * rows.itemsize
        in_flight: deque[tuple[ChunkSlot, int, int, Launch]] = deque()
        for number, first in enumerate(range(0, len(rows), step)):
            slot = slots[number % len(slots)]
            slot.wait()
            if len(in_flight) == len(slots):
                yield in_flight.popleft()
            count = min(step, len(rows) - first)
            self._copy_memory(slot.input_address, address + first * particle_bytes, count * particle_bytes)
            in_flight.append((slot, first, count, launch(slot, first, count)))
        for chunk in in_flight:
            chunk[0].wait()
            yield chunk
