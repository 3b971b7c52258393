"""Converts callers' input to rows of [x, y, t] in the stream's dtype, without silently changing a value."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from persist.array_types import Array
from persist.data.arrays import as_array, require_exact_integers
from persist.data.tables import FIELDS, find_polarity_field, get_column_time_unit, read_table, rename_fields
from persist.data.time_units import (
    MAX_PRECISE_FLOAT32,
    MAX_ROUNDING_SECONDS,
    TIME_UNITS,
    get_rounding_tolerance,
    infer_rounding_tolerances,
    merge_stated_units,
    require_matching_units,
)
from persist.errors import InputError
from persist.validation import require_one_of

TimeOrigin = int | float | Literal["first"] | None


def parse_stream_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Return the native float32 or float64 that `dtype` names."""
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = ""
    if name not in ("float32", "float64"):
        raise InputError(f"dtype must be float64 or float32, not {dtype!r}")
    return np.dtype(name)


def as_batch(particles: ArrayLike) -> tuple[Array, bool]:
    """Validate shape and dtype. Returns an (N, 3) or structured (N,) array, and whether it was one particle.

    A table becomes a structured array.
    """
    if type(particles) is np.ndarray and particles.shape[1:] == (3,) and particles.dtype.kind in "iuf":
        return particles, False
    if type(particles) is not np.ndarray and (table := read_table(particles)) is not None:
        return table
    batch = as_array(particles, "particles must have shape (N, 3) or (3,)")
    names = batch.dtype.names
    if names is not None:
        if not set(FIELDS) <= set(names):
            return rename_fields(batch)
        if batch.ndim > 1 or any(batch.dtype[name].kind not in "iuf" for name in FIELDS):
            raise InputError("structured particles must be one-dimensional, with real numbers in x, y and t")
        return batch.reshape(-1), batch.ndim == 0
    if batch.shape == (0,):
        batch = batch.reshape(0, 3)
    if batch.ndim not in (1, 2) or batch.shape[-1] != 3:
        raise InputError(f"particles must have shape (N, 3) or (3,), not {batch.shape}")
    if batch.dtype.kind not in "iuf":
        raise InputError(f"particles must be real numbers of at most 64 bits, not {batch.dtype}")
    if batch.dtype.kind == "f" and isinstance(particles, Sequence):
        return _restore_integer_columns(particles, batch.reshape(-1, 3)), batch.ndim == 1
    return batch.reshape(-1, 3), batch.ndim == 1


def _restore_integer_columns(particles: ArrayLike, rows: Array) -> Array:
    """In a list like [0.5, 1.5, nanoseconds], NumPy converts the integer to a float. Recover it exactly."""
    if not (np.abs(rows) >= 1 << 24).any():  # below this, every type holds every integer
        return rows
    columns = []
    for values in np.array(particles, dtype=object).reshape(-1, 3).T.tolist():
        columns.append(np.array(values))
        require_exact_integers(values, columns[-1])
    batch = np.empty(len(rows), [(name, column.dtype) for name, column in zip(FIELDS, columns, strict=True)])
    batch["x"], batch["y"], batch["t"] = columns
    return batch


def get_times(batch: Array) -> Array:
    """Returns the time column of a batch from `as_batch`."""
    return batch[:, 2] if batch.dtype.names is None else batch["t"]


def extract_polarity(batch: Array, polarity: ArrayLike | None) -> Array | None:
    """Return one int8 for each particle, +1 or -1, from `polarity` or else from the batch's polarity field."""
    if polarity is None:
        names = batch.dtype.names
        if names is None or (field := find_polarity_field(names)) is None:
            return None
        polarity = batch[field]
    values = np.atleast_1d(as_array(polarity, "polarity must have one value a particle"))
    if values.shape != (len(batch),):
        raise InputError(
            f"polarity must have one value a particle: shape ({len(batch)},), not {values.shape}"
        )
    if values.dtype.kind not in "biuf" or not ((values == 1) | (values == 0) | (values == -1)).all():
        raise InputError("polarity must be bool, 0/1 or -1/+1")
    signs: Array = (values == 1).view(np.int8) * np.int8(2) - np.int8(1)
    return signs


class ParticleConverter:
    """Converts batches to one stream's type, and subtracts its time origin.

    `time_unit` is the unit that the caller declared. `bank_time_unit` is the one that the bank is for.
    """

    def __init__(self, dtype: DTypeLike, t0: TimeOrigin = None, time_unit: str | None = None) -> None:
        if time_unit is not None:
            require_one_of("time_unit", time_unit, TIME_UNITS)
        self.dtype = parse_stream_dtype(dtype)
        self.time_unit = time_unit
        self.bank_time_unit: str | None = None
        self._uses_first_time = isinstance(t0, str) and t0 == "first"
        self.t0 = None if t0 is None or self._uses_first_time else _validate_t0(t0)
        self.subtracts_t0 = t0 is not None

    def resolve_time_unit(self, stated_unit: str | None) -> str | None:
        """Returns the unit of times whose source states `stated_unit`, or None if only their values can tell.

        Raises `InputError` if that contradicts `time_unit` or the bank.
        """
        unit = merge_stated_units(self.time_unit, stated_unit)
        require_matching_units(unit, self.bank_time_unit)
        return unit if unit in TIME_UNITS else self.bank_time_unit

    def convert_batch(self, batch: Array) -> Array:
        """Return `batch`, from `as_batch`, as (N, 3) of the stream's dtype. It may share the caller's memory."""
        if batch.dtype == self.dtype and not self.subtracts_t0:
            return batch
        rows = np.empty((len(batch), 3), self.dtype)
        if not len(batch):
            return rows
        if batch.dtype.names is None and not self.subtracts_t0:
            self._convert(batch, rows, "the particles hold")
            # For one particle, comparing Python floats is much quicker than the check on arrays.
            is_precise = len(batch) == 1 and abs(batch.item(2) - rows.item(2)) <= MAX_ROUNDING_SECONDS
            if not is_precise and self._may_round(batch):
                self._require_precise_times(batch[:, 2], batch[:, 2], rows[:, 2], None)
            return rows
        x, y, t = batch.T if batch.dtype.names is None else (batch[name] for name in FIELDS)
        t0 = _find_first_finite(t) if self._uses_first_time and self.t0 is None else self.t0
        column_unit = get_column_time_unit(batch.dtype)
        if column_unit is not None:
            self.resolve_time_unit(column_unit)
        self._convert(x, rows[:, 0], "x holds")
        self._convert(y, rows[:, 1], "y holds")
        relative_times = _subtract_t0(t, t0) if t0 else t
        self._convert(relative_times, rows[:, 2], "t - t0 holds" if t0 else "t holds")
        if self._may_round(relative_times):
            self._require_precise_times(t, relative_times, rows[:, 2], column_unit)
        self.t0 = t0  # last, because a rejected batch must not set the origin
        return rows

    def _may_round(self, values: Array) -> bool:
        """Returns whether `values` are floats that this float32 stream may not hold exactly."""
        return self.dtype.itemsize == 4 and values.dtype.kind == "f" and values.itemsize > 4

    def _require_precise_times(
        self, times: Array, relative_times: Array, rounded_times: Array, column_unit: str | None
    ) -> None:
        """`relative_times` are `times` minus t0, and `rounded_times` are those in float32."""
        if not np.count_nonzero(np.abs(relative_times) > MAX_PRECISE_FLOAT32):
            return
        unit = self.resolve_time_unit(column_unit)
        with np.errstate(invalid="ignore"):  # infinity passes through
            errors = np.abs(rounded_times - relative_times)
            tolerances = infer_rounding_tolerances(times) if unit is None else get_rounding_tolerance(unit)
        is_imprecise = errors > tolerances
        if is_imprecise.any():
            index = is_imprecise.argmax()
            unit_hint = "" if unit else "; if the unit is finer than assumed, state it with time_unit"
            raise InputError(
                f"dtype float32 would round the time {float(times[index])!r} by {float(errors[index]):.3g} "
                f"{unit or 'of its units'}, which is over {MAX_ROUNDING_SECONDS * 1000:g} ms; subtract a nearer "
                f"origin with t0 (a number, or 'first'), or use dtype float64{unit_hint}"
            )

    def _convert(self, values: Array, out: Array, subject: str) -> None:
        hint = "subtract an origin with t0 (a number, or 'first')"
        if self.dtype.itemsize == 4:
            hint += ", or use dtype float64"
        if values.dtype.kind == "f":
            if values.itemsize <= out.itemsize:
                out[...] = values
                return
            try:
                with np.errstate(over="raise", under="ignore", invalid="ignore"):
                    out[...] = values
            except FloatingPointError:
                raise InputError(f"{subject} a number too large for dtype {self.dtype}; {hint}") from None
            return
        out[...] = values
        max_exact_integer = 1 << (24 if out.itemsize == 4 else 53)
        if (
            values.itemsize < out.itemsize
            or -max_exact_integer <= int(values.min()) <= int(values.max()) <= max_exact_integer
        ):
            return
        overflows = out >= float(
            np.iinfo(values.dtype).max + 1
        )  # rounded up beyond the integer dtype's range
        is_inexact = overflows | (np.where(overflows, 0, out).astype(values.dtype) != values)
        if is_inexact.any():
            raise InputError(
                f"{subject} the integer {values[is_inexact][0]}, which dtype {self.dtype} cannot hold exactly; {hint}"
            )


def _validate_t0(t0: object) -> int | float:
    if (
        isinstance(t0, int | np.integer)
        and not isinstance(t0, bool | np.timedelta64)
        and -(2**63) <= int(t0) < 2**64
    ):
        return int(t0)
    if isinstance(t0, float | np.floating) and math.isfinite(t0):
        return float(t0)
    raise InputError(f"t0 must be a finite number of at most 64 bits, or 'first', not {t0!r}")


def _find_first_finite(times: Array) -> int | float | None:
    first = times[0] if np.isfinite(times[0]) else times[np.isfinite(times).argmax()]
    return _validate_t0(first) if np.isfinite(first) else None


def _subtract_t0(times: Array, t0: int | float) -> Array:
    """Return `times - t0`. Integer results are exact, and never overflow."""
    if times.dtype.kind == "f":
        if float(t0) != t0:
            raise InputError(f"the times are floats, which cannot hold t0={t0} exactly; give integer times")
        widened: Array = times.astype(np.promote_types(times.dtype, np.float64), copy=False)
        return widened - float(t0)
    if int(t0) != t0:
        raise InputError(f"the times are integers, so t0={t0} must be one too")
    origin = int(t0)
    if int(times.min()) - origin < -(2**63) or int(times.max()) - origin >= 2**63:
        raise InputError(f"t - t0 does not fit 64 bits with t0={t0}; choose a t0 near the times")
    # Arithmetic modulo 2^64 is exact, since the true difference fits.
    differences: Array = (times.astype(np.uint64) - np.uint64(origin % 2**64)).view(np.int64)
    return differences
