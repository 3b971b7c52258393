"""Parses the chunks of a text table into columns, and locates the line of a parse error."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from persist.array_types import Array
from persist.errors import InputError
from persist.files.input_file import InputFile
from persist.files.text.cells import clean_line, sample_evenly, split_cells
from persist.files.text.chunks import Chunk, ChunkReader, DecompressedText
from persist.files.text.decimal_mark import detect_decimal_mark
from persist.files.text.dialect import Dialect, detect_dialect, find_header_roles

type ColumnDtypes = Mapping[int, str]  # by column index; a column that is not listed may hold anything
type Columns = dict[int, Array]

# The marks are swapped, not only replaced, so that a thousands point among decimal commas fails to parse.
_SWAP_MARKS = str.maketrans(",.", ".,")
_QUOTED_DECIMAL_COMMA = re.compile(r'"([-+]?\d+),(\d[^",]*)"')
_SENSOR_LINE = re.compile(r" *([1-9]\d{0,4})[ \t,;]+([1-9]\d{0,4})[ \t,;]*\n")
_DECIMAL_POINT = re.compile(r"\.\d")


class _Row(NamedTuple):
    line_number: int
    text: str


class TextTable:
    """The table in `file`, or in `decompressed` if the file is compressed.

    With `may_state_sensor`, a first line of two integers above longer rows is the sensor's width and height.
    """

    def __init__(
        self, file: InputFile, decompressed: DecompressedText | None = None, *, may_state_sensor: bool = False
    ) -> None:
        self.path = file.path
        self._file = file
        self._chunk_reader = ChunkReader(file, decompressed)
        self._dialect = Dialect(separator=" ", cell_count=0, cell_indices=[])
        self.first_chunk = Chunk(1, "")  # starts at the first row
        self.sensor: tuple[int, int] | None = None
        self.header_roles: set[str] = set()  # only of a file without rows
        for chunk in iter(self._chunk_reader.read_chunk, None):
            if may_state_sensor and chunk.first_line_number == 1:
                chunk = self._skip_sensor_line(chunk)
            lines = chunk.split_lines()
            if dialect := detect_dialect(self.path, lines):
                self._dialect = dialect
                self.first_chunk = chunk.skip_lines(dialect.preamble_line_count)
                break
            self.header_roles |= find_header_roles(sample_evenly([line for line in lines if line]))
        self._decimal_mark = detect_decimal_mark(self.path, self.first_chunk, self._dialect.separator)
        self.names = self._dialect.names
        self.column_count = len(self._dialect.cell_indices)  # 0 for a file without rows

    @property
    def fraction(self) -> float:
        return self._chunk_reader.fraction

    def read_chunks(self) -> Iterator[Chunk]:
        """Returns an iterator over all chunks. It can be used only once."""
        return chain([self.first_chunk], iter(self._chunk_reader.read_chunk, None))

    def read_tail(self, column_index: int) -> Array | None:
        """Returns a column's last values, if they follow `first_chunk`, are accessible and are valid."""
        try:
            chunk = self._chunk_reader.read_tail()
            return self.parse_floats(chunk, [column_index])[column_index] if chunk else None
        except InputError:
            return None  # raised again, with the correct line number, when reading reaches that line

    def parse_floats(self, chunk: Chunk, column_indices: Iterable[int]) -> Columns:
        return self.parse_columns(chunk, [dict.fromkeys(column_indices, "f8")])

    def parse_columns(self, chunk: Chunk, candidates: Sequence[ColumnDtypes]) -> Columns:
        """Returns the chunk's columns, with the first dtypes in `candidates` that can represent them."""
        # A spreadsheet's times may pass 999 only late in the file, and 1.000 would parse as 1.
        if self._decimal_mark is None and _DECIMAL_POINT.search(chunk.text):
            self._decimal_mark = detect_decimal_mark(self.path, chunk, self._dialect.separator)
        records = self._parse_with_any(self._split_lines(chunk), candidates)
        if records is None or _has_comment_row(records):
            if self._decimal_mark is None:
                self._decimal_mark = detect_decimal_mark(self.path, chunk, self._dialect.separator)
            rows = self._clean_rows(chunk)
            records = self._parse_with_any([row.text for row in rows], candidates)
            if records is None:
                raise self._locate_parse_error(rows, candidates[-1])
        return {index: records[str(index)] for index in candidates[0]}

    def make_row_error(self, chunk: Chunk, row_index: int, message: str) -> InputError:
        return self._file.make_error(message, self._clean_rows(chunk)[row_index].line_number)

    def _skip_sensor_line(self, chunk: Chunk) -> Chunk:
        if not (size := _SENSOR_LINE.match(chunk.text)):
            return chunk
        remainder = chunk.skip_lines(1)
        dialect = detect_dialect(self.path, remainder.split_lines())
        if dialect is None or len(dialect.cell_indices) < 3:
            return chunk
        self.sensor = (int(size[1]), int(size[2]))
        return remainder

    def _split_lines(self, chunk: Chunk) -> list[str]:
        """Returns the lines without the row suffix. `_clean_rows` also removes it, but is much slower."""
        if suffix := self._dialect.row_suffix:
            chunk = chunk._replace(text=chunk.text.replace(suffix + "\n", "\n"))
        return chunk.split_lines()

    def _clean_rows(self, chunk: Chunk) -> list[_Row]:
        """Returns the rows without comments, empty lines and repeated headers."""
        separator = self._dialect.separator
        # Trailing empty cells are restored: a last column of remarks is often only partly filled.
        separator_count = 0 if separator == " " else self._dialect.cell_count - 1
        return [
            _Row(line_number, text + separator * (separator_count - text.count(separator)))
            for line_number, line in enumerate(chunk.split_lines(), chunk.first_line_number)
            if (text := clean_line(line, separator)) and text != self._dialect.header_line
        ]

    def _normalize_literals(self, lines: list[str]) -> list[str]:
        """Rewrites decimal commas, True and False as literals that np.loadtxt accepts."""
        if self._decimal_mark != "," and not self._dialect.has_booleans:
            return lines
        text = "\n".join(lines)
        if self._decimal_mark == "," and self._dialect.separator == ",":
            text = _QUOTED_DECIMAL_COMMA.sub(r"\1.\2", text)
        elif self._decimal_mark == ",":
            text = text.translate(_SWAP_MARKS)
        if self._dialect.has_booleans:
            text = text.lower().replace("true", "1").replace("false", "0")
        return text.split("\n")

    def _parse_with_any(self, lines: list[str], candidates: Sequence[ColumnDtypes]) -> Array | None:
        for dtypes in candidates:
            if (records := self._parse_lines(lines, dtypes)) is not None:
                return records
        return None

    def _parse_lines(self, lines: list[str], dtypes: ColumnDtypes) -> Array | None:
        """Returns records in which column 2 is the field "2", or None if a line does not parse."""
        dialect = self._dialect
        # Every cell gets a field, because with `usecols` np.loadtxt accepts rows of any length.
        fields = [(f"skipped{index}", "U1") for index in range(dialect.cell_count)]
        for column_index, dtype in dtypes.items():
            fields[dialect.cell_indices[column_index]] = (str(column_index), dtype)
        # An unclosed quote absorbs the following rows, which the row count reveals only if a row follows.
        sentinel = [line for line in lines[-1:] if line.count('"') % 2]
        with warnings.catch_warnings(
            action="ignore", category=UserWarning
        ):  # raised for a chunk without rows
            try:
                records = np.loadtxt(
                    self._normalize_literals(lines + sentinel),
                    dtype=np.dtype(fields),
                    delimiter=None if dialect.separator == " " else dialect.separator,
                    comments=None,
                    quotechar='"',
                    ndmin=1,
                )
            except ValueError:
                return None
        row_count = len(records) - len(sentinel)
        if row_count == len(lines) or row_count == len(lines) - lines.count(""):
            return records[:row_count]
        return None

    def _locate_parse_error(self, rows: list[_Row], dtypes: ColumnDtypes) -> InputError:
        """Finds the first invalid row by bisection."""
        while len(rows) > 1:
            middle = len(rows) // 2
            is_first_half_valid = self._parse_lines([row.text for row in rows[:middle]], dtypes) is not None
            rows = rows[middle:] if is_first_half_valid else rows[:middle]
        return self._file.make_error(self._describe_parse_error(rows[0].text, dtypes), rows[0].line_number)

    def _describe_parse_error(self, line: str, dtypes: ColumnDtypes) -> str:
        hint = "correct the line, or put # before it"
        dialect = self._dialect
        cells = split_cells(line, dialect.separator)
        if line.count('"') % 2:
            return f"a quote is not closed in {line[:60]!r}; {hint}"
        if len(cells) <= dialect.cell_count and self._parse_lines([line], {}) is not None:
            for column_index in sorted(dtypes):
                if self._parse_lines([line], {column_index: dtypes[column_index]}) is not None:
                    continue
                cell_index = dialect.cell_indices[column_index]
                cell = cells[cell_index] if cell_index < len(cells) else ""
                if not cell:
                    return f"column {cell_index + 1} is empty; {hint}"
                if re.fullmatch(r"[-+]?\d+([., '\u2019\u202f]\d+)+", cell):
                    hint = "use one decimal mark throughout, and no thousands separators"
                dtype = np.dtype(dtypes[column_index])
                expected = "a number" if dtype.kind == "f" else f"an integer of type {dtype}"
                return f"{cell[:40]!r} in column {cell_index + 1} is not {expected}; {hint}"
        return f"expected {dialect.cell_count} columns but found {len(cells)} in {line[:60]!r}; {hint}"


def _has_comment_row(records: Array) -> bool:
    """A commented-out row still parses if its first cell is skipped."""
    return "skipped0" in (records.dtype.names or ()) and bool(
        np.isin(records["skipped0"], list("#%/ ")).any()
    )
