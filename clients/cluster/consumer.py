"""A blocking consumer of several shards. It joins their columns into whole blocks.

Each shard offers one block at a time, its *head*. Usually all heads are of one producer, and the block is as long
as the shortest. But shards interleave producers differently, and a restarted one may lack some particles or all.
Reading ahead would need unbounded memory, and would acknowledge blocks that the user has not seen. So the
particles of one head are fetched, and the shards that offer something else are asked to project them. When those
shards' streams reach that position, it is skipped like a replay.
"""

import contextlib
import math
from collections import Counter

import numpy as np

from persist.clients.block import Block
from persist.clients.cluster.directory import Directory, describe_unresponsive_shard
from persist.clients.cluster.gap_tracker import ClusterGapTracker, StreamPosition
from persist.clients.cluster.partition import PartialResult, join_columns, partition_selection
from persist.clients.cluster.rpc import MAX_REQUEST_PARTICLES, ShardRpcClient
from persist.clients.cluster.shard_reader import ShardReader
from persist.clients.connection.base import finish_wait, prepare_wait
from persist.clients.connection.consumer import UNRESPONSIVE_SECONDS
from persist.clients.session.base import TransportName
from persist.clients.session.consumer import Subscription
from persist.clients.session.gap_tracker import raise_first_gap
from persist.clients.waiting import Steps, Wait, get_wait_seconds
from persist.errors import Closed, Error
from persist.limits import MIB

MAX_BLOCK_BYTES = 16 * MIB  # unless a single particle has more
SHARD_BLOCK_TIMEOUT_SECONDS = 0.05  # for a shard that offers nothing, before it is asked to project
CONTROL_POLL_SECONDS = 0.05
SHUTDOWN_TIMEOUT_SECONDS = 1.0  # from the first shard's shutdown message to the last one's
FINAL_ACKNOWLEDGE_TIMEOUT_SECONDS = 0.5  # for shards that have yet to offer what the user has received


class ClusterConsumer:
    def __init__(
        self,
        directory: Directory,
        client_id: str,
        subscription: Subscription,
        requested_transport: TransportName,
    ) -> None:
        self.service_info = directory.service_info
        self.shards: list[ShardReader] = []
        self._directory = directory
        self._clock = directory.clock
        self._client_id = client_id
        self._requested_transport = requested_transport
        self._is_particles_only = subscription.is_particles_only
        if subscription.is_particles_only:  # one column, from the first shard
            self._partitions = partition_selection(slice(0, 1, 1), directory.matrix_ranges)
            self._partitions[0] = self._partitions[0]._replace(selection=None)
        else:
            self._partitions = partition_selection(subscription.selection, directory.matrix_ranges)
        column_count = sum(partition.column_count for partition in self._partitions)
        row_bytes = 3 * np.dtype(self.service_info.dtype).itemsize * column_count
        self._max_block_particles = max(MAX_BLOCK_BYTES // max(row_bytes, 1), 1)
        self._selected_shards: list[ShardReader] = []  # those that contribute columns
        self._tracker = ClusterGapTracker([])
        self._pending_block: StreamPosition | None = None  # the start of an incomplete block
        self._active_requests: list[ShardRpcClient] = []
        self._request_at = -math.inf
        self._control_poll_at = -math.inf
        self._has_unacknowledged_block = False
        self._is_shut_down = False

    @property
    def transport_name(self) -> str:
        names = {shard.connection.transport_name for shard in self._selected_shards}
        return "shm" if names == {"shm"} else "zmq"

    @property
    def silence(self) -> float:
        idle_shards = [shard for shard in self._selected_shards if shard.head is None]
        return max((shard.connection.silence for shard in idle_shards), default=0)

    def connect(self, timeout: float) -> Steps[None]:
        try:
            for index, partition in enumerate(self._partitions):
                shard = ShardReader(
                    self._directory,
                    index,
                    partition,
                    self._client_id,
                    self._requested_transport,
                    is_particles_only=self._is_particles_only,
                )
                self.shards.append(shard)
                yield from shard.connection.connect(timeout)
        except GeneratorExit:
            raise
        except BaseException:
            for shard in self.shards:  # or they would wait for this consumer until their grace period ends
                if shard.connection.is_established:
                    yield from shard.connection.leave(acknowledge_last_block=False)
            raise
        self._tracker = ClusterGapTracker([shard.tracker for shard in self.shards])
        self._selected_shards = [shard for shard in self.shards if shard.partition.column_count]

    def poll_block(self, copy: bool, limit: int | None) -> Block | None:
        block = self.peek_block(copy, limit)
        if block is not None:
            end = block.first + len(block.projections)
            # No calls from here on, so Ctrl-C leaves the block either wholly delivered or not at all.
            self._tracker.expected[block.producer] = end
            self._has_unacknowledged_block = True
        return block

    def peek_block(self, copy: bool, limit: int | None) -> Block | None:
        """As `poll_block`, but the same particles are returned again until `record_received` passes them."""
        tracker = self._tracker
        self._has_unacknowledged_block = False
        if not self._is_shut_down:
            self._poll_shards()
        if tracker.gaps:
            raise_first_gap(tracker.gaps)
        if self._is_shut_down:
            raise Closed("the cluster has shut down")
        return self._join_block(copy, min(limit or self._max_block_particles, self._max_block_particles))

    def record_received(self, producer: str, position: int) -> None:
        """The user is done with a stream's peeked particles before `position`."""
        self._tracker.expected[producer] = max(self._tracker.expected[producer], position)

    def get_position(self, producer: str) -> int | None:
        """Returns the position of the next particle that the user can receive of a stream."""
        return self._tracker.expected.get(producer)

    def is_finished_at(self, producer: str, position: int) -> bool:
        return self._tracker.is_finished_at(producer, position)

    def update_heads(self) -> None:
        """Acknowledges what the user has received, and keeps the sessions alive. No position moves."""
        if self._clock() >= self._control_poll_at:
            for shard in self.shards:
                shard.poll_control_messages()
            self._control_poll_at = self._clock() + CONTROL_POLL_SECONDS
        for shard in self.shards:
            shard.update_head(self._tracker)

    def wait_blocking(self, now: float, deadline: float) -> bool:
        """Spins on each shared-memory channel that is expected to offer a head soon."""
        has_progress = False
        for shard in self._selected_shards:
            if shard.head is None:
                if not self._spin_on_shard(shard, deadline):
                    break
                has_progress = True
        return has_progress

    def wait(self, deadline: float) -> Steps[bool]:
        if any(shard.session.shutdown_message for shard in self.shards):
            yield from self.finish_shutdown()
            return True
        if self._request_at > self._clock():
            deadline = min(deadline, self._request_at)
        return (yield from self._wait_for_shards(deadline))

    def describe_timeout(self) -> str:
        if shard := self._find_unresponsive_shard():
            return describe_unresponsive_shard(self._directory, shard.index)
        for shard in self._selected_shards:
            if shard.session.blocking_consumer_id:
                return shard.connection.describe_timeout()
        return ""

    def leave(self, *, acknowledge_last_block: bool) -> Steps[None]:
        if not self._is_shut_down and (acknowledge_last_block or not self._has_unacknowledged_block):
            with contextlib.suppress(Error):  # at worst, the next consumer receives the block as well
                yield from self._acknowledge_on_all_shards()
        is_shutting_down = any(shard.session.shutdown_message for shard in self.shards)
        for shard in sorted(self.shards, key=lambda shard: shard.connection.silence):
            if not is_shutting_down or shard.connection.is_established:
                yield from shard.connection.leave(acknowledge_last_block=False)

    def close(self) -> None:
        for shard in self.shards:
            shard.close()
        self._directory.close()

    def _poll_shards(self) -> None:
        self.update_heads()
        self._tracker.update()

    def _spin_on_shard(self, shard: ShardReader, deadline: float) -> bool:
        reader = shard.connection.shm
        if reader is None or self._active_requests:
            return False
        if shard.missing_producers and any(
            other.head and other.head.producer in shard.missing_producers for other in self.shards
        ):
            return False
        return reader.spin(shard.session.entry_index, deadline)

    def _wait_for_shards(self, deadline: float) -> Steps[bool]:
        """Waits once for the shards without a head, and for the replies to active requests."""
        for shard in self.shards:
            if (
                shard.session.pending_entry
                and shard.connection.silence > UNRESPONSIVE_SECONDS
                and self._find_unresponsive_shard()
            ):
                # A shutdown message may be queued behind the head. If there is none, the head is sent again.
                shard.connection.restart_handshake()
                return True
        idle_shards = [shard for shard in self.shards if shard.head is None]
        idle_shards.sort(key=lambda shard: not shard.partition.column_count)
        connections = [shard.connection for shard in idle_shards]
        if any(connection.poll_keepalive() for connection in connections):
            return True
        descriptors = prepare_wait(connections)
        if descriptors is None:
            return True
        request_descriptors = [client.fileno() for client in self._active_requests if client.is_waiting]
        spin_seconds = self.shards[0].connection.transport.spin_seconds
        if not request_descriptors and connections and connections[0].shm:
            spin_seconds = 0.0
        yield Wait(get_wait_seconds(deadline, self._clock()), descriptors + request_descriptors, spin_seconds)
        return finish_wait(connections)

    def _select_source_shard(self) -> ShardReader | None:
        """Returns the shard whose head is the next block: the one being requested, or else the majority's."""
        is_due = self._tracker.is_block_due
        first_head = self.shards[0].head
        if not self._active_requests and first_head and is_due(first_head.producer, first_head.first):
            for shard in self._selected_shards:
                if shard.head and shard.head.producer != first_head.producer:
                    break
            else:
                return self.shards[0]
        due_heads = {
            shard: head for shard in self.shards if (head := shard.head) and is_due(head.producer, head.first)
        }
        if self._active_requests:
            for shard, head in due_heads.items():
                if StreamPosition(head.producer, head.first) == self._pending_block:
                    return shard
        column_counts: Counter[str] = Counter()
        for shard, head in due_heads.items():
            column_counts[head.producer] += shard.partition.column_count
        return max(due_heads, key=lambda shard: column_counts[due_heads[shard].producer], default=None)

    def _join_block(self, copy: bool, max_count: int) -> Block | None:
        source = self._select_source_shard()
        self._active_requests = []
        if source is None or (head := source.head) is None:
            return None
        count = min(max_count, len(head.projections))
        matching_shards = []
        other_shards = []
        for shard in self._selected_shards:
            if shard.head and shard.head.producer == head.producer and shard.head.first == head.first:
                matching_shards.append(shard)
                count = min(count, len(shard.head.projections))
            else:
                other_shards.append(shard)
        results = []
        if other_shards:
            results = self._request_columns(source, head, other_shards, count)
            if not results:
                return None
            count = min(count, *(len(result.projections) for result in results))
        for shard in matching_shards:
            results.append(PartialResult(shard.partition, shard.get_head_projections(count)))
        if len(matching_shards) == len(results) == 1 and not (copy and matching_shards[0].connection.shm):
            projections = results[0].projections
        else:
            projections = join_columns(results, count, self.service_info.dtype)
        return Block(
            projections,
            head.first,
            self.service_info.bank_version,
            None if head.polarity is None else head.polarity[:count].copy(),
            head.producer,
            head.t0,
            head.sensor,
            head.time_unit,
        )

    def _request_columns(
        self, source: ShardReader, head: Block, shards: list[ShardReader], count: int
    ) -> list[PartialResult]:
        """Returns the columns of `shards`, which do not offer `head`, once they have all replied."""
        block_start = StreamPosition(head.producer, head.first)
        if self._pending_block != block_start:
            self._request_at = self._clock() + SHARD_BLOCK_TIMEOUT_SECONDS
            self._pending_block = block_start
        for shard in shards:
            if not shard.connection.is_established:
                return []
            if shard.head is None and head.producer not in shard.missing_producers:
                if self._clock() < self._request_at:
                    return []
                shard.missing_producers.add(head.producer)
        self._active_requests = [source.get_rpc_client()]
        particles = source.fetch_head_particles(min(count, MAX_REQUEST_PARTICLES))
        if particles is None:
            return []
        if self._is_particles_only:
            return [PartialResult(shards[0].partition, particles)]
        results = []
        for shard in shards:
            client = shard.get_rpc_client()
            self._active_requests.append(client)
            projections = client.project_particles(
                head.producer, head.first, particles, shard.partition.selection
            )
            if projections is not None:
                results.append(PartialResult(shard.partition, projections))
        return results if len(results) == len(shards) else []

    def finish_shutdown(self) -> Steps[None]:
        """Shards stop together, once all have drained. So after any shutdown, an incomplete block stays so."""
        deadline = self._clock() + SHUTDOWN_TIMEOUT_SECONDS
        for shard in sorted(self.shards, key=lambda shard: not shard.connection.is_established):
            yield from shard.wait_for_shutdown(deadline)
        shutdowns = [shard.session.shutdown_message for shard in self.shards]
        all_streams = tuple(stream for shutdown in shutdowns if shutdown for stream in shutdown.streams)
        for shard, shutdown in zip(self.shards, shutdowns, strict=True):
            shard.tracker.handle_shutdown(shutdown.streams if shutdown else all_streams)
        self._tracker.update(is_shut_down=True)
        self._is_shut_down = True

    def _find_unresponsive_shard(self) -> ShardReader | None:
        for shard in self._selected_shards:
            connection = shard.connection
            if not connection.is_established:
                return shard
            if shard.head is None and connection.silence > UNRESPONSIVE_SECONDS:
                return shard
        return None

    def _acknowledge_on_all_shards(self) -> Steps[None]:
        """One shard's report is enough for delivery, but the others would store the particles needlessly."""
        deadline = self._clock() + FINAL_ACKNOWLEDGE_TIMEOUT_SECONDS
        self._active_requests = []
        self._poll_shards()
        while self._clock() < deadline and any(map(self._is_shard_behind, self.shards)):
            yield from self._wait_for_shards(deadline)
            self._poll_shards()

    def _is_shard_behind(self, shard: ShardReader) -> bool:
        """Returns whether the shard is about to offer particles that the user has received already."""
        if shard.head is not None or not shard.connection.is_established or shard.session.shutdown_message:
            return False
        expected = self._tracker.expected
        return any(
            position < expected.get(producer, 0) for producer, position in shard.tracker.expected.items()
        )
