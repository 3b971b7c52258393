"""The stream that the tests of a two-shard cluster send, and checks against a single engine's result."""

import functools
from typing import NamedTuple

import numpy as np

import persist
from tests.support.services import receive_blocks

GRACE_SECONDS = 1.5
STORE_MIB = 1 / 16
STORE_CAPACITY = 2730  # particles
BANK = np.random.default_rng(3).normal(size=(37, 3, 3))
PARTICLES = np.random.default_rng(4).normal(size=(4 * STORE_CAPACITY, 3))
POLARITY = np.random.default_rng(5).choice(np.int8([-1, 1]), len(PARTICLES))


class Reference(NamedTuple):
    projections: np.ndarray
    bank_version: str


@functools.cache
def compute_reference():
    with persist.Engine(BANK, backend="cpu") as engine:
        return Reference(engine.project(PARTICLES), engine.bank_version)


def verify_blocks(blocks, transforms=None, first=0):
    """Assert that each producer's blocks are `PARTICLES` from `first` on, bit for bit.

    Returns the next position of each producer. `transforms` is the consumer's argument.
    """
    reference = compute_reference()
    next_positions = {}
    for block in blocks:
        start = next_positions.get(block.producer, first)
        end = start + len(block.projections)
        if transforms is None:
            expected = reference.projections[start:end]
        elif transforms == "particles":
            expected = PARTICLES[start:end, None]
        else:
            expected = reference.projections[start:end, list(transforms)]
        assert start == block.first < end
        assert (block.bank_version, block.projections.shape) == (reference.bank_version, expected.shape)
        assert block.projections.tobytes() == expected.tobytes()
        next_positions[block.producer] = end
    return next_positions


def push_all_and_close(producer, batch_size):
    with producer:
        for first in range(0, len(PARTICLES), batch_size):
            rows = slice(first, first + batch_size)
            producer.push(PARTICLES[rows], polarity=POLARITY[rows])
        producer.flush(delivered=True, timeout=60)


def receive_and_close(consumer, particle_count, after_first_block=lambda: None):
    with consumer:
        first_block = consumer.receive(60)
        after_first_block()
        remaining_count = particle_count - len(first_block.projections)
        return [first_block, *receive_blocks(consumer, remaining_count, timeout=60)]
