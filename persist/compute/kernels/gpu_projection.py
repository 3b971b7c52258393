"""Device functions that compute and store projections, shared by both kernels.

An *element* is one coordinate of one projection: a row of 3M elements belongs to each particle. `compute.bank`
describes the three columns that hold each element's coefficients. The casts to 32 bits select cheaper
instructions; `MAX_BUFFER_BYTES` keeps every index within 31 bits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from persist.compute import layout
from persist.compute.layout import (
    BLOCK_THREADS,
    CACHE_LINE_WORDS,
    COMPLETED_POSITION,
    DEVICE_ALIGNMENT_BYTES,
    INLINE_PARTICLE,
    WARP_SIZE,
)
from persist.gpu.intrinsics import (
    device_function,
    fence_for_host,
    fma,
    load_slot,
    make_global_pointer,
    store_if,
    store_to_host,
)

# A block stages this many particles in shared memory at a time, each thread loading one coordinate.
STAGED_PARTICLES = BLOCK_THREADS // 3 // WARP_SIZE * WARP_SIZE
STAGED_COORDINATES = 3 * STAGED_PARTICLES
# Each thread keeps the coefficients of this many elements in registers, so a block holds 1,024 matrices.
REGISTER_ELEMENTS = 3 * 1024 // BLOCK_THREADS
BANK_REGISTERS_SHAPE = (REGISTER_ELEMENTS, 3)
# When the bank is read from device memory, each thread has the loads for this many elements in flight.
PREFETCH_ELEMENTS = 4
PREFETCH_SHAPE = (PREFETCH_ELEMENTS, 3)

compute_column_pitch = device_function(layout.compute_column_pitch)
compute_row_start: Callable[..., int] = device_function(layout.compute_row_start)


class Operands(NamedTuple):
    """Pointers to a job's inputs and output, and the length of a row."""

    slots: Any
    bank: Any
    output: Any
    element_count: int


class Batch(NamedTuple):
    """Particles in consecutive slots."""

    first_slot: int
    particle_count: int  # or INLINE_PARTICLE
    output_start: int  # the index in `Operands.output` of the first particle's row


class BlockGroup(NamedTuple):
    """The blocks that share a job."""

    rank: int  # of this block
    size: int


class RegisterRange(NamedTuple):
    """The elements in a thread's registers: `first_element`, and those at multiples of BLOCK_THREADS after it."""

    first_element: int
    remaining_count: int  # elements from `first_element` to the end of the block's partition


class OutputRange(NamedTuple):
    """Output indices that are computed from one set of staged particles."""

    row_start: int  # of the first staged particle
    start: int
    end: int


class ThreadStride(NamedTuple):
    """BLOCK_THREADS output indices, expressed as whole rows plus elements."""

    particle_step: int
    element_step: int
    element_count: int


@device_function
def compute_element(a: Any, b: Any, c: Any, x: Any, y: Any, t: Any) -> Any:
    """Every backend uses this order of operations, and therefore rounds identically."""
    return fma(c, t, fma(b, y, a * x))


@device_function
def divide_uint32(dividend: int, divisor: int) -> int:
    """A signed 64-bit division costs ten times as much."""
    return int(np.int64(np.uint32(dividend) // np.uint32(divisor)))


@device_function
def compute_partition_size(element_count: int, block_count: int) -> int:
    """Return the elements for each block, rounded up to whole warps."""
    return divide_uint32(element_count + block_count * WARP_SIZE - 1, block_count * WARP_SIZE) * WARP_SIZE


@device_function
def align_output_pointer(address: int, index: int, like: Any, itemsize: int) -> tuple[Any, int]:
    """Return element `index` at `address` as an aligned pointer of the type of `like`, and an index from it.

    Indices that are multiples of WARP_SIZE then start a cache line.
    """
    aligned = make_global_pointer(address & -DEVICE_ALIGNMENT_BYTES, like)
    return aligned, index + (address & DEVICE_ALIGNMENT_BYTES - 1) // itemsize


@device_function
def load_coefficients(bank: Any, element_count: int, element: int, registers: Any, row: int) -> None:
    for column in range(3):
        registers[row, column] = bank[np.uint32(column * compute_column_pitch(element_count) + element)]


@device_function
def load_bank_registers(bank: Any, element_count: int, group: BlockGroup, registers: Any) -> RegisterRange:
    """Load this thread's coefficients from the block's partition of the bank."""
    partition_size = compute_partition_size(element_count, group.size)
    first_element = group.rank * partition_size + cuda.threadIdx.x
    for row in range(REGISTER_ELEMENTS):
        element = min(first_element + row * BLOCK_THREADS, element_count - 1)
        load_coefficients(bank, element_count, element, registers, row)
    partition_end = min((group.rank + 1) * partition_size, element_count)
    return RegisterRange(first_element, partition_end - first_element)


@device_function
def project_from_registers(
    output: Any, row_start: int, register_range: RegisterRange, registers: Any, particle: Any
) -> None:
    """Project one particle, with no load from global memory and no branch."""
    x, y, t = particle[0], particle[1], particle[2]
    for row in range(REGISTER_ELEMENTS):
        value = compute_element(registers[row, 0], registers[row, 1], registers[row, 2], x, y, t)
        is_in_range = np.int32(register_range.remaining_count) > np.int32(row * BLOCK_THREADS)
        store_if(is_in_range, output, row_start + register_range.first_element + row * BLOCK_THREADS, value)


@device_function
def project_small_batch(
    operands: Operands, batch: Batch, register_range: RegisterRange, registers: Any, staged: Any
) -> None:
    """Project a few particles from the registers, which avoids the divisions and the loads of the bank."""
    if cuda.threadIdx.x < 3 * batch.particle_count:
        staged[cuda.threadIdx.x] = load_slot(operands.slots, 3 * batch.first_slot + cuda.threadIdx.x)
    cuda.syncthreads()
    if register_range.remaining_count > 0:
        for index in range(batch.particle_count):
            particle = staged[3 * index], staged[3 * index + 1], staged[3 * index + 2]
            row_start = batch.output_start + index * operands.element_count
            project_from_registers(operands.output, row_start, register_range, registers, particle)


@device_function
def advance_indices(particle: int, element: int, stride: ThreadStride) -> tuple[Any, Any]:
    """Return the particle and element indices that are BLOCK_THREADS further on, without a division."""
    carry = np.int32(element + stride.element_step) >= np.int32(stride.element_count)
    next_particle = np.int32(particle + stride.particle_step + carry)
    next_element = np.int32(element + stride.element_step - (stride.element_count if carry else 0))
    return next_particle, next_element


@device_function
def prefetch_coefficients(bank: Any, element: int, stride: ThreadStride, prefetched: Any) -> None:
    for row in range(PREFETCH_ELEMENTS):
        load_coefficients(bank, stride.element_count, element, prefetched, row)
        _, element = advance_indices(0, element, stride)


@device_function
def project_staged(operands: Operands, output_range: OutputRange, staged: Any, prefetched: Any) -> None:
    """Compute `output_range` from the particles in `staged`.

    Every thread of the block must call this: it contains the barrier between writing and reading `staged`.
    """
    element_count = operands.element_count
    row_start, start, end = output_range
    particle_step = divide_uint32(BLOCK_THREADS, element_count)
    stride = ThreadStride(particle_step, BLOCK_THREADS - particle_step * element_count, element_count)
    index = (start & -WARP_SIZE) + cuda.threadIdx.x
    # `index` can be up to a warp before `row_start`, so the dividend is biased to stay positive.
    particle = divide_uint32(index - row_start + WARP_SIZE * element_count, element_count) - WARP_SIZE
    element = index - row_start - particle * element_count
    prefetch_coefficients(operands.bank, element, stride, prefetched)  # overlaps the particles' bus transfer
    cuda.syncthreads()
    while index < end:
        for row in range(PREFETCH_ELEMENTS):
            if start <= index < end:
                offset = np.uint32(3 * particle)
                x, y, t = staged[offset], staged[np.uint32(offset + 1)], staged[np.uint32(offset + 2)]
                value = compute_element(prefetched[row, 0], prefetched[row, 1], prefetched[row, 2], x, y, t)
                operands.output[np.uint32(index)] = value
            index += BLOCK_THREADS
            particle, element = advance_indices(particle, element, stride)
        if index < end:
            prefetch_coefficients(operands.bank, element, stride, prefetched)


@device_function
def project_partition(
    operands: Operands, batch: Batch, group: BlockGroup, staged: Any, prefetched: Any
) -> None:
    """Compute this block's contiguous part of a batch's output. An INLINE_PARTICLE must already be in `staged`."""
    element_count = operands.element_count
    batch_start = batch.output_start
    thread = cuda.threadIdx.x
    particle_count = 1 if batch.particle_count == INLINE_PARTICLE else batch.particle_count
    batch_end = batch_start + particle_count * element_count
    # Partitions, and the warps in them, start on multiples of WARP_SIZE: the bus is fastest with whole lines.
    aligned_start = batch_start & -WARP_SIZE
    partition_size = compute_partition_size(batch_end - aligned_start, group.size)
    start = max(aligned_start + group.rank * partition_size, batch_start)
    stop = min(aligned_start + (group.rank + 1) * partition_size, batch_end)
    first_particle = divide_uint32(start - batch_start, element_count)
    # A thread loads one coordinate of one staged particle, provided that this particle's row starts before `stop`.
    is_loader = batch.particle_count != INLINE_PARTICLE and thread < STAGED_COORDINATES
    load_limit = stop - batch_start - divide_uint32(thread, 3) * element_count
    if is_loader and start < stop and first_particle * element_count < load_limit:
        coordinate = load_slot(operands.slots, 3 * (batch.first_slot + first_particle) + thread)
    while True:  # a barrier in a loop's condition would be duplicated, and deadlock
        if start >= stop:
            break
        if is_loader:
            staged[thread] = coordinate
        row_start = batch_start + first_particle * element_count
        # End on a line boundary: a partial write makes the host read the line first.
        end = min(stop, row_start + STAGED_PARTICLES * element_count & -WARP_SIZE)
        if end < stop:
            first_particle = divide_uint32(end - batch_start, element_count)
            if is_loader and first_particle * element_count < load_limit:  # overlaps the projection below
                coordinate = load_slot(operands.slots, 3 * (batch.first_slot + first_particle) + thread)
        project_staged(operands, OutputRange(row_start, start, end), staged, prefetched)
        cuda.syncthreads()  # before `staged` is overwritten, or the job is published
        start = end


@device_function
def publish_position(control: int, line: int, position: int) -> None:
    """Report `position` as completed. One thread calls this, after a barrier that follows all output stores."""
    fence_for_host()  # makes the store a release, which pairs with the acquire in `ring.is_projected`
    store_to_host(control, COMPLETED_POSITION + line * CACHE_LINE_WORDS, position)
