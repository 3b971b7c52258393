"""The processes under test, and the signals that they are sent."""

import ctypes
import json
import math
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench.chaos.audit import History
from bench.harness.processes import REPOSITORY_ROOT
from bench.harness.workers import REPLY_TIMEOUT_SECONDS

PR_SET_PDEATHSIG = 1

_prctl = ctypes.CDLL(None).prctl


class ChaosError(Exception):
    """The run cannot continue."""


class Process:
    """Runs `python -m ARGUMENTS` under the command `prefix`."""

    def __init__(
        self, name: str, directory: Path, arguments: Sequence[object], prefix: Sequence[str] = ()
    ) -> None:
        self.name = name
        self.killed_at = math.inf
        self.is_stopped = False
        self._stderr_path = directory / f"{name}.stderr"
        with self._stderr_path.open("w") as stderr:
            self.popen = subprocess.Popen(
                [*prefix, sys.executable, "-m", *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                cwd=REPOSITORY_ROOT,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                # If this process is killed, no child may remain, and a stopped one could not exit by itself.
                preexec_fn=lambda: _prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL)),
            )

    def set_stopped(self, is_stopped: bool) -> None:
        self.is_stopped = is_stopped
        self.popen.send_signal(signal.SIGSTOP if is_stopped else signal.SIGCONT)

    def kill(self) -> None:
        if self.popen.poll() is None:
            self.killed_at = time.monotonic()
        with self.popen:
            self.popen.kill()

    def has_exited(self) -> bool:
        """Raises `ChaosError` if the process failed without having been killed."""
        status = self.popen.poll()
        if status and self.killed_at == math.inf:
            raise ChaosError(f"{self.name} exited with status {status}:\n{self._read_stderr()}")
        return status is not None

    def _read_stderr(self) -> str:
        return self._stderr_path.read_text()[-2000:]


class ServiceProcess(Process):
    def __init__(self, name: str, directory: Path, flags: Sequence[object]) -> None:
        super().__init__(name, directory, ["persist", "serve", *flags])

    def wait_until_ready(self) -> None:
        stdout = self.popen.stdout
        assert stdout is not None
        readable, _, _ = select.select([stdout], [], [], REPLY_TIMEOUT_SECONDS)
        if not readable or b"ready" not in stdout.readline():
            raise ChaosError(f"{self.name} did not start:\n{self._read_stderr()}")


class ClientProcess(Process):
    """`options` are passed to `produce` or `consume` in `bench.chaos.clients`."""

    def __init__(
        self, name: str, directory: Path, role: str, seed: int = 0, prefix: Sequence[str] = (), **options: Any
    ) -> None:
        self.role = role
        self.options = options
        self.evicted_at = math.inf
        self._log_path = directory / f"{name}.jsonl"
        self._log_path.write_bytes(b"")
        arguments = ["bench.chaos.clients", role, self._log_path, f"{seed} {name}", json.dumps(options)]
        super().__init__(name, directory, arguments, prefix)

    def has_joined(self) -> bool:
        return self._log_path.stat().st_size > 0

    def request_close(self) -> None:
        """Tells a producer to push the rest of its quota and close."""
        assert self.popen.stdin is not None
        self.popen.stdin.close()

    def read_history(self) -> History:
        complete_lines = self._log_path.read_text().split("\n")[:-1]
        events = json.loads(f"[{','.join(complete_lines)}]")
        return History(self.name, self.role, events, self.killed_at, self.evicted_at)
