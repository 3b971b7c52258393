"""One compiled dispatcher makes the blocks of every output and transport, on the CPU and through the ring."""

import contextlib
import weakref

import numpy as np
import pytest
import zmq

from persist.clients import Consumer, Producer
from persist.limits import MAX_BANKS
from persist.protocol import messages
from persist.service.control.control_plane import ControlPlane
from persist.service.dispatch.dispatcher import Dispatcher
from persist.service.dispatch.tables import BACKEND
from persist.service.transports.zeromq.pull_pub import PullSocket
from tests.support.oracle import compute_expected_projections, make_particles, make_scaling_bank
from tests.support.raw_peers import encode_consume, encode_message, receive_until
from tests.support.services import assert_sequential_blocks, receive_blocks, wait_until


@pytest.fixture
def python_calls(monkeypatch):
    """Lists each time that compiled code needed Python: for a "message", a "binding" or a "backend" wait."""
    calls = []

    def record_calls(owner, name, get_label):
        original = getattr(owner, name)

        def wrapper(self, *arguments):
            calls.append(get_label(self))
            return original(self, *arguments)

        monkeypatch.setattr(owner, name, wrapper)

    record_calls(ControlPlane, "handle_frame", lambda _: "message")
    record_calls(PullSocket, "handle_frame", lambda _: "message")
    record_calls(
        Dispatcher, "unblock", lambda self: "backend" if self.state.blocked_on == BACKEND else "binding"
    )
    return calls


def receive_projections(consumer, count):
    return np.concatenate([block.projections for block in receive_blocks(consumer, count)])


def stream_to_three_consumers(service):
    """310 blocks, without polarity and then with it, to two consumers of every matrix and one of a selection."""
    with contextlib.ExitStack() as stack:
        options = {"address": service.address, "transport": "zmq"}
        full_consumers = [stack.enter_context(Consumer(**options)) for _ in range(2)]
        selecting_consumer = stack.enter_context(Consumer(**options, transforms=[7, 2]))
        producer = stack.enter_context(Producer(**options, t0=0, sensor=(4, 3)))
        for push_index, count in enumerate([1] * 150 + [7] * 140 + [1000] * 10):
            first = producer.position
            polarity = (np.arange(count) + push_index) % 2 * 2 - 1 if push_index >= 100 else None
            producer.push(make_particles(first, count), polarity=polarity)
            for consumer in full_consumers:
                blocks = receive_blocks(consumer, count)
                assert_sequential_blocks(blocks, first)
                assert blocks[0].sensor == (4, 3)
                if polarity is None:
                    assert blocks[0].polarity is None
                else:
                    assert np.array_equal(np.concatenate([block.polarity for block in blocks]), polarity)
            expected = compute_expected_projections(make_particles(first, count), 50)[:, [7, 2]]
            assert np.array_equal(receive_projections(selecting_consumer, count), expected)
        assert service.stats()["particles"] == 2 * producer.position  # equal outputs share their blocks


def test_steady_stream_needs_no_python(start_service, backend, python_calls):
    stream_to_three_consumers(start_service(backend))
    assert python_calls.count("message") < 100
    assert python_calls.count("binding") == 2
    assert python_calls.count("backend") < 150


@pytest.mark.parametrize(("emulated_backend", "wait_count"), [("hybrid", 0), ("gpu", 310)])
def test_messages_through_the_copy_buffer(
    start_service, python_calls, monkeypatch, emulated_backend, wait_count
):
    """The emulated GPU is always parked, so each of its blocks waits in Python and is then resumed."""
    monkeypatch.setattr("persist.compute.backends.cpu.EMULATED_BACKEND", emulated_backend)
    stream_to_three_consumers(start_service())
    assert python_calls.count("backend") == wait_count


def test_alternating_producers_need_no_python(start_service, python_calls):
    options = {"address": start_service().address, "transport": "zmq"}
    with Consumer(**options) as consumer, Producer(**options) as first, Producer(**options) as second:
        for producer in [first, second] * 100:
            position = producer.position
            producer.push(make_particles(position, 1))
            block = consumer.receive(10)
            assert block.producer == producer.id
            assert_sequential_blocks([block], position)
    assert python_calls.count("binding") == 1
    assert python_calls.count("message") < 100


def test_pull_and_pub_need_no_python(start_service, connect_socket, python_calls):
    service = start_service()
    sender = connect_socket(zmq.PUSH, service.pull)
    subscriber = connect_socket(zmq.SUB, service.pub)
    subscriber.subscribe(b"")
    while not subscriber.poll(20):
        sender.send(encode_message(messages.Particles("early", 0, "float64"), make_particles(0, 1)))
    python_calls.clear()
    for first in [*range(0, 400, 2), 1000, 1002]:
        sender.send(encode_message(messages.Particles("tool", first, "float64"), make_particles(first, 2)))
        block, payload = receive_until(subscriber, messages.Block)
        while not block.producer.startswith("tool"):
            block, payload = receive_until(subscriber, messages.Block)
        assert (block.first, block.count) == (first, 2)
        assert bytes(payload) == compute_expected_projections(make_particles(first, 2), 50).tobytes()
    assert len(python_calls) < 50


def test_block_follows_bank_and_stream_changes(start_service, execution_path, dtype, transport):
    options = {"address": start_service(execution_path, dtype).address, "transport": transport}
    with Consumer(**options) as consumer, Producer(**options) as one, Producer(**options) as other:
        for push_index in range(60):
            producer = other if push_index // 3 % 2 else one
            if push_index % 5 == 0:
                matrix_count = 3 + push_index // 5 % 2
                version = producer.set_bank(make_scaling_bank(matrix_count).astype(dtype))
            first = producer.position
            producer.push(make_particles(first, 2))
            block = consumer.receive(10)
            assert (block.producer, block.bank_version) == (producer.id, version)
            assert block.projections.shape == (2, matrix_count, 3)
            assert_sequential_blocks([block], first)


def test_readers_of_different_banks_share_the_backend(start_service, execution_path):
    """Lagging readers on both transports need earlier banks, while requests and viewers need the current one."""
    service = start_service(execution_path)
    with contextlib.ExitStack() as stack:
        consumers = [
            stack.enter_context(Consumer(service.address, transport=t)) for t in ("zmq", "zmq", "shm")
        ]
        viewer = stack.enter_context(Consumer(service.address, transport="shm", on_lag="drop"))
        producer = stack.enter_context(Producer(service.address))
        expected = []
        for scale in range(1, 9):  # 40 blocks, which is more than a window of messages
            producer.set_bank(scale * make_scaling_bank(50))
            for _ in range(5):
                particles = make_particles(producer.position, 3)
                expected.append(scale * compute_expected_projections(particles, 50))
                producer.push(particles)
                assert np.array_equal(receive_projections(consumers[0], 3), expected[-1])
        expected = np.concatenate(expected)
        for consumer in consumers[1:]:
            assert np.array_equal(receive_projections(consumer, len(expected)), expected)
        end = 0
        while end < len(expected):
            block = viewer.receive(10)
            end = block.first + len(block.projections)
            assert np.array_equal(block.projections, expected[block.first : end])


def test_message_for_parked_kernel_leaves_shared_rows_intact(start_service, execution_path):
    """Were a shared block submitted behind a message's, the kernel would take earlier slots for the pending ones."""
    service = start_service(execution_path)
    with (
        Consumer(service.address, transport="zmq") as zmq_consumer,
        Consumer(service.address, transport="shm") as shm_consumer,
        Producer(service.address, transport="zmq") as producer,
    ):
        for count in 20, 1, 15:
            if count == 1:
                producer.set_bank(-make_scaling_bank(50))
            if count == 15:
                wait_until(lambda: service.stats()["parked"])
            producer.push(make_particles(producer.position, count))
            receive_blocks(zmq_consumer, count)
            wait_until(lambda: service.stats()["particles"] == 2 * producer.position)  # for both consumers
        expected = compute_expected_projections(make_particles(0, 36), 50)
        expected[20:] *= -1
        assert np.array_equal(receive_projections(shm_consumer, 36), expected)


@pytest.mark.parametrize(
    ("transforms", "columns", "max_count"),
    [(None, slice(None), 3495), ((1, 9, 3), slice(1, 9, 3), 5000), ((0, 0, 1), slice(0), 5000)],
)
def test_project_request_returns_up_to_4_mib(
    start_service, connect_socket, execution_path, transforms, columns, max_count
):
    client = connect_socket(zmq.DEALER, start_service(execution_path).address)
    for count in 1, 5000:
        client.send(encode_message(messages.Project(7, count, transforms), make_particles(0, count)))
        rows, payload = receive_until(client, messages.Rows)
        expected = compute_expected_projections(make_particles(0, min(count, max_count)), 50)[:, columns]
        assert rows == messages.Rows(7, *expected.shape[:2])
        assert bytes(payload) == expected.tobytes()


def test_particles_output_carries_the_input(start_service, connect_socket):
    service = start_service()
    client = connect_socket(zmq.DEALER, service.address)
    client.send(encode_consume("c", transforms="particles"))
    receive_until(client, messages.Welcome)
    with Producer(service.address) as producer:
        producer.push(make_particles(0, 3), polarity=[1, -1, 1])
    block, payload = receive_until(client, messages.Block)
    assert (block.count, block.matrices, block.polarity) == (3, 1, True)
    assert bytes(payload) == make_particles(0, 3).tobytes() + b"\x01\xff\x01"
    assert service.stats()["particles"] == 0


def test_stalled_viewer_keeps_no_bank_alive(start_service, connect_socket):
    service = start_service()
    with Producer(service.address) as producer, Consumer(service.address) as consumer:
        viewer = connect_socket(zmq.DEALER, service.address)
        viewer.send(encode_consume("v", viewer=True))
        receive_until(viewer, messages.Welcome)
        producer.set_bank(make_scaling_bank(1))
        viewed_bank = weakref.ref(service._store.banks.current)
        for matrix_count in range(2, MAX_BANKS + 6):
            for _ in range(4):  # a viewer's whole window
                producer.push(make_particles(producer.position, 1))
                receive_blocks(consumer, 1)
                if matrix_count == 2:
                    receive_until(viewer, messages.Block)
            producer.set_bank(make_scaling_bank(matrix_count))
        wait_until(lambda: viewed_bank() is None)
