"""A validated bank of matrices, in the layout that the backends read."""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from persist.array_types import Array
from persist.compute import layout
from persist.data.matrices import as_matrices, compute_bank_version, get_bank_time_unit, validate_matrices
from persist.jit.compiler import compile_entry_point, compiled, get_array_type
from persist.jit.intrinsics import pointer

CACHE_LINE_BYTES = 8 * layout.CACHE_LINE_WORDS

compute_column_pitch = compiled(inline=True)(layout.compute_column_pitch)


@compiled(nogil=True)
def transpose_to_columns(matrices: Array, buffer: Array) -> int:
    """Write contiguous `matrices` to `buffer` as columns. Returns their address, or 0 if a value is not finite."""
    address = int(buffer.ctypes.data) + CACHE_LINE_BYTES - 1 & -CACHE_LINE_BYTES
    like = matrices.dtype.type(0)
    rows = pointer(matrices.ctypes.data, like)
    columns = pointer(address, like)
    element_count = 3 * len(matrices)
    column_pitch = compute_column_pitch(element_count)
    is_finite = True
    for element in range(element_count):
        for column in range(3):
            value = rows[3 * element + column]
            columns[column * column_pitch + element] = value
            is_finite &= value - value == 0
    return address if is_finite else 0


@cache
def _compile_transpose(dtype: np.dtype[Any]) -> Callable[[Array, Array], int]:
    return compile_entry_point(transpose_to_columns, get_array_type(dtype, 3), get_array_type(np.uint8, 1))


class Bank:
    """M finite 3x3 matrices, stored as three columns in `size_bytes` at `address`.

    Element `3 * m + r` of column k is `bank[m, r, k]`. One particle's projections are then a single flat loop,
    `out[e] = fma(column_2[e], t, fma(column_1[e], y, column_0[e] * x))`, over its 3M elements.
    """

    def __init__(self, matrices: ArrayLike, dtype: np.dtype[Any]) -> None:
        values = as_matrices(matrices, dtype)
        self.dtype = dtype
        self.time_unit = get_bank_time_unit(matrices)
        self.matrix_count = len(values)
        self.element_count = 3 * self.matrix_count
        self.row_bytes = self.element_count * dtype.itemsize
        self.size_bytes = 3 * layout.compute_column_pitch(self.element_count) * dtype.itemsize
        self._buffer = np.empty(self.size_bytes + CACHE_LINE_BYTES, np.uint8)
        self.address = _compile_transpose(dtype)(values, self._buffer)
        if not self.address:
            validate_matrices(values, dtype)  # raises an error that names the matrix

    def _view_matrices(self) -> Array:
        """Return the columns as a strided (M, 3, 3) array."""
        itemsize = self.dtype.itemsize
        offset = self.address - self._buffer.ctypes.data
        strides = (3 * itemsize, itemsize, self.size_bytes // 3)
        return np.ndarray((self.matrix_count, 3, 3), self.dtype, self._buffer, offset, strides)

    def get_matrices(self, indices: Array) -> Array:
        """Return a new contiguous (N, 3, 3) array of the matrices at `indices`."""
        return np.ascontiguousarray(self._view_matrices()[indices])

    @cached_property
    def version(self) -> str:
        """Computed on demand, because hashing takes several times as long as creating the bank."""
        return compute_bank_version(np.ascontiguousarray(self._view_matrices()))
