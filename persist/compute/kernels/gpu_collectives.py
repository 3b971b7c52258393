"""Sums and minima over the threads of a warp or a block. Every thread of it must make the call."""

from typing import Any

import numpy as np
from numba import cuda

from persist.compute.layout import WARP_SIZE
from persist.gpu.intrinsics import device_function

ALL_LANES = 0xFFFF_FFFF


@device_function
def get_lane() -> Any:
    return np.int32(cuda.threadIdx.x & WARP_SIZE - 1)


@device_function
def get_warp() -> Any:
    return np.int32(np.uint32(cuda.threadIdx.x) // np.uint32(WARP_SIZE))


@device_function
def sum_up_to_lane(value: Any) -> Any:
    """Return the int32 sum over this lane and the lower ones."""
    total = np.int32(value)
    for level in range(5):
        lower = cuda.shfl_up_sync(ALL_LANES, total, 1 << level)
        total = np.int32(total + lower if get_lane() >= 1 << level else total)
    return total


@device_function
def sum_over_warp(value: Any) -> Any:
    return cuda.shfl_sync(ALL_LANES, sum_up_to_lane(value), WARP_SIZE - 1)


@device_function
def is_before(key: int, index: Any, other_key: int, other_index: Any) -> bool:
    return bool((key < other_key) | ((key == other_key) & (index < other_index)))


@device_function
def find_least_in_lanes(key: int, index: Any, level_count: int) -> tuple[int, Any]:
    """Return the least (int64 key, int32 index) among each `2 ** level_count` neighbouring lanes."""
    for level in range(level_count):
        other_key = cuda.shfl_xor_sync(ALL_LANES, key, 1 << level)
        other_index = cuda.shfl_xor_sync(ALL_LANES, index, 1 << level)
        is_other_less = is_before(other_key, other_index, key, index)
        key = other_key if is_other_less else key
        index = other_index if is_other_less else index
    return key, index


@device_function
def find_least_in_block(key: int, index: Any, scratch: Any, call_number: int) -> tuple[int, Any]:
    """The same for a block of eight warps. `scratch` is a shared (2, 8, 2) int64 array.

    Successive calls alternate between its halves, so that one barrier is enough.
    """
    half = call_number & 1
    key, index = find_least_in_lanes(key, index, 5)
    if get_lane() == 0:
        scratch[half, np.uint32(get_warp()), 0] = key
        scratch[half, np.uint32(get_warp()), 1] = index
    cuda.syncthreads()
    warp = np.uint32(get_lane() & 7)
    return find_least_in_lanes(scratch[half, warp, 0], np.int32(scratch[half, warp, 1]), 3)
