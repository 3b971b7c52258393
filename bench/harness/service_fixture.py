"""A `persist serve` process on a private ipc address, and the workers that act as its clients."""

import contextlib
import re
import select
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import psutil

from bench.harness.config import DEFAULT_CASE, MIB, Case
from bench.harness.processes import DEFAULT_INTERPRETER, Interpreter, stop_process
from bench.harness.workers import REPLY_TIMEOUT_SECONDS, WorkerPool
from bench.harness.workload import make_bank
from persist import clients

PARK_DELAY_SECONDS = 1.3  # the kernel parks after a second without work
PARK_TIMEOUT_SECONDS = 5


class ServiceFixture:
    """The service starts on the first `use_bank`."""

    starts_new_session = False

    def __init__(
        self,
        backend: str,
        dtype: str = DEFAULT_CASE.dtype,
        flags: Sequence[str] = (),
        interpreter: Interpreter = DEFAULT_INTERPRETER,
        client_pool: WorkerPool | None = None,
    ) -> None:
        self._flags = ["--backend", backend, "--dtype", dtype, "--drain", "0", *flags]
        self._interpreter = interpreter
        self._resources = contextlib.ExitStack()
        self._current_case: Case | None = None
        self._process_id = 0
        self.client_pool = client_pool or WorkerPool()
        self.address = ""
        self.ready_line = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._current_case = None
        self.client_pool.close()
        self._resources.close()

    @contextlib.contextmanager
    def use_bank(self, case: Case = DEFAULT_CASE) -> Iterator[None]:
        """Serves the bank of `case`. An exception stops the service, so that no row inherits a backlog."""
        try:
            if self._current_case is None:
                self._start(case)
            elif self._current_case != case:
                clients.set_bank(self.address, make_bank(case.dtype, case.matrix_count))
            self._current_case = case
            yield
        except Exception:
            self.close()
            raise

    def get_status(self) -> dict[str, Any]:
        return clients.status(self.address)

    def get_process(self) -> psutil.Process:
        return psutil.Process(self._process_id)

    def list_process_ids(self) -> list[int]:
        return [self._process_id]

    def wait_until_parked(self) -> None:
        """Two resident kernels would share the GPU by time slices."""
        deadline = time.monotonic() + PARK_TIMEOUT_SECONDS
        while self._current_case and not self.get_status()["parked"]:
            if time.monotonic() > deadline:
                raise TimeoutError(f"the service's kernel did not park within {PARK_TIMEOUT_SECONDS} s")
            time.sleep(0.05)

    def read_memory_mib(self) -> float:
        return round(float(self.get_process().memory_info().rss) / MIB, 1)

    def read_peak_memory_mib(self) -> float:
        match = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{self._process_id}/status").read_text())
        return round(int(match[1]) / 1024, 1) if match else self.read_memory_mib()

    def _start(self, case: Case) -> None:
        directory = Path(self._resources.enter_context(tempfile.TemporaryDirectory()))
        np.save(directory / "bank.npy", make_bank(case.dtype, case.matrix_count))
        self.address = f"ipc://{directory}/socket"
        self._launch(directory, "--transforms", directory / "bank.npy", *self._flags)

    def _launch(self, directory: Path, *flags: object) -> None:
        log_path = directory / "log"
        with log_path.open("w") as log:
            process = self._interpreter.start_process(
                *("-m", "persist", "serve", *flags, "--address", self.address),
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=self.starts_new_session,
            )
        self._resources.callback(stop_process, process)
        self._process_id = process.pid
        assert process.stdout is not None
        readable, _, _ = select.select([process.stdout], [], [], REPLY_TIMEOUT_SECONDS)
        self.ready_line = process.stdout.readline() if readable else ""
        if "ready" not in self.ready_line:
            raise RuntimeError(f"the service did not start: {log_path.read_text()[-400:]}")
