"""Copies a window to pinned memory unconverted, after a header that describes its layout.

The GPU converts the values. On the host that takes three times as long as a copy, and about as long as scoring.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from persist.array_types import Array
from persist.jit.compiler import compiled
from persist.jit.intrinsics import copy_bytes, pointer
from persist.motion.backends.base import EventColumns
from persist.motion.backends.events import compile_for_columns, find_time_origin
from persist.motion.backends.gpu_layout import (
    HEADER_ITEMSIZES,
    HEADER_KINDS,
    HEADER_OFFSETS,
    HEADER_POLARITY_OFFSET,
    HEADER_STRIDES,
    HEADER_TIME_ORIGIN,
    HEADER_WORDS,
    T_FIELD,
    X_FIELD,
    Y_FIELD,
)

_MAX_RECORD_BYTES = 32  # longer records are copied one column at a time
_PADDING_WORDS = 4  # x, y, t and the polarity are each padded to a whole word


def get_max_packed_bytes(event_count: int) -> int:
    return 8 * (HEADER_WORDS + _PADDING_WORDS) + (_MAX_RECORD_BYTES + 1) * event_count


@compiled(inline=True)
def _pack_column(column: Any, field: int, words: Any, offset: int) -> int:
    """Copies `column` to the byte `offset`. Returns the offset of the next whole word after it."""
    values = pointer(np.int64(words.ctypes.data) + offset, column.dtype.type(0))  # type: ignore[arg-type]
    for index in range(len(column)):
        values[index] = column[index]
    words[HEADER_OFFSETS + field] = offset
    words[HEADER_STRIDES + field] = column.itemsize
    return int(offset + ((len(column) * column.itemsize + 7) & -8))


@compiled(nogil=True)
def _pack_columns(x: Any, y: Any, t: Any, kinds: int, width: int, height: int, words: Any) -> int:
    """`kinds` has one byte for each column. Returns the byte offset at which the values end."""
    addresses = (np.int64(x.ctypes.data), np.int64(y.ctypes.data), np.int64(t.ctypes.data))
    itemsizes = (x.itemsize, y.itemsize, t.itemsize)
    record_start = record_end = addresses[0]
    for field in range(3):
        record_start = min(record_start, addresses[field])
        record_end = max(record_end, addresses[field] + itemsizes[field])
        words[HEADER_ITEMSIZES + field] = itemsizes[field]
        words[HEADER_KINDS + field] = (kinds >> 8 * field) & 0xFF
    words[HEADER_TIME_ORIGIN] = find_time_origin(x, y, t, width, height)

    offset = 8 * HEADER_WORDS
    stride = x.strides[0]
    is_interleaved = record_end - record_start <= stride == y.strides[0] == t.strides[0]
    if len(t) and is_interleaved and stride <= _MAX_RECORD_BYTES:
        size_bytes = (len(t) - 1) * stride + record_end - record_start
        copy_bytes(np.int64(words.ctypes.data) + offset, record_start, size_bytes)  # type: ignore[arg-type]
        for field in range(3):
            words[HEADER_OFFSETS + field] = offset + addresses[field] - record_start
            words[HEADER_STRIDES + field] = stride
        return int(offset + size_bytes)
    offset = _pack_column(x, X_FIELD, words, offset)
    offset = _pack_column(y, Y_FIELD, words, offset)
    return _pack_column(t, T_FIELD, words, offset)


@functools.cache
def _compile_packer(*dtypes: np.dtype[Any]) -> tuple[Callable[..., int], int]:
    """Returns `_pack_columns` for these types, and its `kinds` argument."""
    kinds = sum(ord(dtype.kind) << 8 * field for field, dtype in enumerate(dtypes))
    return compile_for_columns(_pack_columns, dtypes, *[types.int64] * 3, types.int64[::1]), kinds


def pack_window(events: EventColumns, width: int, height: int, words: Array) -> int:
    """`words` is int64, of at least `get_max_packed_bytes` bytes. Returns the number of words used."""
    x, y, t, polarity, _ = events
    pack_columns, kinds = _compile_packer(x.dtype, y.dtype, t.dtype)
    end = pack_columns(x, y, t, kinds, width, height, words)
    if polarity is not None:
        words[HEADER_POLARITY_OFFSET] = end
        words.view(np.int8)[end : end + len(t)] = polarity
        end += len(t)
    return (end + 7) // 8
