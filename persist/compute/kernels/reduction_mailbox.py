"""How a job reaches the blocks of the resident reduction kernel. A block's first warp does it, lane k word k."""

from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from persist.compute.kernels.gpu_collectives import ALL_LANES, get_lane
from persist.compute.layout import DOORBELL, LOW_32_BITS, STOP_LEASE
from persist.compute.reductions.layout import (
    IS_INLINE,
    IS_RELAYED,
    JOB_SHAPE,
    JOB_WORDS,
    LAST_JOB_TAG,
    LEASE_END,
    RELAYED_JOB,
)
from persist.gpu.intrinsics import (
    acquire_from_device,
    acquire_from_host,
    device_function,
    fence_for_device,
    read_global_timer_ns,
    store_to_device,
)

JOB_LANES = (1 << JOB_WORDS) - 1
POLLS_PER_STOP_CHECK = 16  # reading a second line slows a poll a little


class Lease(NamedTuple):
    control: int
    relay: int
    number: int
    deadline_ns: int


@device_function
def get_tag(word: int) -> Any:
    return np.int32(word >> 32)


@device_function
def is_new_job(word: int, last_tag: Any) -> bool:
    """Whether the job's words all have one tag, which is not the last job's."""
    tag = cuda.shfl_sync(ALL_LANES, get_tag(word), 0)
    agreeing_lanes = np.uint32(cuda.ballot_sync(ALL_LANES, get_tag(word) == tag))
    return bool((agreeing_lanes & JOB_LANES == JOB_LANES) & (tag != last_tag))


@device_function
def load_last_tag(lease: Lease) -> Any:
    """Return the tag of the last job that this block could have received in an earlier lease."""
    index = LAST_JOB_TAG if cuda.blockIdx.x == 0 else LEASE_END + (lease.number - 1 & 1)
    return np.int32(acquire_from_device(lease.relay, index))


@device_function
def end_lease(lease: Lease, last_tag: Any) -> None:
    """Tell the other blocks to end once they have seen the last relayed job. Lane 0 wrote its first word."""
    if get_lane() == 0:
        last_relayed_tag = acquire_from_device(lease.relay, RELAYED_JOB) >> 32 & LOW_32_BITS
        store_to_device(lease.relay, LAST_JOB_TAG, last_tag)
        store_to_device(lease.relay, LEASE_END + (lease.number & 1), lease.number << 32 | last_relayed_tag)


@device_function
def poll_doorbell(lease: Lease, last_tag: Any) -> int:
    """Return this lane's word of the next job, once it is relayed if it needs to be; or 0 at the lease's end."""
    lane = get_lane()
    poll_count = 0
    while True:
        poll_count += 1
        is_over = read_global_timer_ns() > lease.deadline_ns
        reads_stop = (lane >= JOB_WORDS) & (poll_count & POLLS_PER_STOP_CHECK - 1 == 1)
        # This acquire pairs with the releases in mailbox.submit_job.
        word = acquire_from_host(
            lease.control, STOP_LEASE if reads_stop else DOORBELL + (lane & JOB_WORDS - 1)
        )
        if cuda.any_sync(ALL_LANES, is_over | (reads_stop & (word >= lease.number))):
            end_lease(lease, last_tag)
            return 0
        if is_new_job(word, last_tag):
            shape = cuda.shfl_sync(ALL_LANES, np.int32(word), JOB_SHAPE)
            if shape & IS_RELAYED:
                if not shape & IS_INLINE:
                    fence_for_device()  # the other blocks will read particles that only this warp has acquired
                if lane < JOB_WORDS:
                    store_to_device(lease.relay, RELAYED_JOB + lane, word)
            return word


@device_function
def poll_relay(lease: Lease, last_tag: Any) -> int:
    """The same for the other blocks. One that has no part in a job may miss it, since jobs are independent.

    The leader ends every lease, so this wait is bounded.
    """
    lane = get_lane()
    index = RELAYED_JOB + lane if lane < JOB_WORDS else LEASE_END + (lease.number & 1)
    while True:
        word = acquire_from_device(lease.relay, index)
        if is_new_job(word, last_tag):
            return word
        is_over = (get_tag(word) == np.int32(lease.number)) & (np.int32(word) == last_tag)
        if cuda.any_sync(ALL_LANES, (lane >= JOB_WORDS) & is_over):
            return 0
