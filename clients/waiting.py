"""How client code waits without choosing between blocking and asyncio.

Everything below the public classes that has to wait is a generator of type `Steps`. It yields a `Wait` or a
`Spin`, and a driver, such as `blocking.run_blocking`, performs it and resumes the generator. State is consistent
at every yield, so a driver may throw an exception, such as a cancellation, into any of them.
"""

import math
import numbers
import sys
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

from persist.errors import InputError

MAX_WAIT_SECONDS = 0.1  # of one `Wait`, so that keepalives and reconnection run on time
BUILTIN_NUMBER_TYPES = (int, float)

_NUMBER_TYPES = (*BUILTIN_NUMBER_TYPES, numbers.Real)  # `Real` covers NumPy's scalars, but is slow to test


class Wait(NamedTuple):
    """Sleep until a file descriptor is readable, or for `seconds`. Waking early is allowed."""

    seconds: float
    file_descriptors: Sequence[int] = ()
    spin_seconds: float = 0.0  # how long it pays to poll before sleeping


class Spin(NamedTuple):
    """Busy-wait on shared memory. The driver resumes with the result of `run()`, or with False to skip it."""

    run: Callable[[], bool]


type Steps[T] = Generator[Wait | Spin, bool, T]
type Clock = Callable[[], float]


def get_wait_seconds(deadline: float, now: float) -> float:
    return max(min(deadline - now, MAX_WAIT_SECONDS), 0.0)


def parse_timeout(timeout: object, name: str = "timeout") -> float:
    """Returns the timeout in seconds, or infinity for None."""
    if timeout is None:
        return math.inf
    if not isinstance(timeout, _NUMBER_TYPES) or not timeout >= 0:  # type: ignore[operator]
        raise InputError(f"{name} must be a number of seconds of at least 0, or None, not {timeout!r}")
    try:
        return float(timeout)
    except OverflowError:
        return sys.float_info.max
