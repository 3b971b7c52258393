"""Divides a range of candidates among threads."""

import collections
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

from persist.compute.thread_pool import MAX_THREADS


class TaskPool:
    def __init__(self) -> None:
        self.thread_count = min(len(os.sched_getaffinity(0)), MAX_THREADS)
        self._executor = ThreadPoolExecutor(self.thread_count, "persist-scorer")

    def run_tasks(self, run_task: Callable[[int, slice], None], item_count: int, task_size: int) -> None:
        """Calls `run_task(thread_index, items)` for each `task_size` items. The caller is thread 0."""
        task_starts = range(0, item_count, task_size)
        unclaimed_tasks = iter(task_starts)

        def run_unclaimed_tasks(thread_index: int) -> None:
            for start in unclaimed_tasks:
                run_task(thread_index, slice(start, start + task_size))

        worker_indices = range(1, min(self.thread_count, len(task_starts)))
        futures = [self._executor.submit(run_unclaimed_tasks, index) for index in worker_indices]
        try:
            run_unclaimed_tasks(0)
        finally:
            collections.deque(unclaimed_tasks, 0)  # after an interrupt, discard the remaining tasks
            futures = [future for future in futures if not future.cancel()]
            if futures:
                wait(futures)
        for future in futures:
            future.result()

    def close(self) -> None:
        self._executor.shutdown()
