"""Replays a recording at the rate of its timestamps."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from persist.data.time_units import TIME_UNITS

# The minimum limits a dense recording to one message per millisecond.
_MIN_SLEEP_SECONDS = 0.001
_MAX_SLEEP_SECONDS = 0.1


class _TimeOrigin(NamedTuple):
    timestamp: float  # the first finite one, in the file's unit
    clock_seconds: float  # when its particle was due


def pace_batches(
    batches: Iterable[NDArray[Any]],
    time_unit: str,
    speed: float,
    clock: Callable[[], float] = time.monotonic,
    sleep: Callable[[float], object] = time.sleep,
) -> Iterator[NDArray[Any]]:
    """Yield the particles in file order as they become due. A decreasing or non-finite time is due at once.

    A long pause yields empty batches, because a producer replays to a restarted service only inside its calls.
    """
    seconds_per_tick = TIME_UNITS[time_unit] / speed
    origin: _TimeOrigin | None = None
    for batch in batches:
        timestamps = batch["t"].astype(np.float64)
        is_finite = np.isfinite(timestamps)
        if origin is None and is_finite.any():
            origin = _TimeOrigin(timestamps[is_finite.argmax()], clock())
        if origin is None:
            yield batch
            continue
        elapsed_ticks = np.maximum.accumulate(np.where(is_finite, timestamps - origin.timestamp, 0))
        due_times = origin.clock_seconds + elapsed_ticks * seconds_per_tick
        start = 0
        while start < len(batch):
            delay_seconds = due_times[start] - clock()
            if delay_seconds > 0:
                sleep(min(max(delay_seconds, _MIN_SLEEP_SECONDS), _MAX_SLEEP_SECONDS))
            end = int(np.searchsorted(due_times, clock(), side="right"))
            yield batch[start:end]
            start = end
