"""A cluster that starts its own Ray, and what `up` rejects before it starts anything."""

import contextlib
import ipaddress
import os
import signal
import socket
import subprocess
import sys
import tomllib

import numpy as np
import psutil
import pytest

import persist
from persist.clients import Consumer, Producer
from persist.cluster import ClusterConfig, local_ray, process_sessions, start_cluster, stop_cluster
from persist.cluster.state import ClusterRecord
from tests.support.clusters import (
    ClusterHarness,
    find_free_port,
    find_listening_process,
    list_node_processes,
    list_sockets,
    requires_ray,
)
from tests.support.commands import get_error_line, wait_for_exit
from tests.support.gpu import get_gpu_skip_reason
from tests.support.oracle import make_particles, make_scaling_bank
from tests.support.other_user import STATUS_SCRIPT, requires_root, run_as_other_user
from tests.support.paths import REPOSITORY_ROOT
from tests.support.services import (
    assert_round_trip,
    assert_sequential_blocks,
    count_particles,
    has_exited,
    receive_blocks,
    wait_until,
)

pytestmark = [requires_ray, pytest.mark.slow]


@pytest.fixture(scope="module")
def cluster():
    """One shard on a local Ray. Its bank is too large to be passed inline in a Ray call."""
    with ClusterHarness(make_scaling_bank(5000)) as cluster:
        result = cluster.run_up("--shards", 1, "--drain", 0.1)
        assert (result.returncode, result.stderr) == (0, "")
        backend = "cpu" if get_gpu_skip_reason() else "gpu"
        assert (
            result.stdout
            == f"ready at {cluster.address}, 1 shard, backend {backend}, 5,000 matrices, float64\n"
        )
        yield cluster


@pytest.fixture
def stopped_cluster():
    with ClusterHarness(make_scaling_bank(2)) as cluster:
        yield cluster


def list_ray_processes(cluster):
    return list_node_processes(cluster.state.load_record().ray_process)


def is_loopback(endpoint):
    address = ipaddress.ip_address(endpoint.ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_ray_uses_only_loopback(cluster):
    processes = list_ray_processes(cluster)
    supervisor = psutil.Process(cluster.state.load_record().ray_process.pid)
    assert set(supervisor.children(recursive=True)) <= set(processes)
    connections = [connection for process in processes for connection in list_sockets(process)]
    assert sum(connection.status == "LISTEN" for connection in connections) >= 5
    endpoints = [end for connection in connections for end in (connection.laddr, connection.raddr) if end]
    assert [endpoint for endpoint in endpoints if not is_loopback(endpoint)] == []
    # dashboard.py is the process that reports usage, and queries cloud metadata addresses.
    assert not any("dashboard.py" in argument for process in processes for argument in process.cmdline())
    assert supervisor.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
    assert {process.nice() for process in processes} == {psutil.Process().nice()}


def test_ray_rejects_driver_with_wrong_token(cluster):
    script = f"import ray; ray.init({cluster.state.load_record().ray_address!r})"
    environment = {
        **os.environ,
        **local_ray.LOOPBACK_ENVIRONMENT,
        **local_ray.NO_USAGE_STATS_ENVIRONMENT,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": "0" * 64,
    }
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, timeout=60)
    assert result.returncode != 0
    assert b"AuthenticationError" in result.stderr
    for path in cluster.state.run_directory, cluster.state.run_directory / "token":
        assert path.stat().st_mode & 0o077 == 0


@requires_root
def test_keyless_loopback_cluster_refuses_other_user():
    with ClusterHarness(make_scaling_bank(2), f"tcp://127.0.0.1:{find_free_port()}") as cluster:
        assert cluster.run_up("--shards", 1, "--drain", 0.1).returncode == 0
        shard_address = cluster.get_shard_address(0)
        assert shard_address.startswith("tcp://")
        for address in cluster.address, shard_address:
            assert run_as_other_user(STATUS_SCRIPT, address).startswith("Refused")
        assert_round_trip(cluster.address)


def test_second_up_is_refused(cluster):
    result = cluster.run_up()
    assert result.returncode == 1
    assert get_error_line(result).startswith("error: a cluster is already up at ")
    assert cluster.get_status()["shards"][0]["answers"]


def test_clients_of_single_shard_follow_its_restart(cluster):
    with (
        cluster.connect_consumer() as shm_consumer,
        cluster.connect_consumer(transport="zmq") as zmq_consumer,
        cluster.connect_producer() as producer,
    ):
        assert (type(shm_consumer), type(producer)) == (Consumer, Producer)
        assert (shm_consumer.transport, producer.transport) == ("shm", "shm")
        assert shm_consumer.address == cluster.address
        producer.push(make_particles(0, 50))
        blocks_by_consumer = {
            consumer: receive_blocks(consumer, 3, limit=3) for consumer in (shm_consumer, zmq_consumer)
        }
        find_listening_process(list_ray_processes(cluster), cluster.get_shard_address(0)).kill()
        producer.push(make_particles(50, 50), timeout=60)
        producer.flush(timeout=60)

        def poll_until_complete():
            for consumer, blocks in blocks_by_consumer.items():
                with contextlib.suppress(TimeoutError):
                    blocks.append(consumer.receive(0.02))
            return all(count_particles(blocks) == 100 for blocks in blocks_by_consumer.values())

        wait_until(poll_until_complete, 30)
        for blocks in blocks_by_consumer.values():
            assert_sequential_blocks(blocks)
        with pytest.raises(persist.Refused, match="a cluster keeps its bank"):
            producer.set_bank(make_scaling_bank(2))


def test_down_reports_undelivered_particles_and_stops_ray(cluster):
    with cluster.connect_producer() as producer:
        producer.push(make_particles(0, 9))
    processes = list_ray_processes(cluster)
    cluster.environment["TMPDIR"] = str(cluster.directory)  # as in another shell
    result = cluster.run_command("cluster", "down")
    assert (result.returncode, result.stdout, result.stderr) == (
        0,
        "stopped with 9 particles undelivered\n",
        "",
    )
    assert all(map(has_exited, processes))
    assert cluster.state.load_record() is None
    assert not (cluster.directory / "socket").exists()
    with pytest.raises(persist.InputError, match="started no cluster"):
        stop_cluster(cluster.address)
    assert not cluster.state.path.exists()


def test_status_distinguishes_missing_cluster_from_dead_ray(stopped_cluster):
    assert "start one with `persist cluster up`" in stopped_cluster.run_command("cluster", "status").stderr
    state = stopped_cluster.state
    impossible_process = process_sessions.ProcessIdentity(pid=2**22 + 1, start_time=0)  # above PID_MAX_LIMIT
    with state.acquire_lock():
        with pytest.raises(persist.InputError, match="starting or stopping"):
            stop_cluster(stopped_cluster.address)
        state.save_record(ClusterRecord("namespace", shards=2, drain=0, ray_process=impossible_process))
    assert "has ended with its Ray" in stopped_cluster.run_command("cluster", "status").stderr
    assert stop_cluster(stopped_cluster.address) == [None, None]
    assert not state.path.exists()


def test_sigint_during_up_leaves_nothing_running(stopped_cluster):
    up = stopped_cluster.start_command("cluster", "up", "--transforms", "bank.npy")
    wait_until(lambda: (record := stopped_cluster.state.load_record()) and record.shards, 60)
    processes = list_ray_processes(stopped_cluster)
    up.send_signal(signal.SIGINT)
    assert wait_for_exit(up, 130) == ("", "interrupted by SIGINT\n")
    assert processes
    assert all(map(has_exited, processes))
    assert stopped_cluster.state.load_record() is None


@pytest.mark.parametrize(
    ("flag", "value", "expected_text"),
    [
        ("--shards", "3", "3 shards cannot share 2 matrices"),
        ("--ray-address", "127.0.0.1:{port}", "no Ray listens at"),
        ("--ray-address", "ray://127.0.0.1:{port}", "is not a Ray address"),
        ("--ray-address", "127.0..1:{port}", "is not a Ray address"),
        ("--ray-address", "127.0.0.1:\N{SUPERSCRIPT TWO}", "is not a Ray address"),
    ],
)
def test_invalid_option_starts_nothing(stopped_cluster, flag, value, expected_text):
    with socket.socket() as reserved_socket:  # bound but not listening, so connections are refused
        reserved_socket.bind(("127.0.0.1", 0))
        result = stopped_cluster.run_up(flag, value.format(port=reserved_socket.getsockname()[1]))
    assert result.returncode == 1
    assert expected_text in get_error_line(result)
    assert stopped_cluster.state.load_record() is None


def test_ray_is_optional_dependency(monkeypatch, private_default_address):
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    assert not any(requirement.startswith("ray") for requirement in project["dependencies"])
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(persist.Error, match="install the cluster extra"):
        start_cluster(np.eye(3), ClusterConfig())
