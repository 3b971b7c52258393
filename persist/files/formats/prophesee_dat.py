"""Prophesee DAT recordings: a 32-bit time and a 32-bit address for each event.

NumPy unpacks the records. eventcv misreads version 1 and time wraps, and faery changes out-of-order times.
"""

from collections.abc import Iterator
from typing import NamedTuple, override

import numpy as np

from persist.array_types import Array
from persist.files.decoding.counters import CounterUnwrapper
from persist.files.decoding.fixed_records import FixedRecordReader
from persist.files.decoding.prophesee_header import read_prophesee_header
from persist.files.decoding.reader import ReadOptions
from persist.files.input_file import InputFile

_RECORD_DTYPE = np.dtype([("t", "<u4"), ("address", "<u4")])
_BATCH_DTYPE = np.dtype([("x", "u2"), ("y", "u2"), ("t", "i8"), ("p", "i1")], align=True)
_PIXEL_EVENT_TYPES = (0, 12)  # 2D and contrast detection
_TRIGGER_EVENT_TYPE = 14
_MAX_DISORDER_US = 1_000_000


class _AddressLayout(NamedTuple):
    x_bit_count: int
    y_bit_count: int


_LAYOUT_BY_VERSION = {"0": _AddressLayout(9, 8), "1": _AddressLayout(9, 8), "2": _AddressLayout(14, 14)}


def is_prophesee_dat(file: InputFile) -> bool:
    """Text files also have comments after %, and the suffix .dat."""
    if not file.prefix.startswith(b"%"):
        return False
    is_header_only = all(line.startswith(b"%") for line in file.prefix.rstrip().splitlines())
    return file.is_binary or (file.suffix == ".dat" and is_header_only)


class PropheseeDatReader(FixedRecordReader):
    time_unit = "us"

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        super().__init__(file, options)
        header = read_prophesee_header(file, data_may_resemble_text=False)
        type_and_size = file.read_at(header.size, 2)
        if len(type_and_size) < 2:
            raise file.make_error(f"is cut short inside its header, at byte {file.size:,}; copy it again")
        event_type, record_size = type_and_size
        if event_type == _TRIGGER_EVENT_TYPE:
            raise file.make_error(
                "holds external triggers (event type 14), not pixel events; give the CD file"
            )
        if event_type not in _PIXEL_EVENT_TYPES or record_size != _RECORD_DTYPE.itemsize:
            raise file.make_error(
                f"is not a DAT file of pixel events: its event type is {event_type} and its record size "
                f"{record_size}, where 0 or 12 and 8 are expected"
            )
        version = header.fields.get("version", "2")
        if version not in _LAYOUT_BY_VERSION:
            raise file.make_error(f"has DAT version {version!r}, and only versions 0 to 2 are supported")
        self._layout = _LAYOUT_BY_VERSION[version]
        self.sensor = header.sensor
        self.description = "DAT camera recording: x, y, t in us, and polarity"
        self.count = self._locate_records(header.size + 2, _RECORD_DTYPE)

    @override
    def read_batches(self) -> Iterator[Array]:
        x_bit_count, y_bit_count = self._layout
        unwrapper = CounterUnwrapper(32, _MAX_DISORDER_US)
        for records in self._read_records():
            address = records["address"].copy()
            batch = np.empty(len(records), _BATCH_DTYPE)
            batch["x"] = address & ((1 << x_bit_count) - 1)
            batch["y"] = (address >> x_bit_count) & ((1 << y_bit_count) - 1)
            batch["t"] = unwrapper.unwrap(records["t"].copy())
            batch["p"] = (address >> (x_bit_count + y_bit_count)) & 1
            yield batch
