"""A producer's session with one service: credit, acknowledgements and replay."""

from dataclasses import dataclass
from typing import NamedTuple, override

import numpy as np

from persist.clients.session.base import Session, TransportName
from persist.clients.session.replay_buffer import Batch, ReplayBuffer
from persist.data.stream_description import StreamDescription
from persist.protocol import messages
from persist.protocol.codec import Buffer
from persist.protocol.process import get_current_process

SERVICE_BUSY_REASON = "the service needs longer than that"


@dataclass(slots=True)
class SendWindow:
    """Positions in the producer's stream."""

    sent: int = 0
    accepted: int = 0
    limit: int = 0  # the credit: particles before this position may be sent
    discarded: int = 0


class BankInterval(NamedTuple):
    start: int  # the first position that was accepted with this bank
    version: str


class ProducerSession(Session):
    """Sends from `buffer`. The sessions of a cluster's shards share one buffer, which only the cluster releases."""

    def __init__(
        self,
        description: StreamDescription,
        buffer: ReplayBuffer,
        requested_transport: TransportName,
        *,
        is_shard: bool = False,
    ) -> None:
        super().__init__(description.producer, requested_transport)
        self.description = description
        self.buffer = buffer
        self.window = SendWindow()
        self.has_answered = False  # an ack has arrived since the owner last cleared this
        self.is_finished = False  # the service has confirmed the end of the stream
        self._is_shard = is_shard
        self._waiting_for = ""
        self._reported_delivered = 0
        self._max_accepted = 0  # by any epoch
        self._bank_intervals: list[BankInterval] = []

    @property
    def delivered(self) -> int:
        return max(self._reported_delivered, self.buffer.delivered)

    @property
    def available_count(self) -> int:
        """How many particles may enter the stream: there is credit to send them, and memory to retain them."""
        return min(self.window.limit - self.buffer.position, self.buffer.free_count)

    @override
    def encode_handshake(self) -> bytes:
        handshake = messages.Produce(
            producer=self.client_id,
            attempt=self.attempt,
            epoch=self.epoch,
            dtype=self.service_info.dtype if self.epoch else "",
            delivered=self.delivered,
            banks=self._get_replay_banks(),
            t0=self.description.t0,
            sensor=self.description.sensor,
            time_unit=self.description.time_unit,
            lane=self.uses_shm,
            process=get_current_process(),
        )
        return self._encode(handshake)

    @override
    def encode_keepalive(self) -> bytes:
        """A sync, which the service answers with an ack."""
        return self._encode(messages.Sync())

    def encode_push(self, first: int, count: int, particles: Buffer, polarity: Buffer | None) -> bytes:
        # NamedTuple's own constructor would add a Python call to every push.
        push = tuple.__new__(messages.Push, (first, count, polarity is not None))
        return self._encode(push, particles, polarity or b"")

    def encode_finish(self) -> bytes:
        return self._encode(messages.Finish(self.buffer.position))

    def peek_batch(self, max_count: int) -> Batch | None:
        """Returns the next particles that the credit covers. Once they are sent, advance `window.sent`."""
        window = self.window
        count = min(self.buffer.position - window.sent, window.limit - window.sent, max_count)
        return self.buffer.read_batch(window.sent, count) if count > 0 else None

    def update_positions(self, accepted: int, delivered: int, limit: int, discarded: int) -> None:
        """Applies the positions of an ack, or of a shared-memory channel."""
        window = self.window
        if accepted > window.accepted:
            window.accepted = accepted
        if accepted > self._max_accepted:
            self._max_accepted = accepted
        if limit > window.limit:
            window.limit = limit
        if discarded > window.discarded:
            window.discarded = discarded
        if delivered > self._reported_delivered:
            self._reported_delivered = max(self._reported_delivered, min(delivered, window.sent))
        if not self._is_shard and self._reported_delivered > self.buffer.delivered:
            self.buffer.release(self._reported_delivered)

    def describe_backpressure(self, *, awaits_delivery: bool) -> str:
        """Returns why a service that does answer makes no progress."""
        reason = self._waiting_for or SERVICE_BUSY_REASON
        if awaits_delivery:
            return reason
        if self.buffer.free_count <= 0:
            return f"this producer's replay budget is full, since {reason}"
        if self.window.limit <= self.window.sent:
            return f"the store is full, since {reason}"
        return SERVICE_BUSY_REASON

    @override
    def accept_welcome(self, welcome: messages.Welcome, now: float) -> None:
        if self._is_shard and welcome.sequence < self.delivered:
            self.restart_handshake()  # another shard has reported more as delivered since the handshake
        else:
            super().accept_welcome(welcome, now)

    @override
    def _apply_welcome(self, welcome: messages.Welcome) -> None:
        if not self.epoch:
            self.buffer.particle_bytes = 3 * np.dtype(welcome.dtype).itemsize
        # Everything from here on is sent again, once the service grants credit.
        replay_position = min(max(welcome.sequence, self.delivered), self.buffer.position)
        self.window.sent = replay_position
        self.window.accepted = replay_position
        self.window.limit = replay_position

    @override
    def _handle_message(self, message: messages.Message, payload: memoryview) -> None:
        kind = type(message)
        if kind is messages.Ack and self.is_established:
            self._handle_ack(message)
        elif kind is messages.Done:
            self.is_finished = self.is_established  # otherwise the new handshake reopens the stream
        elif kind is messages.Shutdown:
            self.restart_handshake()
            self.is_shut_down = True

    def _handle_ack(self, ack: messages.Ack) -> None:
        self.update_positions(ack.accepted, ack.delivered, ack.limit, ack.discarded)
        current = BankInterval(ack.bank_since, ack.bank)
        if not self._bank_intervals or self._bank_intervals[-1] != current:
            earlier = [interval for interval in self._bank_intervals if interval.start < current.start]
            self._bank_intervals = [*earlier, current]
        while len(self._bank_intervals) > 1 and self._bank_intervals[1].start <= self.delivered:
            del self._bank_intervals[0]
        self._waiting_for = ack.waiting_for
        self.service_info.bank_version = ack.bank
        self.has_answered = True

    def _get_replay_banks(self) -> tuple[tuple[int, str], ...]:
        """Returns the end position and version of each bank that accepted, undelivered particles need."""
        ends = [min(interval.start, self._max_accepted) for interval in self._bank_intervals[1:]]
        ends.append(self._max_accepted)
        return tuple(
            (end, interval.version)
            for interval, end in zip(self._bank_intervals, ends, strict=False)
            if end > max(interval.start, self.delivered)
        )
