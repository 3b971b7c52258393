"""The compiled loop that waits on the sockets. No Python runs for an ordinary push, block or acknowledgement."""

from persist.jit.clock import read_clock_ns
from persist.jit.compiler import compiled
from persist.jit.intrinsics import poll, yield_core
from persist.service.control.producers import ACK_INTERVAL_SECONDS
from persist.service.dispatch.reductions.results import is_slice_due
from persist.service.dispatch.tables import DispatchTables
from persist.service.records import get_address
from persist.service.store import credit, cursors
from persist.service.store.tables import StoreTables
from persist.service.transports.zeromq import egress, ingress, libzmq
from persist.service.transports.zeromq.framing import FrameTables
from persist.service.transports.zeromq.tables import (
    IDLE,
    POLL_ENTRY_COUNT,
    PROGRESSED,
    PULL_ENTRY,
    PULL_MESSAGE,
    ROUTER_ENTRY,
    ROUTER_MESSAGE,
    LoopState,
    LoopTables,
)

MAX_MESSAGES_PER_ROUND = 256  # read between two rounds of blocks, so that a backlog becomes a batch
ACK_INTERVAL_NS = round(ACK_INTERVAL_SECONDS * 1e9)
REVENTS_SHIFT = 48  # in a struct pollfd


@compiled()
def open_messages(loop: LoopTables) -> None:
    libzmq.msg_init(get_address(loop.state[0].route_message))
    libzmq.msg_init(get_address(loop.state[0].frame_message))


@compiled()
def close_messages(loop: LoopTables) -> None:
    libzmq.msg_close(get_address(loop.state[0].route_message))
    libzmq.msg_close(get_address(loop.state[0].frame_message))


@compiled(inline=True)
def defer_to_python(state: LoopState, from_router: bool) -> int:
    state.reads_pull_first = from_router  # so that neither socket can starve the other
    state.source_fd = libzmq.msg_get(get_address(state.frame_message), libzmq.SRCFD)
    if not ingress.match_header(
        state, state.taken_template
    ):  # an idle consumer's keepalive is no reason to spin
        state.worked_at_ns = read_clock_ns(get_address(state.timespec))
    return ROUTER_MESSAGE if from_router else PULL_MESSAGE


@compiled(inline=True)
def receive_messages(
    store: StoreTables, dispatch: DispatchTables, loop: LoopTables, max_router_count: int, max_pull_count: int
) -> int:
    state = loop.state[0]
    outcome = IDLE
    for from_router in (state.reads_pull_first == 0, state.reads_pull_first != 0):
        if not (from_router or state.pull_socket):
            continue
        for _ in range(max_router_count if from_router else max_pull_count):
            if not ingress.receive_message(state, from_router):
                break
            head = store.state[0].head
            if state.frame_count > 1:
                is_handled = False
            elif from_router:
                is_handled = ingress.handle_router_message(store, dispatch, loop)
            else:
                is_handled = ingress.handle_pull_message(store, state)
            if not is_handled:
                return defer_to_python(state, from_router)
            if head != store.state[0].head:
                state.worked_at_ns = read_clock_ns(get_address(state.timespec))
            outcome = PROGRESSED
    return outcome


@compiled(inline=True)
def is_ack_due(store: StoreTables, loop: LoopTables) -> bool:
    """Returns whether a producer may be waiting for an Ack: it has asked for them, or its credit is low."""
    for producer_number in range(loop.state[0].producer_count):
        stream = store.streams[loop.producers[producer_number].index]
        if stream.acks_every_change or credit.is_credit_low(store, stream):
            return True
    return False


@compiled(inline=True)
def wait_for_event(state: LoopState, deadline_ns: int) -> bool:
    """Spin, then sleep, until a descriptor is readable. Returns False at the deadline, or after a signal."""
    entry_count = POLL_ENTRY_COUNT if state.pull_socket else PULL_ENTRY
    while True:
        now_ns = read_clock_ns(get_address(state.timespec))
        if now_ns >= deadline_ns:
            return False
        is_spinning = now_ns - state.worked_at_ns < state.spin_ns
        timeout_ms = 0 if is_spinning else (deadline_ns - now_ns) // 1_000_000 + 1
        ready_count = poll(get_address(state.poll_entries), entry_count, timeout_ms)
        if ready_count:
            return ready_count > 0
        yield_core()


@compiled(inline=True)
def is_readable(state: LoopState, entry_index: int) -> bool:
    return bool(state.poll_entries[entry_index] >> REVENTS_SHIFT)


@compiled(nogil=True)
def run_loop(
    store: StoreTables,
    dispatch: DispatchTables,
    frames: FrameTables,
    loop: LoopTables,
    deadline_ns: int,
    returns_on_progress: bool,
) -> int:
    """Receive and send until the deadline, or until Python is needed. Returns one of the outcomes in `tables`."""
    state = loop.state[0]
    # Blocks go first, so that a flood of deferred messages cannot starve them.
    sent = egress.send_blocks(store, dispatch, frames, loop)
    if sent > PROGRESSED:
        return sent
    outcome = IDLE
    has_progressed = sent == PROGRESSED
    max_router_count = MAX_MESSAGES_PER_ROUND
    max_pull_count = MAX_MESSAGES_PER_ROUND
    while True:
        received = receive_messages(store, dispatch, loop, max_router_count, max_pull_count)
        if received > PROGRESSED:
            return received
        sent = egress.send_blocks(store, dispatch, frames, loop)
        if sent > PROGRESSED:
            return sent
        if has_progressed or received == PROGRESSED or sent == PROGRESSED or state.has_send_error:
            has_progressed = False
            outcome = PROGRESSED
            cursors.advance_watermarks(store)
            now_ns = read_clock_ns(get_address(state.timespec))
            deadline_ns = min(deadline_ns, now_ns + ACK_INTERVAL_NS)
            if (
                returns_on_progress
                or now_ns >= deadline_ns
                or state.has_send_error
                or is_ack_due(store, loop)
                or is_slice_due(dispatch, now_ns, False)
            ):
                return outcome
            # A socket's descriptor signals only changes, so the socket is read again after the last send.
            max_router_count = MAX_MESSAGES_PER_ROUND
            max_pull_count = MAX_MESSAGES_PER_ROUND
            continue
        if is_slice_due(dispatch, 0, True) or not wait_for_event(state, deadline_ns):
            return outcome
        # After a wait, the first particle is dispatched at once, without reading on to form a batch.
        max_router_count = 1 if is_readable(state, ROUTER_ENTRY) else 0
        max_pull_count = 1 if state.pull_socket and is_readable(state, PULL_ENTRY) else 0
        if not (max_router_count or max_pull_count):
            return outcome
