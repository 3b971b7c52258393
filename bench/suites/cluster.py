"""The cost of Ray and of sharding: one shard paired with the plain service, and two CPU shards with one."""

import signal
import subprocess
import time
from pathlib import Path
from typing import override

from bench.harness import pairing
from bench.harness.config import RunConfig
from bench.harness.processes import signal_processes
from bench.harness.rows import Recorder, Row, select_rows
from bench.harness.service_fixture import ServiceFixture
from bench.harness.tables import Section
from bench.harness.workers import WorkerPool
from persist.cluster import StateDirectory, local_ray

DEFAULT_SECONDS = 30  # of rounds; starting and stopping Ray add to it
RAY_SUBJECTS = ("plain service", "one shard under Ray")
SHARDING_SUBJECTS = ("one CPU shard", "two CPU shards")


class PlainFixture(ServiceFixture):
    starts_new_session = True  # as a shard does; Linux divides busy cores among sessions first


class ClusterFixture(ServiceFixture):
    """`persist cluster up` on a private Ray instance."""

    def __init__(self, backend: str, shard_count: int, client_pool: WorkerPool) -> None:
        super().__init__(backend, flags=("--shards", str(shard_count)), client_pool=client_pool)

    @override
    def list_process_ids(self) -> list[int]:
        state = StateDirectory(self.address).load_record()
        assert state is not None and state.ray_process is not None
        return local_ray.list_node_pids(state.ray_process)

    @override
    def _launch(self, directory: Path, *flags: object) -> None:
        self._resources.callback(self._run_command, "down")
        if error := self._run_command("up", *flags):
            raise RuntimeError(f"the cluster did not start: {error}")

    def _run_command(self, *arguments: object) -> str:
        """Returns the error output if the command fails."""
        command = ("-m", "persist", "cluster", *arguments, "--address", self.address)
        process = self._interpreter.start_process(*command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        _, error_output = process.communicate()
        return error_output.strip() if process.returncode else ""


def run(recorder: Recorder, config: RunConfig) -> None:
    seconds = config.seconds or DEFAULT_SECONDS
    client_pool = WorkerPool()  # the same processes are the clients of both services
    services = [
        PlainFixture(config.backend, client_pool=client_pool),
        ClusterFixture(config.backend, 1, client_pool),
    ]
    _record_rounds(recorder, "ray", dict(zip(RAY_SUBJECTS, services, strict=True)), 0.65 * seconds)
    services = [ClusterFixture("cpu", shard_count, client_pool) for shard_count in (1, 2)]
    _record_rounds(recorder, "sharding", dict(zip(SHARDING_SUBJECTS, services, strict=True)), 0.35 * seconds)


def _record_rounds(
    recorder: Recorder, subject: str, services: dict[str, ServiceFixture], seconds: float
) -> None:
    first, second = services.values()
    with first, second, first.use_bank(), second.use_bank():
        process_ids = {name: service.list_process_ids() for name, service in services.items()}
        all_process_ids = [process_id for ids in process_ids.values() for process_id in ids]
        try:
            pairing.suspend_processes(all_process_ids)
            for name in reversed(services):  # checks both; the first service's counts are used for both
                with pairing.resume_processes(process_ids[name]):
                    bulk_counts = pairing.calibrate_bulk_counts(services[name])
            for order in pairing.alternate_order(list(services), time.monotonic() + seconds, min_rounds=1):
                row: Row = {"kind": "cluster", "subject": subject}
                for name in order:
                    with pairing.resume_processes(process_ids[name]):
                        row[name] = pairing.sample_service(services[name], bulk_counts)
                recorder.send_row(row)
        finally:
            signal_processes(all_process_ids, signal.SIGCONT)


def summarize(rows: list[Row]) -> list[Section]:
    sections = []
    if rounds := select_rows(rows, "cluster", subject="ray"):
        sections.append(Section("The cost of Ray", pairing.tabulate_pairs(rounds, *RAY_SUBJECTS)))
    if rounds := select_rows(rows, "cluster", subject="sharding"):
        table = pairing.tabulate_pairs(rounds, *SHARDING_SUBJECTS, with_verdict=False)
        sections.append(Section("The cost of sharding", table))
    return sections
