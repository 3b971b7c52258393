"""Builds the plan and the coefficient table of one reduction of one bank. `layout` describes both."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from persist.array_types import Array
from persist.compute.reductions import layout
from persist.compute.thread_pool import compile_task
from persist.errors import InputError
from persist.reductions import Reduction
from persist.system.memory import allocate_aligned_array

PAGE_BYTES = 4096


def round_up_to_dtype(values: ArrayLike, dtype: np.dtype[Any]) -> Array:
    """Return the least numbers of `dtype` that are not below `values`, so that comparisons with them are exact."""
    exact = np.asarray(values, np.float64)
    with np.errstate(over="ignore"):
        rounded = exact.astype(dtype)
        return np.where(rounded < exact, np.nextafter(rounded, dtype.type(np.inf)), rounded)


def convert_finite(name: str, values: ArrayLike, dtype: np.dtype[Any]) -> Array:
    with np.errstate(over="ignore"):
        converted = np.asarray(values).astype(dtype)
    if not np.isfinite(converted).all():
        raise InputError(f"{name} holds a number that is too large for dtype {dtype}")
    return converted


class Plan:
    """Owns the host's plan and the memory that it names. `words` is a quick view for single words."""

    def __init__(
        self, kind: int, reduction: Reduction, matrices: Array, control: int, axes: Sequence[int] = (0, 1, 2)
    ) -> None:
        reduction.require_matrix_count(len(matrices))
        self.dtype = matrices.dtype
        self.matrix_count = len(matrices)
        self.padded_count = math.ceil(self.matrix_count / layout.MASK_BITS) * layout.MASK_BITS
        self.pitch = self.padded_count + layout.MASK_BITS
        if (
            self.pitch * self.dtype.itemsize % PAGE_BYTES == 0
        ):  # the rows would compete for the same cache sets
            self.pitch += layout.MASK_BITS
        self.has_offsets = reduction.offsets is not None
        self.coefficients = self._build_coefficients(matrices, reduction.offsets, list(axes))
        self.particle_buffer = np.empty((layout.MAX_JOB_PARTICLES, 3), self.dtype)
        self.array = np.zeros(layout.HOST_PLAN_WORDS, np.int64)
        self.address: int = self.array.ctypes.data
        self.words = self.array.data
        self.parameters = self.array[layout.PARAMETERS : layout.PLAN_WORDS].view(self.dtype)
        self.words[layout.KIND] = kind
        self.words[layout.COEFFICIENTS_ADDRESS] = self.coefficients.ctypes.data
        self.words[layout.PITCH] = self.pitch
        self.words[layout.MATRIX_COUNT] = self.matrix_count
        self.words[layout.PADDED_COUNT] = self.padded_count
        self.words[layout.ITEMSIZE] = self.dtype.itemsize
        self.words[layout.CONTROL_ADDRESS] = control
        self.words[layout.PARTICLE_BUFFER_ADDRESS] = self.particle_buffer.ctypes.data

    def _build_coefficients(self, matrices: Array, offsets: Array | None, axes: list[int]) -> Array:
        table = allocate_aligned_array((3, 4, self.pitch), self.dtype)
        table[...] = np.nan
        columns = table[: len(axes), :, : self.matrix_count]
        columns[:, :3] = matrices[:, axes].transpose(1, 2, 0)
        if offsets is None:
            columns[:, 3] = -0.0
        else:
            columns[:, 3] = convert_finite("offsets", offsets, self.dtype).reshape(-1, 3).T[axes]
        return table

    def set_task(self, run_float32_task: Callable[..., int], run_float64_task: Callable[..., int]) -> None:
        self.words[layout.TASK_ADDRESS] = compile_task(
            run_float32_task if self.dtype.itemsize == 4 else run_float64_task
        )

    def allocate_scratch(self, size_bytes: int) -> None:
        self._scratch = allocate_aligned_array((size_bytes,), np.uint8)
        self.words[layout.SCRATCH_ADDRESS] = self._scratch.ctypes.data

    def divide_into_shards(self, max_shard_count: int, min_shard_size: int) -> tuple[int, int]:
        """Return the size and the count of shards that cover the matrices, in whole mask words."""
        share = max(math.ceil(self.matrix_count / max_shard_count), min_shard_size)
        shard_size = math.ceil(share / layout.MASK_BITS) * layout.MASK_BITS
        return shard_size, math.ceil(self.matrix_count / shard_size)
