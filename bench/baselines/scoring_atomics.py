"""The ordinary scoring kernel: images in device memory, a global atomic per vote, then a pass to sum and clear."""

import contextlib
from typing import Any

import numpy as np
from numba import cuda

from bench.baselines.kernels import INT64, TypedKernel, compile_cubin
from bench.baselines.scoring import ScoreVariants, fill_columns
from bench.harness.events import Score, Sensor
from bench.harness.workload import Array
from persist.gpu.driver import Gpu
from persist.gpu.intrinsics import add_atomically
from persist.system.memory import allocate_aligned_array

BLOCK_THREADS = 256
WARP_COUNT = BLOCK_THREADS // 32
EVENTS_PER_BLOCK = 4 * BLOCK_THREADS
CELLS_PER_BLOCK = 32 * BLOCK_THREADS
MATRIX_BYTES = 24  # two rows of float32
MOMENTS_BYTES = 16  # the sum and the sum of squares, as int64
ZERO = np.float32(0)
HALF = np.float32(0.5)
FLOAT32_POINTER = cuda.types.CPointer(cuda.types.float32)
INT32_POINTER = cuda.types.CPointer(cuda.types.int32)
INT64_POINTER = cuda.types.CPointer(INT64)


def scatter_votes(
    bank: Any, columns: Any, images: Any, event_count: int, blocks_per_image: int, width: int, height: int
) -> None:
    matrix: Any = np.int64(np.uint32(cuda.blockIdx.x) // np.uint32(blocks_per_image))
    first = (cuda.blockIdx.x - matrix * blocks_per_image) * EVENTS_PER_BLOCK + cuda.threadIdx.x
    # Loaded before the loop: the compiler cannot hoist loads past the atomics.
    a, b, c = bank[6 * matrix], bank[6 * matrix + 1], bank[6 * matrix + 2]
    d, e, f = bank[6 * matrix + 3], bank[6 * matrix + 4], bank[6 * matrix + 5]
    for step in range(EVENTS_PER_BLOCK // BLOCK_THREADS):
        index = first + step * BLOCK_THREADS
        if index < event_count:
            x = columns[index]
            y = columns[event_count + index]
            dt = columns[2 * event_count + index]
            u = a * x + b * y + c * dt + HALF
            v = d * x + e * y + f * dt + HALF
            if (u >= ZERO) & (u < np.float32(width)) & (v >= ZERO) & (v < np.float32(height)):
                cell: Any = np.int32(np.int32(v) * width + np.int32(u))
                add_atomically(images, matrix * width * height + cell, np.int32(1))


def sum_and_clear(images: Any, moments: Any, pixel_count: int, blocks_per_image: int) -> None:
    thread = cuda.threadIdx.x
    matrix: Any = np.int64(np.uint32(cuda.blockIdx.x) // np.uint32(blocks_per_image))
    first = (cuda.blockIdx.x - matrix * blocks_per_image) * CELLS_PER_BLOCK + thread
    total = 0
    total_of_squares = 0
    for step in range(CELLS_PER_BLOCK // BLOCK_THREADS):
        index = first + step * BLOCK_THREADS
        value: Any = images[matrix * pixel_count + min(index, pixel_count - 1)]
        value = value if index < pixel_count else np.int32(0)
        total += value
        total_of_squares += value * value
    for step in range(CELLS_PER_BLOCK // BLOCK_THREADS):
        index = first + step * BLOCK_THREADS
        if index < pixel_count:
            images[matrix * pixel_count + index] = 0
    for distance in (16, 8, 4, 2, 1):
        total += cuda.shfl_down_sync(0xFFFFFFFF, total, distance)
        total_of_squares += cuda.shfl_down_sync(0xFFFFFFFF, total_of_squares, distance)
    warp_moments = cuda.shared.array((WARP_COUNT, 2), np.int64)
    if thread & 31 == 0:
        warp_moments[thread >> 5, 0] = total
        warp_moments[thread >> 5, 1] = total_of_squares
    cuda.syncthreads()
    if thread < 2:
        block_moment = 0
        for warp in range(WARP_COUNT):
            block_moment += warp_moments[warp, thread]
        add_atomically(moments, 2 * matrix + thread, block_moment)


KERNELS = (
    TypedKernel(scatter_votes, (FLOAT32_POINTER, FLOAT32_POINTER, INT32_POINTER, INT64, INT64, INT64, INT64)),
    TypedKernel(sum_and_clear, (INT32_POINTER, INT64_POINTER, INT64, INT64)),
)


def open_variants(bank: Array, sensor: Sensor, events: Array) -> ScoreVariants:
    """The variants differ in the number of images that are built at once: a few stay in the L2 cache."""
    width, height = sensor
    event_count = len(events)
    pixel_count = width * height
    event_blocks = -(-event_count // EVENTS_PER_BLOCK)
    cell_blocks = -(-pixel_count // CELLS_PER_BLOCK)
    with contextlib.closing(Gpu()) as gpu, gpu.make_current():
        scatter_launcher, sum_launcher = (
            gpu.load_cubin(compile_cubin(*kernel, gpu.capability), [0] * len(kernel.signature))
            for kernel in KERNELS
        )
        staging = allocate_aligned_array((3, event_count), np.float32, for_device=True)
        moments = allocate_aligned_array((len(bank), 2), np.int64, for_device=True)
        gpu.register_host_memory(staging)
        gpu.register_host_memory(moments)
        images_bytes = 4 * pixel_count * len(bank)
        bank_address = gpu.allocate(MATRIX_BYTES * len(bank))
        columns_address = gpu.allocate(staging.nbytes)
        images_address = gpu.allocate(images_bytes)
        moments_address = gpu.allocate(moments.nbytes)
        gpu.upload(bank_address, np.ascontiguousarray(bank[:, :2], np.float32))
        gpu.enqueue_clear(images_address, images_bytes)

        def build_variant(max_image_count: int) -> Score:
            def score(events: Array) -> Array:
                gpu.enqueue_upload(columns_address, fill_columns(events, staging))
                gpu.enqueue_clear(moments_address, moments.nbytes)
                for first in range(0, len(bank), max_image_count):
                    image_count = min(max_image_count, len(bank) - first)
                    addresses = (bank_address + MATRIX_BYTES * first, columns_address, images_address)
                    scatter_launcher.arguments[:] = (*addresses, event_count, event_blocks, width, height)
                    output_address = moments_address + MOMENTS_BYTES * first
                    sum_launcher.arguments[:] = (images_address, output_address, pixel_count, cell_blocks)
                    scatter_launcher.enqueue(image_count * event_blocks, BLOCK_THREADS)
                    sum_launcher.enqueue(image_count * cell_blocks, BLOCK_THREADS)
                gpu.download(moments, moments_address)
                return moments[:, 1] / pixel_count - (moments[:, 0] / pixel_count) ** 2

            return score

        cached_image_count = max(gpu.get_attribute("L2_CACHE_SIZE") // 2 // (4 * pixel_count), 2)
        for image_count in sorted({cached_image_count // 2, cached_image_count, len(bank)}):
            yield f"{image_count} at once", build_variant(image_count)
