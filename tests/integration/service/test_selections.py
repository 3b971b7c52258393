"""Consumers that select matrices, or the particles themselves, with `transforms`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import persist
from persist.clients import Consumer, Producer, set_bank, status
from tests.support.oracle import compute_expected_projections, make_particles, make_scaling_bank
from tests.support.services import (
    ENDLESS_SECONDS,
    acknowledge_last_block,
    assert_sequential_blocks,
    receive_blocks,
)


@pytest.mark.parametrize("transforms", [range(1, 4, 2), [3, 0, 3], range(3, -1, -1), []], ids=str)
def test_selection_receives_its_columns(client_args, transforms):
    with (
        Consumer(**client_args, transforms=transforms) as selecting_consumer,
        Consumer(**client_args) as full_consumer,
        Producer(**client_args) as producer,
    ):
        producer.push(make_particles(7, 50))
        expected = compute_expected_projections(make_particles(7, 50), 4)
        assert_array_equal(selecting_consumer.receive(5).projections, expected[:, list(transforms)])
        assert_array_equal(full_consumer.receive(5).projections, expected)


def assert_selections_delivered(producer, selections_by_consumer):
    particles = make_particles(producer.position, 20)
    producer.push(particles)
    expected = compute_expected_projections(particles, producer.matrices)
    for consumer, selection in selections_by_consumer.items():
        projections = np.concatenate([block.projections for block in receive_blocks(consumer, 20)])
        assert_array_equal(projections, expected[:, list(selection)])
        acknowledge_last_block(consumer)
    producer.flush(delivered=True)


@pytest.mark.parametrize("transforms", [range(2), range(1, 9, 3), [8, 0, 8], [1, 0]], ids=str)
def test_selection_is_unaffected_by_other_consumers_and_bank_swaps(client_args, transforms):
    set_bank(client_args["address"], make_scaling_bank(9))
    with Consumer(**client_args, transforms=transforms) as consumer, Producer(**client_args) as producer:
        assert_selections_delivered(producer, {consumer: transforms})
        for other_args in (
            {},
            {"transport": "zmq"},
            {"transforms": transforms, "on_lag": "drop"},
            {"transforms": [5], "on_lag": "drop"},
        ):
            other_selection = other_args.get("transforms", range(9))
            with Consumer(**client_args | other_args) as other_consumer:
                assert_selections_delivered(producer, {other_consumer: other_selection, consumer: transforms})
            assert_selections_delivered(producer, {consumer: transforms})
        producer.set_bank(make_scaling_bank(30))
        assert_selections_delivered(producer, {consumer: transforms})


def test_selection_must_fit_only_banks_of_undelivered_particles(serve, transport):
    # During its first grace period, a service also retains the particles that it has delivered.
    client_args = {"address": serve(3, grace=ENDLESS_SECONDS).address, "transport": transport}
    with Producer(**client_args) as producer:
        producer.push(make_particles(0, 5))
        producer.set_bank(make_scaling_bank(777))
        with pytest.raises(persist.Refused, match="some waiting particles has only 3; let a consumer"):
            Consumer(**client_args, transforms=range(777))
        Consumer(**client_args, transforms=range(777), on_lag="drop").close()
        with Consumer(**client_args) as consumer:
            receive_blocks(consumer, 5)
        with Consumer(**client_args, transforms=range(777)) as consumer:
            producer.push(make_particles(5, 5))
            assert_sequential_blocks(receive_blocks(consumer, 5), 5)


@pytest.mark.parametrize("on_lag", ["block", "drop"])
def test_block_size_is_bounded_for_selection_with_repeats(client_args, on_lag):
    selection = [3, 1] * 25_000
    with (
        Consumer(**client_args, transforms=selection, on_lag=on_lag) as consumer,
        Producer(**client_args) as producer,
    ):
        producer.push(make_particles(0, 20))
        block = consumer.receive(5)
    assert block.projections.nbytes <= 4 << 20
    expected = compute_expected_projections(make_particles(block.first, len(block.projections)), 4)
    assert_array_equal(block.projections, expected[:, selection])


def test_particles_selection_skips_projection(client_args):
    address = client_args["address"]
    particle = np.array([np.inf, -0.0, 3])
    projected_count = status(address)["particles"]
    with Consumer(address, transforms="particles") as consumer, Producer(**client_args) as producer:
        producer.push([particle.tolist()], polarity=[1])
        block = consumer.receive(5)
    assert block.projections.shape == (1, 1, 3)
    assert block.projections.tobytes() == particle.tobytes()
    assert block.polarity.tolist() == [1]
    assert status(address)["particles"] == projected_count


def test_invalid_selection_is_rejected(client_args):
    with pytest.raises(persist.Refused, match="matrix 4, but the bank has only 4"):
        Consumer(**client_args, transforms=[4])
    for invalid_selection in ([-1], [0.5], "all", 3, range(-1, 2), [[1]]):
        with pytest.raises(persist.InputError, match="transforms"):
            Consumer(**client_args, transforms=invalid_selection)
