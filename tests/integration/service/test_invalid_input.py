"""The documented limits, and malformed input. Neither may affect other clients."""

import contextlib
import functools
import itertools
import mmap
import os
import random
import socket
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import zmq

import persist
from persist import limits
from persist.clients import Consumer, Producer, set_bank, status
from persist.protocol import codec, messages, shm_layout
from tests.support.oracle import (
    make_particles,
    make_scaling_bank,
)
from tests.support.raw_peers import (
    connect_socket,
    encode_message,
    receive_message,
)
from tests.support.services import assert_sequential_blocks, create_cpu_service, receive_blocks, wait_until

VALID_MESSAGES = [
    messages.Produce("p", 1, "", "", 0, ((5, "ab"),), 1.5, (3, 4), "us", False),
    messages.Produce("q", 1, "old", "float64", 0, (), None, None, None, True),
    messages.Push(0, 2, False),
    messages.Sync(),
    messages.Finish(0),
    messages.Consume("c", 1, "", 0, True, (0, 2, 1), False),
    messages.Taken("e", 0),
    messages.Leave("c", "e", 0),
    messages.BankPart(3, 1, "float32"),
    messages.Particles("p", 0, "float64"),
    messages.Beat(0, True, ""),
]
EDGE_CASE_VALUES = [
    *(None, True, -1, 0, 2**63, 2**64 - 1, -(2**63), 1.5, float("nan")),
    *("", "x" * 99, b"\xff", {"a": 1}),
    *((), (1,), (2**63, 2**63), (2**64 - 1,) * 3, ((2**64 - 1, "x"),), ((), ()), (True, True), ("a", "b")),
]


def make_producer_handshake(name, use_shm=False):
    return messages.Produce(name, 1, "", "", 0, (), None, None, None, use_shm)


def make_consumer_handshake(name, is_viewer=False, use_shm=False):
    return messages.Consume(name, 1, "", 0, is_viewer, None, use_shm)


def test_store_larger_than_memory_is_rejected(tmp_path):
    with pytest.raises(persist.InputError, match="--store"):
        create_cpu_service(address=f"ipc://{tmp_path}/s", store_bytes=1 << 50)


def test_exceeded_limits_are_refused_without_affecting_clients(serve, zmq_context):
    address = serve(grace=0.2, store=4).address
    oversized_header = (limits.MAX_HEADER_BYTES + 1).to_bytes(4, "little") + bytes(70_000)
    with Consumer(address) as consumer, Producer(address) as producer:
        peer = connect_socket(zmq_context, zmq.DEALER, address)
        for frames, expected_reason in [
            ([oversized_header], "at most 65,536"),
            ([b"\3\0\0\0\x92\x02\xc0"], "version"),
            ([encode_message(messages.Status()), b"more"], "one frame"),
            ([encode_message(messages.BankPart(2**20 + 1, 0, "float64"), np.eye(3))], "1,048,576"),
            ([encode_message(messages.BankPart(1, 0, "int64"), np.eye(3))], "float64 or float32"),
            ([encode_message(make_consumer_handshake("a\nb"))], "name"),
        ]:
            peer.send_multipart(frames)
            assert expected_reason in receive_message(peer).reason
        connect_socket(zmq_context, zmq.DEALER, address).send(bytes(limits.MAX_MESSAGE_BYTES + 1))

        for max_clients, make_handshake in [
            (limits.MAX_CONSUMERS, functools.partial(make_consumer_handshake, is_viewer=True)),
            (limits.MAX_PRODUCERS, make_producer_handshake),
        ]:
            idle_peers = [connect_socket(zmq_context, zmq.DEALER, address) for _ in range(max_clients)]
            for index, idle_peer in enumerate(idle_peers):
                idle_peer.send(encode_message(make_handshake(f"n{index}")))
                reply = receive_message(idle_peer)
            assert f"limit of {max_clients}" in reply.reason
        for first in range(0, 300_000, 30_000):  # the idle producers' credit must leave space in the store
            producer.push(make_particles(first, 30_000))
            assert_sequential_blocks(receive_blocks(consumer, 30_000), first)

        for bank_index in range(limits.MAX_BANKS - 1):
            producer.set_bank(make_scaling_bank(10 + bank_index))
            producer.push(make_particles(0, 1))
        with pytest.raises(persist.Refused, match="16 banks"):
            producer.set_bank(make_scaling_bank(99))
        receive_blocks(consumer, limits.MAX_BANKS - 1)
        set_bank(address, make_scaling_bank(99))


def generate_mutated_frames(count, seed):
    """Yield valid messages of every kind with one field replaced, or with bytes of the header changed."""
    rng = random.Random(seed)
    encode = codec.Encoder().encode
    payload_bytes = 48
    valid_frames = [encode(message, bytes(payload_bytes)) for message in VALID_MESSAGES]
    for _ in range(count):
        if rng.random() < 0.3:
            message = rng.choice(VALID_MESSAGES)
            if message._fields:
                message = message._replace(**{rng.choice(message._fields): rng.choice(EDGE_CASE_VALUES)})
            yield encode(message, bytes(rng.choice([0, 3, 48, 72])))
            continue
        frame = bytearray(rng.choice(valid_frames))
        for _ in range(rng.randint(1, 3)):
            frame[int(rng.random() * (len(frame) - payload_bytes))] = rng.getrandbits(8)
        is_truncated = rng.random() < 0.2
        yield frame[: rng.randrange(len(frame))] if is_truncated else frame


def assert_next_batch_delivered(producer, consumer, particle_count):
    """Ignores the blocks and gaps of other producers."""
    position = producer.position
    producer.push(make_particles(position, particle_count))
    while position < producer.position:
        try:
            block = consumer.receive(20)
        except persist.Gap as gap:
            assert gap.producer != producer.id
            continue
        if block.producer == producer.id:
            assert_sequential_blocks([block], position)
            position += len(block.projections)


@pytest.mark.slow
def test_million_malformed_messages_do_not_affect_valid_stream(serve, zmq_context):
    address = serve(grace=0.2).address

    def send_mutated_frames():
        # Each connection is closed after its share, so the service must also expire the sessions on it.
        for frames in itertools.batched(generate_mutated_frames(10**6, seed=3), 50_000):
            peer = connect_socket(zmq_context, zmq.DEALER, address)
            for frame in frames:
                peer.send(frame)
            peer.close(10_000)

    with (
        Consumer(address) as consumer,
        Producer(address, transport="zmq") as producer,
        ThreadPoolExecutor(1) as pool,
    ):
        sender = pool.submit(send_mutated_frames)
        while not wait([sender], timeout=0.02).done:
            assert_next_batch_delivered(producer, consumer, 100)
        sender.result()
        assert producer.position > 1000
        assert status(address)["refused_messages"] > 500_000


@contextlib.contextmanager
def open_shm_channel(zmq_context, address, handshake):
    """Yield the channel's Unix socket and its memory files, after checking that a wrong token gets none."""
    with connect_socket(zmq_context, zmq.DEALER, address) as peer:
        peer.send(encode_message(handshake))
        welcome = receive_message(peer)
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(f"\0{welcome.lane}")
            connection.sendall(b"0" * shm_layout.TOKEN_BYTES)
            assert socket.recv_fds(connection, 8, 4)[:2] == (b"", [])
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(10)
            connection.connect(f"\0{welcome.lane}")
            connection.sendall(welcome.token.encode())
            _, descriptors, _, _ = socket.recv_fds(connection, shm_layout.GEOMETRY.size, 4)
            yield connection, descriptors
            for descriptor in descriptors:
                os.close(descriptor)


def assert_files_are_sealed(descriptors):
    """No file can be resized, and only the first, the client's own, can be mapped for writing."""
    for descriptor in descriptors:
        with pytest.raises(PermissionError):
            os.ftruncate(descriptor, 0)
    for descriptor in descriptors[1:]:
        with pytest.raises(PermissionError):
            mmap.mmap(descriptor, 0)


def test_shm_invalid_position_disconnects_client(serve, zmq_context):
    address = serve(grace=0.2).address
    invalid_positions = [-5, 2**62, 10**6, -(2**63)]
    with Consumer(address) as consumer, Producer(address) as producer:
        for index, invalid_position in enumerate(invalid_positions):
            for handshake in (
                make_producer_handshake(f"p{index}", use_shm=True),
                make_consumer_handshake(f"c{index}", use_shm=True),
            ):
                with open_shm_channel(zmq_context, address, handshake) as (connection, descriptors):
                    assert_files_are_sealed(descriptors)
                    client_header = np.frombuffer(
                        mmap.mmap(descriptors[0], shm_layout.HEADER_BYTES), np.int64
                    )
                    client_header[:] = invalid_position
                    with connection.makefile("rb") as stream:
                        assert len(stream.read()) <= 1  # at most a wakeup precedes the disconnection
        for _ in invalid_positions:
            with pytest.raises(persist.Gap, match="position 0 on"):
                consumer.receive(5)
        producer.push(make_particles(0, 100))
        assert_sequential_blocks(receive_blocks(consumer, 100))
        wait_until(lambda: len(status(address)["consumers"]) == 1)


def test_shm_layout_mismatch_falls_back_to_zmq(serve, monkeypatch):
    address = serve().address
    monkeypatch.setattr(shm_layout, "LAYOUT_VERSION", shm_layout.LAYOUT_VERSION + 1)
    with pytest.raises(persist.Refused, match="another release"):
        Producer(address, transport="shm")
    with Consumer(address) as consumer, Producer(address) as producer:
        assert consumer.transport == producer.transport == "zmq"
        producer.push(make_particles(0, 10))
        assert_sequential_blocks(receive_blocks(consumer, 10))


def test_pull_socket_applies_backpressure_and_reports_refused_particles_as_gap(serve, zmq_context, tmp_path):
    pull_address = f"ipc://{tmp_path}/in"
    address = serve(store=0.25, pull=pull_address).address
    pusher = connect_socket(zmq_context, zmq.PUSH, pull_address)

    def send_particles(first, particles):
        pusher.send(encode_message(messages.Particles("camera", first, particles.dtype.name), particles))

    for first in range(0, 60_000, 20_000):
        send_particles(first, make_particles(first, 20_000, "int32"))
    send_particles(60_000, np.full((5, 3), 2**60 + 1))  # float64 cannot represent these
    pusher.send(b"malformed")
    send_particles(60_005, make_particles(60_005, 5, "float32"))
    send_particles(0, make_particles(0, 5))  # a lower position starts a new stream
    wait_until(lambda: status(address)["store_full"])
    with Consumer(address) as consumer:
        assert_sequential_blocks(receive_blocks(consumer, 60_000))
        with pytest.raises(persist.Gap, match=r"lost 5 particles .* from position 60000"):
            consumer.receive(5)
        block_after_gap = consumer.receive(5)
        new_stream_block = consumer.receive(5)
    assert_sequential_blocks([block_after_gap], 60_005)
    assert_sequential_blocks([new_stream_block])
    assert block_after_gap.producer != new_stream_block.producer
    assert status(address)["refused_messages"] == 2
