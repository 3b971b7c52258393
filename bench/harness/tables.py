"""Markdown tables, and the sections of a summary."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from bench.harness.rows import Row


class Section(NamedTuple):
    title: str
    body: str


def format_cell(value: Any) -> str:
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case int() | float() if isinstance(value, int) or abs(value) >= 100:
            return f"{value:,.0f}"
        case float():
            return f"{value:.3g}"
    return str(value).replace("|", "/")


def format_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Returns a table whose columns are aligned, so that it is also readable in a terminal."""
    cells = [list(headings), *([format_cell(value) for value in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def tabulate_rows(rows: list[Row]) -> str:
    """Returns a table with a column for each key of `rows`."""
    keys = list(dict.fromkeys(key for row in rows for key in row if key not in ("suite", "kind")))
    return format_table(keys, ([row.get(key) for key in keys] for row in rows))
