"""The loop's steps for received messages. It handles the frequent ones, if valid: Push, Taken and Particles."""

import numpy as np

from persist.jit.compiler import compiled
from persist.jit.intrinsics import pointer
from persist.service.dispatch.tables import DispatchTables
from persist.service.dispatch.windows import acknowledge_sequence
from persist.service.records import Table, Words, get_address
from persist.service.store import credit, cursors, runs
from persist.service.store.tables import StoreTables
from persist.service.transports.zeromq import libzmq
from persist.service.transports.zeromq.header_templates import read_header
from persist.service.transports.zeromq.tables import NO_STREAM, LoopState, LoopTables, Peer

NO_PEER = -1

PUSH_FIELDS = ("first", "count", "polarity")
TAKEN_FIELDS = ("sequence",)
PARTICLES_FIELDS = ("first",)


@compiled()
def receive_message(state: LoopState, from_router: bool) -> bool:
    """Read one whole message, and keep its route and its last frame. Returns False if there is none."""
    socket = state.router_socket if from_router else state.pull_socket
    route = get_address(state.route_message)
    frame = get_address(state.frame_message)
    if (from_router and not libzmq.receive_frame(socket, route)) or not libzmq.receive_frame(socket, frame):
        return False
    state.frame_count = 1
    while libzmq.msg_more(frame) and libzmq.receive_frame(socket, frame):
        state.frame_count += 1
    state.frame_address = libzmq.msg_data(frame)
    state.frame_bytes = libzmq.msg_size(frame)
    state.route_address = libzmq.msg_data(route)
    state.route_bytes = libzmq.msg_size(route)
    return True


@compiled(inline=True)
def find_sender(state: LoopState, peers: Table[Peer], peer_count: int) -> int:
    """Returns the `index` of the peer with the message's route, or NO_PEER."""
    route = pointer(state.route_address, np.uint8(0))
    for peer_number in range(peer_count):
        peer = peers[peer_number]
        remaining = state.route_bytes
        if remaining == peer.route_bytes:
            peer_route = pointer(get_address(peer.route), np.uint8(0))
            while remaining and peer_route[remaining - 1] == route[remaining - 1]:
                remaining -= 1
            if not remaining:
                peer.has_received = True
                return peer.index
    return NO_PEER


@compiled(inline=True)
def match_header(state: LoopState, template: Words) -> int:
    """Fill `state.fields`. Returns the payload's offset, or 0 if the message does not match."""
    return read_header(
        get_address(template), state.frame_address, state.frame_bytes, get_address(state.fields)
    )


@compiled(inline=True)
def accept_frame(
    store: StoreTables,
    state: LoopState,
    stream_index: int,
    payload_offset: int,
    count: int,
    has_polarity: bool,
) -> bool:
    """Accept the payload if it is exactly the stream's next `count` particles, from position `fields[0]`."""
    stream = store.streams[stream_index]
    particles_bytes = count * store.state[0].particle_bytes
    if not (
        state.fields[0] == stream.accepted
        and 0 < count <= stream.limit - stream.accepted
        and state.frame_bytes - payload_offset == particles_bytes + (count if has_polarity else 0)
        and runs.has_spare_runs(store)
        and not store.state[0].is_closing
    ):
        return False
    particles_address = state.frame_address + payload_offset
    polarity_address = particles_address + particles_bytes if has_polarity else 0
    runs.accept_particles(store, stream_index, particles_address, polarity_address, count)
    return True


@compiled(inline=True)
def handle_router_message(store: StoreTables, dispatch: DispatchTables, loop: LoopTables) -> bool:
    """Returns False, with nothing changed, if Python must handle the message."""
    state = loop.state[0]
    stream_index = find_sender(state, loop.producers, state.producer_count)
    if stream_index != NO_PEER:
        payload_offset = match_header(state, state.push_template)
        if not payload_offset:
            return False
        return accept_frame(store, state, stream_index, payload_offset, state.fields[1], state.fields[2] != 0)
    reader_index = find_sender(state, loop.readers, store.state[0].reader_count)
    if reader_index == NO_PEER or not match_header(state, state.taken_template):
        return False
    sequence = state.fields[0]
    if sequence > cursors.get_sent_sequence(store, reader_index):
        return False
    acknowledge_sequence(store, dispatch, reader_index, sequence)
    cursors.advance_watermarks(store)
    return True


@compiled(inline=True)
def handle_pull_message(store: StoreTables, state: LoopState) -> bool:
    """Returns False, with nothing changed, if Python must handle the message."""
    stream_index = state.pull_stream_index
    if stream_index == NO_STREAM:
        return False
    payload_offset = match_header(state, state.pull_template)
    if not payload_offset:
        return False
    count = (state.frame_bytes - payload_offset) // store.state[0].particle_bytes
    credit.grant_credit(store, stream_index)
    is_accepted = accept_frame(store, state, stream_index, payload_offset, count, False)
    credit.revoke_credit(store, stream_index)
    return is_accepted
