"""`Store`: owns the store's memory, and is Python's interface to its compiled functions."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, cast

import numba
import numpy as np
from numba import types

from persist.array_types import Array
from persist.compute.bank import Bank
from persist.data.stream_description import StreamDescription
from persist.jit.compiler import compile_entry_point
from persist.limits import MAX_STREAMS, MIB
from persist.protocol.messages import StreamPositions
from persist.protocol.shm_layout import BROKEN, FINISHED
from persist.service.records import allocate_table, view_table
from persist.service.store import credit, cursors, runs
from persist.service.store.banks import BankTable
from persist.service.store.tables import (
    BLOCKING,
    MAX_READERS,
    RETAIN_ALL,
    UNUSED,
    Reader,
    Run,
    StoreState,
    StoreTables,
    Stream,
)
from persist.system.memory import allocate_aligned_array, require_memory

# The most credit that one producer holds. A socket needs enough to stay busy while its next Ack is in flight.
SHM_CREDIT_BYTES = MIB
SOCKET_CREDIT_BYTES = 4 * MIB
STORE_BYTES_PER_RUN = 256
INITIAL_RUN_CAPACITY = 64


class StreamEnd(NamedTuple):
    sequence: int  # just after the stream's end
    position: int
    state: Literal["finished", "broken"]


class Store:
    """A stream keeps its index from `open_stream` until `evict_ended_streams` finds it ended and empty."""

    def __init__(self, initial_bank: Bank, size_bytes: int, is_lossy: bool) -> None:
        self.dtype = initial_bank.dtype
        self.particle_bytes = 3 * self.dtype.itemsize
        self.capacity = size_bytes // self.particle_bytes
        require_memory(size_bytes + self.capacity, "the store", "lower --store")
        self._particles = allocate_aligned_array((self.capacity, 3), self.dtype)
        self._polarity = allocate_aligned_array((self.capacity,), np.int8)
        self.shm_credit = min(SHM_CREDIT_BYTES // self.particle_bytes, self.capacity // 16)
        self.socket_credit = min(SOCKET_CREDIT_BYTES // self.particle_bytes, self.capacity // 16)

        self.tables = StoreTables(
            allocate_table(StoreState, 1),
            allocate_table(Run, INITIAL_RUN_CAPACITY),
            allocate_table(Stream, MAX_STREAMS),
            allocate_table(Reader, MAX_READERS),
        )
        self.tables_type = numba.typeof(self.tables)
        self.streams = view_table(Stream, self.tables.streams)
        self.readers = view_table(Reader, self.tables.readers)
        self.state = state = view_table(StoreState, self.tables.state)[0]
        state.capacity = self.capacity
        state.particle_bytes = self.particle_bytes
        state.is_lossy = is_lossy
        state.max_runs = size_bytes // STORE_BYTES_PER_RUN
        state.particles_address = self._particles.ctypes.data
        state.polarity_address = self._polarity.ctypes.data
        self.banks = BankTable(initial_bank, state)

        self.stream_indices: dict[str, int] = {}
        self.descriptions: dict[int, StreamDescription] = {}
        # Each is called with a stream's index and new description, before any block can carry it.
        self.description_callbacks: list[Callable[[int, StreamDescription], None]] = []
        self.forgotten_before = 0  # streams that ended before this sequence number may be unknown
        self._ended_streams: dict[int, StreamEnd] = {}  # oldest first
        self._evicted_streams: OrderedDict[str, StreamEnd] = OrderedDict()
        self._free_stream_indices = list(range(MAX_STREAMS - 1, -1, -1))
        self._last_serial = 0

        word = types.int64
        payload = types.Array(types.uint8, 1, "C", readonly=True)
        self._accept_payload = self._compile(runs.accept_payload, word, payload, word, types.boolean, word)
        self._append_run = self._compile(runs.append_run, word, word, word)
        self._find_run = self._compile(runs.find_run, word)
        self._has_spare_runs = self._compile(runs.has_spare_runs)
        self._is_bank_stored = self._compile(runs.is_bank_stored, word, word)
        self._grant_credit = self._compile(credit.grant_credit, word)
        self._revoke_credit = self._compile(credit.revoke_credit, word)
        self._advance_tail = self._compile(cursors.advance_tail, word)
        self._advance_watermarks = self._compile(cursors.advance_watermarks)
        self._get_reported_delivered = self._compile(cursors.get_reported_delivered, word)
        self._get_sent_sequence = self._compile(cursors.get_sent_sequence, word)
        self._skip_to_latest = self._compile(cursors.skip_to_latest, word, word)

    def _compile(self, function: Any, *argument_types: Any) -> Callable[..., Any]:
        return compile_entry_point(function, self.tables_type, *argument_types)

    # Particles.

    def accept_payload(
        self, stream_index: int, payload: Any, count: int, has_polarity: bool, skip_count: int = 0
    ) -> None:
        self.reserve_runs()
        data = np.frombuffer(payload, np.uint8)
        self._accept_payload(self.tables, stream_index, data, count, has_polarity, skip_count)

    def reserve_runs(self) -> None:
        """Double the table of runs if it is nearly full."""
        if not self._has_spare_runs(self.tables):
            # With both halves equal, every run number still maps to its run.
            self.tables = self.tables._replace(runs=np.tile(cast(Any, self.tables.runs), 2))

    def get_particles(self, sequence: int) -> Array:
        """Returns a view from `sequence` to the end of its run; empty if no particle is stored there."""
        if self.state.tail <= sequence < self.state.head:
            table = view_table(Run, self.tables.runs)
            run = table[self._find_run(self.tables, sequence) % len(table)]
            if run.kind < FINISHED:
                return self._particles[run.slot + sequence - run.sequence : run.slot + run.count]
        return self._particles[:0]

    def view_particles(self, address: int, count: int) -> tuple[Array, Array]:
        """Returns the rows and the polarity slots of the stored particles from `address` on."""
        slot = (address - self.state.particles_address) // self.particle_bytes
        return self._particles[slot : slot + count], self._polarity[slot : slot + count]

    def is_bank_stored(self, bank_key: int, sequence: int) -> bool:
        return bool(self._is_bank_stored(self.tables, bank_key, sequence))

    def is_full(self) -> bool:
        state = self.state
        has_too_many_runs = state.end_run - state.first_run > state.max_runs
        return has_too_many_runs or 16 * (state.stored_count + state.reserved_count) > 15 * self.capacity

    # Watermarks.

    def advance_watermarks(self) -> None:
        self._advance_watermarks(self.tables)

    def release_delivered(self) -> None:
        """Free the delivered particles that are retained only because there is space."""
        if self.state.retention != RETAIN_ALL:
            self._advance_tail(self.tables, self.state.delivered)

    def rewind_delivered(self) -> None:
        """Count everything in the store as undelivered again."""
        self.state.delivered = self.state.tail
        self.state.undelivered_count = self.state.stored_count
        for stream_index in self.stream_indices.values():
            stream = self.streams[stream_index]
            stream.delivered = stream.released

    def get_reported_delivered(self, stream_index: int) -> int:
        return int(self._get_reported_delivered(self.tables, stream_index))

    # Credit.

    def grant_credit(self, stream_index: int) -> bool:
        return bool(self._grant_credit(self.tables, stream_index))

    def revoke_credit(self, stream_index: int) -> None:
        self._revoke_credit(self.tables, stream_index)

    def set_max_credit(self, stream_index: int, max_credit: int) -> None:
        stream = self.streams[stream_index]
        if max_credit < stream.max_credit:
            self.revoke_credit(stream_index)
        stream.max_credit = max_credit

    # Streams.

    def open_stream(self, description: StreamDescription, position: int) -> int | None:
        """Open a new stream, or reopen an ended one. Returns its index, or None if the table is full."""
        stream_index = self.stream_indices.get(description.producer)
        if stream_index is None:
            if not self._free_stream_indices:
                self.release_delivered()
                self.evict_ended_streams()
            if not self._free_stream_indices:
                return None
            stream_index = self._free_stream_indices.pop()
            self.stream_indices[description.producer] = stream_index
            if earlier_end := self._evicted_streams.pop(description.producer, None):
                position = max(position, earlier_end.position)
            self.streams[stream_index] = Stream(
                accepted=position,
                limit=position,
                delivered=position,
                released=position,
                max_credit=self.socket_credit,
            )
        self._ended_streams.pop(stream_index, None)
        self.set_description(stream_index, description)
        return stream_index

    def set_description(self, stream_index: int, description: StreamDescription) -> None:
        if self.descriptions.get(stream_index) != description:
            self.descriptions[stream_index] = description
            self._last_serial += 1
            self.streams[stream_index].serial = self._last_serial
            for callback in self.description_callbacks:
                callback(stream_index, description)

    def skip_to_position(self, stream_index: int, position: int) -> None:
        """Continue from a later position. A consumer that has not seen the skipped ones gets a gap."""
        self.revoke_credit(stream_index)
        stream = self.streams[stream_index]
        stream.accepted = position
        stream.limit = position

    def end_stream(self, stream_index: int, is_clean: bool) -> None:
        self.revoke_credit(stream_index)
        stream = self.streams[stream_index]
        has_blocking_reader = any(self.readers[n].role == BLOCKING for n in range(self.state.reader_count))
        if stream.run_count or has_blocking_reader:  # otherwise no consumer will ever need the end
            self.reserve_runs()
            self._append_run(self.tables, stream_index, FINISHED if is_clean else BROKEN, 1)
        end = StreamEnd(self.state.head, stream.accepted, "finished" if is_clean else "broken")
        self._ended_streams[stream_index] = end

    def get_stream_end(self, producer: str) -> StreamEnd | None:
        """Returns the end of a stream that has ended and is not yet evicted."""
        return self._ended_streams.get(self.stream_indices.get(producer, -1))

    def evict_ended_streams(self) -> None:
        """Move ended streams that have left the store to a bounded history."""
        for stream_index, end in list(self._ended_streams.items()):
            if end.sequence > self.state.tail:
                break
            producer = self.descriptions.pop(stream_index).producer
            del self._ended_streams[stream_index]
            del self.stream_indices[producer]
            self._free_stream_indices.append(stream_index)
            self._evicted_streams[producer] = end
            if len(self._evicted_streams) > MAX_STREAMS:
                _, forgotten_end = self._evicted_streams.popitem(last=False)
                self.forgotten_before = forgotten_end.sequence

    def get_stream_positions(
        self, watermark: Literal["accepted", "delivered"], evicted_since: int | None = None
    ) -> StreamPositions:
        """Returns each stream's position and state as of a watermark.

        With `evicted_since`, also lists the evicted streams that ended after that sequence number.
        """
        sequence = self.state.head if watermark == "accepted" else self.state.delivered
        positions: list[tuple[str, int, str]] = []
        for producer, stream_index in self.stream_indices.items():
            stream = self.streams[stream_index]
            end = self._ended_streams.get(stream_index)
            if end and (
                end.sequence <= sequence or not stream.run_count
            ):  # without runs, no end will be sent
                positions.append((producer, end.position, end.state))
            else:
                position = stream.accepted if watermark == "accepted" else stream.delivered
                positions.append((producer, position, "open"))
        if evicted_since is not None:
            for producer, end in self._evicted_streams.items():
                if end.sequence > evicted_since:
                    positions.append((producer, end.position, end.state))
        return tuple(positions)

    # Readers.

    def add_reader(self, role: int, sequence: int) -> int:
        """Returns the index of a new reader whose cursor is at `sequence`."""
        reader_index = next(n for n in range(MAX_READERS) if self.readers[n].role == UNUSED)
        self.readers[reader_index] = Reader(role=role, cursor=sequence, acknowledged=sequence)
        self.state.reader_count = max(self.state.reader_count, reader_index + 1)
        return reader_index

    def seek_reader(self, reader_index: int, sequence: int) -> None:
        reader = self.readers[reader_index]
        reader.max_cursor = self.get_sent_sequence(reader_index)
        reader.cursor = sequence
        reader.acknowledged = sequence

    def get_sent_sequence(self, reader_index: int) -> int:
        return int(self._get_sent_sequence(self.tables, reader_index))

    def skip_to_latest(self, reader_index: int, max_count: int) -> None:
        self._skip_to_latest(self.tables, reader_index, max_count)

    def remove_reader(self, reader_index: int) -> None:
        state = self.state
        self.readers[reader_index].role = UNUSED
        while state.reader_count and self.readers[state.reader_count - 1].role == UNUSED:
            state.reader_count -= 1
        self.advance_watermarks()
