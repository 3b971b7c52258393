"""Finds the producers on ZeroMQ that are due an Ack.

The service does this between any two rounds of blocks. In Python, it would make the time to drain N producers
grow as N squared.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numba
import numpy as np
from numba import types

from persist.array_types import Array
from persist.jit.compiler import compile_entry_point, compiled
from persist.limits import MAX_PRODUCERS, MAX_STREAMS
from persist.service.control.sessions import AckPositions
from persist.service.records import Record, Table, allocate_table, record, view_table
from persist.service.store import credit, cursors
from persist.service.store.tables import StoreTables


@record
class SentAck(Record):
    accepted: int
    delivered: int
    limit: int


@record
class ScanState(Record):
    stream_count: int
    start: int  # the entry after the last that got credit, so that a nearly full store is shared round-robin
    has_delayed_acks: int


class AckTables(NamedTuple):
    state: Table[ScanState]
    sent: Table[SentAck]  # by stream index
    stream_indices: Array  # of the producers on ZeroMQ
    due_indices: Array


@compiled()
def find_due_streams(store: StoreTables, acks: AckTables, is_interval_over: bool) -> int:
    """Grants credit, and fills `due_indices`. Returns their count."""
    state = acks.state[0]
    state.has_delayed_acks = False
    start = state.start
    due_count = 0
    for offset in range(state.stream_count):
        entry = (start + offset) % state.stream_count
        stream_index = acks.stream_indices[entry]
        stream = store.streams[stream_index]
        has_new_credit = credit.grant_credit(store, stream_index)
        if has_new_credit:
            state.start = entry + 1
        sent = acks.sent[stream_index]
        has_changed = (
            sent.accepted != stream.accepted
            or sent.limit != stream.limit
            or sent.delivered != cursors.get_reported_delivered(store, stream_index)
        )
        is_urgent = has_new_credit or is_interval_over or stream.acks_every_change != 0
        is_replay_span_complete = 0 < stream.replay_until <= stream.accepted
        if is_replay_span_complete or (has_changed and is_urgent):
            acks.due_indices[due_count] = stream_index
            due_count += 1
        elif has_changed:
            state.has_delayed_acks = True
    return due_count


@compiled()
def is_any_stream_waiting(store: StoreTables, acks: AckTables) -> bool:
    for entry in range(acks.state[0].stream_count):
        stream_index = acks.stream_indices[entry]
        stream = store.streams[stream_index]
        if cursors.get_reported_delivered(store, stream_index) < stream.accepted:
            return True
        if stream.limit == stream.accepted:
            return True
    return False


class AckScanner:
    def __init__(self, store_tables: StoreTables) -> None:
        self._tables = AckTables(
            allocate_table(ScanState, 1),
            allocate_table(SentAck, MAX_STREAMS),
            np.zeros(MAX_PRODUCERS, np.int64),
            np.zeros(MAX_PRODUCERS, np.int64),
        )
        self._state = view_table(ScanState, self._tables.state)[0]
        self._sent = view_table(SentAck, self._tables.sent)
        self._due_indices = self._tables.due_indices.data
        table_types = numba.typeof(store_tables), numba.typeof(self._tables)
        self._find_due_streams = compile_entry_point(find_due_streams, *table_types, types.boolean)
        self._is_any_stream_waiting = compile_entry_point(is_any_stream_waiting, *table_types)

    @property
    def has_delayed_acks(self) -> bool:
        """Whether the latest scan left a change to be reported after the interval."""
        return bool(self._state.has_delayed_acks)

    def set_streams(self, stream_indices: list[int]) -> None:
        self._tables.stream_indices[: len(stream_indices)] = stream_indices
        self._state.stream_count = len(stream_indices)

    def record_ack(self, stream_index: int, positions: AckPositions) -> None:
        sent = self._sent[stream_index]
        sent.accepted, sent.delivered, sent.limit = positions

    def find_due_streams(self, store_tables: StoreTables, is_interval_over: bool) -> Iterable[int]:
        """Grants credit. Also returns each stream that has reached the end of a replay span."""
        if not self._state.stream_count:
            self._state.has_delayed_acks = False
            return ()
        return self._due_indices[: self._find_due_streams(store_tables, self._tables, is_interval_over)]

    def is_any_stream_waiting(self, store_tables: StoreTables) -> bool:
        return bool(self._state.stream_count and self._is_any_stream_waiting(store_tables, self._tables))
