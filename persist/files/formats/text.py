"""Delimited text with one particle a line."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import override

import numpy as np

from persist.array_types import Array
from persist.data.integers import is_integer_valued
from persist.files.column_layout import FloatColumn
from persist.files.decoding.reader import ReadOptions, make_records
from persist.files.decoding.tabular import TabularReader
from persist.files.input_file import InputFile
from persist.files.text.chunks import Chunk
from persist.files.text.table import Columns, TextTable

type Fields = dict[str, Array]

_MAX_EXACT_FLOAT64 = 2.0**53
_INTEGER = re.compile(r"\s*([-+]?\d+)(\.0*)?\s*")
_TIME_DTYPES = ("i8", "u8", "f8")  # in the order in which they are tried


class TextReader(TabularReader):
    _first_columns: Columns  # the first chunk, parsed when the file is opened

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        super().__init__(file, options)
        self._table = table = self._open_table()
        self._sample: Columns | None = None
        self._time_dtype = "i8"  # only ever widened, so that most files have one dtype from start to end
        self._has_integer_pixels = True
        self._time_sample: Array = np.empty(0)
        if not table.column_count:
            if table.header_roles and "t" not in table.header_roles:
                raise file.make_error("has no rows, and its header names no time column; save x, y and t")
            self.description = "no particles: the file has no rows"
            self.count = 0
            return
        self._select_columns(table.column_count, table.names, " between commas, semicolons, tabs or spaces")
        time_index = self._column_indices["t"]
        last_times = table.read_tail(time_index)
        if last_times is None:
            last_times = np.empty(0)
        if not is_integer_valued(last_times):
            self._time_dtype = "f8"
        if self._sample and not is_integer_valued(self._sample[time_index]):
            self._time_dtype = "f8"
            self._first_columns = self._sample
        else:
            self._first_columns = self._parse_chunk(table.first_chunk)
        self._time_sample = np.concatenate([self._first_columns[time_index], last_times])
        if "p" in self._column_indices:
            self._select_polarity_encoding(self._first_columns[self._column_indices["p"]])
        if table.sensor:
            self._apply_sensor_line(table.sensor)

    @override
    def sample_times(self) -> Array:
        return self._time_sample

    @override
    def read_batches(self) -> Iterator[Array]:
        if not self._table.column_count:
            return
        for chunk in self._table.read_chunks():
            columns = self._first_columns if chunk is self._table.first_chunk else self._parse_chunk(chunk)
            fields = {role: columns[index] for role, index in self._column_indices.items()}
            fields["x"] = fields["x"].astype(np.float64, copy=False)
            fields["y"] = fields["y"].astype(np.float64, copy=False)
            if "p" in fields:
                encoding = self._polarity_encoding
                if (index := encoding.find_invalid_index(fields["p"])) is not None:
                    raise self._table.make_row_error(
                        chunk, index, f"{fields['p'][index]:g} {encoding.describe_invalid_value()}"
                    )
                fields["p"] = encoding.convert(fields["p"])
            self.fraction = self._table.fraction
            if _may_be_rounded(fields["t"]):
                yield from map(make_records, self._split_by_time_dtype(chunk, fields))
            else:
                yield make_records(fields)

    @override
    def _read_sample(self) -> list[FloatColumn]:
        self._sample = self._table.parse_floats(self._table.first_chunk, range(self._table.column_count))
        return list(self._sample.values())

    def _open_table(self) -> TextTable:
        return TextTable(self.file, may_state_sensor=True)

    def _apply_sensor_line(self, sensor: tuple[int, int]) -> None:
        """The line could also be an incomplete row, so the first pixels must fit the size."""
        width, height = sensor
        x, y = (self._first_columns[self._column_indices[role]] for role in "xy")
        if (x >= width).any() or (y >= height).any():
            raise self.file.make_error(
                f"column 3 is empty, and {width}x{height} is not the sensor's size, since pixels lie outside it; "
                "correct the line, or put # before it",
                line_number=1,
            )
        self.sensor = sensor
        self.description += f"; line 1 gives the sensor's size, {width}x{height}"

    def _parse_chunk(self, chunk: Chunk) -> Columns:
        time_index = self._column_indices["t"]
        indices = self._column_indices.values()
        time_dtypes = _TIME_DTYPES[_TIME_DTYPES.index(self._time_dtype) :]
        candidates = [dict.fromkeys(indices, "f8") | {time_index: dtype} for dtype in time_dtypes]
        if self._has_integer_pixels:  # integers parse much faster than floats
            candidates.insert(0, dict.fromkeys(indices, "i8") | {time_index: self._time_dtype})
        columns = self._table.parse_columns(chunk, candidates)
        self._has_integer_pixels = columns[self._column_indices["x"]].dtype.kind == "i"
        self._time_dtype = columns[time_index].dtype.kind + "8"
        return columns

    def _split_by_time_dtype(self, chunk: Chunk, fields: Fields) -> Iterator[Fields]:
        """Splits a chunk whose times no single dtype holds exactly into runs of integers and of floats."""
        time_index = self._column_indices["t"]
        times: list[int | float] = fields["t"].tolist()
        for row_index, cell in enumerate(self._table.parse_columns(chunk, [{time_index: "O"}])[time_index]):
            if not (integer := _INTEGER.fullmatch(cell)):
                continue
            # The float is tested first, because int() refuses a very long string.
            if -(2**63) <= times[row_index] <= 2**64 and -(2**63) <= int(integer[1]) < 2**64:
                times[row_index] = int(integer[1])
            elif not integer[2]:
                message = f"the time {cell.strip()[:40]} does not fit 64 bits; use a coarser unit"
                raise self._table.make_row_error(chunk, row_index, message)
        start = 0
        for dtype, run in groupby(times, _get_exact_dtype):
            run_times = np.array(list(run), dtype)
            stop = start + len(run_times)
            yield {role: values[start:stop] for role, values in fields.items()} | {"t": run_times}
            start = stop


def _may_be_rounded(times: Array) -> bool:
    if times.dtype.kind != "f":
        return False
    return bool(np.isfinite(times[np.abs(times) >= _MAX_EXACT_FLOAT64]).any())


def _get_exact_dtype(time: int | float) -> str:
    if isinstance(time, float):
        return "f8"
    return "i8" if time < 2**63 else "u8"
