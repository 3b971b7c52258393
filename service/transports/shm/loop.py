"""The compiled loop that polls the channels. No Python runs for their particles or blocks."""

from persist.compute import ring
from persist.compute.layout import HEAD_POSITION
from persist.jit.clock import read_clock_ns
from persist.jit.compiler import compiled
from persist.jit.intrinsics import fence, load_acquire, poll, store_release, yield_core
from persist.protocol.shm_layout import SERVICE_SLEEPING
from persist.service.dispatch import scheduler
from persist.service.dispatch.reductions.results import is_slice_due
from persist.service.dispatch.tables import BLOCK_READY, BLOCKED, DispatchTables
from persist.service.records import get_address
from persist.service.store import cursors, runs
from persist.service.store.tables import StoreTables
from persist.service.transports.shm import egress, ingress, results
from persist.service.transports.shm.tables import LoopTables

# Why the loop returned.
SLEEPING = 0  # clients will now send a byte when they need the loop
INTERRUPTED = 1  # by the deadline, an event, a change in the store, or a deferred reduction
DISPATCH_BLOCKED = 2
NEEDS_LAUNCH = 3
NEEDS_RUNS = 4

PRE_SLEEP_NS = 5_000  # between setting SERVICE_SLEEPING and the last poll: a client's store may be in flight


@compiled(inline=True)
def is_ring_drained(control: int) -> bool:
    return ring.is_projected(control, load_acquire(control, HEAD_POSITION))


@compiled(inline=True)
def poll_channels(
    store: StoreTables, dispatch: DispatchTables, loop: LoopTables, now_ns: int, was_drained: bool
) -> tuple[bool, bool]:
    """Do each step once, the most urgent first. Returns whether any made progress, and whether dispatch is blocked.

    `was_drained` is read before this announces anything, so if it holds, no descriptor is left unannounced.
    """
    state = loop.state[0]
    has_progressed = False
    for number in range(state.consumer_count):
        has_progressed |= egress.announce_ready_blocks(dispatch.state[0].control, loop.consumers[number])
    for number in range(state.producer_count):
        if runs.has_spare_runs(store):
            has_progressed |= ingress.read_particles(store, loop.producers[number])

    result = scheduler.next_shared_block(store, dispatch, now_ns, was_drained)
    if result == BLOCK_READY:
        egress.write_descriptors(store, dispatch, loop)
        has_progressed = True

    for number in range(state.consumer_count):
        if loop.consumers[number].results_address:
            has_progressed |= results.send_result(store, dispatch, loop, loop.consumers[number])
        has_progressed |= egress.read_acknowledgement(store, dispatch, loop.consumers[number])
    if has_progressed:
        cursors.advance_watermarks(store)
        dispatch.state[0].active_at_ns = now_ns
        state.progress_count += 1
    for number in range(state.producer_count):  # the first one rotates, so that scarce credit is shared
        ingress.publish_positions(
            store, loop.producers[(state.progress_count + number) % state.producer_count]
        )
    return has_progressed, result == BLOCKED


@compiled(nogil=True)
def run_loop(
    store: StoreTables,
    dispatch: DispatchTables,
    loop: LoopTables,
    deadline_ns: int,
    spin_ns: int,
    returns_on_change: bool,
) -> int:
    """Poll until the deadline, until Python is needed, or until nothing has happened for `spin_ns`."""
    state = loop.state[0]
    control = dispatch.state[0].control
    initial_head = store.state[0].head
    initial_delivered = store.state[0].delivered
    now_ns = read_clock_ns(get_address(state.timespec))
    epoll_checked_at_ns = now_ns
    worked_at_ns = now_ns
    sleep_announced_at_ns = 0
    store_release(state.status_address, SERVICE_SLEEPING, 0)
    while True:
        is_last_poll = sleep_announced_at_ns != 0 and now_ns - sleep_announced_at_ns > PRE_SLEEP_NS
        was_drained = is_ring_drained(control)
        has_progressed, is_blocked = poll_channels(store, dispatch, loop, now_ns, was_drained)
        is_idle = was_drained and not has_progressed
        now_ns = read_clock_ns(get_address(state.timespec))

        if not runs.has_spare_runs(store):
            return NEEDS_RUNS
        if is_blocked and was_drained:
            return DISPATCH_BLOCKED
        if ring.needs_launch(control) and not is_ring_drained(control):
            return NEEDS_LAUNCH
        if is_slice_due(dispatch, now_ns, is_idle):
            return INTERRUPTED
        if is_idle and is_last_poll:
            return SLEEPING
        has_changed = store.state[0].head != initial_head or store.state[0].delivered != initial_delivered
        if now_ns > deadline_ns or (returns_on_change and has_changed):
            return INTERRUPTED
        # Check the sockets twice as often while a job is in flight: the system call then overlaps the job.
        is_in_flight = not was_drained or (has_progressed and not is_ring_drained(control))
        if now_ns - epoll_checked_at_ns > state.epoll_interval_ns * (1 if is_in_flight else 2):
            epoll_checked_at_ns = now_ns
            if poll(get_address(state.poll_entry), 1, 0):
                return INTERRUPTED

        if not is_idle:
            worked_at_ns = now_ns
            if sleep_announced_at_ns:
                sleep_announced_at_ns = 0
                store_release(state.status_address, SERVICE_SLEEPING, 0)
        elif sleep_announced_at_ns:
            continue
        elif now_ns - worked_at_ns >= spin_ns:
            store_release(state.status_address, SERVICE_SLEEPING, 1)
            fence()  # pairs with the client, which writes POSITION and then reads SERVICE_SLEEPING
            sleep_announced_at_ns = read_clock_ns(get_address(state.timespec))
        elif now_ns - worked_at_ns >= state.yield_after_ns:
            yield_core()
