"""How the backend "auto" chooses a processor for each call.

The CPU is faster for small batches. For larger ones, it depends on whether the thread pool's workers are still
polling after the previous call, or must be woken; and with many cores, the CPU is faster again for the largest.
So the GPU takes a *range* of batch sizes, which is measured for frequent and for infrequent calls, and for owned
and for borrowed results. A size is in bytes of memory touched, so that a range applies to any bank.
"""

import dataclasses
import itertools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
from numba import types
from numpy.typing import ArrayLike

from persist.array_types import Array
from persist.compute import backends, calibration
from persist.compute.cpu_jobs import BANK_ROWS
from persist.compute.thread_pool import YIELDS_BEFORE_SLEEP
from persist.data.matrices import as_matrices
from persist.errors import Error
from persist.jit.clock import TIMESPEC_WORDS, read_clock_ns
from persist.jit.compiler import compile_entry_point, compiled, compute_source_digest
from persist.jit.intrinsics import load_acquire, store_release
from persist.limits import BUFFER_SLOTS, MIB
from persist.options import Options

# A router's words.
(
    MAX_FREQUENT_GAP_NS,  # how long the workers poll after a job
    FREQUENCY_SCORE,  # rises with each shorter gap between calls, and falls with each longer one
    LAST_END_NS,  # when the last routed call ended, or IN_PROGRESS
    IS_ROUTED_TO_CPU,  # the last result of `prefers_cpu`
    TIMESPEC,
) = range(5)
GPU_RANGES = (
    TIMESPEC + TIMESPEC_WORDS
)  # for each scenario: the GPU takes counts above one word, up to the next
SCENARIOS = tuple(itertools.product((False, True), repeat=2))  # (copy, is_frequent)
ROUTER_WORDS = GPU_RANGES + 2 * len(SCENARIOS)

IN_PROGRESS = 0
MAX_FREQUENCY_SCORE = 7

MIN_MEASURED_BYTES = 32 << 10  # the CPU computes less in a fraction of one bus round trip
MAX_MEASURED_BYTES = 64 * MIB
WARM_UP_CALLS = 3
MEASURED_CALLS = 9
MIN_INFREQUENT_GAP_SECONDS = 300e-6


class _Engine(Protocol):
    buffer_particles: int

    def project(self, particles: Array, copy: bool) -> Array: ...


type OpenEngine = Callable[[Options], AbstractContextManager[_Engine]]


@compiled(inline=True)
def _record_call_start(router: int) -> None:
    last_end_ns = load_acquire(router, LAST_END_NS)
    if last_end_ns != IN_PROGRESS:
        gap_ns = read_clock_ns(router + 8 * TIMESPEC) - last_end_ns
        step = 1 if gap_ns <= load_acquire(router, MAX_FREQUENT_GAP_NS) else -1
        score = load_acquire(router, FREQUENCY_SCORE) + step
        store_release(router, FREQUENCY_SCORE, min(max(score, 0), MAX_FREQUENCY_SCORE))
        store_release(router, LAST_END_NS, IN_PROGRESS)


@compiled(inline=True)
def record_call_end(router: int) -> None:
    if load_acquire(router, LAST_END_NS) == IN_PROGRESS:
        store_release(router, LAST_END_NS, read_clock_ns(router + 8 * TIMESPEC))


@compiled()
def prefers_cpu(router: int, count: int, copy: int) -> bool:
    """Whether the CPU is faster for `count` particles. The result does not change until `record_call_end`."""
    _record_call_start(router)
    scenario = 2 if copy else 0
    if 2 * load_acquire(router, FREQUENCY_SCORE) > MAX_FREQUENCY_SCORE:
        scenario += 1
    gpu_range = router + 8 * (GPU_RANGES + 2 * scenario)
    is_for_cpu = not load_acquire(gpu_range, 0) < count <= load_acquire(gpu_range, 1)
    store_release(router, IS_ROUTED_TO_CPU, is_for_cpu)
    return is_for_cpu


class Router:
    """`measurement` is a result of `measure_routes`. `address` is the `router` of the compiled functions."""

    def __init__(self, measurement: Sequence[int]) -> None:
        max_frequent_gap_ns, *self._gpu_range_bytes = measurement
        words = np.zeros(ROUTER_WORDS, np.int64)
        words[MAX_FREQUENT_GAP_NS] = max_frequent_gap_ns
        self.address: int = words.ctypes.data
        self.words = words.data
        self._prefers_cpu = compile_entry_point(prefers_cpu, *[types.int64] * 3)
        self.max_cpu_rows = 0  # up to this many, the CPU is faster in every scenario
        self.streams_on_cpu = False

    def update_limits(self, row_bytes: int) -> None:
        """Call this after the size of the bank has changed."""
        limits = [max(size_bytes // row_bytes - BANK_ROWS, 0) for size_bytes in self._gpu_range_bytes]
        for index, row_count in enumerate(limits):
            self.words[GPU_RANGES + index] = row_count
        self.max_cpu_rows = min(limits[::2])
        # A stream's calls are frequent, and it is the large blocks whose speed matters.
        ranges = dict(zip(SCENARIOS, itertools.batched(self._gpu_range_bytes, 2), strict=True))
        start_bytes, end_bytes = ranges[False, True]
        self.streams_on_cpu = not start_bytes < end_bytes == calibration.UNLIMITED

    def prefers_cpu(self, count: int, copy: bool) -> bool:
        is_for_cpu: bool = self._prefers_cpu(self.address, count, bool(copy))
        return is_for_cpu


def create_router(
    bank: ArrayLike, dtype: np.dtype[Any], options: Options, open_engine: OpenEngine
) -> Router | None:
    """Load or take the measurement for this machine and size of bank. Returns None if that is not possible."""
    try:
        gpu = backends.describe_gpu()
        row_bytes = 3 * len(as_matrices(bank, dtype)) * dtype.itemsize
        measurement = calibration.load_or_measure_values(
            "routes",
            lambda: measure_routes(open_engine, options, row_bytes, dtype),
            gpu=gpu,
            core_count=len(os.sched_getaffinity(0)),
            dtype=dtype.name,
            row_size_class=row_bytes.bit_length(),
            options=options,
            engine_version=compute_source_digest(__name__),
        )
    except (Error, MemoryError):  # the engine's own startup reports any failure that affects it
        return None
    return Router(measurement)


def measure_routes(
    open_engine: OpenEngine, options: Options, row_bytes: int, dtype: np.dtype[Any]
) -> list[int]:
    """Time the backends "cpu" and "gpu". Returns MAX_FREQUENT_GAP_NS, then each scenario's GPU range in bytes."""
    poll_seconds = _measure_worker_poll_seconds()
    gap_seconds = max(2 * poll_seconds, MIN_INFREQUENT_GAP_SECONDS)
    min_count = min(max(MIN_MEASURED_BYTES // row_bytes, 1), BUFFER_SLOTS)
    max_count = min(max(MAX_MEASURED_BYTES // row_bytes, 1), BUFFER_SLOTS)
    counts = [min_count << shift for shift in range((max_count // min_count).bit_length())]
    particles = np.random.default_rng(0).random((counts[-1], 3)).astype(dtype)

    def measure_backend(backend: str) -> list[list[float]]:
        with open_engine(dataclasses.replace(options, backend=backend)) as engine:
            return [
                [
                    _measure_call_seconds(engine, particles[:count], copy, 0 if is_frequent else gap_seconds)
                    for count in counts
                    if copy or count <= engine.buffer_particles
                ]
                for copy, is_frequent in SCENARIOS
            ]

    gpu_curves = measure_backend("gpu")  # first, because it can fail
    sizes = [(count + BANK_ROWS) * row_bytes for count in counts]
    measurement = [round(poll_seconds * 1e9)]
    for cpu_seconds, gpu_seconds in zip(measure_backend("cpu"), gpu_curves, strict=True):
        measurement += calibration.choose_gpu_range(sizes[: len(cpu_seconds)], cpu_seconds, gpu_seconds)
    return measurement


def _measure_worker_poll_seconds() -> float:
    durations = []
    for _ in range(MEASURED_CALLS):
        start_time = time.perf_counter()
        for _ in range(YIELDS_BEFORE_SLEEP):
            os.sched_yield()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def _measure_call_seconds(engine: _Engine, particles: Array, copy: bool, gap_seconds: float) -> float:
    durations = []
    for _ in range(WARM_UP_CALLS + MEASURED_CALLS):
        due_time = time.perf_counter() + gap_seconds
        while (start_time := time.perf_counter()) < due_time:
            pass
        _result = engine.project(particles, copy)  # like most callers, hold it during the next call
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[WARM_UP_CALLS:])
