"""Allocating rows in the output buffers that shared-memory readers have mapped."""

from persist.compute import layout, ring
from persist.jit.compiler import compiled
from persist.jit.intrinsics import fence, load_acquire, store_release
from persist.limits import BUFFER_SLOTS, MIB
from persist.protocol.shm_layout import VIEWER_BUFFER, VIEWER_CLAIMED_BYTES
from persist.service.dispatch.tables import SHARED_BINDING, SHARED_BUFFER, WINDOW_SLOTS, DispatchTables
from persist.service.dispatch.windows import MAX_VIEWER_BLOCKS, count_unacknowledged
from persist.service.store.tables import BLOCKING, StoreTables

VIEWER_BLOCK_BYTES = MIB
MIN_VIEWER_ROWS = 2 * MAX_VIEWER_BLOCKS
VIEWER_REGION_BYTES = MIN_VIEWER_ROWS * VIEWER_BLOCK_BYTES  # only this much is used, so few pages are touched


@compiled(inline=True)
def get_released_count(store: StoreTables, dispatch: DispatchTables) -> int:
    """Returns how many of the ring's claimed slots every blocking reader has acknowledged."""
    released_count = load_acquire(dispatch.state[0].control, layout.CLAIMED_COUNT)
    for reader_index in range(store.state[0].reader_count):
        subscription = dispatch.subscriptions[reader_index]
        if (
            subscription.destination == SHARED_BUFFER
            and store.readers[reader_index].role == BLOCKING
            and count_unacknowledged(subscription)
        ):
            oldest_mark = subscription.release_marks[subscription.released_count & (WINDOW_SLOTS - 1)]
            released_count = min(released_count, oldest_mark)
    return released_count


@compiled(inline=True)
def claim_blocking_rows(store: StoreTables, dispatch: DispatchTables) -> int:
    """Returns the block's first slot in buffer A or B, or `ring.RING_FULL`."""
    control = dispatch.state[0].control
    return ring.claim_slots(control, dispatch.block[0].count, get_released_count(store, dispatch))


@compiled(inline=True)
def claim_viewer_rows(dispatch: DispatchTables) -> int:
    """Returns the block's first slot in the viewers' buffer, which is overwritten without waiting for them.

    A viewer compares the block's release mark with the claimed bytes, to detect that its copy may be torn.
    """
    state = dispatch.state[0]
    block = dispatch.block[0]
    row_bytes = dispatch.bindings[SHARED_BINDING].row_bytes
    lap, offset = divmod(load_acquire(state.shared_status_address, VIEWER_CLAIMED_BYTES), state.buffer_bytes)
    row = offset // row_bytes
    usable_rows = max(VIEWER_REGION_BYTES // row_bytes, MIN_VIEWER_ROWS)
    if row_bytes != state.viewer_row_bytes:
        # Rows of another size overlap older ones in ways that the marks cannot show, so invalidate them all.
        state.viewer_row_bytes = row_bytes
        lap += 2
        row = 0
    elif row + block.count > min(usable_rows, load_acquire(state.control, layout.BUFFER_ROWS)):
        lap += 1
        row = 0
    block.release_mark = lap * state.buffer_bytes + row * row_bytes
    store_release(state.shared_status_address, VIEWER_CLAIMED_BYTES, block.release_mark + block.payload_bytes)
    fence()  # a viewer that sees any of the new rows must also see the claim
    return VIEWER_BUFFER * BUFFER_SLOTS + row
