"""A row is one measurement: a JSON object with what was measured, and its figures or its error."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from bench.harness.config import DEFAULT_CASE, Case

type Row = dict[str, Any]


class WrongResult(Exception):
    """Projections or scores were wrong, or particles were lost."""


def format_error(error: BaseException) -> str:
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message[:500]}"


class Recorder:
    """Sends each row to the runner as soon as it is complete."""

    def __init__(self, send_row: Callable[[Row], None]) -> None:
        self.send_row = send_row

    @contextlib.contextmanager
    def record_row(self, kind: str, subject: str, case: Case | None = None, **keys: Any) -> Iterator[Row]:
        """Yields the row, for the caller to add figures to. An exception becomes the row's error."""
        with self.record_failure(kind, subject, case, **keys) as row:
            yield row
            self.send_row(row)

    @contextlib.contextmanager
    def record_failure(self, kind: str, subject: str, case: Case | None = None, **keys: Any) -> Iterator[Row]:
        """Sends a row only if the body raises. For set-up that several rows share."""
        row = {"kind": kind, "subject": subject} | (case.to_row() if case else {}) | keys
        try:
            yield row
        except Exception as error:
            self.send_row(row | {"error": format_error(error)})


def select_rows(rows: Iterable[Row], kind: str, **keys: Any) -> list[Row]:
    """Returns the successful rows of `kind` that have the values in `keys`."""
    expected = ({"kind": kind} | keys).items()
    return [row for row in rows if "error" not in row and expected <= row.items()]


def get_figure(
    rows: Iterable[Row], name: str, kind: str, subject: str, case: Case = DEFAULT_CASE, **keys: Any
) -> Any:
    """Returns the figure `name`, or None if it was not measured. A field that a row omits matches any `case`."""
    for row in select_rows(rows, kind, subject=subject, **keys):
        if all(row.get(field) in (None, value) for field, value in case.to_row().items()):
            return row.get(name)
    return None
