"""Borrowed results in a forked child."""

import os

import numpy as np
import pytest

import persist
from tests.support.oracle import compute_expected_projections, make_particles, make_scaling_bank


def is_equal_in_child(actual, expected):
    pid = os.fork()
    if pid == 0:
        os._exit(0 if np.array_equal(actual, expected) else 1)
    return os.waitpid(pid, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_borrowed_result_is_readable_in_forked_child(execution_path):
    with persist.Engine(make_scaling_bank(4), execution_path) as engine:
        for first in 0, 100:  # the second result shows that the parent's engine survives the fork
            particles = make_particles(first, 100)
            expected = compute_expected_projections(particles, 4)
            borrowed = engine.project(particles, copy=False)
            assert np.array_equal(borrowed, expected)
            assert is_equal_in_child(borrowed, expected)
    del engine
    assert is_equal_in_child(borrowed, expected)
