"""The loop's steps for a consumer: write a block's descriptor, announce it when ready, and read acknowledgements."""

from persist.compute import ring
from persist.jit.compiler import compiled
from persist.jit.intrinsics import copy_bytes, load_acquire, store_release
from persist.protocol import shm_layout
from persist.protocol.shm_layout import (
    DESCRIPTION_BYTES,
    DESCRIPTOR_BYTES,
    DESCRIPTOR_SLOTS,
    HEADER_BYTES,
    NOTIFY_COUNT,
)
from persist.service.dispatch import windows
from persist.service.dispatch.tables import DispatchTables
from persist.service.store.tables import StoreTables
from persist.service.transports.shm.tables import Channel, LoopTables, wake_client


@compiled(inline=True)
def get_descriptor_address(channel: Channel, number: int) -> int:
    return channel.service_address + HEADER_BYTES + (number & (DESCRIPTOR_SLOTS - 1)) * DESCRIPTOR_BYTES


@compiled(inline=True)
def announce_ready_blocks(control: int, channel: Channel) -> bool:
    """Advance NOTIFY_COUNT past the descriptors whose rows are complete. Returns whether there were any."""
    previous_count = load_acquire(channel.service_address, NOTIFY_COUNT)
    ready_count = previous_count
    while ready_count < channel.written_count:
        descriptor = get_descriptor_address(channel, ready_count)
        if not ring.is_projected(control, load_acquire(descriptor, shm_layout.READY_POSITION)):
            break
        ready_count += 1
    if ready_count != previous_count:
        store_release(channel.service_address, NOTIFY_COUNT, ready_count)
    wake_client(channel)
    return ready_count != previous_count


@compiled(inline=True)
def write_descriptor(
    store: StoreTables, dispatch: DispatchTables, loop: LoopTables, channel: Channel
) -> None:
    """Fill a channel's next descriptor from the dispatcher's current block."""
    block = dispatch.block[0]
    description_address = loop.state[0].descriptions_address + block.stream_index * DESCRIPTION_BYTES
    descriptor = get_descriptor_address(channel, channel.written_count)
    store_release(descriptor, shm_layout.SEQUENCE, block.sequence)
    store_release(descriptor, shm_layout.KIND, block.kind)
    store_release(descriptor, shm_layout.SERIAL, store.streams[block.stream_index].serial)
    store_release(descriptor, shm_layout.FIRST, block.first)
    store_release(descriptor, shm_layout.COUNT, block.count)
    store_release(descriptor, shm_layout.SLOT, block.slot)
    store_release(descriptor, shm_layout.BANK, block.bank_key)
    store_release(descriptor, shm_layout.MATRICES, block.matrix_count)
    store_release(descriptor, shm_layout.RELEASE_MARK, block.release_mark)
    store_release(descriptor, shm_layout.READY_POSITION, block.ready_position)
    store_release(descriptor, shm_layout.OUTPUT_TYPE, block.output_type)
    store_release(descriptor, shm_layout.PAYLOAD_BYTES, block.payload_bytes)
    copy_bytes(descriptor + DESCRIPTOR_BYTES - DESCRIPTION_BYTES, description_address, DESCRIPTION_BYTES)


@compiled(inline=True)
def write_descriptors(store: StoreTables, dispatch: DispatchTables, loop: LoopTables) -> None:
    """Send the dispatcher's current block to its recipients, who can decode it while its rows are computed."""
    state = loop.state[0]
    block = dispatch.block[0]
    if block.polarity_address:
        copy_bytes(state.status_address + HEADER_BYTES + block.slot, block.polarity_address, block.count)
    for recipient_number in range(block.recipient_count):
        reader_index = block.recipients[recipient_number]
        channel = loop.consumers[loop.consumer_numbers[reader_index]]
        write_descriptor(store, dispatch, loop, channel)
        channel.written_count += 1
        store_release(channel.service_address, shm_layout.WRITTEN_COUNT, channel.written_count)
        announce_ready_blocks(dispatch.state[0].control, channel)  # a CPU has finished already
        windows.record_sent(store, dispatch, reader_index)


@compiled(inline=True)
def read_acknowledgement(store: StoreTables, dispatch: DispatchTables, channel: Channel) -> bool:
    """Returns whether the consumer has moved its POSITION."""
    reader = store.readers[channel.index]
    sequence = load_acquire(channel.client_address, shm_layout.POSITION)
    if sequence == reader.acknowledged or channel.has_invalid_position:
        return False
    if reader.acknowledged < sequence <= reader.cursor:
        windows.acknowledge_sequence(store, dispatch, channel.index, sequence)
    else:
        channel.has_invalid_position = True
    return True
