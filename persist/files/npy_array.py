"""Reads rows of a .npy array with read calls: a memory map would count the whole file as resident memory."""

import math
from collections import defaultdict
from collections.abc import Callable
from io import BufferedIOBase
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from persist.array_types import Array
from persist.files.errors import make_file_error

REAL_KINDS = "biuf"


class _Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran_order: bool
    dtype: np.dtype[Any]


class NpyArray:
    """The array in a seekable `stream` of `size` bytes. `path` is used in error messages.

    Where seeking backwards is slow, `open_stream` gives each column of a Fortran-order array its own stream.
    """

    chunk_row_count = 1

    def __init__(
        self,
        path: Path,
        stream: BufferedIOBase,
        size: int,
        open_stream: Callable[[], BufferedIOBase] | None = None,
    ) -> None:
        self.path = path
        self._stream = stream
        self._column_streams: defaultdict[int, BufferedIOBase] = defaultdict(open_stream or (lambda: stream))
        try:
            self.shape, self.is_fortran_order, self.dtype = _read_header(stream)
        except (ValueError, TypeError, SyntaxError, TokenError) as error:
            message = "its .npy header is damaged or truncated; copy or save it again"
            raise make_file_error(path, message) from error
        if self.dtype.hasobject:
            message = "holds pickled Python objects, which are never loaded; save a numeric array"
            raise make_file_error(path, message)
        self._data_offset = stream.tell()
        expected_size = self._data_offset + math.prod(self.shape) * self.dtype.itemsize
        if size < expected_size:
            message = f"is truncated ({size:,} of {expected_size:,} bytes); copy or save it again"
            raise make_file_error(path, message)
        if size > expected_size:
            message = f"has {size - expected_size:,} bytes after its array; save one array a file"
            raise make_file_error(path, message)

    def read_header_bytes(self) -> bytes:
        self._stream.seek(0)
        return self._stream.read(self._data_offset)

    def read_rows(self, start: int, stop: int) -> Array:
        """Returns `array[start:stop]`, for `0 <= start <= stop <= len(array)`."""
        row_count = stop - start
        row_shape = self.shape[1:]
        column_count = math.prod(row_shape)
        if not self.is_fortran_order:
            rows = np.empty((row_count, *row_shape), self.dtype)
            self._read_into(self._stream, rows, start * column_count)
            return rows
        columns = np.empty((column_count, row_count), self.dtype)
        if row_count == self.shape[0]:
            self._read_into(self._stream, columns, 0)
        else:
            for index, column in enumerate(columns):
                self._read_into(self._column_streams[index], column, index * self.shape[0] + start)
        return columns.reshape((*row_shape[::-1], row_count)).T

    def read_all(self) -> Array:
        return self.read_rows(0, self.shape[0])

    def read_scalar(self) -> object:
        value = np.empty(1, self.dtype)
        self._read_into(self._stream, value, 0)
        return value.item()

    def _read_into(self, stream: BufferedIOBase, target: Array, element_index: int) -> None:
        stream.seek(self._data_offset + element_index * self.dtype.itemsize)
        if stream.readinto(np.frombuffer(target, np.uint8).data) < target.nbytes:
            raise make_file_error(self.path, "was truncated while being read; wait for its writer to finish")


def _read_header(stream: BufferedIOBase) -> _Header:
    major_version, _ = npy_format.read_magic(stream)
    if major_version not in (1, 2, 3):
        raise ValueError(f"unknown .npy version {major_version}")
    read = npy_format.read_array_header_1_0 if major_version == 1 else npy_format.read_array_header_2_0
    header = _Header(*read(stream))
    dtype = header.dtype
    if any(length < 0 for length in header.shape) or dtype.shape or not dtype.itemsize:
        raise ValueError(f"numpy.save does not write shape={header.shape} with dtype={dtype}")
    if major_version == 3 and dtype.names:
        # Version 3 is version 2 with UTF-8 in place of Latin-1, and NumPy has no public reader for it.
        dtype.names = tuple(name.encode("latin-1").decode() for name in dtype.names)
    return header
