"""A histogram of each particle's time from accepted to delivered, which the store fills as it runs.

Particles are delivered in the order that they were accepted. So a queue of *timestamps*, each a time and the count
of particles accepted by then, times all of them with one clock read for each push and each delivery.
"""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from persist.jit.clock import TIMESPEC_WORDS
from persist.jit.compiler import compiled
from persist.jit.intrinsics import pointer

BOUNDS_NS = tuple(step * 10**power for power in range(3, 11) for step in (2, 5, 10))  # 2 µs to 100 s
BOUND_COUNT = len(BOUNDS_NS)

# Pushes share a timestamp when they are closer than 2**-10 of the oldest timestamp's age. Timestamps therefore thin
# out geometrically, and 2**63 ns of backlog make fewer than 40,000 of them.
MERGE_SHIFT = 10
MAX_TIMESTAMPS = 1 << 16

# Word offsets in a recorder's memory. It begins with a timespec for `read_clock_ns`.
QUEUE_START, QUEUE_END, RECORDED_TOTAL, SUM_SECONDS, BOUNDS = range(TIMESPEC_WORDS, TIMESPEC_WORDS + 5)
BUCKETS = BOUNDS + BOUND_COUNT
TIMESTAMPS = BUCKETS + BOUND_COUNT + 1

# Word offsets in a timestamp.
TIME_NS, ACCEPTED_TOTAL, TIMESTAMP_WORDS = range(3)


class LatencyHistogram(NamedTuple):
    counts: list[int]  # cumulative: the particles within each of BOUNDS_NS, and then all particles
    sum_seconds: float


@compiled(inline=True)
def get_timestamp_offset(number: int) -> int:
    return TIMESTAMPS + TIMESTAMP_WORDS * (number & (MAX_TIMESTAMPS - 1))


@compiled()
def record_accepted(recorder_address: int, accepted_total: int, now_ns: int) -> None:
    words = pointer(recorder_address, np.int64(0))
    if words[QUEUE_START] == words[QUEUE_END]:  # a service without a backlog stays on one cache line
        words[QUEUE_START] = 0
        words[QUEUE_END] = 0
    oldest = get_timestamp_offset(words[QUEUE_START])
    newest = get_timestamp_offset(words[QUEUE_END] - 1)
    merge_interval_ns = (now_ns - words[oldest + TIME_NS]) >> MERGE_SHIFT
    if words[QUEUE_END] == 0 or now_ns - words[newest + TIME_NS] > merge_interval_ns:
        newest = get_timestamp_offset(words[QUEUE_END])
        words[newest + TIME_NS] = now_ns
        words[QUEUE_END] += 1
    words[newest + ACCEPTED_TOTAL] = accepted_total


@compiled()
def record_delivered(recorder_address: int, delivered_total: int, is_discarded: bool, now_ns: int) -> None:
    """`delivered_total` includes discarded particles. Those that are delivered again after a restart count once."""
    words = pointer(recorder_address, np.int64(0))
    while words[RECORDED_TOTAL] < delivered_total:
        oldest = get_timestamp_offset(words[QUEUE_START])
        count = min(delivered_total, words[oldest + ACCEPTED_TOTAL]) - words[RECORDED_TOTAL]
        if not is_discarded:
            latency_ns = now_ns - words[oldest + TIME_NS]
            bucket = 0
            while bucket < BOUND_COUNT and latency_ns > words[BOUNDS + bucket]:
                bucket += 1
            words[BUCKETS + bucket] += count
            pointer(recorder_address, np.float64(0))[SUM_SECONDS] += 1e-9 * latency_ns * count
        words[RECORDED_TOTAL] += count
        if words[RECORDED_TOTAL] == words[oldest + ACCEPTED_TOTAL]:
            words[QUEUE_START] += 1


class LatencyRecorder:
    """Owns the memory. The store must be given `address` before it accepts its first particle."""

    def __init__(self) -> None:
        self._words = np.zeros(TIMESTAMPS + TIMESTAMP_WORDS * MAX_TIMESTAMPS, np.int64)
        self._words[BOUNDS:BUCKETS] = BOUNDS_NS
        self.address: int = self._words.ctypes.data

    def get_histogram(self) -> LatencyHistogram:
        counts = list(accumulate(self._words[BUCKETS:TIMESTAMPS].tolist()))
        return LatencyHistogram(counts, float(self._words.view(np.float64)[SUM_SECONDS]))
