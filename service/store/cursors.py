"""Readers' cursors, and the two watermarks that follow them: `delivered` and `tail`."""

from persist.jit.clock import read_clock_ns
from persist.jit.compiler import compiled
from persist.jit.intrinsics import copy_bytes
from persist.limits import MIB
from persist.protocol.shm_layout import FINISHED
from persist.service.store import latency
from persist.service.store.runs import find_run, get_run
from persist.service.store.tables import (
    BLOCKING,
    RETAIN_ALL,
    RETAIN_BELOW_HALF_CAPACITY,
    RETAIN_NONE,
    VIEWER,
    StoreTables,
)

NO_RUN = -1

COMPACTION_RATIO = (
    16  # slots written for each particle that is moved; bounds the share of time spent compacting
)
MAX_COMPACTION_BYTES = 4 * MIB  # bounds each pause


@compiled(inline=True)
def seek_next_run(store: StoreTables, reader_index: int) -> int:
    """Returns the number of the run at a reader's cursor, or NO_RUN at the head.

    A viewer's cursor first skips the ends of streams, and whatever has left the store.
    """
    state = store.state[0]
    reader = store.readers[reader_index]
    reader.cursor = max(reader.cursor, state.tail)
    while reader.cursor < state.head:
        run_number = find_run(store, reader.cursor)
        if get_run(store, run_number).kind < FINISHED or reader.role == BLOCKING:
            return run_number
        reader.cursor += 1
    return NO_RUN


@compiled()
def skip_to_latest(store: StoreTables, reader_index: int, max_count: int) -> None:
    """Leave a viewer at most `max_count` particles to read, all of the newest run."""
    state = store.state[0]
    reader = store.readers[reader_index]
    for run_number in range(state.end_run - 1, state.first_run - 1, -1):
        run = get_run(store, run_number)
        if run.kind < FINISHED:
            reader.cursor = max(reader.cursor, run.sequence + max(run.count - max_count, 0))
            return


@compiled(inline=True)
def get_sent_sequence(store: StoreTables, reader_index: int) -> int:
    """Returns the highest sequence number that a reader may acknowledge."""
    reader = store.readers[reader_index]
    return max(reader.cursor, reader.max_cursor)


@compiled(inline=True)
def get_reported_delivered(store: StoreTables, stream_index: int) -> int:
    """After a restart, producers must keep their particles until every consumer has had time to reconnect."""
    stream = store.streams[stream_index]
    return stream.released if store.state[0].retention == RETAIN_ALL else stream.delivered


@compiled(inline=True)
def advance_delivered(store: StoreTables, sequence: int, is_discarded: bool) -> None:
    state = store.state[0]
    undelivered_before = state.undelivered_count
    while state.delivered < sequence:
        run = get_run(store, find_run(store, state.delivered))
        end = min(sequence, run.sequence + run.count)
        if run.kind < FINISHED:
            stream = store.streams[run.stream_index]
            stream.delivered = run.first + end - run.sequence
            state.undelivered_count -= end - state.delivered
            if is_discarded:
                stream.discarded = stream.delivered
                state.discarded_total += end - state.delivered
        state.delivered = end
    if state.latency_address and state.undelivered_count < undelivered_before:
        delivered_total = state.accepted_total - state.undelivered_count
        now_ns = read_clock_ns(state.latency_address)
        latency.record_delivered(state.latency_address, delivered_total, is_discarded, now_ns)


@compiled(inline=True)
def compact_particles(store: StoreTables) -> None:
    """Move the particles to slot 0, so that a store that is never quite empty still touches few pages.

    They must lie just before `write_slot`, and not overlap their target.
    """
    state = store.state[0]
    count = state.stored_count
    first_slot = state.write_slot - count
    source_address = state.particles_address + first_slot * state.particle_bytes
    copy_bytes(state.particles_address, source_address, count * state.particle_bytes)
    copy_bytes(state.polarity_address, state.polarity_address + first_slot, count)
    for run_number in range(state.first_run, state.end_run):
        get_run(store, run_number).slot -= first_slot
    state.write_slot = count


@compiled(inline=True)
def advance_tail(store: StoreTables, sequence: int) -> None:
    """Free everything before `sequence`."""
    state = store.state[0]
    while state.tail < sequence:
        run = get_run(store, state.first_run)
        stream = store.streams[run.stream_index]
        count = min(sequence - state.tail, run.count)
        state.tail += count
        run.sequence += count
        run.count -= count
        if run.kind < FINISHED:
            run.first += count
            run.slot += count
            stream.released = run.first
            state.stored_count -= count
        if run.count == 0:
            state.first_run += 1
            stream.run_count -= 1
    if state.tail == state.head:
        state.first_run = 0
        state.end_run = 0
    if (
        COMPACTION_RATIO * state.stored_count < state.write_slot
        and state.stored_count * state.particle_bytes <= MAX_COMPACTION_BYTES
    ):
        compact_particles(store)


@compiled()
def advance_watermarks(store: StoreTables) -> None:
    """Move `delivered` and `tail` as far as the readers and the retention allow."""
    state = store.state[0]
    min_acknowledged = state.head
    min_viewer_cursor = state.head
    has_blocking_reader = False
    for reader_index in range(state.reader_count):
        reader = store.readers[reader_index]
        if reader.role == BLOCKING:
            has_blocking_reader = True
            min_acknowledged = min(min_acknowledged, reader.acknowledged)
        elif reader.role == VIEWER:
            min_viewer_cursor = min(min_viewer_cursor, reader.cursor)
    if has_blocking_reader or (state.is_lossy and state.retention != RETAIN_ALL):
        advance_delivered(store, min_acknowledged, not has_blocking_reader)

    below_half_capacity = (
        2 * (state.stored_count + state.reserved_count) <= state.capacity
        and 2 * (state.end_run - state.first_run) <= state.max_runs
    )
    if state.retention == RETAIN_NONE or (
        state.retention == RETAIN_BELOW_HALF_CAPACITY and not below_half_capacity
    ):
        advance_tail(
            store, min(state.delivered, min_viewer_cursor) if below_half_capacity else state.delivered
        )
