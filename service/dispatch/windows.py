"""Flow control for readers: how many blocks may be sent beyond those that are acknowledged."""

from persist.jit.compiler import compiled
from persist.limits import MIB
from persist.protocol.shm_layout import DESCRIPTOR_SLOTS, VIEWER_DESCRIPTOR_SLOTS
from persist.service.dispatch.tables import (
    MESSAGE,
    SHARED_BUFFER,
    WINDOW_SLOTS,
    DispatchTables,
    Subscription,
)
from persist.service.store.tables import VIEWER, StoreTables

MAX_VIEWER_BLOCKS = VIEWER_DESCRIPTOR_SLOTS
MAX_SMALL_MESSAGES = 16  # with more, a backlog would take longer to become a batch
MAX_LARGE_MESSAGES = 32
LARGE_MESSAGE_BYTES = MIB // 2
MESSAGE_WINDOW_BYTES = 16 * MIB
MIN_WINDOW_BLOCKS = 2  # whatever their size, so that one is computed while the other is sent


@compiled(inline=True)
def count_unacknowledged(subscription: Subscription) -> int:
    return subscription.sent_count - subscription.released_count


@compiled(inline=True)
def is_window_open(subscription: Subscription) -> bool:
    block_count = count_unacknowledged(subscription)
    if block_count < MIN_WINDOW_BLOCKS:
        return True
    if (
        subscription.destination != SHARED_BUFFER
        and subscription.unacknowledged_bytes >= MESSAGE_WINDOW_BYTES
    ):
        return False
    return block_count < subscription.max_blocks


@compiled(inline=True)
def is_due(store: StoreTables, dispatch: DispatchTables, reader_index: int, destination: int) -> bool:
    """Returns whether a reader has something to read, and room for it."""
    subscription = dispatch.subscriptions[reader_index]
    return (
        subscription.destination == destination
        and store.readers[reader_index].cursor < store.state[0].head
        and is_window_open(subscription)
    )


@compiled(inline=True)
def record_sent(store: StoreTables, dispatch: DispatchTables, reader_index: int) -> None:
    """Move a recipient's cursor past the current block, which the transport has sent to it."""
    block = dispatch.block[0]
    reader = store.readers[reader_index]
    subscription = dispatch.subscriptions[reader_index]
    reader.cursor = block.sequence + block.count

    slot = subscription.sent_count & (WINDOW_SLOTS - 1)
    subscription.end_sequences[slot] = reader.cursor
    subscription.payload_sizes[slot] = block.payload_bytes
    subscription.release_marks[slot] = block.release_mark
    subscription.sent_count += 1
    subscription.unacknowledged_bytes += block.payload_bytes
    subscription.last_block_number = dispatch.state[0].block_count

    if reader.role == VIEWER:
        subscription.max_blocks = MAX_VIEWER_BLOCKS
    elif subscription.destination == SHARED_BUFFER:
        subscription.max_blocks = DESCRIPTOR_SLOTS
    elif block.payload_bytes >= LARGE_MESSAGE_BYTES:
        subscription.max_blocks = MAX_LARGE_MESSAGES
    else:
        subscription.max_blocks = MAX_SMALL_MESSAGES


@compiled(inline=True)
def acknowledge_sequence(
    store: StoreTables, dispatch: DispatchTables, reader_index: int, sequence: int
) -> None:
    """Record that a reader is done with everything before `sequence`, which the caller has validated."""
    reader = store.readers[reader_index]
    subscription = dispatch.subscriptions[reader_index]
    reader.acknowledged = max(reader.acknowledged, sequence)
    reader.cursor = max(reader.cursor, sequence)
    while subscription.released_count < subscription.sent_count:
        slot = subscription.released_count & (WINDOW_SLOTS - 1)
        if subscription.end_sequences[slot] > sequence:
            break
        subscription.unacknowledged_bytes -= subscription.payload_sizes[slot]
        subscription.released_count += 1


@compiled()
def has_open_message_window(store: StoreTables, dispatch: DispatchTables) -> bool:
    for reader_index in range(store.state[0].reader_count):
        subscription = dispatch.subscriptions[reader_index]
        if subscription.destination == MESSAGE and is_window_open(subscription):
            return True
    return False
