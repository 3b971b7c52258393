"""Paired comparisons: two subjects alternate in short rounds, and each round yields one ratio per figure."""

import contextlib
import itertools
import math
import signal
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

from bench.harness import timing, traffic
from bench.harness.arrivals import Arrivals
from bench.harness.config import DEFAULT_CASE
from bench.harness.processes import signal_processes
from bench.harness.rows import Row
from bench.harness.service_fixture import ServiceFixture
from bench.harness.tables import format_table
from bench.harness.timing import Project
from bench.harness.traffic import Transport

type Sample = dict[str, float]  # by figure name; a name ends in its unit

TOLERANCE = 0.05
# Samples vary with the placement of their threads, so many short samples are better than a few long ones.
SAMPLE_SECONDS = 0.02
IRREGULAR_PARTICLE_COUNT = 120
LEASE_DRAIN_SECONDS = 0.12  # two leases of 50 ms may be queued


class Interval(NamedTuple):
    low: float
    high: float


def compute_median_interval(values: Sequence[float]) -> Interval | None:
    """Returns the sign test's 95% confidence interval for the median, or None for fewer than six values."""
    ordered = sorted(values)
    count = len(values)
    tail_sizes = itertools.accumulate(math.comb(count, index) for index in range(count))
    rank = sum(40 * tail_size <= 2**count for tail_size in tail_sizes)  # each tail is at most 1/40
    return Interval(ordered[rank - 1], ordered[-rank]) if rank else None


def judge_interval(interval: Interval | None, meets_target: Callable[[float], bool]) -> str:
    """Returns "met" or "MISSED" if both bounds agree, and otherwise "undecided"."""
    if interval is None:
        return "undecided"
    within = [meets_target(bound) for bound in interval]
    if all(within):
        return "met"
    return "undecided" if any(within) else "MISSED"


def is_within_tolerance(figure_name: str, ratio: float) -> bool:
    is_latency = figure_name.endswith("µs")
    return ratio <= 1 + TOLERANCE if is_latency else ratio >= 1 - TOLERANCE


def format_ratio(ratios: Sequence[float]) -> list[str]:
    """Returns the cells for the median of `ratios` and for its interval."""
    interval = compute_median_interval(ratios)
    return [f"{statistics.median(ratios):.3f}", "{:.3f} to {:.3f}".format(*interval) if interval else ""]


def tabulate_pairs(rounds: list[Row], reference: str, subject: str, with_verdict: bool = True) -> str:
    """Returns each figure's medians, and the median ratio of `subject` to `reference` over `rounds`."""
    headings = ["Figure", reference, subject, "Ratio", "95% interval"]
    lines = []
    for name in rounds[0][reference]:
        medians = [statistics.median(row[side][name] for row in rounds) for side in (reference, subject)]
        ratios = [row[subject][name] / row[reference][name] for row in rounds]
        line = [name, *medians, *format_ratio(ratios)]
        if with_verdict:
            line.append(judge_interval(compute_median_interval(ratios), partial(is_within_tolerance, name)))
        lines.append(line)
    if with_verdict:
        headings.append(f"Within {TOLERANCE:.0%}")
    return f"Rounds: {len(rounds)}.\n\n{format_table(headings, lines)}"


def alternate_order[T](subjects: Sequence[T], deadline: float, min_rounds: int) -> Iterator[Sequence[T]]:
    """Yields the order of each round until `deadline`. It reverses every round, so that drift cancels."""
    for index in itertools.count():
        if index >= min_rounds and time.monotonic() > deadline:
            return
        yield subjects[::-1] if index % 2 else subjects


def suspend_processes(process_ids: Sequence[int]) -> None:
    """Stops the processes, and waits until their queued kernel launches have left the GPU."""
    signal_processes(process_ids, signal.SIGSTOP)
    time.sleep(LEASE_DRAIN_SECONDS)


@contextlib.contextmanager
def resume_processes(process_ids: Sequence[int]) -> Iterator[None]:
    """Lets suspended processes run for the duration of the body."""
    signal_processes(process_ids, signal.SIGCONT)
    yield
    suspend_processes(process_ids)


def sample_latency(label: str, project: Project, rate: int) -> Sample:
    """Returns the median latency of one particle, back to back and at `rate` Poisson arrivals per second."""
    back_to_back = timing.measure_back_to_back(project, DEFAULT_CASE, SAMPLE_SECONDS)
    irregular = timing.measure_arrivals(project, Arrivals("poisson", rate, IRREGULAR_PARTICLE_COUNT / rate))
    return {
        f"{label}, irregular, µs": irregular["p50_us"],
        f"{label}, back to back, µs": back_to_back["p50_us"],
    }


def calibrate_bulk_counts(service: ServiceFixture) -> dict[Transport, int]:
    """Checks bulk results. Returns the number of particles that each transport moves in one sample."""
    counts = {}
    for transport in traffic.TRANSPORTS:
        rate = traffic.measure_bulk(service, transport, DEFAULT_CASE, SAMPLE_SECONDS)["particles_per_s"]
        counts[transport] = math.ceil(rate * 2 * SAMPLE_SECONDS)
    return counts


def sample_service(service: ServiceFixture, bulk_counts: dict[Transport, int]) -> Sample:
    """Returns the latency and the bulk throughput of each transport."""
    (worker,) = service.client_pool.get_workers(1)
    sample: Sample = {}
    for transport, count in bulk_counts.items():
        sample |= worker.run_task(_sample_round_trip, service.address, transport)
        seconds = traffic.Traffic(service, transport, DEFAULT_CASE, count).measure_duration()
        sample[f"{transport}, bulk, GB/s"] = timing.compute_throughput(DEFAULT_CASE, count, seconds)[
            "gb_per_s"
        ]
    return sample


def _sample_round_trip(connection: Connection, address: str, transport: Transport) -> Sample:
    with traffic.open_round_trip(address, transport) as project:
        timing.check_subject(project, DEFAULT_CASE)
        return sample_latency(transport, project, traffic.ARRIVAL_RATES[transport])
