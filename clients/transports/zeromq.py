"""A client's ZeroMQ connection: whole frames in and out, and reconnection."""

import os
import select
from time import monotonic
from typing import Any

import zmq

from persist.clients.transports.connection_attempt import ConnectionAttempt
from persist.clients.transports.curve import CurveKeys, read_curve_keys
from persist.clients.transports.libzmq import NOBLOCK, receive_frame
from persist.clients.transports.reconnect_timer import ReconnectTimer
from persist.clients.waiting import Clock, Steps, Wait, get_wait_seconds
from persist.errors import Refused, Unreachable
from persist.protocol import address as addresses
from persist.protocol import codec, messages
from persist.protocol.keys import KeyPath
from persist.system import cpu

CONNECT_POLL_SECONDS = 0.02
PROBE_FRAME = codec.Encoder().encode(messages.Sync())  # every service and cluster replies to it

# pyzmq's enums and wrappers cost more than the calls under them.
_EVENTS = zmq.EVENTS
_POLLIN = int(zmq.POLLIN)
_get_option: Any = zmq.backend.Socket.get
_send = zmq.backend.Socket.send


class ZmqTransport:
    """Only `receive_blocking` blocks. The layers above read the time from `clock`."""

    def __init__(self, address: str, keys: CurveKeys | None, clock: Clock = monotonic) -> None:
        self.address = address
        self.keys = keys
        self.clock = clock
        self.spin_seconds = cpu.get_socket_spin_seconds()
        self.connection_count = 0  # grows whenever the socket is replaced
        self._context = zmq.Context()
        self._socket: Any = None
        self._attempt: ConnectionAttempt | None = None
        self._probe_replied_at: float | None = None
        self._timer = ReconnectTimer(clock())
        self._process_id = os.getpid()

    @property
    def is_local(self) -> bool:
        return addresses.is_local(self.address)

    @property
    def silence(self) -> float:
        """Seconds since the last frame was read."""
        return self.clock() - self._timer.received_at

    def reset_silence(self) -> None:
        """Call when a request is sent on a connection whose peer had no reason to send before."""
        self._timer.received_at = self.clock()

    def open(self, first_frame: bytes, timeout: float) -> Steps[None]:
        """Connects and sends `first_frame`. Afterwards its reply is ready to be received."""
        deadline = self.clock() + max(timeout, CONNECT_POLL_SECONDS)
        attempt = self._start_attempt(first_frame)
        while not attempt.has_reply():
            if self.clock() <= deadline:
                yield Wait(CONNECT_POLL_SECONDS, [attempt.fileno()])
            elif attempt.is_connected:
                raise Unreachable(
                    f"something listens at {self.address}, but no persist service answers there"
                )
            else:
                raise Unreachable(
                    f"no service at {self.address}; start one with `persist serve`, or check the address"
                )
        self._adopt_attempt(attempt)

    def send(self, frame: bytes) -> bool:
        """Returns False if the queue is full."""
        try:
            _send(self._socket, frame, NOBLOCK)
        except zmq.Again:
            return False
        return True

    def receive(self, flags: int = NOBLOCK) -> memoryview | None:
        """Returns the next frame, if there is one."""
        frame = receive_frame(self._socket, flags)
        if frame is None:
            return self._handle_silence()
        self._timer.record_frame(self.clock())
        if self._attempt is not None:
            self._cancel_attempt()
        return frame

    def receive_blocking(self) -> memoryview | None:
        """Blocks for about `MAX_WAIT_SECONDS` at most. Quicker than a `Wait` between two calls to `receive`."""
        if self.spin_seconds and not _get_option(self._socket, _EVENTS) & _POLLIN:
            cpu.poll_briefly(self._poller.poll, self.spin_seconds)
        return self.receive(0)

    def fileno(self) -> int:
        """The descriptor is edge-triggered: wait on it only directly after `receive` has returned None."""
        return self._file_descriptor

    def close(self) -> None:
        if os.getpid() == self._process_id and not self._context.closed:
            self._cancel_attempt()
            self._context.destroy(0)

    def _start_attempt(self, first_frame: bytes) -> ConnectionAttempt:
        self._probe_replied_at = None
        self._timer.probed_at = self.clock()
        self._attempt = ConnectionAttempt(self._context, self.address, self.keys, first_frame)
        return self._attempt

    def _adopt_attempt(self, attempt: ConnectionAttempt) -> None:
        descriptor = attempt.fileno()
        poller = select.poll()
        poller.register(descriptor, select.POLLIN)
        old_socket = self._socket
        self._attempt = None
        self._socket = attempt.release_socket()
        self._file_descriptor = descriptor
        self._poller = poller
        self.connection_count += 1
        if old_socket is not None:
            old_socket.close(0)

    def _cancel_attempt(self) -> None:
        attempt = self._attempt
        self._attempt = None
        if attempt is not None:
            attempt.close()

    def _handle_silence(self) -> memoryview | None:
        """ZeroMQ reconnects by itself, but not after a refused handshake, nor when TCP has not noticed a loss.

        So a silent connection is probed with a second one, which replaces it if it alone gets a reply.
        """
        now = self.clock()
        self._timer.record_silence(now)
        probe = self._attempt
        if probe is None:
            if self._timer.is_probe_due(now):
                self._start_attempt(PROBE_FRAME)
            return None
        try:
            has_reply = probe.has_reply()
        except Refused:
            self._cancel_attempt()
            raise
        if not has_reply:
            if self._timer.is_probe_expired(now):
                self._cancel_attempt()
            return None
        if self._probe_replied_at is None:
            self._probe_replied_at = now
        if now - self._probe_replied_at < CONNECT_POLL_SECONDS:  # both connections may recover together
            return None
        self._adopt_attempt(probe)
        self._timer.record_reconnect(now)
        return self.receive()  # the probe's reply is a reset, which restarts the session's handshake


def create_transport(address: str | None, key: KeyPath | None, service_key: KeyPath | None) -> ZmqTransport:
    """Validates a user's arguments, and returns a transport that is not open yet."""
    return ZmqTransport(addresses.validate_address(address), read_curve_keys(key, service_key))


def wait_for_frame(transport: ZmqTransport, deadline: float) -> Steps[memoryview | None]:
    """Returns the next frame, or None at the deadline."""
    while (frame := transport.receive()) is None and (now := transport.clock()) < deadline:
        yield Wait(get_wait_seconds(deadline, now), [transport.fileno()], transport.spin_seconds)
    return frame
