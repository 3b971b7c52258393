"""Extends a hardware time counter that wraps around."""

import numpy as np
from numpy.typing import NDArray

from persist.array_types import Array


class CounterUnwrapper:
    """Counts a wrap where the counter decreases by at least half its period.

    A value that is out of order by up to `max_disorder`, and so may lie before a wrap that has been counted,
    gets its own period.
    """

    def __init__(self, bit_count: int, max_disorder: int = 0) -> None:
        self._period = 1 << bit_count
        self._max_disorder = max_disorder
        self._last_value: int | None = None
        self._offset = 0

    def unwrap(self, counter: Array) -> NDArray[np.int64]:
        """Returns the extended values. Each call continues the sequence of the previous one."""
        values = counter.astype(np.int64)
        if not len(values):
            return values
        previous = int(values[0]) if self._last_value is None else self._last_value
        self._last_value = int(values[-1])
        initial_offset = self._offset
        if max(int(counter.max()), previous) - min(int(counter.min()), previous) >= self._period // 2:
            steps = np.diff(values, prepend=previous)
            offset_changes = np.zeros(len(values), np.int64)
            for index in np.flatnonzero(np.abs(steps) >= self._period // 2).tolist():
                if steps[index] < 0:
                    offset_changes[index] = self._period
                elif steps[index] >= self._period - self._max_disorder and self._offset > 0:
                    offset_changes[index] = -self._period
                self._offset += int(offset_changes[index])
            values += np.cumsum(offset_changes)
        if initial_offset:
            values += initial_offset
        return values
