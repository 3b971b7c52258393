"""DLPack's tensor description, and its C exchange API, which describes a tensor without running Python code.

The layouts are those of dlpack.h, major version 1.
"""

import ctypes
import functools
from typing import Any, NamedTuple

import numpy as np

from persist.jit.compiler import compiled
from persist.jit.intrinsics import load_acquire, pointer

MAJOR_VERSION = 1
CUDA_DEVICE = 2
CUDA_MANAGED_DEVICE = 13
READ_ONLY_FLAG = 1
_FLOAT_CODE = 2
_TYPE_NAMES = {0: "int", 1: "uint", _FLOAT_CODE: "float", 4: "bfloat", 5: "complex", 6: "bool"}


class Tensor(ctypes.Structure):
    """DLTensor. `strides` are in elements, and may be null for a contiguous tensor."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("type_bits", ctypes.c_uint8),
        ("type_lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    def get_dtype_name(self) -> str:
        name = f"{_TYPE_NAMES.get(self.type_code, f'DLPack type {self.type_code}, width ')}{self.type_bits}"
        return name if self.type_lanes == 1 else f"{name}x{self.type_lanes}"


# The same fields as 64-bit words, for compiled code.
_DATA, _DEVICE, _NDIM_AND_TYPE, _SHAPE, _STRIDES, _BYTE_OFFSET, TENSOR_WORDS = range(7)


class _VersionedTensor(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


class _ExchangeTable(ctypes.Structure):
    """DLPackExchangeAPI."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("previous_table", ctypes.c_void_p),
        ("managed_tensor_allocator", ctypes.c_void_p),
        ("managed_tensor_from_py_object_no_sync", ctypes.c_void_p),
        ("managed_tensor_to_py_object_no_sync", ctypes.c_void_p),
        ("dltensor_from_py_object_no_sync", ctypes.c_void_p),
        ("current_work_stream", ctypes.c_void_p),
    )


_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
# A function of this kind holds the GIL, and ctypes raises the exception that it sets.
DescribeFunction = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
StreamFunction = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.c_void_p)


class ExchangeApi(NamedTuple):
    """The addresses of a library's C functions. Each returns 0, or -1 with an exception set."""

    describe_address: int  # (object, DLTensor *)
    stream_address: int  # (device type, device id, stream *)

    def describe_tensor(self, array: object) -> Tensor:
        """The result's shape and strides are valid only until `array` next changes."""
        tensor = Tensor()
        if DescribeFunction(self.describe_address)(array, ctypes.addressof(tensor)):
            raise BufferError("its library cannot describe it")
        return tensor

    def get_current_stream(self, tensor: Tensor) -> int:
        stream = ctypes.c_uint64()
        if StreamFunction(self.stream_address)(
            tensor.device_type, tensor.device_id, ctypes.addressof(stream)
        ):
            raise BufferError("its library has no current stream")
        return stream.value


def find_exchange_api(array: object) -> ExchangeApi | None:
    capsule = getattr(type(array), "__dlpack_c_exchange_api__", None)
    return None if capsule is None else _read_exchange_table(capsule)


@functools.lru_cache(maxsize=16)
def _read_exchange_table(capsule: object) -> ExchangeApi | None:
    if not _is_capsule(capsule, b"dlpack_exchange_api"):
        return None
    table = _ExchangeTable.from_address(_open_capsule(capsule, b"dlpack_exchange_api"))
    if table.version[0] != MAJOR_VERSION or not table.dltensor_from_py_object_no_sync:
        return None
    return ExchangeApi(table.dltensor_from_py_object_no_sync, table.current_work_stream)


def read_capsule(capsule: Any) -> tuple[Tensor, int]:
    """Return the tensor and the flags in a result of `__dlpack__`. The capsule remains their owner."""
    if _is_capsule(capsule, b"dltensor"):
        return Tensor.from_address(_open_capsule(capsule, b"dltensor")), 0
    managed = _VersionedTensor.from_address(_open_capsule(capsule, b"dltensor_versioned"))
    if managed.version[0] != MAJOR_VERSION:
        raise BufferError(f"DLPack version {managed.version[0]} is not supported")
    return managed.tensor, managed.flags


@compiled(inline=True)
def match_cuda_tensor(tensor: int, shape: tuple[int, ...], axis_count: int, itemsize: int) -> int:
    """Return the data address of the DLTensor at `tensor`, or zero if it does not match.

    It must be on GPU 0, and hold aligned, contiguous floats with the last `axis_count` lengths of `shape`.
    """
    float_type = _FLOAT_CODE | 8 * itemsize << 8 | 1 << 16
    if load_acquire(tensor, _DEVICE) != CUDA_DEVICE:
        return 0
    if load_acquire(tensor, _NDIM_AND_TYPE) != float_type << 32 | axis_count:
        return 0
    lengths = pointer(load_acquire(tensor, _SHAPE), np.int64(0))
    strides_address = load_acquire(tensor, _STRIDES)
    expected_stride = 1
    for axis in range(axis_count - 1, -1, -1):
        length = shape[len(shape) - axis_count + axis]
        if lengths[axis] != length:
            return 0
        if strides_address and length > 1 and load_acquire(strides_address, axis) != expected_stride:
            return 0
        expected_stride *= length
    address = load_acquire(tensor, _DATA) + load_acquire(tensor, _BYTE_OFFSET)
    return 0 if address & itemsize - 1 else address
