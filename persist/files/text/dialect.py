"""Detects a text table's separator, header and first row."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from persist.data.column_names import get_role, get_roles, has_required_roles, parse_column_name, parse_unit
from persist.files.errors import make_file_error
from persist.files.text.cells import SAMPLE_LINE_COUNT, clean_line, count_numbers, sample_evenly, split_cells

_SEPARATORS = "\t;|, "  # in order of preference
_SIGNED_DIGITS = re.compile(r"[0-9]+|-(?<![\d.+-]-)[0-9]+")
_NO_ROWS_MESSAGE = "holds no rows of numbers; give a .npy file, or text with one row a line"


@dataclass(frozen=True)
class Dialect:
    separator: str
    cell_count: int  # in a row, without trailing empty cells
    cell_indices: list[int]  # the cell of each column: spreadsheets leave some cells empty in every row
    names: list[str] | None = None  # one for each column, unless the header is too short
    header_line: str | None = None  # repeats in concatenated files
    preamble_line_count: int = 0
    has_booleans: bool = False  # some cells are True or False
    row_suffix: str = ""  # the separators and spaces that end the first row, unless they delimit empty cells


class _Preamble(NamedTuple):
    line_count: int
    header_line: str | None
    names: list[str] | None


def detect_dialect(path: Path, lines: list[str]) -> Dialect | None:
    """Returns the dialect of a file that starts with `lines`, or None if they hold no rows."""
    sample = _sample_content_lines(lines)
    # Most lines differ only in their digits, so each distinct pattern is examined once.
    patterns = Counter(_SIGNED_DIGITS.sub("0", "\n".join(sample)).split("\n"))
    separator = max(_SEPARATORS, key=lambda candidate: _score_separator(patterns, candidate))
    number_count_by_width: Counter[int] = Counter()
    rows = []
    for pattern, line_count in patterns.items():
        cells = split_cells(clean_line(pattern, separator), separator)
        if number_count := count_numbers(cells):
            number_count_by_width[len(cells)] += number_count * line_count
            rows.append(cells)
    if not rows:
        if find_header_roles(sample) or not any(re.search(r"\w", line) for line in sample):
            return None
        raise make_file_error(path, _NO_ROWS_MESSAGE)
    cell_count = number_count_by_width.most_common(1)[0][0]

    preamble_line_count, header_line, names = _parse_preamble(path, lines, separator, cell_count)
    if preamble_line_count == len(lines) and names is None:
        raise make_file_error(path, _NO_ROWS_MESSAGE)
    cell_count = max(cell_count, len(names or []))
    filled_indices = {index for cells in [*rows, names or []] for index, cell in enumerate(cells) if cell}
    cell_indices = [index for index in range(cell_count) if index in filled_indices]
    if names is None and _has_numbered_header(path, lines, preamble_line_count, separator):
        preamble_line_count += 1
    first_row = lines[preamble_line_count] if preamble_line_count < len(lines) else ""
    stripped_row = first_row.rstrip(separator + " ")
    has_all_cells = stripped_row.count(separator) + 1 >= cell_count
    return Dialect(
        separator=separator,
        cell_count=cell_count,
        cell_indices=cell_indices,
        names=names and [names[index] for index in cell_indices if index < len(names)],
        header_line=header_line,
        preamble_line_count=preamble_line_count,
        has_booleans=any(cell.lower() in ("true", "false") for cells in rows for cell in cells),
        row_suffix=first_row.removeprefix(stripped_row) if has_all_cells else "",
    )


def _sample_content_lines(lines: list[str]) -> list[str]:
    """Returns a sample of the lines that are neither empty nor comments."""
    sample = sample_evenly(lines)
    content_lines = [line for line in sample if clean_line(line, ",")]
    if len(content_lines) >= len(sample) - 1:
        return content_lines
    return sample_evenly([line for line in lines if clean_line(line, ",")])


def _score_separator(patterns: Counter[str], separator: str) -> tuple[int, int]:
    """Returns a sort key that prefers more numeric cells, and then fewer distinct row lengths."""
    total_number_count = 0
    widths = set()
    for pattern, line_count in patterns.items():
        text = clean_line(pattern, separator)
        if separator == " " and text.count(";") >= 2:
            continue  # between semicolons, a space groups digits: 5;1 234 567;6
        cells = split_cells(text, separator)
        number_count = count_numbers(cells)
        total_number_count += number_count * line_count
        if number_count > 1:
            widths.add(len(cells))
    return total_number_count, -len(widths)


def find_header_roles(lines: list[str]) -> set[str]:
    """Returns the roles in the fullest header that names x and y, for a file without rows."""
    roles = (get_roles(_split_names(line, separator)) for line in lines for separator in _SEPARATORS)
    return max((found for found in roles if found >= {"x", "y"}), key=len, default=set())


def _split_names(line: str, separator: str) -> list[str]:
    line = re.sub(r"^\W*?[#%/]+ *((columns|fields|format)\s*[:=]\s*)?", "", line, flags=re.I)
    if separator == " ":
        line = re.sub(r" +(?=[\[(])", "", line)  # keeps `t [us]` in one cell
    return split_cells(line, separator)


def _is_data_row(line: str, separator: str, cell_count: int) -> bool:
    """Returns True when in doubt: an invalid first row must be reported, and not skipped as a title."""
    cells = split_cells(line, separator)
    filled_cells = [cell for cell in cells if cell]
    number_count = count_numbers(filled_cells)
    has_row_length = len(cells) == cell_count
    is_mostly_numeric = 2 * number_count > len(filled_cells)
    starts_with_number = count_numbers(filled_cells[:1]) == 1
    if [has_row_length, is_mostly_numeric, starts_with_number].count(True) >= 2:
        return True
    if has_row_length and number_count >= (1 if cell_count == 2 else 3):
        return True
    splits = (split_cells(line, candidate) for candidate in _SEPARATORS)
    return any(count_numbers(cells) == len(cells) >= 3 for cells in splits)


def _parse_preamble(path: Path, lines: list[str], separator: str, cell_count: int) -> _Preamble:
    """Parses the lines before the first row: titles, comments, the header and a row of units."""
    header_line = None
    names = None
    is_header_final = False
    for index, line in enumerate(lines):
        text = clean_line(line, separator)
        cells = split_cells(text, separator)
        if _is_data_row(text, separator, cell_count):
            return _Preamble(index, header_line, names)
        if not re.search(r"\w", line):
            continue
        if text and names and len(cells) <= len(names) and _is_unit_row(cells):
            pairs = zip_longest(names, cells, fillvalue="")
            names = [_append_unit(path, name, cell.strip("[]()"), index + 1) for name, cell in pairs]
        elif is_header_final:
            if text and text != header_line:
                return _Preamble(index, header_line, names)
        else:
            candidate = _parse_header(text or line, separator, cell_count, is_comment=not text)
            if candidate and len(get_roles(candidate)) >= len(get_roles(names or [])):
                header_line = text
                names = candidate
                is_header_final = bool(text) and has_required_roles(names)
    return _Preamble(len(lines), header_line, names)


def _append_unit(path: Path, name: str, unit: str, line_number: int) -> str:
    """Returns the column's name with its cell of the row of units, which may be a placeholder such as -."""
    if not re.search(r"\w", unit):
        return name
    parsed_name = parse_column_name(name)
    if parsed_name.unit is None:
        return f"{name} [{unit}]"
    if parsed_name.role == "t" and parsed_name.unit != (parse_unit(unit) or unit):
        raise make_file_error(
            path, f"the unit {unit!r} contradicts the name {name!r}; correct one", line_number
        )
    return name


def _is_unit_row(cells: list[str]) -> bool:
    return any(map(parse_unit, cells)) and not count_numbers(cells) and len(get_roles(cells)) < 2


def _parse_header(line: str, separator: str, cell_count: int, is_comment: bool) -> list[str] | None:
    """Returns the column names, or None if the line is not a header."""
    # A header that was typed, or passed to np.savetxt, often has another separator than the rows.
    candidates = [_split_names(line, candidate) for candidate in (separator, *_SEPARATORS)]
    candidates.append(_split_names(re.sub(" {2,}", "\t", line.strip("#% ")), "\t"))
    for names in candidates:
        if len(names) == cell_count and len(get_roles(names)) >= 2:
            return names
    if is_comment:
        return None
    names = candidates[0]
    may_be_title = separator == " " and not all(map(get_role, names))
    if len(names) == cell_count or (has_required_roles(names) and not may_be_title):
        return names
    return None


def _has_numbered_header(path: Path, lines: list[str], line_index: int, separator: str) -> bool:
    """Detects the header 0,1,2 that pandas writes for unnamed columns, which also parses as a row."""
    sample = lines[line_index : line_index + SAMPLE_LINE_COUNT]
    rows = filter(None, (split_cells(clean_line(line, separator), separator) for line in sample))
    first_row = next(rows)
    numbering = [str(index) for index in range(len(first_row))]
    has_index_column = first_row == ["", *numbering[:-1]]
    if len(first_row) < 3 or not (first_row == numbering or has_index_column):
        return False
    other_rows = list(rows)
    if not other_rows:
        return False
    if has_index_column:
        return all(cells[0] for cells in other_rows)
    if not any(cell.lstrip("-").isdigit() for cells in other_rows for cell in cells):
        message = "may be a header of column numbers; delete the line if so, or else write its 0 as 0.0"
        raise make_file_error(path, message, line_index + 1)
    return False
