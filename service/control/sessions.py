"""What the service knows of each client: its route, its grace period, and perhaps a shared-memory channel."""

import enum
import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from persist.protocol import codec, messages
from persist.protocol.process import ProcessInfo
from persist.protocol.shm_layout import TOKEN_BYTES
from persist.service.dispatch.dispatcher import Dispatcher
from persist.service.dispatch.outputs import Output
from persist.service.dispatch.reductions.outputs import ReductionOutput
from persist.service.dispatch.tables import PAUSED
from persist.service.store.store import Store
from persist.service.store.tables import RETAIN_ALL, RETAIN_BELOW_HALF_CAPACITY, RETAIN_NONE

HEARTBEAT_SECONDS = 0.5  # only a send detects a dropped connection
IDLE_SECONDS = 60.0  # a client that has been silent this long is not reading its heartbeats
IDLE_HEARTBEAT_SECONDS = 3.0


class SendResult(enum.Enum):
    SENT = enum.auto()
    QUEUE_FULL = enum.auto()  # the connection is open, but the client is not reading
    DISCONNECTED = enum.auto()


type SendFrame = Callable[[bytes, codec.Buffer], SendResult]


@dataclass(eq=False, kw_only=True)
class Session:
    name: str
    index: int  # of its stream, or of its reader
    route: bytes | None = None  # None once its ZeroMQ connection has dropped
    is_attached: bool = False  # otherwise its messages are ignored until its next handshake
    attempt: int = 0
    shm_token: str = ""  # set if it has asked for a shared-memory channel
    close_channel: Callable[[], None] | None = None  # set while that channel is open
    disconnected_at: float = 0.0
    received_at: float = 0.0
    heartbeat_at: float = 0.0
    process: ProcessInfo = field(default_factory=ProcessInfo)

    @property
    def transport(self) -> str:
        return "shm" if self.close_channel else "zmq"

    @property
    def is_connected(self) -> bool:
        return self.route is not None or self.close_channel is not None

    @property
    def streams_over_zmq(self) -> bool:
        return self.is_attached and not self.shm_token


class AckPositions(NamedTuple):
    accepted: int = 0
    delivered: int = 0
    limit: int = 0


class ReplaySpan(NamedTuple):
    """An earlier service accepted the particles before `end_position` with this bank."""

    end_position: int
    bank_key: int


@dataclass(eq=False, kw_only=True)
class ProducerSession(Session):
    replay_spans: deque[ReplaySpan]
    bank_since: int


class Reply(NamedTuple):
    ticket: int
    frame: bytes


@dataclass(eq=False, kw_only=True)
class ConsumerSession(Session):
    is_viewer: bool
    output: Output | ReductionOutput

    # For one that is sent no stream, and sends Reduce requests.
    is_on_request: bool = False
    waiting_request: tuple[messages.Reduce, memoryview] | None = None  # until its reducer is ready
    last_reply: Reply | None = None


class SessionTable:
    """Sessions by route, and sending to them. It has no socket and no clock: its owner sets `now`."""

    def __init__(
        self, store: Store, dispatcher: Dispatcher, send_frame: SendFrame, grace_seconds: float
    ) -> None:
        self._store = store
        self._dispatcher = dispatcher
        self.send_frame = send_frame
        self.grace_seconds = grace_seconds
        self.encode = codec.Encoder().encode
        self.epoch = secrets.token_hex(8)
        self.shm_socket_name = ""  # empty if shared memory is not offered
        self.by_route: dict[bytes, Session] = {}
        self.revision = 0  # incremented whenever a session attaches or detaches
        self._resumed_at = 0.0
        self.start_grace_period(0.0)

    # The service's first grace period, in which the clients of an earlier service may reconnect.

    def start_grace_period(self, now: float) -> None:
        """Until a client shows that this is a restart, retaining delivered particles must slow nobody."""
        self.now = now
        self.is_settled = False
        self._settles_at = now + self.grace_seconds
        self._store.state.retention = RETAIN_BELOW_HALF_CAPACITY

    def extend_grace_period(self, seconds: float) -> None:
        """The process was suspended for `seconds`, in which no client could reconnect."""
        self._settles_at += seconds
        self._resumed_at = self.now

    def is_earlier_epoch(self, epoch: str) -> bool:
        return epoch not in ("", self.epoch)

    def is_recovering_from(self, epoch: str) -> bool:
        """Returns whether `epoch` is an earlier service's, whose other clients may still reconnect."""
        return self.is_earlier_epoch(epoch) and not self.is_settled

    def record_epoch(self, epoch: str) -> None:
        if self.is_recovering_from(epoch):
            self._store.state.retention = RETAIN_ALL

    def tick(self) -> None:
        if not self.is_settled and self.now >= self._settles_at:
            self.is_settled = True
            self._store.state.retention = RETAIN_NONE

    # Handshakes.

    def handle_duplicate_handshake(self, session: Session | None, route: bytes, attempt: int) -> bool:
        """Returns whether a handshake was answered already. Repeating it would close a channel that is in use."""
        if session is None or attempt > session.attempt:
            return False
        if attempt == session.attempt and session.close_channel and session.route != route:
            self._bind_route(session, route)
        return attempt < session.attempt or (session.is_attached and session.route == route)

    def attach(self, session: Session, route: bytes, attempt: int, requests_shm: bool) -> None:
        self._close_channel(session)
        self._bind_route(session, route)
        session.attempt = attempt
        if requests_shm and self.shm_socket_name:
            session.shm_token = secrets.token_hex(TOKEN_BYTES // 2)

    def _bind_route(self, session: Session, route: bytes) -> None:
        self.remove_route(session)
        if previous_session := self.by_route.get(route):
            self.disconnect(previous_session)
        self.by_route[route] = session
        self.revision += 1
        session.route = route
        session.is_attached = True
        session.received_at = self.now
        session.heartbeat_at = self.now

    def send_welcome(
        self,
        session: Session,
        sequence: int,
        resumed: bool,
        forgot: bool = False,
        streams: messages.StreamPositions = (),
    ) -> None:
        bank = self._store.banks.current
        welcome = messages.Welcome(
            session.attempt,
            self.epoch,
            bank.dtype.name,
            bank.matrix_count,
            bank.version,
            sequence,
            resumed,
            forgot,
            streams,
            self.shm_socket_name if session.shm_token else "",
            session.shm_token,
        )
        self.send(session, welcome)

    # Losing a client.

    def detach(self, session: Session) -> None:
        """Require a new handshake. An open channel stays open: the client may be reading a borrowed block."""
        session.is_attached = False
        self.revision += 1
        if isinstance(session, ConsumerSession) and not session.close_channel:
            self._dispatcher.set_destination(session.index, PAUSED)

    def remove_route(self, session: Session) -> None:
        if session.route is not None:
            del self.by_route[session.route]
        session.route = None
        session.disconnected_at = self.now
        self.detach(session)

    def disconnect(self, session: Session) -> None:
        """Close both transports, which starts the session's grace period."""
        self._close_channel(session)
        self.remove_route(session)

    def _close_channel(self, session: Session) -> None:
        if session.close_channel:
            session.close_channel()
        session.close_channel = None
        session.shm_token = ""

    def is_expired(self, session: Session) -> bool:
        waited_seconds = self.now - max(session.disconnected_at, self._resumed_at)
        return not session.is_connected and waited_seconds >= self.grace_seconds

    # Sending.

    def reply(self, route: bytes, message: messages.Message) -> None:
        self.send_frame(route, self.encode(message))

    def send(self, session: Session, message: messages.Message) -> None:
        if session.route is not None:
            self.handle_send_result(session, self.send_frame(session.route, self.encode(message)))

    def handle_send_result(self, session: Session, result: SendResult) -> None:
        if result is SendResult.DISCONNECTED:
            self.remove_route(session)
        elif result is SendResult.QUEUE_FULL:
            self.detach(session)  # it has missed a message

    def claim_heartbeat(self, session: Session) -> bool:
        """Returns whether a heartbeat is due, and if so restarts its timer."""
        is_idle = self.now - session.received_at > IDLE_SECONDS
        if self.now - session.heartbeat_at < (IDLE_HEARTBEAT_SECONDS if is_idle else HEARTBEAT_SECONDS):
            return False
        session.heartbeat_at = self.now
        return True
