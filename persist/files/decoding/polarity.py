"""Recognizes how a table's column encodes polarity, and converts it to int8."""

from typing import NamedTuple

import numpy as np

from persist.array_types import Array


class PolarityEncoding(NamedTuple):
    off_value: int
    on_value: int

    def find_invalid_index(self, values: Array) -> int | None:
        if self == STANDARD_POLARITY:
            is_invalid = values > 1 if values.dtype.kind in "bu" else np.sign(values) != values
        else:
            is_invalid = (values != self.off_value) & (values != self.on_value)
        return int(is_invalid.argmax()) if is_invalid.any() else None

    def convert(self, values: Array) -> Array:
        if self == STANDARD_POLARITY:
            return values.astype(np.int8, copy=False)
        is_on: Array = values == self.on_value
        return is_on.view(np.int8)

    def describe_invalid_value(self) -> str:
        expected = "0/1 or -1/+1" if self == STANDARD_POLARITY else f"{self.off_value}/{self.on_value} so far"
        return f"is not a polarity ({expected}); correct it, or skip that column with _ in --columns"


STANDARD_POLARITY = PolarityEncoding(0, 1)  # also accepts -1, and keeps the values
_ENCODINGS = (
    STANDARD_POLARITY,
    PolarityEncoding(1, 2),
    PolarityEncoding(0, 255),
    PolarityEncoding(255, 1),  # -1/+1 stored as uint8
)


def detect_polarity_encoding(values: Array) -> PolarityEncoding | None:
    """Returns the first encoding in which all `values` are valid."""
    return next((encoding for encoding in _ENCODINGS if encoding.find_invalid_index(values) is None), None)
