"""A stream's sensor is inferred despite corrupt events, and its default windows grow without losing any."""

import math
from contextlib import closing
from itertools import chain

import numpy as np
import pytest

from persist import scene
from persist.errors import InputError
from persist.motion.tracker import MotionSettings, SearchCache, StreamTracker, compute_extent
from tests.support.motion import load_recording, make_dense_texture, make_moving_dots


def track_batches(batches, time_unit="s", should_peek=False, **settings):
    """A batch of None is a gap."""
    with closing(SearchCache(MotionSettings(backend="cpu", **settings))) as searches:
        tracker = StreamTracker(searches, scene.SENSOR, time_unit, lambda message: None)
        motions = []
        for batch in chain(batches, [None]):
            windows = tracker.windows.flush() if batch is None else tracker.windows.add(batch)
            motions += [tracker.find_motion(window, scene.SENSOR) for window in windows]
            for window in tracker.windows.peek() if should_peek else ():
                tracker.find_motion(window, scene.SENSOR)
    return list(filter(None, motions))


def describe_windows(motions):
    return [(motion.window.index, len(motion.window.events), motion.window.partial) for motion in motions]


@pytest.fixture(scope="module")
def texture():
    """20,000 of its events hold under 2 px of motion."""
    return make_dense_texture(np.random.default_rng(0), 400, 0.04)


def test_default_window_grows_until_it_holds_motion(texture):
    motions = track_batches([texture])
    assert np.array_equal(np.concatenate([motion.window.events for motion in motions]), texture)
    assert [motion.window.index for motion in motions] == list(range(len(motions)))
    assert len(motions) > 2
    for motion in motions[:-1]:
        assert len(motion.window.events) > 20_000
        assert 3 <= motion.displacement_px < 6
        assert math.dist(motion.velocity, (400, 0)) < 20


def test_grown_windows_do_not_depend_on_batches_or_peeks(texture):
    expected = track_batches([texture])
    actual = track_batches(np.array_split(texture, 13), should_peek=True)
    assert describe_windows(actual) == describe_windows(expected)
    assert [motion.estimate for motion in actual] == [motion.estimate for motion in expected]


def test_gap_and_restart_end_growing_window(texture):
    batches = [texture[:20_000], None, texture[25_000:45_000], texture[:5000]]
    motions = track_batches(batches)
    assert describe_windows(motions) == [(0, 20_000, True), (1, 20_000, True), (2, 5000, True)]
    assert [motion.window.segment for motion in motions] == [0, 0, 1]


def test_given_window_size_does_not_grow(texture):
    motions = track_batches([texture[:40_000]], window_size=20_000)
    assert describe_windows(motions) == [(0, 20_000, False), (1, 20_000, False)]


def test_growth_is_bounded_in_noise(rng):
    motions = track_batches([make_moving_dots(rng, 170_000, (0, 0), noise_fraction=1)])
    assert describe_windows(motions) == [(0, 160_000, False), (1, 10_000, True)]


def test_tracking_follows_sudden_reversal(rng):
    first = make_moving_dots(rng, 6000, (300, 100))
    second = make_moving_dots(rng, 6000, (-300, 50)) + np.array([0, 0, 0.1])
    velocities = [motion.velocity for motion in track_batches([first, second], window_size=3000)]
    np.testing.assert_allclose(velocities, [(300, 100)] * 2 + [(-300, 50)] * 2, atol=6)


@pytest.mark.parametrize(
    "name", ["shapes_translation", "slider_depth", "shapes_rotation", "boxes_rotation", "boxes_rotation_fast"]
)
def test_every_default_window_of_recording_has_estimate(recordings, name):
    assert {motion.reason for motion in track_batches([load_recording(recordings, f"{name}.txt")], "us")} == {
        None
    }


@pytest.mark.parametrize("corrupt_value", [65_534, 3000, np.inf, np.nan])
def test_extent_ignores_corrupt_coordinate(rng, corrupt_value):
    events = make_moving_dots(rng, 3000, (200, -100))
    events[:2, :2] = [(239, 179), (corrupt_value, corrupt_value)]
    assert compute_extent(events) == (240, 180)


def test_extent_of_few_events():
    assert compute_extent(np.array([[700, 2.6, 0]])) == (701, 4)
    assert compute_extent(np.array([[65_534, 2, 0]]), (240, 180)) == (240, 180)
    assert compute_extent(np.empty((0, 3))) == (1, 1)


def test_extent_rejects_wrong_column(rng):
    with pytest.raises(InputError, match="beyond any sensor"):
        compute_extent(rng.uniform(0, 1e6, (500, 3)))
