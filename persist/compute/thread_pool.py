"""Threads that share large jobs on the CPU, and start them within microseconds.

numba's own pools abort the process after a fork, or when two engines run at once. Here a job is divided into
tasks that any thread may claim, the caller included, so a job never waits for a thread to wake up.

To add a kind of job, define a NamedTuple of up to MAX_JOB_WORDS integers, and a task function:

    @compiled(by_address=True)
    def run_my_task(job_address, task_index, task_count):
        job = load_record(job_address, MyJob)
        start, stop = get_task_range(job.item_count, task_index, task_count)
        ...
        return 0

Compiled code then calls `run_job` with the record, and with the address from `compile_task(run_my_task)`.
"""

import os
import threading
from collections.abc import Callable

import numpy as np
from numba import types

from persist.compute.layout import CACHE_LINE_WORDS
from persist.jit import intrinsics
from persist.jit.compiler import compile_entry_point, compiled, get_function_address
from persist.jit.intrinsics import (
    add_atomically,
    call_address,
    copy_record_to_stack,
    exchange_word,
    load_acquire,
    store_record,
    store_release,
)
from persist.limits import MIB
from persist.system.memory import allocate_aligned_array

MAX_THREADS = 16  # memory bandwidth is saturated before this
MAX_TASKS = 2 * MAX_THREADS
YIELDS_BEFORE_SLEEP = 200  # a worker polls for about 100 microseconds after a job
SPARE_WORKER_DELAY_YIELDS = 4  # lets the workers that have a preferred task claim it first
CORE_CACHE_BYTES = 2 * MIB  # that a core may still hold from the previous job
TASK_BYTES = 96 << 10
# With few cores, a second thread takes a core from the consumer, which pays off only for long jobs.
FEW_THREADS = 3
FEW_THREADS_TASK_BYTES = 2 * MIB
NO_TASK = -1

# The pool's words. Those that different threads write are on different cache lines.
THREAD_COUNT, MIN_TASK_BYTES, IS_STOPPED = range(3)
JOB_NUMBER, TASK_COUNT, TASK_FUNCTION, JOB_RECORD = range(2 * CACHE_LINE_WORDS, 2 * CACHE_LINE_WORDS + 4)
FINISHED_TASK_COUNT = 4 * CACHE_LINE_WORDS
SLEEPER_COUNT = 5 * CACHE_LINE_WORDS
SEMAPHORE = 6 * CACHE_LINE_WORDS
IS_UNCLAIMED = 7 * CACHE_LINE_WORDS  # one cache line for each task
POOL_WORDS = IS_UNCLAIMED + MAX_TASKS * CACHE_LINE_WORDS
MAX_JOB_WORDS = FINISHED_TASK_COUNT - JOB_RECORD


def compile_task(task_function: Callable[[int, int, int], int]) -> int:
    """Return the address of a task function. Calling by address keeps its code out of every caller's."""
    return get_function_address(task_function, types.int64, types.int64, types.int64)


@compiled(inline=True)
def get_task_range(item_count: int, task_index: int, task_count: int) -> tuple[int, int]:
    """Return the start and the stop of a task's equal share of `item_count` items."""
    if task_count == 1:  # avoids the divisions for a small job
        return 0, item_count
    return item_count * task_index // task_count, item_count * (task_index + 1) // task_count


@compiled(inline=True)
def run_job_on_caller(task_function: int, job: tuple[int, ...]) -> None:
    """Run a job as a single task, without the pool."""
    call_address(task_function, (copy_record_to_stack(job), 0, 1))


@compiled(inline=True)
def run_job(pool: int, task_function: int, job: tuple[int, ...], cost_bytes: int) -> None:
    """Run a job to completion. `cost_bytes` is the size of a copy that would take as long on one thread."""
    if len(job) > MAX_JOB_WORDS:  # a compile-time constant
        raise ValueError("the job record has more than MAX_JOB_WORDS fields")
    if cost_bytes < 2 * load_acquire(pool, MIN_TASK_BYTES):
        run_job_on_caller(task_function, job)
    else:
        store_record(pool + 8 * JOB_RECORD, job)
        _run_stored_job(pool, task_function, cost_bytes)


@compiled()
def _run_stored_job(pool: int, task_function: int, cost_bytes: int) -> None:
    thread_count = load_acquire(pool, THREAD_COUNT)
    # Extra tasks balance a long job. But they move between threads, and so lose their cached data.
    max_tasks = thread_count if cost_bytes <= thread_count * CORE_CACHE_BYTES else 2 * thread_count
    task_count = min(cost_bytes // load_acquire(pool, MIN_TASK_BYTES), max_tasks)
    store_release(pool, TASK_COUNT, task_count)
    store_release(pool, TASK_FUNCTION, task_function)
    store_release(pool, FINISHED_TASK_COUNT, 0)
    for task_index in range(task_count):  # these releases publish the job to the thread that claims the task
        store_release(pool, IS_UNCLAIMED + task_index * CACHE_LINE_WORDS, 1)
    store_release(pool, JOB_NUMBER, load_acquire(pool, JOB_NUMBER) + 1)
    if thread_count - load_acquire(pool, SLEEPER_COUNT) < task_count:
        _wake_one_worker(pool)
    _run_unclaimed_tasks(pool, 0)
    while load_acquire(pool, FINISHED_TASK_COUNT) < task_count:
        intrinsics.yield_core()


@compiled(inline=True)
def _wake_one_worker(pool: int) -> None:
    if load_acquire(pool, SLEEPER_COUNT) > 0:
        if add_atomically(pool, SLEEPER_COUNT, -1) > 0:
            intrinsics.sem_post(pool + 8 * SEMAPHORE)
        else:
            add_atomically(pool, SLEEPER_COUNT, 1)


@compiled()
def _run_unclaimed_tasks(pool: int, start_index: int) -> int:
    """Claim and run tasks, trying `start_index` first. Returns the first index claimed, or NO_TASK."""
    task_count = load_acquire(pool, TASK_COUNT)
    first_claimed = NO_TASK
    for offset in range(task_count):
        task_index = (start_index + offset) % task_count
        flag_index = IS_UNCLAIMED + task_index * CACHE_LINE_WORDS
        if load_acquire(pool, flag_index) and exchange_word(pool, flag_index, 0):
            # The task may belong to a later job than `task_count`, so the job's words are read after the claim.
            # They cannot change now: the caller waits for this task.
            arguments = (pool + 8 * JOB_RECORD, task_index, load_acquire(pool, TASK_COUNT))
            call_address(load_acquire(pool, TASK_FUNCTION), arguments)
            add_atomically(pool, FINISHED_TASK_COUNT, 1)
            if first_claimed == NO_TASK:
                first_claimed = task_index
    return first_claimed


@compiled(nogil=True)
def _run_worker(pool: int, thread_index: int) -> None:
    """A worker prefers the task that it ran last, whose data it has cached. One that gets none soon sleeps."""
    thread_count = load_acquire(pool, THREAD_COUNT)
    job_number = 0
    task_count = 0
    preferred_task = 0
    idle_yields = 0
    is_spare = False
    while not load_acquire(pool, IS_STOPPED):
        if idle_yields >= YIELDS_BEFORE_SLEEP:
            add_atomically(pool, SLEEPER_COUNT, 1)
            while intrinsics.sem_wait(pool + 8 * SEMAPHORE):  # interrupted by a signal
                pass
            idle_yields = 0
        elif load_acquire(pool, JOB_NUMBER) != job_number:
            job_number = load_acquire(pool, JOB_NUMBER)
            if load_acquire(pool, TASK_COUNT) != task_count:
                task_count = load_acquire(pool, TASK_COUNT)
                preferred_task = thread_index * max(task_count, thread_count) // thread_count % task_count
                is_spare = thread_index >= task_count
            awake_count = thread_count - load_acquire(pool, SLEEPER_COUNT)
            if awake_count < task_count:  # wake-ups spread as a binary tree, so the caller pays for only one
                _wake_one_worker(pool)
                _wake_one_worker(pool)
            # Delay only while there are more workers than tasks. Otherwise a worker that was late once would
            # stay late, and the one that took its task would keep running two.
            if is_spare and awake_count > task_count:
                for _ in range(SPARE_WORKER_DELAY_YIELDS):
                    intrinsics.yield_core()
            first_claimed = _run_unclaimed_tasks(pool, preferred_task)
            is_spare = first_claimed == NO_TASK
            if is_spare:
                idle_yields += SPARE_WORKER_DELAY_YIELDS
            else:
                preferred_task = first_claimed
                idle_yields = 0
        else:
            idle_yields += 1
            intrinsics.yield_core()


@compiled()
def _initialize_semaphore(pool: int) -> None:
    intrinsics.sem_init(pool + 8 * SEMAPHORE, 0, 0)


@compiled()
def _stop_workers(pool: int) -> None:
    store_release(pool, IS_STOPPED, 1)
    for _ in range(MAX_THREADS):
        intrinsics.sem_post(pool + 8 * SEMAPHORE)


class ThreadPool:
    """Runs one job at a time. `address` is the `pool` that compiled code passes to `run_job`."""

    def __init__(self, max_threads: int | None = None) -> None:
        self.thread_count = min(len(os.sched_getaffinity(0)), max_threads or MAX_THREADS, MAX_THREADS)
        self._words = allocate_aligned_array((POOL_WORDS,), np.int64)
        self._words[THREAD_COUNT] = self.thread_count
        self._words[MIN_TASK_BYTES] = (
            TASK_BYTES if self.thread_count > FEW_THREADS else FEW_THREADS_TASK_BYTES
        )
        self.address: int = self._words.ctypes.data
        self._run_worker = compile_entry_point(_run_worker, types.int64, types.int64)
        self._stop_workers = compile_entry_point(_stop_workers, types.int64)
        compile_entry_point(_initialize_semaphore, types.int64)(self.address)
        self._threads = [
            threading.Thread(target=self._run_thread, args=(index,), name="persist-worker", daemon=True)
            for index in range(1, self.thread_count)  # the caller of a job is thread 0
        ]
        for thread in self._threads:
            thread.start()

    def _run_thread(self, thread_index: int) -> None:
        """A bound method, so that each thread keeps the pool's words alive."""
        self._run_worker(self.address, thread_index)

    def close(self) -> None:
        self._stop_workers(self.address)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
