"""`ShmTransport`: opens and closes channels through a Unix socket, and keeps the compiled loop's tables."""

import contextlib
import functools
import hmac
import logging
import secrets
import select
import socket
import time
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import msgpack
import numba
import numpy as np
from numba import types

from persist.array_types import Array
from persist.data.stream_description import StreamDescription
from persist.jit.compiler import compile_entry_point
from persist.limits import BUFFER_SLOTS, MAX_CONSUMERS, MAX_PRODUCERS, MAX_STREAMS
from persist.protocol import shm_layout
from persist.protocol.shm_layout import HEADER_BYTES
from persist.service.control.control_plane import ControlPlane
from persist.service.control.sessions import ConsumerSession, ProducerSession, Session
from persist.service.dispatch.reductions.outputs import ReductionOutput
from persist.service.dispatch.tables import PAUSED, RESULT_RING, SHARED_BUFFER
from persist.service.records import Table, allocate_table, view_table
from persist.service.store.tables import MAX_READERS
from persist.service.transports.shm import egress, ingress, loop
from persist.service.transports.shm.tables import Channel, LoopState, LoopTables
from persist.system import cpu
from persist.system.memory import allocate_shared_array

log = logging.getLogger("persist.service")

SPIN_SECONDS = 0.002  # after the last particle; waking up again takes tens of microseconds
YIELD_AFTER_NS = 20_000
BRIEF_RUN_NS = 15_000  # less than any spin, so that the loop does not go to sleep in it

# Each check of the sockets is a system call. The second interval is for when particles may arrive on them.
EPOLL_INTERVAL_NS = 200_000
BUSY_EPOLL_INTERVAL_NS = 5_000

TOKEN_TIMEOUT_SECONDS = 5.0
MAX_PENDING_CONNECTIONS = 64


class _PendingConnection(NamedTuple):
    """A connection that has not sent its token yet."""

    connection: socket.socket
    accepted_at: float


@dataclass(eq=False)
class _OpenChannel:
    session: Session
    connection: socket.socket
    regions: tuple[Array | None, ...]  # keeps them mapped for the loop


class _ChannelTable:
    """The open channels of one role. They are kept contiguous, so that the loop polls no unused record."""

    def __init__(self, capacity: int) -> None:
        self.table = allocate_table(Channel, capacity)
        self.records = view_table(Channel, self.table)
        self.channels: list[_OpenChannel] = []

    def append(self, channel: _OpenChannel, channel_record: Channel) -> None:
        self.records[len(self.channels)] = channel_record
        self.channels.append(channel)

    def remove(self, number: int) -> None:
        self.records[number] = self.records[len(self.channels) - 1]
        self.channels[number] = self.channels[-1]
        self.channels.pop()


class ShmTransport:
    def __init__(self, control: ControlPlane, epoll: select.epoll) -> None:
        self._control = control
        self._sessions = control.sessions
        self._store = control.store
        self._dispatcher = control.dispatcher
        self._epoll = epoll
        self._pending_connections: dict[int, _PendingConnection] = {}  # by descriptor
        self.channels: dict[int, _OpenChannel] = {}  # by descriptor
        self._producers = _ChannelTable(MAX_PRODUCERS)
        self._consumers = _ChannelTable(MAX_CONSUMERS)
        self._spin_ns = int(cpu.get_shm_spin_seconds(SPIN_SECONDS) * 1e9)
        self._is_sleeping = False

        status_bytes = HEADER_BYTES + shm_layout.BUFFER_COUNT * BUFFER_SLOTS
        self._status, self._status_file = allocate_shared_array((status_bytes,), np.uint8)
        self._dispatcher.state.shared_status_address = self._status.ctypes.data
        self._descriptions = np.zeros((MAX_STREAMS, shm_layout.DESCRIPTION_BYTES), np.uint8)
        self._store.description_callbacks.append(self._encode_description)

        self._tables = LoopTables(
            allocate_table(LoopState, 1),
            self._producers.table,
            self._consumers.table,
            cast(Table[int], np.zeros(MAX_READERS, np.int64)),
        )
        self._state = state = view_table(LoopState, self._tables.state)[0]
        state.status_address = self._status.ctypes.data
        state.descriptions_address = self._descriptions.ctypes.data
        state.poll_entry[0] = epoll.fileno() | select.POLLIN << 32
        state.yield_after_ns = YIELD_AFTER_NS if cpu.has_spare_cores() else 0

        table_types = self._dispatcher.table_types
        channel_type = numba.from_dtype(np.dtype(cast(Any, Channel)))
        self._run_loop = compile_entry_point(
            loop.run_loop, *table_types, numba.typeof(self._tables), types.int64, types.int64, types.boolean
        )
        self._read_particles = compile_entry_point(
            ingress.read_particles, self._store.tables_type, channel_type
        )
        self._read_acknowledgement = compile_entry_point(
            egress.read_acknowledgement, *table_types, channel_type
        )

        socket_name = f"persist-{secrets.token_hex(12)}"
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._listener.bind(f"\0{socket_name}")  # abstract, so it leaves no file; each peer's user is checked
        self._listener.listen(MAX_PRODUCERS + MAX_CONSUMERS)
        epoll.register(self._listener, select.EPOLLIN)
        if shm_layout.IS_SUPPORTED:
            self._sessions.shm_socket_name = socket_name

    def close(self) -> None:
        for channel in self.channels.values():
            channel.connection.close()
        for pending in self._pending_connections.values():
            pending.connection.close()
        self._listener.close()
        self._status_file.close()

    def _encode_description(self, stream_index: int, description: StreamDescription) -> None:
        packed = msgpack.packb(description)
        self._descriptions[stream_index, : len(packed) + 1] = [len(packed), *packed]

    # The loop.

    def run(self, deadline: float, expects_socket_traffic: bool, returns_on_change: bool) -> bool:
        """Serve the channels until the deadline, or until Python is needed. Returns whether the caller may sleep."""
        state = self._state
        state.epoll_interval_ns = BUSY_EPOLL_INTERVAL_NS if expects_socket_traffic else EPOLL_INTERVAL_NS
        progress_count = state.progress_count
        spin_ns = 0 if self._is_sleeping else self._spin_ns  # a tick alone is no reason to spin
        outcome = self._run_until(int(deadline * 1e9), spin_ns, returns_on_change)
        if self._is_sleeping:
            self._is_sleeping = state.progress_count == progress_count
        else:
            self._is_sleeping = outcome == loop.SLEEPING
        if outcome == loop.NEEDS_LAUNCH:
            self._dispatcher.projector.backend.process_pending()
        elif outcome == loop.NEEDS_RUNS:
            self._store.reserve_runs()
        return self._is_sleeping and outcome == loop.SLEEPING

    def run_briefly(self) -> None:
        """Serve busy channels between two steps of Python's work, to shorten their pause."""
        if self.channels and not self._is_sleeping:
            self._run_until(time.monotonic_ns() + BRIEF_RUN_NS, self._spin_ns, False)

    def _run_until(self, deadline_ns: int, spin_ns: int, returns_on_change: bool) -> int:
        tables = self._store.tables, self._dispatcher.tables, self._tables
        outcome: int = self._run_loop(*tables, deadline_ns, spin_ns, returns_on_change)
        if outcome == loop.DISPATCH_BLOCKED:
            self._dispatcher.unblock()
            # At once, before a message can change the projector's bank again.
            self._run_loop(*tables, time.monotonic_ns() + BRIEF_RUN_NS, self._spin_ns, False)
        return outcome

    # Connections.

    def handle_event(self, fd: int) -> None:
        if fd == self._listener.fileno():
            self._accept_connection()
        elif pending := self._pending_connections.pop(fd, None):
            self._authenticate_connection(pending.connection)
        elif channel := self.channels.get(fd):
            try:
                is_alive = bool(channel.connection.recv(4096))  # discards the bytes that woke the loop
            except OSError as error:
                is_alive = isinstance(error, BlockingIOError)
            if not is_alive:
                self._sessions.disconnect(channel.session)

    def tick(self) -> None:
        for fd, pending in list(self._pending_connections.items()):
            if self._sessions.now - pending.accepted_at > TOKEN_TIMEOUT_SECONDS:
                del self._pending_connections[fd]
                pending.connection.close()
        invalid_sessions = [
            channel.session
            for table in (self._producers, self._consumers)
            for number, channel in enumerate(table.channels)
            if table.records[number].has_invalid_position
        ]
        for session in invalid_sessions:
            log.warning(
                "client %s wrote an invalid position to shared memory, and was disconnected", session.name
            )
            self._control.refused_count += 1
            self._sessions.disconnect(session)

    def _accept_connection(self) -> None:
        with contextlib.suppress(OSError):  # the peer has disconnected, or the process is out of descriptors
            connection, _ = self._listener.accept()
            if len(self._pending_connections) >= MAX_PENDING_CONNECTIONS or not shm_layout.is_same_user(
                connection
            ):
                connection.close()
                return
            connection.setblocking(False)
            self._epoll.register(connection, select.EPOLLIN)
            self._pending_connections[connection.fileno()] = _PendingConnection(
                connection, self._sessions.now
            )

    def _authenticate_connection(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            token = connection.recv(shm_layout.TOKEN_BYTES)
            for session in self._sessions.by_route.values():
                is_expected = session.shm_token and not session.close_channel
                if is_expected and hmac.compare_digest(session.shm_token.encode(), token):
                    self._open_channel(session, connection)
                    return
        connection.close()

    def _open_channel(self, session: Session, connection: socket.socket) -> None:
        store = self._store
        is_producer = isinstance(session, ProducerSession)
        shared_files = [self._status_file]
        private_files = contextlib.ExitStack()
        results_region = None
        if is_producer:
            ring_slots = store.shm_credit
            descriptors_bytes = 0
            position = store.streams[session.index].accepted
        else:
            ring_slots = 0
            descriptors_bytes = shm_layout.DESCRIPTOR_SLOTS * shm_layout.DESCRIPTOR_BYTES
            position = store.readers[session.index].acknowledged
            output_file = self._dispatcher.projector.ring.output_file
            if isinstance(session, ConsumerSession) and isinstance(session.output, ReductionOutput):
                results_region, output_file = allocate_shared_array(
                    (session.output.max_payload_bytes,), np.uint8
                )
                private_files.enter_context(output_file)
            assert output_file
            shared_files.append(output_file)
        ring_bytes = ring_slots * (store.particle_bytes + 1)
        client_region, client_file = allocate_shared_array(
            (HEADER_BYTES + ring_bytes,), np.uint8, peer_writes=True
        )
        service_region, service_file = allocate_shared_array((HEADER_BYTES + descriptors_bytes,), np.uint8)
        # Fault the pages in now, or the first few hundred particles would each wait for one.
        client_region[:] = 0
        service_region[:] = 0
        client_region[:HEADER_BYTES].view(np.int64)[shm_layout.POSITION] = position
        with client_file, service_file, private_files:
            fds = [file.fileno() for file in (client_file, service_file, *shared_files)]
            socket.send_fds(
                connection, [shm_layout.GEOMETRY.pack(shm_layout.LAYOUT_VERSION, ring_slots)], fds
            )

        channel = _OpenChannel(session, connection, (client_region, service_region, results_region))
        channel_record = Channel(
            index=session.index,
            client_address=client_region.ctypes.data,
            service_address=service_region.ctypes.data,
            fd=connection.fileno(),
            ring_slots=ring_slots,
            results_address=0 if results_region is None else results_region.ctypes.data,
        )
        self.channels[connection.fileno()] = channel
        session.close_channel = functools.partial(self._close_channel, channel)
        if is_producer:
            self._producers.append(channel, channel_record)
        else:
            self._consumers.append(channel, channel_record)
            self._dispatcher.set_destination(
                session.index, SHARED_BUFFER if results_region is None else RESULT_RING
            )
        self._update_channel_numbers()

    def _close_channel(self, channel: _OpenChannel) -> None:
        """What the client wrote just before it disconnected still counts."""
        store = self._store
        if isinstance(channel.session, ProducerSession):
            number = self._producers.channels.index(channel)
            store.reserve_runs()
            while self._read_particles(store.tables, self._producers.table[number]):
                store.reserve_runs()
            self._producers.remove(number)
        else:
            number = self._consumers.channels.index(channel)
            self._read_acknowledgement(store.tables, self._dispatcher.tables, self._consumers.table[number])
            self._consumers.remove(number)
            self._dispatcher.set_destination(channel.session.index, PAUSED)
        self._update_channel_numbers()
        del self.channels[channel.connection.fileno()]
        self._epoll.unregister(channel.connection)
        channel.connection.close()

    def _update_channel_numbers(self) -> None:
        self._state.producer_count = len(self._producers.channels)
        self._state.consumer_count = len(self._consumers.channels)
        for number, channel in enumerate(self._consumers.channels):
            self._tables.consumer_numbers[channel.session.index] = number
