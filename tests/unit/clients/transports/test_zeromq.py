"""Reconnection of the ZeroMQ transport, on a manual clock."""

import contextlib

import pytest
import zmq

from persist.clients.transports.reconnect_timer import (
    MAX_RECONNECT_TIMEOUT_SECONDS,
    RECONNECT_TIMEOUT_SECONDS,
    ReconnectTimer,
)
from persist.clients.transports.zeromq import PROBE_FRAME, ZmqTransport
from tests.support.in_process_clients import ManualClock
from tests.support.services import wait_until

HEARTBEAT_SECONDS = 0.5


@pytest.fixture
def router(tmp_path_factory):
    with zmq.Context() as context, context.socket(zmq.ROUTER) as socket:
        socket.linger = 0
        socket.rcvtimeo = 10_000
        socket.bind(f"ipc://{tmp_path_factory.mktemp('z')}/socket")
        yield socket


def test_reconnect_timeout_resets_between_outages(router):
    clock = ManualClock()
    with contextlib.closing(ZmqTransport(router.last_endpoint.decode(), None, clock)) as transport:
        opening = transport.open(b"first", 1)
        next(opening)
        route, _ = router.recv_multipart()
        router.send_multipart([route, b"reply"])
        wait_until(lambda: next(opening, None) is None)
        assert transport.receive() == b"reply"
        for outage_count in range(1, 5):
            clock.advance(RECONNECT_TIMEOUT_SECONDS + 0.1)
            assert transport.receive() is None
            route, frame = router.recv_multipart()
            assert frame == PROBE_FRAME
            router.send_multipart([route, b"reset"])
            assert wait_until(lambda: clock.advance(0.005) or transport.receive()) == b"reset"
            assert transport.connection_count == 1 + outage_count
            for _ in range(10):
                clock.advance(HEARTBEAT_SECONDS)
                router.send_multipart([route, b"beat"])
                assert wait_until(transport.receive) == b"beat"


def test_reconnect_timeout_doubles_up_to_maximum():
    timer = ReconnectTimer(0.0)
    timeouts = []
    for _ in range(5):
        timer.record_reconnect(0.0)
        timer.record_frame(0.1)  # the reply to the new handshake
        timeouts.append(timer.timeout)
    assert timeouts == [4, 8, 16, MAX_RECONNECT_TIMEOUT_SECONDS, MAX_RECONNECT_TIMEOUT_SECONDS]


def test_reconnect_timeout_stays_raised_on_slow_network():
    timer = ReconnectTimer(0.0)
    timer.record_reconnect(0.0)
    for second in range(1, 60):  # each message takes 3 s
        timer.record_silence(second)
        assert not timer.is_probe_due(second)
        if second % 3 == 0:
            timer.record_frame(second)
    assert timer.timeout == 2 * RECONNECT_TIMEOUT_SECONDS
