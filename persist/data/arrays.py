"""Converts callers' values to NumPy arrays, refusing those that the conversion would change silently."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from persist.array_types import Array
from persist.errors import InputError


def as_array(values: ArrayLike, requirement: str) -> Array:
    """Like `np.asarray`, but rejects masked values. `requirement` starts the error message."""
    if type(values) is np.ndarray:
        return values
    parts: Any = values if isinstance(values, Sequence) and not isinstance(values, memoryview) else (values,)
    for part in parts:
        if hasattr(part, "recordmask") and any(np.ma.getmaskarray(part).tobytes()):
            raise InputError(f"{requirement}, with no masked values; fill or drop them first")
    try:
        return np.asarray(values)
    except (ValueError, TypeError) as error:
        raise InputError(f"{requirement}: {error}") from None


def require_exact_integers(values: Iterable[Any], column: Array) -> None:
    """Raises if an integer among `values` differs from its element of `column`, which NumPy made of them."""
    for value, converted in zip(values, column.tolist(), strict=True):
        if isinstance(value, int | np.integer) and int(value) != converted:
            raise InputError(f"the integer {value} would be rounded, since its column also holds floats")
