"""Describes and validates other libraries' CUDA arrays, without loading those libraries or CUDA."""

from typing import Any, NamedTuple

import numpy as np

from persist.errors import InputError
from persist.jit import dlpack_abi

LEGACY_STREAM = 1  # CUDA's default stream, in DLPack, in the CUDA array interface and in the driver
_CUDA_DEVICE_TYPES = (dlpack_abi.CUDA_DEVICE, dlpack_abi.CUDA_MANAGED_DEVICE)
_HOST_TYPES = frozenset({np.ndarray, list, tuple})
_EXPORT_ERRORS = (BufferError, RuntimeError, TypeError, ValueError)
_DTYPE_NAMES = {np.dtype(name): name for name in ("float32", "float64")}  # `dtype.name` takes microseconds


class CudaArray(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes; None means C-contiguous
    dtype_name: str
    is_read_only: bool
    stream: int  # the memory may be accessed once the work now queued on this stream has finished
    owner: object  # keeps the memory allocated


def is_cuda_array(array: Any) -> bool:
    """Whether `array` exports memory on a CUDA device."""
    if type(array) in _HOST_TYPES:
        return False
    try:
        if api := dlpack_abi.find_exchange_api(array):
            return api.describe_tensor(array).device_type in _CUDA_DEVICE_TYPES
        if hasattr(array, "__dlpack_device__"):
            return array.__dlpack_device__()[0] in _CUDA_DEVICE_TYPES
        return hasattr(array, "__cuda_array_interface__")
    except _EXPORT_ERRORS:  # such as a sparse tensor, which is then rejected as a host array
        return False


def describe_cuda_array(array: Any, name: str) -> CudaArray:
    """Describe an array for which `is_cuda_array` is true. `name` is its parameter, for error messages."""
    try:
        if api := dlpack_abi.find_exchange_api(array):
            tensor = api.describe_tensor(array)
            return _describe_tensor(tensor, 0, api.get_current_stream(tensor), array)
        interface = getattr(array, "__cuda_array_interface__", {})
        if "stream" in interface or not hasattr(array, "__dlpack__"):  # versions before 3 name no stream
            return _describe_interface(interface, array)
        capsule = _export_capsule(array)
        tensor, flags = dlpack_abi.read_capsule(capsule)
        return _describe_tensor(tensor, flags, LEGACY_STREAM, capsule)
    except (*_EXPORT_ERRORS, KeyError) as error:
        raise InputError(f"{name} cannot be used as a CUDA array: {error}") from error


def require_layout(array: CudaArray, name: str, dtype: np.dtype[Any]) -> None:
    """Raise InputError unless `array` holds aligned, C-contiguous values of `dtype`."""
    if array.dtype_name != _DTYPE_NAMES[dtype]:
        raise InputError(f"{name} must have the engine's dtype {dtype}, not {array.dtype_name}")
    if array.strides is not None and all(array.shape):
        expected_stride = dtype.itemsize
        for length, stride in zip(array.shape[::-1], array.strides[::-1], strict=True):
            if length > 1 and stride != expected_stride:
                raise InputError(f"{name} must be C-contiguous, but has strides {array.strides} in bytes")
            expected_stride *= length
    if array.address % dtype.itemsize:
        raise InputError(f"{name} must be aligned to {dtype.itemsize} bytes, but is at {array.address:#x}")


def _export_capsule(array: Any) -> object:
    """The exporter makes the stream that is passed wait for its own current stream."""
    try:
        return array.__dlpack__(stream=LEGACY_STREAM, max_version=(dlpack_abi.MAJOR_VERSION, 0), copy=False)
    except TypeError:  # an exporter from before DLPack 1.0
        return array.__dlpack__(stream=LEGACY_STREAM)


def _describe_tensor(tensor: dlpack_abi.Tensor, flags: int, stream: int, owner: object) -> CudaArray:
    strides = None
    if tensor.strides:
        itemsize = tensor.type_bits // 8
        strides = tuple([stride * itemsize for stride in tensor.strides[: tensor.ndim]])
    return CudaArray(
        address=tensor.data + tensor.byte_offset,
        shape=tuple(tensor.shape[: tensor.ndim]),
        strides=strides,
        dtype_name=tensor.get_dtype_name(),
        is_read_only=bool(flags & dlpack_abi.READ_ONLY_FLAG),
        stream=stream,
        owner=owner,
    )


def _describe_interface(interface: dict[str, Any], owner: object) -> CudaArray:
    if interface.get("mask") is not None:
        raise ValueError("it has a mask")
    address, is_read_only = interface["data"]
    strides = interface.get("strides")
    dtype = np.dtype(interface["typestr"])
    return CudaArray(
        address=address or 0,
        shape=tuple(interface["shape"]),
        strides=None if strides is None else tuple(strides),
        dtype_name=_DTYPE_NAMES.get(dtype) or str(dtype),
        is_read_only=is_read_only,
        # numba names no stream for an array on the default stream, although its kernels may still be running.
        stream=interface.get("stream") or LEGACY_STREAM,
        owner=owner,
    )
