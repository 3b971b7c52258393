"""`Service`: assembles the layers, and alternates between the transports' loops on one thread."""

import contextlib
import logging
import os
import resource
import select
import time
from typing import Any, Self

from numpy.typing import ArrayLike, DTypeLike

from persist.compute.projector import Projector
from persist.errors import BackendError, InputError, format_install_hint
from persist.options import Options
from persist.protocol import codec, shm_layout
from persist.service.control.control_plane import ControlPlane
from persist.service.control.producers import ACK_INTERVAL_SECONDS
from persist.service.control.sessions import SendResult
from persist.service.dispatch.dispatcher import Dispatcher
from persist.service.monitoring.health import Health, MetricsSnapshot
from persist.service.settings import Settings, parse_metrics_address
from persist.service.store.latency import LatencyRecorder
from persist.service.store.store import Store
from persist.service.transports.shm.transport import ShmTransport
from persist.service.transports.zeromq.listeners import Listeners
from persist.service.transports.zeromq.tables import IDLE, PULL_MESSAGE, ROUTER_MESSAGE
from persist.service.transports.zeromq.transport import ZmqTransport
from persist.system.memory import reuse_large_blocks

log = logging.getLogger("persist.service")

TICK_SECONDS = 0.1
SUSPENDED_SECONDS = 1.0  # a tick this late means that the process was suspended
LAST_WINDOWS_SECONDS = 2.0  # at a shutdown, for sending the open windows of histograms
LAST_WINDOWS_POLL_SECONDS = 0.002
MAX_EVENTS_PER_POLL = 64
MIN_OPEN_FILES = 8192  # each client takes up to four descriptors, and the usual soft limit is 1,024


class Service:
    """Listens from its construction on, and serves within `run`. `metrics` is the URL of those, or None."""

    def __init__(
        self,
        bank: ArrayLike,
        settings: Settings | None = None,
        dtype: DTypeLike = "float64",
        options: Options | None = None,
    ) -> None:
        self._settings = settings = settings or Settings()
        options = options or Options()
        self._stop_count = 0
        self._is_drain_requested = False
        self.is_drained = False  # as of the last tick after `start_drain`
        _raise_open_file_limit()
        reuse_large_blocks()
        with contextlib.ExitStack() as stack:
            self._health = Health()
            self.metrics = self._start_metrics_server(stack)  # first, so that it answers during compilation
            self._projector = Projector(bank, dtype, options, buffers=shm_layout.BUFFER_COUNT, shared=True)
            stack.callback(self._projector.close)
            self._epoll = stack.enter_context(select.epoll())
            self._wake_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            stack.callback(os.close, self._wake_fd)
            self._epoll.register(self._wake_fd, select.EPOLLIN)

            self._store = Store(self._projector.bank, settings.store_bytes, settings.lossy)
            if self.metrics:
                self._latency = LatencyRecorder()
                self._store.state.latency_address = self._latency.address
            self._dispatcher = Dispatcher(self._projector, self._store)
            self._control = ControlPlane(
                self._store, self._dispatcher, settings, options, self._send_frame, self._wake_loop
            )
            stack.callback(self._control.close)
            # Closed after the ZeroMQ sockets, so that a client gets the shutdown message before its channel ends.
            self._shm = ShmTransport(self._control, self._epoll)
            stack.callback(self._shm.close)
            self._zmq = ZmqTransport(
                self._control, stack.enter_context(Listeners(settings)), settings, self._epoll
            )
            stack.callback(self._zmq.close)
            self._stack = stack.pop_all()
        self.address = self._zmq.address
        self.pull = self._zmq.pull_address
        self.pub = self._zmq.pub_address
        self._health.tick(self._take_metrics_snapshot)
        self._health.phase = "serving"

    def run(self) -> int:
        """Serve until `stop`, and then drain. Returns how many accepted particles were not delivered."""
        control = self._control
        control.sessions.start_grace_period(time.monotonic())
        try:
            while not self._stop_count:
                self._serve_until(time.monotonic() + TICK_SECONDS)
            self._stop_accepting()
            deadline = time.monotonic() + self._settings.drain
            log.info("stopping: delivering what is stored, for at most %g s", self._settings.drain)
            while not control.is_drained() and self._stop_count < 2 and time.monotonic() < deadline:
                self._serve_until(min(time.monotonic() + TICK_SECONDS, deadline))
            deadline = time.monotonic() + LAST_WINDOWS_SECONDS
            while self._dispatcher.reductions.finish_windows() and time.monotonic() < deadline:
                self._serve_until(time.monotonic() + LAST_WINDOWS_POLL_SECONDS)
        except BackendError as error:
            control.shut_down(fault=str(error))
            raise
        finally:
            self._health.phase = "stopped"
        return control.shut_down()

    def stop(self) -> None:
        """Safe in a signal handler or another thread. A second call cuts the drain short."""
        self._stop_count += 1

    def start_drain(self) -> None:
        """Stop accepting particles at the next tick, but keep serving until `stop`. Any thread may call this.

        A cluster's consumer needs every shard for every block, so no shard may stop until all have drained.
        """
        self._is_drain_requested = True

    def stats(self) -> dict[str, Any]:
        return self._control.get_status()

    def close(self) -> None:
        self._health.phase = "stopped"
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # The loop.

    def _serve_until(self, tick_at: float) -> None:
        control = self._control
        stop_count = self._stop_count
        while (now := time.monotonic()) < tick_at and self._stop_count == stop_count:
            control.sessions.now = now
            if now >= control.swap_reply_at:
                self._shm.run_briefly()
                control.send_swap_reply()
                self._shm.run_briefly()
            if self._dispatcher.state.has_deferred_reduction:
                control.run_reductions()
            has_pulled = self._zmq.poll_plain_sockets()
            self._store.advance_watermarks()
            control.producers.send_due_acks()

            deadline = min(tick_at, control.swap_reply_at)
            if has_pulled:
                deadline = now
            elif control.producers.has_delayed_acks:
                deadline = min(deadline, now + ACK_INTERVAL_SECONDS)
            self._run_transports(now, deadline)
            self._handle_events()
        self._tick(tick_at)

    def _run_transports(self, now: float, deadline: float) -> None:
        """The shared-memory loop spins, and returns when a socket is readable. Only the ZeroMQ loop sleeps."""
        # This follows every send from Python, since a ZeroMQ descriptor signals only changes.
        is_zmq_idle = self._run_zmq(0 if self._shm.channels else deadline, returns_on_progress=False)
        if not self._shm.channels:
            return
        has_zmq_clients = self._zmq.has_plain_sockets or len(self._control.sessions.by_route) > len(
            self._shm.channels
        )
        returns_on_change = has_zmq_clients and self._zmq.is_waiting_for_store()
        if (
            self._shm.run(deadline if is_zmq_idle else now, has_zmq_clients, returns_on_change)
            and is_zmq_idle
        ):
            self._run_zmq(deadline, returns_on_progress=True)

    def _run_zmq(self, deadline: float, returns_on_progress: bool) -> bool:
        """Returns whether there was nothing to do."""
        outcome = self._zmq.run(deadline, returns_on_progress)
        if outcome in (ROUTER_MESSAGE, PULL_MESSAGE):
            self._shm.run_briefly()
            self._zmq.handle_deferred_message(outcome)
        return outcome == IDLE

    def _handle_events(self) -> None:
        for fd, _ in self._epoll.poll(0, MAX_EVENTS_PER_POLL):
            if fd == self._wake_fd:
                os.eventfd_read(fd)
                self._shm.run_briefly()  # before and after, so that the swap's pause adds to no other
                self._control.sessions.now = time.monotonic()
                self._control.swap_uploaded_bank()
                self._control.resume_reductions()
                self._shm.run_briefly()
            else:
                self._shm.handle_event(fd)

    def _tick(self, due_at: float) -> None:
        sessions = self._control.sessions
        sessions.now = time.monotonic()
        if sessions.now - due_at > SUSPENDED_SECONDS:
            sessions.extend_grace_period(sessions.now - due_at)
        self._zmq.tick()
        self._projector.check_health()
        self._control.tick()
        self._shm.run_briefly()
        self._shm.tick()
        self._health.tick(self._take_metrics_snapshot)
        if self._is_drain_requested:
            self._stop_accepting()
            self.is_drained = self._control.is_drained()

    def _stop_accepting(self) -> None:
        self._store.state.is_closing = True
        self._health.phase = "draining"

    def _wake_loop(self) -> None:
        os.eventfd_write(self._wake_fd, 1)

    def _send_frame(self, route: bytes, frame: codec.Buffer) -> SendResult:
        return self._zmq.send_frame(route, frame)

    # Metrics.

    def _start_metrics_server(self, stack: contextlib.ExitStack) -> str | None:
        if self._settings.metrics is None:
            return None
        try:
            from persist.service.monitoring.http_server import MetricsServer
        except ModuleNotFoundError:
            raise InputError(f"--metrics needs prometheus-client; {format_install_hint('metrics')}") from None
        server = MetricsServer(*parse_metrics_address(self._settings.metrics), self._health)
        stack.callback(server.close)
        return server.url

    def _take_metrics_snapshot(self) -> MetricsSnapshot:
        state = self._store.state
        latency = self._latency.get_histogram()
        return self.stats() | {
            "delivered": latency.counts[-1],
            "latency": latency,
            "ring_used": self._dispatcher.count_unreleased_rows(),
            "ring_capacity": 2 * self._projector.ring.buffer_rows,
            "gaps": {
                "producer_lost": state.lost_producer_total,
                "consumer_lost": state.lost_consumer_total,
                "positions_skipped": state.position_skip_total,
            },
        }


def _raise_open_file_limit() -> None:
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, min(hard_limit, MIN_OPEN_FILES)), hard_limit))
