"""The memory that the host and the kernel share, and who may write each word.

The input ring has one section for each output buffer. Slot `b * BUFFER_SLOTS + r` holds one particle, and row r
of buffer b holds its projections. The host fills buffers 0 and 1 alternately: it may leave the rest of one
unused, and starts the other once that has been projected and its reader has released it. Further buffers are
for work that the caller waits for immediately. For one batch, buffer 0 or 1 can have an *output offset*, which
redirects its rows to other memory that is registered with the backend, such as an array that the caller will own.

Control words are 64 bits wide, in mapped pinned memory:

| Word                    | Only writer        | Reader       | Ordering                                       |
|-------------------------|--------------------|--------------|------------------------------------------------|
| DOORBELL + 0..7         | host caller        | leader block | release after the slots are filled; acquire    |
| STOP_LEASE              | host, under a lock | leader block | none: leases up to this number end immediately |
| BANK_DESCRIPTOR         | host caller        | leader block | release before the phase bit flips; acquire    |
| COMPLETED_POSITION      | leader block       | host         | release after the rows are stored; acquire     |
| the same, + w lines     | worker block w     | host         | the same; the slowest worker's position counts |
| LEASE_STARTED, _ENDED   | leader block       | host         | none: lease numbers only increase              |
| LEASE_QUEUED            | host, under a lock | host         | the same                                       |
| HEAD_POSITION and after | host caller        | host         | private                                        |

The leader passes large jobs to the workers through the job queue, in device memory:

| Word                    | Only writer        | Reader       | Ordering                                       |
|-------------------------|--------------------|--------------|------------------------------------------------|
| QUEUED_JOBS             | leader block       | workers      | tagged words, after a fence if slots are read  |
| FINISHED_JOB_COUNT + w  | worker block w     | leader block | after the worker's fence; acquire              |
| DISPATCHED_POSITION     | leader block       | next lease   | stream order                                   |

The doorbell and the queued jobs consist of *tagged words*: a 32-bit tag above 32 bits of payload. Only aligned
64-bit accesses are guaranteed not to tear, so a message is valid when all its tags are equal. The doorbell's tag
is the low half of the head position, so one bus read both detects a particle and fetches it.
"""

from typing import NamedTuple

from persist.limits import BUFFER_SHIFT, BUFFER_SLOTS

CACHE_LINE_WORDS = 8
WARP_SIZE = 32
BLOCK_THREADS = 512  # with more, the bank's coefficients no longer stay in registers
MAX_WORKERS = WARP_SIZE  # each lane of the leader's warp monitors one worker
LOW_32_BITS = 0xFFFF_FFFF

# The doorbell's payloads. Words 0 to 5 hold the bytes of the newest particle; with HAS_OUTPUT_OFFSET, words 0 to
# 3 instead hold the output offsets of buffers 0 and 1. A float32 particle leaves room for its own output offset,
# which saves the kernel a bus read. That form is used only when no other particle is pending.
DOORBELL_INLINE_OFFSET = 4  # two words, for float32 only
DOORBELL_NEWEST_SLOT = 6
DOORBELL_FLAGS = 7  # PREVIOUS_END_SLOT, and these two bits:
BANK_PHASE_BIT = 1 << 30  # flips when BANK_DESCRIPTOR has changed
HAS_OUTPUT_OFFSET = 1 << 31

# A job's payloads. They match the doorbell's, so that the leader can forward a single particle without shuffles.
JOB_SLOT = DOORBELL_NEWEST_SLOT  # the first slot
JOB_COUNT = 7  # a particle count, with the output offset in words 0 and 1; or one of the three values below
JOB_END_POSITION = 8  # two words: the position after the job
JOB_WORDS = 10
END_LEASE = 0
INLINE_PARTICLE = LOW_32_BITS  # one particle, whose bytes are in words 0 to 5
LOAD_BANK = INLINE_PARTICLE - 1  # words 0 and 1 hold BANK_DESCRIPTOR

# Control words that the kernel reads or writes.
DOORBELL = 0
STOP_LEASE = DOORBELL + CACHE_LINE_WORDS
BANK_DESCRIPTOR = STOP_LEASE + CACHE_LINE_WORDS  # a single word, so that it cannot tear: see `pack_bank`
LEASE_STARTED = 4 * CACHE_LINE_WORDS
LEASE_ENDED = LEASE_STARTED + 1
COMPLETED_POSITION = 8 * CACHE_LINE_WORDS  # one cache line for each block

# Control words that only the host uses.
LEASE_QUEUED = COMPLETED_POSITION + (MAX_WORKERS + 2) * CACHE_LINE_WORDS
_FIRST_PRIVATE_WORD = LEASE_QUEUED + 2 * CACHE_LINE_WORDS
(
    HEAD_POSITION,  # the position after the newest particle that the doorbell has announced
    CACHED_COMPLETED_POSITION,  # the highest completed position that the host has observed
    NEWEST_SLOT,  # the slot of the newest announced particle
    SUBMITTED_COUNT,  # particles submitted, to either processor
    CLAIMED_COUNT,  # slots ever claimed in buffers 0 and 1; readers release slots by this count
    CURRENT_FIRST_SLOT,  # the first slot of the buffer being filled
    CURRENT_USED_SLOTS,  # how many of its slots are claimed
    PREVIOUS_END_SLOT,  # the slot after the last one claimed in the other buffer
    PREVIOUS_HEAD_POSITION,  # HEAD_POSITION at the last buffer switch
    PREVIOUS_CLAIMED_COUNT,  # CLAIMED_COUNT at the last buffer switch
    OUTPUT_OFFSET_0,  # bytes from buffer 0 to the memory that receives its rows
    OUTPUT_OFFSET_1,
    NEXT_BANK_PHASE,  # BANK_PHASE_BIT of the next doorbell
    BUFFER_ROWS,  # how many rows of the active bank fit one buffer
    ROW_ELEMENTS,  # elements in one row: 3M
    BUFFER_PITCH,  # elements from one buffer to the next
    MAX_CPU_ROWS,  # a batch of up to this many particles is projected by the thread that submits it
    WORKER_COUNT,
    SLOTS_ADDRESS,
    OUTPUT_ADDRESS,
    BANK_ADDRESS,
    THREAD_POOL_ADDRESS,
    PROJECTION_TASK_ADDRESS,  # the thread pool's task functions for `cpu_jobs`
    COPY_TASK_ADDRESS,
    CPU_PROJECTION_COUNT,  # its parity selects the direction in which the CPU reads the bank
    USE_NONTEMPORAL_STORES,  # nonzero while the CPU's results are too large for its caches
    LAUNCH_CALLBACK,  # a C function that takes the control address, called after each doorbell; or zero
    FIRST_BACKEND_WORD,  # the remaining words belong to the backend
) = range(_FIRST_PRIVATE_WORD, _FIRST_PRIVATE_WORD + 28)
CONTROL_WORDS = 512

# The job queue's words.
QUEUED_JOBS = 0
QUEUED_JOB_PITCH = 2 * CACHE_LINE_WORDS
JOB_QUEUE_DEPTH = 2  # so that the workers start the next job without waiting for the leader
FINISHED_JOB_COUNT = QUEUED_JOBS + JOB_QUEUE_DEPTH * QUEUED_JOB_PITCH  # one word for each worker
DISPATCHED_POSITION = FINISHED_JOB_COUNT + MAX_WORKERS
JOB_QUEUE_WORDS = DISPATCHED_POSITION + 1

DEVICE_ALIGNMENT_BYTES = 256  # of every device allocation
_MATRIX_COUNT_MASK = (1 << 21) - 1
_BANK_ADDRESS_SHIFT = 13  # the count's 21 bits overlap the address's 8 zero bits


class SlotRun(NamedTuple):
    """Consecutive slots of one buffer."""

    first_slot: int
    slot_count: int


def pack_bank(device_address: int, matrix_count: int) -> int:
    """Return the BANK_DESCRIPTOR of a bank. A device address has at most 49 bits."""
    return device_address << _BANK_ADDRESS_SHIFT | matrix_count


# The functions below are compiled for the GPU, the CPU or both.


def unpack_bank(descriptor: int) -> tuple[int, int]:
    """Return the device address and the element count in a BANK_DESCRIPTOR."""
    return descriptor >> _BANK_ADDRESS_SHIFT & -DEVICE_ALIGNMENT_BYTES, 3 * (descriptor & _MATRIX_COUNT_MASK)


def compute_column_pitch(element_count: int) -> int:
    """Return the elements from one column of a bank to the next. Each column starts on a cache line."""
    return element_count + 15 & -16


def find_oldest_run(pending_count: int, newest_slot: int, previous_end_slot: int) -> SlotRun:
    """Return the oldest contiguous run among the `pending_count` newest particles."""
    previous_buffer_count = pending_count - (newest_slot & BUFFER_SLOTS - 1) - 1
    if previous_buffer_count <= 0:
        return SlotRun(newest_slot + 1 - pending_count, pending_count)
    return SlotRun(previous_end_slot - previous_buffer_count, previous_buffer_count)


def compute_row_start(slot: int, element_count: int, buffer_pitch: int) -> int:
    """Return the output index of the first element of a slot's row."""
    return (slot >> BUFFER_SHIFT) * buffer_pitch + (slot & BUFFER_SLOTS - 1) * element_count
