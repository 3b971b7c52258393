"""Typed pointers in kernels, and atomic operations on what they point to."""

from collections.abc import Callable
from typing import Any

from numba.cuda import types
from numba.cuda.extending import intrinsic

_GLOBAL_ADDRESS_SPACE = 1


def _cast_global_pointer(_: Any, address: Any, like: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        element_type = context.get_data_type(like)
        pointer = builder.inttoptr(arguments[0], element_type.as_pointer(_GLOBAL_ADDRESS_SPACE))
        return builder.addrspacecast(pointer, element_type.as_pointer())

    return types.CPointer(like)(types.int64, like), generate


def _get_shared_pointer(_: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_array(array)(context, builder, arguments[0]).data

    return types.CPointer(array.dtype)(array), generate


def _maximize_atomically(_: Any, integers: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("max", builder.gep(arguments[0], [arguments[1]]), arguments[2], "monotonic")

    return integers.dtype(integers, types.int64, integers.dtype), generate


# To global memory at an address, holding numbers of the second argument's type.
cast_global_pointer: Callable[[int, Any], Any] = intrinsic(_cast_global_pointer)
# Indexing a pointer costs less than indexing an array, which wraps negative indices.
get_shared_pointer: Callable[[Any], Any] = intrinsic(_get_shared_pointer)
maximize_atomically: Callable[[Any, int, Any], Any] = intrinsic(_maximize_atomically)  # returns the old value
