"""Opens a ZeroMQ connection, and reports why it is refused."""

import sys

import zmq

from persist.clients.transports.curve import CurveKeys
from persist.clients.waiting import MAX_WAIT_SECONDS
from persist.errors import InputError, Refused
from persist.protocol import tcp

HIGH_WATER_MARK = 4096  # messages in each direction
RECONNECT_INTERVAL_MS = 50
MAX_FAILED_HANDSHAKES = 3

# Retries are left out: they would fill the monitor's queue between the client's calls.
_MONITORED_EVENTS = (
    zmq.EVENT_CONNECTED
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
)


class ConnectionAttempt:
    """A new socket, monitored until it has a reply. A refused client's sends succeed, so only a monitor can tell."""

    def __init__(
        self, context: zmq.SyncContext, address: str, keys: CurveKeys | None, first_frame: bytes
    ) -> None:
        self.is_connected = False
        self._address = address
        self._uses_keys = keys is not None
        self._failed_handshake_count = 0
        self._socket = socket = context.socket(zmq.DEALER)
        tcp.configure_socket(socket, address)
        socket.sndhwm = HIGH_WATER_MARK
        socket.rcvhwm = HIGH_WATER_MARK
        socket.reconnect_ivl = RECONNECT_INTERVAL_MS
        socket.rcvtimeo = int(MAX_WAIT_SECONDS * 1000)
        if keys is not None:
            socket.curve_serverkey = keys.service_public_key
            socket.curve_publickey = keys.public_key
            socket.curve_secretkey = keys.secret_key
        self._monitor = socket.get_monitor_socket(_MONITORED_EVENTS)
        try:
            socket.connect(address)
        except zmq.ZMQError as error:
            self.close()
            raise InputError(f"cannot connect to {address}: {error.strerror}") from None
        socket.send(first_frame, zmq.NOBLOCK)

    def fileno(self) -> int:
        return self._socket.fileno()

    def has_reply(self) -> bool:
        """Raises `Refused` if ZeroMQ's handshake has failed."""
        if self._socket.poll(0):
            return True
        while self._monitor.poll(0):
            # The same as pyzmq's recv_monitor_message, whose module imports asyncio.
            self._handle_event(int.from_bytes(self._monitor.recv_multipart()[0][:2], sys.byteorder))
        return False

    def release_socket(self) -> zmq.Socket[bytes]:
        """Returns the socket without its monitor, which would block the context if left unread."""
        self._socket.disable_monitor()
        self._monitor.close(0)
        return self._socket

    def close(self) -> None:
        self.release_socket().close(0)

    def _handle_event(self, event: int) -> None:
        if event == zmq.EVENT_CONNECTED:
            self.is_connected = True
        elif event == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL:
            self._failed_handshake_count += 1
        elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            if not self._uses_keys:
                raise Refused(f"the service at {self._address} could not check this user; see its log")
            raise Refused(f"the service at {self._address} does not allow this key; add it with --allow")
        if (
            event == zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
            or self._failed_handshake_count >= MAX_FAILED_HANDSHAKES
        ):
            hint = "it may belong to another user, or need keys"
            if self._uses_keys:
                hint = "check the service's key, and that it uses keys"
            raise Refused(
                f"the service at {self._address} refused the handshake; {hint} (--key, --service-key)"
            )
