"""Traffic through a service: round trips, and streams between worker processes with every position checked."""

import contextlib
import mmap
import time
from collections import defaultdict
from collections.abc import Iterator
from multiprocessing.connection import Connection
from time import perf_counter_ns
from typing import Literal, NamedTuple

import numpy as np

from bench.harness import timing, workload
from bench.harness.arrivals import Arrivals, Source
from bench.harness.config import ARRIVAL_RATE, DEFAULT_CASE, MIB, SOCKET_ARRIVAL_RATE, Case
from bench.harness.rows import Row, WrongResult
from bench.harness.service_fixture import ServiceFixture
from bench.harness.timing import Project
from bench.harness.workload import POOL_SIZE, Array
from persist.clients import Consumer, Producer

type Transport = Literal["shm", "zmq"]

TRANSPORTS: tuple[Transport, ...] = ("shm", "zmq")
ARRIVAL_RATES = {"shm": ARRIVAL_RATE, "zmq": SOCKET_ARRIVAL_RATE}
TIMEOUT_SECONDS = 10
MAP_NORESERVE = 0x4000  # the mmap module has it only from Python 3.13
START_DELAY_NS = 2_000_000  # for every worker to receive the start time
CHECKED_BYTES = 16 * MIB


class ReceiveLog(NamedTuple):
    """One consumer's blocks. Times are in ns after the start."""

    times_ns: Array
    counts: Array
    swap_times_ns: Array  # of each block whose bank differs from the previous block's


@contextlib.contextmanager
def open_round_trip(address: str, transport: Transport) -> Iterator[Project]:
    """Yields a function that pushes particles and returns their projections."""
    with (
        Consumer(address, transport=transport) as consumer,
        Producer(address, transport=transport) as producer,
    ):
        push = producer.push
        receive = consumer.receive

        def project(particles: Array, copy: bool) -> Array:
            push(particles, timeout=TIMEOUT_SECONDS)
            return receive(timeout=TIMEOUT_SECONDS, copy=False).projections

        yield project


class Traffic:
    """Starts `pair_count` producers and consumers. `load` is a schedule, or a count to push without pauses."""

    def __init__(
        self,
        service: ServiceFixture,
        transport: Transport,
        case: Case,
        load: Arrivals | int,
        pair_count: int = 1,
        check_values: bool = False,
    ) -> None:
        workers = service.client_pool.get_workers(2 * pair_count)
        self._consumers = workers[:pair_count]
        self._producers = workers[pair_count:]
        total_count = pair_count * (load if isinstance(load, int) else load.count)
        for worker in self._consumers:
            worker.start_task(_consume, service.address, transport, case, total_count, check_values)
        for worker in self._producers:
            worker.start_task(_produce, service.address, transport, case, load)
        for worker in workers:
            worker.receive()
        self.start_ns = perf_counter_ns() + START_DELAY_NS
        for worker in workers:
            worker.send(self.start_ns)

    def is_finished(self, timeout: float) -> bool:
        return self._consumers[0].poll(timeout)

    def collect_logs(self) -> list[ReceiveLog]:
        """Waits for the end of the traffic. Raises if a consumer missed a particle."""
        logs = [worker.receive() for worker in self._consumers]
        for worker in self._producers:
            worker.receive()
        return logs

    def measure_duration(self) -> float:
        """Returns the seconds until the slowest consumer had received everything."""
        return float(max(log.times_ns[-1] for log in self.collect_logs())) / 1e9


def measure_bulk(
    service: ServiceFixture, transport: Transport, case: Case, seconds: float, pair_count: int = 1
) -> Row:
    """Returns the throughput of the slowest consumer, after a pass that checks every number."""

    def run_traffic(count: int, check_values: bool = False) -> float:
        return Traffic(service, transport, case, count, pair_count, check_values).measure_duration()

    checked_count = max(CHECKED_BYTES // case.bytes_per_particle // pair_count, 2)
    run_traffic(checked_count, check_values=True)
    run = timing.scale_to_duration(run_traffic, 4 * checked_count, seconds)
    return timing.compute_throughput(case, pair_count * run.item_count, run.seconds)


def measure_latencies(service: ServiceFixture, transport: Transport, arrivals: Arrivals) -> Array:
    (log,) = Traffic(service, transport, DEFAULT_CASE, arrivals).collect_logs()
    return arrivals.compute_latencies(log.times_ns, log.counts)


def _receive_start_time(connection: Connection) -> int:
    connection.send("connected")
    start_ns: int = connection.recv()
    return start_ns


def _make_bulk_source(dtype: str, count: int) -> Source:
    pool = workload.make_particle_pool(dtype)

    def yield_batches(start_ns: int) -> Iterator[Array]:
        time.sleep(max(start_ns - perf_counter_ns(), 0) / 1e9)
        for first in range(0, count, POOL_SIZE):
            yield pool[: count - first]

    return yield_batches


def _produce(
    connection: Connection, address: str, transport: Transport, case: Case, load: Arrivals | int
) -> None:
    source = _make_bulk_source(case.dtype, load) if isinstance(load, int) else load.make_source(case.dtype)
    with Producer(address, transport=transport) as producer, timing.disable_gc():
        push = producer.push
        for particles in source(_receive_start_time(connection)):
            push(particles, timeout=TIMEOUT_SECONDS)
        producer.flush(delivered=True, timeout=3 * TIMEOUT_SECONDS)


def _reserve_integers(count: int) -> memoryview:
    """Returns integers on untouched pages. A growing array would stall for milliseconds when it is reallocated."""
    return memoryview(mmap.mmap(-1, 8 * max(count, 1), flags=mmap.MAP_PRIVATE | MAP_NORESERVE)).cast("q")


def _consume(
    connection: Connection,
    address: str,
    transport: Transport,
    case: Case,
    remaining_count: int,
    check_values: bool,
) -> ReceiveLog:
    pool = workload.make_particle_pool(case.dtype)
    times_ns = _reserve_integers(remaining_count)
    counts = _reserve_integers(remaining_count)
    block_count = 0
    swap_times_ns = []
    positions: defaultdict[str, int] = defaultdict(int)
    bank_version = None
    with Consumer(address, transport=transport) as consumer, timing.disable_gc():
        receive = consumer.receive
        start_ns = _receive_start_time(connection)
        while remaining_count > 0:
            block = receive(timeout=TIMEOUT_SECONDS, copy=False)
            projections = block.projections
            projections.item(0)
            projections.item(-1)
            times_ns[block_count] = perf_counter_ns() - start_ns
            first = block.first
            count = len(projections)
            if first != positions[block.producer] or count > remaining_count:
                raise WrongResult(
                    f"received first={first}, count={count}; "
                    f"expected first={positions[block.producer]}, count<={remaining_count}"
                )
            if block.bank_version != bank_version:
                bank_version = block.bank_version
                swap_times_ns.append(times_ns[block_count])
            if check_values:
                workload.check_projections(
                    projections, case, pool[np.arange(first, first + count) % POOL_SIZE]
                )
            positions[block.producer] += count
            counts[block_count] = count
            block_count += 1
            remaining_count -= count
    return ReceiveLog(
        np.array(times_ns[:block_count]),
        np.array(counts[:block_count]),
        np.array(swap_times_ns[1:], np.int64),
    )
