"""The kernel that projects a large batch into device memory, with an ordinary launch on the whole GPU.

A block keeps the coefficients of one *tile* of the output in registers, and applies them to consecutive
particles. A long row is divided into several tiles; short rows are joined, so that one tile holds several.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from persist.compute.kernels.build import BULK_BLOCK_THREADS, BULK_STAGED_PARTICLES, BULK_THREAD_ELEMENTS
from persist.compute.kernels.gpu_projection import compute_element, divide_uint32, load_coefficients
from persist.gpu.intrinsics import device_function, make_global_pointer, store_if

COEFFICIENTS_SHAPE = (BULK_THREAD_ELEMENTS, 3)
STAGED_COORDINATES = 3 * BULK_STAGED_PARTICLES


@device_function
def load_particle(staged: Any, row: Any) -> tuple[Any, Any, Any]:
    offset = np.uint32(3 * row)
    return staged[offset], staged[offset + np.uint32(1)], staged[offset + np.uint32(2)]


@device_function
def project_element(coefficients: Any, register: int, particle: tuple[Any, Any, Any]) -> Any:
    x, y, t = particle
    return compute_element(
        coefficients[register, 0], coefficients[register, 1], coefficients[register, 2], x, y, t
    )


def create_kernel(dtype: str) -> Callable[..., None]:
    """Return the kernel's Python function for `dtype`. `bulk_projector.Tiling` describes its last arguments."""
    float_type = np.dtype(dtype).type

    def project_tiles(
        particles: Any,
        bank_address: int,
        output_address: int,
        element_count: int,
        particle_count: int,
        tile_count: int,
        tile_elements: int,
        tile_rows: int,
        block_rows: int,
    ) -> None:
        staged = cuda.shared.array(STAGED_COORDINATES, float_type)
        coefficients = cuda.local.array(COEFFICIENTS_SHAPE, float_type)
        row_offsets = cuda.local.array(BULK_THREAD_ELEMENTS, np.uint32)  # of each element, within the tile
        thread = cuda.threadIdx.x
        row_group = divide_uint32(cuda.blockIdx.x, tile_count)
        tile_start = (cuda.blockIdx.x - row_group * tile_count) * tile_elements
        first_row = row_group * block_rows
        row_count = np.uint32(min(block_rows, particle_count - first_row))

        bank = make_global_pointer(bank_address, particles)
        for register in range(BULK_THREAD_ELEMENTS):
            tile_index = thread + register * BULK_BLOCK_THREADS
            if tile_rows == 1:
                row_offset = 0 if tile_start + tile_index < element_count else 1
            else:
                row_offset = divide_uint32(tile_index, element_count)
            element = min(tile_start + tile_index - row_offset * element_count, element_count - 1)
            load_coefficients(bank, element_count, element, coefficients, register)
            is_in_tile = tile_index < tile_elements and row_offset < tile_rows
            row_offsets[register] = row_offset if is_in_tile else block_rows
        for index in range(thread, 3 * row_count, BULK_BLOCK_THREADS):
            staged[np.uint32(index)] = particles[3 * first_row + index]
        cuda.syncthreads()

        output = make_global_pointer(output_address, particles)
        output_index = first_row * element_count + tile_start + thread
        step_row = np.uint32(0)
        if (
            tile_rows == 1
        ):  # the common case, with a third of the instructions: one particle serves every element
            while step_row < row_count:
                particle = load_particle(staged, step_row)
                for register in range(BULK_THREAD_ELEMENTS):
                    value = project_element(coefficients, register, particle)
                    store_if(
                        row_offsets[register] == 0,
                        output,
                        output_index + register * BULK_BLOCK_THREADS,
                        value,
                    )
                step_row = np.uint32(step_row + 1)
                output_index += element_count
        else:
            while step_row < row_count:
                for register in range(BULK_THREAD_ELEMENTS):
                    row = np.uint32(step_row + row_offsets[register])
                    particle = load_particle(staged, row if row < row_count else step_row)
                    value = project_element(coefficients, register, particle)
                    store_if(row < row_count, output, output_index + register * BULK_BLOCK_THREADS, value)
                step_row = np.uint32(step_row + tile_rows)
                output_index += tile_rows * element_count

    return project_tiles
