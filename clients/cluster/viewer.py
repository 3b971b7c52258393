"""A viewer of several shards.

Shards would each skip to a different position, and so rarely offer the same particles. Instead, the viewer
receives the particles themselves from one shard, and asks every selected shard to project those.
"""

import math

import numpy as np

from persist.clients.block import Block
from persist.clients.cluster.directory import Directory
from persist.clients.cluster.partition import PartialResult, Partition, join_columns, partition_selection
from persist.clients.cluster.rpc import MAX_REQUEST_PARTICLES, ShardRpcClient
from persist.clients.connection.consumer import ConsumerConnection
from persist.clients.session.base import TransportName
from persist.clients.session.consumer import ConsumerSession, Subscription
from persist.clients.waiting import Steps, Wait, get_wait_seconds
from persist.errors import Refused
from persist.limits import MIB

MAX_REPLY_BYTES = MIB  # of one shard's projections for one request, unless a single particle has more
MAX_LAG_SECONDS = 0.1  # before the viewer skips to the newest particles that it has received
REQUEST_INTERVAL_SECONDS = 0.005  # for a viewer that cannot keep up, so that it slows no other client
REPLY_TIMEOUT_SECONDS = 1.0  # after which particles that a shard has not projected count as missed


class ClusterViewer:
    transport_name = "zmq"

    def __init__(
        self,
        directory: Directory,
        client_id: str,
        subscription: Subscription,
        requested_transport: TransportName,
    ) -> None:
        if requested_transport == "shm":
            raise Refused("a viewer of several shards reads over ZeroMQ only; use transport auto or zmq")
        self.service_info = directory.service_info
        self._clock = directory.clock
        self._is_particles_only = subscription.is_particles_only
        partitions = []
        if not subscription.is_particles_only:
            partitions = partition_selection(subscription.selection, directory.matrix_ranges)
        shard_indices = [index for index, partition in enumerate(partitions) if partition.column_count]
        self._rpc_clients: dict[ShardRpcClient, Partition] = {
            ShardRpcClient(directory, index): partitions[index] for index in shard_indices
        }
        session = ConsumerSession(client_id, Subscription(is_viewer=True, is_particles_only=True), "zmq")
        transport = directory.create_transport(min(shard_indices, default=0), owns_directory=True)
        self._connection = ConsumerConnection(session, transport)
        row_bytes = 3 * np.dtype(self.service_info.dtype).itemsize * max(map(len, directory.matrix_ranges))
        self._max_block_particles = min(max(MAX_REPLY_BYTES // row_bytes, 1), MAX_REQUEST_PARTICLES)
        self._particles: Block | None = None  # received, and not yet projected
        self._received_at = -math.inf
        self._requested_at: float | None = None
        self._next_request_at = -math.inf

    @property
    def silence(self) -> float:
        return self._connection.silence

    def connect(self, timeout: float) -> Steps[None]:
        return self._connection.connect(timeout)

    def poll_block(self, copy: bool, limit: int | None) -> Block | None:
        if self._is_particles_only:
            block = self._connection.poll_block(True, limit)
            if block is not None:
                block.bank_version = self.service_info.bank_version
            return block
        if self._particles is None:
            self._particles = self._connection.poll_block(True, None)
            if self._particles is None:
                return None
            self._received_at = self._clock()
            self._requested_at = None
        particles = self._particles
        if self._requested_at is None:
            particles = self._skip_stale_particles(particles)
            self._particles = particles
            if particles.missed and self._clock() < self._next_request_at:
                return None
            self._requested_at = self._clock()
            self._next_request_at = self._requested_at + REQUEST_INTERVAL_SECONDS
        reply_deadline = self._requested_at + REPLY_TIMEOUT_SECONDS
        block = self._project_particles(particles, limit)
        if block is None and self._clock() > reply_deadline:
            self._particles = None
            self.record_missed(particles.producer, particles.first - particles.missed)
            # What is queued behind these particles is as stale, and may hide a shutdown message.
            self._connection.restart_handshake()
        return block

    def record_missed(self, producer: str, position: int) -> None:
        """The particles of a stream that were received from `position` on will not reach the user."""
        self._connection.session.tracker.expected[producer] = position

    def wait_blocking(self, now: float, deadline: float) -> bool:
        return self._particles is None and self._connection.wait_blocking(now, deadline)

    def wait(self, deadline: float) -> Steps[bool]:
        if self._particles is None:
            return (yield from self._connection.wait(deadline))
        if self._requested_at is None:
            yield Wait(get_wait_seconds(self._next_request_at, self._clock()))
            return True
        descriptors = [client.fileno() for client in self._rpc_clients if client.is_waiting]
        seconds = get_wait_seconds(deadline, self._clock())
        yield Wait(seconds, descriptors, self._connection.transport.spin_seconds)
        return False

    def describe_timeout(self) -> str:
        return self._connection.describe_timeout() if self._particles is None else ""

    def leave(self, *, acknowledge_last_block: bool) -> Steps[None]:
        return self._connection.leave(acknowledge_last_block=acknowledge_last_block)

    def close(self) -> None:
        for client in self._rpc_clients:
            client.close()
        self._connection.close()

    def _skip_stale_particles(self, particles: Block) -> Block:
        if self._clock() <= self._received_at + MAX_LAG_SECONDS:
            return particles
        count = len(particles.projections)
        skipped_count = max(count - self._max_block_particles, 0)
        newest = particles.slice_particles(skipped_count, count)
        newest.missed = particles.missed + skipped_count
        return newest

    def _project_particles(self, particles: Block, limit: int | None) -> Block | None:
        """Returns the projections of the first particles, once every shard has replied."""
        rows = particles.projections[: min(limit or self._max_block_particles, self._max_block_particles)]
        results = []
        for client, partition in self._rpc_clients.items():
            projections = client.project_particles(
                particles.producer, particles.first, rows, partition.selection
            )
            if projections is not None:
                results.append(PartialResult(partition, projections))
        if len(results) < len(self._rpc_clients):
            return None
        count = min([len(rows), *(len(result.projections) for result in results)])
        block = particles.slice_particles(0, count)
        block.projections = join_columns(results, count, self.service_info.dtype)
        block.missed = particles.missed
        block.bank_version = self.service_info.bank_version
        total_count = len(particles.projections)
        self._particles = particles.slice_particles(count, total_count) if count < total_count else None
        self._requested_at = None
        return block
