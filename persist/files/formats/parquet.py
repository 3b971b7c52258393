"""Apache Parquet tables."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, override

from persist.array_types import Array
from persist.files.decoding.array_reader import ArrayReader
from persist.files.decoding.array_table import ArrayTable, Block
from persist.files.decoding.reader import BATCH_ROW_COUNT, ReadOptions
from persist.files.input_file import InputFile

MAGIC = b"PAR1"

_READ_BUFFER_BYTES = 1 << 20  # without a buffer, pyarrow loads each column of a row group at once


class _ParquetTable(ArrayTable):
    def __init__(self, file: InputFile, parquet_file: Any) -> None:
        self._file = file
        self._parquet_file = parquet_file
        self._schema = parquet_file.schema_arrow
        self.names = self._schema.names
        self.column_count = len(self._schema)
        self.row_count = parquet_file.metadata.num_rows

    def get_time_unit(self, column_index: int) -> str | None:
        """Returns the unit of a timestamp or duration column."""
        return getattr(self._schema.field(column_index).type, "unit", None)

    @override
    def read_blocks(self, column_indices: Sequence[int]) -> Iterator[Block]:
        return self._read_row_groups(column_indices, range(self._parquet_file.num_row_groups))

    @override
    def read_last_values(self, column_index: int) -> Array:
        metadata = self._parquet_file.metadata
        row_groups = [index for index in range(metadata.num_row_groups) if metadata.row_group(index).num_rows]
        return deque(self._read_row_groups([column_index], row_groups[-1:]), maxlen=1)[0].columns[0]

    def _read_row_groups(self, column_indices: Sequence[int], row_groups: Sequence[int]) -> Iterator[Block]:
        names = [self._schema.field(index).name for index in column_indices]
        for row_group in row_groups:
            for batch in self._parquet_file.iter_batches(
                BATCH_ROW_COUNT, [row_group], names, use_threads=False
            ):
                yield Block([self._convert_column(batch.column(name), name, row_group) for name in names])

    def _convert_column(self, column: Any, name: str, row_group: int) -> Array:
        if column.null_count:
            raise self._file.make_error(
                f"column {name!r} has nulls in row group {row_group}; fill or drop them"
            )
        values: Array = column.to_numpy(zero_copy_only=False)
        return values.view("i8") if values.dtype.kind in "mM" and hasattr(column.type, "unit") else values


class ParquetReader(ArrayReader):
    decoder_errors = (OSError, ValueError, KeyError, NotImplementedError)

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        super().__init__(file, options)
        file.require_size("Parquet")
        parquet_file = self._import_library("pyarrow.parquet", "parquet").ParquetFile(
            file.path, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        table = _ParquetTable(file, file.resources.enter_context(parquet_file))
        self._open_table(table)
        self.time_unit = table.get_time_unit(self._column_indices["t"]) or self.time_unit
