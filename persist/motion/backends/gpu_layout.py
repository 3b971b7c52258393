"""The arguments and memory layouts that the host and the kernels share. Importing this does not load numba.cuda."""

from typing import Any, NamedTuple, Protocol

import numpy as np

SCORING_THREADS = 1024  # in a block; a power of two
BAND_RANGE_WORDS = 128  # a scoring block looks up the event ranges of half this many bands at once

# The threads in a sorting block, and also the blocks in its grid, so that a block can reduce one value from each.
SORTING_THREADS = 256
ROW_COUNTER_STRIDE = (
    32  # each row's int32 counter has its own cache line, since atomics on one line serialize
)
COPY_PHASE, CONVERT_PHASE, RANK_PHASE, SCATTER_PHASE, PHASE_COUNT = range(5)

CONTRAST_THREADS = 256  # in a block; a power of two
CLEAR_PHASE, VOTE_PHASE, MEASURE_PHASE, CONTRAST_PHASE_COUNT = range(4)
CONTRAST_TASK, GRADIENT_TASK, PIXEL_TASK = range(3)  # what the contrast kernel measures

# The int64 header of a packed window. Each of the first four fields has three words: for x, y and t.
X_FIELD, Y_FIELD, T_FIELD = range(3)
HEADER_OFFSETS = 0  # of the first value, in bytes
HEADER_STRIDES = 3  # in bytes
HEADER_ITEMSIZES = 6
HEADER_KINDS = 9  # the character code of NumPy's `dtype.kind`
HEADER_POLARITY_OFFSET = 12
HEADER_TIME_ORIGIN = 13
HEADER_WORDS = 16
FLOAT_KIND = ord("f")
UNSIGNED_KIND = ord("u")


class Pointer[Element](Protocol):
    """A device address on the host, and a pointer to `Element` in a kernel."""

    def __getitem__(self, index: Any) -> Any: ...

    def __setitem__(self, index: Any, value: Any) -> None: ...


# A kernel takes one of these records. numba passes each field as a separate 64-bit kernel parameter.


class SortingArguments(NamedTuple):
    phase: int  # must be first: the launcher sets it
    packed_word_count: int
    column_stride: int
    event_count: int
    seconds_per_tick: float
    host_words: Pointer[np.int64]  # the packed window, in pinned host memory
    packed_words: Pointer[np.int64]  # its copy on the device
    packed_bytes: Pointer[np.uint8]  # the same address
    times: Pointer[np.float64]
    unsorted_columns: Pointer[np.float32]  # x, y and the weight
    ranks: Pointer[np.int32]  # each event's index within its row
    sorted_columns: Pointer[np.float32]
    row_counters: Pointer[np.int32]  # the counter after the last row's is that of hot events
    pixel_counts: Pointer[np.int32]
    row_starts: Pointer[np.int32]
    time_ranges: Pointer[np.float64]  # each block's earliest time, each block's latest time, then the span
    window_counts: Pointer[np.float64]  # the fields of WindowCounts, in pinned host memory
    width: int
    height: int


class ScoringArguments(NamedTuple):
    parameters: Pointer[np.float32]  # of the warp, for one candidate in each block
    row_starts: Pointer[np.int32]
    sorted_columns: Pointer[np.float32]
    moments: Pointer[np.float64]  # two for each block, in pinned host memory
    column_stride: int
    span: Pointer[np.float64]
    width: int
    height: int
    band_height: int


class ContrastArguments(NamedTuple):
    phase: int  # must be first: the launcher sets it
    task: int
    model_code: int
    event_count: int
    column_stride: int
    inverse_span: float
    needs_preparation: int  # nonzero in the window's first launch
    has_polarity: int
    sorted_columns: Pointer[np.float32]
    prepared_columns: Pointer[np.float32]  # x, y, the normalized time and the hash
    ray_table: Pointer[np.float32]
    table_width: int  # 0 if there is no ray table
    host_parameters: Pointer[np.float32]  # in pinned host memory
    parameters: Pointer[np.float32]  # their copy on the device
    parameter_count: int
    blocks_per_candidate: int
    threshold: int
    gradient_threshold: int
    cells: Pointer[np.int32]  # one canvas for each candidate
    block_sums: Pointer[np.float64]  # in pinned host memory
    u_scale: float  # the fields of Canvas
    v_scale: float
    u_offset: float
    v_offset: float
    width: int
    height: int
