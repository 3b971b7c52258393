"""The only warp that polls the host. It returns small jobs to its own block, and queues large ones for the workers."""

from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from persist.compute import layout
from persist.compute.kernels.gpu_projection import divide_uint32
from persist.compute.kernels.job_queue import (
    ballot_lanes,
    count_unfinished_jobs,
    enqueue_job,
    has_tag,
    make_job_word,
    read_lane_payload,
    wait_for_workers,
)
from persist.compute.layout import (
    BANK_DESCRIPTOR,
    BANK_PHASE_BIT,
    CACHE_LINE_WORDS,
    DOORBELL,
    DOORBELL_FLAGS,
    DOORBELL_NEWEST_SLOT,
    END_LEASE,
    HAS_OUTPUT_OFFSET,
    INLINE_PARTICLE,
    JOB_QUEUE_DEPTH,
    LOAD_BANK,
    LOW_32_BITS,
    STOP_LEASE,
    SlotRun,
)
from persist.gpu.intrinsics import (
    acquire_from_host,
    device_function,
    fence_for_device,
    read_clock_cycles,
    read_global_timer_ns,
)
from persist.limits import BUFFER_SHIFT

DOORBELL_LANES = (1 << CACHE_LINE_WORDS) - 1
POLL_PERIOD_CYCLES = 2560  # one bus round trip, or slightly more
# With this ratio, one timed poll in 33 comes too early. Fewer would raise the median latency, and more the p99.
DELAY_INCREASE_CYCLES = 64
DELAY_DECREASE_CYCLES = 2
MAX_TIMED_POLLS = 5  # a particle that arrives after more empty polls is not a reply to the last result
NO_BANK_PHASE = 1  # differs from both phases, so that every lease starts by loading the bank

find_oldest_run = device_function(layout.find_oldest_run)


class LeaderState(NamedTuple):
    """What the leader's warp keeps between jobs."""

    position: int  # every particle before it has been dispatched
    job_count: int  # jobs queued for the workers
    poll_delay_cycles: int
    bank_phase: int  # of the loaded bank


class JobLimits(NamedTuple):
    """How the leader sizes and assigns jobs for the loaded bank."""

    keeps_single_particle: bool
    max_leader_rows: int  # a larger job goes to the workers
    max_job_rows: int


class Lease(NamedTuple):
    number: int
    deadline_ns: int


@device_function
def broadcast_bank(control: int, job_queue: int, job_number: int) -> Any:
    """Queue a LOAD_BANK job, wait for the workers to finish it, and return this lane's word of it."""
    descriptor = acquire_from_host(control, BANK_DESCRIPTOR)  # pairs with the release in `ring.publish_bank`
    # Lanes can load different values while the host changes the bank, so both halves come from one lane: the
    # one that acquired the phase bit, whose descriptor is therefore at least as recent as that bit.
    low_half = read_lane_payload(descriptor, DOORBELL_FLAGS)
    high_half = read_lane_payload(descriptor >> 32, DOORBELL_FLAGS)
    job_word = make_job_word(high_half if cuda.threadIdx.x & 1 else low_half, 0, LOAD_BANK, 0)
    fence_for_device()  # the workers will read a bank that only this warp has acquired
    enqueue_job(job_queue, job_number, job_word)
    if cuda.gridDim.x > 1:
        wait_for_workers(job_queue, job_number)
    return job_word


@device_function
def decode_pending_run(word: int, position: int) -> SlotRun:
    """Return the oldest run of slots that the doorbell announces. It is empty if the doorbell's tags differ."""
    head_tag = read_lane_payload(word >> 32, 0)
    if ballot_lanes(has_tag(word, head_tag)) & DOORBELL_LANES != DOORBELL_LANES:
        return SlotRun(0, 0)
    pending_count = head_tag - position & LOW_32_BITS
    newest_slot = read_lane_payload(word, DOORBELL_NEWEST_SLOT)
    previous_end_slot = read_lane_payload(word, DOORBELL_FLAGS) & BANK_PHASE_BIT - 1
    return find_oldest_run(pending_count, newest_slot, previous_end_slot)


@device_function
def decode_output_offset(word: int, slot: int) -> int:
    """Return the output offset of the buffer of `slot`: the low half in lane 0, and the high half in lane 1."""
    half = read_lane_payload(word, 2 * (slot >> BUFFER_SHIFT) + (cuda.threadIdx.x & 1))
    return half if read_lane_payload(word, DOORBELL_FLAGS) & HAS_OUTPUT_OFFSET else 0


@device_function
def delay_first_poll(poll_delay_cycles: int) -> None:
    """Shift the polls by less than their period, so that one of them comes `poll_delay_cycles` from now.

    A synchronous caller often submits its next particle a constant time after each result. A poll that just
    misses that particle costs a whole bus round trip. Overlapping the polls does not help, because the fence
    after a job waits for every read in flight.
    """
    whole_periods = divide_uint32(poll_delay_cycles, POLL_PERIOD_CYCLES)
    deadline_cycles = read_clock_cycles() + (poll_delay_cycles - whole_periods * POLL_PERIOD_CYCLES)
    while read_clock_cycles() < deadline_cycles:
        pass


@device_function
def update_poll_delay(poll_delay_cycles: int, empty_polls: int) -> int:
    """Increase the delay if the timed poll came too early. Otherwise it decays, to zero for irregular arrivals."""
    if poll_delay_cycles < empty_polls * POLL_PERIOD_CYCLES and empty_polls <= MAX_TIMED_POLLS:
        return poll_delay_cycles + DELAY_INCREASE_CYCLES
    return max(poll_delay_cycles - DELAY_DECREASE_CYCLES, 0)


@device_function
def poll_doorbell(
    control: int, job_queue: int, state: LeaderState, limits: JobLimits, lease: Lease
) -> tuple[Any, LeaderState]:
    """Poll and queue jobs until one is for the leader's block. Returns this lane's word of it, and the new state."""
    position, job_count, poll_delay_cycles, bank_phase = state
    lane = cuda.threadIdx.x
    unfinished_jobs = 0
    empty_polls = 0
    flag_mask = BANK_PHASE_BIT | HAS_OUTPUT_OFFSET if lane == DOORBELL_FLAGS else 0
    delay_first_poll(poll_delay_cycles)
    while True:
        if unfinished_jobs:
            unfinished_jobs = count_unfinished_jobs(job_queue, job_count)
            if unfinished_jobs == JOB_QUEUE_DEPTH:
                continue
        is_expired = read_global_timer_ns() > lease.deadline_ns
        # Reading a second cache line slows the poll, so the spare lanes read STOP_LEASE only when idle.
        reads_stop = lane >= CACHE_LINE_WORDS and empty_polls > MAX_TIMED_POLLS
        # This acquire pairs with the releases in `ring.ring_doorbell`.
        word = acquire_from_host(
            control, STOP_LEASE if reads_stop else DOORBELL + (lane & CACHE_LINE_WORDS - 1)
        )
        has_default_flags = np.int32(word & flag_mask) == np.int32(bank_phase if flag_mask else 0)
        is_next_particle = has_tag(word, position + 1) & has_default_flags & (not is_expired)
        if ballot_lanes(is_next_particle) & DOORBELL_LANES == DOORBELL_LANES:
            # The latency-critical case, a single particle: the doorbell's words become the job's.
            count = 1
            is_for_leader = limits.keeps_single_particle
            is_synchronous = True
            job_word = make_job_word(word, word, INLINE_PARTICLE, position + 1)
        elif ballot_lanes(is_expired or (reads_stop and word >= lease.number)):
            enqueue_job(job_queue, job_count + 1, END_LEASE)
            return np.uint32(END_LEASE), LeaderState(position, job_count + 1, poll_delay_cycles, bank_phase)
        elif bank_phase != NO_BANK_PHASE and ballot_lanes(has_tag(word, position)) & DOORBELL_LANES:
            empty_polls += 1
            continue
        elif read_lane_payload(word, DOORBELL_FLAGS) & BANK_PHASE_BIT != bank_phase:
            bank_phase = read_lane_payload(word, DOORBELL_FLAGS) & BANK_PHASE_BIT
            bank_word = broadcast_bank(control, job_queue, job_count + 1)
            return bank_word, LeaderState(position, job_count + 1, poll_delay_cycles, bank_phase)
        else:
            slot, count = decode_pending_run(word, position)
            if count == 0:
                continue
            count = min(count, limits.max_job_rows)
            job_word = make_job_word(decode_output_offset(word, slot), slot, count, position + count)
            is_for_leader = count <= limits.max_leader_rows
            is_synchronous = 4 * count <= limits.max_job_rows  # a small job implies that there is no backlog
            if unfinished_jobs or not is_for_leader:
                fence_for_device()  # the workers will read slots that only this warp has acquired
        position += count
        # The leader must not publish a later position while the workers still compute an earlier one.
        if is_for_leader and not unfinished_jobs:
            poll_delay_cycles = update_poll_delay(poll_delay_cycles, empty_polls)
            return job_word, LeaderState(position, job_count, poll_delay_cycles, bank_phase)
        job_count += 1
        enqueue_job(job_queue, job_count, job_word)
        poll_delay_cycles = update_poll_delay(poll_delay_cycles, empty_polls)
        empty_polls = 0
        unfinished_jobs += 1
        if is_synchronous:  # the caller probably submits nothing more until it has this result
            wait_for_workers(job_queue, job_count)
            unfinished_jobs = 0
            delay_first_poll(poll_delay_cycles)
