"""Memory for the large results that callers own. Fresh pages cost more to fault in than to fill."""

import contextlib
import itertools
import math
import mmap
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from persist.array_types import Array
from persist.errors import BackendError
from persist.limits import MIB
from persist.system.memory import (
    HUGE_PAGE_BYTES,
    MADV_FREE,
    MADV_KEEPONFORK,
    MADV_WIPEONFORK,
    allocate_private_pages,
    require_memory,
)

MIN_POOLED_BYTES = 8 * MIB  # the allocator itself reuses smaller blocks
STREAM_BLOCK_BYTES = 32 * MIB  # a stream's last, shorter block may reuse the memory of a full one
MAX_RETAINED_BYTES = (
    64 * MIB
)  # a free region up to this size is not marked MADV_FREE, which would slow its reuse
MAX_PINNED_BYTES = 256 * MIB
MAX_PINNED_RESULTS = 32  # alive at a time; each allocation scans them all


class ResultPool:
    """Reuses the memory of the last two large arrays that were dropped. Linux may reclaim the largest."""

    def __init__(self) -> None:
        self._free_regions: deque[memoryview] = deque(maxlen=2)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        count = math.prod(shape)
        size_bytes = count * dtype.itemsize
        if size_bytes < MIN_POOLED_BYTES:
            return np.empty(shape, dtype)
        for _ in range(len(self._free_regions)):
            if (
                size_bytes
                <= len(pages := self._free_regions.popleft())
                <= max(2 * size_bytes, STREAM_BLOCK_BYTES)
            ):
                break
            self._free_regions.append(pages)
        else:
            pages = memoryview(b"")
            self._free_regions.clear()  # frees the regions that did not fit before the check below
            require_memory(size_bytes, "the result", "use stream(), which needs only a block")
            pages = allocate_private_pages(size_bytes)
        flat_array = np.frombuffer(pages, dtype, count)  # the base of every view
        weakref.finalize(flat_array, _return_to_pool, weakref.ref(self._free_regions), pages).atexit = False
        return flat_array.reshape(shape)

    def close(self) -> None:
        self._free_regions = deque(maxlen=0)


def _return_to_pool(pool_reference: weakref.ref[deque[memoryview]], pages: memoryview) -> None:
    if (free_regions := pool_reference()) is not None:
        if len(pages) > MAX_RETAINED_BYTES:
            with contextlib.suppress(OSError):  # a process that locks its memory
                pages.obj.madvise(MADV_FREE)  # type: ignore[attr-defined]
        free_regions.append(pages)


@dataclass(slots=True)
class PinnedResult:
    array: Array
    offset: int  # in the backend's address space, in bytes from output buffer 0


@dataclass(slots=True)
class _Allocation:
    start: int
    end: int
    reference: weakref.ref[Array]


class PinnedResultPool:
    """Arrays that a backend writes to directly, from one arena that is pinned in segments as needed.

    A forked child must see its parent's results, but copy-on-write would leave the GPU and the parent with
    different pages. So a child inherits only the pages of live results, and those pages are never reused.
    """

    def __init__(self, register_memory: Callable[[Array], int], dtype: np.dtype[Any]) -> None:
        self._register_memory = register_memory
        self._dtype = dtype
        self._base_offset = 0
        self._pinned_bytes = 0
        self._max_bytes = MAX_PINNED_BYTES
        self._allocations: list[_Allocation] = []
        # Empty ranges at the end of each segment. CUDA refuses to copy an array that spans two segments.
        self._segment_boundaries: list[tuple[int, int]] = []
        self._preserved_arrays: dict[tuple[int, int], Array] = {}  # referenced so that they are not reused
        _pinned_pools.add(self)

    @cached_property
    def _pages(self) -> memoryview:
        return allocate_private_pages(MAX_PINNED_BYTES)

    def allocate(self, shape: tuple[int, ...]) -> PinnedResult | None:
        """Return None if there is no room. The ring must hold no pending rows of a dropped result."""
        self._allocations = live = [entry for entry in self._allocations if entry.reference() is not None]
        size_bytes = math.prod(shape) * self._dtype.itemsize
        start = 0
        for used_start, used_end in sorted(
            [(entry.start, entry.end) for entry in live] + self._segment_boundaries
        ):
            if used_start - start >= size_bytes:
                break
            start = used_end
        end = start + size_bytes + mmap.PAGESIZE - 1 & -mmap.PAGESIZE
        if len(live) >= MAX_PINNED_RESULTS or (end > self._pinned_bytes and not self._pin_up_to(end)):
            return None
        array = np.ndarray(shape, self._dtype, self._pages, start)  # the base of every view
        live.append(_Allocation(start, end, weakref.ref(array)))
        # Checked last, because a fork in progress may have missed this allocation.
        return None if _forking_threads else PinnedResult(array, self._base_offset + start)

    def _pin_up_to(self, end: int) -> bool:
        if end > self._max_bytes:
            return False
        start = self._pinned_bytes
        # Round the segment up to a power of two, because a result cannot span segments.
        end = min(start + max(1 << (end - start - 1).bit_length(), HUGE_PAGE_BYTES), self._max_bytes)
        self._max_bytes = 0  # restored on success; after a failure, further results are copied
        with contextlib.suppress(OSError, BackendError):
            self._advise(MADV_WIPEONFORK, start, end)
            base_offset = self._register_memory(np.frombuffer(self._pages[start:end], np.uint8)) - start
            if start == 0 or base_offset == self._base_offset:  # a GPU may map adjacent segments apart
                self._segment_boundaries.append((end, end))
                self._base_offset = base_offset
                self._pinned_bytes = end
                self._max_bytes = MAX_PINNED_BYTES
        return self._pinned_bytes == end

    def preserve_for_fork(self) -> None:
        """Let forked children inherit the results that are alive now."""
        for entry in tuple(self._allocations):
            if (array := entry.reference()) is not None:
                self._preserved_arrays[entry.start, entry.end] = array
                self._advise(MADV_KEEPONFORK, entry.start, entry.end)

    def close(self) -> None:
        """Free the pages around the live results, any of which would otherwise keep the whole arena resident."""
        self._preserved_arrays.clear()
        self.preserve_for_fork()
        edges = [0, *itertools.chain(*sorted(self._preserved_arrays)), self._pinned_bytes]
        self._max_bytes = 0
        self._pinned_bytes = 0
        self._allocations = []
        self._preserved_arrays = {}
        for start, end in itertools.batched(edges, 2):
            if start < end:
                with contextlib.suppress(OSError):  # the process has locked its memory
                    self._advise(mmap.MADV_DONTNEED, start, end)

    def _advise(self, advice: int, start: int, end: int) -> None:
        mapping: Any = self._pages.obj
        arena_address = np.frombuffer(self._pages, np.uint8).ctypes.data
        mapping_address = np.frombuffer(mapping, np.uint8).ctypes.data
        mapping.madvise(advice, arena_address - mapping_address + start, end - start)


_pinned_pools: weakref.WeakSet[PinnedResultPool] = weakref.WeakSet()
_forking_threads: set[int] = set()  # other threads keep running until the fork itself


def _before_fork() -> None:
    _forking_threads.add(threading.get_ident())
    for pool in list(_pinned_pools):
        pool.preserve_for_fork()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _forking_threads.discard(threading.get_ident()),
    after_in_child=_forking_threads.clear,
)
