"""AEDAT 2.0 recordings from jAER: a big-endian 32-bit address and time for each event.

NumPy unpacks the records. eventcv refuses the DVS128, and mirrors x relative to jAER.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple, override

import numpy as np

from persist.array_types import Array
from persist.files.decoding.counters import CounterUnwrapper
from persist.files.decoding.fixed_records import FixedRecordReader
from persist.files.decoding.reader import ReadOptions, make_records
from persist.files.input_file import InputFile

MAGIC = b"#!AER-DAT2."

_RECORD_DTYPE = np.dtype([("address", ">u4"), ("t", ">u4")])
_MAX_HEADER_BYTES = 1 << 22  # jAER stores all its preferences in the header
_MAX_DISORDER_US = 1_000_000
# A DAVIS address may start with the byte #, but its last byte is 0, which ends the match.
_HEADER_LINE = re.compile(rb"#(?![^\0]{0,2}\0)[^\x00-\x08\x0a-\x0c\x0e-\x1f]*\n")
_LAST_HEADER_LINE = b"#End Of ASCII Header"


class _AddressLayout(NamedTuple):
    x_shift: int
    x_mask: int
    y_shift: int
    y_mask: int
    polarity_shift: int
    on_value: int
    non_pixel_mask: int  # frame samples, IMU samples and external events


class _Chip(NamedTuple):
    layout: _AddressLayout
    sensor: tuple[int, int]


_DAVIS = _AddressLayout(
    x_shift=12,
    x_mask=0x3FF,
    y_shift=22,
    y_mask=0x1FF,
    polarity_shift=11,
    on_value=1,
    non_pixel_mask=0x8000_0400,
)
_DVS128 = _AddressLayout(
    x_shift=1, x_mask=0x7F, y_shift=8, y_mask=0x7F, polarity_shift=0, on_value=0, non_pixel_mask=0x8000
)
# By the start of the lower-case class name in the header.
_CHIPS = {
    "dvs128": _Chip(_DVS128, (128, 128)),
    "tmpdiff128": _Chip(_DVS128, (128, 128)),
    "davis240": _Chip(_DAVIS, (240, 180)),
    "davis346": _Chip(_DAVIS, (346, 260)),
    "davis640": _Chip(_DAVIS, (640, 480)),
}


class Aedat2Reader(FixedRecordReader):
    time_unit = "us"

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        super().__init__(file, options)
        file.require_size("AEDAT 2.0")
        header = _read_header(file)
        chip_line = re.search(rb"^# *AEChip: *(?:\w+\.)*(\w+)", header, re.M)
        chip_name = chip_line[1].decode() if chip_line else ""
        chip = next((chip for prefix, chip in _CHIPS.items() if chip_name.lower().startswith(prefix)), None)
        if chip is None:
            raise file.make_error(
                f"its header names {f'the chip {chip_name}' if chip_name else 'no chip'}, so the address layout "
                "is unknown; a line `# AEChip: NAME` must name a DVS128, DAVIS240, DAVIS346 or DAVIS640"
            )
        self._chip = chip
        self.sensor = chip.sensor
        self.description = f"AEDAT 2.0 camera recording ({chip_name}): x, y, t in us, and polarity"
        self._locate_records(len(header), _RECORD_DTYPE)

    @override
    def read_batches(self) -> Iterator[Array]:
        layout, (width, height) = self._chip
        unwrapper = CounterUnwrapper(32, _MAX_DISORDER_US)
        for records in self._read_records():
            address = records["address"].astype(np.uint32)
            times = unwrapper.unwrap(records["t"].astype(np.uint32))
            is_pixel = address & layout.non_pixel_mask == 0
            if not is_pixel.all():
                address = address[is_pixel]
                times = times[is_pixel]
            column = (address >> layout.x_shift).astype(np.uint16) & layout.x_mask
            row = (address >> layout.y_shift).astype(np.uint16) & layout.y_mask
            if column.max(initial=0) >= width or row.max(initial=0) >= height:
                raise self.file.make_error(
                    f"has pixel addresses up to {column.max()},{row.max()}, outside its {width}x{height} chip; "
                    "the file is damaged, or its header names the wrong chip"
                )
            is_on = (address >> layout.polarity_shift) & 1 == layout.on_value
            # Addresses count from the right and the bottom of the image.
            yield make_records(
                {"x": width - 1 - column, "y": height - 1 - row, "t": times, "p": is_on.view(np.int8)}
            )


def _read_header(file: InputFile) -> bytes:
    data = file.read_at(0, _MAX_HEADER_BYTES)
    offset = 0
    while line := _HEADER_LINE.match(data, offset):
        offset = line.end()
        if line[0].startswith(_LAST_HEADER_LINE):
            return data[:offset]
    if re.fullmatch(rb"#[\t\r\x20-\x7e]*", data[offset:]):
        raise file.make_error(f"is cut short inside its header, at byte {len(data):,}; copy it again")
    return data[:offset]
