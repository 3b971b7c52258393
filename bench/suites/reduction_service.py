"""Reductions through `persist serve`: one particle, bulk, a sustained rate, and two CPU shards against one."""

import contextlib
import os
import socket
import tempfile
import threading
from collections.abc import Iterator, Sequence

import numpy as np
import zmq

from bench.harness import reduced_traffic, reduction_cases, traffic
from bench.harness.config import ARRIVAL_RATE, Case, RunConfig
from bench.harness.reduced_traffic import TIMEOUT_SECONDS, Load
from bench.harness.reduction_cases import Inputs, ReductionCase
from bench.harness.rows import Recorder, Row, WrongResult, select_rows
from bench.harness.service_fixture import ServiceFixture
from bench.harness.tables import Section
from bench.harness.traffic import TRANSPORTS, Transport
from bench.harness.workers import WorkerPool
from bench.suites.reductions import (
    WINDOW_CASE,
    make_whole_windows,
    measure_irregular,
    open_engine,
    tabulate_subjects,
)
from persist import clients
from persist.array_types import Array
from persist.protocol import codec, messages

SINGLE_CASES = [
    *(ReductionCase("nearest", matrix_count, 1) for matrix_count in (1024, 16_384, 262_144)),
    ReductionCase("gate", 1024, 1),
    *(ReductionCase("histogram", matrix_count, 1) for matrix_count in (1024, 16_384)),
]
SINGLE_PARTICLES = {"shm": 2000, "zmq": 400}
NEAREST_CASE = ReductionCase("nearest", 1024, 1 << 19)
BULK_PUSH_SIZES = [
    (NEAREST_CASE, NEAREST_CASE.particle_count),
    (NEAREST_CASE._replace(name="gate"), NEAREST_CASE.particle_count),
    (WINDOW_CASE, 1000),
    (WINDOW_CASE, WINDOW_CASE.particle_count),
]
SHARDED_CASE = ReductionCase("nearest", 100_000, 1 << 12)
MAX_CPU_BACKLOG_PAIRS = 1 << 32  # a full store would take a CPU minutes
MAX_CPU_BACKLOG_VOTES = 1 << 27


def _make_load(config: RunConfig, case: ReductionCase, push_size: int, seconds: float, backend: str) -> Load:
    if config.is_quick:
        case = case._replace(matrix_count=64, particle_count=min(case.particle_count, 2000))
    load = Load(make_whole_windows(reduction_cases.make_inputs(case)), push_size, seconds)
    if backend != "cpu":
        return load
    max_pairs = MAX_CPU_BACKLOG_VOTES if case.name == "histogram" else MAX_CPU_BACKLOG_PAIRS
    return load._replace(max_backlog=max_pairs // case.matrix_count)


@contextlib.contextmanager
def _serve_bank(service: ServiceFixture, bank: Array) -> Iterator[None]:
    with service.use_bank(Case(matrix_count=1)):
        clients.set_bank(service.address, bank)
        yield


def _measure_round_trips(address: str, transport: Transport, inputs: Inputs, expected: object) -> Row:
    with (
        clients.Consumer(address, transport=transport, reduction=inputs.reduction) as consumer,
        clients.Producer(address, transport=transport) as producer,
    ):
        push = producer.push
        receive = consumer.receive

        def reduce(particle: Array) -> object:
            push(particle, TIMEOUT_SECONDS)
            return receive(TIMEOUT_SECONDS).result

        if repr(reduce(inputs.particles[0])) != repr(expected):
            raise WrongResult("the service's result differs from the engine's")
        particles = inputs.particles[: SINGLE_PARTICLES[transport]]
        return measure_irregular(reduce, particles, traffic.ARRIVAL_RATES[transport])


def _record_single_particles(recorder: Recorder, config: RunConfig, service: ServiceFixture) -> None:
    """The engine runs first, since two resident kernels would share the GPU by time slices."""
    particle_count = 20 if config.is_quick else SINGLE_PARTICLES["shm"]
    cases = [case for case in SINGLE_CASES if config.backend != "cpu" or case.matrix_count == 1024]
    inputs = {
        case: reduction_cases.make_inputs(case._replace(particle_count=particle_count)) for case in cases
    }
    first_results = {}
    for case in cases:
        with (
            recorder.record_row("reduction-service-single", "in process", **case.to_row()) as row,
            open_engine(config.backend, case, inputs[case]) as engine,
        ):
            first_results[case] = engine.reduce(inputs[case].particles[0])
            row |= measure_irregular(engine.reduce, inputs[case].particles, ARRIVAL_RATE)
    for case, first_result in first_results.items():
        for transport in TRANSPORTS:
            with (
                recorder.record_row("reduction-service-single", transport, **case.to_row()) as row,
                _serve_bank(service, inputs[case].bank),
            ):
                row |= _measure_round_trips(service.address, transport, inputs[case], first_result)


def _record_bulk(
    recorder: Recorder, service: ServiceFixture, transports: Sequence[Transport], load: Load, workload: str
) -> None:
    expected = reduced_traffic.compute_expected(load.inputs)
    for transport in transports:
        with (
            recorder.record_row("reduction-service-bulk", transport, workload=workload) as row,
            _serve_bank(service, load.inputs.bank),
        ):
            row |= reduced_traffic.measure_throughput(
                service.client_pool, service.address, transport, load, expected
            )


def run(recorder: Recorder, config: RunConfig) -> None:
    with ServiceFixture(config.backend) as service:
        service.client_pool.get_workers(2)  # they import while the rest starts
        _record_single_particles(recorder, config, service)
        for case, push_size in BULK_PUSH_SIZES:
            load = _make_load(config, case, push_size, 15 * config.base_seconds, config.backend)
            _record_bulk(recorder, service, TRANSPORTS, load, f"{case.describe()}, pushes of {push_size:,}")


def run_hold(recorder: Recorder, config: RunConfig) -> None:
    load = _make_load(config, NEAREST_CASE, NEAREST_CASE.particle_count, config.hold_seconds, config.backend)
    with ServiceFixture(config.backend) as service:
        _record_bulk(recorder, service, ["zmq"], load, f"{NEAREST_CASE.describe()}, for {load.seconds:g} s")


@contextlib.contextmanager
def _serve_directory(listing: messages.Shards) -> Iterator[str]:
    """Answers as a cluster's address does, so that no Ray is needed. Yields that address."""
    frame = codec.Encoder().encode(listing)
    is_stopped = threading.Event()
    with (
        tempfile.TemporaryDirectory() as directory,
        zmq.Context() as context,
        context.socket(zmq.ROUTER) as router,
    ):
        router.linger = 0
        router.bind(address := f"ipc://{directory}/socket")

        def answer_requests() -> None:
            while not is_stopped.is_set():
                if router.poll(100):
                    router.send_multipart([router.recv_multipart()[0], frame])

        thread = threading.Thread(target=answer_requests)
        thread.start()
        try:
            yield address
        finally:
            is_stopped.set()
            thread.join()


@contextlib.contextmanager
def _serve_shards(bank: Array, cores: Sequence[int]) -> Iterator[str]:
    """Starts one CPU service on each core, with its part of the bank. Yields the address of them all."""
    all_cores = os.sched_getaffinity(0)
    shards = []
    with contextlib.ExitStack() as stack:
        for core, indices in zip(cores, np.array_split(np.arange(len(bank)), len(cores)), strict=True):
            service = stack.enter_context(ServiceFixture("cpu"))
            os.sched_setaffinity(0, [core])
            try:
                stack.enter_context(_serve_bank(service, bank[indices]))
            finally:
                os.sched_setaffinity(0, all_cores)
            shards.append((int(indices[0]), int(indices[-1]) + 1, service.address, socket.gethostname()))
        yield stack.enter_context(
            _serve_directory(messages.Shards(bank.dtype.name, "", tuple(shards), "", ""))
        )


def run_shards(recorder: Recorder, config: RunConfig) -> None:
    """The shards take every other core, since neighbours may be the hyperthreads of one."""
    cores = sorted(os.sched_getaffinity(0))
    shard_cores = (cores[::2] if len(cores) >= 4 else 2 * cores)[:2]
    load = _make_load(config, SHARDED_CASE, SHARDED_CASE.particle_count, 40 * config.base_seconds, "cpu")
    with WorkerPool() as pool:
        pool.get_workers(2)
        expected = reduced_traffic.compute_expected(load.inputs)
        for shard_count, subject in (1, "one CPU shard"), (2, "two CPU shards"):
            with (
                recorder.record_row("reduction-shards", subject, workload=SHARDED_CASE.describe()) as row,
                _serve_shards(load.inputs.bank, shard_cores[:shard_count]) as address,
            ):
                row |= reduced_traffic.measure_throughput(pool, address, "zmq", load, expected)


def summarize(rows: list[Row]) -> list[Section]:
    sections = []
    for kind, title, figure in (
        (
            "reduction-service-single",
            "One particle through the service, at irregular times, median µs",
            "p50_us",
        ),
        ("reduction-service-bulk", "Reducing through the service, particles a second", "particles_per_s"),
        ("reduction-service-bulk", "The same in the slowest second", "slowest_particles_per_s"),
        ("reduction-shards", "Reducing on shards with a core each, particles a second", "particles_per_s"),
    ):
        measured = [row for row in select_rows(rows, kind) if row[figure] is not None]
        if measured:
            sections.append(Section(title, tabulate_subjects(measured, figure)))
    return sections
