"""Sends the library's log to stderr."""

import logging
from typing import override

from persist.cli.output.formatting import escape_unprintable

# Not the root logger: numba logs every step of a compilation, and numba-cuda every allocation.
_LOGGER = logging.getLogger("persist")


class _SingleLineFormatter(logging.Formatter):
    @override
    def formatMessage(self, record: logging.LogRecord) -> str:
        return escape_unprintable(super().formatMessage(record))


def add_stderr_handler() -> None:
    """The level is `warning` until `set_level` changes it."""
    handler = logging.StreamHandler()
    handler.setFormatter(_SingleLineFormatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    _LOGGER.addHandler(handler)


def set_level(level: str) -> str:
    """Returns `level`, as an option's callback must."""
    _LOGGER.setLevel(level.upper())
    return level
