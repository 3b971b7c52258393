"""Reads the caller's events in place, whatever their types and strides."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from persist.array_types import Array
from persist.data.tables import FIELDS
from persist.errors import InputError
from persist.jit.compiler import compile_entry_point, compiled, get_array_type
from persist.motion.backends import voting
from persist.motion.backends.base import EventColumns
from persist.motion.backends.voting import INVALID_INDEX

MAX_EVENTS = 2**31 - 1

find_nearest_cell = compiled(inline=True)(voting.find_nearest_cell)


def split_columns(batch: Array, polarity: Array | None, seconds_per_tick: float) -> EventColumns:
    if len(batch) > MAX_EVENTS:
        raise InputError(f"a window holds at most {MAX_EVENTS:,} events, not {len(batch):,}; split it")
    columns = batch.T if batch.dtype.names is None else [batch[name] for name in FIELDS]
    x, y, t = map(_convert_to_native, columns)
    return EventColumns(x, y, t, polarity, seconds_per_tick)


def _convert_to_native(column: Array) -> Array:
    """numba supports neither float16, nor long double, nor a foreign byte order."""
    dtype = column.dtype
    if dtype.kind == "f" and dtype.itemsize not in (4, 8):
        return column.astype(np.float64)
    return column if dtype.isnative else column.astype(dtype.newbyteorder("="))


@compiled(inline=True)
def find_time_origin(x: Any, y: Any, t: Any, width: int, height: int) -> Any:
    """Returns the time to subtract from integer times before they become float64.

    It is that of the first event on the sensor, since an event off the sensor may have any time.
    """
    for index in range(len(t)):
        if find_nearest_cell(np.float32(x[index]), np.float32(y[index]), width, 0, height) != INVALID_INDEX:
            return t[index]
    return t.dtype.type(0)


@functools.cache
def compile_for_columns(
    function: Any, dtypes: tuple[np.dtype[Any], ...], *other_types: Any
) -> Callable[..., Any]:
    """Compiles `function` for x, y and t of these `dtypes` and any stride, which saves a conversion pass."""
    return compile_entry_point(function, *(get_array_type(dtype, 1) for dtype in dtypes), *other_types)
