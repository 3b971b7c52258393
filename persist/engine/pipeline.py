"""Keeps the backend busy with later blocks while the engine's caller holds earlier ones."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from numba import types
from numpy import may_share_memory
from numpy.typing import ArrayLike

from persist.array_types import Array
from persist.compute.conversion import SINGLE_PARTICLE, CompiledConverter
from persist.compute.layout import MAX_CPU_ROWS
from persist.compute.projector import Projector
from persist.compute.ring import RING_FULL
from persist.data.particles import as_batch
from persist.engine import fast_path
from persist.engine.fast_path import IS_BUSY, NEEDS_LAUNCH
from persist.engine.reentrancy import ReentrancyGuard, StreamState
from persist.engine.result_pool import PinnedResult, PinnedResultPool, ResultPool
from persist.jit.compiler import compile_entry_point
from persist.limits import BUFFER_SHIFT, BUFFER_SLOTS, MIB

MAX_COPIED_BYTES = 64 << 10  # copying a smaller result out is faster than finding pinned memory for it
MAX_SINGLE_CHUNK_ROWS = 16_384  # more take so long to convert that the bus should not wait for all of them
MAX_SERIAL_COPY_BYTES = 256 << 10  # a larger block is copied by the thread pool
# The bus is idle while the first chunk is converted, and while the last one is copied. But the kernel and the
# thread pool need long chunks to reach their full speed: the kernel overlaps only jobs of over 1 MiB.
TARGET_CHUNK_COUNT = 8
MIN_CHUNK_BYTES = 1280 << 10
MAX_CHUNK_BYTES = 8 * MIB
# Enough to keep the bus busy. The kernel would merge more into one long job, and report them only at its end.
CHUNKS_IN_FLIGHT = 2
ALL_RELEASED = 2**63 - 1


@dataclass(slots=True)
class PendingBlock:
    """Rows that have been submitted, and not yet returned to their reader."""

    claimed_count: int  # the ring's, before these rows
    end_position: int  # the rows are ready when this is projected
    rows: Array
    is_borrowed: bool  # whether the rows are in an output buffer


type BlockQueue = deque[PendingBlock]


class Pipeline:
    """Each reader has its own BlockQueue. The ring serves one of them, and only that one has borrowed rows."""

    def __init__(
        self, projector: Projector, converter: CompiledConverter, results: ResultPool, guard: ReentrancyGuard
    ) -> None:
        self._projector = projector
        self._ring = projector.ring
        self._converter = converter
        self._results = results
        self._guard = guard
        self._state = guard.state
        self._pinned_results = PinnedResultPool(projector.backend.register_host_memory, projector.dtype)
        self.close = weakref.finalize(self, self._pinned_results.close)
        self._submit_batch = compile_entry_point(fast_path.submit_batch, *[types.int64] * 6)
        self._count_particles = compile_entry_point(fast_path.count_particles, types.int64, types.int64)
        self.active_queue: BlockQueue | None = None
        self.max_copied_rows = 0  # up to this many go through an output buffer, even for an owned result

    def update_limits(self) -> None:
        """Call this after the size of the bank has changed."""
        ring = self._ring
        row_count = max(MAX_COPIED_BYTES // ring.bank.row_bytes, ring.read_word(MAX_CPU_ROWS))
        self.max_copied_rows = min(row_count, ring.buffer_rows)

    def drain_ring(self) -> None:
        """Wait for the ring, and copy out the blocks of an unfinished stream so that it can resume later."""
        self._projector.wait_for_position(self._ring.head_position)
        for block in tuple(self.active_queue or ()):
            if block.is_borrowed:
                block.rows = block.rows.copy()
                block.is_borrowed = False
        self.active_queue = None

    def try_project_pinned(self, particles: ArrayLike) -> Array | None:
        """Project one chunk into an owned result, or do nothing and return None. No stream may own the ring."""
        descriptor = self._converter.descriptor
        length = self._count_particles(descriptor, id(particles))
        count = length or 1  # UNSUPPORTED is negative, and fails the next test
        if not self.max_copied_rows < count <= min(self._ring.buffer_rows, MAX_SINGLE_CHUNK_ROWS):
            return None
        matrix_count = self._ring.bank.matrix_count
        shape = (matrix_count, 3) if length == SINGLE_PARTICLE else (count, matrix_count, 3)
        target = self._pinned_results.allocate(shape)
        if target is None:
            return None
        submission = self._submit_batch(descriptor, id(particles), count, ALL_RELEASED, target.offset, 0)
        if submission is None:
            return None
        _, _, _, end_position, _ = submission
        self._projector.wait_for_position(end_position)
        return target.array

    def project(self, batch: Array, out: Array | None = None) -> Array:
        """Project in chunks, converting each while earlier ones are projected. The ring must be drained."""
        shape = (len(batch), self._ring.bank.matrix_count, 3)
        row_bytes = self._ring.bank.row_bytes
        pinned = self._pinned_results.allocate(shape) if out is None else None
        if out is not None:
            result = out
        else:
            result = pinned.array if pinned else self._results.allocate(shape, self._projector.dtype)
        chunk_bytes = min(max(result.nbytes // TARGET_CHUNK_COUNT, MIN_CHUNK_BYTES), MAX_CHUNK_BYTES)
        chunk_rows = min(max(chunk_bytes // row_bytes, 1), self._ring.buffer_rows)
        unsubmitted_starts = deque(range(0, len(batch), chunk_rows))
        blocks: BlockQueue = deque()
        self.active_queue = blocks

        def fill_pipeline(depth: int) -> None:
            while unsubmitted_starts and len(blocks) < depth:
                chunk = slice(unsubmitted_starts[0], unsubmitted_starts[0] + chunk_rows)
                target = (
                    PinnedResult(result[chunk], pinned.offset + chunk.start * row_bytes) if pinned else None
                )
                if not self._try_submit(batch[chunk], blocks, target):
                    break
                unsubmitted_starts.popleft()

        for start in range(0, len(batch), chunk_rows):
            fill_pipeline(CHUNKS_IN_FLIGHT)
            self._projector.wait_for_position(blocks[0].end_position)
            if not pinned:
                fill_pipeline(CHUNKS_IN_FLIGHT + 1)  # keeps the bus busy during the copy
                self._projector.copy_rows(result[start : start + chunk_rows], blocks[0].rows)
            blocks.popleft()
        return result

    def stream(
        self,
        batches: Iterable[ArrayLike],
        copy: bool,
        stream_state: StreamState,
        acquire_ring: Callable[[BlockQueue], None],
    ) -> Iterator[Array]:
        """`acquire_ring(blocks)` must drain the ring and make `blocks` the active queue."""
        blocks: BlockQueue = deque()
        descriptor = self._converter.descriptor
        submit_batch = self._submit_batch
        state = self._state
        ring = self._ring
        completed_position = 0
        try:
            for particles in batches:
                stream_state.is_waiting_for_source = False
                submission = None
                if not state[IS_BUSY] and blocks is self.active_queue:  # no other call has intervened
                    max_count = self.max_copied_rows if copy else ring.buffer_rows
                    if blocks:
                        oldest = blocks[0]
                        submission = submit_batch(
                            descriptor, id(particles), max_count, oldest.claimed_count, 0, oldest.end_position
                        )
                    else:
                        submission = submit_batch(descriptor, id(particles), max_count, ALL_RELEASED, 0, 0)
                if submission and submission[0] != RING_FULL:
                    # `_append_block`, inlined: a call would add several percent for single particles.
                    slot, count, claimed_count, end_position, completed_position = submission
                    row = slot & BUFFER_SLOTS - 1
                    rows = ring.buffers[slot >> BUFFER_SHIFT][row : row + count]
                    blocks.append(PendingBlock(claimed_count, end_position, rows, True))
                    if completed_position == NEEDS_LAUNCH:
                        self._projector.backend.process_pending()
                else:
                    yield from self._submit_checked(particles, blocks, copy, acquire_ring)
                while blocks and blocks[0].end_position <= completed_position:
                    yield self._pop_block(blocks, copy, completed_position)
                stream_state.is_waiting_for_source = True
            stream_state.is_waiting_for_source = False
        except Exception:
            stream_state.is_waiting_for_source = False
            while blocks:  # an invalid batch must not lose the earlier ones
                yield self._pop_block(blocks, copy)
            raise
        while blocks:
            yield self._pop_block(blocks, copy)

    def _submit_checked(
        self, particles: ArrayLike, blocks: BlockQueue, copy: bool, acquire_ring: Callable[[BlockQueue], None]
    ) -> Iterator[Array]:
        """Submit a batch of any size. Yields the blocks that must make room for it, or become ready meanwhile."""
        ring = self._ring
        batch, _ = copy_if_aliased(particles, ring.output)
        while len(batch):  # the reader may change the bank, and so the chunk size, at any yield
            self._projector.require_open()
            if self._state[IS_BUSY]:
                self._guard.reject_call()
            if blocks is not self.active_queue and not blocks:  # drained blocks are yielded first
                acquire_ring(blocks)
            chunk = batch[: ring.buffer_rows]
            if blocks is self.active_queue and self._try_submit(
                chunk, blocks, self._find_target(chunk, copy)
            ):
                batch = batch[len(chunk) :]
            else:
                yield self._pop_block(blocks, copy)
            while blocks and self._is_ready(blocks[0]):
                yield self._pop_block(blocks, copy, blocks[0].end_position)

    def _is_ready(self, block: PendingBlock) -> bool:
        ring = self._ring
        return not self._projector.is_inherited and ring.is_projected(ring.control, block.end_position)

    def _find_target(self, chunk: Array, copy: bool) -> PinnedResult | None:
        if copy and len(chunk) > self.max_copied_rows:
            return self._pinned_results.allocate((len(chunk), self._ring.bank.matrix_count, 3))
        return None

    def _try_submit(self, chunk: Array, blocks: BlockQueue, target: PinnedResult | None) -> bool:
        """Submit a chunk that fits one buffer. Returns False if the reader must first release a buffer."""
        released_count = blocks[0].claimed_count if blocks else ALL_RELEASED
        target_offset = target.offset if target else 0
        submission = self._converter.call(
            self._submit_batch, chunk, len(chunk), released_count, target_offset, 0
        )
        if submission[0] == RING_FULL:
            return False
        self._append_block(submission, blocks, target)
        return True

    def _append_block(
        self, submission: tuple[int, int, int, int, int], blocks: BlockQueue, target: PinnedResult | None
    ) -> None:
        """Queue the result of `fast_path.submit_batch`."""
        slot, count, claimed_count, end_position, completed_position = submission
        if target is None:
            row = slot & BUFFER_SLOTS - 1
            rows = self._ring.buffers[slot >> BUFFER_SHIFT][row : row + count]
        else:
            rows = target.array
        blocks.append(PendingBlock(claimed_count, end_position, rows, target is None))
        if completed_position == NEEDS_LAUNCH:
            self._projector.backend.process_pending()

    def _pop_block(self, blocks: BlockQueue, copy: bool, completed_position: int = 0) -> Array:
        try:
            # A forked child does not have the ring's memory; for it, this raises Closed.
            if self._state[IS_BUSY] or self._projector.is_inherited:
                self._guard.reject_call()
            block = blocks[0]
            if block.end_position > completed_position:
                self._projector.wait_for_position(block.end_position)
            blocks.popleft()
            rows = block.rows
            if not (copy and block.is_borrowed):
                return rows
            if rows.nbytes <= MAX_SERIAL_COPY_BYTES:
                return rows.copy()
            result = self._results.allocate(rows.shape, rows.dtype)
            self._projector.copy_rows(result, rows)
            return result
        except Exception:
            blocks.clear()  # this block is lost, and later ones must not be yielded in its place
            raise


def copy_if_aliased(particles: ArrayLike, output: Array) -> tuple[Array, bool]:
    """Like `as_batch`, but copies a view of `output`, which its own projections would overwrite."""
    batch, is_single = as_batch(particles)
    return batch.copy() if may_share_memory(batch, output) else batch, is_single
