"""The resident reduction kernel, which serves small jobs of every plan with no launch.

Each thread keeps a few matrices of the last plan in its registers, and reads any others from device memory.
`reductions.layout` describes the jobs and the results.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from persist.compute.kernels.gpu_collectives import ALL_LANES, find_least_in_block, get_lane, is_before
from persist.compute.kernels.reduction_mailbox import Lease, get_tag, load_last_tag, poll_doorbell, poll_relay
from persist.compute.layout import LEASE_ENDED, LEASE_STARTED, LOW_32_BITS, WARP_SIZE
from persist.compute.reductions import rules
from persist.compute.reductions.layout import (
    CANDIDATE_WORDS,
    CELL_COUNT,
    COEFFICIENT_ROWS,
    COEFFICIENTS_ADDRESS,
    COUNTS_ADDRESS,
    EDGES_ADDRESS,
    GATE,
    GROUP_SIZE_SHIFT,
    HAS_WEIGHTS,
    HELD_MATRICES,
    IS_INLINE,
    IS_PEAK,
    JOB_PLAN,
    JOB_SHAPE,
    JOB_WORDS,
    KIND,
    MAX_GROUP_PARTICLES,
    NEAREST,
    PADDED_COUNT,
    PARAMETERS,
    PITCH,
    PLAN_SLOTS,
    PLAN_WORDS,
    RESIDENT_THREADS,
    SCORES_ADDRESS,
    SHARD_COUNT,
    SHARD_SIZE,
    K,
)
from persist.gpu.intrinsics import (
    acquire_from_device,
    add_atomically,
    device_function,
    load_slot,
    read_global_timer_ns,
    store_to_host,
)
from persist.gpu.pointers import cast_global_pointer, get_shared_pointer, maximize_atomically
from persist.jit.portable import to_int64

NO_KEY = 0x7FF0_0000_0000_0000  # the bits of inf; those of a finite distance, and a negated score, are less
ROUND_MATRICES = HELD_MATRICES * RESIDENT_THREADS
ROUND_NUMBERS = HELD_MATRICES * COEFFICIENT_ROWS
STAGED_NUMBERS = 3 * MAX_GROUP_PARTICLES
JOB_TAG = JOB_WORDS  # in the block's copy of a job
SHARED_JOB_WORDS = JOB_WORDS + 2


class Shard(NamedTuple):
    """This block's part in a plan."""

    number: int
    first_matrix: int  # this thread's
    end_matrix: int
    coefficients: Any
    pitch: int
    row_bits: int  # of one particle's mask


class Job(NamedTuple):
    """This block's particles, and where their results go."""

    first_particle: int
    particle_count: int
    particles: Any
    weights: Any
    has_weights: bool
    results: int
    tag: int  # in the high half


@device_function
def load_plan(plan: Any, address: int) -> int:
    """Copy a plan to shared memory, and return this block's group under it."""
    if cuda.threadIdx.x < PLAN_WORDS:
        plan[cuda.threadIdx.x] = acquire_from_device(address, cuda.threadIdx.x)
    cuda.syncthreads()
    return to_int64(np.uint32(cuda.blockIdx.x) // np.uint32(plan[SHARD_COUNT]))


@device_function
def get_shard(plan: Any, group: int, like: Any) -> Shard:
    """Rebuilt for each job: NVVM hangs on a loop that carries a record with a pointer in it."""
    number = cuda.blockIdx.x - group * plan[SHARD_COUNT]
    first = number * plan[SHARD_SIZE]
    end = min(first + plan[SHARD_SIZE], plan[PADDED_COUNT])
    coefficients = cast_global_pointer(plan[COEFFICIENTS_ADDRESS], like)
    return Shard(number, first + cuda.threadIdx.x, end, coefficients, plan[PITCH], plan[PADDED_COUNT])


@device_function
def get_column(shard: Shard, matrix_index: int) -> int:
    """Beyond the shard, return the last column of the table, which matches nothing."""
    return matrix_index if matrix_index < shard.end_matrix else shard.pitch - 1


@device_function
def load_round(shard: Shard, first: int, matrices: Any) -> None:
    """Fill a local array with HELD_MATRICES matrices, RESIDENT_THREADS apart."""
    for step in range(HELD_MATRICES):
        column = get_column(shard, first + step * RESIDENT_THREADS)
        for row in range(COEFFICIENT_ROWS):
            matrices[COEFFICIENT_ROWS * step + row] = shard.coefficients[row * shard.pitch + column]


@device_function
def get_round_matrix(matrices: Any, step: int) -> Any:
    return rules.load_matrix(matrices, 1, COEFFICIENT_ROWS * step)


@device_function
def publish_candidate(job: Job, number: int, key: int, matrix_index: Any) -> None:
    thread = cuda.threadIdx.x
    if thread < CANDIDATE_WORDS:
        payload = key if thread == 0 else key >> 32 if thread == 1 else to_int64(matrix_index)
        store_to_host(job.results, CANDIDATE_WORDS * number + thread, job.tag | payload & LOW_32_BITS)


@device_function
def search_round(matrices: Any, first: int, particle: Any, weights: Any, excluded: Any, best: Any) -> Any:
    """Improve on the (distance, index) `best`, among the candidates that come after `excluded`."""
    best_distance, best_index = best
    for step in range(HELD_MATRICES):
        matrix_index = np.int32(first + step * RESIDENT_THREADS)
        q = rules.project_matrix(get_round_matrix(matrices, step), particle, True)
        distance = rules.compute_squared_distance(q, weights, True)
        is_better = (distance < best_distance) & is_before(excluded[0], excluded[1], distance, matrix_index)
        best_distance = distance if is_better else best_distance
        best_index = matrix_index if is_better else best_index
    return best_distance, best_index


@device_function
def find_nearest(
    plan: Any, parameters: Any, shard: Shard, held: Any, spare: Any, job: Job, scratch: Any
) -> None:
    """The block picks its best k one by one. After each, only the thread that had it searches again."""
    weights = rules.load_triple(parameters, 0)
    infinity = weights[0] * np.float32(0) + np.float32(np.inf)  # in the stream's type
    for n in range(job.particle_count):
        particle = rules.load_triple(job.particles, 3 * n)
        first_number = ((job.first_particle + n) * plan[SHARD_COUNT] + shard.number) * plan[K]
        distance = -infinity
        index = np.int32(rules.NO_MATRIX)
        must_search = True
        for rank in range(plan[K]):
            if must_search:
                excluded = distance, index
                no_match = infinity, np.int32(rules.NO_MATRIX)
                distance, index = search_round(
                    held, shard.first_matrix, particle, weights, excluded, no_match
                )
                for first in range(shard.first_matrix + ROUND_MATRICES, shard.end_matrix, ROUND_MATRICES):
                    load_round(shard, first, spare)
                    distance, index = search_round(
                        spare, first, particle, weights, excluded, (distance, index)
                    )
            key = to_int64(np.float64(distance).view(np.int64))
            key, winner = find_least_in_block(key, index, scratch, n * plan[K] + rank)
            publish_candidate(job, first_number + rank, key, winner)
            must_search = (winner == index) & (winner >= 0)


@device_function
def mark_round(matrices: Any, first: int, shard: Shard, bounds: Any, job: Job) -> None:
    for n in range(job.particle_count):
        particle = rules.load_triple(job.particles, 3 * n)
        for step in range(HELD_MATRICES):
            matrix_index = first + step * RESIDENT_THREADS
            is_hit = rules.is_inside_gate(
                rules.project_matrix(get_round_matrix(matrices, step), particle, True), bounds[0], bounds[1]
            )
            mask = to_int64(np.uint32(cuda.ballot_sync(ALL_LANES, is_hit)))
            if (get_lane() == 0) & (matrix_index < shard.end_matrix):
                word = (job.first_particle + n) * shard.row_bits + matrix_index >> 5
                store_to_host(job.results, word, job.tag | mask)


@device_function
def mark_hits(parameters: Any, shard: Shard, held: Any, spare: Any, job: Job) -> None:
    """Publish the gate's mask. A shard is whole warps, so all lanes of a warp take the same rounds."""
    bounds = rules.load_triple(parameters, 0), rules.load_triple(parameters, 3)
    mark_round(held, shard.first_matrix, shard, bounds, job)
    for first in range(shard.first_matrix + ROUND_MATRICES, shard.end_matrix, ROUND_MATRICES):
        load_round(shard, first, spare)
        mark_round(spare, first, shard, bounds, job)


@device_function
def vote_for_matrix(plan: Any, grid: Any, matrix: Any, matrix_index: int, job: Job) -> int:
    """Return the matrix's score after the job's votes. Atomics order them before those of any later launch."""
    is_peak = plan[IS_PEAK] != 0
    counts = cast_global_pointer(plan[COUNTS_ADDRESS] + 4 * matrix_index * plan[CELL_COUNT], np.int32(0))
    scores = cast_global_pointer(plan[SCORES_ADDRESS], np.int64(0))
    score = 0
    for n in range(job.particle_count):
        cell = rules.find_cell(matrix, rules.load_triple(job.particles, 3 * n), grid)
        if cell != rules.NO_CELL:
            weight = job.weights[n] if job.has_weights else np.int32(1)
            vote_score = rules.score_vote(add_atomically(counts, cell, weight), weight, cell, is_peak)
            score = rules.combine_scores(score, vote_score, is_peak)
    earlier = (
        maximize_atomically(scores, matrix_index, score)
        if is_peak
        else add_atomically(scores, matrix_index, score)
    )
    return int(rules.get_final_score(rules.combine_scores(score, earlier, is_peak), is_peak))


@device_function
def cast_votes(plan: Any, parameters: Any, shard: Shard, held: Any, job: Job, scratch: Any) -> None:
    """A histogram's job has one group. The scores are padded to PADDED_COUNT, with zeros that lose every tie."""
    grid = rules.load_grid(plan, parameters, cast_global_pointer(plan[EDGES_ADDRESS], parameters[0]))
    best_key = NO_KEY
    best_index = np.int32(rules.NO_MATRIX)
    if shard.first_matrix < shard.end_matrix:
        best_key = -vote_for_matrix(plan, grid, get_round_matrix(held, 0), shard.first_matrix, job)
        best_index = np.int32(shard.first_matrix)
    for matrix_index in range(shard.first_matrix + RESIDENT_THREADS, shard.end_matrix, RESIDENT_THREADS):
        matrix = rules.load_matrix(shard.coefficients, shard.pitch, matrix_index)
        key = -vote_for_matrix(plan, grid, matrix, matrix_index, job)
        if key < best_key:
            best_key = key
            best_index = np.int32(matrix_index)
    best_key, best_index = find_least_in_block(best_key, best_index, scratch, 0)
    publish_candidate(job, shard.number, best_key, best_index)


def create_kernel(real: Any) -> Callable[..., None]:
    """Return the kernel for numbers of type `real`. A launch is one lease."""

    def serve_reductions(
        slots: Any, results: int, pitch: int, control: int, relay: int, plans: int, weights_address: int,
        lease_number: int, lease_ns: int,
    ) -> None:  # fmt: skip
        job_words = cuda.shared.array(SHARED_JOB_WORDS, np.uint32, alignment=16)
        plan_words = cuda.shared.array(PLAN_WORDS, np.int64, alignment=16)
        staged = get_shared_pointer(cuda.shared.array(STAGED_NUMBERS, real))
        staged_weights = get_shared_pointer(cuda.shared.array(MAX_GROUP_PARTICLES, np.int32))
        scratch = cuda.shared.array((2, 8, 2), np.int64, alignment=16)
        plan = get_shared_pointer(plan_words)
        parameters = get_shared_pointer(plan_words[PARAMETERS:].view(real))
        inline_particle = get_shared_pointer(job_words.view(real))
        thread = cuda.threadIdx.x
        is_leader = cuda.blockIdx.x == 0
        lease = Lease(control, relay, lease_number, read_global_timer_ns() + lease_ns)
        last_tag = load_last_tag(lease)
        loaded_serial = 0
        group = 0
        held = cuda.local.array(ROUND_NUMBERS, real)
        spare = cuda.local.array(ROUND_NUMBERS, real)
        if is_leader and thread == 0:
            store_to_host(control, LEASE_STARTED, lease_number)

        while True:
            if thread < WARP_SIZE:
                word = poll_doorbell(lease, last_tag) if is_leader else poll_relay(lease, last_tag)
                if thread < JOB_WORDS:
                    job_words[thread] = word
                if thread == 0:
                    job_words[JOB_TAG] = get_tag(word)
            cuda.syncthreads()
            serial = to_int64(job_words[JOB_PLAN])
            if serial == 0:
                break
            last_tag = np.int32(job_words[JOB_TAG])
            if serial != loaded_serial:
                group = load_plan(plan, plans + 8 * PLAN_WORDS * (serial & PLAN_SLOTS - 1))
                shard = get_shard(plan, group, real(0))
                load_round(shard, shard.first_matrix, held)
                loaded_serial = serial
            shape = to_int64(job_words[JOB_SHAPE])
            group_size = shape >> GROUP_SIZE_SHIFT & 0xFF
            first_particle = group * group_size
            particle_count = min((shape & 0xFFFF) - first_particle, group_size)
            if particle_count > 0:
                if not shape & IS_INLINE:
                    if thread < 3 * particle_count:
                        staged[thread] = load_slot(slots, 3 * first_particle + thread)
                    elif shape & HAS_WEIGHTS and 0 <= thread - STAGED_NUMBERS < particle_count:
                        weight = acquire_from_device(
                            weights_address, first_particle + thread - STAGED_NUMBERS
                        )
                        staged_weights[thread - STAGED_NUMBERS] = weight
                    cuda.syncthreads()
                particles = inline_particle if shape & IS_INLINE else staged
                tag = to_int64(last_tag) << 32
                job = Job(
                    first_particle,
                    particle_count,
                    particles,
                    staged_weights,
                    shape & HAS_WEIGHTS != 0,
                    results,
                    tag,
                )
                shard = get_shard(plan, group, real(0))
                if plan[KIND] == NEAREST:
                    find_nearest(plan, parameters, shard, held, spare, job, scratch)
                elif plan[KIND] == GATE:
                    mark_hits(parameters, shard, held, spare, job)
                else:
                    cast_votes(plan, parameters, shard, held, job, scratch)
            cuda.syncthreads()  # every thread has finished with this job's shared memory

        if is_leader and thread == 0:
            store_to_host(control, LEASE_ENDED, lease_number)

    return serve_reductions
