"""The clients of release 0.1.0 work with the current service, and the current clients with its service.

The release comes from git, or from the unpacked copy that PERSIST_RELEASED_SOURCE names. A copy keeps its
compile cache between runs.
"""

import io
import os
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest

from .support import (
    BANK,
    CURRENT_SOURCE,
    PARTICLES,
    STARTUP_TIMEOUT_SECONDS,
    TIMEOUT_SECONDS,
    assert_array_identical,
    compute_projections,
)

pytestmark = pytest.mark.timeout(2 * STARTUP_TIMEOUT_SECONDS)

RELEASED_COMMIT = "4d62386"
SCENARIO_PATH = Path(__file__).with_name("client_scenario.py")

# These run only on the released source, whose internals are frozen. They change its shared-memory layout
# version, so that the versions differ whatever the current one is.
CHANGE_LAYOUT = "import runpy, sys, persist.lane; persist.lane.LAYOUT ^= 0x55555555; "
CHANGED_LAYOUT_COMMAND = ("-c", CHANGE_LAYOUT + "runpy.run_module('persist', run_name='__main__')")
CHANGED_LAYOUT_SCRIPT = ("-c", CHANGE_LAYOUT + "runpy.run_path(sys.argv.pop(1), run_name='__main__')")


@pytest.fixture(scope="module")
def released_source(tmp_path_factory):
    if source := os.environ.get("PERSIST_RELEASED_SOURCE"):
        return Path(source).resolve(strict=True)
    try:
        archive = subprocess.run(
            ["git", "archive", RELEASED_COMMIT, "persist", "clients", "service"],
            cwd=Path(__file__).parents[2],
            capture_output=True,
            check=True,
            timeout=TIMEOUT_SECONDS,
        )
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"git or commit {RELEASED_COMMIT} is absent, and PERSIST_RELEASED_SOURCE is not set")
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(directory, filter="data")
    return directory


@pytest.fixture
def released(create_workspace, released_source):
    return create_workspace(released_source)


def test_subprocesses_import_intended_version(workspace, released, released_source):
    """An installed copy must not shadow either source, or the tests would compare a version with itself."""
    program = "import persist.clients; print(persist.__file__, persist.clients.__file__, sep='\\n')"
    for path in released.run_python("-c", program).stdout.splitlines():
        assert Path(path).is_relative_to(released_source)
    for path in workspace.run_python("-c", program).stdout.splitlines():
        assert Path(path).is_relative_to(CURRENT_SOURCE)


@pytest.mark.parametrize("service_version", ["released", "current"])
def test_clients_of_other_version(workspace, released, service_version):
    server, client = (released, workspace) if service_version == "released" else (workspace, released)
    service = server.start_command("serve --transforms bank.npy")
    address = service.read_line().split()[2].rstrip(",")
    assert client.run_python(SCENARIO_PATH, address, "zmq").stdout.split() == ["zmq", "zmq"]
    client.run_python(SCENARIO_PATH, address, "auto")

    # Both versions must derive the same default address.
    client.environment["XDG_RUNTIME_DIR"] = server.environment["XDG_RUNTIME_DIR"]
    subscriber = client.start_command("subscribe -o out.npy")
    assert subscriber.read_line().startswith("connected")
    client.run_command("push particles.npy")
    assert "2 matrices, float64" in client.run_command("status").stdout
    assert service.stop_with_signal() == 0
    assert subscriber.wait_for_exit() == 0
    assert_array_identical(np.load(client.directory / "out.npy"), compute_projections(BANK, PARTICLES))


def test_current_clients_fall_back_to_zeromq_on_layout_mismatch(workspace, released):
    released.start_service(launcher=CHANGED_LAYOUT_COMMAND)
    assert workspace.run_python(SCENARIO_PATH, released.address, "auto").stdout.split() == ["zmq", "zmq"]


def test_released_clients_fall_back_to_zeromq_on_layout_mismatch(workspace, released):
    workspace.start_service()
    result = released.run_python(*CHANGED_LAYOUT_SCRIPT, SCENARIO_PATH, workspace.address, "auto")
    assert result.stdout.split() == ["zmq", "zmq"]
