"""Gate on the CPU: mark the hits in a bit mask, count them, and then emit them with their projections.

The mask is (particle, PADDED_COUNT / 32) words, in the order of the result. The resident kernel's masks also take
the last two steps.
"""

from typing import Any, NamedTuple

import numpy as np

from persist.compute import thread_pool
from persist.compute.kernels import cpu_lanes
from persist.compute.kernels.cpu_lanes import LANES, MIN_LANE_PARTICLES, TILE_MATRICES, get_words
from persist.compute.reductions import rules
from persist.compute.reductions.layout import (
    HIT_COUNT,
    MASK_BITS,
    MATRIX_COUNT,
    PADDED_COUNT,
    PITCH,
    SCRATCH_ADDRESS,
    SEGMENT_SLOTS,
    TASK_ADDRESS,
)
from persist.jit.compiler import compiled
from persist.jit.intrinsics import (
    count_set_bits,
    count_trailing_zeros,
    load_record,
    pointer,
    prefer_wide_vectors,
)
from persist.jit.portable import to_int64
from persist.jit.simd import allocate_stack_array

MARK, COUNT, EMIT = range(3)
MIN_SEGMENT_WORDS = 1024
HIT_COST_BYTES = 64


class GateJob(NamedTuple):
    step: int
    plan: int
    particles: int
    particle_count: int
    # The rest is for EMIT, which stops after `max_hit_count`.
    max_hit_count: int
    first_particle: int
    particle_indices: int
    matrix_indices: int
    projections: int


@compiled(inline=True)
def get_masks(plan: int) -> Any:
    return pointer(get_words(plan)[SCRATCH_ADDRESS] + 8 * SEGMENT_SLOTS, np.uint32(0))


@compiled(inline=True)
def count_mask_words(plan: int, count: int) -> int:
    return int(count * (get_words(plan)[PADDED_COUNT] // MASK_BITS))


@compiled(inline=True)
def _count_segments(word_count: int) -> int:
    return min(word_count // MIN_SEGMENT_WORDS + 1, SEGMENT_SLOTS // 2)


@compiled()
def _mark(job: GateJob, start: int, stop: int, first_word: int, end_word: int, like: Any) -> None:
    prefer_wide_vectors()
    coefficients = cpu_lanes.get_coefficients(job.plan, like)
    lower = rules.load_triple(cpu_lanes.get_parameters(job.plan, like), 0)
    upper = rules.load_triple(cpu_lanes.get_parameters(job.plan, like), 3)
    pitch = get_words(job.plan)[PITCH]
    row_words = count_mask_words(job.plan, 1)
    particles = pointer(job.particles, like)
    masks = get_masks(job.plan)
    lanes = cpu_lanes.allocate_particle_lanes(like)
    lane_masks = allocate_stack_array(np.uint32(0))
    while stop - start >= MIN_LANE_PARTICLES:
        count = min(stop - start, LANES)
        cpu_lanes.load_particle_lanes(lanes, particles, start, count)
        for word in range(first_word, end_word):
            for lane in range(cpu_lanes.count_lanes(count)):
                lane_masks[lane] = 0
            for bit in range(min(MASK_BITS, get_words(job.plan)[MATRIX_COUNT] - word * MASK_BITS)):
                matrix = rules.load_matrix(coefficients, pitch, word * MASK_BITS + bit)
                for lane in range(cpu_lanes.count_lanes(count)):
                    q = rules.project_matrix(matrix, cpu_lanes.get_lane_particle(lanes, lane), True)
                    lane_masks[lane] |= cpu_lanes.select_bit(rules.is_inside_gate(q, lower, upper), bit)
            for lane in range(count):
                masks[(start + lane) * row_words + word] = lane_masks[lane]
        start += count
    for tile_word in range(first_word, end_word, TILE_MATRICES // MASK_BITS):
        for n in range(start, stop):
            particle = rules.load_triple(particles, 3 * n)
            for word in range(tile_word, min(tile_word + TILE_MATRICES // MASK_BITS, end_word)):
                mask = np.uint32(0)
                for bit in range(MASK_BITS):
                    matrix = rules.load_matrix(coefficients, pitch, word * MASK_BITS + bit)
                    is_hit = rules.is_inside_gate(rules.project_matrix(matrix, particle, True), lower, upper)
                    mask = np.uint32(mask | cpu_lanes.select_bit(is_hit, bit))
                masks[n * row_words + word] = mask


@compiled(inline=True)
def _emit(job: GateJob, first_word: int, end_word: int, hit: int, like: Any) -> None:
    coefficients = cpu_lanes.get_coefficients(job.plan, like)
    pitch = get_words(job.plan)[PITCH]
    masks = get_masks(job.plan)
    projections = pointer(job.projections, like)
    row_bits = get_words(job.plan)[PADDED_COUNT]
    for word in range(first_word, end_word):
        mask = to_int64(masks[word])
        while mask and hit < job.max_hit_count:
            bit_number = np.uint32(word * MASK_BITS + count_trailing_zeros(mask))
            mask &= mask - 1
            n = to_int64(bit_number // np.uint32(row_bits))
            matrix_index = bit_number - n * row_bits
            matrix = rules.load_matrix(coefficients, pitch, matrix_index)
            q = rules.project_matrix(matrix, rules.load_triple(pointer(job.particles, like), 3 * n), True)
            pointer(job.particle_indices, np.int64(0))[hit] = job.first_particle + n
            pointer(job.matrix_indices, np.int32(0))[hit] = matrix_index
            projections[3 * hit], projections[3 * hit + 1], projections[3 * hit + 2] = q
            hit += 1


@compiled(inline=True)
def _run_task(job_address: int, task_index: int, task_count: int, like: Any) -> int:
    job = load_record(job_address, GateJob)
    if job.step == MARK:
        start = first_word = 0
        stop = job.particle_count
        end_word = count_mask_words(job.plan, 1)
        if job.particle_count >= cpu_lanes.MIN_TASK_PARTICLES * task_count:
            start, stop = cpu_lanes.get_particle_range(stop, task_index, task_count)
        else:
            first_word, end_word = thread_pool.get_task_range(end_word, task_index, task_count)
        _mark(job, start, stop, first_word, end_word, like)
        return 0
    word_count = count_mask_words(job.plan, job.particle_count)
    segment_hits = pointer(get_words(job.plan)[SCRATCH_ADDRESS], np.int64(0))
    segment_count = _count_segments(word_count)
    for segment in range(task_index, segment_count, task_count):
        first_word, end_word = thread_pool.get_task_range(word_count, segment, segment_count)
        if job.step == COUNT:
            masks = get_masks(job.plan)
            hit_count = 0
            for word in range(first_word, end_word):
                hit_count += count_set_bits(masks[word])
            segment_hits[segment] = hit_count
        else:
            _emit(job, first_word, end_word, segment_hits[segment], like)
    return 0


@compiled(by_address=True)
def run_float32_task(job_address: int, task_index: int, task_count: int) -> int:
    return _run_task(job_address, task_index, task_count, np.float32(0))


@compiled(by_address=True)
def run_float64_task(job_address: int, task_index: int, task_count: int) -> int:
    return _run_task(job_address, task_index, task_count, np.float64(0))


@compiled()
def _run_step(job: GateJob, cost_bytes: int) -> None:
    thread_pool.run_job(
        cpu_lanes.get_thread_pool(job.plan), get_words(job.plan)[TASK_ADDRESS], job, cost_bytes
    )


@compiled()
def count_hits(plan: int, count: int) -> int:
    """Count the bits in the mask of `count` particles, and note where each segment's hits begin."""
    word_count = count_mask_words(plan, count)
    _run_step(GateJob(COUNT, plan, 0, count, 0, 0, 0, 0, 0), 4 * word_count)
    segment_hits = pointer(get_words(plan)[SCRATCH_ADDRESS], np.int64(0))
    total = 0
    for segment in range(_count_segments(word_count)):
        hit_count = segment_hits[segment]
        segment_hits[segment] = total
        total += hit_count
    get_words(plan)[HIT_COUNT] = total
    return total


@compiled(nogil=True)
def mark_hits(plan: int, particles: int, count: int) -> int:
    """Return the number of hits."""
    _run_step(
        GateJob(MARK, plan, particles, count, 0, 0, 0, 0, 0), cpu_lanes.estimate_cost_bytes(plan, count)
    )
    return count_hits(plan, count)


@compiled(nogil=True)
def emit_hits(
    plan: int, particles: int, count: int, max_hit_count: int, first_particle: int,
    particle_indices: int, matrix_indices: int, projections: int,
) -> None:  # fmt: skip
    """Write the hits that were last counted, up to `max_hit_count`, to three arrays."""
    job = GateJob(
        EMIT,
        plan,
        particles,
        count,
        max_hit_count,
        first_particle,
        particle_indices,
        matrix_indices,
        projections,
    )
    _run_step(job, 8 * count_mask_words(plan, count) + HIT_COST_BYTES * max_hit_count)
