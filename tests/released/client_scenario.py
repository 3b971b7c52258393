"""Exercises the clients of whichever version is on PYTHONPATH, against a service with the bank in bank.npy.

Usage: python client_scenario.py ADDRESS TRANSPORT. It prints the transports that the clients chose.
"""

import sys
from contextlib import ExitStack

import numpy as np
from numpy.testing import assert_array_equal

from persist.clients import Consumer, Producer, set_bank, status

TIMEOUT_SECONDS = 30
T0 = 1605537493718345
PARTICLE_COUNT = 50_000  # more than one push message, and more than one block


def compute_projections(bank, particles):
    return np.einsum("mij,nj->nmi", bank, particles)


def receive_blocks(consumer, particle_count):
    blocks = []
    while sum(len(block.projections) for block in blocks) < particle_count:
        blocks.append(consumer.receive(TIMEOUT_SECONDS))
    return blocks


def check_stream(address, bank, options):
    """Push, receive, polarity and the stream's description."""
    positions = np.arange(PARTICLE_COUNT)
    particles = np.c_[positions % 240, positions % 180, positions]
    polarity = positions % 3 == 0
    with Producer(address, t0="first", sensor=(240, 180), time_unit="us", **options) as producer:
        with Consumer(address, **options) as consumer:
            producer.push(np.add(particles, [0, 0, T0]), polarity=polarity)
            blocks = receive_blocks(consumer, PARTICLE_COUNT)
        producer.flush(delivered=True)
    projections = np.concatenate([block.projections for block in blocks])
    assert_array_equal(projections, compute_projections(bank, particles), strict=True)
    assert_array_equal(np.concatenate([block.polarity for block in blocks]), np.where(polarity, 1, -1))
    for block in blocks:
        assert (block.producer, block.t0, block.sensor, block.time_unit) == (
            producer.id,
            T0,
            (240, 180),
            "us",
        )
    print(producer.transport, consumer.transport)


def check_selections_and_viewer(address, bank, options):
    particle = np.array([[10, 20, 0.5]])
    projections = compute_projections(bank, particle)
    cases = [
        ({"transforms": range(1, 2)}, projections[:, 1:]),
        ({"transforms": [1, 0, 1]}, projections[:, [1, 0, 1]]),
        ({"transforms": "particles"}, particle[:, None]),
        ({"on_lag": "drop"}, projections),
    ]
    with ExitStack() as stack:
        consumers = [stack.enter_context(Consumer(address, **case, **options)) for case, _ in cases]
        producer = stack.enter_context(Producer(address, **options))
        producer.push(particle)
        for consumer, (_, expected) in zip(consumers, cases, strict=True):
            assert_array_equal(consumer.receive(TIMEOUT_SECONDS).projections, expected, strict=True)


def check_bank_swap_and_status(address, bank, options):
    particle = np.array([[10, 20, 0.5]])
    with Consumer(address, **options) as consumer, Producer(address, **options) as producer:
        old_version = producer.bank_version
        producer.push(particle)
        new_version = producer.set_bank(2 * bank[:1])
        producer.push(particle)
        for version, expected_bank in (old_version, bank), (new_version, 2 * bank[:1]):
            block = consumer.receive(TIMEOUT_SECONDS)
            assert block.bank_version == version
            assert_array_equal(block.projections, compute_projections(expected_bank, particle), strict=True)
        report = status(address, timeout=TIMEOUT_SECONDS)
        assert (report["matrices"], report["bank_version"], report["refused_messages"]) == (1, new_version, 0)
        assert producer.id in [row["id"] for row in report["producers"]]
        assert consumer.id in [row["id"] for row in report["consumers"]]
        assert set_bank(address, bank) == old_version


def run_checks(address, transport):
    options = {"transport": transport, "connect_timeout": TIMEOUT_SECONDS}
    for check in check_stream, check_selections_and_viewer, check_bank_swap_and_status:
        check(address, np.load("bank.npy"), options)


if __name__ == "__main__":
    run_checks(*sys.argv[1:])
