"""Streams rows into a .npy file that appears only when it is complete."""

import io
import math
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import ArrayLike, DTypeLike

from persist.errors import Closed, Error, InputError, describe_os_error
from persist.files.errors import make_file_error
from persist.system.atomic_file import sync_directory

# Replaces the .npy magic and version until the file is complete, so that nothing loads it by mistake.
UNFINISHED_MAGIC = b"UNDONE\x01\x00"

_WRITEBACK_BYTES = 8 << 20
_MAX_STEM_BYTES = 200  # leaves space for the suffixes within the usual limit of 255 bytes


class NpyWriter:
    """Appends rows under a temporary name, until `commit`, `discard` or `keep_partial` finishes it.

    After a failed `write` or `commit` the writer is still open, so `keep_partial` can save what it has.
    `comment` is a few ASCII words for the header's padding, which `np.load` ignores.
    """

    def __init__(
        self, path: Path, row_shape: tuple[int, ...], dtype: DTypeLike, *, comment: str = ""
    ) -> None:
        self._comment = comment
        self.path = Path(path)
        self.rows = 0
        self._writeback_offset = 0
        self._row_shape = tuple(int(length) for length in row_shape)
        self._dtype = np.dtype(dtype)
        self._row_bytes = math.prod(self._row_shape) * self._dtype.itemsize
        if self._dtype.hasobject or self._row_bytes <= 0:
            raise InputError(f"cannot write rows of shape {row_shape} and type {self._dtype} to {path}")
        header = _build_header(0, self._row_shape, self._dtype, comment)
        self._data_offset = len(header)
        # Through a symbolic link the result replaces the file, not the link.
        self._target = Path(os.path.realpath(path)) if os.path.islink(path) else self.path.absolute()
        with _translate_write_errors(self.path):
            self.temporary = None if _is_null_device(self.path) else self._make_temporary_path()
            self._file = io.FileIO(self.temporary, "x") if self.temporary else io.FileIO(os.devnull, "w")
            try:
                _write_at(self._file, UNFINISHED_MAGIC + header[len(UNFINISHED_MAGIC) :], 0)
            except BaseException:
                self.discard()
                raise

    def write(self, rows: ArrayLike) -> None:
        """Writes `rows` without buffering, so that they survive a crash of this process."""
        self._require_open()
        array = np.asarray(rows)
        if (
            not array.ndim
            or array.shape[1:] != self._row_shape
            or not np.can_cast(array.dtype, self._dtype, "same_kind")
        ):
            raise InputError(
                f"{self.path} takes {self._dtype} rows of shape {self._row_shape}, "
                f"not a {array.dtype} array of shape {array.shape}"
            )
        data = np.ascontiguousarray(array, self._dtype).reshape(-1).view(np.uint8).data
        initial_row_count = self.rows
        written_bytes = 0
        with _translate_write_errors(self.path):
            while written_bytes < len(data):
                offset = self._data_offset + initial_row_count * self._row_bytes + written_bytes
                written_bytes += os.pwrite(self._file.fileno(), data[written_bytes:], offset)
                self.rows = initial_row_count + written_bytes // self._row_bytes
        self._start_writeback()

    def commit(self) -> None:
        """Completes the file, makes it durable and renames it to the target."""
        self._require_open()
        if self.temporary:
            with _translate_write_errors(self.path):
                _finalize_file(self._file, self.rows, self._row_shape, self._dtype, self._comment)
                os.fsync(self._file.fileno())
                _require_replaceable(self.path)
                self.temporary.replace(self._target)
            sync_directory(self._target.parent)
        self._file.close()

    def discard(self) -> None:
        """Removes the temporary file. Does nothing once the writer is finished."""
        if not self._file.closed:
            with suppress(OSError):
                self._file.close()
            if self.temporary:
                self.temporary.unlink(missing_ok=True)

    def keep_partial(self) -> Path:
        """Saves the complete rows so far as a loadable file beside the target, and returns its path."""
        self._require_open()
        # The file is closed even on failure, so that a later `discard` cannot delete recoverable rows.
        with self._file:
            if not self.temporary:
                return self.path
            with _translate_write_errors(self.temporary):
                _finalize_file(self._file, self.rows, self._row_shape, self._dtype, self._comment)
                with suppress(OSError):  # the rows are kept even if the sync fails
                    os.fsync(self._file.fileno())
                return _rename_to_partial(self.temporary)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *exception_info: object) -> None:
        try:
            if exception_type is None and not self._file.closed:
                self.commit()
        finally:
            self.discard()

    def _start_writeback(self) -> None:
        """Starts writeback before `commit`: Linux flushes dirty pages on POSIX_FADV_DONTNEED."""
        end = (self._data_offset + self.rows * self._row_bytes) // _WRITEBACK_BYTES * _WRITEBACK_BYTES
        if end > self._writeback_offset and self.temporary:
            os.posix_fadvise(
                self._file.fileno(),
                self._writeback_offset,
                end - self._writeback_offset,
                os.POSIX_FADV_DONTNEED,
            )
            self._writeback_offset = end

    def _make_temporary_path(self) -> Path:
        _require_replaceable(self.path)
        stem = os.fsencode(self._target.name.removesuffix(".npy"))[:_MAX_STEM_BYTES].decode(errors="ignore")
        return self._target.with_name(f"{stem}.{os.urandom(4).hex()}.tmp")

    def _require_open(self) -> None:
        if self._file.closed:
            raise Closed(f"{self.path} is already finished; make a new writer")


def recover(temporary: Path) -> Path:
    """Makes the temporary file of a killed writer loadable, and returns its new path."""
    temporary = Path(temporary)
    with _translate_write_errors(temporary), io.FileIO(temporary, "r+") as file:
        try:
            if file.read(npy_format.MAGIC_LEN) not in (UNFINISHED_MAGIC, npy_format.magic(1, 0)):
                raise ValueError("unknown magic")
            shape, _, dtype = npy_format.read_array_header_1_0(file)
            if temporary.suffix != ".tmp" or file.tell() != len(_build_header(0, shape[1:], dtype)):
                raise ValueError("written by something else")
        except ValueError:
            raise make_file_error(
                temporary, "is not an unfinished result; give the .tmp file beside the output"
            ) from None
        row_count = (temporary.stat().st_size - file.tell()) // (math.prod(shape[1:]) * dtype.itemsize)
        _finalize_file(file, row_count, shape[1:], dtype)
        os.fsync(file.fileno())
        return _rename_to_partial(temporary)


def _build_header(
    row_count: int, row_shape: tuple[int, ...], dtype: np.dtype[Any], comment: str = ""
) -> bytes:
    """Returns the header. NumPy pads it, so its length does not depend on `row_count`."""
    header = io.BytesIO()
    fields = {
        "descr": npy_format.dtype_to_descr(dtype),
        "fortran_order": False,
        "shape": (row_count, *row_shape),
    }
    npy_format.write_array_header_1_0(header, fields)
    data = header.getvalue()
    if not comment:
        return data
    # The header is parsed as a Python literal, so it may end with a comment.
    text = data.rstrip() + b"  # " + comment.encode("ascii")
    if len(text) >= len(data):
        raise InputError(f"comment={comment!r} does not fit the padding of the .npy header")
    return text.ljust(len(data) - 1) + b"\n"


def _finalize_file(
    file: io.FileIO, row_count: int, row_shape: tuple[int, ...], dtype: np.dtype[Any], comment: str = ""
) -> None:
    """Truncates an incomplete last row and writes the final header. Neither step needs disk space."""
    header = _build_header(row_count, row_shape, dtype, comment)
    size = len(header) + row_count * math.prod(row_shape) * dtype.itemsize
    if os.fstat(file.fileno()).st_size != size:
        file.truncate(size)
    _write_at(file, header, 0)


def _write_at(file: io.FileIO, data: bytes, offset: int) -> None:
    while data:
        written_bytes = os.pwrite(file.fileno(), data, offset)
        data = data[written_bytes:]
        offset += written_bytes


def _rename_to_partial(temporary: Path) -> Path:
    stem = Path(temporary.stem).stem
    while os.path.lexists(partial := temporary.with_name(f"{stem}.partial-{os.urandom(4).hex()}.npy")):
        pass
    temporary.rename(partial)
    sync_directory(partial.parent)
    return partial


def _is_null_device(path: Path) -> bool:
    return path.is_char_device() and path.stat().st_rdev == os.stat(os.devnull).st_rdev


def _require_replaceable(path: Path) -> None:
    with suppress(FileNotFoundError):
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise make_file_error(path, f"is a directory; name a file, such as {path / 'out.npy'}")
        if not stat.S_ISREG(mode):
            raise make_file_error(
                path, "is not a regular file, and a .npy cannot be streamed to it; name a file"
            )


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = (
            describe_os_error(error)
            if os.path.exists(path.parent)
            else "its directory does not exist; create it first"
        )
        raise Error(f"cannot write {path}: {cause}") from error
