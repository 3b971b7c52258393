"""The dispatcher's records."""

from typing import Annotated, NamedTuple

from persist.protocol.shm_layout import DESCRIPTOR_SLOTS
from persist.service.records import Record, Table, Words, record
from persist.service.store.tables import MAX_READERS

# Subscription.destination: where a reader's payloads are written.
PAUSED = 0  # nowhere: it is sent nothing
MESSAGE = 1  # to memory that the transport provides for each block
SHARED_BUFFER = 2  # to the projector's output buffers, which the reader has mapped
RESULT_RING = 3  # to memory that only this reader, which has a reduction, has mapped

# The results of asking for a block. After BLOCKED, Python calls `Dispatcher.unblock` and asks again.
NO_BLOCK, BLOCK_READY, BLOCKED = range(3)

# DispatchState.blocked_on
BINDING, BACKEND = range(2)

# A reader of messages has the binding with its own index. Two more follow those.
SHARED_BINDING = MAX_READERS  # for all readers of the shared buffers
REQUEST_BINDING = MAX_READERS + 1  # for a Project request
BINDING_COUNT = MAX_READERS + 2

# Reduction.status
NO_REDUCTION = 0
READY = 1  # for the next block
DEFERRED = 2  # Python must reduce the next block
WAITING = 3  # for its reducer to be created
STAGED = 4  # a result waits to be sent

MAX_RESULT_PARTS = 4
SMALL_RESULT_BYTES = 64 * 1024  # of a result that compiled code computes

WINDOW_SLOTS = DESCRIPTOR_SLOTS  # a power of two; no reader has more unacknowledged blocks


@record
class Binding(Record):
    """An output applied to one bank: all that compiled code knows of an `outputs.Output`."""

    is_bound: int
    bank_key: int
    output_type: int
    kernel_address: int
    parameters_address: int  # of the bank that is projected with
    uses_backend: int  # otherwise the kernel runs on the CPU
    matrix_count: int
    row_bytes: int  # of one particle's payload
    max_row_bytes: int  # the same, or more if a recipient expands the row; this bounds a block's count


@record
class Subscription(Record):
    """What a reader is sent, and its window of unacknowledged blocks. It has the reader's index."""

    destination: int
    output_id: int  # readers of messages with equal ids can share a block
    last_block_number: int  # `DispatchState.block_count` after its last block

    sent_count: int  # blocks
    released_count: int  # blocks that are wholly acknowledged
    max_blocks: int
    unacknowledged_bytes: int
    # Of each block, at `number % WINDOW_SLOTS`.
    end_sequences: Annotated[Words, WINDOW_SLOTS]
    payload_sizes: Annotated[Words, WINDOW_SLOTS]
    release_marks: Annotated[Words, WINDOW_SLOTS]


@record
class Reduction(Record):
    """All that compiled code knows of a reader's reduction. It has the reader's index."""

    status: int
    is_histogram: int
    next_slice_at_ns: int  # until then, Python leaves it deferred while other readers have work
    closed_before: int  # the windows of the streams that end before this sequence number are closed

    # For small jobs. A histogram's plan continues the open window of one stream.
    plan_address: int  # or zero
    plan_bank_key: int
    plan_serial: int
    window_start: int
    window_first_time_bits: int  # of a float64
    small_result_address: int

    # The staged result, as in `BlockDescriptor`. Its payload is its parts in order, and includes any polarity.
    sequence: int
    kind: int
    stream_index: int
    serial: int
    first: int
    count: int
    bank_key: int
    matrix_count: int
    part_count: int
    part_addresses: Annotated[Words, MAX_RESULT_PARTS]
    part_sizes: Annotated[Words, MAX_RESULT_PARTS]
    has_backlog: int  # Python has further results to stage


@record
class BlockDescriptor(Record):
    """The block, or end of a stream, that is being dispatched."""

    sequence: int
    kind: int
    stream_index: int
    first: int
    count: int
    bank_key: int
    particles_address: int
    polarity_address: int  # zero without polarity

    binding_index: int
    output_type: int
    matrix_count: int
    payload_bytes: int  # without polarity

    # Only for a payload that the backend computes.
    slot: int  # its first slot in the ring, and so its first row in the output buffers
    ready_position: int  # it is complete once the ring has projected up to here
    release_mark: int  # as `shm_layout.RELEASE_MARK`

    recipient_count: int
    recipients: Annotated[Words, MAX_READERS]  # reader indices


@record
class DispatchState(Record):
    control: int  # the address of the ring's control words
    block_count: int
    active_at_ns: int  # when a block was last sent, or a shared-memory client last made progress

    blocked_on: int
    blocked_binding_index: int
    blocked_bank_key: int

    # A round offers one block to each reader of messages. It continues where it was BLOCKED.
    is_round_open: int
    round_start: int  # `block_count` when it began
    round_includes_viewers: int
    next_reader_index: int
    has_message_block: int  # the descriptor holds a block that the transport has not finished
    message_viewed_at_ns: int

    shared_status_address: int
    buffer_bytes: int
    shared_viewed_at_ns: int
    viewer_ready_position: int  # of the last block in the viewers' buffer
    viewer_row_bytes: int  # of that block

    try_reduce_address: int  # of `small_jobs.try_reduce`, once any reducer exists
    has_deferred_reduction: int
    next_slice_at_ns: int  # the earliest of the deferred reductions'


class DispatchTables(NamedTuple):
    state: Table[DispatchState]  # one record
    block: Table[BlockDescriptor]  # one record
    subscriptions: Table[Subscription]
    bindings: Table[Binding]
    reductions: Table[Reduction]
