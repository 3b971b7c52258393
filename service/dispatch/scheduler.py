"""Chooses which readers get the next block.

A transport asks for a block with `next_message_block` or `next_shared_block`, sends it to the descriptor's
recipients, and calls `results.record_block_sent` for each. Readers at the same cursor with the same output
share a block.
"""

from persist.compute import layout, ring
from persist.jit.compiler import compiled
from persist.jit.intrinsics import load_acquire
from persist.limits import MIB
from persist.protocol.shm_layout import FINISHED
from persist.service.dispatch import blocks, shared_buffers
from persist.service.dispatch.reductions import results
from persist.service.dispatch.tables import (
    BLOCK_READY,
    BLOCKED,
    MESSAGE,
    NO_BLOCK,
    NO_REDUCTION,
    SHARED_BINDING,
    SHARED_BUFFER,
    WINDOW_SLOTS,
    DispatchTables,
)
from persist.service.dispatch.windows import count_unacknowledged, is_due, is_window_open
from persist.service.store.cursors import NO_RUN, seek_next_run
from persist.service.store.tables import BLOCKING, VIEWER, StoreTables

NO_READER = -1

VIEWER_INTERVAL_NS = 5_000_000  # while blocking readers have work, viewers get a block this often
MESSAGE_BLOCK_BYTES = (
    MIB  # a socket sends one message while the next is computed, and is slower with longer ones
)
SHARED_BLOCK_BYTES = 2 * MIB
MAX_IN_FLIGHT_BYTES = 12 * MIB  # enough to saturate the bus; more would delay the next reader
BATCHING_THRESHOLD = (
    4  # with this many unacknowledged blocks at every reader, the newest block is left to grow
)


@compiled(inline=True)
def list_recipients(store: StoreTables, dispatch: DispatchTables, leader_index: int) -> None:
    """Address the block to the reader that it was made for, and to all that can share it."""
    block = dispatch.block[0]
    leader = dispatch.subscriptions[leader_index]
    block.recipient_count = 0
    for reader_index in range(store.state[0].reader_count):
        reader = store.readers[reader_index]
        if (
            reader.cursor == block.sequence
            and reader.role == store.readers[leader_index].role
            and is_due(store, dispatch, reader_index, leader.destination)
            and (
                leader.destination == SHARED_BUFFER
                or dispatch.subscriptions[reader_index].output_id == leader.output_id
            )
        ):
            block.recipients[block.recipient_count] = reader_index
            block.recipient_count += 1
    dispatch.state[0].block_count += 1


# Messages: each reader advances at its own pace.


@compiled(inline=True)
def open_round(store: StoreTables, dispatch: DispatchTables, now_ns: int) -> None:
    state = dispatch.state[0]
    state.is_round_open = True
    state.round_start = state.block_count
    state.next_reader_index = 0
    state.round_includes_viewers = True
    if now_ns - state.message_viewed_at_ns <= VIEWER_INTERVAL_NS:
        for reader_index in range(store.state[0].reader_count):
            if store.readers[reader_index].role == BLOCKING and is_due(
                store, dispatch, reader_index, MESSAGE
            ):
                state.round_includes_viewers = False


@compiled(inline=True)
def next_message_result(store: StoreTables, dispatch: DispatchTables, reader_index: int) -> bool:
    """Describe the next block of a reader with a reduction, which shares none. Returns whether there is one."""
    found = results.find_next_result(store, dispatch, reader_index, MESSAGE)
    if found == results.NO_RESULT or (
        found == results.SMALL_JOB and not results.run_small_job(store, dispatch, reader_index)
    ):
        return False
    dispatch.block[0].recipients[0] = reader_index
    dispatch.block[0].recipient_count = 1
    dispatch.state[0].block_count += 1
    return True


@compiled(inline=True)
def next_message_block(store: StoreTables, dispatch: DispatchTables, now_ns: int) -> int:
    """Describe the round's next block, ready for `blocks.write_payload`. NO_BLOCK ends the round.

    The same block is returned until `finish_message_block`. After BLOCKED, the store and the ring must not be
    used for anything else until the round has ended.
    """
    state = dispatch.state[0]
    block = dispatch.block[0]
    if not state.is_round_open:
        open_round(store, dispatch, now_ns)
    while not state.has_message_block:
        reader_index = state.next_reader_index
        if reader_index >= store.state[0].reader_count:
            state.is_round_open = False
            return NO_BLOCK
        is_viewer = store.readers[reader_index].role == VIEWER
        is_in_round = state.round_includes_viewers != 0 or not is_viewer
        if dispatch.reductions[reader_index].status != NO_REDUCTION:
            state.has_message_block = is_in_round and next_message_result(store, dispatch, reader_index)
        elif (
            is_in_round
            and is_due(store, dispatch, reader_index, MESSAGE)
            and dispatch.subscriptions[reader_index].last_block_number <= state.round_start
            and blocks.describe_next_block(store, dispatch, reader_index)
        ):
            if block.kind < FINISHED and not blocks.start_payload(
                store, dispatch, reader_index, MESSAGE_BLOCK_BYTES
            ):
                return BLOCKED
            list_recipients(store, dispatch, reader_index)
            state.has_message_block = True
        if is_viewer and state.has_message_block:
            state.message_viewed_at_ns = now_ns
        state.next_reader_index += 1
    return BLOCK_READY if blocks.wait_for_backend(dispatch, block.ready_position) else BLOCKED


@compiled(inline=True)
def finish_message_block(dispatch: DispatchTables) -> None:
    dispatch.state[0].has_message_block = False


# Shared buffers: blocking readers read the same rows, and so advance together.


@compiled(inline=True)
def next_blocking_block(store: StoreTables, dispatch: DispatchTables) -> int:
    """Submit a block for the blocking readers that are furthest behind."""
    state = dispatch.state[0]
    head = store.state[0].head
    leader_index = NO_READER
    cursor = head
    next_cursor = head  # the block ends here at the latest, so that the next one is shared with that reader
    min_unacknowledged = WINDOW_SLOTS
    for reader_index in range(store.state[0].reader_count):
        reader = store.readers[reader_index]
        subscription = dispatch.subscriptions[reader_index]
        if subscription.destination != SHARED_BUFFER or reader.role != BLOCKING:
            continue
        if not is_window_open(subscription):
            return NO_BLOCK
        min_unacknowledged = min(min_unacknowledged, count_unacknowledged(subscription))
        if reader.cursor < cursor:
            leader_index = reader_index
            next_cursor = cursor
            cursor = reader.cursor
        elif reader.cursor > cursor:
            next_cursor = min(next_cursor, reader.cursor)
    # The kernel infers pending slots from the newest one, so nothing may follow a viewer's block in the ring.
    if leader_index == NO_READER or not ring.is_projected(state.control, state.viewer_ready_position):
        return NO_BLOCK
    if not blocks.describe_next_block(store, dispatch, leader_index):
        return NO_BLOCK

    block = dispatch.block[0]
    block.release_mark = load_acquire(state.control, layout.CLAIMED_COUNT)
    if block.kind < FINISHED:
        if not blocks.bind_block(dispatch, SHARED_BINDING):
            return BLOCKED
        head_position = load_acquire(state.control, layout.HEAD_POSITION)
        max_in_flight = MAX_IN_FLIGHT_BYTES // dispatch.bindings[SHARED_BINDING].row_bytes + 1
        if not ring.is_projected(state.control, head_position - max_in_flight):
            return NO_BLOCK
        block.count = min(block.count, next_cursor - cursor)
        blocks.size_block(dispatch, SHARED_BLOCK_BYTES)
        if cursor + block.count == head and min_unacknowledged >= BATCHING_THRESHOLD:
            return NO_BLOCK
        slot = shared_buffers.claim_blocking_rows(store, dispatch)
        if slot == ring.RING_FULL:
            return NO_BLOCK
        blocks.submit_block(store, dispatch, slot)
    list_recipients(store, dispatch, leader_index)
    return BLOCK_READY


@compiled(inline=True)
def find_due_viewer(store: StoreTables, dispatch: DispatchTables) -> int:
    """Returns the least recently served viewer of the shared buffers that can be sent a block, or NO_READER."""
    viewer_index = NO_READER
    min_block_number = dispatch.state[0].block_count + 1
    for reader_index in range(store.state[0].reader_count):
        if (
            store.readers[reader_index].role == VIEWER
            and is_due(store, dispatch, reader_index, SHARED_BUFFER)
            and dispatch.subscriptions[reader_index].last_block_number < min_block_number
            and seek_next_run(store, reader_index) != NO_RUN
        ):
            viewer_index = reader_index
            min_block_number = dispatch.subscriptions[reader_index].last_block_number
    return viewer_index


@compiled()
def next_viewer_block(store: StoreTables, dispatch: DispatchTables, viewer_index: int, now_ns: int) -> int:
    """Submit a block for a due viewer. The ring is drained."""
    state = dispatch.state[0]
    blocks.describe_next_block(store, dispatch, viewer_index)
    if not blocks.bind_block(dispatch, SHARED_BINDING):
        return BLOCKED
    blocks.size_block(dispatch, shared_buffers.VIEWER_BLOCK_BYTES)
    blocks.submit_block(store, dispatch, shared_buffers.claim_viewer_rows(dispatch))
    state.viewer_ready_position = dispatch.block[0].ready_position
    state.shared_viewed_at_ns = now_ns
    list_recipients(store, dispatch, viewer_index)
    return BLOCK_READY


@compiled(inline=True)
def next_shared_block(
    store: StoreTables, dispatch: DispatchTables, now_ns: int, is_ring_drained: bool
) -> int:
    """Submit and describe the next block for the shared buffers. Its rows are complete at its `ready_position`."""
    viewer_index = find_due_viewer(store, dispatch)
    if viewer_index == NO_READER or now_ns - dispatch.state[0].shared_viewed_at_ns <= VIEWER_INTERVAL_NS:
        result = next_blocking_block(store, dispatch)
        if result != NO_BLOCK:
            return result
    if viewer_index == NO_READER or not is_ring_drained:
        return NO_BLOCK
    return next_viewer_block(store, dispatch, viewer_index, now_ns)
