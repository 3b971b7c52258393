"""The memory that the host shares with the reduction kernels.

A *plan* describes one reduction of one bank to compiled code, as 64-bit words followed by parameters of the
stream's dtype. The CPU and the GPU each have a copy, with addresses in their own memory.

The *coefficient table* is (12, pitch): row `4 * axis + j` holds that axis's factor of x, y and t, or for j = 3 its
offset. Columns from M on are NaN, and there is at least one. NaN matches nothing, so no loop needs a remainder.

The resident reduction kernel takes one job at a time through a *mailbox* in mapped pinned memory:

| Area              | Only writer  | Reader       | Ordering                                                  |
|-------------------|--------------|--------------|-----------------------------------------------------------|
| doorbell          | host         | leader block | release after the particles and weights; acquire          |
| particles, weights| host         | every block  | the leader's acquire, then its fence before it relays     |
| results           | every block  | host         | none needed: each word carries the job's tag              |
| relay (on the GPU)| leader block | other blocks | tagged words                                              |

The doorbell, the relayed job and the results are tagged words, as in `compute.layout`: 32 bits of payload under
the low half of the job's number. The matrices are divided into *shards*, and the particles into *groups*. Block
`group * shard_count + shard` reduces one group against one shard, and the host merges the shards' results.
"""

NEAREST, GATE, HISTOGRAM = range(3)

COEFFICIENT_ROWS = 12
MASK_BITS = 32  # matrices in one word of a gate's mask; every shard's size is a multiple of it

# The words of a plan.
KIND = 0
COEFFICIENTS_ADDRESS = 1
PITCH = 2
MATRIX_COUNT = 3
SHARD_SIZE = 4  # in the resident kernel
SHARD_COUNT = 5
K = 6
IS_WEIGHTED = 7  # some axis weight is not 1
AXIS_COUNT = 8
BIN_COUNTS = 9  # three words
EDGE_OFFSETS = 12  # three words: where each axis's edges begin
EDGES_ADDRESS = 15
HAS_EXACT_WIDTHS = 16  # every edge equals lower + index * width, so that none needs to be loaded
CELL_COUNT = 17  # bins in one matrix's histogram
IS_PEAK = 18
COUNTS_ADDRESS = 19  # (M, CELL_COUNT) int32
SCORES_ADDRESS = 20  # (M,) int64
PADDED_COUNT = 21  # M, rounded up to whole mask words
PARAMETERS = (
    23  # from here on: three axis weights; three lower and upper bounds; or lower, scale, width by axis
)
PLAN_WORDS = 32
PLAN_SLOTS = 256  # plans that the GPU holds at once; a plan's slot is its serial number modulo this

RESIDENT_THREADS = 256
HELD_MATRICES = 4  # in each thread's registers
MAX_RESIDENT_BLOCKS = 64
MAX_GROUP_PARTICLES = 32
MAX_JOB_PARTICLES = MAX_RESIDENT_BLOCKS * MAX_GROUP_PARTICLES
RESULT_WORDS = 1 << 14
CANDIDATE_WORDS = 4  # a key's two halves, a matrix index and padding

# The payloads of a job. Words 0 to 5 are the bytes of the particle if IS_INLINE is set.
JOB_SHAPE = 6  # the particle count, the group size from GROUP_SIZE_SHIFT on, and the flags
JOB_PLAN = 7  # the plan's serial number, which is never 0
JOB_WORDS = 8
GROUP_SIZE_SHIFT = 16
IS_INLINE = 1 << 28
IS_RELAYED = 1 << 29
HAS_WEIGHTS = 1 << 30

# The relay's words.
RELAYED_JOB = 0
LEASE_END = JOB_WORDS  # two words, by the lease's parity: the tag of its last relayed job, under its number
LAST_JOB_TAG = LEASE_END + 2
RELAY_WORDS = LAST_JOB_TAG + 1

BULK_THREADS = 128
PARTICLES_PER_THREAD = 4  # that share each load of a matrix; Nearest with k > 1 has one
MAX_BULK_BLOCKS = 2048

# A large batch goes to the GPU in chunks.
MAX_CHUNK_PARTICLES = 1 << 19
MAX_CHUNK_HITS = 1 << 19
MAX_GATE_CHUNK_PAIRS = 1 << 28

GATE_MARK_PHASE, GATE_COUNT_PHASE, GATE_LIST_PHASE, GATE_EMIT_PHASE = range(4)
# The gate kernel's scratch memory, in bytes. It begins with the blocks' hit counts.
GATE_MASKS_OFFSET = 32 * MAX_BULK_BLOCKS
GATE_BIT_NUMBERS_OFFSET = GATE_MASKS_OFFSET + MAX_GATE_CHUNK_PAIRS // 8
GATE_PARTICLES_OFFSET = GATE_BIT_NUMBERS_OFFSET + 4 * MAX_CHUNK_HITS
GATE_SCRATCH_BYTES = GATE_PARTICLES_OFFSET + 24 * MAX_CHUNK_PARTICLES

# The host's plan continues with these words, which the GPU's copy lacks.
(
    ITEMSIZE,
    CONTROL_ADDRESS,  # the projector's control words, which name the thread pool
    TASK_ADDRESS,  # the kind's task function for this dtype
    MERGE_TASK_ADDRESS,
    PARTICLE_BUFFER_ADDRESS,  # room for MAX_JOB_PARTICLES
    SCRATCH_ADDRESS,  # Nearest: the shards' candidates. Gate: SEGMENT_SLOTS words, then the masks
    MAX_CPU_COUNT,  # a small job of up to this many particles runs on the CPU
    MAX_RESIDENT_COUNT,  # and otherwise, up to this many, in the resident kernel
    MAILBOX_ADDRESS,
    SERIAL,
    GROUP_COUNT,
    POSITION,  # of the next particle
    JOB_COUNT,  # the particles of the current small job
    IS_JOB_ON_GPU,
    HIT_COUNT,  # Gate: of the current job
    WEIGHTS_ADDRESS,  # Histogram: int32 for the current job, or zero
    WINDOW_COUNT,  # the particles in the open window
    WINDOW_WEIGHT,  # the sum of their absolute weights
    MAX_WINDOW_COUNT,  # compiled code continues the open window only up to this count,
    END_TIME,  # float64: and only with times below this, if USES_TIME
    TIME_ORIGIN,  # float64: to subtract
    USES_TIME,
    BEST_INDEX,
    BEST_SCORE,
    HOST_PLAN_WORDS,
) = range(PLAN_WORDS, PLAN_WORDS + 25)
SEGMENT_SLOTS = 64  # the CPU counts and emits a gate's hits in up to half as many segments
