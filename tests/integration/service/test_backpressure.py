"""What limits a producer or a consumer, and how the service reports it."""

import time

import pytest

import persist
from persist.clients import Consumer, Producer, set_bank, status
from tests.support.oracle import make_particles, make_scaling_bank
from tests.support.services import assert_sequential_blocks, receive_blocks


def test_full_store_blocks_producer_and_names_cause(client_args):
    particles = make_particles(0, 100_000)
    with Producer(**client_args) as producer:
        with pytest.raises(TimeoutError, match=r"store is full.*no blocking consumer") as caught:
            producer.push(particles, timeout=0.5)
        accepted_count = caught.value.accepted
        assert 0.9 * 2**20 < particles[:accepted_count].nbytes <= 2**20
        report = status(client_args["address"])
        assert report["undelivered"] == accepted_count
        assert report["store_full"]
        assert "no blocking consumer" in report["waiting_for"]
        with Consumer(**client_args) as consumer:
            with pytest.raises(persist.Timeout, match=f"consumer {consumer.id} has not taken"):
                producer.push(particles[accepted_count:], timeout=0.1)
            assert_sequential_blocks(receive_blocks(consumer, accepted_count))
            producer.push(particles[accepted_count : accepted_count + 1000])
            assert_sequential_blocks(receive_blocks(consumer, 1000), accepted_count)


def test_full_replay_buffer_blocks_producer(client_args):
    with (
        Producer(**client_args, replay_bytes=2400) as producer,
        pytest.raises(persist.Timeout, match="budget") as caught,
    ):
        producer.push(make_particles(0, 101), timeout=0.1)
    assert caught.value.accepted == 100


@pytest.mark.parametrize("transport", ["shm"])
def test_shm_timeout_names_consumer_that_blocks_output_buffer(client_args):
    with (
        Consumer(**client_args) as idle_consumer,
        Consumer(**client_args) as active_consumer,
        Producer(**client_args) as producer,
    ):
        with pytest.raises(TimeoutError, match=f"advance together, and {idle_consumer.id}"):
            for position in range(1000):
                producer.push(make_particles(position, 1))
                active_consumer.receive(1.5)
        assert_sequential_blocks(receive_blocks(idle_consumer, position + 1))
        assert_sequential_blocks(receive_blocks(active_consumer, 1), position)


def test_lossy_service_discards_and_reports_it(serve, transport):
    address = serve(lossy=True, store=1).address
    with Producer(address, transport=transport) as producer:
        producer.push(make_particles(0, 200_000))
        with pytest.raises(persist.Discarded, match="lossy"):
            producer.flush(delivered=True)
        with Consumer(address, transport=transport) as consumer:
            producer.push(make_particles(200_000, 10))
            assert_sequential_blocks(receive_blocks(consumer, 10), 200_000)
        producer.flush(delivered=True)
    assert status(address)["discarded"] == 200_000


def test_viewer_does_not_consume_particles(client_args):
    with Consumer(**client_args, on_lag="drop") as viewer, Producer(**client_args) as producer:
        for position in range(20):
            producer.push(make_particles(position, 1), polarity=[position % 2])
            block = viewer.receive(5, copy=False)
            assert_sequential_blocks([block], position)
            assert block.polarity.tolist() == [1 if position % 2 else -1]
        with Consumer(**client_args) as consumer:
            assert_sequential_blocks(receive_blocks(consumer, 20))


def test_stalled_viewer_blocks_no_client_and_skips_to_newest(client_args):
    set_bank(client_args["address"], make_scaling_bank(100))
    particle_count = 200_000
    with (
        Consumer(**client_args, on_lag="drop") as viewer,
        Consumer(**client_args) as consumer,
        Producer(**client_args) as producer,
    ):
        for first in range(0, particle_count, 1000):
            producer.push(make_particles(first, 1000))
            receive_blocks(consumer, 1000, copy=False)
        time.sleep(0.3)  # the stall must exceed the lag at which a viewer skips
        position = 0
        viewed_count = 0
        while position < particle_count:
            block = viewer.receive(5)
            assert_sequential_blocks([block], position + block.missed)
            position = block.first + len(block.projections)
            viewed_count += len(block.projections)
    assert viewed_count < particle_count // 10
