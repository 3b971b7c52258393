"""The bulk kernels of Nearest. They write (shard, particle, k) candidates, straight to the host."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from persist.compute.kernels.gpu_tiles import (
    OWN_NUMBERS,
    TILE_MATRICES,
    TILE_NUMBERS,
    get_work_item,
    load_own_particles,
    stage_matrices,
    stage_particles,
)
from persist.compute.reductions import rules
from persist.compute.reductions.layout import (
    BULK_THREADS,
    COEFFICIENT_ROWS,
    COEFFICIENTS_ADDRESS,
    PADDED_COUNT,
    PARAMETERS,
    PARTICLES_PER_THREAD,
    PITCH,
    K,
)
from persist.gpu.intrinsics import device_function
from persist.gpu.pointers import cast_global_pointer, get_shared_pointer
from persist.gpu.unrolling import unroll
from persist.reductions import MAX_K

UNROLL = 8
LIST_NUMBERS = BULK_THREADS * (MAX_K + 1)


def create_kernel(real: Any, is_single: bool, has_offsets: bool, is_weighted: bool) -> Callable[..., None]:
    """Return the kernel for numbers of type `real`, and for k = 1 if `is_single`."""
    per_thread = PARTICLES_PER_THREAD if is_single else 1
    list_numbers = 1 if is_single else LIST_NUMBERS

    @device_function
    def measure(tile: Any, number: int, particle: Any, weights: Any) -> Any:
        matrix = rules.load_matrix(get_shared_pointer(tile), 1, COEFFICIENT_ROWS * number)
        q = rules.project_matrix(matrix, particle, has_offsets)
        return rules.compute_squared_distance(q, weights, is_weighted)

    @device_function
    def consider_matrix(number: int, context: Any) -> None:
        tile, first, particles, weights, best, best_indices = context
        for n in range(PARTICLES_PER_THREAD):
            distance = measure(tile, number, rules.load_triple(particles, 3 * n), weights)
            is_nearer = distance < best[n]
            best[n] = distance if is_nearer else best[n]
            best_indices[n] = np.int32(first + number) if is_nearer else best_indices[n]

    consider_matrices = unroll(consider_matrix, UNROLL)

    @device_function
    def find_best(plan: Any, weights: Any, item: Any, count: int, tile: Any, lists: Any, output: Any) -> None:
        distances, indices = output
        particles = cuda.local.array(OWN_NUMBERS, real)
        load_own_particles(tile, particles, PARTICLES_PER_THREAD)
        best = cuda.local.array(PARTICLES_PER_THREAD, real)
        best_indices = cuda.local.array(PARTICLES_PER_THREAD, np.int32)
        rules.clear_candidates(best, best_indices, 0, PARTICLES_PER_THREAD)
        for first in range(item.first_matrix, item.end_matrix, TILE_MATRICES):
            stage_matrices(tile, cast_global_pointer(plan[COEFFICIENTS_ADDRESS], real(0)), plan[PITCH], first)
            for base in range(0, min(TILE_MATRICES, item.end_matrix - first), UNROLL):
                consider_matrices(base, (tile, first, particles, weights, best, best_indices))
        for n in range(PARTICLES_PER_THREAD):
            particle_index = item.first_particle + n * BULK_THREADS + cuda.threadIdx.x
            if particle_index < count:
                distances[item.shard * count + particle_index] = best[n]
                indices[item.shard * count + particle_index] = best_indices[n]

    @device_function
    def find_best_k(
        plan: Any, weights: Any, item: Any, count: int, tile: Any, lists: Any, output: Any
    ) -> None:
        distances, indices = output
        list_distances, list_indices = lists
        particle = rules.load_triple(tile, 3 * cuda.threadIdx.x)
        k = plan[K]
        stride = k | 1  # odd, so that the threads' lists begin in different banks of shared memory
        own_list = cuda.threadIdx.x * stride
        rules.clear_candidates(list_distances, list_indices, own_list, k)
        worst = real(np.inf)
        for first in range(item.first_matrix, item.end_matrix, TILE_MATRICES):
            stage_matrices(tile, cast_global_pointer(plan[COEFFICIENTS_ADDRESS], real(0)), plan[PITCH], first)
            for base in range(0, min(TILE_MATRICES, item.end_matrix - first), UNROLL):
                nearer_mask = np.uint32(0)
                for step in range(UNROLL):
                    is_nearer = measure(tile, base + step, particle, weights) < worst
                    nearer_mask = np.uint32(nearer_mask | (1 << step if is_nearer else 0))
                # The threads of a warp insert together, though each has other matrices to insert.
                while nearer_mask:
                    number = base + cuda.ffs(nearer_mask) - 1
                    nearer_mask = np.uint32(nearer_mask & nearer_mask - 1)
                    distance = measure(tile, number, particle, weights)
                    if distance < worst:
                        worst = rules.insert_candidate(
                            list_distances, list_indices, own_list, k, distance, first + number
                        )
        cuda.syncthreads()  # the lists are complete; they are stored in whole lines
        first_output = (item.shard * count + item.first_particle) * k
        for index in range(
            cuda.threadIdx.x, min(BULK_THREADS, count - item.first_particle) * k, BULK_THREADS
        ):
            source = index + np.uint32(index) // np.uint32(k) * (stride - k)
            distances[first_output + index] = list_distances[source]
            indices[first_output + index] = list_indices[source]

    find_candidates = find_best if is_single else find_best_k

    def find_nearest(
        plan_address: int, particles_address: int, count: int, shard_size: int, shard_count: int, item_count: int,
        distances_address: int, indices_address: int,
    ) -> None:  # fmt: skip
        tile = cuda.shared.array(TILE_NUMBERS, real, alignment=16)
        lists = (
            get_shared_pointer(cuda.shared.array(list_numbers, real)),
            get_shared_pointer(cuda.shared.array(list_numbers, np.int32)),
        )
        plan = cast_global_pointer(plan_address, np.int64(0))
        weights = rules.load_triple(cast_global_pointer(plan_address + 8 * PARAMETERS, real(0)), 0)
        particles = cast_global_pointer(particles_address, real(0))
        output = (
            cast_global_pointer(distances_address, real(0)),
            cast_global_pointer(indices_address, np.int32(0)),
        )
        for number in range(cuda.blockIdx.x, item_count, cuda.gridDim.x):
            item = get_work_item(
                number, per_thread * BULK_THREADS, plan[PADDED_COUNT], shard_size, shard_count
            )
            stage_particles(tile, particles, item.first_particle, count, per_thread)
            find_candidates(plan, weights, item, count, tile, lists, output)

    return find_nearest
