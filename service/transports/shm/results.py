"""The loop's step for a consumer with a reduction: copy each result to that consumer's own ring of results."""

from persist.jit.compiler import compiled
from persist.jit.intrinsics import load_acquire, store_release
from persist.limits import MIB
from persist.protocol import shm_layout
from persist.protocol.shm_layout import DESCRIPTOR_SLOTS, FINISHED, RESULT_OFFSET_MASK
from persist.service.dispatch.blocks import write_payload
from persist.service.dispatch.reductions import results
from persist.service.dispatch.tables import RESULT_RING, DispatchTables
from persist.service.store.tables import StoreTables
from persist.service.transports.shm.egress import get_descriptor_address, write_descriptor
from persist.service.transports.shm.tables import Channel, LoopTables, wake_client

# A larger result waits until the ring is empty, and then extends into the rest of the file, which is sparse.
RING_BYTES = 16 * MIB
RESULT_ALIGNMENT_BYTES = 64
NO_ROOM = -1


@compiled(inline=True)
def claim_result_bytes(channel: Channel, read_count: int, size_bytes: int) -> int:
    """Returns the offset for a result, or NO_ROOM. Every result takes some bytes, so that no two offsets are equal."""
    size_bytes = (size_bytes // RESULT_ALIGNMENT_BYTES + 1) * RESULT_ALIGNMENT_BYTES
    offset = 0
    if read_count < channel.written_count:
        oldest_slot = load_acquire(get_descriptor_address(channel, read_count), shm_layout.SLOT)
        oldest_offset = oldest_slot & RESULT_OFFSET_MASK
        offset = channel.results_end
        limit = RING_BYTES if offset > oldest_offset else oldest_offset
        if offset > oldest_offset and offset + size_bytes > limit:
            offset = 0
            limit = oldest_offset
        if offset + size_bytes > limit:
            return NO_ROOM
    channel.results_end = offset + size_bytes
    return offset


@compiled()
def send_result(store: StoreTables, dispatch: DispatchTables, loop: LoopTables, channel: Channel) -> bool:
    """Send the consumer's next result or end of a stream, if there is one. Returns whether there was."""
    block = dispatch.block[0]
    found = results.find_next_result(store, dispatch, channel.index, RESULT_RING)
    if found == results.NO_RESULT:
        return False
    read_count = load_acquire(channel.client_address, shm_layout.READ_COUNT)
    if not channel.written_count - DESCRIPTOR_SLOTS < read_count <= channel.written_count:
        return False
    is_rewritten = load_acquire(channel.service_address, shm_layout.WRITTEN_COUNT) > channel.written_count
    write_descriptor(store, dispatch, loop, channel)
    if found == results.SMALL_JOB:
        store_release(channel.service_address, shm_layout.WRITTEN_COUNT, channel.written_count + 1)
        if not results.run_small_job(store, dispatch, channel.index):
            return False
    offset = claim_result_bytes(channel, read_count, block.payload_bytes)
    if offset == NO_ROOM:
        return False
    if block.kind < FINISHED:
        write_payload(store, dispatch, channel.results_address + offset)
    slot = block.payload_bytes << shm_layout.RESULT_SIZE_SHIFT | offset
    descriptor = get_descriptor_address(channel, channel.written_count)
    store_release(descriptor, shm_layout.SLOT, slot | shm_layout.IS_REWRITTEN if is_rewritten else slot)
    channel.written_count += 1
    store_release(channel.service_address, shm_layout.WRITTEN_COUNT, channel.written_count)
    store_release(channel.service_address, shm_layout.NOTIFY_COUNT, channel.written_count)
    wake_client(channel)
    dispatch.state[0].block_count += 1
    results.record_block_sent(store, dispatch, channel.index)
    return True
