"""How long a waiter polls before it sleeps.

Waking a sleeping thread takes tens of microseconds. But with few cores, polling takes CPU time from the peer.
"""

import os
import time
from collections.abc import Callable


def has_spare_cores() -> bool:
    return len(os.sched_getaffinity(0)) > 3


def get_shm_spin_seconds(with_spare_cores: float) -> float:
    """Without spare cores the waiter yields between polls, so a short spin is still faster than a sleep."""
    return with_spare_cores if has_spare_cores() else 50e-6


def get_socket_spin_seconds() -> float:
    """ZeroMQ's own threads need cores too."""
    return 0.001 if has_spare_cores() else 0.0


def poll_briefly(poll: Callable[[int], object], seconds: float) -> bool:
    """Whether `poll(0)` returned a true value within `seconds`."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if poll(0):
            return True
        os.sched_yield()
    return False
