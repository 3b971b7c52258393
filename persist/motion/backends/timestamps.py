"""Converts an event's time to the dt that a warp takes. Both backends compile these functions."""

from typing import Any

import numpy as np

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def subtract_origin(time: Any, origin: Any) -> Any:
    """Returns `time - origin` in float64. The integers are subtracted before rounding, unless that would wrap."""
    ticks = np.int64(time) - np.int64(origin)
    return np.float64(ticks) if (ticks < 0) == (time < origin) else np.float64(time) - np.float64(origin)


def compute_dt(time: Any, earliest_time: Any, seconds_per_tick: Any) -> Any:
    """Returns float32 seconds. The result is finite, so its product with a coefficient of 0 is 0."""
    return np.float32(min((time - earliest_time) * seconds_per_tick, _FLOAT32_MAX))


def is_finite(time: Any) -> Any:
    return time - time == 0
