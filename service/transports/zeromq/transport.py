"""`ZmqTransport`: keeps the compiled loop's tables, and passes the messages that it defers to the control plane."""

import ctypes
import logging
import select
import time

import numba
import zmq
from numba import types

from persist.jit.compiler import compile_entry_point
from persist.limits import MAX_PRODUCERS
from persist.protocol import codec, messages, tcp
from persist.protocol.address import is_local
from persist.service.control.control_plane import ControlPlane
from persist.service.control.sessions import ProducerSession, SendResult, Session
from persist.service.records import allocate_table, view_table, write_bytes
from persist.service.settings import Settings
from persist.service.store.tables import MAX_READERS
from persist.service.transports.zeromq import egress, ingress, loop, sockets
from persist.service.transports.zeromq.framing import create_frame_tables
from persist.service.transports.zeromq.header_templates import build_template
from persist.service.transports.zeromq.listeners import Listeners
from persist.service.transports.zeromq.pull_pub import PubSocket, PullSender, PullSocket
from persist.service.transports.zeromq.tables import (
    DISPATCH_BLOCKED,
    MAX_ROUTE_BYTES,
    NO_STREAM,
    OUT_OF_MEMORY,
    PROGRESSED,
    PULL_MESSAGE,
    LoopState,
    LoopTables,
    Peer,
)
from persist.system import cpu

log = logging.getLogger("persist.service")

# High-water marks, in messages for each peer. Windows keep a healthy client far below the second.
RECEIVE_QUEUE_LENGTH = 64
SEND_QUEUE_LENGTH = 4096
PUB_QUEUE_LENGTH = 64
MAX_SUBSCRIPTION_BYTES = 4096
SILENCE_SECONDS = 5.0  # of a remote client, before its TCP connection is inspected


class ZmqTransport:
    """Listens from its construction on. `address`, `pull_address` and `pub_address` are as bound."""

    def __init__(
        self, control: ControlPlane, listeners: Listeners, settings: Settings, epoll: select.epoll
    ) -> None:
        self._control = control
        self._sessions = control.sessions
        self._store = control.store
        self._dispatcher = control.dispatcher
        self._frames = create_frame_tables(control.store)
        self._tables = LoopTables(
            allocate_table(LoopState, 1),
            allocate_table(Peer, MAX_PRODUCERS),
            allocate_table(Peer, MAX_READERS),
        )
        self._state = state = view_table(LoopState, self._tables.state)[0]
        self._producer_peers = view_table(Peer, self._tables.producers)
        self._reader_peers = view_table(Peer, self._tables.readers)
        self._peers: dict[Session, Peer] = {}
        self._peers_source: tuple[int, int | None] | None = (
            None  # the revision and --pub reader that they reflect
        )
        self._pull_sender: PullSender | None = None
        self._connection_fds: dict[bytes, int] = {}  # by route

        self._listen(listeners, settings, epoll)
        state.router_socket = self._router.underlying
        state.pull_stream_index = NO_STREAM
        state.spin_ns = int(cpu.get_socket_spin_seconds() * 1e9)
        polled_fds = epoll.fileno(), self._router.fileno(), self._pull.socket.fileno() if self._pull else 0
        state.poll_entries[:] = [fd | select.POLLIN << 32 for fd in polled_fds]
        write_bytes(state.push_template, build_template(messages.Push(0, 0, False), ingress.PUSH_FIELDS))
        taken = messages.Taken(self._sessions.epoch, 0)
        write_bytes(state.taken_template, build_template(taken, ingress.TAKEN_FIELDS))

        loop_type = numba.typeof(self._tables)
        table_types = *self._dispatcher.table_types, numba.typeof(self._frames), loop_type
        self._run_loop = compile_entry_point(loop.run_loop, *table_types, types.int64, types.boolean)
        self._send_blocks = compile_entry_point(egress.send_blocks, *table_types)
        self._close_messages = compile_entry_point(loop.close_messages, loop_type)
        compile_entry_point(loop.open_messages, loop_type)(self._tables)

    def _listen(self, listeners: Listeners, settings: Settings, epoll: select.epoll) -> None:
        self._router, self.address = listeners.listen(
            zmq.ROUTER,
            settings.address,
            router_mandatory=1,
            rcvhwm=RECEIVE_QUEUE_LENGTH,
            sndhwm=SEND_QUEUE_LENGTH,
        )
        epoll.register(self._router, select.EPOLLIN)
        self._is_remote = not is_local(self.address)
        self._pull: PullSocket | None = None
        self._pub: PubSocket | None = None
        self.pull_address: str | None = None
        self.pub_address: str | None = None
        if settings.pull:
            socket, self.pull_address = listeners.listen(zmq.PULL, settings.pull, rcvhwm=RECEIVE_QUEUE_LENGTH)
            self._pull = PullSocket(socket, self._control)
            # Edge-triggered, since a full store leaves this socket unread.
            epoll.register(socket, select.EPOLLIN | select.EPOLLET)
        if settings.pub:
            socket, self.pub_address = listeners.listen(
                zmq.XPUB, settings.pub, sndhwm=PUB_QUEUE_LENGTH, maxmsgsize=MAX_SUBSCRIPTION_BYTES
            )
            self._pub = PubSocket(socket, self._control)
            epoll.register(socket, select.EPOLLIN)
        for address in self.address, self.pull_address, self.pub_address:
            if address and not (settings.key or is_local(address)):
                log.warning("%s has no keys: whoever can reach it can use it", address)

    def close(self) -> None:
        self._close_messages(self._tables)

    def send_frame(self, route: bytes, frame: codec.Buffer) -> SendResult:
        return sockets.send_frame(self._router, route, frame)

    @property
    def has_plain_sockets(self) -> bool:
        return bool(self._pull or self._pub)

    def is_waiting_for_store(self) -> bool:
        """Returns whether a change in the store could require a message, or let --pull continue."""
        return (
            (self._pull is not None and self._pull.has_pending_batch)
            or self._dispatcher.has_open_message_window()
            or self._control.producers.is_any_waiting()
        )

    def poll_plain_sockets(self) -> bool:
        """Returns whether particles from --pull were accepted."""
        if self._pub:
            self._pub.handle_subscriptions()
        return self._pull is not None and self._pull.accept_pending()

    def run(self, deadline: float, returns_on_progress: bool) -> int:
        """Receive and send until the deadline, or until Python is needed. Returns an outcome from `tables`.

        After ROUTER_MESSAGE or PULL_MESSAGE, the caller must call `handle_deferred_message`.
        """
        self._update_peers()
        if self._pull:
            self._update_pull(self._pull)
            returns_on_progress = returns_on_progress or self._pull.has_pending_batch
        tables = self._store.tables, self._dispatcher.tables, self._frames, self._tables
        outcome: int = self._run_loop(*tables, int(deadline * 1e9), returns_on_progress)
        # The round ends here, before anything else can use the ring or change the projector's bank.
        while outcome == DISPATCH_BLOCKED:
            self._dispatcher.unblock()
            outcome = max(self._send_blocks(*tables), PROGRESSED)
        if outcome == OUT_OF_MEMORY:
            raise MemoryError(f"cannot allocate a message of {self._dispatcher.block.payload_bytes:,} bytes")
        if self._state.has_send_error:
            self._handle_send_errors()
        return outcome

    def handle_deferred_message(self, outcome: int) -> None:
        state = self._state
        control = self._control
        self._sessions.now = time.monotonic()
        frame = ctypes.string_at(state.frame_address, state.frame_bytes) if state.frame_count == 1 else None
        if outcome == PULL_MESSAGE:
            assert self._pull
            self._pull.handle_frame(frame)
            return
        route = ctypes.string_at(state.route_address, state.route_bytes)
        if frame is None:
            control.refuse_message(route, f"a message is one frame, not {state.frame_count}")
        elif len(route) > MAX_ROUTE_BYTES:
            control.refuse_message(
                route, f"a routing id takes at most {MAX_ROUTE_BYTES} bytes; set a shorter one"
            )
        else:
            control.handle_frame(route, frame)
        # A client that sets its own routing id keeps it across connections.
        if route in self._sessions.by_route and self._connection_fds.get(route) != state.source_fd:
            self._connection_fds[route] = state.source_fd
            sockets.set_send_buffer_size(state.source_fd)

    def tick(self) -> None:
        """Record who has sent messages, and drop the connections of hosts that have vanished."""
        sessions = self._sessions
        for session, peer in self._peers.items():
            if peer.has_received:
                session.received_at = sessions.now
                peer.has_received = False
        self._connection_fds = {
            route: fd for route, fd in self._connection_fds.items() if route in sessions.by_route
        }
        if self._is_remote:
            for route, fd in self._connection_fds.items():
                session = sessions.by_route[route]
                if sessions.now - session.received_at > SILENCE_SECONDS and tcp.is_peer_unresponsive(fd):
                    sessions.remove_route(session)

    def _handle_send_errors(self) -> None:
        self._sessions.now = time.monotonic()
        self._state.has_send_error = False
        for session, peer in self._peers.items():
            if peer.send_error:
                self._sessions.handle_send_result(session, sockets.get_send_result(peer.send_error))
                peer.send_error = 0

    def _update_peers(self) -> None:
        """Rebuild the tables of peers if a session has attached or detached, or --pub has changed."""
        source = self._sessions.revision, self._pub.reader_index if self._pub else None
        if source == self._peers_source:
            return
        self._peers_source = source
        for peer in self._peers.values():
            peer.route_bytes = 0
        self._peers = {}
        producer_count = 0
        for route, session in self._sessions.by_route.items():
            if not session.streams_over_zmq:
                continue
            if isinstance(session, ProducerSession):
                peer = self._producer_peers[producer_count]
                producer_count += 1
            else:
                peer = self._reader_peers[session.index]
            peer.socket = self._state.router_socket
            peer.index = session.index
            peer.route_bytes = len(route)
            write_bytes(peer.route, route)
            self._peers[session] = peer
        self._state.producer_count = producer_count
        if self._pub and self._pub.reader_index is not None:
            self._reader_peers[self._pub.reader_index] = Peer(socket=self._pub.socket.underlying)

    def _update_pull(self, pull: PullSocket) -> None:
        state = self._state
        is_paused = pull.has_pending_batch or self._store.state.is_closing
        state.pull_socket = 0 if is_paused else pull.socket.underlying
        sender = pull.last_sender
        if sender != self._pull_sender:
            self._pull_sender = sender
            state.pull_stream_index = sender.stream_index if sender else NO_STREAM
            if sender:
                write_bytes(state.pull_template, build_template(sender.header, ingress.PARTICLES_FIELDS))
