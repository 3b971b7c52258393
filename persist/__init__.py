"""Multiply a stream of [x, y, t] particles by many 3x3 matrices, with no kernel launch per particle."""

import logging
from typing import TYPE_CHECKING, Any

from persist.errors import (
    BackendError,
    Closed,
    Discarded,
    Error,
    Gap,
    InputError,
    ProtocolError,
    Refused,
    Timeout,
    Unreachable,
)

if TYPE_CHECKING:
    from persist.engine.engine import Engine

__all__ = [
    "BackendError",
    "Closed",
    "Discarded",
    "Engine",
    "Error",
    "Gap",
    "InputError",
    "ProtocolError",
    "Refused",
    "Timeout",
    "Unreachable",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())  # the application configures logging


def __getattr__(name: str) -> Any:
    # The engine loads numba, which clients and `persist --help` must not pay for.
    if name == "Engine":
        from persist.engine.engine import Engine

        return Engine
    raise AttributeError(f"module 'persist' has no attribute {name!r}")
