"""An open input file, with the properties that identify its format."""

import os
import re
import stat
from contextlib import ExitStack
from io import BufferedReader, FileIO
from pathlib import Path
from typing import Self

from persist.errors import InputError
from persist.files.errors import make_file_error

_SAMPLE_BYTES = 1 << 12
_CONTROL_BYTE = re.compile(rb"[\x01-\x08\x0b\x0e-\x19\x1b-\x1f]")
_UTF16_TEXT = re.compile(rb"\xff\xfe|\xfe\xff|\0?[\t-~]\0[\t-~]\0[\t-~]")


def is_binary_data(data: bytes) -> bool:
    """Returns False for the start of text in any encoding, so that a wrong encoding is reported as such."""
    sample = data[:_SAMPLE_BYTES]
    return bool(_CONTROL_BYTE.search(sample)) or (0 in sample and not _UTF16_TEXT.match(sample))


class InputFile:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.suffix = self.path.suffix.lower()
        self.resources = ExitStack()  # closed with the file
        self.stream = self.resources.enter_context(BufferedReader(FileIO(self.path)))
        try:
            status = os.fstat(self.stream.fileno())
            self.size = status.st_size if stat.S_ISREG(status.st_mode) else None  # None for a pipe
            self.prefix = self.stream.peek()  # the first bytes, not yet consumed
        except BaseException:
            self.close()
            raise
        self.is_binary = is_binary_data(self.prefix)

    def make_error(self, message: str, line_number: int | None = None) -> InputError:
        return make_file_error(self.path, message, line_number)

    def require_size(self, format_name: str) -> int:
        """Returns the size in bytes, for a format that needs random access."""
        if self.size is None:
            raise self.make_error(f"{format_name} cannot be read from a pipe; save it to a file first")
        return self.size

    def read_at(self, offset: int, size: int) -> bytes:
        """Returns up to `size` bytes of a regular file, without moving the stream's position."""
        return os.pread(self.stream.fileno(), size, offset)

    def close(self) -> None:
        self.resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()
