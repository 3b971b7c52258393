"""Checks the blocks of a consumer with a reduction against the NumPy references."""

import numpy as np

from persist.reductions import Gate, Histogram, Nearest
from tests.support import reduction_oracle as oracle

STREAM_LENGTH = 1 << 15
_rng = np.random.default_rng(11)
BANK, PARTICLES, OFFSETS = oracle.make_integer_case(_rng, STREAM_LENGTH, 37)
PARTICLES[:, 2] = np.cumsum(_rng.integers(0, 2, STREAM_LENGTH)) // 8
BANK[:, :, 2] = 0
BANK[:, 2, 2] = np.arange(len(BANK)) % 2
POLARITY = _rng.choice(np.int8([-1, 1]), STREAM_LENGTH)

GRID = {"bins": (5, 3), "range": ((-30, 30), (-30, 30))}
REDUCTIONS = {
    "nearest": Nearest(3, offsets=OFFSETS, axis_weights=(1, 2, 0)),
    "gate": Gate((-9, -9, -np.inf), (9, 20, np.inf), offsets=(1, 2, 3)),
    "histogram": Histogram(**GRID, offsets=OFFSETS, window_size=70, return_counts=True),
    "peak": Histogram(**GRID, window_duration=6, score="peak"),
    "weighted": Histogram(**GRID, window_size=500, weight_field="p"),
}


def slice_bank(matrix_count):
    return BANK[:matrix_count]


def push_particles(producer, first, count):
    producer.push(PARTICLES[first : first + count], polarity=POLARITY[first : first + count])


def receive_checked(consumer, checker, count, **options):
    """Receives and checks exactly the next `count` particles."""
    while count > 0:
        block = consumer.receive(60, **options)
        checker.check_block(block)
        count -= len(block)
    assert count == 0


class ResultChecker:
    """Every stream is `PARTICLES`. A histogram's windows must cover exactly the particles received, once each."""

    def __init__(self, reduction, bank=BANK):
        self.reduction = reduction
        self.bank = bank
        self.positions = {}  # by producer: after the last particle received, or reported as a gap
        self.windows = {}  # by producer
        self._received = {}  # by producer: whether each position was received and is in no window yet

    def check_block(self, block):
        assert block.projections is None
        assert block.polarity is None or np.array_equal(block.polarity, POLARITY[block.first :][: len(block)])
        if len(block):
            assert block.first == self.positions.get(block.producer, 0) + block.missed
            self.positions[block.producer] = block.first + len(block)
        if isinstance(self.reduction, Histogram):
            self._check_histogram(block)
            return
        find = oracle.find_nearest if isinstance(self.reduction, Nearest) else oracle.find_hits
        expected = find(self.reduction, self._compute_q(block.first, len(block)))
        for array, expected_array in zip(block.result, expected, strict=True):
            np.testing.assert_array_equal(array, expected_array)

    def record_gap(self, gap):
        assert gap.first == self.positions.get(gap.producer, 0)
        self.positions[gap.producer] = gap.first + (gap.count or 0)

    def count_open_particles(self):
        """Returns how many received particles are in no closed window."""
        return sum(int(is_open.sum()) for is_open in self._received.values())

    def list_spans(self, producer):
        return [
            (window.start_position, window.particle_count, window.is_complete)
            for window in self.windows.get(producer, [])
        ]

    def _compute_q(self, first, count):
        return oracle.compute_q(self.reduction, self.bank, PARTICLES[first : first + count])

    def _get_weights(self, first, count):
        return POLARITY[first : first + count] if self.reduction.weight_field else None

    def _check_histogram(self, block):
        is_open = self._received.setdefault(block.producer, np.zeros(STREAM_LENGTH, bool))
        is_open[block.first : block.first + len(block)] = True
        assert len(block) or block.result.windows
        for window in block.result.windows:
            start = window.start_position
            count = window.particle_count
            assert count > 0
            assert not is_open[:start].any(), "an earlier window is missing"
            assert is_open[start : start + count].all(), "the window is repeated, or spans a gap"
            is_open[start : start + count] = False
            if window.is_complete:
                q = self._compute_q(start, count)
                oracle.assert_window(self.reduction, window, start, q, self._get_weights(start, count))
            self.windows.setdefault(block.producer, []).append(window)

    def assert_best_matrix(self, block):
        """For a block that ends inside a window with all its counts."""
        (positions,) = np.nonzero(self._received[block.producer])
        first = positions[0]
        counts = oracle.count_votes(
            self.reduction, self._compute_q(first, len(positions)), self._get_weights(first, len(positions))
        )
        scores = oracle.compute_scores(self.reduction, counts)
        assert (block.result.best_index, block.result.best_score) == (scores.argmax(), scores.max())
