"""A producer's connection to one service."""

from collections.abc import Callable
from functools import partial
from typing import override

from persist.clients.connection.base import Connection, wait_for_any
from persist.clients.session.base import State
from persist.clients.session.producer import ProducerSession
from persist.clients.transports.shm import ShmMapping, ShmWriter
from persist.clients.transports.zeromq import ZmqTransport
from persist.clients.waiting import Steps
from persist.data.stream_description import StreamDescription
from persist.limits import MAX_PAYLOAD_BYTES
from persist.protocol.codec import Buffer

ACK_TIMEOUT_SECONDS = 0.05

# Takes the first position, the particle count, the particles and their polarity. Returns whether they were sent.
type Transmit = Callable[[int, int, Buffer, Buffer | None], bool]


class ProducerConnection(Connection[ProducerSession, ShmWriter]):
    """Particles that end at or before `fast_path_limit` may go straight to `transmit`."""

    def __init__(self, session: ProducerSession, transport: ZmqTransport) -> None:
        super().__init__(session, transport)
        self.window = session.window
        self.fast_path_limit = 0
        # Not a bound method, whose reference cycle would keep the replay buffer alive after the producer.
        self._send_push = partial(_send_push, session, transport)
        self.transmit: Transmit = self._send_push
        self._seen_count = 0

    @property
    @override
    def seen_count(self) -> int:
        return self._seen_count

    @property
    def is_responsive(self) -> bool:
        """Whether the service has answered the latest request for an ack."""
        return self.session.is_established and self.session.has_answered

    @property
    def is_shut_down(self) -> bool:
        return self.session.is_shut_down

    def send_pending(self) -> None:
        """Reads the channel's positions, and sends as much as the credit and the transport allow."""
        session = self.session
        window = self.window
        writer = self.shm
        self.fast_path_limit = 0
        if session.state is not State.ESTABLISHED:
            return
        if writer is not None:
            self._seen_count = writer.notify_count  # before the positions, so that no update is missed
            writer.report_positions(session.update_positions)
        while window.sent < session.buffer.position:
            batch = session.peek_batch(self._get_max_batch_count())
            if batch is None:
                break
            if not self.transmit(*batch):
                return
            window.sent += batch.particle_count
        count = min(session.available_count, self._get_max_batch_count())
        self.fast_path_limit = session.buffer.position + count

    def wait(self, deadline: float) -> Steps[bool]:
        """Call after `send_pending`. Returns whether anything arrived."""
        return wait_for_any([self], deadline)

    def poll_control_messages(self, *, was_idle: bool) -> Steps[None]:
        """Handles what the service has sent, and detects a restart. After idling, asks instead of assuming."""
        while not self.session.is_finished and self.poll_message():
            pass
        if self.session.is_finished:
            return
        if self.shm is not None:
            self.detect_shm_disconnect()
        elif was_idle:
            yield from self.request_ack(ACK_TIMEOUT_SECONDS)
        self.send_keepalive()
        self.send_pending()

    def request_ack(self, timeout: float) -> Steps[None]:
        """Updates `is_responsive` with a round trip."""
        session = self.session
        session.has_answered = False
        if not session.is_established:
            return
        self.transport.send(session.encode_keepalive())
        deadline = self.clock() + timeout
        while session.is_established and not session.has_answered and self.clock() < deadline:
            yield from self.wait_for_message(deadline)

    def check_responsiveness(self) -> Steps[None]:
        """Updates `is_responsive`. An open channel reports the service's exit, so it needs no round trip."""
        if self.shm is None:
            yield from self.request_ack(ACK_TIMEOUT_SECONDS)
        else:
            self.session.has_answered = True

    def update_description(self, description: StreamDescription) -> None:
        self.session.description = description
        self.restart_handshake()  # only a handshake carries it

    def finish_stream(self, deadline: float) -> Steps[bool]:
        """Sends the rest of the stream and its end. Returns whether the service confirmed that in time."""
        session = self.session
        finish_attempt = None
        while not session.is_finished:
            self.send_pending()
            # ZeroMQ keeps the finish message behind the particles, but it could overtake shared memory.
            position = self.window.sent if self.shm is None else self.window.accepted
            if (
                session.is_established
                and position == session.buffer.position
                and finish_attempt != session.attempt
                and self.transport.send(session.encode_finish())
            ):
                finish_attempt = session.attempt
            if finish_attempt == session.attempt:
                # The service is about to close the channel, which must not restart the handshake.
                self.send_keepalive()
                has_progress = yield from self.wait_for_message(deadline)
            else:
                has_progress = yield from self.wait(deadline)
            if not has_progress and self.clock() >= deadline:
                return False
        return True

    def describe_timeout(self, *, awaits_delivery: bool = False) -> Steps[str]:
        yield from self.request_ack(2 * ACK_TIMEOUT_SECONDS)
        if self.is_shut_down:
            return "the service has shut down; start it again, and they will be sent"
        if not self.is_responsive:
            return f"the service at {self.transport.address} does not answer"
        return self.session.describe_backpressure(awaits_delivery=awaits_delivery)

    def _get_max_batch_count(self) -> int:
        if self.shm is None:
            return MAX_PAYLOAD_BYTES // (self.session.buffer.particle_bytes + 1)
        return self.shm.get_contiguous_count(self.window.sent)

    @override
    def _create_shm_channel(self, mapping: ShmMapping) -> ShmWriter:
        writer = ShmWriter(mapping, self.session.buffer.particle_bytes)
        self._seen_count = 0
        self.transmit = writer.write
        return writer

    @override
    def _close_shm(self) -> None:
        self.fast_path_limit = 0
        self.transmit = self._send_push
        if self.shm is not None:
            self.shm.report_positions(self.session.update_positions)
        super()._close_shm()


def _send_push(
    session: ProducerSession,
    transport: ZmqTransport,
    first: int,
    count: int,
    particles: Buffer,
    polarity: Buffer | None,
) -> bool:
    return transport.send(session.encode_push(first, count, particles, polarity))
