"""The loop's step for readers: put each of the dispatcher's blocks in a message, and send it to its recipients."""

from persist.jit.clock import read_clock_ns
from persist.jit.compiler import compiled
from persist.service.dispatch import scheduler, windows
from persist.service.dispatch.reductions import results
from persist.service.dispatch.tables import BLOCKED, NO_BLOCK, PAUSED, DispatchTables
from persist.service.records import get_address
from persist.service.store.tables import StoreTables
from persist.service.transports.zeromq import libzmq
from persist.service.transports.zeromq.framing import FrameTables, encode_block_header, write_frame
from persist.service.transports.zeromq.tables import (
    DISPATCH_BLOCKED,
    IDLE,
    OUT_OF_MEMORY,
    PROGRESSED,
    LoopTables,
)


@compiled(inline=True)
def send_to_reader(store: StoreTables, dispatch: DispatchTables, loop: LoopTables, reader_index: int) -> None:
    state = loop.state[0]
    peer = loop.readers[reader_index]
    message = get_address(state.outgoing_message)
    libzmq.msg_init(message)
    libzmq.msg_copy(message, get_address(state.block_message))  # shares the data
    error_number = libzmq.send_message(peer.socket, get_address(peer.route), peer.route_bytes, message)
    if error_number:
        libzmq.msg_close(message)
    if error_number and peer.route_bytes:
        peer.send_error = error_number
        state.has_send_error = True
        dispatch.subscriptions[reader_index].destination = PAUSED
        return
    results.record_block_sent(store, dispatch, reader_index)
    if not peer.route_bytes:  # the subscribers of --pub cannot acknowledge
        windows.acknowledge_sequence(store, dispatch, reader_index, store.readers[reader_index].cursor)


@compiled(nogil=True)
def send_blocks(store: StoreTables, dispatch: DispatchTables, frames: FrameTables, loop: LoopTables) -> int:
    """Send one round of blocks, or the rest of a round that was blocked."""
    state = loop.state[0]
    block = dispatch.block[0]
    message = get_address(state.block_message)
    now_ns = read_clock_ns(get_address(state.timespec))
    outcome = IDLE
    while True:
        result = scheduler.next_message_block(store, dispatch, now_ns)
        if result == NO_BLOCK:
            return outcome
        if result == BLOCKED:
            return DISPATCH_BLOCKED
        if libzmq.msg_init_size(message, encode_block_header(dispatch, frames)):
            return OUT_OF_MEMORY
        write_frame(store, dispatch, frames, libzmq.msg_data(message))
        for recipient_number in range(block.recipient_count):
            send_to_reader(store, dispatch, loop, block.recipients[recipient_number])
        libzmq.msg_close(message)
        scheduler.finish_message_block(dispatch)
        now_ns = read_clock_ns(get_address(state.timespec))
        state.worked_at_ns = now_ns
        dispatch.state[0].active_at_ns = now_ns
        outcome = PROGRESSED
