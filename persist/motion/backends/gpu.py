"""The GPU backend. Its kernels read a window from pinned host memory, and write their results there."""

import math

import numpy as np

from persist.array_types import Array
from persist.gpu.driver import Gpu
from persist.motion.backends.base import (
    WEIGHT_COLUMN,
    EventColumns,
    ScoringOptions,
    SortedWindow,
    WindowCounts,
)
from persist.motion.backends.contrast import ContrastBackend, ContrastOptions
from persist.motion.backends.gpu_compiler import compile_scoring_ptx, compile_sorting_ptx, load_kernel
from persist.motion.backends.gpu_contrast import GpuContrastBackend
from persist.motion.backends.gpu_layout import (
    BAND_RANGE_WORDS,
    PHASE_COUNT,
    ROW_COUNTER_STRIDE,
    SCORING_THREADS,
    SORTING_THREADS,
    ScoringArguments,
    SortingArguments,
)
from persist.motion.backends.gpu_packing import get_max_packed_bytes, pack_window
from persist.motion.backends.voting import get_cell_dtype
from persist.motion.warps.linear import PARAMETER_COUNT
from persist.system.memory import allocate_aligned_array

MAX_LAUNCH_CANDIDATES = 1 << 14
MAX_LAUNCH_WARPS = 1 << 32  # bounds a launch's duration, for Ctrl-C and for a display's watchdog
INITIAL_EVENT_CAPACITY = 1 << 17
_COLUMN_ALIGNMENT = 32  # in events: one cache line of float32


class GpuScoringBackend:
    name = "gpu"

    def __init__(self, options: ScoringOptions) -> None:
        self._gpu = Gpu()
        self.device = self._gpu.name
        self._options = options
        self._has_pending_launches = False
        self._uploaded_parameters: Array | None = None
        try:
            self._load_sorting_kernel()
            self._load_scoring_kernel()
            self._allocate_event_buffers(INITIAL_EVENT_CAPACITY)
        except BaseException:
            self._gpu.close()
            raise

    def _load_sorting_kernel(self) -> None:
        gpu = self._gpu
        width, height, mask, _, has_polarity = self._options
        self._sorting = load_kernel(gpu, compile_sorting_ptx, SortingArguments, mask is None, has_polarity)
        self._row_starts_bytes = 4 * (height + 1)
        self._window_counts = allocate_aligned_array(
            (len(WindowCounts._fields),), np.float64, for_device=True
        )
        arguments = self._sorting.arguments
        arguments.row_counters = gpu.allocate(ROW_COUNTER_STRIDE * self._row_starts_bytes)
        arguments.pixel_counts = gpu.allocate(4 * width * height)
        arguments.row_starts = gpu.allocate(self._row_starts_bytes)
        arguments.time_ranges = gpu.allocate(8 * (2 * SORTING_THREADS + 1))
        arguments.window_counts = gpu.register_host_memory(self._window_counts)
        arguments.width = width
        arguments.height = height
        if mask is not None:
            gpu.upload(arguments.pixel_counts, mask)

    def _load_scoring_kernel(self) -> None:
        gpu = self._gpu
        width, height, _, is_bilinear, has_polarity = self._options
        row_bytes = width * get_cell_dtype(is_bilinear).itemsize
        max_band_bytes = gpu.get_attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - 4 * BAND_RANGE_WORDS
        band_count = math.ceil(height / max(max_band_bytes // row_bytes, 1))
        band_height = math.ceil(height / band_count)
        # Each thread clears 16 bytes at a time, and needs 16 bytes for the final reduction.
        self._shared_bytes = 16 * max(math.ceil(band_height * row_bytes / 16), SCORING_THREADS)
        self._scoring = load_kernel(gpu, compile_scoring_ptx, ScoringArguments, is_bilinear, has_polarity)
        gpu.set_max_shared_memory(self._scoring.launcher, self._shared_bytes)
        self._moments = allocate_aligned_array((MAX_LAUNCH_CANDIDATES, 2), np.float64, for_device=True)
        self._parameters_address = gpu.allocate(4 * PARAMETER_COUNT * MAX_LAUNCH_CANDIDATES)
        arguments = self._scoring.arguments
        arguments.parameters = self._parameters_address
        arguments.row_starts = self._sorting.arguments.row_starts
        arguments.moments = gpu.register_host_memory(self._moments)
        arguments.span = self._sorting.arguments.time_ranges + 8 * 2 * SORTING_THREADS
        arguments.width = width
        arguments.height = height
        arguments.band_height = band_height

    def _allocate_event_buffers(self, capacity: int) -> None:
        """Old buffers stay until `close`, since a free waits for every kernel. Doubling bounds their total size."""
        gpu = self._gpu
        packed_words = allocate_aligned_array(
            (get_max_packed_bytes(capacity) // 8,), np.int64, for_device=True
        )
        packed_address = gpu.allocate(packed_words.nbytes)
        addresses = {
            "host_words": gpu.register_host_memory(packed_words),
            "packed_words": packed_address,
            "packed_bytes": packed_address,
            "times": gpu.allocate(8 * capacity),
            "unsorted_columns": gpu.allocate(3 * 4 * capacity),
            "ranks": gpu.allocate(4 * capacity),
            "sorted_columns": gpu.allocate(4 * 4 * capacity),
        }
        self._event_capacity = 0  # if the update is interrupted, the next window allocates again
        for name, address in addresses.items():
            setattr(self._sorting.arguments, name, address)
        self._scoring.arguments.sorted_columns = addresses["sorted_columns"]
        self._packed_words = packed_words
        self._event_capacity = capacity

    def load_window(self, events: EventColumns) -> None:
        event_count = len(events.t)
        stride = (event_count // _COLUMN_ALIGNMENT + 1) * _COLUMN_ALIGNMENT
        if self._has_pending_launches:  # the kernels of an interrupted call must not see the new header
            self._gpu.synchronize()
        if stride > self._event_capacity:
            self._allocate_event_buffers(1 << (stride - 1).bit_length())
        launcher, arguments = self._sorting
        options = self._options
        arguments.packed_word_count = pack_window(events, options.width, options.height, self._packed_words)
        arguments.event_count = event_count
        arguments.seconds_per_tick = events.seconds_per_tick
        arguments.column_stride = self._scoring.arguments.column_stride = self._column_stride = stride
        self._has_pending_launches = True
        launcher.enqueue_phases(SORTING_THREADS, SORTING_THREADS, self._row_starts_bytes, PHASE_COUNT)

    def compute_moments(self, parameters: Array) -> Array:
        moments = np.empty((len(parameters), 2))
        launch_size = min(MAX_LAUNCH_WARPS // self._column_stride, MAX_LAUNCH_CANDIDATES)
        for start in range(0, len(parameters), launch_size):
            # A bank that fits one launch keeps its identity, so that it is uploaded only once.
            part = parameters if launch_size >= len(parameters) else parameters[start : start + launch_size]
            if part is not self._uploaded_parameters:
                self._uploaded_parameters = None
                self._gpu.enqueue_upload(self._parameters_address, part)
                self._uploaded_parameters = part
            self._scoring.launcher.enqueue(len(part), SCORING_THREADS, self._shared_bytes)
            self._gpu.synchronize()
            moments[start : start + launch_size] = self._moments[: len(part)]
        self._has_pending_launches = False
        return moments

    def get_counts(self) -> WindowCounts:
        event_count, hot_event_count, span = self._window_counts.tolist()
        return WindowCounts(int(event_count), int(hot_event_count), span)

    def read_window(self) -> SortedWindow:
        column_count = WEIGHT_COLUMN + 1 if self._options.has_polarity else WEIGHT_COLUMN
        row_starts = np.empty(self._options.height + 1, np.int32)
        columns = np.empty((column_count, self._column_stride), np.float32)
        self._gpu.download(row_starts, self._sorting.arguments.row_starts)
        self._gpu.download(columns, self._sorting.arguments.sorted_columns)
        return SortedWindow(row_starts, columns, self.get_counts().span)

    def create_contrast_backend(self, options: ContrastOptions) -> ContrastBackend:
        return GpuContrastBackend(self._gpu, options, self._scoring.arguments, self._options.has_polarity)

    def close(self) -> None:
        self._gpu.close()
