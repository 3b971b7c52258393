"""Injects the faults of failing hardware into a running backend."""

import time

import numpy as np

from persist.compute import layout
from persist.errors import BackendError


def break_kernel(projector, fault):
    """Make the kernel "dead" or "stuck". Returns the time from which the next lease has the fault."""
    backend = projector.backend
    if backend.name == "cpu":
        backend.check_health = _raise_kernel_died
        return time.monotonic()
    from persist.compute.kernels import build

    arguments = backend._launcher.arguments
    if fault == "dead":
        arguments[build.ARG_OUTPUT] = 8  # an illegal address
    else:
        # A worker that expects other job numbers than the leader's waits forever.
        job_queue = np.zeros(layout.JOB_QUEUE_WORDS, np.int64)
        job_queue[layout.DISPATCHED_POSITION] = projector.ring.head_position
        job_queue[layout.FINISHED_JOB_COUNT + 1] = -1000
        address = backend._gpu.allocate(job_queue.nbytes)
        backend._gpu.upload(address, job_queue)
        arguments[build.ARG_JOB_QUEUE] = address
    queued_lease_count = backend.launch_count
    while projector.ring.read_word(layout.LEASE_ENDED) < queued_lease_count:
        time.sleep(0.001)
    return time.monotonic()


def _raise_kernel_died():
    raise BackendError("the GPU kernel died with CUDA_ERROR_ILLEGAL_ADDRESS")
