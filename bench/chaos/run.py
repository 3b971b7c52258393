"""One run: start every process, apply the schedule, drain the service, and audit the logs."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import persist
from bench.chaos.audit import HISTOGRAM_ROLE, History, Restart, audit_histories
from bench.chaos.particles import BANKS
from bench.chaos.processes import ChaosError, ClientProcess, Process, ServiceProcess
from bench.chaos.schedule import CONSUMER_OPTIONS, PRODUCER_SLOTS, Step, build_schedule
from bench.harness.config import MIB
from persist import clients

# Allowed growth beyond the store, whose pages count once touched: ZeroMQ's windows and allocator overhead.
MEMORY_MARGIN_MIB = 48
FIRST_MEMORY_SAMPLE_SECONDS = 1.0  # after the last service is ready
POLL_INTERVAL_SECONDS = 0.05


@dataclass(frozen=True)
class ChaosConfig:
    """Faults occur for `seconds`. `limit` is the timeout of each later phase. The names are the report's keys."""

    particles: int = 10_000_000
    transport: str = "mixed"
    backend: str = "auto"
    seed: int = 0
    seconds: float = 16
    grace: float = 2.5
    store_mib: int = 32
    limit: float = 120


class ChaosRun:
    def __init__(self, config: ChaosConfig, directory: Path) -> None:
        self._config = config
        self._directory = directory
        self._address = f"ipc://{directory}/socket"
        self._all_processes: list[Process] = []
        self._slots: dict[str, Process] = {}
        self._stop_depths: Counter[str] = Counter()  # stops may overlap; the last to end resumes the process
        self._fault_counts: Counter[str] = Counter()
        self._restarts: list[Restart] = []
        self._memory_mib: dict[str, dict[str, int]] = {}
        self._bank_index = 0
        self._pending_swap_count = 0
        self._service_ready_at = 0.0
        self._schedule_origin = 0.0
        self._last_status: dict[str, Any] = {}

    def execute(self) -> dict[str, Any]:
        """Returns the report, whose `problems` is empty if every guarantee held."""
        start_time = time.monotonic()
        problems = []
        try:
            self._start_participants()
            for step in build_schedule(self._config.seed, self._config.seconds, self._config.grace):
                self._wait_until_due(step)
                self._apply_step(step)
            self._drain_service()
        except (ChaosError, persist.Error) as error:
            problems.append(str(error))
        finally:
            for process in self._all_processes:
                process.kill()
        audit = audit_histories(self.read_histories(), self._restarts)
        # After an error every process was killed, so the audit would only list the consequences.
        problems = problems or audit.problems + self._check_totals(audit.counts)
        return {
            "plan": asdict(self._config),
            "backend": self._last_status.get("backend"),
            "seconds": round(time.monotonic() - start_time, 1),
            "faults": dict(sorted(self._fault_counts.items())),
            "counts": audit.counts,
            "memory_mib": self._memory_mib,
            "problems": problems,
        }

    def read_histories(self) -> list[History]:
        return [
            process.read_history() for process in self._all_processes if isinstance(process, ClientProcess)
        ]

    def _start_participants(self) -> None:
        np.save(self._directory / "bank.npy", BANKS[0])
        for slot in ["service", *CONSUMER_OPTIONS]:
            self._start_process(slot)
        self._wait_until("the consumers to join", self._have_clients_joined)
        for slot in PRODUCER_SLOTS:
            self._start_process(slot)
        self._wait_until("the producers to join", self._have_clients_joined)
        self._schedule_origin = time.monotonic()

    def _start_process(self, slot: str) -> None:
        config = self._config
        name = f"{slot}-{len(self._all_processes)}"
        if slot == "service":
            self._start_service(name)
            return
        transport = config.transport
        if transport == "mixed":
            transport = ("zmq", "shm")[(len(self._all_processes) + config.seed) % 2]
        if slot in CONSUMER_OPTIONS:
            role = slot if slot in ("viewer", HISTOGRAM_ROLE) else "consumer"
            options = CONSUMER_OPTIONS[slot]
        else:
            role = "producer"
            options = self._get_producer_options(slot)
        options = options | {"address": self._address, "transport": transport}
        self._assign_slot(slot, ClientProcess(name, self._directory, role, config.seed, **options))

    def _get_producer_options(self, slot: str) -> dict[str, Any]:
        """A replacement inherits the part of the quota that its predecessor did not deliver."""
        quota = -(-self._config.particles // len(PRODUCER_SLOTS))
        rate = quota / self._config.seconds
        predecessor = self._slots.get(slot)
        if isinstance(predecessor, ClientProcess):
            delivered = predecessor.read_history().list_positions("delivered")
            quota = predecessor.options["quota"] - max((entry.position for entry in delivered), default=0)
        return {"quota": quota, "rate": rate}

    def _start_service(self, name: str) -> None:
        config = self._config
        start_time = time.monotonic()
        predecessor = self._slots.get("service")
        flags: list[object] = ["--transforms", self._directory / "bank.npy", "--address", self._address]
        flags += ["--backend", config.backend, "--grace", config.grace, "--store", config.store_mib]
        service = ServiceProcess(name, self._directory, flags)
        self._assign_slot("service", service)
        service.wait_until_ready()
        self._service_ready_at = time.monotonic()
        self._schedule_origin += self._service_ready_at - start_time
        self._bank_index = 0
        self._memory_mib.clear()
        if predecessor:
            self._restarts.append(Restart(predecessor.killed_at, self._service_ready_at + config.grace))
            self._swap_bank()  # replays may need either bank

    def _assign_slot(self, slot: str, process: Process) -> None:
        self._slots[slot] = process
        self._all_processes.append(process)

    def _wait_until_due(self, step: Step) -> None:
        service = self._slots["service"]
        while True:
            if not (service.is_stopped or service.has_exited()):
                if self._pending_swap_count:
                    self._pending_swap_count -= 1
                    self._swap_bank()
                is_sample_due = time.monotonic() > self._service_ready_at + FIRST_MEMORY_SAMPLE_SECONDS
                if is_sample_due and not self._memory_mib:
                    self._sample_memory("early")
            self._check_processes()
            remaining_seconds = self._schedule_origin + step.time - time.monotonic()
            if remaining_seconds <= 0:
                return
            time.sleep(min(remaining_seconds, POLL_INTERVAL_SECONDS))

    def _apply_step(self, step: Step) -> None:
        process = self._slots[step.slot]
        if step.fault:
            self._fault_counts[step.fault] += 1
        match step.action:
            case "kill":
                process.kill()
            case "start":
                self._start_process(step.slot)
            case "swap":
                self._pending_swap_count += 1  # deferred, because a stopped or dead service cannot reply
            case "stop" | "evict":
                if step.action == "evict" and isinstance(process, ClientProcess):
                    process.evicted_at = min(process.evicted_at, time.monotonic())
                self._stop_depths[step.slot] += 1
                process.set_stopped(True)
            case "resume":
                self._stop_depths[step.slot] -= 1
                if not self._stop_depths[step.slot]:
                    process.set_stopped(False)

    def _swap_bank(self) -> None:
        self._bank_index = 1 - self._bank_index
        clients.set_bank(self._address, BANKS[self._bank_index])

    def _drain_service(self) -> None:
        producers = [client for client in self._list_clients() if client.role == "producer"]
        for producer in producers:
            producer.request_close()
        self._wait_until("the producers to close", lambda: all(process.has_exited() for process in producers))
        self._wait_until("the consumers to receive everything", self._is_drained)
        self._sample_memory("late")
        self._slots["service"].popen.terminate()
        self._wait_until(
            "a clean shutdown", lambda: all(process.has_exited() for process in self._all_processes)
        )

    def _list_clients(self) -> list[ClientProcess]:
        return [process for process in self._slots.values() if isinstance(process, ClientProcess)]

    def _have_clients_joined(self) -> bool:
        return all(client.has_joined() for client in self._list_clients())

    def _is_drained(self) -> bool:
        """Returns whether the killed clients have expired, and every other consumer is connected without lag."""
        self._last_status = clients.status(self._address, timeout=10)
        consumers = self._last_status["consumers"]
        return (
            not self._last_status["producers"]
            and len({consumer["id"] for consumer in consumers}) == len(CONSUMER_OPTIONS)
            and all(consumer["connected"] for consumer in consumers)
            and all(consumer["on_lag"] == "drop" or not consumer["lag"] for consumer in consumers)
            and self._have_clients_joined()
        )

    def _wait_until(self, description: str, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self._config.limit
        while not condition():
            self._check_processes()
            if time.monotonic() > deadline:
                status = None if self._slots["service"].has_exited() else clients.status(self._address)
                raise ChaosError(f"waited limit={self._config.limit:g} s for {description}; status={status}")
            time.sleep(POLL_INTERVAL_SECONDS)

    def _check_processes(self) -> None:
        for process in self._slots.values():
            process.has_exited()  # raises for a process that failed

    def _sample_memory(self, phase: str) -> None:
        memory = psutil.Process(self._slots["service"].popen.pid).memory_info()
        self._memory_mib[phase] = {
            "private": (memory.rss - memory.shared) // MIB,
            "shared": memory.shared // MIB,
        }

    def _check_totals(self, counts: Counter[str]) -> list[str]:
        problems = []
        if counts["seen"] < self._config.particles:
            problems.append(f"only {counts['seen']:,} of {self._config.particles:,} particles were seen")
        # Shared memory is libraries and the output buffers: fixed in size, but counted as it is touched.
        growth_mib = self._memory_mib["late"]["private"] - self._memory_mib["early"]["private"]
        if growth_mib > self._config.store_mib + MEMORY_MARGIN_MIB:
            problems.append(f"the service's memory grew by {growth_mib} MiB")
        return problems
