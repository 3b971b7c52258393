"""Latency, throughput and bank swaps through `persist serve`, over one transport."""

import time
from time import perf_counter_ns
from typing import NamedTuple

import numpy as np

from bench.harness import timing, traffic, workload
from bench.harness.arrivals import Arrivals
from bench.harness.config import DEFAULT_CASE, Case, RunConfig
from bench.harness.rows import Recorder, Row, WrongResult
from bench.harness.service_fixture import ServiceFixture
from bench.harness.traffic import Traffic, Transport
from persist.clients import Producer

SWAP_RATES = {"zmq": 5_000, "shm": 100_000}  # the highest rates that keep one particle per block
SWAP_PERIOD_NS = 60_000_000
SWAP_MARGIN_NS = 1_000_000


class TimeRange(NamedTuple):
    start_ns: int
    end_ns: int


def run_zmq(recorder: Recorder, config: RunConfig) -> None:
    _record_transport(recorder, config, "zmq")


def run_shm(recorder: Recorder, config: RunConfig) -> None:
    _record_transport(recorder, config, "shm")
    if config.backend == "gpu":
        with ServiceFixture("launch") as service:
            _record_calls(recorder, config, service, "shm", DEFAULT_CASE, "shm, launch")


def _record_transport(recorder: Recorder, config: RunConfig, transport: Transport) -> None:
    with ServiceFixture(config.backend) as service:
        service.client_pool.get_workers(2)  # they import while the service starts
        with service.use_bank(), traffic.open_round_trip(service.address, transport):
            pass  # a broken transport fails the suite once, instead of every row
        for matrix_count in config.matrix_counts:
            case = Case(matrix_count=matrix_count)
            _record_calls(recorder, config, service, transport, case, transport)
            _record_bulk(recorder, config, service, transport, case, pair_count=1)

        def measure_load(arrivals: Arrivals) -> Row:
            with service.use_bank():
                return timing.compute_percentiles(traffic.measure_latencies(service, transport, arrivals))

        timing.record_load_curve(recorder, config, transport, measure_load)
        if transport == "shm":
            _record_bulk(recorder, config, service, transport, DEFAULT_CASE, pair_count=4)
        with recorder.record_row("swap", transport, DEFAULT_CASE) as row, service.use_bank():
            row |= _measure_swap_stalls(service, transport, config.swap_count)


def _record_calls(
    recorder: Recorder,
    config: RunConfig,
    service: ServiceFixture,
    transport: Transport,
    case: Case,
    subject: str,
) -> None:
    with (
        recorder.record_row("call", subject, case) as row,
        service.use_bank(case),
        traffic.open_round_trip(service.address, transport) as project,
    ):
        timing.check_subject(project, case)
        row |= timing.measure_back_to_back(project, case, config.get_duration(case))
        if case == DEFAULT_CASE:
            timing.record_irregular_arrivals(
                recorder, config, subject, project, traffic.ARRIVAL_RATES[transport]
            )


def _record_bulk(
    recorder: Recorder,
    config: RunConfig,
    service: ServiceFixture,
    transport: Transport,
    case: Case,
    pair_count: int,
) -> None:
    seconds = config.base_seconds * (20 if case == DEFAULT_CASE else 5)
    with (
        recorder.record_row("bulk", transport, case, batch=None, pairs=pair_count) as row,
        service.use_bank(case),
    ):
        row |= traffic.measure_bulk(service, transport, case, seconds, pair_count)


def _measure_swap_stalls(service: ServiceFixture, transport: Transport, swap_count: int) -> Row:
    """Returns the longest interval between blocks, from each request until its bank is acknowledged and seen.

    Ranges of the same length between the swaps are the control.
    """
    # Seed 0 is last, which restores the service's original bank.
    seeds = reversed(range(swap_count))
    banks = [workload.make_bank(DEFAULT_CASE.dtype, DEFAULT_CASE.matrix_count, seed) for seed in seeds]
    arrivals = Arrivals("fixed", SWAP_RATES[transport], (swap_count + 2) * SWAP_PERIOD_NS / 1e9)
    requests = []
    with Producer(service.address, transport="zmq") as producer:
        stream = Traffic(service, transport, DEFAULT_CASE, arrivals)
        for number, bank in enumerate(banks, 1):
            time.sleep(max(stream.start_ns + number * SWAP_PERIOD_NS - perf_counter_ns(), 0) / 1e9)
            request_ns = perf_counter_ns() - stream.start_ns
            producer.set_bank(bank)
            requests.append(TimeRange(request_ns, perf_counter_ns() - stream.start_ns))
        (log,) = stream.collect_logs()
    if len(log.swap_times_ns) > swap_count:
        raise WrongResult(f"{swap_count} swaps changed the blocks' bank {len(log.swap_times_ns)} times")
    if len(log.swap_times_ns) < swap_count:
        raise RuntimeError(f"only {len(log.swap_times_ns)} of {swap_count} swaps occurred during the stream")

    def find_longest_interval_us(start_ns: int, end_ns: int) -> float:
        first, last = np.searchsorted(log.times_ns, [start_ns, end_ns])
        return float(np.diff(log.times_ns[max(first - 1, 0) : last + 1]).max(initial=0)) / 1e3

    stalls_us = []
    controls_us = []
    for request, seen_ns in zip(requests, log.swap_times_ns, strict=True):
        end_ns = max(request.end_ns, seen_ns) + SWAP_MARGIN_NS
        shift_ns = SWAP_PERIOD_NS // 2
        stalls_us.append(find_longest_interval_us(request.start_ns, end_ns))
        controls_us.append(find_longest_interval_us(request.start_ns - shift_ns, end_ns - shift_ns))
    return {
        "stall_us": round(float(np.median(stalls_us)), 1),
        "longest_stall_us": round(max(stalls_us), 1),
        "gap_without_swap_us": round(float(np.median(controls_us)), 1),
    }
