"""On both backends, scores equal those of a NumPy reference and the known answers."""

import functools
import itertools
import subprocess
import sys

import numpy as np
import pytest

import persist
from persist.motion import Scorer
from persist.scene import velocity_bank
from tests.support.motion import (
    CAMERA_EVENT,
    generate_layouts,
    load_recording,
    make_edge_case_bank,
    make_random_events,
)

SENSOR = (400, 300)  # several bands on either backend
RECORDING_SENSOR = (240, 180)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def create_scorer(request):
    if request.param == "gpu":
        request.getfixturevalue("gpu")
    return functools.partial(Scorer, backend=request.param)


def compute_expected_image(matrix, events, sensor, voting="nearest", polarity=False):
    width, height = sensor
    dt = (events["t"] - events["t"].min()) * 1e-6
    u, v = matrix[:2] @ np.array([events["x"], events["y"], dt])
    if voting == "bilinear":
        corners = itertools.product((np.floor(u), np.floor(u) + 1), (np.floor(v), np.floor(v) + 1))
        votes = [(x, y, (1 - abs(u - x)) * (1 - abs(v - y))) for x, y in corners]
    else:
        votes = [(np.floor(u + 0.5), np.floor(v + 0.5), np.ones(len(u)))]
    image = np.zeros((height, width))
    for x, y, share in votes:
        is_inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        weights = share * np.where(events["p"] > 0, 1, -1) if polarity else share
        np.add.at(image, (y[is_inside].astype(int), x[is_inside].astype(int)), weights[is_inside])
    return image


def get_winning_velocity(bank, scores):
    return tuple(-bank[scores.winner, :2, 2])


@pytest.mark.parametrize("polarity", [False, True])
@pytest.mark.parametrize("voting", ["nearest", "bilinear"])
def test_scores_match_reference(create_scorer, rng, voting, polarity):
    bank = make_edge_case_bank(rng, 30)
    with create_scorer(bank, SENSOR, voting=voting, polarity=polarity, hot_pixels="keep") as scorer:
        for count in (300, 20_000, 33):
            events = make_random_events(rng, count, SENSOR)
            images = [
                compute_expected_image(matrix, events, SENSOR, voting, polarity)
                for matrix in (*bank, np.eye(3))
            ]
            result = scorer.score(events, image=True)
            np.testing.assert_allclose([*result.scores, result.rest], np.var(images, axis=(1, 2)), rtol=1e-9)
            assert result.winner == result.scores.argmax()
            assert result.events == count
            np.testing.assert_allclose(result.image, images[result.winner], atol=1e-9)
            np.testing.assert_allclose(result.raw_image, images[-1], atol=1e-9)


@pytest.mark.parametrize("sensor", [(1, 1), (7, 1), (1, 4096), (4096, 33), (1280, 720)])
@pytest.mark.parametrize("voting", ["nearest", "bilinear"])
def test_extreme_sensor_shapes(create_scorer, rng, sensor, voting):
    bank = velocity_bank(2, 48)
    events = make_random_events(rng, 5000, sensor)
    expected = [compute_expected_image(matrix, events, sensor, voting).var() for matrix in bank]
    with create_scorer(bank, sensor, voting=voting, hot_pixels="keep") as scorer:
        np.testing.assert_allclose(scorer.score(events).scores, expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("name", "count", "step", "velocity", "score", "rest"),
    [
        ("shapes_translation.txt", 20_000, 50, (0, -550), 3.612898, 1.097795),
        ("slider_depth.txt", 30_000, 10, (-100, 0), 3.100673, 1.519923),
        ("shapes_rotation.txt", 20_000, 10, (-130, -10), 6.432190, 1.853443),
    ],
)
@pytest.mark.parametrize("hot_pixels", ["keep", "filter"])
def test_known_answers(create_scorer, recordings, name, count, step, velocity, score, rest, hot_pixels):
    bank = velocity_bank(step_px_s=step)
    with create_scorer(bank, RECORDING_SENSOR, hot_pixels=hot_pixels) as scorer:
        result = scorer.score(load_recording(recordings, name)[:count])
    assert get_winning_velocity(bank, result) == velocity
    assert result.hot_events == 0
    assert (result.scores.max(), result.rest) == pytest.approx((score, rest), rel=1e-5)


def test_bilinear_known_answer(create_scorer, recordings):
    """The recording's peak is flat, so the winner differs from that of nearest voting."""
    bank = velocity_bank(step_px_s=10)
    with create_scorer(bank, RECORDING_SENSOR, voting="bilinear") as scorer:
        result = scorer.score(load_recording(recordings, "slider_depth.txt")[:30_000])
    assert get_winning_velocity(bank, result) == (-120, 0)


def test_unfiltered_hot_pixels_bias_winner_to_rest(create_scorer, recordings):
    if not (recordings / "hot_pixels.aedat4.npy").exists():
        pytest.importorskip("eventcv")
    events = load_recording(recordings, "hot_pixels.aedat4")
    bank = velocity_bank(step_px_s=10)
    sensor = (320, 240)
    mask = compute_expected_image(np.eye(3), events, sensor) > 100
    assert mask.sum() == 28
    velocities = [(-20, 0), (-40, 0), (-50, 0), (-30, 0)]
    for hot_pixels, expected, tolerance in (
        ("keep", [(0, 0)] * 4, 0),
        (mask, velocities, 0),
        ("filter", velocities, 10),
    ):
        with create_scorer(bank, sensor, hot_pixels=hot_pixels) as scorer:
            windows = events[:80_000].reshape(4, -1)
            actual = [get_winning_velocity(bank, scorer.score(window)) for window in windows]
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def test_hot_pixel_is_filtered_at_any_position(create_scorer, recordings, rng):
    events = load_recording(recordings, "slider_depth.txt")[:30_000]
    bank = velocity_bank(step_px_s=10)
    most_active_pixel = divmod(compute_expected_image(np.eye(3), events, RECORDING_SENSOR).argmax(), 240)
    with create_scorer(bank, RECORDING_SENSOR) as scorer:
        for y, x in (most_active_pixel, (0, 0), (179, 239)):
            hot_events = rng.choice(events, 300)
            hot_events[["x", "y"]] = (x, y)
            result = scorer.score(np.concatenate([events, hot_events]))
            assert get_winning_velocity(bank, result) == (-100, 0)
            assert 300 <= result.hot_events < 350


def test_gpu_scores_are_bitwise_equal_to_cpu(gpu, rng):
    sensor = (1280, 720)
    events = make_random_events(rng, 200_000, sensor)
    events["t"] = rng.integers(0, 20_000, len(events))
    events[["x", "y"]][:500] = (640, 360)
    bank = velocity_bank(step_px_s=47.3)
    bank[:, :2, :2] += rng.normal(0, 0.01, (len(bank), 2, 2))
    with Scorer(bank, sensor, "gpu") as gpu_scorer, Scorer(bank, sensor, "cpu") as cpu_scorer:
        expected = cpu_scorer.score(events)
        for _ in range(20):  # a race would make the scores vary
            result = gpu_scorer.score(events)
            assert np.array_equal(result.scores, expected.scores)
            assert result.hot_events == expected.hot_events >= 500


@pytest.mark.parametrize(
    ("pixels", "count", "is_hot"),
    [
        ([(5, 5), (6, 5)], 6, True),
        ([(5, 5), (6, 5)], 5, False),
        ([(20, 20), (21, 20), (22, 20)], 24, True),
        ([(20, 20), (21, 20), (22, 20)], 23, False),
        ([(0, 0), (1, 0), (0, 1), (1, 1)], 50, True),
        ([(x, 9) for x in range(20, 25)], 50, False),  # the trail of a moving dot
    ],
)
def test_small_clusters_are_hot(create_scorer, pixels, count, is_hot):
    events = np.array([(x, y, t, 1) for x, y in pixels for t in range(count)], CAMERA_EVENT)
    with create_scorer(np.eye(3), SENSOR) as scorer:
        assert scorer.score(events).hot_events == (len(events) if is_hot else 0)


@pytest.mark.parametrize("voting", ["nearest", "bilinear"])
def test_counts_on_one_pixel_do_not_overflow(create_scorer, voting):
    for count in (70_000, 600_000):
        events = np.zeros(count, CAMERA_EVENT)
        events["t"] = np.arange(count)
        with create_scorer(np.eye(3), (4, 4), hot_pixels="keep", voting=voting) as scorer:
            result = scorer.score(events, image=True)
        assert result.image[0, 0] == count
        assert result.rest == result.scores[0] == result.image.var()
    with create_scorer(np.eye(3), (4, 4), voting=voting) as scorer:
        assert [scorer.score(events[:count]).hot_events for count in (65_536, 70_000)] == [65_536, 70_000]


def test_scores_do_not_depend_on_time_origin(create_scorer, rng):
    events = make_random_events(rng, 5000, SENSOR)
    events["t"] = rng.integers(0, 50_000, len(events))
    with create_scorer(velocity_bank(8, 50), SENSOR) as scorer:
        expected = scorer.score(events).scores
        for offset in (1_605_537_493_718_345, 2**62, -(2**63)):
            shifted = events.copy()
            shifted["t"] += offset
            assert np.array_equal(scorer.score(shifted).scores, expected)
        # If these differences wrapped, the other events would have a small dt and stay on the sensor.
        events["t"][:2] = -(2**63), 2**63 - 1
        result = scorer.score(events)
        assert result.rest == result.scores.max() > 1000 * result.scores[0] > 0


def test_rescore_keeps_window_and_own_bank(create_scorer, rng):
    sensor = (20, 10)
    events = make_random_events(rng, 200, sensor)
    own_bank = velocity_bank(2, 16)
    other_bank = velocity_bank(130, 1)
    with create_scorer(own_bank, sensor) as scorer, Scorer(other_bank, sensor, "cpu") as reference:
        with pytest.raises(persist.InputError, match="no window"):
            scorer.rescore(other_bank)
        overwritten = events.copy()
        own_scores = scorer.score(overwritten).scores
        overwritten["x"] = 0
        assert np.array_equal(scorer.rescore(other_bank).scores, reference.score(events).scores)
        assert np.array_equal(scorer.rescore(own_bank[1]).scores, own_scores[1:2])
        assert np.array_equal(scorer.score(events).scores, own_scores)
    with pytest.raises(persist.Closed):
        scorer.score(events)


def test_empty_or_zero_span_window_has_no_winner(create_scorer, rng):
    events = make_random_events(rng, 50, SENSOR)
    events["t"] = 7
    with create_scorer(velocity_bank(2, 10), SENSOR) as scorer:
        zero_span = scorer.score(events, image=True)
        empty = scorer.score(events[:0], image=True)
    assert zero_span.winner is None
    assert zero_span.rest > 0
    assert zero_span.image.sum() == 50
    assert empty.winner is None
    assert empty.events == 0
    assert not empty.scores.any()
    assert not empty.image.any()


def test_invalid_events_are_counted_and_ignored(create_scorer, rng):
    valid = np.c_[rng.uniform(-0.5, 9.49, (500, 2)), rng.random(500)]
    invalid = [[-0.51, 1, -9], [9.5, 1, 0], [1, 9.5, 0], [2**32 + 1, 1, 0], [1, -1e300, 0]]
    invalid += [np.roll([value, 1, 1], column) for value in (np.nan, np.inf, -np.inf) for column in range(3)]
    with create_scorer(velocity_bank(4, 2), (10, 10)) as scorer:
        result = scorer.score(np.concatenate([invalid, valid]))
        assert (result.events, result.left_out) == (500, len(invalid))
        assert np.array_equal(result.scores, scorer.score(valid).scores)
        assert scorer.score(invalid).winner is None
        assert scorer.score([]).winner is None


def test_scores_do_not_depend_on_layout_or_time_unit(create_scorer, rng):
    sensor = (99, 90)
    events = make_random_events(rng, 500, sensor)
    bank = velocity_bank(4, 64)
    with create_scorer(bank, sensor) as scorer:
        expected = scorer.score(events).scores
        for layout in generate_layouts(events):
            assert np.array_equal(scorer.score(layout).scores, expected), layout.dtype
    with create_scorer(bank, sensor, time_unit="ms") as scorer:
        events_in_ms = np.c_[events["x"], events["y"], (events["t"] - 5) / 1e3]
        assert np.array_equal(scorer.score(events_in_ms).scores, expected)


def test_polarity_encodings(rng):
    events = make_random_events(rng, 500, (9, 9))
    without_polarity = events[["x", "y", "t"]]
    with Scorer(velocity_bank(2, 16), (9, 9), "cpu", polarity=True) as scorer:
        expected = scorer.score(events).scores
        for polarity in (events["p"] > 0, events["p"], 2.0 * events["p"] - 1):
            assert np.array_equal(scorer.score(without_polarity, polarity).scores, expected)
        for invalid_polarity in (None, 2 * events["p"], events["p"][1:]):
            with pytest.raises(persist.InputError, match="polarity"):
                scorer.score(without_polarity, invalid_polarity)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("sensor", (0, 5)),
        ("sensor", "240x180"),
        ("sensor", (2.5, 5)),
        ("bank", np.full((3, 3), np.nan)),
        ("backend", "launch"),
        ("voting", "cubic"),
        ("time_unit", "h"),
        ("polarity", [1, 0]),
        ("hot_pixels", "drop"),
        ("hot_pixels", np.zeros(SENSOR, bool)),
    ],
)
def test_error_names_invalid_argument(name, value):
    with pytest.raises(persist.InputError, match=name):
        Scorer(**{"bank": np.eye(3), "sensor": SENSOR, name: value})


def test_package_import_does_not_load_numba():
    script = "import sys, persist.motion; assert 'numba' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
