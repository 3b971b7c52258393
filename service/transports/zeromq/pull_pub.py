"""The --pull and --pub sockets, for tools that speak only plain ZeroMQ. Neither can acknowledge."""

import logging
import secrets
from collections import OrderedDict
from typing import NamedTuple

import numpy as np
import zmq

from persist.array_types import Array
from persist.data.particles import ParticleConverter
from persist.data.stream_description import StreamDescription, require_client_name
from persist.errors import InputError, ProtocolError
from persist.limits import MAX_HEADER_BYTES, MAX_POSITION, MAX_PRODUCERS
from persist.protocol import codec, messages
from persist.service.control.control_plane import ControlPlane
from persist.service.dispatch.outputs import PROJECTIONS
from persist.service.dispatch.tables import MESSAGE
from persist.service.store.tables import VIEWER
from persist.service.transports.zeromq import sockets

log = logging.getLogger("persist.service")

PULL_DTYPES = ("float64", "float32", "int64", "int32")
MAX_NAME_LENGTH = 48  # leaves room for the random suffix
WARNING_INTERVAL_SECONDS = 1.0

# XPUB reports the first subscription to a prefix, and the end of the last. These are for the empty prefix.
SUBSCRIBE = b"\1"
UNSUBSCRIBE = b"\0"


class PendingBatch(NamedTuple):
    header: messages.Particles
    particles: Array


class PullSender(NamedTuple):
    header: messages.Particles  # with `first` zero
    stream_index: int


class PullSocket:
    """A full store holds the senders back, because the socket is then left unread."""

    def __init__(self, socket: zmq.Socket[bytes], control: ControlPlane) -> None:
        self.socket = socket
        self.last_sender: PullSender | None = None  # set only if its particles need no conversion
        self._control = control
        self._store = control.store
        self._converter = ParticleConverter(control.store.dtype)
        self._dtype_name = control.store.dtype.name
        self._stream_indices: OrderedDict[str, int] = OrderedDict()  # least recently used first
        self._pending: PendingBatch | None = None
        self._warned_at = -WARNING_INTERVAL_SECONDS

    @property
    def has_pending_batch(self) -> bool:
        return self._pending is not None

    def handle_frame(self, frame: bytes | None) -> None:
        """None stands for a message of several frames."""
        try:
            self._pending = self._decode_batch(frame)
        except (InputError, ProtocolError) as error:
            self._control.refused_count += 1
            now = self._control.sessions.now
            if now - self._warned_at >= WARNING_INTERVAL_SECONDS:
                self._warned_at = now
                log.warning("refused a message on --pull: %s", error)

    def accept_pending(self) -> bool:
        """Accept as much of the pending batch as the store has space for. Returns whether that was any."""
        store = self._store
        if self._pending is None or store.state.is_closing:
            return False
        header, particles = self._pending
        self.last_sender = None
        stream_index = self._get_or_open_stream(header)
        if stream_index is None:
            return False
        if header.dtype == self._dtype_name:
            self.last_sender = PullSender(header._replace(first=0), stream_index)
        stream = store.streams[stream_index]
        if header.first > stream.accepted:
            store.state.position_skip_total += 1
        store.skip_to_position(stream_index, header.first)
        store.grant_credit(stream_index)
        count = min(len(particles), stream.limit - header.first)
        if count:
            store.accept_payload(stream_index, particles[:count], count, has_polarity=False)
        store.revoke_credit(stream_index)
        self._pending = None
        if count < len(particles):
            self._pending = PendingBatch(header._replace(first=header.first + count), particles[count:])
        return count > 0

    def _decode_batch(self, frame: bytes | None) -> PendingBatch | None:
        if frame is None:
            raise ProtocolError("a message is one frame")
        header, payload = codec.decode_message(frame, MAX_HEADER_BYTES)
        if type(header) is not messages.Particles:
            raise ProtocolError("only `particles` messages are for this socket")
        if header.producer not in self._stream_indices:
            require_client_name(header.producer, MAX_NAME_LENGTH)
        if header.dtype not in PULL_DTYPES:
            raise InputError(f"dtype is one of {', '.join(PULL_DTYPES)}, not {header.dtype[:16]!r}")
        if not 0 <= header.first <= MAX_POSITION:
            raise InputError(f"a position lies between 0 and 2**62, but first={header.first}")
        dtype = np.dtype(header.dtype)
        if len(payload) % (3 * dtype.itemsize):
            raise InputError(
                f"the payload must be whole particles of {dtype}, but has {len(payload):,} bytes"
            )
        if not payload:
            return None
        return PendingBatch(
            header, self._converter.convert_batch(np.frombuffer(payload, dtype).reshape(-1, 3))
        )

    def _get_or_open_stream(self, header: messages.Particles) -> int | None:
        """A sender whose position goes back begins a new stream: consumers would drop its particles as replays."""
        store = self._store
        stream_index = self._stream_indices.pop(header.producer, None)
        if stream_index is not None and header.first < store.streams[stream_index].accepted:
            store.end_stream(stream_index, is_clean=True)
            stream_index = None
        if stream_index is None:
            if len(self._stream_indices) >= MAX_PRODUCERS:
                _, oldest_index = self._stream_indices.popitem(last=False)
                store.end_stream(oldest_index, is_clean=True)
            name = f"{header.producer}.{secrets.token_hex(6)}"
            stream_index = store.open_stream(StreamDescription(name), 0)
            if stream_index is None:
                return None
            self._control.consumers.announce_stream(name, 0)
        self._stream_indices[header.producer] = stream_index
        return stream_index


class PubSocket:
    """A viewer, for as long as anybody subscribes."""

    def __init__(self, socket: zmq.Socket[bytes], control: ControlPlane) -> None:
        self.socket = socket
        self.reader_index: int | None = None
        self._store = control.store
        self._dispatcher = control.dispatcher

    def handle_subscriptions(self) -> None:
        while sockets.has_message(self.socket):
            frame = self.socket.recv(copy=False)
            if frame.bytes == SUBSCRIBE and self.reader_index is None:
                sockets.set_send_buffer_size(frame.get(zmq.SRCFD))
                self.reader_index = self._store.add_reader(VIEWER, self._store.state.head)
                self._dispatcher.subscribe(self.reader_index, PROJECTIONS, MESSAGE)
            elif frame.bytes == UNSUBSCRIBE and self.reader_index is not None:
                self._dispatcher.unsubscribe(self.reader_index)
                self._store.remove_reader(self.reader_index)
                self.reader_index = None
