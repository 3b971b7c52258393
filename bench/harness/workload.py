"""Seeded banks and particles, identical in every process, and the check of their projections."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.harness.config import Case
from bench.harness.rows import WrongResult

type Array = NDArray[Any]

POOL_SIZE = 1 << 16  # a longer stream repeats the same particles
INPUT_COUNT = 256
CHECK_CHUNK_SIZE = 1 << 16  # numbers; the reference then stays in the cache


@functools.cache
def make_bank(dtype: str, matrix_count: int, seed: int = 0) -> Array:
    return np.random.default_rng([matrix_count, seed]).uniform(-1, 1, (matrix_count, 3, 3)).astype(dtype)


@functools.cache
def make_bank_columns(dtype: str, matrix_count: int) -> Array:
    """Returns the bank as (3, 3M), so that `particles @ columns` is every projection, in order."""
    return np.ascontiguousarray(make_bank(dtype, matrix_count).reshape(-1, 3).T)


@functools.cache
def make_particle_pool(dtype: str) -> Array:
    return np.random.default_rng(1).uniform(-1, 1, (POOL_SIZE, 3)).astype(dtype)


def make_inputs(case: Case) -> list[Array]:
    """Returns arguments for successive calls, which differ in every row. A single particle has shape (3,)."""
    pool = make_particle_pool(case.dtype)
    if case.batch_size == 1:
        return list(pool[:INPUT_COUNT])
    return [pool[start : start + case.batch_size] for start in range(INPUT_COUNT)]


def check_projections(projections: Array, case: Case, particles: Array) -> None:
    """Raises `WrongResult` unless every number equals the float64 result, within the rounding of `case.dtype`."""
    particles = particles.reshape(-1, 3).astype(np.float64)
    columns = make_bank_columns(case.dtype, case.matrix_count)
    tolerance = 8 * np.finfo(case.dtype).eps * np.abs(particles).max(initial=1)  # a sum of three products
    if projections.dtype != case.dtype or projections.size != len(particles) * columns.shape[1]:
        raise WrongResult(
            f"{len(particles)} particles produced dtype={projections.dtype}, shape={projections.shape}"
        )
    actual = projections.reshape(len(particles), -1)
    step = max(CHECK_CHUNK_SIZE // actual.shape[1], 1)
    for start in range(0, len(particles), step):
        # Not matmul: BLAS leaves threads spinning, which would slow the next row.
        expected = np.einsum("nk,ke->ne", particles[start : start + step], columns)
        error = np.abs(expected - actual[start : start + step]).max()
        if not error <= tolerance:
            raise WrongResult(f"the projections have error={error:g}, above tolerance={tolerance:g}")
