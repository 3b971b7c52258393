"""`ReductionRunner`: reduces what compiled code has deferred, one time slice for each reader, and stages it."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numba import types

from persist.errors import InputError
from persist.jit.compiler import compile_entry_point
from persist.protocol.shm_layout import FINISHED, WITH_POLARITY, WITHOUT_POLARITY
from persist.service.dispatch import blocks
from persist.service.dispatch.reductions.outputs import HistogramOutput, Particles, ReductionOutput, Result
from persist.service.dispatch.tables import (
    DEFERRED,
    PAUSED,
    READY,
    SMALL_RESULT_BYTES,
    STAGED,
    WAITING,
    BlockDescriptor,
    DispatchState,
    DispatchTables,
    Reduction,
    Subscription,
)
from persist.service.records import view_table
from persist.service.store.banks import get_bank_key
from persist.service.store.store import Store
from persist.service.store.tables import MAX_READERS, VIEWER

# After a slice, the other readers may go on for this many times as long before that reader's next one.
PAUSE_RATIO = 1
VIEWER_PAUSE_RATIO = 10


class Failure(NamedTuple):
    reader_index: int
    reason: str


class _StreamResult(NamedTuple):
    stream_index: int
    serial: int
    result: Result


@dataclass(eq=False)
class _ReducingReader:
    index: int
    output: ReductionOutput
    record: Reduction
    is_viewer: bool
    backlog: deque[_StreamResult] = field(default_factory=deque)
    staged: Result | None = None  # keeps alive what the record refers to
    is_finishing: bool = False


class ReductionRunner:
    def __init__(self, store: Store, tables: DispatchTables, table_types: tuple[object, object]) -> None:
        self._store = store
        self._tables = tables
        self._state = view_table(DispatchState, tables.state)[0]
        self._block = view_table(BlockDescriptor, tables.block)[0]
        self._records = view_table(Reduction, tables.reductions)
        self._subscriptions = view_table(Subscription, tables.subscriptions)
        self._small_results = np.empty((MAX_READERS, SMALL_RESULT_BYTES), np.uint8)
        self._readers: dict[int, _ReducingReader] = {}
        self._block_count = 0  # at the last `run_slices`
        self._describe_next_block = compile_entry_point(blocks.describe_next_block, *table_types, types.int64)

    def add_reader(self, reader_index: int, output: ReductionOutput) -> None:
        self._records[reader_index] = Reduction(
            status=READY,
            is_histogram=isinstance(output, HistogramOutput),
            small_result_address=self._small_results[reader_index].ctypes.data,
        )
        is_viewer = self._store.readers[reader_index].role == VIEWER
        self._readers[reader_index] = _ReducingReader(
            reader_index, output, self._records[reader_index], is_viewer
        )

    def remove_reader(self, reader_index: int) -> None:
        if self._readers.pop(reader_index, None):
            self._records[reader_index] = Reduction()

    def resume_waiting(self) -> None:
        """Call when a reducer has been created."""
        for reader in self._readers.values():
            if reader.record.status == WAITING and not reader.is_finishing:
                self._defer(reader)

    def run_slices(self) -> list[Failure]:
        """Serve each deferred reader whose pause is over, or all if no block has been sent since the last call."""
        state = self._state
        is_idle = state.block_count == self._block_count
        self._block_count = state.block_count
        deferred = [reader for reader in self._readers.values() if reader.record.status == DEFERRED]
        has_blocking_work = any(not reader.is_viewer for reader in deferred)
        state.has_deferred_reduction = False
        failures = []
        for reader in deferred:
            start_ns = time.monotonic_ns()
            may_skip_pause = is_idle and not (reader.is_viewer and has_blocking_work)
            if start_ns < reader.record.next_slice_at_ns and not may_skip_pause:
                self._defer(reader)
                continue
            try:
                self._run_slice(reader)
            except (InputError, MemoryError) as error:
                failures.append(
                    Failure(reader.index, str(error) or "the service has no memory for its result")
                )
            end_ns = time.monotonic_ns()
            pause_ratio = VIEWER_PAUSE_RATIO if reader.is_viewer else PAUSE_RATIO
            reader.record.next_slice_at_ns = end_ns + pause_ratio * (end_ns - start_ns)
        return failures

    def tick(self) -> None:
        """Release memory, and close the windows of viewers, whose cursors skip the ends of streams."""
        for reader in self._readers.values():
            reader.output.release_idle(keep_count=1)  # the last is that of any bound plan
            if reader.record.status != STAGED:
                reader.staged = None
            if (
                reader.is_viewer
                and reader.record.status == READY
                and isinstance(reader.output, HistogramOutput)
            ):
                self._close_ended_windows(reader, reader.output)

    def finish_windows(self) -> bool:
        """At a shutdown, close every open window as incomplete. Returns whether any has yet to be sent."""
        has_unsent = False
        for reader in self._readers.values():
            output = reader.output
            if (
                not isinstance(output, HistogramOutput)
                or self._subscriptions[reader.index].destination == PAUSED
            ):
                continue
            reader.is_finishing = True
            for producer in list(output.streams):
                self._enqueue_window(reader, output, producer, is_complete=False)
            if reader.record.status != STAGED:
                self._stage_next(reader)
            has_unsent |= reader.record.status == STAGED
        return has_unsent

    def _defer(self, reader: _ReducingReader) -> None:
        state = self._state
        if not state.has_deferred_reduction or reader.record.next_slice_at_ns < state.next_slice_at_ns:
            state.next_slice_at_ns = reader.record.next_slice_at_ns
        state.has_deferred_reduction = True
        reader.record.status = DEFERRED

    def _run_slice(self, reader: _ReducingReader) -> None:
        store = self._store
        block = self._block
        output = reader.output
        record = reader.record
        record.plan_address = 0
        if not (reader.backlog or reader.is_finishing) and self._describe_next_block(
            store.tables, self._tables, reader.index
        ):
            producer = store.descriptions[block.stream_index].producer
            if block.kind < FINISHED:
                if not self._reduce_block(reader, producer):
                    record.status = WAITING
                    return
            elif isinstance(output, HistogramOutput):
                self._enqueue_window(reader, output, producer, block.kind == FINISHED, block.first)
                record.closed_before = block.sequence + 1
        self._stage_next(reader)

    def _reduce_block(self, reader: _ReducingReader, producer: str) -> bool:
        """Returns False if the reducer is not ready."""
        store = self._store
        block = self._block
        record = reader.record
        bank = store.banks.by_key[block.bank_key]
        rows, polarity = store.view_particles(block.particles_address, block.count)
        particles = Particles(
            producer, block.first, bank, rows, polarity if block.kind == WITH_POLARITY else None
        )
        result = reader.output.reduce(particles)
        if result is None:
            return False
        serial = store.streams[block.stream_index].serial
        reader.backlog.append(_StreamResult(block.stream_index, serial, result))
        if plan := reader.output.get_plan(producer, bank):
            record.plan_address = plan.address
            record.plan_bank_key = block.bank_key
            record.plan_serial = serial
            if plan.window is not None:
                record.window_start = plan.window.start_position
                record.window_first_time_bits = int(np.float64(plan.window.first_time).view(np.int64))
        return True

    def _close_ended_windows(self, reader: _ReducingReader, output: HistogramOutput) -> None:
        store = self._store
        for producer in list(output.streams):
            end = store.get_stream_end(producer)
            if producer not in store.stream_indices or (
                end and end.sequence <= store.readers[reader.index].cursor + 1
            ):
                is_finished = end is not None and end.state == "finished"
                self._enqueue_window(reader, output, producer, is_finished, end.position if end else None)
        self._stage_next(reader)

    def _enqueue_window(
        self,
        reader: _ReducingReader,
        output: HistogramOutput,
        producer: str,
        is_complete: bool,
        end_position: int | None = None,
    ) -> None:
        reader.record.plan_address = 0
        result = output.close_window(producer, is_complete, end_position)
        stream_index = self._store.stream_indices.get(producer)
        if result is not None and stream_index is not None:
            reader.backlog.append(
                _StreamResult(stream_index, self._store.streams[stream_index].serial, result)
            )

    def _stage_next(self, reader: _ReducingReader) -> None:
        record = reader.record
        if not reader.backlog:
            record.status = WAITING if reader.is_finishing else READY
            return
        record.stream_index, record.serial, result = reader.backlog.popleft()
        reader.staged = result
        record.has_backlog = bool(reader.backlog)
        record.sequence = self._store.readers[reader.index].cursor
        record.kind = WITH_POLARITY if result.has_polarity else WITHOUT_POLARITY
        record.first = result.first
        record.count = result.count
        record.bank_key = get_bank_key(result.bank)
        record.matrix_count = result.bank.matrix_count
        record.part_count = len(result.parts)
        for part_index, part in enumerate(result.parts):
            record.part_addresses[part_index] = part.ctypes.data
            record.part_sizes[part_index] = part.nbytes
        record.status = STAGED
