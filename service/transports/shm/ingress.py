"""The loop's steps for a producer. Of the words that the client can write, only POSITION needs validating."""

import numpy as np

from persist.jit.compiler import compiled
from persist.jit.intrinsics import load_acquire, pointer, store_release
from persist.protocol import shm_layout
from persist.protocol.shm_layout import HEADER_BYTES, NOTIFY_COUNT, POSITION
from persist.service.store import credit, cursors, runs
from persist.service.store.tables import StoreTables
from persist.service.transports.shm.tables import Channel, wake_client


@compiled(inline=True)
def read_particles(store: StoreTables, channel: Channel) -> bool:
    """Accept one contiguous run from the ring, all with polarity or all without. Returns whether anything changed."""
    stream = store.streams[channel.index]
    position = load_acquire(channel.client_address, POSITION)
    if position == stream.accepted or channel.has_invalid_position or store.state[0].is_closing:
        return False
    if not stream.accepted < position <= stream.limit:
        channel.has_invalid_position = True
        return True
    particle_bytes = store.state[0].particle_bytes
    ring_address = channel.client_address + HEADER_BYTES
    slot = stream.accepted % channel.ring_slots
    count = min(position - stream.accepted, channel.ring_slots - slot)
    polarity_address = 0
    if load_acquire(channel.client_address, shm_layout.HAS_POLARITY):
        address = ring_address + channel.ring_slots * particle_bytes + slot
        polarity = pointer(address, np.int8(0))  # zero marks a particle without one
        has_polarity = polarity[0] != 0
        run_length = 1
        while run_length < count and (polarity[run_length] != 0) == has_polarity:
            run_length += 1
        count = run_length
        polarity_address = address if has_polarity else 0
    runs.accept_particles(store, channel.index, ring_address + slot * particle_bytes, polarity_address, count)
    return True


@compiled(inline=True)
def publish_positions(store: StoreTables, channel: Channel) -> None:
    """Grant credit, and write what an Ack would carry."""
    credit.grant_credit(store, channel.index)
    stream = store.streams[channel.index]
    delivered = cursors.get_reported_delivered(store, channel.index)
    region = channel.service_address
    if (
        load_acquire(region, shm_layout.ACCEPTED) != stream.accepted
        or load_acquire(region, shm_layout.DELIVERED) != delivered
        or load_acquire(region, shm_layout.LIMIT) != stream.limit
    ):
        # The client reads DELIVERED first, so the positions that qualify it are written before it.
        store_release(region, shm_layout.DISCARDED, stream.discarded)
        store_release(region, shm_layout.ACCEPTED, stream.accepted)
        store_release(region, shm_layout.DELIVERED, delivered)
        store_release(region, shm_layout.LIMIT, stream.limit)
        store_release(region, NOTIFY_COUNT, load_acquire(region, NOTIFY_COUNT) + 1)
    wake_client(channel)
