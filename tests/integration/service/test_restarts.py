"""What producers and consumers observe when the service is killed and restarted."""

import contextlib
import time

import pytest

import persist
from persist.clients import Consumer, Producer, set_bank, status
from tests.support.oracle import (
    make_particles,
    make_scaling_bank,
)
from tests.support.services import (
    ENDLESS_SECONDS,
    acknowledge_last_block,
    assert_sequential_blocks,
    count_particles,
    receive_blocks,
    receive_gap,
    suspend_process,
)

pytestmark = pytest.mark.slow


def test_each_consumer_receives_each_particle_once_across_restart(serve, transport):
    service = serve(grace=ENDLESS_SECONDS)
    client_args = {"address": service.address, "transport": transport}
    with (
        Consumer(**client_args) as fast_consumer,
        Consumer(**client_args) as slow_consumer,
        Producer(**client_args) as producer,
    ):
        producer.push(make_particles(0, 100))
        assert_sequential_blocks(receive_blocks(fast_consumer, 100))
        assert_sequential_blocks(receive_blocks(slow_consumer, 40, limit=40))
        producer.flush()
        service.restart()
        producer.push(make_particles(100, 100))
        producer.flush()
        for consumer, position in (fast_consumer, 100), (slow_consumer, 40):
            assert_sequential_blocks(receive_blocks(consumer, 200 - position), position)
            acknowledge_last_block(consumer)
            # Nothing counts as delivered during the grace period, in which further consumers may return.
            with pytest.raises(TimeoutError, match="has restarted"):
                producer.flush(delivered=True, timeout=0.3)
        for consumer in fast_consumer, slow_consumer:
            with pytest.raises(TimeoutError):
                consumer.receive(0.6)


def test_returning_consumer_receives_particles_acknowledged_by_new_consumer(serve, transport):
    service = serve(grace=ENDLESS_SECONDS)
    client_args = {"address": service.address, "transport": transport}
    with Consumer(**client_args) as returning_consumer:
        service.restart()
        with Consumer(**client_args) as new_consumer, Producer(**client_args) as producer:
            producer.push(make_particles(0, 10))
            receive_blocks(new_consumer, 10)
            acknowledge_last_block(new_consumer)
            producer.flush(delivered=True)  # a new producer does not wait for the grace period
        assert_sequential_blocks(receive_blocks(returning_consumer, 10))


def test_particles_of_closed_producer_become_gap(serve, transport):
    service = serve(5000, grace=1)
    with Consumer(service.address, transport=transport) as consumer:
        with Producer(service.address, transport=transport) as producer:
            producer.push(make_particles(0, 5000))
        service.restart()
        blocks = []
        with pytest.raises(persist.Gap) as caught:
            while True:
                blocks.append(consumer.receive(10))
        assert_sequential_blocks(blocks)
        gap = caught.value
        assert (gap.producer, gap.first, gap.count) == (producer.id, count_particles(blocks), None)


def test_consumer_returning_after_grace_period_receives_gaps(serve, transport):
    service = serve(grace=0.5)
    client_args = {"address": service.address, "transport": transport}
    with Consumer(**client_args) as late_consumer, Producer(**client_args) as producer:
        producer.push(make_particles(0, 10))
        receive_blocks(late_consumer, 10)
        service.restart()
        with Consumer(**client_args) as other_consumer:
            producer.push(make_particles(10, 20))
            with Producer(**client_args) as closed_producer:
                closed_producer.push(make_particles(0, 5))
            producer.flush()
            receive_blocks(other_consumer, 35)
        producer.flush(delivered=True)  # returns once the grace period has ended
        gaps = {receive_gap(late_consumer), receive_gap(late_consumer)}
        assert gaps == {(producer.id, 10, 20), (closed_producer.id, 0, 5)}
        producer.push(make_particles(30, 1))
        assert_sequential_blocks(receive_blocks(late_consumer, 1), 30)


def test_replay_requires_original_banks(serve, transport):
    service = serve(4, grace=0.5)
    with Producer(service.address, transport=transport) as producer:
        producer.push(make_particles(0, 10))
        swapped_version = producer.set_bank(make_scaling_bank(9))
        producer.push(make_particles(10, 10))
        producer.flush()
        service.restart()
        with pytest.raises(persist.Refused, match=swapped_version):
            producer.flush()
        set_bank(service.address, make_scaling_bank(9))
        set_bank(service.address, make_scaling_bank(2))
        for _ in range(3):
            with contextlib.suppress(persist.Refused):  # replies to earlier handshakes may still be queued
                producer.flush()
        producer.push(make_particles(20, 10))
        with Consumer(service.address, transport=transport) as consumer:
            blocks = receive_blocks(consumer, 30)
    assert_sequential_blocks(blocks)
    assert [block.projections.shape[:2] for block in blocks] == [(10, 4), (10, 9), (10, 2)]


def test_replay_is_refused_while_its_bank_is_smaller_than_a_selection(serve):
    service = serve(2)
    with pytest.raises(persist.Refused, match="selects matrices"), Producer(service.address) as producer:
        producer.push(make_particles(0, 5))
        producer.flush()
        service.restart()
        set_bank(service.address, make_scaling_bank(8))
        with Consumer(service.address, transforms=[7]):
            producer.flush()
    assert status(service.address)["accepted"] == 5  # the close replayed them, after that consumer had left


def test_grace_period_excludes_time_while_service_is_suspended(serve):
    grace_seconds = 1.5
    service = serve(grace=grace_seconds)
    with Consumer(service.address) as late_consumer, Producer(service.address) as producer:
        service.restart()
        producer.push(make_particles(0, 5))
        producer.flush()
        with Consumer(service.address) as other_consumer:
            receive_blocks(other_consumer, 5)
        with suspend_process(service.process.pid):
            time.sleep(grace_seconds + 0.5)
        with pytest.raises(TimeoutError):
            producer.flush(delivered=True, timeout=0.2)
        assert_sequential_blocks(receive_blocks(late_consumer, 5))
