"""Projections and copies on the CPU, for compiled callers. `control` is the address of a ring's control words."""

from typing import NamedTuple

from persist.array_types import Array
from persist.compute import layout, thread_pool
from persist.compute.kernels import cpu_projection
from persist.compute.layout import CPU_PROJECTION_COUNT, THREAD_POOL_ADDRESS
from persist.jit.compiler import compiled
from persist.jit.intrinsics import copy_bytes, load_acquire, load_record, store_release

MIN_PARTICLE_COST_BYTES = 64  # however short its row, a particle takes as long as copying this many bytes
BANK_ROWS = 3  # a bank is as large as this many rows of output
MIN_TASK_PARTICLES = 8  # with fewer, tasks divide the bank instead of the particles
ELEMENT_ALIGNMENT = 16  # of a task's share of the bank: a cache line of float32
FORWARD, BACKWARD, NONTEMPORAL = range(3)


class ProjectionJob(NamedTuple):
    bank_address: int
    element_count: int
    source_address: int
    target_address: int
    particle_count: int
    itemsize: int
    mode: int  # FORWARD, BACKWARD or NONTEMPORAL


class CopyJob(NamedTuple):
    target_address: int
    source_address: int
    size_bytes: int


@compiled(by_address=True)
def run_projection_task(job_address: int, task_index: int, task_count: int) -> int:
    job = load_record(job_address, ProjectionJob)
    first_particle = 0
    end_particle = job.particle_count
    first_element = 0
    end_element = job.element_count
    if job.particle_count >= MIN_TASK_PARTICLES * task_count:
        first_particle, end_particle = thread_pool.get_task_range(job.particle_count, task_index, task_count)
    else:  # reading the bank costs more than writing the output, so each task reads only its share
        first_element, end_element = thread_pool.get_task_range(job.element_count, task_index, task_count)
        first_element &= -ELEMENT_ALIGNMENT
        if task_index + 1 < task_count:
            end_element &= -ELEMENT_ALIGNMENT
    operands = cpu_projection.Operands(
        job.bank_address,
        job.element_count,
        job.source_address + 3 * first_particle * job.itemsize,
        job.target_address + first_particle * job.element_count * job.itemsize,
        end_particle - first_particle,
        job.element_count,
    )
    if job.mode == NONTEMPORAL:
        cpu_projection.project_nontemporal(operands, first_element, end_element, job.itemsize)
    else:
        cpu_projection.project(operands, first_element, end_element, job.itemsize, job.mode == BACKWARD)
    return 0


@compiled(by_address=True)
def run_copy_task(job_address: int, task_index: int, task_count: int) -> int:
    job = load_record(job_address, CopyJob)
    start, stop = thread_pool.get_task_range(job.size_bytes, task_index, task_count)
    copy_bytes(job.target_address + start, job.source_address + start, stop - start)
    return 0


@compiled(inline=True)
def _select_mode(control: int) -> int:
    """A cache evicts its oldest lines, so a bank that does not quite fit is read in alternating directions."""
    if load_acquire(control, layout.USE_NONTEMPORAL_STORES):
        return NONTEMPORAL
    projection_count = load_acquire(control, CPU_PROJECTION_COUNT) + 1
    store_release(control, CPU_PROJECTION_COUNT, projection_count)
    return BACKWARD if projection_count & 1 else FORWARD


@compiled(inline=True)
def project_particles(
    control: int,
    bank_address: int,
    element_count: int,
    source_address: int,
    target_address: int,
    count: int,
    itemsize: int,
    use_pool: bool,
) -> None:
    """Project `count` contiguous particles to contiguous rows. Without `use_pool`, only the caller works."""
    task_function = load_acquire(control, layout.PROJECTION_TASK_ADDRESS)
    mode = _select_mode(control)
    job = ProjectionJob(bank_address, element_count, source_address, target_address, count, itemsize, mode)
    if use_pool:
        cost_bytes = (count + BANK_ROWS) * max(element_count * itemsize, MIN_PARTICLE_COST_BYTES)
        thread_pool.run_job(load_acquire(control, THREAD_POOL_ADDRESS), task_function, job, cost_bytes)
    else:
        thread_pool.run_job_on_caller(task_function, job)


@compiled(inline=True)
def project_with_active_bank(
    control: int, source_address: int, target_address: int, count: int, itemsize: int
) -> None:
    bank_address = load_acquire(control, layout.BANK_ADDRESS)
    element_count = load_acquire(control, layout.ROW_ELEMENTS)
    project_particles(
        control, bank_address, element_count, source_address, target_address, count, itemsize, True
    )


@compiled(inline=True)
def copy_in_parallel(control: int, target_address: int, source_address: int, size_bytes: int) -> None:
    task_function = load_acquire(control, layout.COPY_TASK_ADDRESS)
    job = CopyJob(target_address, source_address, size_bytes)
    thread_pool.run_job(load_acquire(control, THREAD_POOL_ADDRESS), task_function, job, size_bytes)


@compiled(nogil=True)
def copy_array(control: int, target: Array, source: Array) -> None:
    """Copy between contiguous arrays of equal size."""
    copy_in_parallel(control, int(target.ctypes.data), int(source.ctypes.data), source.nbytes)


@compiled(nogil=True)
def copy_memory(control: int, target_address: int, source_address: int, size_bytes: int) -> None:
    """`copy_in_parallel`, without the GIL."""
    copy_in_parallel(control, target_address, source_address, size_bytes)
