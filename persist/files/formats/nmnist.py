"""N-MNIST and N-Caltech101 .bin files: 40 bits for each event, and no header."""

from collections.abc import Iterator
from typing import override

import numpy as np

from persist.array_types import Array
from persist.files.decoding.fixed_records import FixedRecordReader
from persist.files.decoding.reader import ReadOptions, make_records
from persist.files.input_file import InputFile

_RECORD_DTYPE = np.dtype([("x", "u1"), ("y", "u1"), ("polarity_and_time_high", "u1"), ("time_low", ">u2")])
_OVERFLOW_Y = 240  # marks a record that is no event, and advances all later times
_OVERFLOW_US = 1 << 13
_MIN_RECORD_COUNT = 16
_MIN_ORDERED_FRACTION = 0.95


def is_nmnist(file: InputFile) -> bool:
    """The format has no signature, so the first records must be plausible: valid rows and increasing times."""
    record_count = len(file.prefix) // _RECORD_DTYPE.itemsize
    if file.suffix != ".bin" or not file.is_binary or record_count < _MIN_RECORD_COUNT:
        return False
    records = np.frombuffer(file.prefix, _RECORD_DTYPE, record_count)
    steps = np.diff(_extract_times(records))
    is_ordered = (steps >= 0).mean() >= _MIN_ORDERED_FRACTION
    return bool(records["y"].max() <= _OVERFLOW_Y and is_ordered and (steps > 0).mean() >= 0.25)


class NmnistReader(FixedRecordReader):
    time_unit = "us"

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        super().__init__(file, options)
        self.description = "N-MNIST recording: x, y, t in us, and polarity"
        self._locate_records(0, _RECORD_DTYPE)

    @override
    def read_batches(self) -> Iterator[Array]:
        overflow_count = 0
        for records in self._read_records():
            is_overflow = records["y"] == _OVERFLOW_Y
            overflow_counts = overflow_count + np.cumsum(is_overflow)
            overflow_count = int(overflow_counts[-1])
            batch = make_records(
                {
                    "x": records["x"].astype(np.uint16),
                    "y": records["y"].astype(np.uint16),
                    "t": _extract_times(records) + overflow_counts * _OVERFLOW_US,
                    "p": (records["polarity_and_time_high"] >> 7).view(np.int8),
                }
            )
            yield batch[~is_overflow] if is_overflow.any() else batch


def _extract_times(records: Array) -> Array:
    times: Array = (records["polarity_and_time_high"] & 0x7F).astype(np.int64) << 16 | records["time_low"]
    return times
