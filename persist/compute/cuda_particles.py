"""Particles that the caller keeps in a CUDA array."""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from persist.array_types import Array
from persist.compute.cuda_arrays import describe_cuda_array, is_cuda_array, require_layout
from persist.errors import InputError

if TYPE_CHECKING:
    from persist.gpu.foreign_memory import ForeignMemory

__all__ = [
    "CudaParticles",
    "download_particles",
    "get_foreign_memory",
    "import_cuda_particles",
    "is_cuda_array",
]


class CudaParticles(NamedTuple):
    """Contiguous rows of [x, y, t] in device memory."""

    address: int
    particle_count: int
    is_single: bool  # whether the array has shape (3,)
    buffer_id: int  # of its allocation, for `CudaBackend.register_device_memory`
    owner: object  # keeps the memory allocated


@functools.cache
def get_foreign_memory() -> "ForeignMemory":
    """Shared by all engines, and never closed: releasing a module would wait for every kernel on the GPU."""
    from persist.gpu.foreign_memory import ForeignMemory

    return ForeignMemory()


def import_cuda_particles(particles: object, dtype: np.dtype[Any]) -> CudaParticles:
    """Validate a CUDA array of particles, and wait for the work that its library has queued for it."""
    array = describe_cuda_array(particles, "particles")
    if len(array.shape) not in (1, 2) or array.shape[-1] != 3:
        raise InputError(f"particles must have shape (N, 3) or (3,), not {array.shape}")
    require_layout(array, "particles", dtype)
    is_single = len(array.shape) == 1
    particle_count = 1 if is_single else array.shape[0]
    buffer_id = (
        get_foreign_memory().acquire(array.address, array.stream, "particles") if particle_count else 0
    )
    return CudaParticles(array.address, particle_count, is_single, buffer_id, array.owner)


def download_particles(particles: CudaParticles, dtype: np.dtype[Any]) -> Array:
    """Return a copy in host memory, with shape (N, 3)."""
    rows = np.empty((particles.particle_count, 3), dtype)
    if particles.particle_count:
        get_foreign_memory().gpu.download(rows, particles.address)
    return rows
