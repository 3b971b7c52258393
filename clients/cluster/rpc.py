"""Requests that a cluster's consumer sends to one shard, outside that shard's stream of blocks."""

import math
from collections.abc import Callable, Hashable

import numpy as np

from persist.array_types import Array
from persist.clients.cluster.directory import Directory
from persist.clients.selection import Selection, encode_selection
from persist.clients.session.replies import decode_reply
from persist.errors import ProtocolError
from persist.protocol import codec, messages

MAX_REQUEST_PARTICLES = 2048  # they fit in one message with the longest list of matrix indices
RETRY_SECONDS = 1.0  # doubles with each retry, so that a reply gets through a slow network
MAX_RETRY_SECONDS = 8.0


class ShardRpcClient:
    """One request at a time, on a connection of its own, so that no block delays the reply.

    No method waits: repeat the call with the same arguments until it returns the result.
    """

    def __init__(self, directory: Directory, index: int) -> None:
        self._transport = directory.create_transport(index)
        self._dtype = directory.service_info.dtype
        self._encode = codec.Encoder().encode
        self._request_key: Hashable = None
        self._request_frame = b""
        self._ticket = 0
        self._result: Array | None = None
        self._retry_at = -math.inf
        self._retry_seconds = RETRY_SECONDS

    @property
    def is_waiting(self) -> bool:
        return self._result is None and self._transport.connection_count > 0

    def fileno(self) -> int:
        return self._transport.fileno()

    def fetch_particles(self, epoch: str, sequence: int, count: int) -> Array | None:
        """Returns up to `count` stored particles, with shape (N, 1, 3). N is 0 if the shard no longer has them."""

        def encode_request(ticket: int) -> bytes:
            return self._encode(messages.Fetch(ticket, epoch, sequence, count))

        return self._poll_request((messages.Fetch, epoch, sequence), encode_request)

    def project_particles(
        self, producer: str, first: int, particles: Array, selection: Selection
    ) -> Array | None:
        """Returns the projections of a non-empty prefix of `particles`."""

        def encode_request(ticket: int) -> bytes:
            encoded = encode_selection(selection)
            rows = np.ascontiguousarray(particles[:MAX_REQUEST_PARTICLES])
            return self._encode(
                messages.Project(ticket, len(rows), encoded.transforms), rows, encoded.payload
            )

        return self._poll_request((messages.Project, producer, first), encode_request)

    def clear_request(self) -> None:
        self._request_key = None
        self._result = None

    def close(self) -> None:
        self._transport.close()

    def _poll_request(self, key: Hashable, encode_request: Callable[[int], bytes]) -> Array | None:
        transport = self._transport
        if not transport.open_without_waiting():
            return None
        if key != self._request_key:
            self.clear_request()
            self._ticket += 1
            self._request_frame = encode_request(self._ticket)
            self._retry_at = -math.inf
            self._retry_seconds = RETRY_SECONDS
            self._request_key = key
            transport.reset_silence()
        while self._result is None:
            now = transport.clock()
            if now >= self._retry_at:
                transport.send(self._request_frame)
                self._retry_at = now + self._retry_seconds
                self._retry_seconds = min(2 * self._retry_seconds, MAX_RETRY_SECONDS)
            connection_count = transport.connection_count
            frame = transport.receive()
            if frame is None:
                break
            message, payload = decode_reply(frame)
            if transport.connection_count != connection_count:  # the request was lost with the old socket
                self._retry_at = -math.inf
            elif type(message) is messages.Rows and message.ticket == self._ticket:
                self._result = self._decode_rows(message, payload)
        return self._result

    def _decode_rows(self, header: messages.Rows, payload: memoryview) -> Array:
        try:
            return np.frombuffer(payload, self._dtype).reshape(header.count, header.matrices, 3)
        except ValueError:
            raise ProtocolError(
                f"a reply's payload of {len(payload):,} bytes does not match its header "
                f"(count={header.count}, matrices={header.matrices})"
            ) from None
