"""The service's real logic without sockets or a clock: frames and the time go in, and frames come out."""

import functools
import itertools
from collections import deque

import numpy as np

from persist.compute.projector import Projector
from persist.limits import MIN_STORE_BYTES
from persist.options import Options
from persist.protocol import shm_layout
from persist.service import Settings
from persist.service.control.control_plane import ControlPlane
from persist.service.control.sessions import SendResult
from persist.service.dispatch import scheduler
from persist.service.dispatch.dispatcher import Dispatcher
from persist.service.dispatch.reductions import results
from persist.service.dispatch.tables import BLOCKED, NO_BLOCK
from persist.service.store.store import Store
from persist.service.transports.zeromq import framing
from tests.support.oracle import make_scaling_bank

_routes = (b"%d" % number for number in itertools.count())


@functools.cache
def _get_projector(make_bank, first_matrix, matrix_count):
    bank = make_bank(first_matrix + matrix_count)[first_matrix:]
    options = Options("cpu", buffer_bytes=24 * matrix_count * 300, threads=1)
    return Projector(bank, "float64", options, buffers=shm_layout.BUFFER_COUNT)


class InProcessConnection:
    """One client's connection. The client appends frames to `to_service`, and pops them from `to_client`."""

    def __init__(self, service):
        self.service = service
        self.route = next(_routes)
        self.to_service = deque()
        self.to_client = deque()

    def deliver(self, max_frames=None):
        """Pass queued frames to the service, and let it send all the blocks and acks that it can."""
        count = len(self.to_service) if max_frames is None else min(max_frames, len(self.to_service))
        for _ in range(count):
            self.service.receive(self.route, self.to_service.popleft())
        self.service.send_pending()

    def interrupt(self, lost_to_service=0, lost_to_client=0):
        """Reconnect with a new route. As with ZeroMQ, queued frames are lost or go to the new connection."""
        self.route = next(_routes)
        for _ in range(min(lost_to_service, len(self.to_service))):
            self.to_service.popleft()
        for _ in range(min(lost_to_client, len(self.to_client))):
            self.to_client.pop()

    def is_attached(self):
        """Returns whether the service has completed a handshake on the current route."""
        return self.service.is_attached(self.route)

    def close(self):
        if self in self.service.connections:
            self.service.connections.remove(self)


class InProcessService:
    """Computes in float64 with `matrix_count` matrices of `make_bank`'s bank, and has the smallest store."""

    def __init__(self, matrix_count=2, *, first_matrix=0, grace=10, shard=False, make_bank=make_scaling_bank):
        self._projector = _get_projector(make_bank, first_matrix, matrix_count)
        self._settings = Settings(store_bytes=MIN_STORE_BYTES, grace=grace, shard=shard)
        self.matrix_range = range(first_matrix, first_matrix + matrix_count)
        self.connections = []
        self.now = 0.0
        self.restart()

    def connect(self):
        self.connections.append(InProcessConnection(self))
        return self.connections[-1]

    def restart(self):
        """Lose all state, as after SIGKILL. The caller interrupts each of `connections`."""
        self._is_woken = False
        self.store = Store(self._projector.bank, self._settings.store_bytes, is_lossy=False)
        self.dispatcher = Dispatcher(self._projector, self.store)
        self.control = ControlPlane(
            self.store, self.dispatcher, self._settings, Options("cpu"), self._send_frame, self._wake_loop
        )
        self.control.sessions.start_grace_period(self.now)
        self._frames = framing.create_frame_tables(self.store)

    def receive(self, route, frame):
        self.control.handle_frame(route, frame)

    def send_pending(self):
        while self._send_round() or self._run_reductions():
            pass
        self.store.advance_watermarks()
        self.control.producers.send_due_acks()

    def advance_time(self, seconds):
        """Move `now` on, and run one tick: heartbeats, and the expiry of grace periods."""
        self.now += seconds
        self.control.sessions.now = self.now
        self.control.tick()

    def shut_down(self):
        self.control.shut_down()

    def is_attached(self, route):
        session = self.control.sessions.by_route.get(route)
        return session is not None and session.is_attached

    def assert_store_invariants(self):
        """The store's totals equal the sums over its streams, and credit never exceeds the free space."""
        state = self.store.state
        streams = [self.store.streams[index] for index in self.store.stream_indices.values()]
        assert state.reserved_count == sum(stream.limit - stream.accepted for stream in streams)
        assert state.stored_count == sum(stream.accepted - stream.released for stream in streams)
        assert state.stored_count <= state.capacity - state.reserved_count
        assert state.undelivered_count == sum(stream.accepted - stream.delivered for stream in streams)

    def _wake_loop(self):
        self._is_woken = True

    def _run_reductions(self):
        """As `Service`, but it waits for each reducer. Returns whether there was anything to do."""
        if self.control.reducers.used_bytes:
            self.control.reducers.wait_until_idle()
        if self._is_woken:
            self._is_woken = False
            self.control.resume_reductions()
        elif self.dispatcher.state.has_deferred_reduction:
            self.control.run_reductions()
        else:
            return False
        return True

    def _send_round(self):
        """As `transports.zeromq.egress.send_blocks`, with queues in place of sockets. Returns whether it sent any."""
        tables = self.store.tables, self.dispatcher.tables
        block = self.dispatcher.block
        consumers = {consumer.index: consumer for consumer in self.control.consumers.by_name.values()}
        has_sent = False
        while (result := scheduler.next_message_block(*tables, int(self.now * 1e9))) != NO_BLOCK:
            if result == BLOCKED:
                self.dispatcher.unblock()
                continue
            frame = np.empty(framing.encode_block_header(self.dispatcher.tables, self._frames), np.uint8)
            framing.write_frame(*tables, self._frames, frame.ctypes.data)
            for reader_index in block.recipients[: block.recipient_count]:
                send_result = self._send_frame(consumers[reader_index].route, frame.data)
                self.control.sessions.handle_send_result(consumers[reader_index], send_result)
                if send_result is SendResult.SENT:
                    results.record_block_sent(*tables, reader_index)
            scheduler.finish_message_block(self.dispatcher.tables)
            has_sent = True
        return has_sent

    def _send_frame(self, route, frame):
        for connection in self.connections:
            if connection.route == route:
                connection.to_client.append(frame)
                return SendResult.SENT
        return SendResult.DISCONNECTED
