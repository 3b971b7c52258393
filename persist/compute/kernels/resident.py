"""The resident kernel. One launch is one lease.

Block 0 is the leader, and the other blocks are the workers. In each block, the first warp obtains the next job
and stores it in shared memory; then all threads execute it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from persist.compute import layout
from persist.compute.kernels.gpu_projection import (
    BANK_REGISTERS_SHAPE,
    PREFETCH_SHAPE,
    REGISTER_ELEMENTS,
    STAGED_COORDINATES,
    Batch,
    BlockGroup,
    Operands,
    RegisterRange,
    align_output_pointer,
    compute_row_start,
    divide_uint32,
    load_bank_registers,
    project_from_registers,
    project_partition,
    project_small_batch,
    publish_position,
)
from persist.compute.kernels.job_queue import wait_for_job
from persist.compute.kernels.leader import NO_BANK_PHASE, JobLimits, LeaderState, Lease, poll_doorbell
from persist.compute.layout import (
    BLOCK_THREADS,
    DISPATCHED_POSITION,
    DOORBELL_INLINE_OFFSET,
    END_LEASE,
    FINISHED_JOB_COUNT,
    INLINE_PARTICLE,
    JOB_COUNT,
    JOB_END_POSITION,
    JOB_SLOT,
    JOB_WORDS,
    LEASE_ENDED,
    LEASE_STARTED,
    LOAD_BANK,
    WARP_SIZE,
)
from persist.gpu.intrinsics import (
    acquire_from_device,
    device_function,
    make_global_pointer,
    read_global_timer_ns,
    store_to_device,
    store_to_host,
)

MAX_SMALL_BATCH_ROWS = 8  # the leader projects up to this many particles from its registers

unpack_bank = device_function(layout.unpack_bank)


@device_function
def get_block_group(is_leader: bool) -> BlockGroup:
    """The leader executes its jobs alone, and the workers share theirs."""
    if is_leader:
        return BlockGroup(0, 1)
    return BlockGroup(cuda.blockIdx.x - 1, cuda.gridDim.x - 1)


@device_function
def compute_job_limits(
    element_count: int, is_bank_in_registers: bool, max_leader_elements: int, max_job_elements: int
) -> JobLimits:
    max_job_rows = max(divide_uint32(max_job_elements, element_count), 1)
    max_leader_rows = max(
        divide_uint32(max_leader_elements, element_count), MAX_SMALL_BATCH_ROWS if is_bank_in_registers else 0
    )
    return JobLimits(is_bank_in_registers or cuda.gridDim.x == 1, max_leader_rows, max_job_rows)


def create_kernel(dtype: str) -> Callable[..., None]:
    """Return the kernel's Python function for `dtype`. `build` lists the indices of its arguments."""
    float_type = np.dtype(dtype).type
    itemsize = np.dtype(dtype).itemsize

    def run_lease(
        slots: Any,
        output_address: int,
        buffer_pitch: int,
        control: int,
        job_queue: int,
        max_leader_elements: int,
        max_job_elements: int,
        lease_number: int,
        lease_ns: int,
    ) -> None:
        job = cuda.shared.array(JOB_WORDS, np.uint32, alignment=16)
        inline_particle = job.view(float_type)
        job_int64 = job.view(np.int64)
        staged = cuda.shared.array(STAGED_COORDINATES, float_type)
        registers = cuda.local.array(BANK_REGISTERS_SHAPE, float_type)
        prefetched = cuda.local.array(PREFETCH_SHAPE, float_type)
        thread = cuda.threadIdx.x
        is_leader = cuda.blockIdx.x == 0
        group = get_block_group(is_leader)

        # The first job of every lease is LOAD_BANK, which sets these.
        bank_address = 0
        element_count = 0
        register_range = RegisterRange(0, 0)
        is_bank_in_registers = False
        limits = JobLimits(False, 0, 0)

        # A lease ends with all queued jobs finished, so worker 0's count is also the leader's.
        job_count = acquire_from_device(job_queue, FINISHED_JOB_COUNT + group.rank)
        position = acquire_from_device(job_queue, DISPATCHED_POSITION) if is_leader else 0
        leader_state = LeaderState(position, job_count, 0, NO_BANK_PHASE)
        lease = Lease(lease_number, read_global_timer_ns() + lease_ns)
        if is_leader and thread == 0:
            store_to_host(control, LEASE_STARTED, lease_number)
        cuda.syncthreads()

        while True:
            # Obtain the next job.
            if thread < WARP_SIZE:
                if is_leader:
                    word, leader_state = poll_doorbell(control, job_queue, leader_state, limits, lease)
                else:
                    job_count += 1
                    word = wait_for_job(job_queue, job_count)
                if thread < JOB_WORDS:
                    job[thread] = word
            cuda.syncthreads()

            # Execute it.
            slot: Any = np.int64(job[JOB_SLOT])
            count: Any = np.int64(job[JOB_COUNT])
            start = compute_row_start(
                slot, np.int64(np.uint32(element_count)), np.int64(np.uint32(buffer_pitch))
            )
            inline_offset = job_int64[DOORBELL_INLINE_OFFSET // 2] if itemsize == 4 else 0
            if count == INLINE_PARTICLE and is_bank_in_registers:
                output = make_global_pointer(output_address + inline_offset, slots)
                project_from_registers(output, start, register_range, registers, inline_particle)
            elif count == END_LEASE:
                break
            elif count == LOAD_BANK:
                bank_address, element_count = unpack_bank(job_int64[0])
                bank = make_global_pointer(bank_address, slots)
                register_range = load_bank_registers(bank, element_count, group, registers)
                is_bank_in_registers = element_count <= REGISTER_ELEMENTS * BLOCK_THREADS * group.size
                limits = compute_job_limits(
                    element_count, is_bank_in_registers, max_leader_elements, max_job_elements
                )
            else:
                target_address = output_address + (
                    inline_offset if count == INLINE_PARTICLE else job_int64[0]
                )
                target, start = align_output_pointer(target_address, start, slots, itemsize)
                operands = Operands(slots, make_global_pointer(bank_address, slots), target, element_count)
                batch = Batch(slot, count, start)
                if count <= MAX_SMALL_BATCH_ROWS and is_bank_in_registers and is_leader:
                    project_small_batch(operands, batch, register_range, registers, staged)
                else:
                    if count == INLINE_PARTICLE and thread < 3:
                        staged[thread] = inline_particle[thread]
                    project_partition(operands, batch, group, staged, prefetched)

            # Report it as finished.
            cuda.syncthreads()  # every thread's projections are stored before the release below
            if thread == 0:
                if count != LOAD_BANK:
                    publish_position(control, cuda.blockIdx.x, job_int64[JOB_END_POSITION // 2])
                if not is_leader:
                    store_to_device(job_queue, FINISHED_JOB_COUNT + group.rank, job_count)
            cuda.syncwarp()  # the first warp must not store or queue the next job before that

        # Save the state for the next lease.
        if thread == 0:
            if is_leader:
                store_to_device(job_queue, DISPATCHED_POSITION, leader_state.position)
                store_to_host(control, LEASE_ENDED, lease_number)
            else:
                store_to_device(job_queue, FINISHED_JOB_COUNT + group.rank, job_count)

    return run_lease
