"""A consumer of several shards with a reduction.

Shards interleave producers differently, and a restarted one may lack particles, so their own streams would give
different windows. Instead, the client receives the particles themselves, which are small, has every shard reduce
the same batch, and merges the results. A particle is acknowledged only when the user has its merged result.
"""

import math

import numpy as np

from persist.clients.block import Block
from persist.clients.cluster.consumer import ClusterConsumer
from persist.clients.cluster.directory import Directory, describe_unresponsive_shard
from persist.clients.cluster.merge import merge_results, split_reduction
from persist.clients.cluster.shard_reducer import Batch, ShardReducer
from persist.clients.cluster.viewer import MAX_LAG_SECONDS, ClusterViewer
from persist.clients.connection.base import wait_for_any
from persist.clients.connection.consumer import UNRESPONSIVE_SECONDS
from persist.clients.reduced_block import NO_PROJECTIONS, ReducedBlock
from persist.clients.session.base import TransportName
from persist.clients.session.consumer import Subscription
from persist.clients.waiting import Steps
from persist.errors import Closed, Gap, Refused
from persist.limits import MIB
from persist.protocol.reductions import OpenWindow, count_window_bytes
from persist.reductions import Histogram

MAX_BATCH_WINDOW_BYTES = 16 * MIB  # of the windows that one batch closes, unless a single one has more


class ClusterReducer:
    transport_name = "zmq"

    def __init__(
        self,
        directory: Directory,
        client_id: str,
        subscription: Subscription,
        requested_transport: TransportName,
    ) -> None:
        reduction = subscription.reduction
        assert reduction is not None
        self._histogram = reduction if isinstance(reduction, Histogram) else None
        if requested_transport == "shm":
            raise Refused("a reduction over several shards uses ZeroMQ only; use transport auto or zmq")
        if self._histogram and subscription.is_viewer:
            raise Refused('a histogram over several shards needs the ends of streams; use on_lag="block"')
        self.service_info = directory.service_info
        self._directory = directory
        self._clock = directory.clock
        self.shards = [
            ShardReducer(directory, index, f"{client_id}-reducer", shard_reduction)
            for index, shard_reduction in enumerate(split_reduction(reduction, directory.matrix_ranges))
        ]
        source_type = ClusterViewer if subscription.is_viewer else ClusterConsumer
        particles_only = Subscription(is_viewer=subscription.is_viewer, is_particles_only=True)
        self.source = source_type(directory, client_id, particles_only, "zmq")
        self._batch: Batch | None = None
        self._batch_started_at = -math.inf
        self._position = 0  # the user has the results of the batch's particles before this
        self._merged: ReducedBlock | None = None  # the latest results, which may reach beyond `_position`
        self._open_windows: dict[str, ReducedBlock] = {}  # the latest block of each stream that has one
        self._cut_producers: set[str] = set()  # whose open window a gap has ended
        self._is_shut_down = False

    @property
    def silence(self) -> float:
        if self._batch is None:
            return self.source.silence
        return max(shard.connection.silence for shard in self.shards)

    def connect(self, timeout: float) -> Steps[None]:
        """The reducers come first, so that no shard waits for a consumer that is then refused."""
        for shard in self.shards:
            yield from shard.connection.connect(timeout)
        yield from self.source.connect(timeout)

    def poll_block(self, copy: bool, limit: int | None) -> Block | None:
        self._release_batch()
        if self._batch is None:
            try:
                self._start_batch(limit)
            except Closed:
                if self._histogram is None or not self._open_windows:
                    raise
                block = next(iter(self._open_windows.values())).create_lost_window(self._histogram)
                del self._open_windows[block.producer]
                return block
        batch = self._batch
        for shard in self.shards:
            shard.discard_parts(self._position)
            shard.poll(batch)
        return None if batch is None else self._deliver_results(batch, limit)

    def wait_blocking(self, now: float, deadline: float) -> bool:
        return False

    def wait(self, deadline: float) -> Steps[bool]:
        if self._batch is None:
            return (yield from self.source.wait(deadline))
        if any(shard.session.shutdown_message for shard in self.shards):  # the batch can never be completed
            if isinstance(self.source, ClusterConsumer):
                yield from self.source.finish_shutdown()
            self._is_shut_down = True
            self._batch = None
            return True
        connections = [shard.connection for shard in self.shards if not shard.is_done]
        return (yield from wait_for_any(connections, deadline))

    def describe_timeout(self) -> str:
        for index, shard in enumerate(self.shards):
            if not shard.is_done and shard.connection.silence > UNRESPONSIVE_SECONDS:
                return describe_unresponsive_shard(self._directory, index)
        return self.source.describe_timeout()

    def leave(self, *, acknowledge_last_block: bool) -> Steps[None]:
        if acknowledge_last_block:
            self._release_batch()
        yield from self.source.leave(acknowledge_last_block=acknowledge_last_block)
        for shard in self.shards:
            if shard.connection.is_established and shard.connection.silence < UNRESPONSIVE_SECONDS:
                yield from shard.connection.leave(acknowledge_last_block=False)

    def close(self) -> None:
        for shard in self.shards:
            shard.connection.close()
        self.source.close()

    # Batches.

    def _release_batch(self) -> None:
        """Acknowledges what the user has received of the batch, and ends the batch if that is all of it."""
        if self._batch is None or not len(particles := self._batch.particles):
            return
        source = self.source
        is_finished = self._position == particles.first + len(particles)
        if isinstance(source, ClusterConsumer):
            source.record_received(particles.producer, self._position)
            if not is_finished:
                source.update_heads()
        elif not is_finished and self._position > particles.first:
            is_finished = self._clock() > self._batch_started_at + MAX_LAG_SECONDS
            if is_finished:
                source.record_missed(particles.producer, self._position)
        if is_finished:
            self._batch = None

    def _start_batch(self, limit: int | None) -> None:
        source = self.source
        if isinstance(source, ClusterViewer):
            if self._is_shut_down:
                raise Closed("the cluster has shut down")
            particles = source.poll_block(True, None)
            batch = None if particles is None else _create_batch(particles)
        else:
            batch = self._peek_batch(source, limit)
        if batch is not None:
            self._merged = None
            self._position = batch.particles.first
            self._batch_started_at = self._clock()
            self._batch = batch

    def _peek_batch(self, source: ClusterConsumer, limit: int | None) -> Batch | None:
        try:
            particles = source.peek_block(False, limit if self._histogram else None)
        except Gap as gap:
            self._cut_producers |= self._open_windows.keys() & {gap.producer}
            raise
        for producer, latest in self._open_windows.items():
            is_cut = producer in self._cut_producers or source.get_position(producer) != latest.end
            if is_cut or source.is_finished_at(producer, latest.end):
                no_rows = np.empty((0, 1, 3), self.service_info.dtype)
                header = Block(
                    no_rows, latest.end, "", None, producer, latest.t0, latest.sensor, latest.time_unit
                )
                return Batch(header, latest.open_window, is_window_complete=not is_cut)
        if particles is None:
            return None
        self._cut_producers.clear()
        if self._histogram:
            particles = _limit_windows(particles, self._histogram, self.service_info.matrices)
            if particles.producer in self._open_windows:
                return Batch(particles, self._open_windows[particles.producer].open_window)
        return _create_batch(particles)

    # Results.

    def _deliver_results(self, batch: Batch, limit: int | None) -> Block | None:
        merged = self._merged
        if merged is None or merged.end <= self._position:
            merged = self._merge_parts(batch)
            if merged is None:
                return None
            self._merged = merged
        start = self._position - merged.first
        stop = min(merged.count, start + (limit or merged.count))
        block = merged if stop - start == merged.count else merged.slice_particles(start, stop)
        if block.first == batch.particles.first:
            block.missed = batch.particles.missed
        end = block.end
        has_open_window = self._histogram is not None and block.has_open_window
        # No calls from here on, so Ctrl-C leaves the block either wholly delivered or not at all.
        if has_open_window:
            self._open_windows[block.producer] = block
        elif block.producer in self._open_windows:
            del self._open_windows[block.producer]
        self._position = end
        if not block.count:
            self._batch = None
        return block

    def _merge_parts(self, batch: Batch) -> ReducedBlock | None:
        """Returns the next results that every shard has sent. A histogram's are those of the whole batch."""
        first = self._position
        if self._histogram:
            if not all(shard.is_done for shard in self.shards):
                return None
            parts = [shard.parts[-1] for shard in self.shards]
            end = parts[0].end
            results = [
                shard.parts[-1].result._replace(
                    windows=[window for part in shard.parts for window in part.result.windows]
                )
                for shard in self.shards
            ]
        else:
            for shard in self.shards:
                shard.discard_parts(first)
            if not all(shard.parts and shard.parts[0].end > first for shard in self.shards):
                return None
            parts = [shard.parts[0] for shard in self.shards]
            end = min(part.end for part in parts)
            results = [part.slice_particles(first - part.first, end - part.first).result for part in parts]
        particles = batch.particles.slice_particles(
            first - batch.particles.first, end - batch.particles.first
        )
        return ReducedBlock(
            NO_PROJECTIONS,
            first,
            self.service_info.bank_version,
            particles.polarity,
            particles.producer,
            particles.t0,
            particles.sensor,
            particles.time_unit,
            result=merge_results(results, self._directory.matrix_ranges),
            count=end - first,
            matrix_count=self.service_info.matrices,
            window_start=parts[0].window_start,
            window_first_time=parts[0].window_first_time,
        )


def _create_batch(particles: Block) -> Batch:
    return Batch(particles, OpenWindow(particles.first, particles.first))


def _limit_windows(particles: Block, histogram: Histogram, matrix_count: int) -> Block:
    """Returns a prefix of `particles` whose windows take about MAX_BATCH_WINDOW_BYTES at most."""
    max_windows = max(MAX_BATCH_WINDOW_BYTES // count_window_bytes(histogram, matrix_count), 1)
    count = len(particles)
    if histogram.window_size is not None:
        count = min(count, max_windows * histogram.window_size)
    if histogram.window_duration is not None and count > max_windows:
        times = particles.projections[:count, 0, 2].astype(np.float64)
        finite_indices = np.flatnonzero(np.isfinite(times))
        elapsed = np.abs(times[finite_indices] - times[finite_indices[:1]])
        late_indices = finite_indices[elapsed >= max_windows * histogram.window_duration]
        if len(late_indices):
            count = max(int(late_indices[0]), max_windows)
    return particles.slice_particles(0, count)
