"""Starts and stops a cluster."""

import contextlib
import dataclasses
import importlib.util
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import zmq
from numpy.typing import ArrayLike

from persist.array_types import Array
from persist.cluster import local_ray
from persist.cluster.directory_actor import DirectorySpec
from persist.cluster.keys import ClientKeyPaths, ClusterKeys
from persist.cluster.placement import ClusterConfig, derive_shard_settings, validate_shard_count
from persist.cluster.ray_driver import connect_to_ray, get_shard_name, is_ray_listening
from persist.cluster.shard_actor import ShardSpec
from persist.cluster.state import ClusterRecord, StateDirectory
from persist.data.matrices import (
    attach_time_unit,
    compute_bank_version,
    get_bank_time_unit,
    validate_matrices,
)
from persist.data.particles import parse_stream_dtype
from persist.errors import Error, InputError, Unreachable, format_install_hint
from persist.protocol.address import get_ipc_path, is_local
from persist.service import Settings
from persist.service.transports.zeromq.listeners import Listeners


@dataclass(frozen=True)
class RunningCluster:
    address: str
    shard_stats: list[dict[str, Any]]
    client_keys: ClientKeyPaths | None  # None if clients need not pass keys


def start_cluster(
    bank: ArrayLike, config: ClusterConfig, raise_if_cancelled: Callable[[], None] = lambda: None
) -> RunningCluster:
    """Returns once every shard is ready. After any exception, nothing is left running."""
    _require_ray()
    matrices = validate_matrices(bank, parse_stream_dtype(config.dtype))
    matrices = attach_time_unit(matrices, get_bank_time_unit(bank))
    validate_shard_count(config.shard_count, len(matrices))
    state = StateDirectory(config.settings.address)
    config = dataclasses.replace(config, settings=dataclasses.replace(config.settings, address=state.address))
    if state.address.endswith((":*", ":0")) and not get_ipc_path(state.address):
        raise InputError(f"the address {state.address} needs a fixed port, because clients reconnect to it")
    if config.key_directory and config.settings.insecure:
        raise InputError("--keys and --insecure contradict each other; give one")

    with state.acquire_lock(), contextlib.ExitStack() as rollback:
        _require_no_running_cluster(state)
        state.remove_run_directory()  # left by a reboot or a crash
        keys = _prepare_keys(state, config)
        _probe_address(keys.apply_to_settings(config.settings) if keys else config.settings)
        if config.ray_address and not is_ray_listening(config.ray_address):
            raise Unreachable(f"no Ray listens at {config.ray_address}; start one, or omit --ray-address")
        # Over ipc, the directory tells clients where the keys are.
        explicit_keys = None if get_ipc_path(state.address) else keys
        record = ClusterRecord(
            namespace=f"persist-{secrets.token_hex(8)}",
            shards=0,
            drain=config.settings.drain,
            keys=str(explicit_keys.directory) if explicit_keys else "",
            ray_address=config.ray_address or "",
        )
        rollback.callback(state.remove_run_directory)
        state.save_record(record)
        if not config.ray_address:
            node = local_ray.LocalRayNode(state.run_directory)
            rollback.callback(local_ray.kill_node, node.leader)
            record.ray_process = node.leader
            state.save_record(record)
            record.ray_address = node.wait_for_address(raise_if_cancelled)
        shard_stats = _start_actors(state, record, config, matrices, keys, raise_if_cancelled)
        rollback.pop_all()
    return RunningCluster(state.address, shard_stats, explicit_keys.client_paths if explicit_keys else None)


def stop_cluster(
    address: str | None, should_skip_drain: Callable[[], bool] = lambda: False
) -> list[int | None]:
    """Drain the shards, and stop everything that `start_cluster` started.

    Returns each shard's count of undelivered particles, or None for a shard that did not answer.
    """
    _require_ray()
    state = StateDirectory(address)
    with state.acquire_lock():
        if (record := state.load_record()) is None:
            raise InputError(
                f"this user has started no cluster at {state.address} on this machine; "
                "give the --address that `persist cluster up` had"
            )
        undelivered_counts: list[int | None] = [None] * record.shards
        try:
            if record.shards and not _is_local_ray_dead(record) and is_ray_listening(record.ray_address):
                with connect_to_ray(record, state.run_directory) as driver:
                    undelivered_counts = driver.drain_and_stop(should_skip_drain)
                    driver.remove_cluster()
        except Unreachable:
            if not record.ray_process:  # the shards may still be running, so keep the record for a retry
                raise
        finally:
            if record.ray_process:
                local_ray.kill_node(record.ray_process)
        state.remove_run_directory()
    return undelivered_counts


def find_client_keys(address: str | None) -> ClientKeyPaths | None:
    """Returns the keys that clients must pass, if this user started the cluster on this machine.

    Raises `Unreachable` if the saved state shows that no cluster runs at `address`.
    """
    state = StateDirectory(address)
    record = state.load_record()
    if record is None:
        socket_path = get_ipc_path(state.address)
        if socket_path and not socket_path.exists():
            raise Unreachable(
                f"no cluster at {state.address}; start one with `persist cluster up`, or check the address"
            )
        return None
    if _is_local_ray_dead(record):
        raise Unreachable(
            f"the cluster at {state.address} has ended with its Ray, whose logs are in {state.run_directory}; "
            "start it again with `persist cluster up`"
        )
    return ClusterKeys(Path(record.keys)).client_paths if record.keys else None


def _require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise Error(f"a cluster needs Ray; {format_install_hint('cluster')}")


def _is_local_ray_dead(record: ClusterRecord) -> bool:
    """Always False for an external Ray, which may only be unreachable."""
    return record.ray_process is not None and not local_ray.list_node_pids(record.ray_process)


def _require_no_running_cluster(state: StateDirectory) -> None:
    record = state.load_record()
    if record is None:
        return
    is_running = not _is_local_ray_dead(record) if record.ray_process else record.shards > 0
    if is_running:
        raise InputError(
            f"a cluster is already up at {state.address}; "
            "stop it with `persist cluster down`, or choose another address"
        )


def _prepare_keys(state: StateDirectory, config: ClusterConfig) -> ClusterKeys | None:
    """An external Ray may gain nodes at any time, so its shards use keys even behind a local address."""
    is_single_machine = is_local(state.address) and not config.ray_address
    if config.settings.insecure or (is_single_machine and not config.key_directory):
        return None
    keys = ClusterKeys((config.key_directory or state.default_key_directory).absolute())
    keys.generate_missing_keys()
    return keys


def _probe_address(settings: Settings) -> None:
    """Bind as the directory will, so that a bad address or key is reported before Ray starts."""
    with Listeners(settings) as listeners:
        listeners.listen(zmq.ROUTER, settings.address)


def _start_actors(
    state: StateDirectory,
    record: ClusterRecord,
    config: ClusterConfig,
    bank: Array,
    keys: ClusterKeys | None,
    raise_if_cancelled: Callable[[], None],
) -> list[dict[str, Any]]:
    """Returns each shard's stats. After an exception, the actors have been removed."""
    with connect_to_ray(record, state.run_directory) as driver, contextlib.ExitStack() as rollback:
        rollback.callback(driver.remove_cluster)
        placement = driver.wait_for_placement(config, len(bank))
        record.shards = len(placement.matrix_ranges)
        state.save_record(record)
        is_ipc = get_ipc_path(state.address) is not None
        key_data = keys.read_service_keys() if keys else None
        shards = []
        for index, matrix_range in enumerate(placement.matrix_ranges):
            spec = ShardSpec(
                namespace=record.namespace,
                name=get_shard_name(index),
                dtype=bank.dtype.name,
                settings=derive_shard_settings(config.settings, index),
                options=placement.options,
                key_data=key_data,
                socket_directory=state.run_directory if is_ipc and record.ray_process else None,
                bank_time_unit=get_bank_time_unit(bank),
            )
            shard_bank = bank[matrix_range.start : matrix_range.stop]
            shards.append(driver.start_shard(spec, shard_bank, placement.resource))
        # Only this user can open an ipc socket, so there the directory needs no keys, and can name the key files.
        directory_spec = DirectorySpec(
            settings=config.settings,
            key_data=None if is_ipc else key_data,
            dtype=bank.dtype.name,
            bank_version=compute_bank_version(bank),
            matrix_ranges=placement.matrix_ranges,
            advertised_keys=keys.client_paths if keys and is_ipc else None,
        )
        directory = driver.start_directory(directory_spec, shards)
        shard_stats = driver.wait_until_ready(shards, directory, raise_if_cancelled)
        raise_if_cancelled()
        rollback.pop_all()
    return shard_stats
