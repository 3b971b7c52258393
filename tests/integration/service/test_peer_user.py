"""Keyless TCP on loopback admits only the service's own user."""

import contextlib
import os
import socket

import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from persist.clients import Consumer, Producer, status
from persist.service import Settings
from persist.service.transports.zeromq import peer_user
from persist.service.transports.zeromq.listeners import Listeners
from tests.support.clusters import find_free_port
from tests.support.oracle import make_particles
from tests.support.other_user import OTHER_UID, STATUS_SCRIPT, requires_root, run_as_other_user
from tests.support.raw_peers import connect_socket
from tests.support.services import assert_round_trip, assert_sequential_blocks, receive_blocks

# Prints whether the ZeroMQ handshake succeeds. No message passes in either direction before it has.
HANDSHAKE_SCRIPT = """
    with zmq.Context() as context, context.socket(getattr(zmq, sys.argv[2])) as peer:
        peer.linger = 0
        peer.ipv6 = "[" in sys.argv[1]
        with peer.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED) as monitor:
            peer.connect(sys.argv[1])
            event = int.from_bytes(monitor.recv_multipart()[0][:2], sys.byteorder)
            peer.disable_monitor()
    print("admitted" if event == zmq.EVENT_HANDSHAKE_SUCCEEDED else "disconnected")
"""


def has_ipv6_loopback():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


@pytest.fixture(params=["127.0.0.1", "[::1]"])
def host(request):
    if request.param == "[::1]" and not has_ipv6_loopback():
        pytest.skip("this machine has no IPv6 loopback address")
    return request.param


@requires_root
@pytest.mark.slow
def test_every_socket_refuses_other_user_and_serves_own(serve):
    address, pull, pub = (f"tcp://127.0.0.1:{find_free_port()}" for _ in range(3))
    service = serve(address=address, pull=pull, pub=pub)
    with Consumer(address, transport="zmq") as consumer, Producer(address, transport="zmq") as producer:
        output = run_as_other_user(STATUS_SCRIPT, address)
        assert output.startswith("Refused") and "belong to another user" in output
        assert run_as_other_user(HANDSHAKE_SCRIPT, pull, "PUSH") == "disconnected\n"
        assert run_as_other_user(HANDSHAKE_SCRIPT, pub, "SUB") == "disconnected\n"
        producer.push(make_particles(0, 10))
        assert_sequential_blocks(receive_blocks(consumer, 10))
    assert_round_trip(address)
    assert status(address)["accepted"] == 20
    assert service.log.count(f"refused a connection of uid {OTHER_UID}") == 1


@requires_root
@pytest.mark.parametrize(("insecure", "expected"), [(False, "disconnected\n"), (True, "admitted\n")])
def test_insecure_admits_other_user(host, insecure, expected):
    with Listeners(Settings(insecure=insecure)) as listeners:
        _, address = listeners.listen(zmq.ROUTER, f"tcp://{host}:*")
        assert run_as_other_user(HANDSHAKE_SCRIPT, address, "DEALER") == expected


@pytest.mark.parametrize("is_client_ipv6", [False, True])
def test_own_user_is_admitted(zmq_context, host, is_client_ipv6):
    with Listeners(Settings()) as listeners:
        listener, address = listeners.listen(zmq.PULL, f"tcp://{host}:*", rcvtimeo=10_000)
        zmq_context.ipv6 = is_client_ipv6 or "[" in host
        with connect_socket(zmq_context, zmq.PUSH, address) as sender:
            sender.send(b"message")
            assert listener.recv() == b"message"


def test_connection_is_refused_if_its_user_cannot_be_read(zmq_context, monkeypatch, caplog):
    def fail_to_read():
        raise PermissionError("/proc/net/tcp")

    monkeypatch.setattr(peer_user, "read_connection_owners", fail_to_read)
    with Listeners(Settings()) as listeners, zmq_context.socket(zmq.PUSH) as sender:
        listener, address = listeners.listen(zmq.PULL, "tcp://127.0.0.1:*")
        with sender.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED) as monitor:
            sender.connect(address)
            sender.send(b"message")
            assert recv_monitor_message(monitor)["event"] == zmq.EVENT_DISCONNECTED
            sender.disable_monitor()
        assert not listener.poll(0)
    assert "its user could not be checked" in caplog.text


def test_closed_socket_has_no_owner():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as peer,
    ):
        ports = peer.getsockname()[1], server.getsockname()[1]

        def find_owners():
            owners = peer_user.read_connection_owners()
            return [uid for (local, remote), uid in owners.items() if (local.port, remote.port) == ports]

        assert find_owners() == [os.geteuid()]
        peer.close()
        assert find_owners() == []
