"""Runs `persist serve` in child processes, and checks the blocks that consumers receive."""

import contextlib
import os
import select
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import persist
from persist.clients import Consumer, Producer
from tests.support.commands import PERSIST_COMMAND
from tests.support.oracle import compute_expected_projections, make_particles, make_scaling_bank

START_TIMEOUT_SECONDS = 90  # allows for a cold compile cache
ENDLESS_SECONDS = 3600  # for a grace period or a drain that must not expire during a test


class SimulatedFailure(Exception):
    """Raised inside a client's `with` block, so that the client exits without a clean close."""


def wait_until(condition, timeout=10):
    """Returns the first truthy result of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after timeout={timeout} s"
        time.sleep(0.01)
    return result


def wait_until_in_call(client):
    wait_until(lambda: not hasattr(client._guard, "is_idle"))


@contextlib.contextmanager
def suspend_process(pid):
    """The process is stopped for the whole block."""
    process = psutil.Process(pid)
    process.suspend()
    try:
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        process.resume()


def has_exited(process):
    """For a `psutil.Process`. A zombie counts as exited."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class ServiceProcess:
    """One `persist serve`, which can be killed and restarted at the same address."""

    def __init__(self, directory, bank, address, flags, prefix=()):
        self.directory = directory
        self.bank = bank
        self.address = address or f"ipc://{directory}/socket"
        self.flags = list(map(str, flags))
        self.prefix = list(prefix)  # a command that wraps the service, such as nsenter
        self.log_path = directory / "log"
        self.process = None

    def start(self):
        bank_path = self.directory / "bank.npy"
        np.save(bank_path, self.bank)
        arguments = ["serve", "--transforms", bank_path, "--address", self.address, *self.flags]
        with self.log_path.open("a") as log_file:
            self.process = subprocess.Popen(
                [*self.prefix, *PERSIST_COMMAND, *arguments],
                stdout=subprocess.PIPE,
                stderr=log_file,
                text=True,
            )
        readable, _, _ = select.select([self.process.stdout], [], [], START_TIMEOUT_SECONDS)
        assert readable, f"the service printed nothing within {START_TIMEOUT_SECONDS} s"
        self.ready_line = self.process.stdout.readline()
        assert "ready" in self.ready_line, self.log
        return self

    @property
    def log(self):
        return self.log_path.read_text()

    def stop(self, signal_number=signal.SIGTERM, timeout=15):
        """Returns the exit status."""
        self.process.send_signal(signal_number)
        self.process.communicate(timeout=timeout)
        return self.process.returncode

    def kill(self):
        if self.process is not None and self.process.poll() is None:
            self.stop(signal.SIGKILL)

    def restart(self):
        self.kill()
        return self.start()


class ServiceManager:
    """Starts services. On exit it kills them, and fails if any of them logged a traceback."""

    def __enter__(self):
        self._root = tempfile.TemporaryDirectory(prefix="persist-")  # tmp_path can be too long for a socket
        self._services = []
        return self

    def start(self, bank=4, address=None, prefix=(), **options):
        """`bank` is an array, or the size of a scaling bank. `options` become flags of `persist serve`."""
        directory = Path(self._root.name, str(len(self._services)))
        directory.mkdir()
        options.setdefault("backend", os.environ.get("PERSIST_TEST_BACKEND", "auto"))
        flags = []
        for name, value in options.items():
            flags.append(f"--{name.replace('_', '-')}")
            if value is not True:
                flags.append(value)
        if isinstance(bank, int):
            bank = make_scaling_bank(bank)
        service = ServiceProcess(directory, bank, address, flags, prefix)
        self._services.append(service)
        return service.start()

    def __exit__(self, *exception):
        with self._root:
            for service in self._services:
                service.kill()
            for service in self._services:
                assert "Traceback" not in service.log, service.log


def receive_blocks(consumer, count, timeout=10, **options):
    """Returns the blocks that hold exactly the next `count` particles."""
    blocks = []
    while count > 0:
        blocks.append(consumer.receive(timeout, **options))
        count -= len(blocks[-1].projections)
    assert count == 0
    return blocks


def count_particles(blocks):
    return sum(len(block.projections) for block in blocks)


def assert_sequential_blocks(blocks, first=0):
    """The blocks hold `make_particles` from position `first` on, projected with `make_scaling_bank`."""
    for block in blocks:
        particle_count, matrix_count, _ = block.projections.shape
        particles = make_particles(first, particle_count, block.projections.dtype)
        assert block.first == first
        assert np.array_equal(block.projections, compute_expected_projections(particles, matrix_count))
        first += particle_count


def acknowledge_last_block(consumer):
    """A consumer acknowledges a block at its next `receive`. No further block may be waiting."""
    with pytest.raises(TimeoutError):
        consumer.receive(0)


def receive_gap(consumer):
    """Returns the producer, the first position and the count of the `Gap` that `receive` must raise."""
    with pytest.raises(persist.Gap) as caught:
        consumer.receive(10)
    return caught.value.producer, caught.value.first, caught.value.count


def create_cpu_service(**settings):
    """Returns a service with one matrix, in this process."""
    from persist.options import Options
    from persist.service import Service, Settings

    return Service(np.eye(3), Settings(**settings), options=Options("cpu"))


def assert_round_trip(address, particle_count=10, **client_args):
    with Consumer(address, **client_args) as consumer, Producer(address, **client_args) as producer:
        producer.push(make_particles(0, particle_count))
        assert_sequential_blocks(receive_blocks(consumer, particle_count))
