"""The duration of commands and imports in a new process, after an untimed run has filled the caches."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from bench.harness import workload
from bench.harness.config import DEFAULT_CASE, RunConfig
from bench.harness.rows import Recorder
from bench.harness.service_fixture import ServiceFixture

RUN_COUNT = 3
NUMPY_SCRIPT = """
import numpy as np
bank, particles = np.load("bank.npy").astype(float), np.load("in.npy").astype(float)
np.save("baseline.npy", (particles @ bank.reshape(-1, 3).T).reshape(len(particles), -1, 3))
"""
PROJECT_COMMAND = "-m persist project in.npy --transforms bank.npy -o out.npy --backend"


def run(recorder: Recorder, config: RunConfig) -> None:
    with tempfile.TemporaryDirectory() as directory:
        np.save(
            Path(directory, "bank.npy"), workload.make_bank(DEFAULT_CASE.dtype, DEFAULT_CASE.matrix_count)
        )
        np.save(Path(directory, "in.npy"), workload.make_particle_pool(DEFAULT_CASE.dtype)[:7])
        commands = {
            "persist --help": ["-m", "persist", "--help"],
            "import persist.clients": ["-c", "from persist.clients import Consumer, Producer"],
            "NumPy script": ["-c", NUMPY_SCRIPT],
            "project, cpu": [*PROJECT_COMMAND.split(), "cpu"],
        }
        for subject, arguments in commands.items():
            _record_median(recorder, subject, partial(_time_until_exit, directory, arguments))
    for backend in dict.fromkeys(("cpu", config.backend)):
        _record_median(recorder, f"serve, {backend}", partial(_time_until_ready, backend))


def _record_median(recorder: Recorder, subject: str, measure_seconds: Callable[[], float]) -> None:
    with recorder.record_row("start", subject) as row:
        measure_seconds()
        row["seconds"] = round(statistics.median(measure_seconds() for _ in range(RUN_COUNT)), 3)


def _time_until_exit(directory: str, arguments: list[str]) -> float:
    start_time = time.perf_counter()
    result = subprocess.run([sys.executable, *arguments], cwd=directory, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr[-400:])
    return time.perf_counter() - start_time


def _time_until_ready(backend: str) -> float:
    start_time = time.perf_counter()
    with ServiceFixture(backend, "float64") as service, service.use_bank():
        return time.perf_counter() - start_time
