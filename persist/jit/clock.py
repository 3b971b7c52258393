"""`time.monotonic_ns` for compiled code."""

import time

import numpy as np

from persist.jit.compiler import compiled
from persist.jit.intrinsics import clock_gettime, pointer

CLOCK_MONOTONIC = time.CLOCK_MONOTONIC
TIMESPEC_WORDS = 2


@compiled(inline=True)
def read_clock_ns(timespec_address: int) -> int:
    clock_gettime(CLOCK_MONOTONIC, timespec_address)
    timespec = pointer(timespec_address, np.int64(0))
    return int(timespec[0] * 1_000_000_000 + timespec[1])
