"""The timed loops. persist and every baseline run through the same ones."""

import contextlib
import gc
import itertools
import statistics
import time
from array import array
from collections.abc import Callable, Iterator
from time import perf_counter_ns
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from bench.harness import workload
from bench.harness.arrivals import Arrivals
from bench.harness.config import ARRIVAL_RATE, DEFAULT_CASE, Case, RunConfig
from bench.harness.rows import Recorder, Row
from bench.harness.workload import Array

MIN_CALLS = 5
MAX_CALLS_PER_SECOND = 4_000_000
OVERLOAD_LATENCY_US = 5_000  # a median this high means that the queue is growing
PERCENTILES = {"p50_us": (0.5, 1), "p99_us": (0.99, 100), "p999_us": (0.999, 1000)}  # quantile, min samples


class Project(Protocol):
    """`Engine.project`. Baselines accept and ignore `copy`, so that nothing is timed through a wrapper."""

    def __call__(self, particles: Array, copy: bool) -> Array: ...


class TimedRun(NamedTuple):
    item_count: int
    seconds: float


@contextlib.contextmanager
def disable_gc() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def compute_percentiles(times_ns: ArrayLike) -> Row:
    """Returns the latency figures. A percentile with too few samples is None."""
    times_us = np.asarray(times_ns) / 1e3
    row: Row = {}
    for name, (quantile, min_samples) in PERCENTILES.items():
        row[name] = round(float(np.quantile(times_us, quantile)), 3) if len(times_us) >= min_samples else None
    return row | {"max_us": round(float(times_us.max()), 3), "samples": len(times_us)}


def compute_throughput(case: Case, particle_count: int, seconds: float) -> Row:
    return {
        "particles_per_s": round(particle_count / seconds),
        "gb_per_s": round(particle_count * case.bytes_per_particle / seconds / 1e9, 3),
    }


def check_subject(project: Project, case: Case) -> None:
    """Checks two different inputs, so that a stale result cannot pass."""
    for particles in workload.make_inputs(case)[-2:]:
        workload.check_projections(project(particles, copy=False), case, particles)


def measure_back_to_back(project: Project, case: Case, seconds: float) -> Row:
    """Times consecutive calls, after a warm-up."""
    inputs = workload.make_inputs(case)
    with disable_gc():
        _time_calls(project, inputs, seconds / 8)
        start_ns = perf_counter_ns()
        times_ns = _time_calls(project, inputs, seconds)
        elapsed_seconds = (perf_counter_ns() - start_ns) / 1e9
    particle_count = len(times_ns) * case.batch_size
    return compute_percentiles(times_ns) | compute_throughput(case, particle_count, elapsed_seconds)


def _time_calls(project: Project, inputs: list[Array], seconds: float) -> list[int]:
    # Not a list: storing integer objects causes a page fault in one call of 128, which would set the p99.
    times_ns = array("q", [1]) * (int(seconds * MAX_CALLS_PER_SECOND) + MIN_CALLS)
    call_count = 0
    read_clock = perf_counter_ns
    deadline_ns = read_clock() + int(seconds * 1e9)
    for particles in itertools.islice(itertools.cycle(inputs), len(times_ns)):
        start_ns = read_clock()
        projections = project(particles, copy=False)
        projections.item(0)
        projections.item(-1)
        end_ns = read_clock()
        times_ns[call_count] = end_ns - start_ns
        call_count += 1
        if end_ns > deadline_ns and call_count >= MIN_CALLS:
            break
    return times_ns[:call_count].tolist()


def measure_arrivals(project: Project, arrivals: Arrivals, max_batch_size: int = 1) -> Row:
    """Times each particle from its scheduled time. A call takes up to `max_batch_size` due particles."""
    times_ns = []
    counts = []
    read_clock = perf_counter_ns
    source = arrivals.make_source(DEFAULT_CASE.dtype, max_batch_size)
    with disable_gc():
        start_ns = read_clock()
        for particles in source(start_ns):
            projections = project(particles, copy=False)
            projections.item(0)
            projections.item(-1)
            times_ns.append(read_clock())
            counts.append(particles.size // 3)
    return compute_percentiles(arrivals.compute_latencies(np.array(times_ns) - start_ns, counts))


def measure_median_seconds(call: Callable[[], object], seconds: float) -> float:
    """Returns the median duration of `call`, repeated for `seconds` and at least three times."""
    durations: list[float] = []
    deadline = time.perf_counter() + seconds
    with disable_gc():
        while len(durations) < 3 or time.perf_counter() < deadline:
            start = time.perf_counter()
            call()
            durations.append(time.perf_counter() - start)
    return statistics.median(durations)


def measure_with_gaps(
    call: Callable[[Array], object], inputs: list[Array], mean_gap_seconds: float, seconds: float
) -> Row:
    """Times calls that are separated by exponentially distributed gaps. Each result is held during the next call."""
    gaps_ns = np.random.default_rng(2).exponential(mean_gap_seconds * 1e9, len(inputs)).astype(int).tolist()
    times_ns = []
    deadline_ns = perf_counter_ns() + int(seconds * 1e9)
    with disable_gc():
        for particles, gap_ns in itertools.cycle(zip(inputs, gaps_ns, strict=True)):
            due_ns = perf_counter_ns() + gap_ns
            while (start_ns := perf_counter_ns()) < due_ns:
                pass
            _result = call(particles)
            times_ns.append(perf_counter_ns() - start_ns)
            if start_ns > deadline_ns and len(times_ns) >= 4 * MIN_CALLS:
                break
    return compute_percentiles(times_ns[len(times_ns) // 4 :])


def scale_to_duration(run: Callable[[int], float], item_count: int, seconds: float) -> TimedRun:
    """Increases `item_count` until `run(item_count)`, which returns its duration, lasts about `seconds`."""
    while (elapsed_seconds := run(item_count)) < seconds / 2:
        item_count = int(item_count * min(seconds / elapsed_seconds, 1000))
    return TimedRun(item_count, elapsed_seconds)


def record_irregular_arrivals(
    recorder: Recorder, config: RunConfig, subject: str, project: Project, rate: int = ARRIVAL_RATE
) -> None:
    """Records single particles at Poisson times, which a subject cannot adapt to as it can to a tight loop."""
    with recorder.record_row("paced", subject, DEFAULT_CASE, arrivals="poisson", offered_per_s=rate) as row:
        row |= measure_arrivals(project, Arrivals("poisson", rate, 12 * config.base_seconds))


def record_load_curve(
    recorder: Recorder, config: RunConfig, subject: str, measure: Callable[[Arrivals], Row]
) -> None:
    """Increases the offered rate until the subject is overloaded."""
    for rate in config.offered_rates:
        with recorder.record_row("load", subject, DEFAULT_CASE, offered_per_s=round(rate)) as row:
            row |= measure(Arrivals("poisson", rate, 3 * config.base_seconds))
        if row.get("p50_us", OVERLOAD_LATENCY_US) >= OVERLOAD_LATENCY_US:
            return
