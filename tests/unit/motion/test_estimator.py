"""On both backends, the default search is within its stated error, or it withholds the estimate."""

import contextlib
import itertools
import math

import numpy as np
import pytest

from persist import scene
from persist.data.camera import Camera
from persist.errors import InputError
from persist.files import read_calibration
from persist.motion import support
from persist.motion.search import NO_EVENTS, NO_TIME_SPAN, Candidates, Search
from persist.motion.windows import Windows
from tests.support.motion import load_recording, make_dense_texture, make_moving_dots, make_window

IDEAL_CAMERA = Camera(*scene.get_intrinsics())
DISTORTED_CAMERAS = [
    Camera(*scene.get_intrinsics(), (-0.35, 0.15, 0.002, -0.001, 0.0)),
    Camera(*scene.get_intrinsics(), (-0.05, 0.02, 0.0, 0.0), "equidistant"),
]
TRANSLATION_RECORDINGS = ["shapes_translation", "slider_depth"]
ANGULAR_VELOCITIES = {
    "shapes_rotation": (-0.070, 0.662, -0.128),
    "boxes_rotation": (0.573, -1.195, 0.070),
    "boxes_rotation_fast": (3.662, 4.026, -1.710),
}


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def create_search(request):
    if request.param == "gpu":
        request.getfixturevalue("gpu")
    with contextlib.ExitStack() as stack:
        yield lambda sensor=scene.SENSOR, **options: stack.enter_context(
            Search(Candidates(), sensor, request.param, **options)
        )


@pytest.fixture
def calibration(recordings):
    return read_calibration(recordings / "shapes_rotation.calib.txt")


def compute_error_px(motion, velocity):
    return math.dist(motion.velocity, velocity) * motion.window.span_s


def compute_relative_error(actual, expected):
    return math.dist(actual, expected) / math.hypot(*expected)


def distort_events(events, camera):
    """Moves the events of the ideal camera to where `camera` would have seen them."""
    x, y = camera.project(*IDEAL_CAMERA.unproject(events[:, 0], events[:, 1]))
    return np.column_stack([x, y, events[:, 2]])


@pytest.mark.parametrize("name", ANGULAR_VELOCITIES)
def test_known_angular_velocity(create_search, recordings, calibration, name):
    window = make_window(load_recording(recordings, f"{name}.txt"), "us")
    motion = create_search(model="rotation", camera=calibration).find(window)
    assert compute_relative_error(motion.angular_velocity, ANGULAR_VELOCITIES[name]) < 0.03
    assert motion.velocity is None
    assert motion.gain > 1


@pytest.mark.parametrize(
    ("start_us", "end_us", "expected"),
    [(2_099_118, 2_143_183, (-0.108, 0.712, -0.121)), (2_143_183, 2_187_249, (-0.041, 0.634, -0.128))],
)
def test_angular_velocity_matches_camera_frames(
    create_search, recordings, calibration, start_us, end_us, expected
):
    events = load_recording(recordings, "shapes_rotation.txt")
    window = make_window(events[(events["t"] >= start_us) & (events["t"] < end_us)], "us")
    motion = create_search(model="rotation", camera=calibration).find(window)
    assert compute_relative_error(motion.angular_velocity, expected) < 0.05


@pytest.mark.parametrize(
    ("name", "expected"), [("shapes_rotation", (-128, -15)), ("boxes_rotation", (224, 111))]
)
def test_known_velocity(create_search, recordings, name, expected):
    motion = create_search().find(make_window(load_recording(recordings, f"{name}.txt"), "us"))
    assert compute_relative_error(motion.velocity, expected) < 0.02


@pytest.mark.parametrize("name", [*TRANSLATION_RECORDINGS, *ANGULAR_VELOCITIES])
@pytest.mark.parametrize(("duration_s", "min_estimated_fraction"), [(0.003, 0), (0.005, 0.55), (0.01, 0.9)])
def test_short_real_windows_agree_with_longer_ones(
    create_search, recordings, name, duration_s, min_estimated_fraction
):
    events = load_recording(recordings, f"{name}.txt")
    search = create_search()
    splitter = Windows("us", duration_s=duration_s)
    motions = [search.find(window) for window in itertools.chain(splitter.add(events), splitter.flush())]
    for motion in motions:
        assert (motion.velocity is None) == bool(motion.reason)
        if motion.velocity:
            middle_us = (motion.window.start + motion.window.end) / 2
            longer = search.find(make_window(events[abs(events["t"] - middle_us) < 15_000], "us"))
            assert compute_error_px(motion, longer.velocity) < support.MAX_ERROR_PX
    reasons = [motion.reason for motion in motions if not motion.window.partial]
    assert reasons.count(None) >= min_estimated_fraction * len(reasons)


@pytest.mark.parametrize("name", ["shapes_translation", "slider_depth", "boxes_rotation"])
def test_shuffled_real_times_give_rest_or_null(create_search, recordings, rng, name):
    search = create_search()
    for count in (1000, 5000, 20_000):
        events = load_recording(recordings, f"{name}.txt")[:count]
        shuffled = rng.permutation(events)
        events["x"] = shuffled["x"]
        events["y"] = shuffled["y"]
        motion = search.find(make_window(events, "us"))
        assert motion.reason or motion.displacement_px < support.MAX_ERROR_PX


@pytest.mark.parametrize(
    "options", [{}, {"model": "rotation", "camera": IDEAL_CAMERA}], ids=["translation", "rotation"]
)
def test_noise_gives_null(create_search, rng, options):
    search = create_search(**options)
    for count in (40, 150, 600, 2500, 10_000) * 3:
        motion = search.find(make_window(make_moving_dots(rng, count, (0, 0), noise_fraction=1)))
        assert (motion.estimate, motion.uncertainty, motion.score, motion.gain) == (None,) * 4
        assert motion.reason


def test_parallel_edges_give_null(create_search, rng):
    """The motion along them is unknown, although the sensor's border makes zero look best."""
    events = make_moving_dots(rng, 20_000, (60, 200), events_per_dot=2500)
    events[:, 1] = rng.integers(0, scene.SENSOR[1], len(events))
    assert create_search().find(make_window(events)).reason == support.ONE_DIRECTION


@pytest.mark.parametrize("duration_s", [0.002, 0.004, 0.012])
def test_dense_texture_with_little_motion(create_search, rng, duration_s):
    motion = create_search().find(make_window(make_dense_texture(rng, 400, duration_s)))
    assert compute_error_px(motion, (400, 0)) < 0.5


def test_fast_fine_texture(create_search, rng):
    events = make_moving_dots(rng, 20_000, (410, -230), events_per_dot=3)
    assert compute_error_px(create_search().find(make_window(events)), (410, -230)) < 0.5


def test_uncertainty_covers_translation_error(create_search, rng):
    search = create_search()
    ratios = []
    for _ in range(80):
        velocity = rng.normal(0, 1, 2) * rng.choice([10, 40, 200])
        events = make_moving_dots(
            rng, rng.choice([1000, 4000]), velocity, noise_fraction=rng.choice([0, 0.4])
        )
        motion = search.find(make_window(events))
        if motion.velocity:
            assert compute_error_px(motion, velocity) < support.MAX_ERROR_PX
            ratios.append(math.dist(motion.velocity, velocity) / motion.uncertainty)
    assert len(ratios) >= 70
    assert np.mean(np.less(ratios, 1)) >= 0.9
    assert np.median(ratios) > 0.2  # nor is it needlessly wide


def test_uncertainty_covers_rotation_error(create_search, rng):
    search = create_search(model="rotation", camera=IDEAL_CAMERA)
    ratios = []
    for seed in range(40):
        velocity = rng.normal(0, 1, 3)
        motion = search.find(make_window(scene.rotating_camera(0.02, velocity, seed=seed)))
        if motion.estimate:
            ratios.append(math.dist(motion.estimate, velocity) / motion.uncertainty)
    assert len(ratios) >= 36
    assert np.mean(np.less(ratios, 1)) >= 0.9
    assert np.median(ratios) > 0.2


@pytest.mark.parametrize("velocity", [(0, 0, 3.0), (2.0, -2.5, 1.0), (0.05, 0.1, 0)])
@pytest.mark.parametrize("camera", DISTORTED_CAMERAS, ids=lambda camera: camera.distortion_model)
def test_rotation_through_distorting_lens(create_search, camera, velocity):
    events = distort_events(
        scene.rotating_camera(0.1, velocity, events_per_pixel=1 / math.hypot(*velocity)), camera
    )
    motion = create_search(model="rotation", camera=camera).find(make_window(events), images=True)
    assert math.dist(motion.angular_velocity, velocity) < 0.03
    assert motion.image.shape == scene.SENSOR[::-1]
    assert motion.image.var() > motion.raw_image.var()
    row, column = np.unravel_index(motion.score_map.scores.argmax(), motion.score_map.scores.shape)
    step = np.diff(motion.score_map.x)[0]
    assert (motion.score_map.x[column], motion.score_map.y[row]) == pytest.approx(
        velocity[:2], abs=1.5 * step
    )


def test_calibration_undistorts_translation(create_search, rng):
    camera = DISTORTED_CAMERAS[0]
    window = make_window(distort_events(make_moving_dots(rng, 10_000, (200, -100)), camera))
    assert compute_error_px(create_search(camera=camera).find(window), (200, -100)) < 0.2
    assert compute_error_px(create_search().find(window), (200, -100)) > 1


@pytest.mark.parametrize("sensor", [(128, 128), (1280, 720)])
def test_other_sensor_sizes(create_search, sensor):
    camera = Camera(*scene.get_intrinsics(sensor))
    events = scene.rotating_camera(sensor=sensor, events_per_pixel=(240 / sensor[0]) ** 1.5)
    motion = create_search(sensor, model="rotation", camera=camera).find(make_window(events))
    assert compute_relative_error(motion.angular_velocity, scene.ANGULAR_VELOCITY_RAD_S) < 0.05


def test_sparse_window_on_large_sensor(create_search):
    sensor = (1280, 720)
    events = scene.rotating_camera(0.01, sensor=sensor, events_per_pixel=0.1)
    assert len(events) < 10_000
    motion = create_search(sensor, model="rotation", camera=Camera(*scene.get_intrinsics(sensor))).find(
        make_window(events)
    )
    assert math.dist(motion.estimate, scene.ANGULAR_VELOCITY_RAD_S) < motion.uncertainty < 0.3


def test_polarity_weights_events(create_search, rng):
    events = make_moving_dots(rng, 4000, (200, -100))
    [window] = Windows("s", count=len(events)).add(events, events[:, 0] - 200 * events[:, 2] < 100)
    assert compute_error_px(create_search(polarity=True).find(window), (200, -100)) < 0.3


@pytest.mark.parametrize(
    "prior", [(0.38, -0.77, 0.5), (0, 0, 0), (-0.4, 0.8, -0.6), (90, 0, 0), (1e20, 0, -1e20)]
)
def test_any_prior_leads_to_same_estimate(create_search, prior):
    search = create_search(model="rotation", camera=IDEAL_CAMERA)
    window = make_window(scene.rotating_camera())
    assert search.find(window, prior=prior).estimate == pytest.approx(search.find(window).estimate, abs=0.004)


def test_prior_reaches_motion_beyond_cold_start(create_search, rng):
    window = make_window(make_moving_dots(rng, 6000, (1100, 0), noise_fraction=0.5))
    assert compute_error_px(create_search().find(window, prior=(1090, 10)), (1100, 0)) < 1


@pytest.mark.parametrize("prior", [(1, 2, 3), (np.nan, 0), "fast", 5])
def test_invalid_prior_is_rejected(create_search, prior):
    with pytest.raises(InputError, match=r"prior must be the finite numbers \(vx, vy\)"):
        create_search().find(make_window(scene.moving_circle(500)), prior=prior)


def test_results_repeat_exactly(create_search):
    searches = [create_search(model="rotation", camera=DISTORTED_CAMERAS[0]) for _ in range(2)]
    window = make_window(scene.rotating_camera())
    results = set()
    for search in searches * 5:
        motion = search.find(window)
        results.add((motion.estimate, motion.uncertainty, motion.score, motion.displacement_px))
        search.find(make_window(scene.moving_circle(3000)))
    assert len(results) == 1


@pytest.mark.parametrize(
    "options", [{}, {"model": "rotation", "camera": IDEAL_CAMERA}], ids=["translation", "rotation"]
)
@pytest.mark.parametrize(
    ("events", "expected_reason"),
    [
        ([[-5, 3, 0.1], [np.nan, 3, 0.2]], NO_EVENTS),
        ([[5, 3, 0.1], [9, 3, 0.1]], NO_TIME_SPAN),
        ([[5, 3, 0.1], [9, 3, 0.2]], support.TOO_FEW_EVENTS),
    ],
)
def test_degenerate_window_has_reason_and_images(create_search, options, events, expected_reason):
    motion = create_search(**options).find(make_window(np.array(events)), images=True)
    assert (motion.estimate, motion.reason) == (None, expected_reason)
    assert motion.image.sum() == motion.raw_image.sum() == motion.coarse.events


def test_calibration_accepts_small_inferred_sensor(create_search):
    """A live stream's first few events may all lie in one corner."""
    search = create_search((3, 3), model="rotation", camera=DISTORTED_CAMERAS[0])
    assert search.find(make_window(np.array([[1, 2, 0.1], [2, 1, 0.2]]))).reason == support.TOO_FEW_EVENTS
