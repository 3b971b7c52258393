"""Detects whether a text table has decimal points or decimal commas."""

import re
from pathlib import Path
from typing import NamedTuple

from persist.files.errors import make_file_error
from persist.files.text.cells import NUMBER, clean_line, sample_evenly, split_cells
from persist.files.text.chunks import Chunk

_GROUPED_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")


class _MarkedNumber(NamedTuple):
    line_number: int
    column_index: int
    text: str
    mark: str  # the last point or comma


def detect_decimal_mark(path: Path, chunk: Chunk, separator: str) -> str | None:
    """Returns "." or ",", or None if no number has either. Raises if the mark may separate thousands."""
    comma_indicator = '"' if separator == "," else ","  # between commas, a decimal comma needs quotes
    if "." not in chunk.text and comma_indicator not in chunk.text:
        return None
    rows = list(enumerate(chunk.split_lines(), chunk.first_line_number))
    for sample in (sample_evenly(rows), rows):  # all rows are examined only if the sample is ambiguous
        numbers = _find_marked_numbers(sample, separator, comma_indicator)
        if marks := [number.mark for number in numbers if not _GROUPED_NUMBER.fullmatch(number.text)]:
            return max(".,", key=marks.count)
    if not numbers:
        return None
    mark = "," if any(number.mark == "," for number in numbers) else "."
    _reject_thousands_separators(path, [number for number in numbers if number.mark == mark], rows, separator)
    return mark


def _find_marked_numbers(
    rows: list[tuple[int, str]], separator: str, comma_indicator: str
) -> list[_MarkedNumber]:
    return [
        _MarkedNumber(line_number, column_index, cell, marks[-1])
        for line_number, line in rows
        if "." in line or comma_indicator in line
        for column_index, cell in enumerate(split_cells(clean_line(line, separator), separator))
        if NUMBER.fullmatch(cell) and (marks := re.findall("[.,]", cell))
    ]


def _reject_thousands_separators(
    path: Path, numbers: list[_MarkedNumber], rows: list[tuple[int, str]], separator: str
) -> None:
    """Raises unless the context shows that `numbers`, which all look like 1.234, are fractions."""
    mark = numbers[0].mark
    lines = [cleaned for _, line in rows if (cleaned := clean_line(line, separator))]
    cells = [cell for line in sample_evenly(lines) for cell in enumerate(split_cells(line, separator))]
    # In a spreadsheet's column that also holds 987, 1.234 may mean 1234.
    short_integer_columns = {
        index for index, cell in cells if separator in ";\t" and re.fullmatch(r"-?\d{1,3}", cell)
    }
    usual_mark = "," if separator == ";" else "."
    numeric_columns = {index for index, cell in cells if NUMBER.fullmatch(cell)}
    marked_columns = {number.column_index for number in numbers}
    # Points in every column, or in all but polarity, come from a format such as %.3f.
    is_fixed_point = mark == "." and len(marked_columns) >= max(len(numeric_columns) - 1, 3)
    is_mark_ambiguous = mark != usual_mark and not is_fixed_point
    for number in numbers:
        if is_mark_ambiguous or number.column_index in short_integer_columns:
            if number.text.count(mark) > 1:
                message = f"{number.text!r} has thousands separators; save the file without them"
            else:
                message = (
                    f"the {mark!r} in {number.text!r} may mark decimals or thousands; if thousands, save the "
                    f"file without thousands separators; if decimals, write this one number as {number.text}0"
                )
            raise make_file_error(path, message, number.line_number)
