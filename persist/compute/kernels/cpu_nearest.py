"""Nearest on the CPU, and the merge of the shards' candidates, which the GPU's results also take."""

from typing import Any, NamedTuple

import numpy as np

from persist.compute import thread_pool
from persist.compute.kernels import cpu_lanes
from persist.compute.kernels.cpu_lanes import (
    LANE_MULTIPLE,
    LANES,
    MIN_LANE_PARTICLES,
    TILE_MATRICES,
    get_words,
)
from persist.compute.reductions import rules
from persist.compute.reductions.layout import (
    IS_WEIGHTED,
    ITEMSIZE,
    MASK_BITS,
    MATRIX_COUNT,
    MERGE_TASK_ADDRESS,
    PADDED_COUNT,
    PITCH,
    SCRATCH_ADDRESS,
    TASK_ADDRESS,
    K,
)
from persist.jit.compiler import compiled
from persist.jit.intrinsics import (
    count_trailing_zeros,
    load_acquire,
    load_record,
    pointer,
    prefer_wide_vectors,
)
from persist.jit.simd import allocate_stack_array

MAX_SHARDED_PARTICLES = 1024  # with more, the threads divide the particles instead of the matrices


class NearestJob(NamedTuple):
    plan: int
    particles: int
    particle_count: int
    shard_count: int
    distances: int
    indices: int


class MergeJob(NamedTuple):
    plan: int
    particle_count: int
    shard_count: int
    shard_distances: int
    shard_indices: int
    distances: int
    indices: int


@compiled(inline=True)
def _measure(matrix: Any, particle: Any, weights: Any, is_weighted: bool) -> Any:
    return rules.compute_squared_distance(rules.project_matrix(matrix, particle, True), weights, is_weighted)


@compiled(inline=True)
def _search_lanes(
    plan: int, lanes: Any, count: int, matrices: Any, lists: Any, is_weighted: bool, like: Any
) -> None:
    """Fill the first `count` of the cleared `lists`, for the particles in `lanes`."""
    coefficients = cpu_lanes.get_coefficients(plan, like)
    weights = rules.load_triple(cpu_lanes.get_parameters(plan, like), 0)
    pitch = get_words(plan)[PITCH]
    k = get_words(plan)[K]
    distances, indices, first_list = lists
    worst = allocate_stack_array(like)
    best_indices = allocate_stack_array(np.int32(0))
    measured = allocate_stack_array(like)
    lane_count = cpu_lanes.count_lanes(count)
    rules.clear_candidates(worst, best_indices, 0, lane_count)
    for matrix_index in range(matrices[0], min(matrices[1], get_words(plan)[MATRIX_COUNT])):
        matrix = rules.load_matrix(coefficients, pitch, matrix_index)
        if k == 1:
            for lane in range(lane_count):
                distance = _measure(matrix, cpu_lanes.get_lane_particle(lanes, lane), weights, is_weighted)
                is_nearer = distance < worst[lane]
                worst[lane] = distance if is_nearer else worst[lane]
                best_indices[lane] = np.int32(matrix_index) if is_nearer else best_indices[lane]
            continue
        for lane in range(lane_count):
            measured[lane] = _measure(matrix, cpu_lanes.get_lane_particle(lanes, lane), weights, is_weighted)
        for first_lane in range(0, lane_count, LANE_MULTIPLE):
            nearer_mask = np.uint32(0)
            for bit in range(LANE_MULTIPLE):
                is_nearer = measured[first_lane + bit] < worst[first_lane + bit]
                nearer_mask = np.uint32(nearer_mask | cpu_lanes.select_bit(is_nearer, bit))
            while nearer_mask:
                lane = first_lane + count_trailing_zeros(nearer_mask)
                nearer_mask = np.uint32(nearer_mask & nearer_mask - 1)
                first = (first_list + lane) * k
                worst[lane] = rules.insert_candidate(
                    distances, indices, first, k, measured[lane], matrix_index
                )
    if k == 1:
        for lane in range(count):
            distances[first_list + lane] = worst[lane]
            indices[first_list + lane] = best_indices[lane]


@compiled(inline=True)
def _search_tile(plan: int, particle: Any, matrices: Any, lists: Any, like: Any) -> None:
    """Improve one particle's list."""
    coefficients = cpu_lanes.get_coefficients(plan, like)
    weights = rules.load_triple(cpu_lanes.get_parameters(plan, like), 0)
    pitch = get_words(plan)[PITCH]
    k = get_words(plan)[K]
    distances, indices, list_number = lists
    worst = distances[list_number * k + k - 1]
    measured = allocate_stack_array(like)
    for first in range(matrices[0], matrices[1], MASK_BITS):
        nearer_mask = np.uint32(0)
        for lane in range(MASK_BITS):
            measured[lane] = _measure(
                rules.load_matrix(coefficients, pitch, first + lane), particle, weights, True
            )
            nearer_mask = np.uint32(nearer_mask | cpu_lanes.select_bit(measured[lane] < worst, lane))
        while nearer_mask:
            lane = count_trailing_zeros(nearer_mask)
            nearer_mask = np.uint32(nearer_mask & nearer_mask - 1)
            if measured[lane] < worst:
                worst = rules.insert_candidate(
                    distances, indices, list_number * k, k, measured[lane], first + lane
                )


@compiled()
def _search(job: NearestJob, shard: int, start: int, stop: int, like: Any) -> None:
    """The particles from `start` to `stop` against one shard."""
    prefer_wide_vectors()
    words = get_words(job.plan)
    first_word, end_word = thread_pool.get_task_range(
        words[PADDED_COUNT] // MASK_BITS, shard, job.shard_count
    )
    matrices = first_word * MASK_BITS, end_word * MASK_BITS
    particles = pointer(job.particles, like)
    distances = pointer(job.distances, like)
    indices = pointer(job.indices, np.int32(0))
    first_list = shard * job.particle_count
    lanes = cpu_lanes.allocate_particle_lanes(like)
    while stop - start >= MIN_LANE_PARTICLES:
        count = min(stop - start, LANES)
        cpu_lanes.load_particle_lanes(lanes, particles, start, count)
        rules.clear_candidates(distances, indices, (first_list + start) * words[K], count * words[K])
        lists = distances, indices, first_list + start
        if words[IS_WEIGHTED]:
            _search_lanes(job.plan, lanes, count, matrices, lists, True, like)
        else:
            _search_lanes(job.plan, lanes, count, matrices, lists, False, like)
        start += count
    rules.clear_candidates(distances, indices, (first_list + start) * words[K], (stop - start) * words[K])
    for first in range(matrices[0], matrices[1], TILE_MATRICES):
        tile = first, min(first + TILE_MATRICES, matrices[1])
        for n in range(start, stop):
            _search_tile(
                job.plan,
                rules.load_triple(particles, 3 * n),
                tile,
                (distances, indices, first_list + n),
                like,
            )


@compiled(inline=True)
def _run_task(job_address: int, task_index: int, task_count: int, like: Any) -> int:
    job = load_record(job_address, NearestJob)
    if job.shard_count == 1:
        start, stop = cpu_lanes.get_particle_range(job.particle_count, task_index, task_count)
        _search(job, 0, start, stop, like)
    else:
        for shard in range(task_index, job.shard_count, task_count):
            _search(job, shard, 0, job.particle_count, like)
    return 0


@compiled(by_address=True)
def run_float32_task(job_address: int, task_index: int, task_count: int) -> int:
    return _run_task(job_address, task_index, task_count, np.float32(0))


@compiled(by_address=True)
def run_float64_task(job_address: int, task_index: int, task_count: int) -> int:
    return _run_task(job_address, task_index, task_count, np.float64(0))


@compiled(inline=True)
def _merge(job: MergeJob, start: int, stop: int, like: Any) -> None:
    k = get_words(job.plan)[K]
    shard_distances = pointer(job.shard_distances, like)
    shard_indices = pointer(job.shard_indices, np.int32(0))
    distances = pointer(job.distances, like)
    indices = pointer(job.indices, np.int32(0))
    for position in range(start * k, stop * k):
        distances[position] = shard_distances[position]
        indices[position] = shard_indices[position]
    for shard in range(1, job.shard_count):
        for n in range(start, stop):
            first = (shard * job.particle_count + n) * k
            for source in range(first, first + k):
                if not shard_distances[source] < distances[n * k + k - 1]:
                    break
                rules.insert_candidate(
                    distances, indices, n * k, k, shard_distances[source], shard_indices[source]
                )


@compiled(by_address=True)
def run_merge_task(job_address: int, task_index: int, task_count: int) -> int:
    job = load_record(job_address, MergeJob)
    start, stop = thread_pool.get_task_range(job.particle_count, task_index, task_count)
    if get_words(job.plan)[ITEMSIZE] == 4:
        _merge(job, start, stop, np.float32(0))
    else:
        _merge(job, start, stop, np.float64(0))
    return 0


@compiled(nogil=True)
def merge_candidates(
    plan: int,
    count: int,
    shard_count: int,
    shard_distances: int,
    shard_indices: int,
    distances: int,
    indices: int,
) -> None:
    """Merge (shard, particle, k) candidates, whose shards are in the order of their matrices."""
    words = get_words(plan)
    job = MergeJob(plan, count, shard_count, shard_distances, shard_indices, distances, indices)
    cost_bytes = count * shard_count * words[K] * (words[ITEMSIZE] + 4)
    thread_pool.run_job(cpu_lanes.get_thread_pool(plan), words[MERGE_TASK_ADDRESS], job, cost_bytes)


@compiled(nogil=True)
def find_nearest(plan: int, particles: int, count: int, distances: int, indices: int) -> None:
    words = get_words(plan)
    pool = cpu_lanes.get_thread_pool(plan)
    cost_bytes = cpu_lanes.estimate_cost_bytes(plan, count)
    thread_count = load_acquire(pool, thread_pool.THREAD_COUNT)
    shard_count = min(cost_bytes // load_acquire(pool, thread_pool.MIN_TASK_BYTES), thread_count)
    if shard_count < 2 or count > min(cpu_lanes.MIN_TASK_PARTICLES * thread_count, MAX_SHARDED_PARTICLES):
        job = NearestJob(plan, particles, count, 1, distances, indices)
        thread_pool.run_job(pool, words[TASK_ADDRESS], job, cost_bytes)
        return
    shard_distances = words[SCRATCH_ADDRESS]
    shard_indices = shard_distances + shard_count * count * words[K] * words[ITEMSIZE]
    job = NearestJob(plan, particles, count, shard_count, shard_distances, shard_indices)
    thread_pool.run_job(pool, words[TASK_ADDRESS], job, cost_bytes)
    merge_candidates(plan, count, shard_count, shard_distances, shard_indices, distances, indices)
