"""The base class of readers for an `ArrayTable`."""

from collections.abc import Iterator, Mapping
from typing import override

import numpy as np

from persist.array_types import Array
from persist.data.integers import is_integer_valued
from persist.files.column_layout import FloatColumn
from persist.files.decoding.array_table import (
    ArrayTable,
    Block,
    ColumnTable,
    RowTable,
    StoredArray,
    find_event_streams,
)
from persist.files.decoding.reader import make_records
from persist.files.decoding.streams import format_names, select_stream
from persist.files.decoding.tabular import TabularReader
from persist.files.npy_array import REAL_KINDS


class ArrayReader(TabularReader):
    _time_offset = 0  # added to every time

    def _select_table(self, arrays: Mapping[str, StoredArray]) -> tuple[str, ArrayTable]:
        """Returns the path and the table of the requested stream among a container's arrays."""
        streams = find_event_streams(arrays)
        if not streams:
            raise self.file.make_error(
                "has no arrays named x, y and t, no records with those fields, and no (N, 3) or (N, 4) array; "
                f"it holds {format_names(arrays) or 'nothing'}"
            )
        path = select_stream(self.file, streams, self.options.stream)
        stream = streams[path]
        return path, ColumnTable(self.file, stream) if isinstance(stream, dict) else RowTable(
            self.file, stream
        )

    def _open_table(self, table: ArrayTable) -> None:
        self._table = table
        self.count = table.row_count
        self._select_columns(table.column_count, table.names)
        self._first_fields = self._read_first_values(self._column_indices)
        if "p" in self._first_fields:
            self._select_polarity_encoding(self._first_fields["p"])

    @override
    def sample_times(self) -> Array:
        times = self._first_fields["t"]
        if times.dtype.kind != "f" or len(times) == self._table.row_count or not is_integer_valued(times):
            return times
        return np.concatenate([times, self._table.read_last_values(self._column_indices["t"])])

    @override
    def read_batches(self) -> Iterator[Array]:
        start = 0
        for block in self._table.read_blocks(list(self._column_indices.values())):
            fields = dict(zip(self._column_indices, block.columns, strict=True))
            if "p" in fields and fields["p"].dtype != bool:
                fields["p"] = self._convert_polarity(fields["p"], start)
            if self._time_offset:
                # NumPy would promote the sum of uint64 and int64 to float64.
                dtype = np.float64 if fields["t"].dtype.kind == "f" else np.int64
                fields["t"] = np.add(fields["t"], self._time_offset, dtype=dtype)
            start += len(fields["t"])
            self.fraction = start / self._table.row_count
            yield _build_batch(fields, block)

    @override
    def _read_sample(self) -> list[FloatColumn]:
        columns = self._read_first_values({index: index for index in range(self._table.column_count)})
        return [column.astype(np.float64) for column in columns.values()]

    def _read_first_values[Key](self, indices: Mapping[Key, int]) -> dict[Key, Array]:
        block = next(self._table.read_blocks(list(indices.values())), Block([np.empty(0)] * len(indices)))
        for index, column in zip(indices.values(), block.columns, strict=True):
            if column.dtype.kind not in REAL_KINDS or column.ndim != 1:
                raise self.file.make_error(
                    f"column {index + 1} is not one real number a row (its type is {column.dtype}); "
                    "save integers or floats"
                )
        return dict(zip(indices, block.columns, strict=True))

    def _convert_polarity(self, column: Array, start: int) -> Array:
        encoding = self._polarity_encoding
        values = np.ascontiguousarray(column)
        if (index := encoding.find_invalid_index(values)) is not None:
            message = f"{values[index]} at index {start + index} {encoding.describe_invalid_value()}"
            raise self.file.make_error(message)
        converted = encoding.convert(values)
        return column if converted is values else converted


def _build_batch(fields: dict[str, Array], block: Block) -> Array:
    """Returns a view of the block's rows if they already have the batch's layout, and otherwise a copy."""
    rows = block.rows
    is_unchanged = all(field is column for field, column in zip(fields.values(), block.columns, strict=True))
    if rows is not None and is_unchanged and rows.flags.c_contiguous:
        dtype = np.dtype([(role, values.dtype.char) for role, values in fields.items()])
        if rows.dtype == dtype or (rows.dtype.names is None and rows.dtype.isnative):
            return np.frombuffer(rows, dtype)
    return make_records(fields)
