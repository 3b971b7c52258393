"""Launches the kernel that projects a large batch into device memory."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from persist.compute.kernels import build
from persist.compute.kernels.build import BULK_BLOCK_THREADS, BULK_STAGED_PARTICLES, BULK_THREAD_ELEMENTS
from persist.compute.layout import WARP_SIZE
from persist.gpu.driver import Gpu, Launcher

MAX_TILE_ELEMENTS = BULK_THREAD_ELEMENTS * BULK_BLOCK_THREADS
MAX_BLOCK_STEPS = 32  # more would reuse the coefficients for longer, but leave the last blocks running alone
MIN_BLOCKS_PER_SM = 4


class Tiling(NamedTuple):
    tile_count: int  # tiles in one row
    tile_elements: int
    tile_rows: int  # rows that one tile spans; more than 1 only if `tile_count` is 1
    block_rows: int  # rows that one block computes; a multiple of `tile_rows`


def compute_tiling(element_count: int, particle_count: int, multiprocessor_count: int) -> Tiling:
    tile_count = math.ceil(element_count / MAX_TILE_ELEMENTS)
    if tile_count > 1:
        tile_rows = 1
        tile_elements = math.ceil(element_count / (tile_count * WARP_SIZE)) * WARP_SIZE
    else:
        tile_rows = min(MAX_TILE_ELEMENTS // element_count, BULK_STAGED_PARTICLES)
        tile_elements = tile_rows * element_count
    total_steps = tile_count * particle_count // tile_rows
    block_steps = total_steps // (MIN_BLOCKS_PER_SM * multiprocessor_count)
    block_steps = max(min(block_steps, MAX_BLOCK_STEPS, BULK_STAGED_PARTICLES // tile_rows), 1)
    return Tiling(tile_count, tile_elements, tile_rows, block_steps * tile_rows)


@functools.cache
def _load_kernel(gpu: Gpu, dtype: str) -> Launcher:
    """Loading waits for the leases of any resident kernel, so it is done once in a process."""
    kernel = build.BULK_KERNEL
    return gpu.load_cubin(kernel.get_cubin(gpu, dtype), [0] * kernel.argument_count)


class BulkProjector:
    """Launches on the stream of `gpu`, which must have no resident kernel."""

    def __init__(self, gpu: Gpu, dtype: np.dtype[Any]) -> None:
        self._launcher = _load_kernel(gpu, dtype.name).copy()
        self._multiprocessor_count = gpu.get_attribute("MULTIPROCESSOR_COUNT")

    def enqueue(
        self, particles_address: int, particle_count: int, bank_address: int, element_count: int, target: int
    ) -> None:
        """Start projecting contiguous particles to the contiguous rows at the device address `target`."""
        tiling = compute_tiling(element_count, particle_count, self._multiprocessor_count)
        operands = (particles_address, bank_address, target, element_count, particle_count)
        self._launcher.arguments[:] = (*operands, *tiling)
        block_count = tiling.tile_count * math.ceil(particle_count / tiling.block_rows)
        self._launcher.enqueue(block_count, BULK_BLOCK_THREADS)

    def close(self) -> None:
        """Make `enqueue` raise Closed."""
        self._launcher.close()
