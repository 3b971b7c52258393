"""Test data and subprocess control."""

import hashlib
import os
import re
import select
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import persist

TIMEOUT_SECONDS = 30
STARTUP_TIMEOUT_SECONDS = 300  # a first start compiles
DATA_DIRECTORY = Path(__file__).parent / "data"
CURRENT_SOURCE = Path(persist.__file__).parent.parent

# All products and sums of these values are exact, so results are compared for equality.
BANK = np.array([[[1, 0, -100], [0, 1, -50], [0, 0, 1]], [[2, 0, 0], [0, 3, 0], [1, 1, 4]]], np.float64)
PARTICLES = np.array([[10, 20, 0.5], [11, 21, 0.75]])


def compute_projections(bank, particles):
    return np.einsum("mij,nj->nmi", bank, particles)


def compute_bank_version(bank):
    return hashlib.sha256(bank.dtype.name.encode() + bank.tobytes()).hexdigest()[:16]


def assert_array_identical(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def assert_contains(actual, expected):
    """Assert that the mapping `actual` has every item of `expected`."""
    assert {key: actual[key] for key in expected if key in actual} == expected


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline, f"the predicate was still false after {TIMEOUT_SECONDS} s"
        time.sleep(0.02)


class Process:
    """A background process. Its stdout is unbuffered, so that `select` sees every unread line."""

    def __init__(self, popen, stderr_path):
        self.popen = popen
        self.stderr_path = stderr_path

    def read_line(self):
        assert select.select([self.popen.stdout], [], [], STARTUP_TIMEOUT_SECONDS)[0], "no line on stdout"
        line = self.popen.stdout.readline().decode()
        assert line, self.stderr_path.read_text()
        return line

    def wait_for_exit(self):
        return self.popen.wait(TIMEOUT_SECONDS)

    def stop_with_signal(self, signal_number=signal.SIGTERM):
        self.popen.send_signal(signal_number)
        return self.wait_for_exit()


class Workspace(ExitStack):
    """Runs the package in `source` from `directory`, and kills its own remaining processes on exit."""

    def __init__(self, directory, source=CURRENT_SOURCE):
        super().__init__()
        self.directory = directory
        self.address = f"ipc://{directory}/service"
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith("PERSIST_")
        }
        self.environment |= {
            "PYTHONPATH": str(source),
            "PERSIST_BACKEND": "cpu",
            "CUDA_VISIBLE_DEVICES": "",
            "XDG_RUNTIME_DIR": str(directory),
            "XDG_STATE_HOME": str(directory),
            "NO_COLOR": "1",
        }
        self._process_count = 0
        np.save(directory / "bank.npy", BANK)
        np.save(directory / "particles.npy", PARTICLES)

    def run_python(self, *arguments, exit_status=0, **variables):
        result = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=self.directory,
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=STARTUP_TIMEOUT_SECONDS,
        )
        assert result.returncode == exit_status, result.stdout + result.stderr
        return result

    def run_command(self, command, exit_status=0, **variables):
        return self.run_python("-m", "persist", *command.split(), exit_status=exit_status, **variables)

    def start_command(self, command, launcher=("-m", "persist"), **variables):
        self._process_count += 1
        stderr_path = self.directory / f"stderr-{self._process_count}"
        with stderr_path.open("w") as stderr:
            popen = subprocess.Popen(
                [sys.executable, *launcher, *command.split()],
                cwd=self.directory,
                env=self.environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=stderr,
                bufsize=0,
            )
        self.enter_context(popen)
        self.callback(popen.kill)
        return Process(popen, stderr_path)

    def start_service(self, flags="", launcher=("-m", "persist")):
        """Serve BANK at `self.address`."""
        command = f"serve --transforms bank.npy --address {self.address} {flags}"
        service = self.start_command(command, launcher)
        assert service.read_line().startswith("ready")
        return service

    def start_subscriber(self, flags):
        subscriber = self.start_command(f"subscribe --address {self.address} {flags}")
        assert subscriber.read_line().startswith("connected over")
        return subscriber


def find_http_url(ready_line):
    return re.search(r"http://127\.0\.0\.1:\d+", ready_line)[0]
