"""Arrival schedules. Latency counts from the scheduled time, so a stall delays every particle queued behind it."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter_ns  # CLOCK_MONOTONIC, which all processes share
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from bench.harness.workload import POOL_SIZE, Array, make_particle_pool

type Source = Callable[[int], Iterator[Array]]  # takes the start time in ns, and yields particles when due

MAX_SAMPLES = 1 << 18
WARM_UP_FRACTION = 0.05
NEVER_NS = 1 << 62


@dataclass(frozen=True)
class Arrivals:
    """`rate` particles per second for `seconds`. The schedule repeats with the particle pool."""

    pattern: Literal["fixed", "poisson"]
    rate: float
    seconds: float

    @property
    def count(self) -> int:
        return max(int(self.rate * self.seconds), 1)

    def compute_due_times(self, positions: Array) -> Array:
        """Returns the scheduled time of each position, in ns after the start."""
        if self.pattern == "fixed":
            intervals = np.ones(POOL_SIZE)
        else:
            intervals = np.random.default_rng(2).exponential(size=POOL_SIZE)
        offsets_ns = np.cumsum(intervals / intervals.mean() * 1e9 / self.rate).astype(np.int64)
        due_ns: Array = positions // POOL_SIZE * offsets_ns[-1] + offsets_ns[positions % POOL_SIZE]
        return due_ns

    def make_source(self, dtype: str, max_batch_size: int = POOL_SIZE) -> Source:
        """Returns a source that spins until a particle is due, and yields up to `max_batch_size` due particles."""
        pool = make_particle_pool(dtype)
        total_count = self.count
        offsets_ns = self.compute_due_times(np.arange(POOL_SIZE)).tolist()

        def yield_due_particles(start_ns: int) -> Iterator[Array]:
            for cycle, first in enumerate(range(0, total_count, POOL_SIZE)):
                cycle_start_ns = start_ns + cycle * offsets_ns[-1]
                end = min(total_count - first, POOL_SIZE)
                index = 0
                while index < end:
                    # Computed before the wait, where it adds no latency.
                    particle = pool[index]
                    due_ns = cycle_start_ns + offsets_ns[index]
                    limit = min(index + max_batch_size, end)
                    next_due_ns = cycle_start_ns + offsets_ns[index + 1] if index + 1 < limit else NEVER_NS
                    while (now_ns := perf_counter_ns()) < due_ns:
                        pass
                    if now_ns < next_due_ns:
                        yield particle
                        index += 1
                    else:
                        stop = bisect_right(offsets_ns, now_ns - cycle_start_ns, index, limit)
                        yield pool[index:stop]
                        index = stop

        return yield_due_particles

    def compute_latencies(self, times_ns: ArrayLike, counts: ArrayLike) -> Array:
        """Returns latencies in ns, from each block's time after the start and its length. Samples a long run."""
        positions = np.arange(int(self.count * WARM_UP_FRACTION), self.count, self.count // MAX_SAMPLES + 1)
        block_indices = np.searchsorted(np.cumsum(counts), positions, side="right")
        latencies_ns: Array = np.asarray(times_ns)[block_indices] - self.compute_due_times(positions)
        return latencies_ns
