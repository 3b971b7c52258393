"""The schedule of `push --speed`, on a simulated clock."""

import itertools

import numpy as np
import pytest

from persist.cli.runtime.pacing import pace_batches


class SimulatedClock:
    def __init__(self):
        self.seconds = 0.0

    def get_time(self):
        return self.seconds

    def sleep(self, seconds):
        self.seconds += seconds


def record_schedule(batches_of_times, time_unit, speed):
    """Returns the release time and the row indices of each batch that `pace_batches` yields."""
    row_indices = itertools.count()
    dtype = [("t", "f8"), ("row", "i8")]
    batches = [np.array([(t, next(row_indices)) for t in times], dtype) for times in batches_of_times]
    clock = SimulatedClock()
    paced_batches = pace_batches(batches, time_unit, speed, clock.get_time, clock.sleep)
    return [(clock.seconds, batch["row"].tolist()) for batch in paced_batches]


def test_particles_are_released_in_file_order_when_due():
    schedule = record_schedule([[np.nan], [5000, 5100, 4000, np.inf, 5800]], "ms", speed=2)
    release_times = {row: seconds for seconds, rows in schedule for row in rows}
    assert [row for _, rows in schedule for row in rows] == list(range(6))
    for row, due_time in enumerate([0, 0, 0.05, 0.05, 0.05, 0.4]):
        assert due_time <= release_times[row] <= due_time + 0.0011


def test_pause_yields_empty_batches():
    schedule = record_schedule([[0, 2]], "s", speed=1)
    assert np.diff([seconds for seconds, _ in schedule]).max() == pytest.approx(0.1)
    assert [rows for _, rows in schedule if rows] == [[0], [1]]


def test_dense_recording_yields_one_batch_per_millisecond():
    schedule = record_schedule([np.arange(10_000)], "us", speed=1)
    assert len(schedule) == 11
