"""What the connections of producers and consumers share: the handshake, reading messages, and waiting."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

from persist.clients.session.base import Event, ServiceInfo, Session, State
from persist.clients.session.replies import decode_reply
from persist.clients.transports.shm import ShmChannel, ShmHandshake, ShmMapping
from persist.clients.transports.zeromq import ZmqTransport
from persist.clients.waiting import Spin, Steps, Wait, get_wait_seconds
from persist.errors import Unreachable
from persist.protocol import messages, shm_layout

SHM_HANDSHAKE_TIMEOUT_SECONDS = 5.0


class Connection[SessionT: Session, ChannelT: ShmChannel](ABC):
    """Control messages always use `transport`. Data uses `shm` while that is open.

    There is no thread: everything, reconnection included, happens inside the owner's calls.
    """

    def __init__(self, session: SessionT, transport: ZmqTransport) -> None:
        self.session = session
        self.transport = transport
        self.clock = transport.clock
        self.shm: ChannelT | None = None
        self._shm_handshake: ShmHandshake | None = None
        self._shm_handshake_deadline = 0.0
        self.select_transport()

    @property
    def is_established(self) -> bool:
        return self.session.state is State.ESTABLISHED

    @property
    def service_info(self) -> ServiceInfo:
        return self.session.service_info

    @property
    def transport_name(self) -> str:
        return "shm" if self.session.uses_shm else "zmq"

    @property
    def silence(self) -> float:
        return self.transport.silence

    @property
    @abstractmethod
    def seen_count(self) -> int:
        """How many of the shared-memory channel's notifications have been handled."""

    @abstractmethod
    def _create_shm_channel(self, mapping: ShmMapping) -> ChannelT: ...

    def select_transport(self) -> None:
        """Chooses between ZeroMQ and shared memory for the transport's current address."""
        self.session.select_transport(
            is_local=self.transport.is_local, is_shm_supported=shm_layout.IS_SUPPORTED
        )
        self._selected_address = self.transport.address

    def connect(self, timeout: float) -> Steps[None]:
        """Raises `ClusterRedirect` if the address is a cluster's."""
        deadline = self.clock() + timeout + SHM_HANDSHAKE_TIMEOUT_SECONDS
        yield from self.transport.open(self.session.encode_handshake(), timeout)
        self.session.postpone_keepalive(self.clock())
        preparing_count = 0
        while not self.is_established:
            if preparing_count != self.session.preparing_count:  # the service may be compiling a reduction
                preparing_count = self.session.preparing_count
                deadline = self.clock() + timeout + SHM_HANDSHAKE_TIMEOUT_SECONDS
            if self.clock() > deadline:
                raise Unreachable(f"the service at {self.transport.address} stopped answering")
            yield from wait_for_any([self], deadline)

    def restart_handshake(self) -> None:
        self.session.restart_handshake()
        self._close_shm()

    def send_keepalive(self) -> bool:
        """Sends a handshake or keepalive if one is due. Returns whether it did."""
        if self._shm_handshake is not None:
            return False
        frame = self.session.poll_keepalive(self.clock())
        if frame is None:
            return False
        self.transport.send(frame)
        return True

    def poll_keepalive(self) -> bool:
        """`send_keepalive`, which also reads the messages beside a busy channel. Returns whether any was read."""
        return self.send_keepalive() and self.shm is not None and self.drain_messages()

    def poll_message(self) -> bool:
        """Handles one message, if there is one. Returns whether anything happened."""
        if self._shm_handshake is not None:  # the messages after a welcome wait until the channel is open
            return self._poll_shm_handshake(self._shm_handshake)
        frame = self.transport.receive()
        if frame is None:
            return False
        self._handle_frame(frame)
        return True

    def drain_messages(self) -> bool:
        """Handles the messages that wait beside the shared-memory channel. Returns whether there were any."""
        channel = self.shm
        has_read = False
        while self.shm is channel and self.poll_message():
            has_read = True
        return has_read

    def detect_shm_disconnect(self) -> bool:
        """Tells the session if the service has closed the channel. Returns whether it has."""
        if self.shm is None or self.shm.is_connected():
            return False
        self.session.handle_disconnect()
        self.close_stale_shm()
        return True

    def close_stale_shm(self) -> None:
        """Call after any session method that may have restarted the handshake."""
        if self.session.state is State.HANDSHAKING:
            self._close_shm()

    def get_message_descriptor(self) -> int:
        """Returns the file descriptor to wait on after `poll_message` has returned False."""
        if self._shm_handshake is not None:
            return self._shm_handshake.socket.fileno()
        return self.transport.fileno()

    def wait_for_message(self, deadline: float) -> Steps[bool]:
        """`poll_message` with one wait, which ignores the shared-memory channel."""
        if self.poll_message():
            return True
        seconds = get_wait_seconds(deadline, self.clock())
        yield Wait(seconds, [self.get_message_descriptor()], self.transport.spin_seconds)
        return self.poll_message()

    def close(self) -> None:
        self.restart_handshake()
        self.transport.close()

    def _handle_frame(self, frame: memoryview) -> None:
        message, payload = decode_reply(frame)
        if type(message) is messages.Reset and self.transport.address != self._selected_address:
            self.select_transport()  # a shard may have restarted on another machine
        event = self.session.receive_message(message, payload)
        if event is None:
            return
        if event is Event.WELCOMED:
            self._handle_welcome(message)
        else:
            self._close_shm()

    def _handle_welcome(self, welcome: messages.Welcome) -> None:
        session = self.session
        try:
            self._close_shm()
            session.accept_welcome(welcome, self.clock())
            if session.state is State.WELCOMED:
                self._shm_handshake_deadline = self.clock() + SHM_HANDSHAKE_TIMEOUT_SECONDS
                self._shm_handshake = ShmHandshake(welcome.lane, welcome.token)
        except OSError as error:
            session.reject_shm(str(error))
        except BaseException:
            self.restart_handshake()  # the service would treat this attempt's handshake as a repeat
            raise

    def _poll_shm_handshake(self, handshake: ShmHandshake) -> bool:
        try:
            mapping = handshake.receive_mapping()
            if mapping is None:
                if self.clock() < self._shm_handshake_deadline:
                    return False
                raise TimeoutError(f"no memory was sent within {SHM_HANDSHAKE_TIMEOUT_SECONDS:g} s")
            self.shm = self._create_shm_channel(mapping)
            self._shm_handshake = None
            self.session.confirm_shm()
        except OSError as error:
            self._close_shm()
            self.session.reject_shm(str(error))
        except BaseException:
            self.restart_handshake()  # the memory is sent only once
            raise
        return True

    def _close_shm(self) -> None:
        channel = self.shm
        handshake = self._shm_handshake
        self.shm = None
        self._shm_handshake = None
        if channel is not None:
            channel.close()
        if handshake is not None:
            handshake.socket.close()


def wait_for_any(
    connections: Sequence[Connection[Any, Any]], deadline: float, *, may_spin: bool = True
) -> Steps[bool]:
    """Waits once for a message or notification on any connection. Returns whether there was one.

    Only the first connection's channel is spun on, so it should be one that the caller cannot proceed without.
    """
    for connection in connections:
        if connection.poll_keepalive():
            return True
    first = connections[0]
    if may_spin and first.shm and (yield Spin(partial(first.shm.spin, first.seen_count, deadline))):
        return True
    descriptors = prepare_wait(connections)
    if descriptors is None:
        return True
    spin_seconds = 0.0 if first.shm else first.transport.spin_seconds
    yield Wait(get_wait_seconds(deadline, first.clock()), descriptors, spin_seconds)
    return finish_wait(connections)


def prepare_wait(connections: Sequence[Connection[Any, Any]]) -> list[int] | None:
    """Returns the file descriptors to wait on, or None if something has arrived already."""
    for connection in connections:
        if connection.shm and connection.shm.request_wakeup(connection.seen_count):
            return None
    descriptors = []
    for connection in connections:
        if connection.poll_message():
            return None
        descriptors.append(connection.get_message_descriptor())
        if connection.shm:
            descriptors.append(connection.shm.socket.fileno())
    return descriptors


def finish_wait(connections: Sequence[Connection[Any, Any]]) -> bool:
    """Handles what ended a wait. Returns whether anything has arrived."""
    has_progress = False
    for connection in connections:
        if connection.shm is None:
            has_progress |= connection.poll_message()
        else:
            has_progress |= connection.shm.notify_count != connection.seen_count
            has_progress |= connection.detect_shm_disconnect()
    return has_progress
