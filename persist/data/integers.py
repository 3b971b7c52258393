"""Tests whether an array of any real dtype holds only integer values."""

import numpy as np

from persist.array_types import Array


def is_integer_valued(values: Array) -> bool:
    """Returns True if no value has a fractional part. NaN and infinity have none."""
    return values.dtype.kind != "f" or not np.count_nonzero(values > np.floor(values))
