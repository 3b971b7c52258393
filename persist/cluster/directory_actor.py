"""The Ray actor that listens at the cluster's address, and answers every message with the list of shards."""

import logging
from dataclasses import dataclass
from typing import Any

import zmq

from persist.cluster.keys import ClientKeyPaths, ServiceKeyData, write_temporary_keys
from persist.cluster.shard_actor import UNKNOWN_ENDPOINT
from persist.cluster.supervision import retry_failed_restart, start_critical_thread
from persist.protocol import codec, messages
from persist.service import Settings
from persist.service.transports.zeromq.listeners import Listeners

_LOGGER = logging.getLogger(__name__)

_POLL_TIMEOUT_MS = 100


@dataclass(frozen=True)
class DirectorySpec:
    settings: Settings
    key_data: ServiceKeyData | None  # for the directory's own socket
    dtype: str
    bank_version: str
    matrix_ranges: list[range]
    advertised_keys: ClientKeyPaths | None  # the files that a client needs for the shards


class DirectoryActor:
    """It gets all of its state from Ray, so a restart loses nothing. `cluster down` calls `stop` by name."""

    def __init__(self, spec: DirectorySpec, shard_actors: list[Any]) -> None:
        self._spec = spec
        self._shard_actors = shard_actors
        self._endpoints = [UNKNOWN_ENDPOINT] * len(shard_actors)
        self._is_stopped = False
        with retry_failed_restart(), write_temporary_keys(spec.settings, spec.key_data) as settings:
            self._listeners = Listeners(settings)
            self._socket, _ = self._listeners.listen(zmq.ROUTER, settings.address, rcvhwm=16, sndhwm=16)
        start_critical_thread(self._track_endpoints)
        self._request_thread = start_critical_thread(self._serve_requests)

    def has_all_endpoints(self) -> bool:
        return UNKNOWN_ENDPOINT not in self._endpoints

    def stop(self) -> None:
        self._is_stopped = True
        self._request_thread.join()

    def _track_endpoints(self) -> None:
        """Keep one call pending on each shard. It returns when that shard has restarted."""
        import ray

        indices_by_call = {self._request_new_endpoint(index): index for index in range(len(self._endpoints))}
        while indices_by_call:
            (call,), _ = ray.wait(list(indices_by_call))
            index = indices_by_call.pop(call)
            try:
                self._endpoints[index] = ray.get(call)
                indices_by_call[self._request_new_endpoint(index)] = index
            except ray.exceptions.RayError as error:
                _LOGGER.warning("shard %d will not be restarted: %s", index, error)

    def _request_new_endpoint(self, index: int) -> Any:
        return self._shard_actors[index].wait_for_new_endpoint.remote(self._endpoints[index])

    def _serve_requests(self) -> None:
        encoder = codec.Encoder()
        with self._listeners:
            while not self._is_stopped:
                if self._socket.poll(_POLL_TIMEOUT_MS):
                    routing_id, *_ = self._socket.recv_multipart()
                    self._socket.send_multipart([routing_id, encoder.encode(self._build_reply())])

    def _build_reply(self) -> messages.Shards:
        spec = self._spec
        shards = tuple(
            (matrix_range.start, matrix_range.stop, endpoint.address, endpoint.host_name)
            for matrix_range, endpoint in zip(spec.matrix_ranges, self._endpoints, strict=True)
        )
        key, service_key = map(str, spec.advertised_keys or ("", ""))
        return messages.Shards(spec.dtype, spec.bank_version, shards, key, service_key)
