"""Validates the `out` parameter of `Engine.project`."""

from typing import Any

import numpy as np

from persist.array_types import Array
from persist.compute.cuda_arrays import CudaArray, describe_cuda_array, require_layout
from persist.errors import InputError


def compute_result_shape(particle_count: int, matrix_count: int, is_single: bool) -> tuple[int, ...]:
    return (matrix_count, 3) if is_single else (particle_count, matrix_count, 3)


def validate_host_output(out: object, shape: tuple[int, ...], batch: Array, buffers: Array) -> Array:
    """Return `out` as a plain array. `buffers` are the engine's output buffers."""
    if not isinstance(out, np.ndarray) or np.ma.isMaskedArray(out):
        device = f" on device {out.device}" if hasattr(out, "device") else ""
        raise InputError(f"out must be a NumPy array or a CUDA array, not {type(out).__name__}{device}")
    _require_shape(out.shape, shape)
    if out.dtype != buffers.dtype:
        raise InputError(f"out must have the engine's dtype {buffers.dtype}, not {out.dtype}")
    if not out.flags.c_contiguous:
        raise InputError(f"out must be C-contiguous, but has strides {out.strides} in bytes")
    if not out.flags.aligned:
        raise InputError(f"out must be aligned to {out.itemsize} bytes, but is at {out.ctypes.data:#x}")
    if not out.flags.writeable:
        raise InputError("out is read-only")
    if np.may_share_memory(out, batch):
        raise InputError("out overlaps particles")
    if np.may_share_memory(out, buffers):
        raise InputError("out overlaps the engine's output buffers: it must not be a borrowed result")
    return np.asarray(out)


def validate_cuda_output(out: object, shape: tuple[int, ...], dtype: np.dtype[Any]) -> CudaArray:
    if getattr(out, "requires_grad", False):
        raise InputError(
            "out has requires_grad=True, but autograd cannot record this write; pass out.detach()"
        )
    array = describe_cuda_array(out, "out")
    _require_shape(array.shape, shape)
    require_layout(array, "out", dtype)
    if array.is_read_only:
        raise InputError("out is read-only")
    return array


def _require_shape(shape: tuple[int, ...], expected_shape: tuple[int, ...]) -> None:
    if shape != expected_shape:
        raise InputError(f"out must have shape {expected_shape}, not {shape}")
