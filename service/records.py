"""Records of 64-bit words that Python and compiled code both access by field name.

Compiled code is passed a table from `allocate_table`, which is a NumPy array. Python accesses the same memory
through `view_table`, whose fields are plain integers.
"""

import ctypes
import typing
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np

from persist.jit.compiler import compiled

type Words = Any  # a field that is declared as `Annotated[Words, length]`

if TYPE_CHECKING:  # the stub of ctypes.Structure accepts any attribute, which would hide a misspelled field

    class Record:
        def __init__(self, **fields: int) -> None: ...

else:
    Record = ctypes.Structure


class Table[R](Protocol):
    def __getitem__(self, index: int, /) -> R: ...
    def __setitem__(self, index: int, value: R, /) -> None: ...
    def __len__(self) -> int: ...


def record[R: Record](record_class: type[R]) -> type[R]:
    """Lay out the annotated fields of a `Record` subclass."""
    cast(Any, record_class)._fields_ = [
        (name, ctypes.c_int64 if annotation is int else ctypes.c_int64 * annotation.__metadata__[0])
        for name, annotation in typing.get_type_hints(record_class, include_extras=True).items()
    ]
    return record_class


def allocate_table[R: Record](record_class: type[R], length: int) -> Table[R]:
    return cast(Table[R], np.zeros(length, np.dtype(cast(Any, record_class))))


def view_table[R: Record](record_class: type[R], table: Table[R]) -> Table[R]:
    return cast(Table[R], (cast(Any, record_class) * len(table)).from_buffer(table))


def write_bytes(field: Words, data: bytes) -> None:
    """Copy `data` to the start of an array field of a viewed record."""
    memoryview(field).cast("B")[: len(data)] = data


@compiled(inline=True)
def get_address(field: Words) -> int:
    return np.int64(field.ctypes.data)  # type: ignore[return-value]
