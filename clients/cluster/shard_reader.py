"""A cluster consumer's connection to one shard. It exposes that shard's next block without consuming it."""

from typing import NamedTuple

from persist.array_types import Array
from persist.clients.block import Block, Entry
from persist.clients.cluster.directory import Directory
from persist.clients.cluster.gap_tracker import ClusterGapTracker, ShardGapTracker
from persist.clients.cluster.partition import Partition
from persist.clients.cluster.rpc import ShardRpcClient
from persist.clients.connection.consumer import ConsumerConnection
from persist.clients.session.base import TransportName
from persist.clients.session.consumer import ConsumerSession, Subscription
from persist.clients.transports.shm import DescriptorReader
from persist.clients.waiting import Steps
from persist.protocol import messages


class _CachedEntry(NamedTuple):
    reader: DescriptorReader
    entry_index: int
    entry: Entry


class ShardReader:
    def __init__(
        self,
        directory: Directory,
        index: int,
        partition: Partition,
        client_id: str,
        requested_transport: TransportName,
        *,
        is_particles_only: bool,
    ) -> None:
        self.index = index
        self.partition = partition
        self.tracker = ShardGapTracker()
        self.head: Block | None = None  # the shard's next particles that the user has not received
        self.missing_producers: set[str] = set()  # whose blocks this shard did not offer in time
        self.rpc_client: ShardRpcClient | None = None  # created on first use
        self._directory = directory
        self._cached_entry: _CachedEntry | None = None
        if partition.column_count:
            subscription = Subscription(partition.selection, is_particles_only=is_particles_only)
        else:
            subscription = Subscription(partition.selection)
            requested_transport = "zmq"  # over which the shard projects nothing for an empty selection
        self.session = ConsumerSession(client_id, subscription, requested_transport, self.tracker)
        self._transport = directory.create_transport(index)
        self.connection = ConsumerConnection(self.session, self._transport)

    def get_rpc_client(self) -> ShardRpcClient:
        if self.rpc_client is None:
            self.rpc_client = ShardRpcClient(self._directory, self.index)
        return self.rpc_client

    def update_head(self, cluster_tracker: ClusterGapTracker) -> None:
        """Acknowledges what the user has received, and sets `head` to what follows, if that has arrived."""
        session = self.session
        connection = self.connection
        self.head = None
        if self.tracker.needs_welcome and session.is_established:
            connection.restart_handshake()
        while self.head is None:
            entry = self._peek_entry()
            if entry is None:
                if session.is_draining:
                    connection.restart_handshake()
                if connection.shm is None and connection.poll_message():
                    continue
                break
            sequence, item = entry
            block = session.filter_entry(sequence, item)
            if block is None:
                connection.close_stale_shm()
            else:
                self._admit_block(sequence, block, cluster_tracker)
        if session.sequence != session.acknowledged_sequence:
            connection.acknowledge()

    def get_head_projections(self, count: int) -> Array:
        """Returns this shard's columns for the first `count` particles of `head`."""
        assert self.head is not None
        projections = self.head.projections
        if len(projections) > count:
            projections = projections[:count]
        return projections if self.connection.shm is None else self.connection.select_columns(projections)

    def fetch_head_particles(self, count: int) -> Array | None:
        """Returns the first particles of `head`, once the shard has replied."""
        rpc_client = self.get_rpc_client()
        particles = rpc_client.fetch_particles(self.session.epoch, self.session.sequence, count)
        if particles is None or len(particles):
            return particles
        rpc_client.clear_request()
        self.connection.restart_handshake()  # the head is from before a restart, or its grace period is over
        return None

    def poll_control_messages(self) -> None:
        """Keeps the session alive and detects a restart, however long the head has to wait."""
        connection = self.connection
        if self._transport.follow_shard():
            connection.select_transport()
            connection.restart_handshake()
        connection.send_keepalive()
        if connection.shm is not None:
            connection.drain_messages()
        connection.detect_shm_disconnect()

    def wait_for_shutdown(self, deadline: float) -> Steps[None]:
        """Discards, without acknowledging them, the blocks that can no longer be completed."""
        if self.session.shutdown_message is None:
            message = yield from self.connection.discard_messages_until((messages.Shutdown,), deadline)
            self.session.shutdown_message = message

    def close(self) -> None:
        # Either would keep the shard's memory mapped.
        self._cached_entry = None
        self.head = None
        if self.rpc_client is not None:
            self.rpc_client.close()
        self.connection.close()

    def _peek_entry(self) -> Entry | None:
        """A head is examined several times, so its descriptor is decoded once and cached."""
        reader = self.connection.shm
        if reader is None:
            return self.session.pending_entry
        index = self.session.entry_index
        cached = self._cached_entry
        if cached is not None and cached.reader is reader and cached.entry_index == index:
            return cached.entry
        entry = reader.peek_entry(index)
        self._cached_entry = None if entry is None else _CachedEntry(reader, index, entry)
        return entry

    def _admit_block(self, sequence: int, block: Block, cluster_tracker: ClusterGapTracker) -> None:
        count = len(block.projections)
        seen_count = min(cluster_tracker.admit_block(self.tracker, block.producer, block.first), count)
        self.missing_producers.discard(block.producer)
        if self.tracker.expected[block.producer] < block.first + seen_count:
            self.tracker.expected[block.producer] = block.first + seen_count
        if seen_count == count:
            self.session.skip_entry(sequence + count)
        else:
            self.session.sequence = sequence + seen_count
            self.head = block.slice_particles(seen_count, count) if seen_count else block
