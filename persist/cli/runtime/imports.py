"""Shortens the import of large libraries, whose long-lived objects trigger repeated garbage collections."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suspend_gc() -> Iterator[None]:
    """Disable the collector inside the block, and exclude all objects that exist at its end from collection."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
