"""Formats counts, errors and tables as text."""

from collections.abc import Mapping
from typing import Any

from persist.errors import describe_os_error


def escape_unprintable(text: str) -> str:
    """Escape line breaks and control codes, so that a path or a peer's string cannot control the terminal."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def format_error(error: BaseException) -> str:
    """Returns one line with the cause, a hint, and the notes that a command added about its partial results."""
    if isinstance(error, OSError) and error.strerror:
        prefix = f"{error.filename}: " if error.filename else ""
        message = prefix + describe_os_error(error)
    elif isinstance(error, MemoryError):
        message = "out of memory; close other programs, or use a smaller bank"
    else:
        message = str(error)
    return "; ".join([message, *getattr(error, "__notes__", ())])


def format_count(count: int, noun: str = "particle", plural: str | None = None) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or noun + 's'}"


def format_matrix_count(count: int) -> str:
    return format_count(count, "matrix", "matrices")


def format_undelivered(particle_count: int) -> str:
    return f"{format_count(particle_count) if particle_count else 'none'} undelivered"


def format_engine_summary(stats: Mapping[str, Any]) -> str:
    matrices = format_matrix_count(stats["matrices"])
    return f"backend {stats['backend']} ({stats['reason']}), {matrices}, {stats['dtype']}"


def format_table(rows: list[list[str]]) -> list[str]:
    """Returns one line for each row, with left-aligned columns."""
    rows = [list(map(escape_unprintable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
