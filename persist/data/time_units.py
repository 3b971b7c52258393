"""The units in which a stream may count time, and the one rule that decides a stream's unit."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from persist.array_types import Array
from persist.data.integers import is_integer_valued
from persist.errors import InputError

TIME_UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}  # in seconds
_STATE_UNIT_HINT = (
    f"state the stream's unit ({', '.join(TIME_UNITS)}) with --time-unit, or time_unit= in Python"
)

MAX_ROUNDING_SECONDS = 1e-3  # float32 refuses a float time that it would change by more
MAX_PRECISE_FLOAT32 = 2.0**15  # float32 rounds values up to this by at most 2^-10, which no unit refuses

# Seconds since 1970 of the years 2010 to 2049.
MIN_EPOCH_SECONDS = 1.26e9
MAX_EPOCH_SECONDS = 2.53e9
# As microseconds, these would be over 3,000 years. As nanoseconds since 1970, they end in 2103.
_MIN_NANOSECONDS = 1e17
_MAX_NANOSECONDS = 4.2e18

# An assumed unit is implausible beyond these limits.
_MAX_TIME_SECONDS = 1e10  # over 300 years
_MAX_SPAN_SECONDS = 600.0  # of the first _MAX_INSPECTED_COUNT particles
_MAX_PARTICLES_PER_SECOND = 2e9

_MAX_INSPECTED_COUNT = 20_000
_SAMPLE_SIZE = 32  # small, because a scorer infers the unit of every window
_MIN_STEP_COUNT = 8  # fewer distinct times do not show a rate


class ResolvedTimeUnit(NamedTuple):
    unit: str
    is_assumed: bool  # neither the caller nor the data stated it
    doubt: str | None = None  # the error message, if an assumed unit must not be relied on

    def require_unit(self) -> str:
        """Returns the unit, for a result that depends on it."""
        if self.doubt:
            raise InputError(self.doubt)
        return self.unit


class _TimeSummary(NamedTuple):
    median: float
    sample: list[float]  # sorted
    particle_count: int  # that `sample` was drawn from
    is_integer_valued: bool


def resolve_time_unit(
    times: Array, stated_unit: str | None = None, bank_unit: str | None = None
) -> ResolvedTimeUnit:
    """Returns `stated_unit` if it is supported, or else assumes a unit for a stream that starts with `times`.

    That is `bank_unit` if there is one. Raises `InputError` if the stream is known to be in another.
    """
    if stated_unit in TIME_UNITS:
        require_matching_units(stated_unit, bank_unit)
        return ResolvedTimeUnit(stated_unit, is_assumed=False)
    summary = _summarize_times(times)
    unit = "s" if summary is None else _infer_unit(summary)
    doubt = None
    if stated_unit is not None:
        doubt = f"the time column's unit {stated_unit!r} is not supported; {_STATE_UNIT_HINT}"
    elif summary is not None and bank_unit is not None and bank_unit != unit:
        doubt = _find_bank_conflict(summary, unit, bank_unit)
    elif summary is not None and (reason := _find_doubt(summary, unit)):
        doubt = f"{reason}; {_STATE_UNIT_HINT}"
    return ResolvedTimeUnit(bank_unit or unit, is_assumed=True, doubt=doubt)


def require_matching_units(stream_unit: str | None, bank_unit: str | None) -> None:
    """None stands for an unknown unit, which matches any."""
    if stream_unit is not None and bank_unit not in (None, stream_unit):
        raise InputError(
            f"the bank is for times in {bank_unit}, but the stream's are in {stream_unit}, and times are never "
            f"converted; {_format_remake_hint(stream_unit)}"
        )


def merge_stated_units(declared_unit: str | None, column_unit: str | None) -> str | None:
    """Returns the unit that the caller's `time_unit` or the time column states. They must not contradict."""
    if declared_unit is not None and column_unit in TIME_UNITS and column_unit != declared_unit:
        raise InputError(
            f"the time column is in {column_unit}, but the stream's time_unit is {declared_unit!r}; "
            "convert the column, or correct time_unit"
        )
    return declared_unit or column_unit


def get_rounding_tolerance(unit: str) -> float:
    """Returns the largest error, in `unit`, with which float32 may store a time."""
    return MAX_ROUNDING_SECONDS / TIME_UNITS[unit]


def infer_rounding_tolerances(times: Array) -> Array:
    """Returns the tolerance of each float time of an unknown unit.

    Each is judged alone, so that the result does not depend on how a stream is split into batches.
    """
    times = times.astype(np.float64, copy=False)
    conditions = {
        "ns": _is_nanoseconds(times),
        "ms": is_epoch_time(times, TIME_UNITS["ms"]),  # the stricter of its plausible units
        "us": (times == np.floor(times)) | is_epoch_time(times, TIME_UNITS["us"]),
    }
    tolerances = list(map(get_rounding_tolerance, conditions))
    return np.select(list(conditions.values()), tolerances, get_rounding_tolerance("s"))


def is_epoch_time(time: Any, seconds_per_tick: float) -> Any:
    """Returns whether `time`, a number or an array that counts from 1970, is a recent date."""
    seconds = time * seconds_per_tick
    return (seconds >= MIN_EPOCH_SECONDS) & (seconds < MAX_EPOCH_SECONDS)


def _is_nanoseconds(time: Any) -> Any:
    return (time >= _MIN_NANOSECONDS) & (time < _MAX_NANOSECONDS)


def _summarize_times(times: Array) -> _TimeSummary | None:
    """Returns None if no time is finite."""
    inspected = times[:_MAX_INSPECTED_COUNT]
    sampled = inspected[:: len(inspected) // _SAMPLE_SIZE + 1].tolist()
    sample = sorted(filter(math.isfinite, sampled)) or times[np.isfinite(times)][:1].tolist()
    if not sample:
        return None
    median = sample[len(sample) // 2]
    # A fractional median spares the pass over all times.
    has_only_integers = median % 1 == 0 and is_integer_valued(times)
    return _TimeSummary(float(median), sample, len(inspected), has_only_integers)


def _estimate_span(sample: list[float]) -> float | None:
    """Returns the duration of a sorted sample without pauses and outliers, or None if too few times differ."""
    steps = sorted(later - earlier for earlier, later in pairwise(sample) if later != earlier)
    return float(steps[len(steps) // 2]) * len(steps) if len(steps) >= _MIN_STEP_COUNT else None


def _infer_unit(summary: _TimeSummary) -> str:
    if _is_nanoseconds(summary.median):
        return "ns"
    if summary.is_integer_valued or is_epoch_time(summary.median, TIME_UNITS["us"]):
        return "us"
    return "s"


def _find_doubt(summary: _TimeSummary, unit: str) -> str | None:
    """Returns why the inferred `unit` is ambiguous or implausible."""
    if is_epoch_time(summary.median, TIME_UNITS["ms"]):
        return f"times near {summary.median:.4g} may be ms since 1970, or us or ns since a device started"
    if unit == "s" and (reason := _describe_excessive_time(summary, unit)):
        return f"fractional times are assumed to be in s, but then {reason}"
    if reason := _describe_excessive_span(summary, unit):
        return f"the times are assumed to be in {unit}, but then {reason}"
    return None


def _find_bank_conflict(summary: _TimeSummary, inferred_unit: str, bank_unit: str) -> str | None:
    """Returns an error message if times that suggest `inferred_unit` cannot be assumed to be in `bank_unit`."""
    reason = _describe_excessive_time(summary, bank_unit) or _describe_excessive_span(summary, bank_unit)
    if is_epoch_time(summary.median, TIME_UNITS[inferred_unit]):
        reason = f"they look like {inferred_unit} since 1970"
    elif (span := _estimate_span(summary.sample)) is not None:
        span_seconds = span * TIME_UNITS[bank_unit]
        if summary.particle_count > _MAX_PARTICLES_PER_SECOND * span_seconds:
            reason = f"{summary.particle_count:,} particles would span only {span_seconds:.2g} s"
    if reason is None:
        return None
    return (
        f"the bank is for times in {bank_unit}, which the stream's seem not to be in: {reason}. If they are in "
        f"{inferred_unit}, {_format_remake_hint(inferred_unit)}; otherwise {_STATE_UNIT_HINT}"
    )


def _describe_excessive_time(summary: _TimeSummary, unit: str) -> str | None:
    seconds = abs(summary.median) * TIME_UNITS[unit]
    return f"the clock would read {_format_duration(seconds)}" if seconds > _MAX_TIME_SECONDS else None


def _describe_excessive_span(summary: _TimeSummary, unit: str) -> str | None:
    if (summary.sample[-1] - summary.sample[0]) * TIME_UNITS[unit] <= _MAX_SPAN_SECONDS:
        return None
    seconds = (_estimate_span(summary.sample) or 0.0) * TIME_UNITS[unit]
    if seconds <= _MAX_SPAN_SECONDS:
        return None
    return f"{summary.particle_count:,} particles would span about {_format_duration(seconds)}"


def _format_duration(seconds: float) -> str:
    for name, length in (("years", 365.25 * 86_400), ("days", 86_400), ("hours", 3600)):
        if seconds >= 2 * length:
            return f"{seconds / length:.3g} {name}"
    return f"{seconds / 60:.0f} minutes"


def _format_remake_hint(unit: str) -> str:
    if unit not in TIME_UNITS:
        return "convert the times to the bank's unit"
    return f"make the bank with `persist bank make --time-unit {unit}`"
