"""Starts and stops a private Ray on loopback."""

import json
import os
import secrets
import select
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from persist.cluster import node_supervisor
from persist.cluster.process_sessions import (
    ProcessIdentity,
    get_process_identity,
    kill_session,
    list_session_pids,
)
from persist.errors import Error

_START_TIMEOUT_SECONDS = 120

# Despite its name, this applies on Linux too. Without it, Ray replaces 127.0.0.1 with the host's address.
LOOPBACK_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
NO_USAGE_STATS_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0"}


def create_ray_environment(run_directory: Path) -> dict[str, str]:
    """Returns the variables for the Ray in `run_directory` and for its drivers.

    It creates the authentication token if that is missing. Without one, any local user could run code in Ray.
    """
    token_path = run_directory / "token"
    if not token_path.exists():
        token_path.touch(0o600)
        token_path.write_text(secrets.token_hex(32))
    return {
        **LOOPBACK_ENVIRONMENT,
        **NO_USAGE_STATS_ENVIRONMENT,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": "",
        "RAY_AUTH_TOKEN_PATH": str(token_path),
        "RAY_worker_niceness": "0",
    }


class LocalRayNode:
    """Starts a node that outlives this process. `ray_parameters` go to `ray_internals.start_node`."""

    def __init__(self, run_directory: Path, **ray_parameters: Any) -> None:
        self._log_path = run_directory / "ray.log"
        environment = {
            **os.environ,
            **create_ray_environment(run_directory),
            "RAY_TMPDIR": str(run_directory),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        with self._log_path.open("a") as log_file:
            self.supervisor = subprocess.Popen(
                [sys.executable, "-P", node_supervisor.__file__, json.dumps(ray_parameters)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log_file,
                cwd=run_directory,
                env=environment,
                start_new_session=True,
            )
        leader = get_process_identity(self.supervisor.pid)
        assert leader is not None  # a child keeps its pid until it is reaped
        self.leader = leader

    def wait_for_address(self, raise_if_cancelled: Callable[[], None] = lambda: None) -> str:
        """Returns the head's HOST:PORT once the node has started."""
        assert self.supervisor.stdout is not None
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        with self.supervisor.stdout as pipe:
            while time.monotonic() < deadline:
                raise_if_cancelled()
                if select.select([pipe], [], [], 0.1)[0]:
                    if address := pipe.readline().decode().strip():
                        return address
                    break
        log_lines = self._log_path.read_text(errors="replace").strip().splitlines()
        cause = log_lines[-1] if log_lines else f"no address and no log within {_START_TIMEOUT_SECONDS} s"
        raise Error(f"the local Ray did not start: {cause}")


def list_node_pids(leader: ProcessIdentity) -> list[int]:
    """Returns nothing once `leader` is gone: its session id may be reused, and its processes exit by themselves."""
    return list_session_pids(leader.pid) if get_process_identity(leader.pid) == leader else []


def kill_node(leader: ProcessIdentity) -> None:
    """A node holds no state worth saving once its shards have stopped."""
    if list_node_pids(leader):
        kill_session(leader.pid)
