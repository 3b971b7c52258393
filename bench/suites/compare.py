"""This tree paired with another commit, and shared memory paired with a bare pyzmq round trip.

Each version has its own service and workers, on the same cores as the other's. The workers run this tree's
benchmark code on their version's `persist`, so this module uses only the released API. A service is suspended
outside its turn, and engines and scorers are open only during a sample, so one kernel runs at a time.
"""

import contextlib
import functools
import os
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import persist
from bench.baselines import sockets
from bench.harness import events, pairing, timing
from bench.harness.config import ARRIVAL_RATE, DEFAULT_CASE, SOCKET_ARRIVAL_RATE, RunConfig
from bench.harness.pairing import SAMPLE_SECONDS, Sample
from bench.harness.processes import REPOSITORY_ROOT, Interpreter, signal_processes
from bench.harness.rows import Recorder, Row, WrongResult, select_rows
from bench.harness.service_fixture import ServiceFixture
from bench.harness.tables import Section, format_table
from bench.harness.traffic import TRANSPORTS
from bench.harness.workers import Worker, WorkerPool
from bench.harness.workload import Array
from bench.suites.engine import check_stream, measure_stream, open_engine
from persist.motion import Scorer

DEFAULT_SECONDS = 55  # from the start of the suite, so that compiling is included
BASELINE = "baseline"
CURRENT = "this tree"
PYZMQ = "pyzmq"
PYZMQ_TARGET = 10
MIN_CORES_PER_PROCESS = 4  # with fewer, persist stops spinning, which would be another benchmark
EVENT_COUNTS = {(240, 180): 30_000, (1280, 720): 220_000}
VELOCITY_STEP = 100  # px/s; two pixels across a window
EXPECTED_WINNER = 19 * events.GRID_SIDE + 14


class CoreSets(NamedTuple):
    service: list[int]
    consumer: list[int]  # also runs round trips, the engine and the scorer
    producer: list[int]


class Version(NamedTuple):
    name: str
    service: ServiceFixture
    engine_worker: Worker
    scoring_worker: Worker

    def list_process_ids(self) -> list[int]:
        workers = [self.engine_worker, self.scoring_worker, *self.service.client_pool.get_workers(2)]
        return self.service.list_process_ids() + [worker.process_id for worker in workers]


def run(recorder: Recorder, config: RunConfig) -> None:
    deadline = time.monotonic() + (config.seconds or DEFAULT_SECONDS)
    assert config.baseline is not None
    if not (config.baseline / "persist/__init__.py").is_file():
        raise ValueError(f"--baseline={config.baseline} has no persist/__init__.py")
    cores = partition_cores(sorted(os.sched_getaffinity(0)))
    # A version may evict the other's compiled kernels from a shared cache.
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "persist-baseline")
    baseline_interpreter = Interpreter(config.baseline, environment={"XDG_CACHE_HOME": str(cache_directory)})
    with (
        _open_version(BASELINE, baseline_interpreter, cores, config.backend) as baseline,
        _open_version(CURRENT, Interpreter(REPOSITORY_ROOT), cores, config.backend) as current,
        Worker(Interpreter(cores=cores.service)) as echo_server,
        Worker(Interpreter(cores=cores.consumer)) as echo_client,
    ):
        versions = [baseline, current]
        with ThreadPoolExecutor() as executor:
            list(executor.map(partial(_warm_up, backend=config.backend), versions))
        pairing.suspend_processes(baseline.list_process_ids() + current.list_process_ids())
        for version in reversed(versions):  # checks both; the baseline's counts are used for both
            with pairing.resume_processes(version.list_process_ids()):
                bulk_counts = pairing.calibrate_bulk_counts(version.service)
        for order in pairing.alternate_order(versions, deadline, min_rounds=2 * config.round_count):
            row: Row = {"kind": "compare", "subject": config.backend}
            # A figure's two samples are adjacent in time, so services and in-process work take separate turns.
            for version in order:
                with pairing.resume_processes(version.list_process_ids()):
                    row[version.name] = pairing.sample_service(version.service, bulk_counts)
            row[PYZMQ] = _sample_pyzmq(echo_server, echo_client)
            for version in order:
                row[version.name] |= _run_suspended(version.engine_worker, _sample_engine, config.backend)
            for version in order:
                row[version.name] |= _run_suspended(version.scoring_worker, _sample_scoring, config.backend)
            recorder.send_row(row)


def partition_cores(cores: list[int]) -> CoreSets:
    """Returns three disjoint sets, or all `cores` for each process if there are too few."""
    size = len(cores) // 3
    if size < MIN_CORES_PER_PROCESS:
        return CoreSets(cores, cores, cores)
    return CoreSets(service=cores[-size:], consumer=cores[-2 * size : -size], producer=cores[: -2 * size])


@contextlib.contextmanager
def _open_version(name: str, interpreter: Interpreter, cores: CoreSets, backend: str) -> Iterator[Version]:
    consumer_interpreter = replace(interpreter, cores=cores.consumer)
    with (
        ServiceFixture(
            backend,
            flags=("--grace", "0.5"),  # a service retains every particle during its first grace period
            interpreter=replace(interpreter, cores=cores.service),
            client_pool=WorkerPool(consumer_interpreter, replace(interpreter, cores=cores.producer)),
        ) as service,
        Worker(consumer_interpreter) as engine_worker,
        Worker(consumer_interpreter) as scoring_worker,
    ):
        for worker in engine_worker, scoring_worker:
            worker.start_task(_check_source_tree, interpreter.source_tree)
        yield Version(name, service, engine_worker, scoring_worker)


def _warm_up(version: Version, backend: str) -> None:
    """Compiles the engine, the scorer and the service in parallel."""
    version.service.client_pool.get_workers(2)
    version.engine_worker.start_task(_check_engine, backend)
    version.scoring_worker.start_task(_sample_scoring, backend)
    with version.service.use_bank():
        for worker in version.engine_worker, version.scoring_worker:
            worker.receive()  # from _check_source_tree
            worker.receive()
        pairing.sample_service(version.service, dict.fromkeys(TRANSPORTS, 1000))


def _run_suspended(worker: Worker, task: Callable[[Connection, str], Sample], backend: str) -> Sample:
    """Resumes `worker` for one task. The task leaves no kernel on the GPU, so there is no lease to wait for."""
    signal_processes([worker.process_id], signal.SIGCONT)
    sample: Sample = worker.run_task(task, backend)
    signal_processes([worker.process_id], signal.SIGSTOP)
    return sample


def _check_source_tree(connection: Connection, source_tree: Path) -> None:
    if Path(persist.__file__).resolve().parents[1] != source_tree:
        raise RuntimeError(f"persist was imported from {persist.__file__}, not from {source_tree}")


def _check_engine(connection: Connection, backend: str) -> None:
    with open_engine(backend, DEFAULT_CASE) as engine:
        timing.check_subject(engine.project, DEFAULT_CASE)
        check_stream(engine, DEFAULT_CASE)


def _sample_engine(connection: Connection, backend: str) -> Sample:
    with open_engine(backend, DEFAULT_CASE) as engine:
        timing.check_subject(engine.project, DEFAULT_CASE)
        sample = pairing.sample_latency("engine", engine.project, ARRIVAL_RATE)
        sample["engine, bulk, GB/s"] = measure_stream(engine, DEFAULT_CASE, SAMPLE_SECONDS)["gb_per_s"]
    return sample


@functools.cache
def _make_scoring_window(sensor: events.Sensor) -> Array:
    velocity = -events.make_velocity_bank(VELOCITY_STEP)[EXPECTED_WINNER, :2, 2]
    return events.generate_events(sensor, EVENT_COUNTS[sensor], tuple(velocity))


def _sample_scoring(connection: Connection, backend: str) -> Sample:
    bank = events.make_velocity_bank(VELOCITY_STEP)
    sample = {}
    for sensor in EVENT_COUNTS:
        window = _make_scoring_window(sensor)
        with Scorer(bank, sensor, backend, time_unit="us") as scorer:
            winner = scorer.score(window).winner
            if winner != EXPECTED_WINNER:
                raise WrongResult(f"winner={winner} at sensor={sensor}; expected {EXPECTED_WINNER}")
            seconds = timing.measure_median_seconds(partial(scorer.score, window), SAMPLE_SECONDS)
        sample[f"scoring, {events.format_sensor(sensor)}, G warps/s"] = (
            len(bank) * len(window) / seconds / 1e9
        )
    return sample


def _sample_pyzmq(server: Worker, client: Worker) -> Sample:
    sample: Sample = {}
    for receive_mode in sockets.RECEIVE_MODES:
        with sockets.run_echo_server(server, sockets.ROUND_TRIP, DEFAULT_CASE, receive_mode) as echo:
            sample |= client.run_task(_sample_echo, echo)
    return sample


def _sample_echo(connection: Connection, echo: sockets.Echo) -> Sample:
    with sockets.connect_echo_client(echo) as project:
        return pairing.sample_latency(echo.receive_mode, project, SOCKET_ARRIVAL_RATE)


def summarize(rows: list[Row]) -> list[Section]:
    rounds = select_rows(rows, "compare")
    paired_table = pairing.tabulate_pairs(rounds, BASELINE, CURRENT)
    return [
        Section("This tree and the baseline", f"Backend `{rounds[0]['subject']}`. {paired_table}"),
        Section("Shared memory and a bare pyzmq round trip", _tabulate_pyzmq(rounds)),
    ]


def _tabulate_pyzmq(rounds: list[Row]) -> str:
    """Compares each version with the receive mode that has the lowest median."""
    lines = []
    for arrivals in "irregular", "back to back":
        suffix = f", {arrivals}, µs"
        medians_us = {
            mode: statistics.median(row[PYZMQ][mode + suffix] for row in rounds)
            for mode in sockets.RECEIVE_MODES
        }
        mode = min(medians_us, key=medians_us.__getitem__)
        for version in BASELINE, CURRENT:
            ratios = [row[PYZMQ][mode + suffix] / row[version]["shm" + suffix] for row in rounds]
            interval = pairing.compute_median_interval(ratios)
            verdict = pairing.judge_interval(interval, lambda ratio: ratio >= PYZMQ_TARGET)
            lines.append([arrivals, version, medians_us[mode], mode, *pairing.format_ratio(ratios), verdict])
    headings = [
        "Arrivals",
        "Version",
        "pyzmq, µs",
        "Fastest mode",
        "Speedup",
        "95% interval",
        f"{PYZMQ_TARGET}x",
    ]
    return format_table(headings, lines)
