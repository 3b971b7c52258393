"""Divides particles into a histogram's windows. The result does not depend on how the stream is cut into calls."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from persist.array_types import Array
from persist.reductions import MAX_WINDOW_WEIGHT, Histogram

FIRST_SEARCH_LENGTH = (
    1024  # doubled until a window's end is found, so that short windows do not scan the batch
)


class OpenWindow(NamedTuple):
    particle_count: int = 0
    total_weight: int = 0
    first_time: int | float | None = None  # the first finite time


class Segment(NamedTuple):
    """The particles from `start` to `stop`, of which there may be none, and their window once it has them."""

    start: int
    stop: int
    window: OpenWindow
    closes: bool
    is_complete: bool


def compute_end_time(first_time: int | float, duration: int | float, is_integer: bool) -> int | float:
    """Return the least integer, or the least float64, that is at least `duration` after `first_time`."""
    exact = Fraction(first_time) + Fraction(duration)
    if is_integer:
        return math.ceil(exact)
    rounded = float(exact)
    return rounded if rounded >= exact else math.nextafter(rounded, math.inf)


def divide_into_segments(
    histogram: Histogram, window: OpenWindow, times: Array, weights: Array | None
) -> Iterator[Segment]:
    """Continue `window` with particles of these `times`, as the caller gave them, and of int32 `weights`."""
    uses_time = histogram.relative_time or histogram.window_duration is not None
    total_weights = None if weights is None else np.cumsum(np.abs(weights), dtype=np.int64)
    start = 0
    while start < len(times):
        size_stop = (
            start + (histogram.window_size or len(times) + window.particle_count + 1) - window.particle_count
        )
        earlier_weight = start if total_weights is None else int(total_weights[start - 1]) if start else 0
        max_weight = earlier_weight + MAX_WINDOW_WEIGHT - window.total_weight
        weight_stop = (
            max_weight if total_weights is None else int(np.searchsorted(total_weights, max_weight, "right"))
        )
        stop = min(size_stop, weight_stop, len(times))
        first_time = window.first_time
        if uses_time and first_time is None:
            first_time = _find_first_finite(times[start:stop])
        is_complete = True
        time_stop = None
        if histogram.window_duration is not None and first_time is not None:
            end_time = compute_end_time(first_time, histogram.window_duration, times.dtype.kind != "f")
            time_stop = _find_first_at_or_after(times[: stop + 1], start, end_time)
        if time_stop is not None:
            stop = time_stop
        elif stop < min(size_stop, len(times)):
            is_complete = False  # one more particle could overflow a count
        later_weight = stop if total_weights is None else int(total_weights[stop - 1]) if stop else 0
        window = OpenWindow(
            window.particle_count + stop - start,
            window.total_weight + later_weight - earlier_weight,
            first_time,
        )
        closes = stop < len(times) or stop == size_stop
        yield Segment(start, stop, window, closes, is_complete)
        start = stop
        window = OpenWindow()


def _find_first_finite(times: Array) -> int | float | None:
    finite = times[:1] if np.isfinite(times[:1]).all() else times[np.isfinite(times)]
    return finite[0].item() if len(finite) else None


def _find_first_at_or_after(times: Array, start: int, end_time: int | float) -> int | None:
    bound = np.float64(end_time) if times.dtype.kind == "f" else end_time
    length = FIRST_SEARCH_LENGTH
    while start < len(times):
        part = times[start : start + length]
        is_after = (part >= bound) & np.isfinite(part)
        if is_after[index := int(is_after.argmax())]:
            return start + index
        start += length
        length *= 2
    return None
