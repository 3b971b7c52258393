"""Splits a line of a text table into cells, and recognizes numbers."""

import csv
import re

NUMBER = re.compile(r"[-+]?((\d[\d.,]*(?<![.,])\.?|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)|true|false", re.I)
SAMPLE_LINE_COUNT = 200

# A spreadsheet's error value also starts with #, but its row is invalid data and not a comment.
_COMMENT = re.compile(r'"?(#(?!N/A|NUM!|REF!|VALUE!|DIV/0!|NAME\?|NULL!|#+[,;\t]"?[-\d])|%|//)')
_TRAILING_COMMENT = re.compile(r'\s#[^"]*$')


def clean_line(line: str, separator: str) -> str:
    """Returns the line without comment, padding and trailing separators. It is empty if it has no cells."""
    if not line.isascii():
        line = line.replace("\ufeff", "").replace("\N{MINUS SIGN}", "-").replace("\N{NO-BREAK SPACE}", " ")
    if "#" in line or "%" in line or "//" in line:
        if _COMMENT.match(line.lstrip()):
            return ""
        line = _TRAILING_COMMENT.sub("", line)
    if '"' in line:
        # np.loadtxt recognizes a quote only directly after the separator.
        line = line.lstrip(" ").replace(f'{separator} "', f'{separator}"')
        if not line.strip(f'{separator} "'):
            return ""
    return line.rstrip(f"{separator} \t\f\x1a")


def split_cells(line: str, separator: str) -> list[str]:
    """Returns the cells without trailing empty ones. A space as `separator` means any run of white space."""
    if separator == " ":
        line = " ".join(line.split())
    try:
        cells = [
            cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        ]
    except csv.Error:
        return [line]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def count_numbers(cells: list[str]) -> int:
    return sum(bool(NUMBER.fullmatch(cell)) for cell in cells)


def sample_evenly[T](items: list[T]) -> list[T]:
    """Returns evenly spaced items, so that a long preamble cannot dominate the sample."""
    return items[:: len(items) // SAMPLE_LINE_COUNT + 1]
