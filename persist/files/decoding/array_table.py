"""Tables of typed columns, as .npy, .npz, HDF5 and Parquet store them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, override

import numpy as np

from persist.array_types import Array
from persist.data.column_names import get_role, has_required_roles
from persist.files.input_file import InputFile

BATCH_BYTES = 1 << 21
_MAX_COLUMN_COUNT = 64


class StoredArray(Protocol):
    """An array in a file."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk_row_count: int  # rows that are stored, and decompressed, together

    def read_rows(self, start: int, stop: int) -> Array: ...


class Block(NamedTuple):
    columns: list[Array]
    rows: Array | None = None  # the array of which `columns` are views, if they are all of it in order


class ArrayTable(ABC):
    names: list[str] | None
    column_count: int
    row_count: int

    @abstractmethod
    def read_blocks(self, column_indices: Sequence[int]) -> Iterator[Block]:
        """Yields these columns from the first row on."""

    @abstractmethod
    def read_last_values(self, column_index: int) -> Array:
        """Returns the end of a column. The table must have rows."""


class _RandomAccessTable(ArrayTable):
    def __init__(self, arrays: Sequence[StoredArray], row_bytes: int) -> None:
        self.row_count = arrays[0].shape[0]
        chunk_row_count = max(array.chunk_row_count for array in arrays)
        self._batch_row_count = max(BATCH_BYTES // row_bytes // chunk_row_count, 1) * chunk_row_count

    @abstractmethod
    def _read_block(self, column_indices: Sequence[int], start: int, stop: int) -> Block: ...

    @override
    def read_blocks(self, column_indices: Sequence[int]) -> Iterator[Block]:
        for start in range(0, self.row_count, self._batch_row_count):
            yield self._read_block(column_indices, start, min(start + self._batch_row_count, self.row_count))

    @override
    def read_last_values(self, column_index: int) -> Array:
        start = max(self.row_count - self._batch_row_count, 0)
        return self._read_block([column_index], start, self.row_count).columns[0]


class RowTable(_RandomAccessTable):
    """One array with a particle in each row: two-dimensional, or structured."""

    def __init__(self, file: InputFile, array: StoredArray) -> None:
        self._array = array
        self._field_names = array.dtype.names
        self.names = list(self._field_names) if self._field_names else None
        shape = array.shape
        if self.names and len(shape) == 1:
            self.column_count = len(self.names)
            row_bytes = array.dtype.itemsize
        elif not self.names and len(shape) == 2 and 0 < shape[1] <= _MAX_COLUMN_COUNT:
            self.column_count = shape[1]
            row_bytes = shape[1] * array.dtype.itemsize
        else:
            is_transposed = len(shape) == 2 and shape[0] in (3, 4)
            hint = "save its transpose" if is_transposed else "save one particle a row"
            raise file.make_error(f"has shape {shape}, not (N, 3), (N, 4) or N records; {hint}")
        super().__init__([array], row_bytes)

    @override
    def _read_block(self, column_indices: Sequence[int], start: int, stop: int) -> Block:
        rows = self._array.read_rows(start, stop)
        names = self._field_names
        columns = [rows[names[index]] if names else rows[:, index] for index in column_indices]
        return Block(columns, rows if list(column_indices) == list(range(self.column_count)) else None)


class ColumnTable(_RandomAccessTable):
    """One named, one-dimensional array for each column."""

    def __init__(self, file: InputFile, arrays: Mapping[str, StoredArray]) -> None:
        self._arrays = list(arrays.values())
        self.names = list(arrays)
        self.column_count = len(arrays)
        if len({array.shape for array in self._arrays}) > 1 or len(self._arrays[0].shape) != 1:
            shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
            raise file.make_error(f"its arrays must be one-dimensional and of equal length, but are {shapes}")
        super().__init__(self._arrays, sum(array.dtype.itemsize for array in self._arrays))

    @override
    def _read_block(self, column_indices: Sequence[int], start: int, stop: int) -> Block:
        return Block([self._arrays[index].read_rows(start, stop) for index in column_indices])


def find_event_streams(arrays: Mapping[str, StoredArray]) -> dict[str, StoredArray | dict[str, StoredArray]]:
    """Returns, by path, the arrays and the groups of arrays in a container that can hold particles."""
    groups: dict[str, dict[str, StoredArray]] = {}
    for path, array in arrays.items():
        group_path, _, name = path.rpartition("/")
        if get_role(name) and array.shape:
            groups.setdefault(group_path or "/", {})[name] = array
    streams: dict[str, StoredArray | dict[str, StoredArray]] = {
        path: group for path, group in groups.items() if has_required_roles(group)
    }
    streams |= {path: array for path, array in arrays.items() if has_required_roles(array.dtype.names or ())}
    # Poses and calibrations also have three or four columns, so unnamed columns have the lowest priority.
    unnamed = {path: array for path, array in arrays.items() if array.shape[1:] in ((3,), (4,))}
    streams |= {path: array for path, array in unnamed.items() if "event" in path.rpartition("/")[2].lower()}
    return streams or dict(unnamed)
