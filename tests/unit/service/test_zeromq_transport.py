"""The ZeroMQ transport validates what it handles without Python, and keeps its sockets private."""

import os
import socket
import stat
import struct

import pytest
import zmq

from persist.clients import Consumer, Producer
from persist.protocol import messages
from persist.service import Settings
from persist.service.transports.zeromq.listeners import Listeners
from tests.support.oracle import make_particles
from tests.support.raw_peers import encode_consume, encode_message, encode_produce, receive_until
from tests.support.services import assert_sequential_blocks, receive_blocks, wait_until


def test_invalid_push_is_not_accepted(start_service, connect_socket):
    service = start_service()
    client = connect_socket(zmq.DEALER, service.address)
    cases = [
        (messages.Push(0, 2, False), 1, messages.Refusal),
        (messages.Push(0, 1, True), 1, messages.Refusal),
        (messages.Push(0, 0, False), 0, messages.Refusal),
        (messages.Push(0, 2**61 + 1, False), 1, messages.Refusal),  # its size overflows to one particle's
        (messages.Push(1, 1, False), 1, messages.Reset),
    ]
    for attempt, (push, particle_count, expected_class) in enumerate(cases, 1):
        client.send(encode_produce("p", attempt))
        client.send(encode_message(push, make_particles(0, particle_count)))
        reply, _ = receive_until(client, messages.Refusal, messages.Reset)
        assert type(reply) is expected_class
    assert service.stats()["accepted"] == 0


@pytest.mark.parametrize("message_name", ["taken", "leave", "consume"])
def test_acknowledging_unsent_particles_is_refused(start_service, connect_socket, message_name):
    service = start_service()
    client = connect_socket(zmq.DEALER, service.address)
    client.send(encode_consume("c"))
    epoch = receive_until(client, messages.Welcome)[0].epoch
    with Producer(service.address) as producer:
        for position in range(20):  # the window closes after 16 blocks
            producer.push(make_particles(position, 1))
            producer.flush()
            if position < 16:
                receive_until(client, messages.Block)
        frames = {
            "taken": encode_message(messages.Taken(epoch, 17)),
            "leave": encode_message(messages.Leave("c", epoch, 17)),
            "consume": encode_consume("c", 2, epoch, 17),
        }
        client.send(frames[message_name])
        refusal, _ = receive_until(client, messages.Refusal, messages.Block, messages.Done, messages.Welcome)
        assert refusal == messages.Refusal("sequence=17 has not been sent; the valid range is 0..16")
        assert service.stats()["undelivered"] == 20

        client.send(encode_message(messages.Taken(epoch, 16)))
        block, _ = receive_until(client, messages.Block)
        assert (block.first, block.count) == (16, 4)


def test_longest_routes_are_distinguished(start_service, connect_socket):
    address = start_service().address
    with Consumer(address) as consumer:
        clients = {name: connect_socket(zmq.DEALER, address, name.encode().ljust(255, b"r")) for name in "ab"}
        for name, client in clients.items():
            client.send(encode_produce(name))
            receive_until(client, messages.Ack)
        for first in range(3):
            for name, client in clients.items():
                client.send(encode_message(messages.Push(first, 1, False), make_particles(first, 1)))
                block = consumer.receive(10)
                assert block.producer == name
                assert_sequential_blocks([block], first)


def test_route_beyond_zmtp_limit_is_refused(start_service):
    """libzmq would not send one, but accepts it from another implementation. So this speaks ZMTP itself."""
    address = start_service().address
    ready = b"\5READY\x0bSocket-Type\0\0\0\6DEALER\x08Identity" + struct.pack(">I", 300) + b"r" * 300
    handshake = encode_consume("c")
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(10)
        client.connect(address.removeprefix("ipc://"))
        client.sendall(b"\xff" + bytes(8) + b"\x7f\3\0" + b"NULL".ljust(52, b"\0"))
        client.sendall(struct.pack(">BQ", 6, len(ready)) + ready)
        received = b""
        while b"ROUTER" not in received:
            received += client.recv(4096)
        client.sendall(bytes([0, len(handshake)]) + handshake)
        assert b"255 bytes" in client.recv(4096)
        with Consumer(address) as consumer, Producer(address) as producer:
            producer.push(make_particles(0, 2))
            assert_sequential_blocks(receive_blocks(consumer, 2))


def test_reconnected_route_is_tracked_on_its_new_connection(start_service, connect_socket, monkeypatch):
    fds = []
    monkeypatch.setattr("persist.service.transports.zeromq.sockets.set_send_buffer_size", fds.append)
    address = start_service().address
    for attempt in 1, 2:
        client = connect_socket(zmq.DEALER, address, b"same")
        client.send(encode_produce("p", attempt))
        receive_until(client, messages.Welcome)
        wait_until(lambda attempt=attempt: len(fds) == attempt, 2)
        client.close(0)
        wait_until(lambda: not os.path.exists(f"/proc/self/fd/{fds[-1]}"))
        # This takes the old descriptor. By its reply, the router has also dropped the old route.
        other = connect_socket(zmq.DEALER, address)
        other.send(encode_message(messages.Status()))
        receive_until(other, messages.Report)


def test_ipc_socket_is_private_without_changing_the_umask(tmp_path, connect_socket, monkeypatch):
    path = tmp_path / "s"
    monkeypatch.setattr(os, "umask", lambda _: pytest.fail("the umask is shared with other threads"))
    with Listeners(Settings()) as listeners:
        receiver, address = listeners.listen(zmq.PULL, f"ipc://{path}", rcvtimeo=10_000)
        assert address == f"ipc://{path}"
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        connect_socket(zmq.PUSH, address).send(b"frame")
        assert receiver.recv() == b"frame"
    assert not path.exists()
