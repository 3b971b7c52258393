"""Files are written under a temporary name, which errors must not show: the user did not choose it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def report_errors_as(path: Path) -> Iterator[None]:
    """Attribute any `OSError` in the block to `path`."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        del error.filename2
        raise


@contextmanager
def create_staging_directory(path: Path) -> Iterator[Path]:
    """Yield a private directory beside `path`. It is deleted on exit, so a failure leaves no partial file."""
    with report_errors_as(path), tempfile.TemporaryDirectory(dir=path.resolve().parent) as directory:
        yield Path(directory)


def sync_directory(directory: Path) -> None:
    """Makes the directory's entries durable. Errors are ignored, since some file systems do not support it."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
