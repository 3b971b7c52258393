"""Opens a particle file of any format, and reads it batch by batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from persist.array_types import Array
from persist.data.column_names import parse_unit
from persist.data.time_units import TIME_UNITS, resolve_time_unit
from persist.errors import Closed, Error, InputError
from persist.files.column_layout import parse_columns_option
from persist.files.decoding.reader import ParticleReader, ReadOptions
from persist.files.decoding.tabular import TabularReader
from persist.files.errors import translate_read_errors
from persist.files.formats.registry import FileFormat, identify_format
from persist.files.formats.ros_bag import ROS2_METADATA_NAME
from persist.files.input_file import InputFile


class ParticleFile:
    """Yields, in one pass, structured arrays with the fields x, y and t, then p and attributes such as tot."""

    reading: str  # one line for the user: the format, or which column is which and why
    time_unit: str
    time_unit_assumed: bool  # neither the caller nor the file stated the unit
    is_time_unit_reliable: bool  # False if the assumed unit is ambiguous or implausible
    sensor: tuple[int, int] | None  # width and height, if the file states them

    def __init__(self, file: InputFile, options: ReadOptions, time_unit: str | None) -> None:
        self.path = file.path
        self._file = file
        self._format = identify_format(file)
        reader_class = _get_reader_class(file, self._format, options)
        self._decoder_errors = reader_class.decoder_errors
        with self._translate_errors():
            self._reader = reader = reader_class(file, options)
            self._stated_unit = _select_stated_unit(reader, time_unit)
            self._first_times = np.empty(0) if self._stated_unit in TIME_UNITS else reader.sample_times()
        resolved = resolve_time_unit(self._first_times, self._stated_unit)
        self.time_unit = resolved.unit
        self.time_unit_assumed = resolved.is_assumed
        self.is_time_unit_reliable = resolved.doubt is None
        self.sensor = reader.sensor
        self.reading = reader.description
        if reader.time_unit not in (None, self.time_unit):
            self.reading += f"; the file's time unit {reader.time_unit!r} is not used"
        self._batches = filter(len, reader.read_batches())
        self._is_exhausted = False
        self._error: Error | None = None

    @cached_property
    def count(self) -> int | None:
        """The particle count, or None for text. A recording that does not state it is decoded once more."""
        if (
            self._reader.count is not None
            or isinstance(self._reader, TabularReader)
            or self._file.size is None
        ):
            return self._reader.count
        with _open_with_options(self.path, self._reader.options, None) as batches:
            return sum(map(len, batches))

    @property
    def fraction(self) -> float:
        """The fraction of the file that has been read, from 0 to 1."""
        return 1.0 if self._is_exhausted else self._reader.fraction

    def require_time_unit(self, bank_unit: str | None = None) -> str:
        """Returns the unit, for a result that depends on it. Raises `InputError` if it is not reliable.

        With `bank_unit`, the times must be in that unit; they are assumed to be unless there is evidence against it.
        """
        try:
            return resolve_time_unit(self._first_times, self._stated_unit, bank_unit).require_unit()
        except InputError as error:
            raise self._file.make_error(str(error)) from None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Array:
        if self._file.stream.closed:
            raise Closed(f"{self.path} has been closed; read it inside the `with` block")
        if self._error:
            raise self._error  # the reader's generator has ended, which would look like the end of the file
        try:
            with self._translate_errors():
                batch = next(self._batches, None)
        except Error as error:
            self._error = error
            raise
        except BaseException as error:
            self._error = Closed(
                f"reading {self.path} was interrupted by {type(error).__name__}; open it again"
            )
            raise
        if batch is None:
            self._is_exhausted = True
            raise StopIteration
        return batch

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        with translate_read_errors(self.path):
            try:
                yield
            except Error:
                raise
            except self._decoder_errors as error:
                cause = " ".join(str(error).split()) or type(error).__name__
                raise self._file.make_error(
                    f"is {self._format.name} that cannot be decoded ({cause:.300}); "
                    "it may be cut short or damaged"
                ) from error


def _select_stated_unit(reader: ParticleReader, requested_unit: str | None) -> str | None:
    """Returns the caller's unit, else the file's."""
    if not isinstance(reader, TabularReader) and requested_unit not in (None, reader.time_unit):
        raise reader.file.make_error(f"its format fixes the time unit ({reader.time_unit}); drop --time-unit")
    return requested_unit or reader.time_unit


def open_particles(
    path: Path,
    columns: str | None = None,
    time_unit: str | None = None,
    *,
    stream: str | None = None,
    polarity: bool = True,
) -> ParticleFile:
    """Opens a particle file, or the directory of a ROS 2 bag.

    `columns` is like "t,x,y,p", with _ for a column to skip. `stream` names a camera, topic, group or chip.
    With `polarity=False`, a table's polarity column is neither validated nor returned.
    """
    if not isinstance(stream, str | None):
        raise InputError(f"stream must be a name, not {stream!r}")
    roles = None if columns is None else parse_columns_option(columns)
    unit = None if time_unit is None else parse_unit(time_unit)
    if time_unit is not None and unit not in TIME_UNITS:
        raise InputError(f"--time-unit {time_unit!r} is unknown; use one of {', '.join(TIME_UNITS)}")
    return _open_with_options(Path(path), ReadOptions(roles, stream, polarity), unit)


def _open_with_options(path: Path, options: ReadOptions, time_unit: str | None) -> ParticleFile:
    with translate_read_errors(path):
        metadata_path = path / ROS2_METADATA_NAME
        file = InputFile(metadata_path if path.is_dir() and metadata_path.is_file() else path)
        try:
            return ParticleFile(file, options, time_unit)
        except BaseException:
            file.close()
            raise


def _get_reader_class(file: InputFile, file_format: FileFormat, options: ReadOptions) -> type[ParticleReader]:
    """Returns the format's reader, after checking that it supports `options`."""
    reader_class = file_format.reader
    if reader_class is None:
        raise file.make_error(f"is {file_format.name}, not a format we read; {file_format.hint}")
    if options.roles and not issubclass(reader_class, TabularReader):
        raise file.make_error(f"is {file_format.name}, which fixes the columns; drop --columns")
    if options.stream is not None and not reader_class.has_streams:
        raise file.make_error(f"is {file_format.name}, which has no named streams; drop --stream")
    return reader_class
