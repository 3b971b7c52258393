"""NumPy arrays in compiled code, through NumPy's ABI.

An array is passed as its `id`. numba would need a signature for every structured dtype, and its unboxing and
boxing of an array cost more than projecting a particle.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy._core._multiarray_umath import _ARRAY_API  # type: ignore[import-not-found]

from persist.jit import cpython_abi
from persist.jit.compiler import compiled
from persist.jit.cpython_abi import HEADER_WORDS, read_word
from persist.jit.intrinsics import load_acquire

# In a PyArrayObject:
TYPE, DATA, DIMENSIONS, SHAPE, STRIDES, _, DTYPE, FLAGS = range(HEADER_WORDS - 1, HEADER_WORDS + 7)
NAMES = HEADER_WORDS + 11  # in a PyArray_Descr; a program can rename a dtype's fields in place

_PYARRAY_NEW, _PYARRAY_SET_BASE_OBJECT = 93, 282  # indices in NumPy's C API table
_C_CONTIGUOUS = 0x1
_ALIGNED = 0x100
_WRITABLE = 0x400
_FLOAT32, _FLOAT64 = np.dtype(np.float32).num, np.dtype(np.float64).num

_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
for _name, _index in ("persist_new_array", _PYARRAY_NEW), ("persist_set_base", _PYARRAY_SET_BASE_OBJECT):
    binding.add_symbol(_name, _open_capsule(_ARRAY_API, None)[_index])


def check_layout() -> bool:
    """Whether this NumPy's objects have their fields at the offsets above."""
    array = np.zeros((5, 8), [("x", "u2"), ("y", "u2"), ("t", "f8")])[::-1, 1::2]
    header = id(array)
    # `and` ensures that no pointer is followed unless the fields around it are in place.
    return (
        read_word(header, TYPE) == id(np.ndarray)
        and read_word(header, DATA) == array.ctypes.data
        and read_word(header, DIMENSIONS) & 0xFFFF_FFFF == array.ndim
        and read_word(header, DTYPE) == id(array.dtype)
        and read_word(header, FLAGS) & 0xFFFF_FFFF == array.flags.num
        and all(read_word(read_word(header, SHAPE), axis) == array.shape[axis] for axis in (0, 1))
        and all(read_word(read_word(header, STRIDES), axis) == array.strides[axis] for axis in (0, 1))
        and read_word(id(array.dtype), NAMES) == id(array.dtype.names)
    )


IS_LAYOUT_SUPPORTED = check_layout()


def _emit_pyarray_new(
    _: Any, array_type: Any, shape: Any, axis_count: Any, type_number: Any, data_address: Any, flags: Any
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        subtype, lengths, axis_count, type_number, data_address, flags = arguments
        int64 = ir.IntType(64)
        int32 = ir.IntType(32)
        first_axis = builder.sub(int64(len(shape)), axis_count)
        dimensions = builder.gep(cgutils.alloca_once_value(builder, lengths), [int64(0), first_axis])
        operands = [subtype, builder.trunc(axis_count, int32), dimensions, builder.trunc(type_number, int32)]
        operands += [
            int64(0),
            data_address,
            int32(0),
            builder.trunc(flags, int32),
            int64(0),
        ]  # no strides or item size
        function_type = ir.FunctionType(int64, [operand.type for operand in operands])
        return builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, "persist_new_array"), operands
        )

    int64 = types.int64
    return int64(int64, types.UniTuple(int64, len(shape)), int64, int64, int64, int64), generate


_call_pyarray_new: Callable[[int, tuple[int, ...], int, int, int, int], int] = intrinsic(_emit_pyarray_new)
_set_base = types.ExternalFunction("persist_set_base", types.int32(types.int64, types.int64))


@compiled(inline=True)
def create_array(
    array_type: int, shape: tuple[int, ...], axis_count: int, itemsize: int, data_address: int, base: int
) -> int:
    """Return a new float array with the last `axis_count` lengths of `shape`, or zero with MemoryError set.

    With a `data_address`, it is a view of the array `base`. The caller must hold the GIL.
    """
    array = _call_pyarray_new(
        array_type,
        shape,
        axis_count,
        _FLOAT32 if itemsize == 4 else _FLOAT64,
        data_address,
        _WRITABLE if data_address else 0,
    )
    if array and data_address:
        cpython_abi.incref(base)
        _set_base(array, base)
    return array


@compiled(inline=True)
def is_writable_array(array: int, dtype: int, shape: tuple[int, ...], axis_count: int) -> bool:
    """Whether an ndarray is writable, aligned and C-contiguous, with the last `axis_count` lengths of `shape`."""
    required_flags = _C_CONTIGUOUS | _ALIGNED | _WRITABLE
    if load_acquire(array, DTYPE) != dtype or load_acquire(array, FLAGS) & required_flags != required_flags:
        return False
    if load_acquire(array, DIMENSIONS) & 0xFFFF_FFFF != axis_count:
        return False
    is_equal = True
    for axis in range(axis_count):
        is_equal &= load_acquire(load_acquire(array, SHAPE), axis) == shape[len(shape) - axis_count + axis]
    return is_equal


@compiled(inline=True)
def get_data_address(array: int) -> int:
    return load_acquire(array, DATA)
