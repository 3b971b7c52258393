"""Every call that `cluster up` and `cluster down` make to Ray. The actors are detached, and outlive both."""

import contextlib
import io
import logging
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from persist.array_types import Array
from persist.cluster import local_ray, ray_internals
from persist.cluster.directory_actor import DirectoryActor, DirectorySpec
from persist.cluster.placement import ClusterConfig, Placement, ResourceName, compute_placement
from persist.cluster.shard_actor import ShardActor, ShardSpec
from persist.cluster.state import ClusterRecord
from persist.errors import Error, InputError, Unreachable
from persist.protocol.address import is_local, split_port

_CONNECT_TIMEOUT_SECONDS = 5
_RESOURCE_TIMEOUT_SECONDS = 2  # Ray updates its count of free resources with a delay
_START_TIMEOUT_SECONDS = 300  # allows for a first compilation on a slow machine
_DRAIN_MARGIN_SECONDS = 1
_SHARD_STOP_TIMEOUT_SECONDS = 5
_DIRECTORY_STOP_TIMEOUT_SECONDS = 1
_POLL_INTERVAL_SECONDS = 0.1

_DIRECTORY_NAME = "directory"

type ActorHandle = Any
type ObjectRef = Any


def get_shard_name(index: int) -> str:
    return f"shard-{index}"


def is_ray_listening(ray_address: str) -> bool:
    """Probes with a TCP connection, because `ray.init` would retry for minutes."""
    endpoint = split_port(ray_address)
    if endpoint is None:
        raise InputError(f"{ray_address!r} is not a Ray address; give the head's HOST:PORT")
    try:
        socket.create_connection(endpoint, _CONNECT_TIMEOUT_SECONDS).close()
    except ConnectionRefusedError:
        return False
    except OSError as error:
        raise Unreachable(f"cannot reach Ray at {ray_address}: {error.strerror or error}") from None
    return True


@contextlib.contextmanager
def connect_to_ray(record: ClusterRecord, run_directory: Path) -> Iterator["RayDriver"]:
    """Ray reads its environment variables once, so one process can connect to only one Ray."""
    if record.ray_process:
        os.environ.update(local_ray.create_ray_environment(run_directory))
    elif is_local(f"tcp://{record.ray_address}"):
        os.environ.update(local_ray.LOOPBACK_ENVIRONMENT)
    os.environ.update(local_ray.NO_USAGE_STATS_ENVIRONMENT)
    import ray

    sigterm_handler = signal.getsignal(signal.SIGTERM)
    # Ray prints a traceback for every failure. The exceptions raised here report it in one line.
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        try:
            ray.init(
                record.ray_address,
                namespace=record.namespace,
                log_to_driver=False,
                logging_level=logging.CRITICAL,
            )
        except (ray.exceptions.RayError, ConnectionError, RuntimeError, ValueError) as error:
            raise Unreachable(f"cannot join Ray at {record.ray_address}: {_summarize_error(error)}") from None
        finally:
            signal.signal(signal.SIGTERM, sigterm_handler)  # Ray's handler would exit without cleaning up
        try:
            yield RayDriver(ray, record)
        finally:
            ray.shutdown()


class RayDriver:
    """Manages the actors of the cluster that `record` describes."""

    def __init__(self, ray: Any, record: ClusterRecord) -> None:
        self._ray = ray
        self._record = record

    def wait_for_placement(self, config: ClusterConfig, matrix_count: int) -> Placement:
        deadline = time.monotonic() + _RESOURCE_TIMEOUT_SECONDS
        while True:
            total_resources = self._ray.cluster_resources()
            try:
                return compute_placement(
                    config, matrix_count, total_resources, self._ray.available_resources()
                )
            except InputError:
                # This raises at once if the shards would not fit even on an idle Ray.
                compute_placement(config, matrix_count, total_resources, total_resources)
                if time.monotonic() > deadline:
                    raise
            time.sleep(_POLL_INTERVAL_SECONDS)

    def start_shard(self, spec: ShardSpec, bank: Array, resource: ResourceName) -> ActorHandle:
        ray_internals.put_value(spec.namespace, spec.name, bank.tobytes())
        resources = {"num_cpus": 1, "num_gpus": 0} if resource == "CPU" else {"num_cpus": 0, "num_gpus": 1}
        actor_class = self._configure_actor(ShardActor, spec.name, scheduling_strategy="SPREAD", **resources)
        return actor_class.remote(spec)

    def start_directory(self, spec: DirectorySpec, shard_actors: list[ActorHandle]) -> ActorHandle:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # The cluster's address belongs to this machine, so the directory can run on no other node.
        strategy = NodeAffinitySchedulingStrategy(self._ray.get_runtime_context().get_node_id(), soft=False)
        actor_class = self._configure_actor(
            DirectoryActor, _DIRECTORY_NAME, scheduling_strategy=strategy, num_cpus=0
        )
        return actor_class.remote(spec, shard_actors)

    def wait_until_ready(
        self, shard_actors: list[ActorHandle], directory: ActorHandle, raise_if_cancelled: Callable[[], None]
    ) -> list[dict[str, Any]]:
        """Returns each shard's stats, once the directory knows every shard's address."""
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        calls = {
            f"shard {index}": shard.get_startup_stats.remote() for index, shard in enumerate(shard_actors)
        }
        while True:
            calls["the directory"] = directory.has_all_endpoints.remote()
            *shard_stats, has_all_endpoints = self._wait_for_startup_calls(
                calls, deadline, raise_if_cancelled
            )
            if has_all_endpoints:
                return shard_stats
            time.sleep(0.01)

    def drain_and_stop(self, should_skip_drain: Callable[[], bool]) -> list[int | None]:
        """Returns each shard's count of undelivered particles, or None for a shard that did not answer."""
        shards = self._find_actors(self._list_shard_names())
        drain_timeout = self._record.drain + _DRAIN_MARGIN_SECONDS
        self._collect_results([shard.drain.remote() for shard in shards], drain_timeout, should_skip_drain)
        undelivered_counts = self._collect_results(
            [shard.stop.remote() for shard in shards], _SHARD_STOP_TIMEOUT_SECONDS
        )
        directory_calls = [directory.stop.remote() for directory in self._find_actors([_DIRECTORY_NAME])]
        self._collect_results(directory_calls, _DIRECTORY_STOP_TIMEOUT_SECONDS)
        return undelivered_counts + [None] * (self._record.shards - len(shards))

    def remove_cluster(self) -> None:
        """Kill the actors, and delete their banks."""
        for actor in self._find_actors([_DIRECTORY_NAME, *self._list_shard_names()]):
            self._ray.kill(actor)
        for name in self._list_shard_names():
            ray_internals.delete_value(self._record.namespace, name)

    def _configure_actor(self, actor_class: type, name: str, **options: Any) -> Any:
        restartable_class = self._ray.remote(max_restarts=-1, max_task_retries=-1)(actor_class)
        return restartable_class.options(name=name, lifetime="detached", **options)

    def _list_shard_names(self) -> list[str]:
        return list(map(get_shard_name, range(self._record.shards)))

    def _find_actors(self, names: Sequence[str]) -> list[ActorHandle]:
        actors = []
        for name in names:
            with contextlib.suppress(ValueError):  # it was never started, or is permanently dead
                actors.append(self._ray.get_actor(name))
        return actors

    def _wait_for_startup_calls(
        self, calls_by_label: dict[str, ObjectRef], deadline: float, raise_if_cancelled: Callable[[], None]
    ) -> list[Any]:
        """Returns the results in order. Raises at the first failure, and names the actor by its label."""
        pending_labels = {call: label for label, call in calls_by_label.items()}
        while pending_labels:
            raise_if_cancelled()
            if time.monotonic() > deadline:
                labels = ", ".join(pending_labels.values())
                raise Error(f"Ray has not started {labels} in {_START_TIMEOUT_SECONDS} s; see its logs")
            finished_calls, _ = self._ray.wait(list(pending_labels), timeout=_POLL_INTERVAL_SECONDS)
            for call in finished_calls:
                label = pending_labels.pop(call)
                try:
                    self._ray.get(call)
                except self._ray.exceptions.RayError as error:
                    raise Error(f"{label} could not start: {_summarize_error(error)}") from None
        return list(self._ray.get(list(calls_by_label.values())))

    def _collect_results(
        self, calls: list[ObjectRef], timeout: float, should_stop_waiting: Callable[[], bool] = lambda: False
    ) -> list[Any]:
        """Returns the results in order, with None for a call that failed or did not finish."""
        deadline = time.monotonic() + timeout
        pending_calls = calls
        while pending_calls and time.monotonic() < deadline and not should_stop_waiting():
            _, pending_calls = self._ray.wait(calls, num_returns=len(calls), timeout=_POLL_INTERVAL_SECONDS)
        results = [None] * len(calls)
        for index, call in enumerate(calls):
            with contextlib.suppress(self._ray.exceptions.RayError):
                results[index] = self._ray.get(call, timeout=0)
        return results


def _summarize_error(error: BaseException) -> str:
    """Returns a Ray error as one line. Of a traceback, that is the last line, without persist's class name."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    if not any(line.startswith("File ") for line in lines):
        return " ".join(lines)
    return lines[-1].partition(": ")[2] if lines[-1].startswith("persist.") else lines[-1]
