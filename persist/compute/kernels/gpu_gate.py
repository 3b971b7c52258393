"""The bulk kernel of Gate. Its phases are separate launches, and all but the last stay in device memory.

1. MARK sets one bit for each pair that is a hit: (particle, PADDED_COUNT / 32) words, in the order of the result.
2. COUNT counts the bits in each warp's and each block's contiguous share of those words.
3. LIST writes the bit numbers of a range of the hits.
4. EMIT computes those hits' projections again, and stores the result to the host in whole lines.

If the hits exceed the host's buffer, the last two are repeated for the next range, so none is dropped.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from persist.compute.kernels.gpu_collectives import (
    ALL_LANES,
    get_lane,
    get_warp,
    sum_over_warp,
    sum_up_to_lane,
)
from persist.compute.kernels.gpu_tiles import (
    OWN_NUMBERS,
    TILE_MATRICES,
    TILE_NUMBERS,
    get_work_item,
    load_own_particles,
    stage_matrices,
    stage_particles,
)
from persist.compute.layout import WARP_SIZE
from persist.compute.reductions import rules
from persist.compute.reductions.layout import (
    BULK_THREADS,
    COEFFICIENT_ROWS,
    COEFFICIENTS_ADDRESS,
    GATE_BIT_NUMBERS_OFFSET,
    GATE_COUNT_PHASE,
    GATE_LIST_PHASE,
    GATE_MARK_PHASE,
    GATE_MASKS_OFFSET,
    GATE_PARTICLES_OFFSET,
    MASK_BITS,
    MAX_CHUNK_HITS,
    PADDED_COUNT,
    PARAMETERS,
    PARTICLES_PER_THREAD,
    PITCH,
)
from persist.gpu.intrinsics import device_function
from persist.gpu.pointers import cast_global_pointer, get_shared_pointer
from persist.gpu.unrolling import unroll
from persist.jit.portable import to_int64

UNROLL = 8
WARP_COUNT = BULK_THREADS // WARP_SIZE
COUNTS_PER_BLOCK = WARP_COUNT + 1  # each warp's, and then their sum


class Scratch(NamedTuple):
    hit_counts: Any
    masks: Any
    row_bits: int  # of one particle's mask
    bit_numbers: Any
    particles: Any  # a copy, so that EMIT need not read across the bus


@device_function
def get_warp_share(word_count: int) -> tuple[int, int]:
    """Return the first mask word of this warp, and the end of its words."""
    share = to_int64(np.uint32(word_count) // np.uint32(cuda.gridDim.x * BULK_THREADS) + 1) * WARP_SIZE
    first = (cuda.blockIdx.x * WARP_COUNT + get_warp()) * share
    return first, min(first + share, word_count)


@device_function
def count_hits(scratch: Scratch, word_count: int, warp_counts: Any) -> None:
    first, end = get_warp_share(word_count)
    hit_count = 0
    for word in range(first + get_lane(), end, WARP_SIZE):
        hit_count += cuda.popc(scratch.masks[word])
    warp_counts[get_warp()] = sum_over_warp(hit_count)
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        total = 0
        for warp in range(WARP_COUNT):
            scratch.hit_counts[cuda.blockIdx.x * COUNTS_PER_BLOCK + warp] = total
            total += warp_counts[warp]
        scratch.hit_counts[cuda.blockIdx.x * COUNTS_PER_BLOCK + WARP_COUNT] = total


@device_function
def count_hits_before_block(scratch: Scratch, block: int) -> Any:
    hit_count = 0
    for earlier in range(get_lane(), block, WARP_SIZE):
        hit_count += scratch.hit_counts[earlier * COUNTS_PER_BLOCK + WARP_COUNT]
    return sum_over_warp(hit_count)


@device_function
def list_hits(scratch: Scratch, word_count: int, first_hit: int) -> None:
    first, end = get_warp_share(word_count)
    next_hit = count_hits_before_block(scratch, cuda.blockIdx.x) - first_hit
    next_hit += scratch.hit_counts[cuda.blockIdx.x * COUNTS_PER_BLOCK + get_warp()]
    for base in range(first, end, WARP_SIZE):
        word = base + get_lane()
        mask = scratch.masks[word] if word < end else np.uint32(0)
        count_up_to_lane = sum_up_to_lane(cuda.popc(mask))
        hit = next_hit + count_up_to_lane - cuda.popc(mask)
        while mask:
            if 0 <= hit < MAX_CHUNK_HITS:
                scratch.bit_numbers[hit] = MASK_BITS * word + cuda.ffs(mask) - 1
            mask = np.uint32(mask & mask - 1)
            hit += 1
        next_hit += cuda.shfl_sync(ALL_LANES, count_up_to_lane, WARP_SIZE - 1)


def create_kernel(real: Any, has_offsets: bool) -> Callable[..., None]:
    """Return the kernel for numbers of type `real`."""
    itemsize = real.bitwidth // 8

    @device_function
    def mark_matrix(bit: int, context: Any) -> None:
        tile, base, particles, lower, upper, masks = context
        matrix = rules.load_matrix(get_shared_pointer(tile), 1, COEFFICIENT_ROWS * (base + bit))
        for n in range(PARTICLES_PER_THREAD):
            q = rules.project_matrix(matrix, rules.load_triple(particles, 3 * n), has_offsets)
            masks[n] = masks[n] | np.uint32(1 << bit) if rules.is_inside_gate(q, lower, upper) else masks[n]

    mark_matrices = unroll(mark_matrix, UNROLL)

    @device_function
    def mark_hits(
        coefficients: Any, pitch: int, bounds: Any, item: Any, count: int, tile: Any, scratch: Scratch
    ) -> None:
        particles = cuda.local.array(OWN_NUMBERS, real)
        load_own_particles(tile, particles, PARTICLES_PER_THREAD)
        masks = cuda.local.array(PARTICLES_PER_THREAD, np.uint32)
        if item.shard == 0:
            number_count = 3 * min(PARTICLES_PER_THREAD * BULK_THREADS, count - item.first_particle)
            for index in range(cuda.threadIdx.x, number_count, BULK_THREADS):
                scratch.particles[3 * item.first_particle + index] = tile[index]
        for first in range(item.first_matrix, item.end_matrix, TILE_MATRICES):
            stage_matrices(tile, coefficients, pitch, first)
            for base in range(0, min(TILE_MATRICES, item.end_matrix - first), MASK_BITS):
                for n in range(PARTICLES_PER_THREAD):
                    masks[n] = 0
                for first_bit in range(0, MASK_BITS, UNROLL):
                    mark_matrices(first_bit, (tile, base, particles, bounds[0], bounds[1], masks))
                for n in range(PARTICLES_PER_THREAD):
                    particle_index = item.first_particle + n * BULK_THREADS + cuda.threadIdx.x
                    if particle_index < count:
                        scratch.masks[(particle_index * scratch.row_bits + first + base) >> 5] = masks[n]

    @device_function
    def emit_hits(
        coefficients: Any, pitch: int, scratch: Scratch, first_hit: int, first_particle: int, output: int
    ) -> Any:
        total = count_hits_before_block(scratch, cuda.gridDim.x)
        hit_count = min(total - first_hit, MAX_CHUNK_HITS)
        particle_indices = cast_global_pointer(output, np.int64(0))
        projections = cast_global_pointer(output + 8 * MAX_CHUNK_HITS, real(0))
        matrix_indices = cast_global_pointer(output + (8 + 3 * itemsize) * MAX_CHUNK_HITS, np.int32(0))
        for hit in range(cuda.grid(1), hit_count, cuda.gridsize(1)):
            particle_index = to_int64(scratch.bit_numbers[hit] // np.uint32(scratch.row_bits))
            particle_indices[hit] = first_particle + particle_index
            matrix_indices[hit] = scratch.bit_numbers[hit] - particle_index * scratch.row_bits
        for index in range(cuda.grid(1), 3 * hit_count, cuda.gridsize(1)):
            hit = to_int64(np.uint32(index) // np.uint32(3))
            particle_index = to_int64(scratch.bit_numbers[hit] // np.uint32(scratch.row_bits))
            row = rules.load_row(
                coefficients,
                pitch,
                scratch.bit_numbers[hit] - particle_index * scratch.row_bits,
                index - 3 * hit,
            )
            projections[index] = rules.project_row(
                row, rules.load_triple(scratch.particles, 3 * particle_index), True
            )
        return total

    def find_hits(
        phase: int, plan_address: int, particles_address: int, count: int, shard_size: int, shard_count: int,
        item_count: int, scratch_address: int, first_hit: int, first_particle: int, output_address: int,
        total_address: int,
    ) -> None:  # fmt: skip
        tile = cuda.shared.array(TILE_NUMBERS, real, alignment=16)
        warp_counts = cuda.shared.array(WARP_COUNT, np.int32)
        plan = cast_global_pointer(plan_address, np.int64(0))
        coefficients = cast_global_pointer(plan[COEFFICIENTS_ADDRESS], real(0))
        pitch = plan[PITCH]
        scratch = Scratch(
            cast_global_pointer(scratch_address, np.int32(0)),
            cast_global_pointer(scratch_address + GATE_MASKS_OFFSET, np.uint32(0)),
            plan[PADDED_COUNT],
            cast_global_pointer(scratch_address + GATE_BIT_NUMBERS_OFFSET, np.uint32(0)),
            cast_global_pointer(scratch_address + GATE_PARTICLES_OFFSET, real(0)),
        )
        if phase == GATE_MARK_PHASE:
            parameters = cast_global_pointer(plan_address + 8 * PARAMETERS, real(0))
            bounds = rules.load_triple(parameters, 0), rules.load_triple(parameters, 3)
            particles = cast_global_pointer(particles_address, real(0))
            for number in range(cuda.blockIdx.x, item_count, cuda.gridDim.x):
                item = get_work_item(
                    number, PARTICLES_PER_THREAD * BULK_THREADS, scratch.row_bits, shard_size, shard_count
                )
                stage_particles(tile, particles, item.first_particle, count, PARTICLES_PER_THREAD)
                mark_hits(coefficients, pitch, bounds, item, count, tile, scratch)
        elif phase == GATE_COUNT_PHASE:
            count_hits(scratch, count * scratch.row_bits >> 5, warp_counts)
        elif phase == GATE_LIST_PHASE:
            list_hits(scratch, count * scratch.row_bits >> 5, first_hit)
        else:
            total = emit_hits(coefficients, pitch, scratch, first_hit, first_particle, output_address)
            if cuda.grid(1) == 0:
                cast_global_pointer(total_address, np.int64(0))[0] = total

    return find_hits
