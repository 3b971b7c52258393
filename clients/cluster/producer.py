"""A producer's connections to several shards, each of which receives every particle."""

from functools import partial

from persist.clients.cluster.directory import Directory, describe_unresponsive_shard
from persist.clients.connection.base import wait_for_any
from persist.clients.connection.producer import ACK_TIMEOUT_SECONDS, ProducerConnection, Transmit
from persist.clients.session.base import TransportName
from persist.clients.session.producer import ProducerSession, SendWindow
from persist.clients.session.replay_buffer import ReplayBuffer
from persist.clients.waiting import Steps
from persist.data.stream_description import StreamDescription
from persist.protocol.codec import Buffer

ABORT_TIMEOUT_SECONDS = 3.0  # for ending the stream on one shard, after connecting to another has failed


class ClusterProducer:
    """Has the interface of one `ProducerConnection`, with a `window` that aggregates those of all shards.

    A particle enters the stream once every shard has granted credit for it, and is accepted once all have it. It
    is delivered as soon as any shard says so, since a consumer acknowledges nothing before its user has the block.
    """

    def __init__(
        self,
        directory: Directory,
        description: StreamDescription,
        buffer: ReplayBuffer,
        requested_transport: TransportName,
    ) -> None:
        self.service_info = directory.service_info
        self.shards = [
            ProducerConnection(
                ProducerSession(description, buffer, requested_transport, is_shard=True),
                directory.create_transport(index),
            )
            for index in range(len(directory.matrix_ranges))
        ]
        self.window = SendWindow()
        self.fast_path_limit = 0
        self.transmit: Transmit = partial(_transmit_to_all, self.shards)
        self._directory = directory
        self._clock = directory.clock
        self._buffer = buffer

    @property
    def transport_name(self) -> str:
        return "shm" if all(shard.transport_name == "shm" for shard in self.shards) else "zmq"

    @property
    def silence(self) -> float:
        return max((shard.silence for shard in self._get_open_shards()), default=0)

    @property
    def is_established(self) -> bool:
        return all(shard.is_established for shard in self._get_open_shards())

    @property
    def is_responsive(self) -> bool:
        return all(shard.is_responsive for shard in self._get_open_shards())

    @property
    def is_shut_down(self) -> bool:
        return any(shard.is_shut_down for shard in self._get_open_shards())

    def connect(self, timeout: float) -> Steps[None]:
        try:
            for shard in self.shards:
                yield from shard.connect(timeout)
        except GeneratorExit:
            raise
        except BaseException:
            for shard in self.shards:  # or consumers would get a gap in a stream that never began
                if shard.is_established:
                    yield from shard.finish_stream(self._clock() + ABORT_TIMEOUT_SECONDS)
            raise
        self.send_pending()

    def send_pending(self) -> None:
        for shard in self._get_open_shards():
            shard.send_pending()
        self._aggregate_windows()

    def wait(self, deadline: float) -> Steps[bool]:
        shards = sorted(
            self._get_open_shards(), key=lambda shard: (self._is_up_to_date(shard), shard.window.limit)
        )
        has_progress = yield from wait_for_any(shards or self.shards, deadline)
        self._aggregate_windows()
        return has_progress

    def poll_control_messages(self, *, was_idle: bool) -> Steps[None]:
        for shard in self._get_open_shards():
            yield from shard.poll_control_messages(was_idle=was_idle)
        self._aggregate_windows()

    def check_responsiveness(self) -> Steps[None]:
        for shard in self._get_open_shards():
            yield from shard.check_responsiveness()
        self._aggregate_windows()

    def update_description(self, description: StreamDescription) -> None:
        self.fast_path_limit = 0
        for shard in self.shards:
            shard.update_description(description)

    def finish_stream(self, deadline: float) -> Steps[bool]:
        # An unresponsive shard must not use up the others' time.
        for shard in sorted(
            self._get_open_shards(), key=lambda shard: (not shard.is_established, shard.silence)
        ):
            yield from shard.finish_stream(max(deadline, self._clock() + ACK_TIMEOUT_SECONDS))
        self._aggregate_windows()
        return not self._get_open_shards()

    def describe_timeout(self, *, awaits_delivery: bool = False) -> Steps[str]:
        shards = self._get_open_shards()
        for shard in shards:
            yield from shard.request_ack(2 * ACK_TIMEOUT_SECONDS)
        if self.is_shut_down:
            return "the cluster has shut down; start it again, and they will be sent"
        for shard in shards:
            if not shard.is_responsive:
                return describe_unresponsive_shard(self._directory, self.shards.index(shard))
        if awaits_delivery:
            slowest = min(shards, key=lambda shard: shard.session.delivered)
        else:
            slowest = min(shards, key=lambda shard: shard.window.limit)
        reason = slowest.session.describe_backpressure(awaits_delivery=awaits_delivery)
        return f"on shard {self.shards.index(slowest)}, {reason}"

    def close(self) -> None:
        self.fast_path_limit = 0
        for shard in self.shards:
            shard.close()
        self._directory.close()

    def _get_open_shards(self) -> list[ProducerConnection]:
        """Returns the shards that have not confirmed the end of the stream."""
        return [shard for shard in self.shards if not shard.session.is_finished]

    def _is_up_to_date(self, shard: ProducerConnection) -> bool:
        return shard.is_responsive and shard.window.accepted >= self._buffer.position

    def _aggregate_windows(self) -> None:
        buffer = self._buffer
        sent = buffer.position
        accepted = buffer.position
        limit = self.shards[0].window.limit
        fast_path_limit = limit
        delivered = 0
        discarded = 0
        for shard in self.shards:
            sent = min(sent, shard.window.sent)
            accepted = min(accepted, shard.window.accepted)
            limit = min(limit, shard.window.limit)
            fast_path_limit = min(fast_path_limit, shard.fast_path_limit)
            delivered = max(delivered, shard.session.delivered)
            discarded = max(discarded, shard.window.discarded)
        self.window.sent = sent
        self.window.limit = limit
        self.window.discarded = discarded
        buffer.release(min(delivered, sent))  # it retains what some shard has yet to be sent
        self.window.accepted = max(accepted, buffer.delivered)
        self.fast_path_limit = fast_path_limit


def _transmit_to_all(
    shards: list[ProducerConnection], first: int, count: int, particles: Buffer, polarity: Buffer | None
) -> bool:
    """The fast path of a push. A shard that cannot take it now is sent it later, from the replay buffer."""
    end = first + count
    is_sent_to_all = True
    for shard in shards:
        if (
            shard.window.sent == first
            and end <= shard.fast_path_limit
            and shard.transmit(first, count, particles, polarity)
        ):
            shard.window.sent = end
        else:
            is_sent_to_all = False
    return is_sent_to_all
