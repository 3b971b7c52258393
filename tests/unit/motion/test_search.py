"""With given candidates, the search fits, widens and refines its grids, and tests the winner."""

import math
from dataclasses import replace

import numpy as np
import pytest

from persist import scene
from persist.banks import VelocityGrid, speeds
from persist.data.camera import Camera
from persist.errors import InputError
from persist.motion import Scorer
from persist.motion.search import NOT_A_VELOCITY, Candidates, Search
from tests.support.motion import make_dense_texture, make_moving_dots, make_window


def find_motion(events, candidates):
    with Search(candidates, scene.SENSOR, "cpu") as search:
        return search.find(make_window(events), images=True)


def test_refinement_improves_estimate():
    events = scene.moving_circle(5000)
    axis = speeds(-480, 480, 80)
    assert find_motion(events, Candidates(axis, axis)).velocity == (320, -160)
    refined = find_motion(events, Candidates(axis, axis, refine=True))
    assert refined.velocity == pytest.approx(scene.VELOCITY_PX_S, abs=5)
    assert refined.score == pytest.approx(refined.image.var())
    assert not refined.edge


def test_refinement_stays_within_grid():
    candidates = Candidates(speeds(200, 280, 40), speeds(-480, 480, 80), refine=True)
    motion = find_motion(scene.moving_circle(5000), candidates)
    assert motion.edge
    assert motion.velocity[0] == 280


@pytest.mark.parametrize("refine", [None, False])
@pytest.mark.parametrize("time_scale", [1e-3, 1, 1e3])
def test_search_scales_with_window_span(time_scale, refine):
    motion = find_motion(scene.moving_circle(5000) * [1, 1, time_scale], Candidates(refine=refine))
    assert np.multiply(motion.velocity, time_scale) == pytest.approx(
        scene.VELOCITY_PX_S, abs=5 if refine is None else 10
    )


def test_fitted_grid_widens_if_winner_is_on_edge():
    events = scene.moving_circle(5000)
    events[:, 0] += 150 * events[:, 2] - 20
    motion = find_motion(events, Candidates(vy=np.array([-150.0]), refine=True))
    assert motion.velocity == pytest.approx((450, -150), abs=5)
    assert not motion.edge


def test_non_grid_bank_reports_matrix_index():
    bank = np.array([np.eye(3), [[1, 0, -300], [0, 1, 150], [0, 0, 2]]])
    motion = find_motion(scene.moving_circle(5000), Candidates(bank=bank))
    assert (motion.matrix, motion.velocity, motion.grid, motion.reason) == (1, None, None, NOT_A_VELOCITY)


def test_winner_uncertainty_includes_grid_step():
    axis = speeds(-480, 480, 80)
    motion = find_motion(scene.moving_circle(5000), Candidates(axis, axis))
    assert math.dist(motion.velocity, scene.VELOCITY_PX_S) < motion.uncertainty < 30


@pytest.mark.parametrize("is_grid", [True, False])
def test_smear_that_wins_is_withheld(rng, is_grid):
    axis = speeds(-2000, 2000, 100)
    bank = VelocityGrid(axis, axis).bank()
    motion = find_motion(
        make_dense_texture(rng, 400, 0.002), Candidates(bank=bank if is_grid else bank[::-1])
    )
    assert motion.coarse.scores.max() > 1.1 * motion.rest
    assert (motion.velocity, motion.matrix, motion.score) == (None, None, None)
    assert motion.reason
    assert np.array_equal(motion.image, motion.raw_image)


def test_fixed_axis_resolves_parallel_edges(rng):
    events = make_moving_dots(rng, 20_000, (60, 0), events_per_dot=2500)
    events[:, 1] = rng.integers(0, scene.SENSOR[1], len(events))
    assert find_motion(events, Candidates(speeds(-100, 100, 20), np.zeros(1))).velocity == (60, 0)


@pytest.mark.parametrize("voting", ["nearest", "bilinear"])
def test_default_search_reports_scorer_scores(voting):
    events = scene.moving_circle(5000)
    with Search(Candidates(), scene.SENSOR, "cpu", voting=voting) as search:
        motion = search.find(make_window(events))
    with Scorer(VelocityGrid(*motion.velocity).bank(), scene.SENSOR, "cpu", voting=voting) as scorer:
        expected = scorer.score(events)
    assert (motion.score, motion.rest) == (expected.scores[0], expected.rest)


@pytest.mark.parametrize("diagonal", [(0.5, 0.5, 1), (2, 0.5, 1), (1, 0, 1)])
def test_shrinking_matrix_is_rejected(diagonal):
    with pytest.raises(InputError, match="matrix 1 of the bank shrinks the image"):
        Candidates(bank=np.array([np.eye(3), np.diag(diagonal)]))


def test_window_gives_time_unit():
    window = make_window(scene.moving_circle(5000) * [1, 1, 1e3], "ms")
    with Search(Candidates(), scene.SENSOR, "cpu") as search:
        assert search.find(window).velocity == pytest.approx(scene.VELOCITY_PX_S, abs=5)
    with (
        Search(Candidates(), scene.SENSOR, "cpu", time_unit="us") as search,
        pytest.raises(InputError, match="in ms"),
    ):
        search.find(window)


def test_render_reloads_earlier_window():
    with Search(Candidates(), scene.SENSOR, "cpu") as search:
        expected = search.find(make_window(scene.moving_circle(5000)), images=True)
        search.find(make_window(scene.moving_circle(500)))
        assert np.array_equal(search.render(replace(expected, image=None)).image, expected.image)


@pytest.mark.parametrize(
    ("candidates", "options", "expected_message"),
    [
        (Candidates(), {"model": "zoom"}, "model must be"),
        (Candidates(), {"model": "rotation"}, "needs the camera's focal length"),
        (Candidates(), {"camera": "calibration.txt"}, "camera must be a Camera"),
        (
            Candidates(),
            {"camera": Camera(500, 500, 320, 240, sensor=(640, 480))},
            "for a 640x480 sensor, not 240x180",
        ),
        (Candidates(vx=np.zeros(1)), {"camera": Camera(200, 200, 120, 90)}, "take no calibration"),
    ],
)
def test_invalid_model_or_camera_is_rejected(candidates, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Search(candidates, scene.SENSOR, "cpu", **options)
