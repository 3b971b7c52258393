"""The ordinary projection kernels of the baselines that launch once per call.

One thread computes one number, so stores are coalesced. Arguments may be flat arrays or pointers.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from bench.baselines.variants import Variants
from bench.harness.config import Case
from bench.harness.timing import Project
from persist.gpu import compiler

BLOCK_THREADS = 512
INT64 = cuda.types.int64


class TypedKernel(NamedTuple):
    function: Callable[..., None]
    signature: tuple[Any, ...]


def project_particle(columns: Any, output: Any, row_size: int, x: float, y: float, t: float) -> None:
    index = cuda.grid(1)
    if index < row_size:
        output[index] = columns[index] * x + columns[row_size + index] * y + columns[2 * row_size + index] * t


def project_batch(columns: Any, output: Any, row_size: int, output_size: int, particles: Any) -> None:
    index = cuda.grid(1)
    if index < output_size:
        row = np.int64(np.uint32(index) // np.uint32(row_size))
        column = index - row * row_size
        x = particles[3 * row]
        y = particles[3 * row + 1]
        t = particles[3 * row + 2]
        output[index] = (
            columns[column] * x + columns[row_size + column] * y + columns[2 * row_size + column] * t
        )


def select_kernel(is_inline: bool, dtype: str, use_pointers: bool) -> TypedKernel:
    """With `is_inline`, the kernel takes one particle in its arguments instead of a batch in memory."""
    scalar = getattr(cuda.types, dtype)
    vector = cuda.types.CPointer(scalar) if use_pointers else scalar[::1]
    if is_inline:
        return TypedKernel(project_particle, (vector, vector, INT64, scalar, scalar, scalar))
    return TypedKernel(project_batch, (vector, vector, INT64, INT64, vector))


@functools.cache
def compile_cubin(
    kernel: Callable[..., None], signature: tuple[Any, ...], capability: tuple[int, int]
) -> bytes:
    ptx, _ = compiler.import_numba_cuda().compile_ptx(kernel, signature, cc=capability)
    return compiler.assemble_ptx(ptx, capability)


def count_blocks(case: Case) -> int:
    return -(-case.batch_size * 3 * case.matrix_count // BLOCK_THREADS)


def list_transfer_variants(case: Case, build_variant: Callable[[str, str], Project]) -> Variants:
    """Returns `build_variant(input_mode, output_mode)` for each way to move data to and from the GPU."""
    input_modes = ("inline", "mapped", "copied") if case.batch_size == 1 else ("mapped", "copied")
    return {
        f"{input_mode} in, {output_mode} out": functools.partial(build_variant, input_mode, output_mode)
        for input_mode, output_mode in itertools.product(input_modes, ("mapped", "copied"))
    }
