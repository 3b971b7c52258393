"""Validates and hashes a bank's matrices. Clients use this, so it must not import numba."""

import hashlib
from typing import Any, override

import numpy as np
from numpy.typing import ArrayLike

from persist.array_types import Array
from persist.data.arrays import as_array
from persist.data.time_units import TIME_UNITS
from persist.errors import InputError
from persist.limits import MAX_MATRICES
from persist.validation import require_one_of


class TimedBank(np.ndarray[Any, np.dtype[Any]]):
    """An array of matrices with the unit of the times that they are for.

    An array that is derived from one has no unit, since arithmetic may have rescaled it.
    """

    time_unit: str | None = None

    @override
    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        """Makes the results of arithmetic plain arrays and scalars. An in-place operation clears the unit."""
        if array is self:
            self.time_unit = None
        return array[()] if return_scalar else array


def attach_time_unit(matrices: Array, time_unit: str | None) -> Array:
    """Returns a view of `matrices` that is known to be for times in `time_unit`, or `matrices` for None."""
    if time_unit is None:
        return matrices
    require_one_of("the bank's time_unit", time_unit, TIME_UNITS)
    bank = matrices.view(TimedBank)
    bank.time_unit = time_unit
    return bank


def get_bank_time_unit(matrices: object) -> str | None:
    return matrices.time_unit if isinstance(matrices, TimedBank) else None


def as_matrices(matrices: ArrayLike, dtype: np.dtype[Any]) -> Array:
    """Return a contiguous (M, 3, 3) array."""
    values = as_array(matrices, "the bank must have shape (M, 3, 3)")
    if values.shape == (3, 3):
        values = values[np.newaxis]
    if values.shape[1:] != (3, 3):
        raise InputError(f"the bank must have shape (M, 3, 3), not {values.shape}")
    if values.dtype.kind not in "iuf":
        raise InputError(f"the bank must hold real numbers, not {values.dtype}")
    if not 1 <= len(values) <= MAX_MATRICES:
        raise InputError(f"the bank must hold 1 to {MAX_MATRICES:,} matrices, not {len(values):,}")
    if values.dtype != dtype:
        with np.errstate(over="ignore", invalid="ignore"):
            values = values.astype(dtype)
    return np.ascontiguousarray(values)


def validate_matrices(matrices: ArrayLike, dtype: np.dtype[Any]) -> Array:
    """Return a contiguous (M, 3, 3) array of finite numbers."""
    values = as_matrices(matrices, dtype)
    if np.count_nonzero(np.isfinite(values)) < values.size:  # all() has a microsecond of overhead
        raise InputError(
            f"matrix {np.isfinite(values).all(axis=(1, 2)).argmin()} of the bank is not finite as {dtype}"
        )
    return values


def hash_matrices(values: Array, previous_digest: Any = None) -> Any:
    """Hash matrices from `as_matrices`. `previous_digest`, of the preceding matrices, is updated in place."""
    digest = previous_digest or hashlib.sha256(b"float%d" % (8 * values.itemsize))
    digest.update(values.data)
    return digest


def compute_bank_version(values: Array, previous_digest: Any = None) -> str:
    return str(hash_matrices(values, previous_digest).hexdigest()[:16])
