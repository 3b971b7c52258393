"""The estimation suite's generated sequence has the motion that it states, which persist follows closely."""

import pytest

from bench.suites import estimation
from persist import scene
from persist.data.camera import Camera


@pytest.mark.slow
def test_error_is_under_half_of_eventcv():
    pytest.importorskip("eventcv")
    sequence = estimation.generate_sequence(0.3)
    camera = Camera(*scene.get_intrinsics())
    errors = []
    for subject in ("cpu", "eventcv"):
        with estimation.open_subject(subject, scene.SENSOR, camera) as estimate_rotation:
            errors.append(estimation.measure_error(estimate_rotation, sequence))
    ours, theirs = errors
    assert ours["withheld"] == 0
    assert ours["rms_rad_s"] < min(0.03 * ours["rms_speed_rad_s"], theirs["rms_rad_s"] / 2)
