"""Passes jobs from the leader to the workers. A block's first warp calls these, with word k of a job in lane k.

Jobs are numbered from 1, and each word is tagged with its job's number.
"""

from typing import Any

import numpy as np
from numba import cuda

from persist.compute.layout import (
    FINISHED_JOB_COUNT,
    JOB_COUNT,
    JOB_END_POSITION,
    JOB_QUEUE_DEPTH,
    JOB_SLOT,
    JOB_WORDS,
    QUEUED_JOB_PITCH,
    QUEUED_JOBS,
)
from persist.gpu.intrinsics import acquire_from_device, device_function, store_to_device

ALL_LANES = 0xFFFF_FFFF


@device_function
def ballot_lanes(condition: bool) -> int:
    """Return the mask of the lanes in which `condition` is true."""
    return int(np.uint32(cuda.ballot_sync(ALL_LANES, condition)))


@device_function
def read_lane_payload(word: int, lane: int) -> int:
    """Return the low 32 bits of another lane's `word`, sign-extended."""
    return int(cuda.shfl_sync(ALL_LANES, np.int32(word), lane))


@device_function
def has_tag(word: int, tag: int) -> bool:
    return bool(np.int32(word >> 32) == np.int32(tag))


@device_function
def make_job_word(payload: int, slot: int, count: int, end_position: int) -> Any:
    """Return this lane's word of a job. Lanes below JOB_SLOT keep their `payload`."""
    lane = cuda.threadIdx.x
    word = slot if lane == JOB_SLOT else payload
    word = count if lane == JOB_COUNT else word
    word = end_position if lane == JOB_END_POSITION else word
    return np.uint32(end_position >> 32 if lane == JOB_END_POSITION + 1 else word)


@device_function
def get_queue_index(job_number: int) -> int:
    """Return the index in the job queue of this lane's word of a job."""
    entry = job_number & JOB_QUEUE_DEPTH - 1
    return int(QUEUED_JOBS + entry * QUEUED_JOB_PITCH + min(cuda.threadIdx.x, JOB_WORDS - 1))


@device_function
def enqueue_job(job_queue: int, job_number: int, word: int) -> None:
    if cuda.threadIdx.x < JOB_WORDS:
        store_to_device(job_queue, get_queue_index(job_number), job_number << 32 | word)


@device_function
def wait_for_job(job_queue: int, job_number: int) -> Any:
    """Return this lane's word of a job. The wait is bounded, because the leader ends every lease with a job."""
    while True:
        word = acquire_from_device(job_queue, get_queue_index(job_number))
        if ballot_lanes(has_tag(word, job_number)) == ALL_LANES:
            return np.uint32(word)


@device_function
def count_unfinished_jobs(job_queue: int, job_count: int) -> int:
    """Return how many of the `job_count` queued jobs the slowest worker has not finished: 0, 1 or 2."""
    worker = min(cuda.threadIdx.x, cuda.gridDim.x - 2)
    lag = job_count - acquire_from_device(job_queue, FINISHED_JOB_COUNT + worker)
    return int(ballot_lanes(lag > 0) != 0) + int(ballot_lanes(lag > 1) != 0)


@device_function
def wait_for_workers(job_queue: int, job_count: int) -> None:
    while count_unfinished_jobs(job_queue, job_count):
        pass
