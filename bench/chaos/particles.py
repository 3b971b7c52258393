"""Particles that encode their producer and position, and the banks that they are projected with."""

import hashlib
from typing import NamedTuple

import numpy as np

from bench.harness.workload import Array
from persist.clients import Block
from persist.reductions import Gate, Histogram, HistogramWindow, Nearest, Reduction

# Small integers, so that every projection is exact. The sizes differ, so a swap changes the output's layout.
BANKS = (np.arange(1.0, 19).reshape(2, 3, 3) % 7 + 1, np.arange(2.0, 29).reshape(3, 3, 3) % 11 + 1)
BANKS_BY_VERSION = {hashlib.sha256(b"float64" + bank.tobytes()).hexdigest()[:16]: bank for bank in BANKS}

# Nearest squares one axis only, so that NumPy rounds as a fused multiply-add does.
NEAREST = Nearest(2, axis_weights=(0, 1, 0))
GATE = Gate(0, (8e7, np.inf, np.inf))
HISTOGRAM = Histogram(1 << 16, (0, 1 << 31), axes=0, window_size=50_000)
REDUCTIONS: dict[str, Reduction] = {"nearest": NEAREST, "gate": GATE, "histogram": HISTOGRAM}


class Batch(NamedTuple):
    particles: Array
    polarity: Array | None


def make_batch(producer_id: str, first: int, count: int) -> Batch:
    """Returns `count` particles of a stream from position `first`. About half of all producers have polarity."""
    tag = int(producer_id[:6], 16)
    positions = np.arange(first, first + count)
    particles = np.empty((count, 3))
    particles[:, 0] = tag
    particles[:, 1] = positions & 1023
    particles[:, 2] = positions
    return Batch(particles, (positions & 2).astype(np.int8) - 1 if tag & 1 else None)


def is_block_correct(
    block: Block, transforms: range | list[int] | None, reduction: Reduction | None = None
) -> bool:
    """Returns whether `block` has the values that its producer, position and bank version determine."""
    bank = BANKS_BY_VERSION.get(block.bank_version)
    if bank is None:
        return False
    matrix_rows = (bank if transforms is None else bank[list(transforms)]).reshape(-1, 3)
    particles, polarity = make_batch(block.producer, block.first, len(block))
    if polarity is None or block.polarity is None:
        has_expected_polarity = polarity is block.polarity
    else:
        has_expected_polarity = np.array_equal(polarity, block.polarity)
    expected = (particles @ matrix_rows.T).reshape(len(particles), -1, 3)
    if reduction is None:
        return has_expected_polarity and np.array_equal(block.projections, expected)
    return has_expected_polarity and _is_result_correct(block, reduction, expected)


def _is_result_correct(block: Block, reduction: Reduction, projections: Array) -> bool:
    """A histogram's windows are checked by `is_window_correct`."""
    if reduction is NEAREST:
        distances = projections[:, :, 1] ** 2
        indices = distances.argsort(axis=1, kind="stable")[:, : NEAREST.k]
        expected = [indices, np.take_along_axis(distances, indices, axis=1)]
    elif reduction is GATE:
        is_hit = projections[:, :, 0] < GATE.upper[0]
        expected = [*np.nonzero(is_hit), projections[is_hit]]
    else:
        return True
    return all(map(np.array_equal, block.result, expected))


def is_window_correct(block: Block, window: HistogramWindow) -> bool:
    """Returns whether a window of `block` has its particles' scores. An incomplete one may have lower ones."""
    bank = BANKS_BY_VERSION[block.bank_version]
    particles, _ = make_batch(block.producer, window.start_position, window.particle_count)
    ((_, upper),) = HISTOGRAM.range
    bin_indices = (bank[:, 0] @ particles.T * (HISTOGRAM.bins[0] / upper)).astype(np.int64)
    scores = np.array([(np.bincount(row)[: HISTOGRAM.bins[0]] ** 2).sum() for row in bin_indices])
    return bool((window.scores == scores if window.is_complete else window.scores <= scores).all())
