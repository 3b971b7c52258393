"""The speed of `Search`, from host arrays to an estimate, and its error on a scene whose motion is known."""

import contextlib
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from bench.baselines import estimation
from bench.baselines.estimation import EstimateRotation
from bench.harness.config import RunConfig
from bench.harness.events import EVENT_DTYPE, Sensor, format_sensor, load_events
from bench.harness.rows import Recorder, Row, WrongResult, select_rows
from bench.harness.tables import Section, format_table
from bench.harness.timing import measure_median_seconds
from bench.harness.workload import Array
from persist import scene
from persist.data.camera import Camera
from persist.files import read_calibration
from persist.motion.search import Candidates, Search
from persist.motion.windows import Window, Windows

WINDOW_SIZE = 30_000
RECORDING = "boxes_rotation_fast.txt"
RECORDING_CALIBRATION = "shapes_rotation.calib.txt"
RECORDING_ANGULAR_VELOCITY = np.array([3.662, 4.026, -1.710])
SENSORS = ((240, 180), (640, 480), (1280, 720))
WINDOW_SIZES = (5_000, 30_000, 200_000, 1_000_000)
SCENE_DISPLACEMENT_PX = 10
SEQUENCE_SECONDS = 10.0
NOISE_FRACTION = 0.1
HOT_PIXEL_COUNT = 20
HOT_PIXEL_RATE = 1000  # events a second from each
PRIOR_ERROR = 0.05  # a tracked window starts this far from its motion
MAX_RELATIVE_ERROR = 0.15  # beyond this a subject is not solving the task, and its time does not count


class Sequence(NamedTuple):
    windows: list[Array]
    angular_velocities: Array  # the true mean over each window


def _make_window(events: Array) -> Window:
    [window] = Windows("us", count=len(events)).add(events)
    return window


def _convert_events(rows: Array) -> Array:
    events = np.zeros(len(rows), EVENT_DTYPE)
    events["x"] = rows[:, 0]
    events["y"] = rows[:, 1]
    events["t"] = np.rint(rows[:, 2] * 1e6)
    return events


def generate_window(sensor: Sensor, event_count: int) -> Array:
    """Returns a pan of SCENE_DISPLACEMENT_PX, which both models fit."""
    duration_s = SCENE_DISPLACEMENT_PX / scene.get_intrinsics(sensor)[0]
    generate = partial(scene.rotating_camera, duration_s, (0.6, 0.8, 0), sensor)
    rows = generate(events_per_pixel=1.1 * event_count / len(generate()))
    return _convert_events(rows[:event_count])


def generate_sequence(duration_s: float) -> Sequence:
    """Returns a rotation whose axis and speed keep changing, with uniform noise and hot pixels."""
    rng = np.random.default_rng(1)
    times = np.arange(0.001, duration_s, 0.002)
    waves = np.sin(2 * math.pi * np.outer(times, (0.53, 0.71, 0.37)) + (0.0, 1.6, 0.7))
    velocities = waves * (1.5, 2.0, 1.5) * (1 + 0.5 * np.sin(0.9 * times))[:, np.newaxis]
    rows = scene.rotating_camera(duration_s, velocities, events_per_pixel=2)
    noise = rng.integers(0, scene.SENSOR, (int(NOISE_FRACTION * len(rows)), 2))
    hot_pixels = rng.integers(0, scene.SENSOR, (HOT_PIXEL_COUNT, 2))
    pixels = np.concatenate([noise, np.repeat(hot_pixels, int(HOT_PIXEL_RATE * duration_s), axis=0)])
    rows = np.concatenate([rows, np.column_stack([pixels, rng.uniform(0, duration_s, len(pixels))])])
    rows = rows[rows[:, 2].argsort()][: len(rows) // WINDOW_SIZE * WINDOW_SIZE].reshape(-1, WINDOW_SIZE, 3)
    means = [velocities[(times >= part[0, 2]) & (times <= part[-1, 2])].mean(axis=0) for part in rows]
    return Sequence(list(map(_convert_events, rows)), np.array(means))


@contextlib.contextmanager
def open_subject(name: str, sensor: Sensor, camera: Camera) -> Iterator[EstimateRotation]:
    if name == "pytorch":
        yield estimation.open_pytorch(sensor, camera)
    elif name == "eventcv":
        yield estimation.open_eventcv(sensor, camera, initial_step=1.0)  # its default step is for px/s
    else:
        with Search(Candidates(), sensor, name, model="rotation", camera=camera) as search:
            yield partial(_estimate_rotation, search)


def _estimate_rotation(search: Search, events: Array, prior: Array | None) -> Array | None:
    estimate = search.find(_make_window(events), prior=prior).estimate
    return None if estimate is None else np.array(estimate)


def run(recorder: Recorder, config: RunConfig) -> None:
    assert config.recordings is not None
    subjects = config.subjects or (*["gpu", "pytorch"] * config.has_gpu, "cpu", "eventcv")
    seconds = config.seconds or 5 * config.base_seconds
    with recorder.record_failure("recording", RECORDING):
        events = load_events(config.recordings, RECORDING)
        camera = read_calibration(config.recordings / RECORDING_CALIBRATION)
        for subject in subjects:
            with (
                recorder.record_row("rotation", subject) as row,
                open_subject(subject, scene.SENSOR, camera) as estimate,
            ):
                row |= _measure_rotation(estimate, events, seconds)
    backends = [subject for subject in subjects if subject in ("gpu", "cpu")]
    for sensor in SENSORS:
        for event_count in WINDOW_SIZES:
            window = _make_window(generate_window(sensor, event_count))
            for backend in backends:
                with recorder.record_row(
                    "size", backend, sensor=format_sensor(sensor), events=event_count
                ) as row:
                    row |= _measure_size(backend, sensor, window, seconds)
    sequence = generate_sequence(SEQUENCE_SECONDS)
    camera = Camera(*scene.get_intrinsics())
    for subject in subjects:
        with (
            recorder.record_row("error", subject) as row,
            open_subject(subject, scene.SENSOR, camera) as estimate,
        ):
            row |= measure_error(estimate, sequence)


def _measure_rotation(estimate_rotation: EstimateRotation, events: Array, seconds: float) -> Row:
    expected = RECORDING_ANGULAR_VELOCITY
    row: Row = {}
    for start, prior in {"cold": None, "tracking": (1 - PRIOR_ERROR) * expected}.items():
        estimate = estimate_rotation(events, prior)  # also the warm-up
        error = math.inf if estimate is None else math.dist(estimate, expected) / math.hypot(*expected)
        if error > MAX_RELATIVE_ERROR:
            raise WrongResult(f"the {start} estimate is {estimate}, not {expected}")
        row[f"{start}_ms"] = 1e3 * measure_median_seconds(partial(estimate_rotation, events, prior), seconds)
        row["error_percent"] = 100 * error
    return row


def _measure_size(backend: str, sensor: Sensor, window: Window, seconds: float) -> Row:
    row: Row = {}
    for model, camera in {"translation": None, "rotation": Camera(*scene.get_intrinsics(sensor))}.items():
        with Search(Candidates(), sensor, backend, model=model, camera=camera) as search:
            motion = search.find(window)
            if motion.estimate is None:
                raise WrongResult(f"there is no {model}: {motion.reason}")
            find_motion = partial(search.find, window, prior=(1 - PRIOR_ERROR) * np.array(motion.estimate))
            row[f"{model}_ms"] = 1e3 * measure_median_seconds(find_motion, seconds)
    return row


def measure_error(estimate_rotation: EstimateRotation, sequence: Sequence) -> Row:
    """Each window starts from the last estimate, which also stands in for one that is withheld."""
    estimates = []
    prior = None
    withheld_count = 0
    for events in sequence.windows:
        estimate = estimate_rotation(events, prior)
        if estimate is None:
            withheld_count += 1
        else:
            prior = estimate
        estimates.append(np.zeros(3) if prior is None else prior)
    errors = np.linalg.norm(np.array(estimates) - sequence.angular_velocities, axis=1)
    return {
        "windows": len(errors),
        "withheld": withheld_count,
        "rms_rad_s": math.sqrt(np.mean(errors**2)),
        "max_rad_s": float(errors.max()),
        "rms_speed_rad_s": math.sqrt(np.mean(np.sum(sequence.angular_velocities**2, axis=1))),
    }


def summarize(rows: list[Row]) -> list[Section]:
    def tabulate(kind: str, headings: dict[str, str]) -> str:
        lines = [[row[key] for key in ("subject", *headings)] for row in select_rows(rows, kind)]
        return format_table(["", *headings.values()], lines)

    speed = {"cold_ms": "Cold, ms", "tracking_ms": "Tracking, ms", "error_percent": "Error, %"}
    sizes = {
        "sensor": "Sensor",
        "events": "Events",
        "translation_ms": "Translation, ms",
        "rotation_ms": "Rotation, ms",
    }
    errors = {
        "windows": "Windows",
        "withheld": "Withheld",
        "rms_rad_s": "RMS error, rad/s",
        "max_rad_s": "Largest error",
        "rms_speed_rad_s": "RMS speed",
    }
    return [
        Section(f"Rotation in {RECORDING}", tabulate("rotation", speed)),
        Section("Tracking a generated pan", tabulate("size", sizes)),
        Section(f"A generated rotation of {SEQUENCE_SECONDS:g} s", tabulate("error", errors)),
    ]
