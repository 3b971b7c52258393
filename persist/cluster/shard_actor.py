"""The Ray actor that runs one shard's service in a thread. No particle passes through Ray."""

import asyncio
import dataclasses
import gc
import logging
import secrets
import socket
import time
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from persist.cluster import ray_internals
from persist.cluster.keys import ServiceKeyData, write_temporary_keys
from persist.cluster.supervision import retry_failed_restart, start_critical_thread
from persist.data.matrices import attach_time_unit
from persist.options import Options
from persist.protocol.address import is_local, join_port, validate_address
from persist.service import Settings

if TYPE_CHECKING:
    from persist.service import Service


class ShardEndpoint(NamedTuple):
    address: str
    host_name: str


UNKNOWN_ENDPOINT = ShardEndpoint("", "")


@dataclass(frozen=True)
class ShardSpec:
    """The bank is in Ray's key-value store, because a large argument is lost when `cluster up` exits."""

    namespace: str
    name: str  # of the actor, and the key of its bank
    dtype: str
    settings: Settings  # with the cluster's address
    options: Options
    key_data: ServiceKeyData | None
    socket_directory: Path | None  # for ipc sockets; None if shards may run on other machines
    bank_time_unit: str | None = None


class ShardActor:
    """`cluster down` calls `drain` and `stop` by name, also on the actors of an earlier release."""

    def __init__(self, spec: ShardSpec) -> None:
        logger = logging.getLogger("persist")
        logger.addHandler(logging.StreamHandler())  # Ray saves a worker's stderr
        logger.setLevel(logging.INFO)
        self._drain_seconds = spec.settings.drain
        self._undelivered_count = 0
        service_future: Future[Service] = Future()
        self._thread = start_critical_thread(lambda: self._run_service(spec, service_future))
        with retry_failed_restart():
            self._service = service_future.result()

    async def get_startup_stats(self) -> dict[str, Any]:
        return self._startup_stats

    async def wait_for_new_endpoint(self, known_endpoint: ShardEndpoint) -> ShardEndpoint:
        """Never returns while `known_endpoint` is current. Ray retries a pending call on the restarted actor."""
        endpoint = ShardEndpoint(self._service.address, socket.gethostname())
        if endpoint == known_endpoint:
            await asyncio.Event().wait()
        return endpoint

    async def drain(self) -> None:
        """Deliver the stored particles without stopping: a consumer needs every shard until all have drained."""
        self._service.start_drain()
        deadline = time.monotonic() + self._drain_seconds
        while not self._service.is_drained and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    async def stop(self) -> int:
        """Returns the number of undelivered particles."""
        self._service.stop()
        await asyncio.to_thread(self._thread.join)
        return self._undelivered_count

    def _run_service(self, spec: ShardSpec, service_future: "Future[Service]") -> None:
        """One thread both creates and runs the service, because a CUDA context belongs to a thread."""
        try:
            service = _create_service(spec)
        except Exception as error:
            service_future.set_exception(error)
            return
        with service:
            self._startup_stats = service.stats() | {"metrics": service.metrics, "host": socket.gethostname()}
            gc.freeze()  # Ray triggers full collections, which would scan all of numba's objects
            service_future.set_result(service)
            self._undelivered_count = service.run()


def _create_service(spec: ShardSpec) -> "Service":
    from persist.service import Service

    bank = np.frombuffer(ray_internals.get_value(spec.namespace, spec.name), spec.dtype).reshape(-1, 3, 3)
    settings = dataclasses.replace(spec.settings, address=_choose_address(spec), shard=True, drain=0)
    with write_temporary_keys(settings, spec.key_data) as settings_with_keys:
        return Service(
            attach_time_unit(bank, spec.bank_time_unit), settings_with_keys, spec.dtype, spec.options
        )


def _choose_address(spec: ShardSpec) -> str:
    """Returns a new address for each start, so that a killed shard's socket cannot block it."""
    import ray

    if spec.socket_directory:
        return f"ipc://{spec.socket_directory}/{spec.name}-{secrets.token_hex(4)}"
    node_address = f"tcp://{join_port(ray.util.get_node_ip_address(), '*')}"
    cluster_address = validate_address(spec.settings.address)
    if is_local(node_address) and not is_local(cluster_address):
        # A local Ray is on loopback, but remote clients must reach the shard as they reach the directory.
        return f"{cluster_address.rpartition(':')[0]}:*"
    return node_address
