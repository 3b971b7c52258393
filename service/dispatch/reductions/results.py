"""The compiled steps for a reader with a reduction, on either transport.

A result's size is known only afterwards, so each result is first *staged* in the reader's `Reduction` record, and
sent once the transport has room. `tables` lists the statuses.
"""

from persist.compute.reductions import layout
from persist.compute.reductions.small_jobs import get_max_count
from persist.jit.compiler import compiled
from persist.jit.intrinsics import call_address, copy_bytes, load_acquire, store_release
from persist.protocol.shm_layout import FINISHED, OUTPUT_RESULT
from persist.service.dispatch.blocks import MAX_SPIN_YIELDS, describe_next_block
from persist.service.dispatch.tables import (
    DEFERRED,
    READY,
    SMALL_RESULT_BYTES,
    STAGED,
    DispatchTables,
)
from persist.service.dispatch.windows import is_due, record_sent
from persist.service.store.tables import VIEWER, StoreTables

# What `find_next_result` has described.
NO_RESULT, SMALL_JOB, SENDABLE = range(3)

BEST_SCORE_WORDS = 2  # what `try_reduce` writes of a `reductions.HISTOGRAM_HEADER`


@compiled(inline=True)
def defer_to_python(dispatch: DispatchTables, reader_index: int) -> None:
    state = dispatch.state[0]
    reduction = dispatch.reductions[reader_index]
    reduction.status = DEFERRED
    if not state.has_deferred_reduction or reduction.next_slice_at_ns < state.next_slice_at_ns:
        state.next_slice_at_ns = reduction.next_slice_at_ns
    state.has_deferred_reduction = True


@compiled(inline=True)
def is_slice_due(dispatch: DispatchTables, now_ns: int, is_idle: bool) -> bool:
    """Returns whether a transport's loop must return, for Python to reduce."""
    state = dispatch.state[0]
    return state.has_deferred_reduction != 0 and (is_idle or now_ns >= state.next_slice_at_ns)


@compiled(inline=True)
def describe_staged_result(dispatch: DispatchTables, reader_index: int) -> None:
    block = dispatch.block[0]
    reduction = dispatch.reductions[reader_index]
    block.sequence = reduction.sequence
    block.kind = reduction.kind
    block.stream_index = reduction.stream_index
    block.first = reduction.first
    block.count = reduction.count
    block.bank_key = reduction.bank_key
    block.matrix_count = reduction.matrix_count
    block.payload_bytes = 0
    for part_index in range(reduction.part_count):
        block.payload_bytes += reduction.part_sizes[part_index]
    block.polarity_address = 0  # it is one of the parts
    block.ready_position = 0
    block.binding_index = reader_index
    block.output_type = OUTPUT_RESULT


@compiled(inline=True)
def release_staged_result(dispatch: DispatchTables, reader_index: int) -> None:
    dispatch.reductions[reader_index].status = READY
    if dispatch.reductions[reader_index].has_backlog:
        defer_to_python(dispatch, reader_index)


@compiled()
def find_next_result(
    store: StoreTables, dispatch: DispatchTables, reader_index: int, destination: int
) -> int:
    """Describe a staged result, the end of a stream, or particles for `run_small_job`."""
    block = dispatch.block[0]
    reduction = dispatch.reductions[reader_index]
    if reduction.status == STAGED and dispatch.subscriptions[reader_index].destination == destination:
        # The store does not wait for a viewer, so another stream may have taken the index.
        if (
            store.readers[reader_index].role == VIEWER
            and store.streams[reduction.stream_index].serial != reduction.serial
        ):
            release_staged_result(dispatch, reader_index)
            return NO_RESULT
        describe_staged_result(dispatch, reader_index)
        return SENDABLE
    if not (
        reduction.status == READY
        and is_due(store, dispatch, reader_index, destination)
        and describe_next_block(store, dispatch, reader_index)
    ):
        return NO_RESULT
    plan = reduction.plan_address
    if block.kind >= FINISHED:
        if not reduction.is_histogram or block.sequence < reduction.closed_before:
            return SENDABLE
    elif plan and block.bank_key == reduction.plan_bank_key and block.count <= get_max_count(plan):
        block.matrix_count = load_acquire(plan, layout.MATRIX_COUNT)
        if not reduction.is_histogram or (
            store.streams[block.stream_index].serial == reduction.plan_serial
            and block.first == load_acquire(plan, layout.POSITION)
        ):
            return SMALL_JOB
    defer_to_python(dispatch, reader_index)
    return NO_RESULT


@compiled()
def run_small_job(store: StoreTables, dispatch: DispatchTables, reader_index: int) -> bool:
    """Reduce the described particles, and stage and describe their result. Returns False if Python must."""
    block = dispatch.block[0]
    reduction = dispatch.reductions[reader_index]
    output_address = reduction.small_result_address
    arguments = (
        reduction.plan_address,
        block.particles_address,
        block.count,
        output_address,
        SMALL_RESULT_BYTES - block.count,
        MAX_SPIN_YIELDS,
    )
    size_bytes = int(call_address(dispatch.state[0].try_reduce_address, arguments))
    if size_bytes < 0:
        defer_to_python(dispatch, reader_index)
        return False
    if reduction.is_histogram:
        store_release(output_address, BEST_SCORE_WORDS, reduction.window_start)
        store_release(output_address, BEST_SCORE_WORDS + 1, reduction.window_first_time_bits)
        size_bytes += 16
    if block.polarity_address:
        copy_bytes(output_address + size_bytes, block.polarity_address, block.count)
        size_bytes += block.count
    reduction.sequence = block.sequence
    reduction.kind = block.kind
    reduction.stream_index = block.stream_index
    reduction.serial = store.streams[block.stream_index].serial
    reduction.first = block.first
    reduction.count = block.count
    reduction.bank_key = block.bank_key
    reduction.matrix_count = block.matrix_count
    reduction.part_count = 1
    reduction.part_addresses[0] = output_address
    reduction.part_sizes[0] = size_bytes
    reduction.status = STAGED
    describe_staged_result(dispatch, reader_index)
    return True


@compiled(inline=True)
def record_block_sent(store: StoreTables, dispatch: DispatchTables, reader_index: int) -> None:
    """As `windows.record_sent`, for any reader. A block without particles cannot be acknowledged."""
    if dispatch.block[0].count:
        record_sent(store, dispatch, reader_index)
    if dispatch.reductions[reader_index].status == STAGED:
        release_staged_result(dispatch, reader_index)
