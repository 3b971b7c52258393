"""Appending particles to the store, and finding them by sequence number. Every transport accepts through this."""

import numpy as np

from persist.array_types import Array
from persist.jit.clock import read_clock_ns
from persist.jit.compiler import compiled
from persist.jit.intrinsics import copy_bytes
from persist.protocol.shm_layout import BROKEN, FINISHED, WITH_POLARITY, WITHOUT_POLARITY
from persist.service.store import latency
from persist.service.store.tables import Run, StoreTables


@compiled(inline=True)
def get_run(store: StoreTables, run_number: int) -> Run:
    return store.runs[run_number & (len(store.runs) - 1)]


@compiled(inline=True)
def find_run(store: StoreTables, sequence: int) -> int:
    """Returns the number of the run that holds `sequence`, which lies from `tail` up to `head`."""
    state = store.state[0]
    low = state.first_run
    high = state.end_run - 1
    if get_run(store, high).sequence <= sequence:
        return high
    while low < high:
        middle = (low + high + 1) >> 1
        if get_run(store, middle).sequence <= sequence:
            low = middle
        else:
            high = middle - 1
    return low


@compiled(inline=True)
def has_spare_runs(store: StoreTables) -> bool:
    """Returns whether the table has room for one more `accept_particles`, which appends up to two runs."""
    state = store.state[0]
    return state.end_run - state.first_run + 2 <= len(store.runs)


@compiled(inline=True)
def append_run(store: StoreTables, stream_index: int, kind: int, count: int) -> None:
    """Record the particles that were just copied to `write_slot`, or the end of a stream."""
    state = store.state[0]
    stream = store.streams[stream_index]
    bank_key = stream.replay_bank_key if stream.accepted < stream.replay_until else state.bank_key
    last = get_run(store, state.end_run - 1)
    if (
        kind < FINISHED
        and state.end_run > state.first_run
        and last.stream_index == stream_index
        and last.kind == kind
        and last.bank_key == bank_key
        and last.first + last.count == stream.accepted
        and last.slot + last.count == state.write_slot
    ):
        last.count += count  # a backlog becomes one run, and so one block
    else:
        run = get_run(store, state.end_run)
        run.sequence = state.head
        run.count = count
        run.kind = kind
        run.stream_index = stream_index
        run.first = stream.accepted
        run.slot = state.write_slot
        run.bank_key = bank_key
        state.end_run += 1
        stream.run_count += 1
    state.head += count
    if kind == BROKEN:
        state.lost_producer_total += 1


@compiled()
def accept_particles(
    store: StoreTables, stream_index: int, particles_address: int, polarity_address: int, count: int
) -> None:
    """Copy in a stream's next particles, for which it has credit. `polarity_address` is zero if they have none."""
    state = store.state[0]
    stream = store.streams[stream_index]
    particle_bytes = state.particle_bytes
    copied_count = 0
    while copied_count < count:
        slot = state.write_slot
        run_length = min(count - copied_count, state.capacity - slot)
        copy_bytes(
            state.particles_address + slot * particle_bytes,
            particles_address + copied_count * particle_bytes,
            run_length * particle_bytes,
        )
        if polarity_address:
            copy_bytes(state.polarity_address + slot, polarity_address + copied_count, run_length)
        append_run(store, stream_index, WITH_POLARITY if polarity_address else WITHOUT_POLARITY, run_length)
        state.write_slot = 0 if slot + run_length == state.capacity else slot + run_length
        stream.accepted += run_length
        copied_count += run_length
    stream.acks_every_change = False
    state.stored_count += count
    state.undelivered_count += count
    state.reserved_count -= count
    state.accepted_total += count
    if state.latency_address and count:
        now_ns = read_clock_ns(state.latency_address)
        latency.record_accepted(state.latency_address, state.accepted_total, now_ns)


@compiled()
def accept_payload(
    store: StoreTables, stream_index: int, payload: Array, count: int, has_polarity: bool, skip_count: int
) -> None:
    """Accept the payload of a Push of `count` particles, except for the first `skip_count`."""
    address: int = np.int64(payload.ctypes.data)  # type: ignore[assignment]
    particle_bytes = store.state[0].particle_bytes
    particles_address = address + skip_count * particle_bytes
    polarity_address = address + count * particle_bytes + skip_count if has_polarity else 0
    accept_particles(store, stream_index, particles_address, polarity_address, count - skip_count)


@compiled()
def is_bank_stored(store: StoreTables, bank_key: int, sequence: int) -> bool:
    """Returns whether any stored particle from `sequence` on was accepted with a bank."""
    for run_number in range(store.state[0].first_run, store.state[0].end_run):
        run = get_run(store, run_number)
        if run.bank_key == bank_key and run.kind < FINISHED and run.sequence + run.count > sequence:
            return True
    return False
