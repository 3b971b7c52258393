"""Replacing the bank of a running service."""

import numpy as np
import pytest

import persist
from persist.clients import Consumer, Producer, set_bank, status
from tests.support.oracle import make_particles, make_scaling_bank
from tests.support.services import assert_sequential_blocks, receive_blocks


def test_particles_keep_bank_of_their_acceptance(client_args):
    matrix_counts = [4, 20_000, 1, 300, 4]
    versions = []
    with Producer(**client_args) as producer:
        for bank_index, matrix_count in enumerate(matrix_counts):
            versions.append(producer.set_bank(make_scaling_bank(matrix_count)))
            producer.push(make_particles(100 * bank_index, 100))
        with pytest.raises(persist.InputError, match="not finite"):
            producer.set_bank(np.full((3, 3), np.inf))
        with Consumer(**client_args) as consumer:
            blocks = receive_blocks(consumer, 500)
    assert_sequential_blocks(blocks)
    for block in blocks:
        bank_index = block.first // 100
        assert block.bank_version == versions[bank_index]
        assert block.projections.shape[1] == matrix_counts[bank_index]
    assert versions[0] == versions[4]
    assert len(set(versions)) == 4


def test_bank_smaller_than_selection_is_refused(client_args):
    with Consumer(**client_args, transforms=[3]), pytest.raises(persist.Refused, match="selects matrices"):
        set_bank(client_args["address"], make_scaling_bank(2))


def test_refused_swap_leaves_no_stale_reply(client_args):
    with Producer(**client_args) as producer:
        first_version = producer.set_bank(make_scaling_bank(5))
        with (
            Consumer(**client_args, transforms=[4]),
            pytest.raises(persist.Refused, match="selects matrices"),
        ):
            producer.set_bank(make_scaling_bank(2))
        second_version = producer.set_bank(make_scaling_bank(6))
        assert second_version == status(client_args["address"])["bank_version"] != first_version
        assert producer.set_bank(make_scaling_bank(5)) == first_version


def test_borrowed_block_survives_other_consumers_and_swap(client_args):
    set_bank(client_args["address"], make_scaling_bank(1000))
    with (
        Consumer(**client_args) as borrowing_consumer,
        Consumer(client_args["address"], transport="zmq") as other_consumer,
        Producer(**client_args) as producer,
    ):
        producer.push(make_particles(0, 8000))
        borrowed_block = borrowing_consumer.receive(5, copy=False)
        receive_blocks(other_consumer, 8000)
        producer.set_bank(make_scaling_bank(7))
        assert_sequential_blocks([borrowed_block])
    assert np.isfinite(borrowed_block.projections).all()  # it is still mapped after the close
