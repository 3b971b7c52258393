"""Has one shard reduce a batch of particles, in as many requests as it needs."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from persist.clients.block import Block
from persist.clients.cluster.directory import Directory
from persist.clients.cluster.rpc import MAX_RETRY_SECONDS, RETRY_SECONDS
from persist.clients.connection.reducing import ReducingConnection
from persist.clients.reduced_block import ReducedBlock
from persist.clients.session.consumer import Subscription
from persist.clients.session.reducing import ReducingSession
from persist.limits import MAX_PAYLOAD_BYTES, MIB
from persist.protocol import codec, messages
from persist.protocol.reductions import OpenWindow
from persist.reductions import GateResult, Reduction

MIN_REQUEST_PARTICLES = 1024
MAX_BUFFERED_HIT_BYTES = 16 * MIB  # that one shard may be ahead of the others


class Batch(NamedTuple):
    """Particles for every shard to reduce. If there are none, the histogram's open window is closed."""

    particles: Block
    window: OpenWindow  # before the first particle
    is_window_complete: bool = False


class ShardReducer:
    """One request at a time. No method waits. `parts` are the replies for consecutive parts of the batch."""

    def __init__(self, directory: Directory, index: int, client_id: str, reduction: Reduction) -> None:
        subscription = Subscription(is_viewer=True, reduction=reduction)
        self.session = ReducingSession(client_id, subscription, "zmq", is_on_request=True)
        self.connection = ReducingConnection(self.session, directory.create_transport(index))
        self.parts: deque[ReducedBlock] = deque()
        self._encode = codec.Encoder().encode
        self._max_particles = MAX_PAYLOAD_BYTES // (3 * np.dtype(directory.service_info.dtype).itemsize + 1)
        self._request_particles = MIN_REQUEST_PARTICLES
        self._batch: Batch | None = None
        self._ticket = 0
        self._request: messages.Reduce | None = None
        self._request_attempt = 0  # of the session when the request was sent
        self._retry_at = -math.inf
        self._retry_seconds = RETRY_SECONDS

    @property
    def is_done(self) -> bool:
        if self._batch is None:
            return True
        particles = self._batch.particles
        return bool(self.parts) and self.parts[-1].end == particles.first + len(particles)

    def poll(self, batch: Batch | None) -> None:
        """Reads any reply, and sends the next request for `batch`. Another batch replaces the earlier one."""
        session = self.session
        connection = self.connection
        if batch is not self._batch:
            self._request = None
            self.parts.clear()
            self._batch = batch
        while session.pending_entry is not None or connection.poll_message():
            if session.pending_entry is not None:
                self._accept_reply(*session.pending_entry)
                session.pending_entry = None
        if session.is_draining:
            connection.restart_handshake()
        connection.send_keepalive()
        if batch is not None and session.is_established and not self.is_done:
            self._send_request(batch)

    def discard_parts(self, position: int) -> None:
        """Discards the parts before `position`, except for the last, from which the next request continues."""
        while len(self.parts) > 1 and self.parts[0].end <= position:
            self.parts.popleft()

    def _accept_reply(self, ticket: int, block: object) -> None:
        request = self._request
        if request is not None and request.ticket == ticket and isinstance(block, ReducedBlock):
            # A shard takes only what it can reduce in a time slice, so sending far more would be wasted.
            previous_count = 0 if block.count < request.count else self._request_particles
            self._request_particles = max(2 * block.count, previous_count, MIN_REQUEST_PARTICLES)
            self._request = None
            self.parts.append(block)

    def _send_request(self, batch: Batch) -> None:
        particles = batch.particles
        now = self.connection.clock()
        if self._request is None:
            if self._count_buffered_hit_bytes() > MAX_BUFFERED_HIT_BYTES:
                return
            window = self.parts[-1].open_window if self.parts else batch.window
            remaining_count = particles.first + len(particles) - window.position
            self._ticket += 1
            self._retry_at = -math.inf
            self._retry_seconds = RETRY_SECONDS
            self._request = messages.Reduce(
                self._ticket,
                particles.producer,
                window.position,
                min(remaining_count, self._request_particles, self._max_particles),
                particles.polarity is not None,
                window.start_position,
                window.first_time,
                batch.is_window_complete,
            )
        request = self._request
        if now >= self._retry_at or self._request_attempt != self.session.attempt:
            start = request.first - particles.first
            part = particles.slice_particles(start, start + request.count)
            polarity = b"" if part.polarity is None else part.polarity
            self.connection.transport.send(self._encode(request, part.projections, polarity))
            self._request_attempt = self.session.attempt
            self._retry_at = now + self._retry_seconds
            self._retry_seconds = min(2 * self._retry_seconds, MAX_RETRY_SECONDS)

    def _count_buffered_hit_bytes(self) -> int:
        """The other results are small beside their batch. The last part stays even when it has been merged."""
        results = [part.result for part in self.parts][:-1]
        return sum(array.nbytes for result in results if isinstance(result, GateResult) for array in result)
