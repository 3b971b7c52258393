"""Real clusters, started with the `persist` command, and a real Ray with two nodes to run them on."""

import contextlib
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest

from persist import clients
from persist.cluster import StateDirectory, local_ray
from tests.support.commands import CAPTURE_OUTPUT, PERSIST_COMMAND, run_command

requires_ray = pytest.mark.skipif(
    not importlib.util.find_spec("ray"), reason="the cluster extra is not installed"
)

# Ray then declares a killed node dead after about one second, instead of twenty.
FAST_HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 200,
    "health_check_failure_threshold": 3,
}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def list_node_processes(leader):
    processes = []
    for pid in local_ray.list_node_pids(leader):
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(pid))
    return processes


def list_sockets(process, kind="inet"):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.net_connections(kind)
    return []


def is_listening_at(process, address):
    if address.startswith("ipc://"):
        return any(f"ipc://{connection.laddr}" == address for connection in list_sockets(process, "unix"))
    return any(
        connection.status == "LISTEN" and address.endswith(f":{connection.laddr.port}")
        for connection in list_sockets(process)
    )


def find_listening_process(processes, address):
    for process in processes:
        if is_listening_at(process, address):
            return process
    raise LookupError(f"no process listens at {address}")


class ClusterHarness:
    """Runs commands for one cluster address, with no `ray` executable on PATH and a TMPDIR that Ray cannot use."""

    def __init__(self, bank, address=None, environment=None):
        self._root = tempfile.TemporaryDirectory(prefix="persist-")  # tmp_path can be too long for a socket
        self.directory = Path(self._root.name)
        self.address = address or f"ipc://{self.directory}/socket"
        self.state = StateDirectory(self.address)
        unusable_directory = self.directory / ('a "long" name\'s' * 8)
        unusable_directory.mkdir()
        self.environment = {
            **os.environ,
            "TMPDIR": str(unusable_directory),
            "PATH": os.defpath,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            **(environment or {}),
        }
        self.key_args = {}  # `key` and `service_key`, for the clients
        np.save(self.directory / "bank.npy", bank)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self.state.load_record():
            self.run_command("cluster", "down")
        shutil.rmtree(self.state.path, ignore_errors=True)  # the keys remain after `down`
        self._root.cleanup()

    def start_command(self, *arguments):
        command = [*PERSIST_COMMAND, *map(str, arguments), "--address", self.address]
        return subprocess.Popen(command, env=self.environment, cwd=self.directory, **CAPTURE_OUTPUT)

    def run_command(self, *arguments):
        arguments = (*arguments, "--address", self.address)
        return run_command(*arguments, env=self.environment, cwd=self.directory)

    def run_up(self, *flags):
        return self.run_command("cluster", "up", "--transforms", "bank.npy", *flags)

    def connect_consumer(self, **options):
        return clients.Consumer(self.address, **self.key_args, **options)

    def connect_producer(self, **options):
        return clients.Producer(self.address, **self.key_args, **options)

    def get_status(self):
        return clients.status(self.address, **self.key_args)

    def get_shard_address(self, index):
        return self.get_status()["shards"][index]["address"]


class TwoNodeRay:
    """A head with two CPUs and a worker node with one, so the head can take over the worker's shard."""

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._cleanup = stack
            self._directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="persist-")))
            head = self._start_node(num_cpus=2, _system_config=FAST_HEALTH_CHECKS)
            self.address = head.wait_for_address()
            worker = self._start_node(num_cpus=1, gcs_address=self.address)
            worker.wait_for_address()
            self.head_leader = head.leader
            self.worker_leader = worker.leader
            self.environment = local_ray.create_ray_environment(self._directory)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._cleanup.close()

    def list_processes(self):
        return list_node_processes(self.head_leader) + list_node_processes(self.worker_leader)

    def find_listening_process(self, address):
        return find_listening_process(self.list_processes(), address)

    def _start_node(self, **ray_parameters):
        node = local_ray.LocalRayNode(self._directory, num_gpus=0, **ray_parameters)
        self._cleanup.callback(node.supervisor.wait, 10)
        self._cleanup.callback(local_ray.kill_node, node.leader)
        return node
