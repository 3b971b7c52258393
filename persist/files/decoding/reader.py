"""The interface that every format's reader implements."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from persist.array_types import Array
from persist.errors import format_install_hint
from persist.files.column_layout import Roles
from persist.files.input_file import InputFile

BATCH_ROW_COUNT = 1 << 16


@dataclass(frozen=True)
class ReadOptions:
    roles: Roles | None = None  # from --columns
    stream: str | None = None  # from --stream
    polarity: bool = True  # False if the caller does not use the field p


class ParticleReader(ABC):
    """Reads one file. The constructor parses the header, and registers what it opens in `file.resources`."""

    has_streams: ClassVar[bool] = False  # the format can hold several cameras, topics, groups or chips
    decoder_errors: ClassVar[tuple[type[Exception], ...]] = ()  # what its library raises for a damaged file

    description: str  # one line for the user
    time_unit: str | None = None  # as the file or its format states it; not necessarily a supported unit
    sensor: tuple[int, int] | None = None  # width and height, if the file states them
    count: int | None = None  # the particle count, if the header gives it
    fraction = 0.0  # of the file that has been read

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        self.file = file
        self.options = options

    @abstractmethod
    def read_batches(self) -> Iterator[Array]:
        """Yields structured arrays with the fields x, y and t, then p and any attributes that the file has."""

    def sample_times(self) -> Array:
        """Returns times from the start and the end of the file. Needed only if `time_unit` can be None."""
        return np.empty(0)

    def _import_library(self, module_name: str, extra: str) -> Any:
        try:
            return importlib.import_module(module_name)
        except ImportError as error:
            message = f"reading it needs {module_name.partition('.')[0]}; {format_install_hint(extra)}"
            raise self.file.make_error(message) from error

    def _report_truncation(self, offset: int) -> None:
        self.description += f"; the file is cut short, and is read up to the cut at byte {offset:,}"


def make_records(fields: Mapping[str, Array]) -> Array:
    """Interleaves columns of equal length into a structured array in native byte order."""
    # NumPy copies to and from aligned fields about four times faster.
    dtype = np.dtype([(name, values.dtype.char) for name, values in fields.items()], align=True)
    records = np.empty(len(fields["t"]), dtype)
    for name, values in fields.items():
        records[name] = values
    return records


def parse_sensor_size(width: object, height: object) -> tuple[int, int] | None:
    """Returns the size, or None unless both values are positive integers or their decimal strings."""
    lengths = [str(length).strip() for length in (width, height)]
    if all(length.isdecimal() and 0 < int(length) < 2**31 for length in lengths):
        return int(lengths[0]), int(lengths[1])
    return None
