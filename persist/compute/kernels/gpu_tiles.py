"""Staging for the bulk kernels of Nearest and Gate: each thread keeps particles, and tiles of matrices pass."""

from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from persist.compute.reductions.layout import BULK_THREADS, COEFFICIENT_ROWS, PARTICLES_PER_THREAD
from persist.gpu.intrinsics import device_function
from persist.jit.portable import to_int64

OWN_NUMBERS = 3 * PARTICLES_PER_THREAD
TILE_MATRICES = BULK_THREADS
TILE_NUMBERS = max(TILE_MATRICES * COEFFICIENT_ROWS, 3 * PARTICLES_PER_THREAD * BULK_THREADS)


class WorkItem(NamedTuple):
    """One block's particles, from `first_particle` on, against the matrices of one shard."""

    shard: int
    first_particle: int
    first_matrix: int
    end_matrix: int


@device_function
def get_work_item(
    number: int, particles_per_block: int, padded_count: int, shard_size: int, shard_count: int
) -> WorkItem:
    group = to_int64(np.uint32(number) // np.uint32(shard_count))
    shard = number - group * shard_count
    return WorkItem(
        shard, group * particles_per_block, shard * shard_size, min((shard + 1) * shard_size, padded_count)
    )


@device_function
def stage_particles(tile: Any, particles: Any, first: int, count: int, per_thread: int) -> None:
    """Read whole lines, since the particles may be across the bus. Those from `count` on become NaN."""
    cuda.syncthreads()  # every thread has finished with the tile
    for step in range(3 * per_thread):
        index = step * BULK_THREADS + cuda.threadIdx.x
        tile[np.uint32(index)] = (
            particles[3 * first + index] if 3 * first + index < 3 * count else np.float32(np.nan)
        )
    cuda.syncthreads()


@device_function
def load_own_particles(tile: Any, particles: Any, per_thread: int) -> None:
    """Copy this thread's staged particles to a local array. NVVM hangs on a tuple of tuples indexed in a loop."""
    for n in range(per_thread):
        for axis in range(3):
            particles[3 * n + axis] = tile[np.uint32(3 * (n * BULK_THREADS + cuda.threadIdx.x) + axis)]


@device_function
def stage_matrices(tile: Any, coefficients: Any, pitch: int, first: int) -> None:
    """Make each matrix contiguous, so that three vector loads fetch it."""
    cuda.syncthreads()  # every thread has finished with the tile
    matrix_index = min(first + cuda.threadIdx.x, pitch - 1)
    for row in range(COEFFICIENT_ROWS):
        tile[np.uint32(COEFFICIENT_ROWS * cuda.threadIdx.x + row)] = coefficients[row * pitch + matrix_index]
    cuda.syncthreads()
