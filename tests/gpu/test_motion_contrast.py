"""The estimator's kernel gives the CPU's results."""

import numpy as np
import pytest

from persist import scene
from persist.data.camera import Camera
from persist.motion.search import Candidates, Search
from tests.support.motion import assert_contrasts_match_cpu, make_window

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("sensor", [(13, 9), (240, 180), (1280, 720)])
@pytest.mark.parametrize(
    ("model", "has_camera", "polarity"),
    [("translation", False, False), ("translation", True, True), ("rotation", True, False)],
)
def test_contrasts_match_cpu(gpu, rng, sensor, model, has_camera, polarity):
    assert_contrasts_match_cpu(rng, sensor, (300, 200_000, 5000), model, has_camera, polarity)


def test_estimate_and_images_match_cpu(gpu):
    camera = Camera(*scene.get_intrinsics(), (-0.1, 0.05, 0, 0))
    window = make_window(scene.rotating_camera())
    motions = {}
    for backend in ("gpu", "cpu"):
        with Search(Candidates(), scene.SENSOR, backend, model="rotation", camera=camera) as search:
            motions[backend] = search.find(window, images=True)
    actual, expected = motions.values()
    assert actual.estimate == pytest.approx(expected.estimate, abs=0.1 * expected.uncertainty)
    assert actual.uncertainty == pytest.approx(expected.uncertainty, rel=0.05)
    assert actual.image.var() == pytest.approx(expected.image.var(), rel=0.01)
    np.testing.assert_allclose(actual.score_map.scores, expected.score_map.scores, rtol=0.01)
