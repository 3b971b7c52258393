"""Memory and file descriptors of the service and its clients."""

import _thread
import operator

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

from persist.clients import Consumer, Producer, status
from tests.support.oracle import (
    compute_expected_projections,
    make_particles,
)
from tests.support.services import (
    acknowledge_last_block,
    assert_sequential_blocks,
    receive_blocks,
    wait_until,
)


def test_memory_is_bounded_while_store_never_empties(serve, transport):
    service = serve(1, grace=0, backend="cpu")
    process = psutil.Process(service.process.pid)
    with (
        Consumer(service.address, transport=transport) as consumer,
        Producer(service.address, transport=transport) as producer,
    ):
        # The store retains delivered particles until the service notices that the grace period has ended.
        producer.push(make_particles(0, 1))
        receive_blocks(consumer, 1)
        acknowledge_last_block(consumer)
        wait_until(lambda: status(service.address)["stored_bytes"] == 0)
        # 115 MB in all. The last block of each batch is acknowledged only after the next push.
        for batch_index in range(240):
            if batch_index == 40:
                baseline_rss = process.memory_info().rss
            first = producer.position
            polarity = (np.arange(20_000) + batch_index) % 3 == 0
            producer.push(make_particles(first, 20_000), polarity=polarity)
            producer.flush()
            blocks = receive_blocks(consumer, 20_000)
            assert_sequential_blocks(blocks, first)
            assert_array_equal(np.concatenate([block.polarity for block in blocks]) > 0, polarity)
        assert process.memory_info().rss - baseline_rss < 32 << 20


def test_keyboard_interrupt_is_not_lost_while_block_is_freed(client_args):
    with Consumer(**client_args) as consumer, Producer(**client_args) as producer:
        producer.push(make_particles(0, 1000))  # large enough for the block to own a ZeroMQ frame
        blocks = receive_blocks(consumer, 1000)
        with pytest.raises(KeyboardInterrupt):
            # No bytecode runs between the two calls, so the interrupt is pending during the deallocation.
            list(map(operator.call, [_thread.interrupt_main, blocks.clear]))


@pytest.mark.parametrize("transport", ["zmq"])
def test_zmq_block_memory_lives_as_long_as_its_array(client_args):
    process = psutil.Process()
    with Consumer(**client_args, transforms=[0] * 1000) as consumer, Producer(**client_args) as producer:
        producer.push(make_particles(0, 20))
        retained_view = consumer.receive(5).projections[:, 0]
        baseline_rss = process.memory_info().rss
        producer.push(make_particles(20, 10_000))  # 240 MB of blocks
        while consumer.receive(5).first < 9800:
            pass
        assert process.memory_info().rss - baseline_rss < 100 << 20
    assert_array_equal(retained_view, compute_expected_projections(make_particles(0, 20), 4)[:, 0])


def test_closed_clients_leak_no_descriptors_or_mappings(client_args, shared_service):
    process = psutil.Process(shared_service.process.pid)

    def count_mappings():
        return len(process.memory_maps(grouped=False))

    with Consumer(**client_args) as consumer:
        acknowledge_last_block(consumer)
        wait_until(lambda: status(shared_service.address)["streams"] == 0)
        baseline_descriptors = process.num_fds()
        baseline_mappings = count_mappings()
        for _ in range(100):
            with Producer(**client_args) as producer, Consumer(**client_args, on_lag="drop"):
                producer.push(make_particles(0, 3))
            assert_sequential_blocks(receive_blocks(consumer, 3))
        with pytest.raises(TimeoutError):
            consumer.receive(0.2)
        wait_until(lambda: status(shared_service.address)["streams"] == 0)
        wait_until(lambda: process.num_fds() <= baseline_descriptors + 1)
        wait_until(lambda: count_mappings() <= baseline_mappings + 4)
