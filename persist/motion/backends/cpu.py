"""The CPU backend: one thread sorts the window, and a pool of threads divides the candidates."""

import numpy as np

from persist.array_types import Array
from persist.motion.backends.base import EventColumns, ScoringOptions, SortedWindow, WindowCounts
from persist.motion.backends.contrast import ContrastBackend, ContrastOptions
from persist.motion.backends.cpu_contrast import CpuContrastBackend
from persist.motion.backends.cpu_scoring import allocate_scratch, compile_moment_accumulator
from persist.motion.backends.cpu_sorting import CpuSorter
from persist.motion.backends.task_pool import TaskPool
from persist.motion.backends.voting import get_cell_dtype
from persist.system.memory import allocate_aligned_array

_BAND_BYTES = 384 << 10
_WARPS_PER_TASK = 1 << 20  # about 0.5 ms, which balances the threads and bounds the delay of Ctrl-C


class CpuScoringBackend:
    name = "cpu"
    device = "cpu"

    def __init__(self, options: ScoringOptions) -> None:
        self._sorter = CpuSorter(options)
        self._width = options.width
        self._is_bilinear = options.is_bilinear
        row_bytes = options.width * get_cell_dtype(options.is_bilinear).itemsize
        self._band_height = max(_BAND_BYTES // row_bytes, 1)
        self._pool = TaskPool()
        # Page-aligned, so that no two threads share a cache line.
        self._scratches = [
            allocate_scratch(options.width, self._band_height, options.is_bilinear, allocate_aligned_array)
            for _ in range(self._pool.thread_count)
        ]

    def load_window(self, events: EventColumns) -> None:
        self._window, self._counts = self._sorter.sort_events(events)

    def get_counts(self) -> WindowCounts:
        return self._counts

    def read_window(self) -> SortedWindow:
        return self._window

    def compute_moments(self, parameters: Array) -> Array:
        accumulate_moments = compile_moment_accumulator(self._is_bilinear)
        window = self._window
        moments = np.zeros((len(parameters), 2))

        def run_task(thread_index: int, task: slice) -> None:
            scratch = self._scratches[thread_index]
            accumulate_moments(
                parameters[task], window, self._width, self._band_height, scratch, moments[task]
            )

        self._pool.run_tasks(
            run_task, len(parameters), _WARPS_PER_TASK // max(self._counts.event_count, 1) + 1
        )
        return moments

    def create_contrast_backend(self, options: ContrastOptions) -> ContrastBackend:
        return CpuContrastBackend(options, self.read_window, self._pool)

    def close(self) -> None:
        self._pool.close()
