"""A module outside the pool can define its own kind of job."""

import contextlib
from typing import NamedTuple

import numpy as np
import pytest

from persist.compute import thread_pool
from persist.jit.compiler import compiled
from persist.jit.intrinsics import add_atomically, load_record


class IncrementJob(NamedTuple):
    address: int
    item_count: int
    increment: int


@compiled(by_address=True)
def run_increment_task(job_address, task_index, task_count):
    job = load_record(job_address, IncrementJob)
    start, stop = thread_pool.get_task_range(job.item_count, task_index, task_count)
    for index in range(start, stop):
        add_atomically(job.address, index, job.increment)
    add_atomically(job.address, job.item_count, 1)  # counts the tasks
    return 0


@compiled(nogil=True)
def increment(pool, task_function, address, item_count, amount, cost_bytes):
    thread_pool.run_job(pool, task_function, IncrementJob(address, item_count, amount), cost_bytes)


@pytest.mark.parametrize(
    ("cost_bytes", "task_count"), [(0, 1), (3 * thread_pool.TASK_BYTES, 3), (1 << 30, 8)]
)
def test_custom_job_processes_each_item_once(monkeypatch, cost_bytes, task_count):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(4))
    task_function = thread_pool.compile_task(run_increment_task)
    values = np.zeros(1002, np.int64)
    with contextlib.closing(thread_pool.ThreadPool()) as pool:
        for amount in range(1, 21):
            increment(pool.address, task_function, values.ctypes.data, 1001, amount, cost_bytes)
    assert values.tolist() == [210] * 1001 + [20 * task_count]
