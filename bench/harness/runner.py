"""Runs a suite in a process of its own, so that a hang or a CUDA error fails only that suite."""

import pkgutil
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import NamedTuple

from bench.harness.config import RunConfig
from bench.harness.rows import Recorder, Row
from bench.harness.workers import Worker, WorkerError


class Suite(NamedTuple):
    """Functions are named as "module:function", so that only the suite's process imports its libraries."""

    function: str  # takes (recorder, config)
    description: str
    summarizer: str | None = None  # takes every row and returns sections; None tabulates the suite's rows
    is_default: bool = False
    needs_gpu: bool = False
    required_option: str | None = None  # the name of a RunConfig field
    timeout_seconds: float = 120  # several times the expected duration, compiling included

    def find_missing_requirement(self, config: RunConfig) -> str | None:
        if self.needs_gpu and not config.has_gpu:
            return "an NVIDIA GPU"
        if self.required_option and not getattr(config, self.required_option):
            return f"--{self.required_option.removesuffix('_seconds')}"
        return None


def run_suite(name: str, suite: Suite, config: RunConfig, timeout: float) -> Iterator[Row]:
    """Yields the suite's rows. If it fails or exceeds `timeout` seconds, the last row has the kind "suite"."""
    deadline = time.monotonic() + timeout
    with tempfile.TemporaryDirectory(prefix="bench-") as directory, Worker(is_group_leader=True) as worker:
        worker.start_task(_call_suite, suite.function, config, directory)
        try:
            while (remaining := deadline - time.monotonic()) > 0 and worker.poll(remaining):
                row = worker.receive()
                if row is None:
                    return
                yield {"suite": name} | row
            error = f"the suite exceeded timeout={timeout:g} s"
        except WorkerError as worker_error:
            error = str(worker_error)
        yield {"suite": name, "kind": "suite", "subject": name, "error": error}


def _call_suite(connection: Connection, function: str, config: RunConfig, temporary_directory: str) -> None:
    tempfile.tempdir = temporary_directory  # the runner removes it even if this process is killed
    pkgutil.resolve_name(function)(Recorder(connection.send), config)
