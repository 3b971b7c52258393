"""The SIMD loops that compute projections on the CPU."""

from typing import Any, NamedTuple

import numpy as np

from persist.compute.bank import compute_column_pitch
from persist.jit import simd
from persist.jit.compiler import compiled
from persist.jit.intrinsics import copy_bytes, fence, pointer
from persist.jit.simd import STACK_BUFFER_BYTES, VECTOR_BYTES

TILE_BYTES = 4096  # of each column of the bank; a tile stays in the first-level cache for all particles
GROUP_SIZE = 4  # particles that share each load from the bank; for a single particle, the unroll factor
MAX_SHORT_ROW_VECTORS = 4
SHORT_ROW_BATCH = 32  # short rows that are computed for each load from the bank
# A store that misses the cache is slow, especially one that spans two lines, so the output is prefetched this
# many elements ahead. In long rows, a greater distance was slower.
SHORT_ROW_PREFETCH_DISTANCE = 1024
PREFETCH_DISTANCE = 48


class Operands(NamedTuple):
    bank_address: int
    element_count: int
    source_address: int
    target_address: int
    particle_count: int
    row_pitch: int  # elements from one output row to the next


class Pointers(NamedTuple):
    """`Operands`, typed for one dtype."""

    bank: Any
    column_pitch: int
    particles: Any
    output: Any
    row_pitch: int


@compiled()
def project(operands: Operands, start: int, stop: int, itemsize: int, is_backward: bool) -> None:
    """Compute elements `start` to `stop` of every row, one tile at a time, in either order."""
    tile_size = TILE_BYTES // 4 if itemsize == 4 else TILE_BYTES // 8
    tile_start = start + ((stop - start - 1) & -tile_size) if is_backward else start
    while start <= tile_start < stop:
        tile_stop = min(tile_start + tile_size, stop)
        if itemsize == 4:
            _project_tile(operands, tile_start, tile_stop, VECTOR_BYTES // 4, np.float32(0))
        else:
            _project_tile(operands, tile_start, tile_stop, VECTOR_BYTES // 8, np.float64(0))
        tile_start += -tile_size if is_backward else tile_size


@compiled()
def project_nontemporal(operands: Operands, start: int, stop: int, itemsize: int) -> None:
    """Like `project`, with stores that bypass the caches, and so do not read each line before writing it.

    Such stores must fill whole aligned lines, which rows do not, so each chunk is computed on the stack first.
    """
    row_pitch = operands.row_pitch
    buffer_address = simd.allocate_stack_buffer()
    max_width = STACK_BUFFER_BYTES // GROUP_SIZE // itemsize
    for chunk_start in range(start, stop, max_width):
        width = min(max_width, stop - chunk_start)
        width_bytes = width * itemsize
        max_rows = STACK_BUFFER_BYTES // width_bytes & -GROUP_SIZE
        for first_row in range(0, operands.particle_count, max_rows):
            row_count = min(max_rows, operands.particle_count - first_row)
            chunk = Operands(
                operands.bank_address,
                operands.element_count,
                operands.source_address + 3 * first_row * itemsize,
                buffer_address - chunk_start * itemsize,
                row_count,
                width,
            )
            project(chunk, chunk_start, chunk_start + width, itemsize, False)
            target_address = operands.target_address + (first_row * row_pitch + chunk_start) * itemsize
            if width == row_pitch:
                _copy_nontemporal(target_address, buffer_address, row_count * width_bytes)
            else:
                for row in range(row_count):
                    row_address = target_address + row * row_pitch * itemsize
                    _copy_nontemporal(row_address, buffer_address + row * width_bytes, width_bytes)
    fence()


@compiled(inline=True)
def _copy_nontemporal(target_address: int, source_address: int, size_bytes: int) -> None:
    aligned_start = min(-target_address & VECTOR_BYTES - 1, size_bytes)
    aligned_end = aligned_start + (size_bytes - aligned_start & -VECTOR_BYTES)
    copy_bytes(target_address, source_address, aligned_start)
    for offset in range(aligned_start, aligned_end, VECTOR_BYTES):
        simd.copy_line_nontemporal(target_address + offset, source_address + offset)
    copy_bytes(target_address + aligned_end, source_address + aligned_end, size_bytes - aligned_end)


@compiled(inline=True)
def _project_tile(operands: Operands, start: int, stop: int, lanes: int, like: Any) -> None:
    pointers = Pointers(
        pointer(operands.bank_address, like),
        compute_column_pitch(operands.element_count),
        pointer(operands.source_address, like),
        pointer(operands.target_address, like),
        operands.row_pitch,
    )
    particle_count = operands.particle_count
    if operands.element_count <= MAX_SHORT_ROW_VECTORS * lanes:
        _project_short_rows(pointers, start, stop, lanes, particle_count)
        return
    first_row = 0
    while first_row + GROUP_SIZE <= particle_count:
        # Rows that are a multiple of `lanes` apart have the same offset in a cache line, so one partial vector
        # aligns the stores of the whole group.
        row_stride = max((particle_count - first_row) // GROUP_SIZE & -lanes, 1)
        for row in range(first_row, first_row + row_stride):
            group = _load_group(pointers.particles, row, row_stride)
            element = start
            if row_stride > 1:
                target_index = operands.target_address // (VECTOR_BYTES // lanes) + row * operands.row_pitch
                element = min(start + (-(target_index + start) & lanes - 1), stop)
                _project_vector(pointers, start, element - start, group, row, row_stride)
            _project_group(pointers, element, stop, lanes, group, row, row_stride)
        first_row += GROUP_SIZE * row_stride
    for row in range(first_row, particle_count):
        _project_single_row(pointers, start, stop, lanes, row)


@compiled(inline=True)
def _project_short_rows(pointers: Pointers, start: int, stop: int, lanes: int, particle_count: int) -> None:
    """Each vector of the bank stays in registers for SHORT_ROW_BATCH particles."""
    for first_row in range(0, particle_count, SHORT_ROW_BATCH):
        end_row = min(first_row + SHORT_ROW_BATCH, particle_count)
        for element in range(start, stop, lanes):
            columns = _load_columns(pointers, element, stop - element)
            for row in range(first_row, end_row):
                index = row * pointers.row_pitch + element
                simd.prefetch(pointers.output, index + SHORT_ROW_PREFETCH_DISTANCE)
                values = simd.multiply_add(columns, _load_particle(pointers.particles, row))
                simd.store_masked(pointers.output, index, stop - element, values)


@compiled(inline=True)
def _project_single_row(pointers: Pointers, element: int, stop: int, lanes: int, row: int) -> None:
    group = (_load_particle(pointers.particles, row),)
    while element + GROUP_SIZE * lanes <= stop:
        for _ in range(GROUP_SIZE):
            _project_vector(pointers, element, lanes, group, row, 0)
            element += lanes
    while element < stop:
        _project_vector(pointers, element, stop - element, group, row, 0)
        element += lanes


@compiled(inline=True)
def _project_group(
    pointers: Pointers, element: int, stop: int, lanes: int, group: Any, row: int, row_stride: int
) -> None:
    while element + lanes <= stop:
        _project_vector(pointers, element, lanes, group, row, row_stride)
        element += lanes
    if element < stop:
        _project_vector(pointers, element, stop - element, group, row, row_stride)


@compiled(inline=True)
def _project_vector(
    pointers: Pointers, element: int, lane_count: int, group: Any, row: int, row_stride: int
) -> None:
    """Compute up to one vector of elements for each particle of `group`."""
    columns = _load_columns(pointers, element, lane_count)
    for member in range(len(group)):
        index = (row + member * row_stride) * pointers.row_pitch + element
        simd.prefetch(pointers.output, index + PREFETCH_DISTANCE)
        simd.store_masked(pointers.output, index, lane_count, simd.multiply_add(columns, group[member]))


@compiled(inline=True)
def _load_columns(pointers: Pointers, element: int, lane_count: int) -> Any:
    return (
        simd.load_masked(pointers.bank, element, lane_count),
        simd.load_masked(pointers.bank, pointers.column_pitch + element, lane_count),
        simd.load_masked(pointers.bank, 2 * pointers.column_pitch + element, lane_count),
    )


@compiled(inline=True)
def _load_particle(particles: Any, row: int) -> Any:
    return particles[3 * row], particles[3 * row + 1], particles[3 * row + 2]


@compiled(inline=True)
def _load_group(particles: Any, row: int, row_stride: int) -> Any:
    return (
        _load_particle(particles, row),
        _load_particle(particles, row + row_stride),
        _load_particle(particles, row + 2 * row_stride),
        _load_particle(particles, row + 3 * row_stride),
    )
