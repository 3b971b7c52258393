"""Order, content and acknowledgement of blocks while nothing fails, on both transports."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import persist
from persist.clients import Consumer, Producer, status
from tests.support.oracle import (
    compute_expected_projections,
    make_particles,
    make_scaling_bank,
    project_with_einsum,
)
from tests.support.services import (
    SimulatedFailure,
    acknowledge_last_block,
    assert_sequential_blocks,
    receive_blocks,
    wait_until,
)


@pytest.mark.slow
def test_recording_matches_cpu_engine_and_numpy(serve, transport, recordings, rng):
    particles = np.loadtxt(recordings / "shapes_translation.txt", usecols=(1, 2, 0))
    bank = rng.normal(size=(1024, 3, 3))
    address = serve(bank).address
    with (
        Consumer(address, transport=transport) as consumer,
        Producer(address, transport=transport) as producer,
        persist.Engine(bank, "cpu") as cpu_engine,
    ):
        producer.push(particles)
        position = 0
        while position < len(particles):
            block = consumer.receive(10, copy=False)
            batch = particles[position : position + len(block.projections)]
            assert (block.first, block.bank_version) == (position, cpu_engine.bank_version)
            expected_bits = cpu_engine.project(batch, copy=False).view(np.int64)
            assert np.array_equal(block.projections.view(np.int64), expected_bits)
            numpy_result = batch.dot(bank.reshape(-1, 3).T).reshape(-1, 1024, 3)
            assert np.abs(block.projections - numpy_result).max() < 1e-11
            assert_allclose(block.projections[-1], project_with_einsum(bank, batch[-1:])[0], atol=1e-11)
            position += len(batch)
    report = status(address)
    assert report["accepted"] == 30_000
    assert report["backend"] == "launch" or report["launches"] < 300


def test_single_particle_is_delivered_with_stream_metadata(client_args, transport):
    t0 = 1_605_537_493_718_345_000
    metadata = {"t0": "first", "sensor": np.array([640, 480]), "time_unit": "us"}
    with Consumer(**client_args) as consumer, Producer(**client_args, **metadata) as producer:
        assert consumer.transport == producer.transport == transport
        for position in range(3):
            producer.push([1, 2, t0 + position])
            block = consumer.receive(5)
            expected = compute_expected_projections(np.array([[1.0, 2, position]]), 4)
            assert_array_equal(block.projections, expected, strict=True)
            assert (block.first, block.producer, block.polarity, block.missed) == (
                position,
                producer.id,
                None,
                0,
            )
            assert (block.t0, block.sensor, block.time_unit) == (t0, (640, 480), "us")
            block.projections[:] = 0  # a copied block is writable, and does not affect later ones
        report = status(client_args["address"])
        assert {client["transport"] for client in report["producers"] + report["consumers"]} == {transport}


def test_polarity_is_delivered_only_for_pushes_that_had_it(client_args, rng):
    polarity = rng.integers(0, 2, 9000)
    with Consumer(**client_args) as consumer, Producer(**client_args) as producer:
        producer.push(make_particles(0, 10))
        producer.push(make_particles(10, 9000), polarity=polarity)
        producer.push(make_particles(9010, 5))
        producer.push(np.rec.fromarrays([*make_particles(9015, 2).T, [True, False]], names="x,y,t,p"))
        blocks = receive_blocks(consumer, 9017)
    assert_sequential_blocks(blocks)
    received = [
        np.zeros(len(block.projections)) if block.polarity is None else block.polarity for block in blocks
    ]
    assert np.concatenate(received).tolist() == [0] * 10 + (2 * polarity - 1).tolist() + [0] * 5 + [1, -1]


def test_push_copies_reused_fortran_array(client_args):
    with Consumer(**client_args) as consumer, Producer(**client_args) as producer:
        buffer = np.empty((10_000, 3), order="F")  # above ZeroMQ's threshold for zero-copy sends
        for first in range(0, 30_000, 10_000):
            buffer[:] = make_particles(first, 10_000)
            producer.push(buffer)
        with pytest.raises(persist.InputError, match="t0"):
            producer.push([[0, 0, 0], [0, 0, 2**53 + 1]])
        producer.push(np.empty((0, 3)))
        assert producer.position == 30_000
        assert_sequential_blocks(receive_blocks(consumer, 30_000))


def test_concurrent_producers_and_consumers_on_mixed_transports(client_args, transport):
    particle_count = 150_000
    other_transport_args = client_args | {"transport": "zmq" if transport == "shm" else "shm"}
    all_args = [client_args, client_args, other_transport_args]

    def push_random_batches(args, seed):
        split_indices = np.unique(np.random.default_rng(seed).integers(0, particle_count, 300))
        with Producer(**args) as producer:
            for batch in np.split(make_particles(0, particle_count), split_indices):
                producer.push(batch)

    def receive_all_streams(consumer):
        positions = {}
        with consumer:
            while sum(positions.values()) < 3 * particle_count:
                block = consumer.receive(20, copy=False)
                assert_sequential_blocks([block], positions.get(block.producer, 0))
                positions[block.producer] = block.first + len(block.projections)
        return list(positions.values())

    consumers = [Consumer(**args) for args in all_args]
    with ThreadPoolExecutor(6) as pool:
        final_positions = pool.map(receive_all_streams, consumers)
        list(pool.map(push_random_batches, all_args, range(3)))
        assert list(final_positions) == [[particle_count] * 3] * 3


def test_block_is_acknowledged_at_next_receive_or_clean_close(client_args):
    with Producer(**client_args) as producer:
        producer.push(make_particles(0, 10))
        with pytest.raises(SimulatedFailure), Consumer(**client_args) as consumer:
            assert_sequential_blocks(receive_blocks(consumer, 10))
            with pytest.raises(TimeoutError, match="10 particles were not delivered"):
                producer.flush(delivered=True, timeout=0.1)
            raise SimulatedFailure
        with Consumer(**client_args) as consumer:
            assert_sequential_blocks([consumer.receive(5, limit=3), consumer.receive(5, limit=3)])
        wait_until(lambda: producer.flush() or producer.delivered == 6)
        with Consumer(**client_args) as consumer:
            assert_sequential_blocks(receive_blocks(consumer, 4), 6)
            acknowledge_last_block(consumer)
            producer.flush(delivered=True, timeout=5)


def test_zero_none_and_negative_timeouts(client_args):
    def try_flush_without_waiting():
        with contextlib.suppress(TimeoutError):  # on a busy machine, the reply can miss a single attempt
            producer.flush(timeout=0)
            return True
        return False

    with Consumer(**client_args, connect_timeout=None) as consumer, Producer(**client_args) as producer:
        producer.push(make_particles(0, 1), timeout=None)
        with pytest.raises(persist.InputError, match="timeout"):
            producer.push(make_particles(1, 1), timeout=-1)
        assert producer.position == 1
        producer.flush(timeout=None)
        assert any(try_flush_without_waiting() for _ in range(20))
        producer.set_bank(make_scaling_bank(4), timeout=None)
        assert status(client_args["address"], timeout=None)["undelivered"] == 1
        assert_sequential_blocks([consumer.receive(None)])
    with pytest.raises(persist.Closed):
        next(consumer)


def test_late_consumer_starts_at_oldest_stored_particle(client_args):
    with Consumer(**client_args) as early_consumer, Producer(**client_args) as producer:
        producer.push(make_particles(0, 50))
        receive_blocks(early_consumer, 50)
        acknowledge_last_block(early_consumer)
        producer.flush(delivered=True)
        producer.push(make_particles(50, 50))
        assert_sequential_blocks(receive_blocks(early_consumer, 50), 50)
        with Consumer(**client_args) as late_consumer:
            producer.push(make_particles(100, 50))
            assert_sequential_blocks(receive_blocks(late_consumer, 100), 50)
            assert_sequential_blocks(receive_blocks(early_consumer, 50), 100)


def test_idle_consumer_is_not_evicted(client_args):
    with (
        Consumer(**client_args) as idle_consumer,
        Consumer(**client_args) as active_consumer,
        Producer(**client_args) as producer,
    ):
        producer.push(make_particles(0, 500))
        assert_sequential_blocks(receive_blocks(active_consumer, 500))
        acknowledge_last_block(active_consumer)
        time.sleep(1.8)  # all three are idle for more than three grace periods
        producer.push(make_particles(500, 1))
        assert_sequential_blocks(receive_blocks(idle_consumer, 501))
