"""Fixtures that several test packages share."""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

from persist.protocol.address import get_default_address
from tests.support.commands import BANK, CAPTURE_OUTPUT, PERSIST_COMMAND, make_sensor_events
from tests.support.gpu import get_gpu_skip_reason
from tests.support.services import ServiceManager

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A developer's own variables would reach every command that the tests run.
for _name in set(os.environ) - {
    "PERSIST_RECORDINGS",
    "PERSIST_RELEASED_SOURCE",
    "PERSIST_REQUIRE_GPU",
    "PERSIST_TEST_BACKEND",
}:
    if _name.startswith("PERSIST_"):
        del os.environ[_name]


@pytest.fixture
def gpu():
    """Skips without a GPU, unless PERSIST_REQUIRE_GPU is set, which makes that a failure."""
    if reason := get_gpu_skip_reason():
        assert not os.environ.get("PERSIST_REQUIRE_GPU"), reason
        pytest.skip(reason)


@pytest.fixture(params=["cpu", "gpu", "launch", "hybrid"])
def backend(request):
    if request.param != "cpu":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture(params=["cpu", "cpu through the ring", "gpu", "launch", "hybrid"])
def execution_path(request, monkeypatch):
    """A backend. The CPU is also made to take the GPU's way through the engine, which else only a GPU tests."""
    if request.param == "cpu through the ring":
        monkeypatch.setattr("persist.compute.backends.cpu.EMULATED_BACKEND", "gpu")
    elif request.param != "cpu":
        request.getfixturevalue("gpu")
    return request.param.split()[0]


@pytest.fixture(params=["float64", "float32"])
def dtype(request):
    return request.param


@pytest.fixture(params=["zmq", "shm"])
def transport(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.fixture
def recordings():
    directory = os.environ.get("PERSIST_RECORDINGS")
    if not directory:
        pytest.skip("PERSIST_RECORDINGS is not set to the directory of real recordings")
    return Path(directory)


@pytest.fixture
def serve():
    """Starts `persist serve` processes, and kills them after the test."""
    with ServiceManager() as services:
        yield services.start


@pytest.fixture
def private_default_address(monkeypatch):
    """Returns the default address, moved to a temporary directory, away from the developer's own service."""
    with tempfile.TemporaryDirectory(prefix="persist-") as directory:  # tmp_path can be too long for a socket
        monkeypatch.setenv("XDG_RUNTIME_DIR", directory)
        yield get_default_address()


@pytest.fixture
def working_directory(tmp_path, monkeypatch, private_default_address):
    """A current directory with bank.npy (`BANK`) and in.npy (5,000 events)."""
    monkeypatch.chdir(tmp_path)
    np.save("bank.npy", BANK)
    np.save("in.npy", make_sensor_events(5000))
    return tmp_path


@pytest.fixture
def start_command():
    """Starts `persist` commands with captured output, and kills them after the test."""
    processes = []

    def start_command(*arguments, **options):
        process = subprocess.Popen([*PERSIST_COMMAND, *map(str, arguments)], **CAPTURE_OUTPUT, **options)
        processes.append(process)
        return process

    yield start_command
    for process in processes:
        process.kill()
        process.communicate()


def pytest_collection_modifyitems(items):
    """Mark every test that needs a GPU, so that `-m gpu` selects them."""
    for item in items:
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        backend = parameters.get("backend", parameters.get("execution_path"))
        if "gpu" in item.fixturenames or backend in ("gpu", "launch", "hybrid"):
            item.add_marker("gpu")
