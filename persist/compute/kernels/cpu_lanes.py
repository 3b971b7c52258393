"""What the CPU's reduction kernels share. LLVM vectorizes their inner loops, which run over *lanes*.

With many particles, each lane has a particle and the matrices pass one by one. With few, each lane has a matrix.
"""

from typing import Any

import numpy as np

from persist.compute.layout import THREAD_POOL_ADDRESS
from persist.compute.reductions.layout import (
    COEFFICIENTS_ADDRESS,
    CONTROL_ADDRESS,
    ITEMSIZE,
    PADDED_COUNT,
    PARAMETERS,
)
from persist.compute.thread_pool import get_task_range
from persist.jit.compiler import compiled
from persist.jit.intrinsics import load_acquire, pointer
from persist.jit.simd import STACK_ARRAY_LENGTH, allocate_stack_array

LANES = STACK_ARRAY_LENGTH
LANE_MULTIPLE = 32  # so that no loop has a scalar remainder; a constant length would be unrolled, and spill
MIN_LANE_PARTICLES = 24  # fewer are taken one at a time
MIN_TASK_PARTICLES = 64  # with fewer for each, the threads divide the matrices
TILE_MATRICES = 512  # that stay in the first-level cache while a few particles pass
BANK_READ_PARTICLES = 4  # reading the coefficients takes as long as reducing this many particles


@compiled(inline=True)
def get_words(plan: int) -> Any:
    return pointer(plan, np.int64(0))


@compiled(inline=True)
def get_coefficients(plan: int, like: Any) -> Any:
    return pointer(get_words(plan)[COEFFICIENTS_ADDRESS], like)


@compiled(inline=True)
def get_parameters(plan: int, like: Any) -> Any:
    return pointer(plan + 8 * PARAMETERS, like)


@compiled(inline=True)
def get_thread_pool(plan: int) -> int:
    return load_acquire(get_words(plan)[CONTROL_ADDRESS], THREAD_POOL_ADDRESS)


@compiled(inline=True)
def estimate_cost_bytes(plan: int, count: int) -> int:
    """For `thread_pool.run_job`: Nearest or Gate takes as long for a pair as copying half a number does."""
    words = get_words(plan)
    return int((count + BANK_READ_PARTICLES) * words[PADDED_COUNT] * words[ITEMSIZE] // 2)


@compiled(inline=True)
def allocate_particle_lanes(like: Any) -> Any:
    return allocate_stack_array(like), allocate_stack_array(like), allocate_stack_array(like)


@compiled(inline=True)
def count_lanes(count: int) -> int:
    return count + LANE_MULTIPLE - 1 & -LANE_MULTIPLE


@compiled(inline=True)
def load_particle_lanes(lanes: Any, particles: Any, first: int, count: int) -> None:
    """Lanes from `count` on become NaN, which matches nothing."""
    x, y, t = lanes
    for lane in range(count):
        x[lane] = particles[3 * (first + lane)]
        y[lane] = particles[3 * (first + lane) + 1]
        t[lane] = particles[3 * (first + lane) + 2]
    for lane in range(count, count_lanes(count)):
        x[lane] = y[lane] = t[lane] = np.nan


@compiled(inline=True)
def get_lane_particle(lanes: Any, lane: int) -> Any:
    return lanes[0][lane], lanes[1][lane], lanes[2][lane]


@compiled(inline=True)
def select_bit(condition: bool, bit: int) -> Any:
    return np.uint32(np.uint32(1) << np.uint32(bit)) if condition else np.uint32(0)


@compiled(inline=True)
def get_particle_range(count: int, task_index: int, task_count: int) -> tuple[int, int]:
    """Return a task's share of `count` particles, in whole sets of lanes."""
    start, stop = get_task_range(count_lanes(count) // LANE_MULTIPLE, task_index, task_count)
    return min(start * LANE_MULTIPLE, count), min(stop * LANE_MULTIPLE, count)
