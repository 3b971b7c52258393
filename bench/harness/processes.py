"""Starts processes on a chosen source tree and cores, and suspends them."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
STOP_TIMEOUT_SECONDS = 5
IDLE_WINDOW_SECONDS = 0.1  # Linux reports CPU time in steps of 10 ms
MAX_IDLE_WINDOWS = 20


@dataclass(frozen=True)
class Interpreter:
    """Starts Python processes that import persist from `source_tree`. `cores=None` inherits the affinity."""

    source_tree: Path = REPOSITORY_ROOT
    cores: Collection[int] | None = None
    environment: Mapping[str, str] = field(default_factory=dict)

    def start_process(self, *arguments: object, **popen_options: Any) -> subprocess.Popen[str]:
        search_path = os.pathsep.join(filter(None, [str(self.source_tree), os.environ.get("PYTHONPATH")]))
        with pin_to_cores(self.cores):  # the child inherits the calling thread's affinity
            return subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=self.source_tree,
                env={**os.environ, **self.environment, "PYTHONPATH": search_path},
                text=True,
                **popen_options,
            )


DEFAULT_INTERPRETER = Interpreter()


@contextlib.contextmanager
def pin_to_cores(cores: Collection[int] | None) -> Iterator[None]:
    previous_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores or previous_cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, previous_cores)


def stop_process(process: subprocess.Popen[str], timeout: float = STOP_TIMEOUT_SECONDS) -> None:
    """Sends SIGTERM, and SIGKILL after `timeout` seconds."""
    with process:
        process.terminate()
        process.send_signal(signal.SIGCONT)  # a suspended process cannot handle SIGTERM
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout)
        process.kill()


def signal_processes(process_ids: Iterable[int], signal_number: int) -> None:
    for process_id in process_ids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process_id, signal_number)


def wait_until_idle(max_busy_cores: float = 0.35) -> None:
    """Waits until this process and its descendants are idle. Thread pools spin for a while after their work."""
    current_process = psutil.Process()
    processes = [current_process, *current_process.children(recursive=True)]

    def read_cpu_seconds() -> dict[int, float]:
        cpu_seconds = {}
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                times = process.cpu_times()
                cpu_seconds[process.pid] = times.user + times.system
        return cpu_seconds

    for _ in range(MAX_IDLE_WINDOWS):
        before = read_cpu_seconds()
        time.sleep(IDLE_WINDOW_SECONDS)
        used_seconds = sum(seconds - before[pid] for pid, seconds in read_cpu_seconds().items())
        if used_seconds < max_busy_cores * IDLE_WINDOW_SECONDS:
            return
    print("the benchmark's other processes are still busy, and may slow the next rows", file=sys.stderr)
