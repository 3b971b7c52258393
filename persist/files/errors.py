"""Builds the errors for unusable files. Each message starts with the path."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from persist.errors import InputError, describe_os_error


def make_file_error(path: Path, message: str, line_number: int | None = None) -> InputError:
    location = str(path) if line_number is None else f"{path}, line {line_number}"
    return InputError(f"{location}: {message}")


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Raises an `OSError` of the block as an `InputError` about `path`."""
    try:
        yield
    except OSError as error:
        raise make_file_error(path, f"cannot be read: {describe_os_error(error)}") from error
