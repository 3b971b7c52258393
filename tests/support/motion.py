"""Events and banks for the scoring tests."""

import numpy as np

from persist import scene
from persist.data.camera import Camera
from persist.files import open_particles
from persist.motion import Scorer
from persist.motion.backends.contrast import HASH_RANGE, ContrastOptions
from persist.motion.geometry import Geometry
from persist.motion.warps.models import MODELS
from persist.motion.windows import Windows

CAMERA_EVENT = np.dtype([("x", "u2"), ("y", "u2"), ("t", "i8"), ("p", "i1")])
TIME_STEP_US = 15_625  # 1/64 s, which is exact in float32


def load_recording(directory, name):
    """Returns CAMERA_EVENT records with times in microseconds. `NAME.npy` replaces a file that has no reader."""
    if (directory / f"{name}.npy").exists():
        records = np.load(directory / f"{name}.npy")
    else:
        with open_particles(directory / name, "t,x,y,p" if name.endswith(".txt") else None) as file:
            records = np.concatenate(list(file))
    events = np.empty(len(records), CAMERA_EVENT)
    for field in ("x", "y", "p"):
        events[field] = records[field]
    events["t"] = np.round(records["t"] * 1e6) if records["t"].dtype.kind == "f" else records["t"]
    return events


def make_random_events(rng, count, sensor):
    """Returns events in random order, whose times differ by multiples of TIME_STEP_US."""
    events = np.empty(count, CAMERA_EVENT)
    events["x"], events["y"] = rng.integers(0, sensor, (count, 2)).T
    events["t"] = 5 + TIME_STEP_US * rng.integers(0, 9, count)
    events["p"] = rng.integers(0, 2, count)
    return events


def make_edge_case_bank(rng, count):
    """Returns shears, reflections, singular and huge matrices, in sixteenths so that float32 warps are exact."""
    bank = np.eye(3) + rng.integers(-12, 13, (count, 3, 3)) / 16 * (rng.random((count, 3, 3)) < 0.6)
    bank[:, :2, 2] = rng.integers(-900, 900, (count, 2))
    special_cases = [
        [[0, 1, 0], [1, 0, 0]],
        [[1, 0, 0], [0.5, -1, 800]],
        [[0, 0, 0], [0, 0, 0]],
        [[1, 0, 0], [0, 2**-10, 0]],
        [[1, 0, 1e300], [0, 1, -1e300]],
        [[1, 0, 0], [0, 1e300, 0]],
        [[1, 0, 0], [0.25, 1e-300, 0]],
        [[-1, 0, 0], [0, -1, 0]],
    ]
    bank[: len(special_cases), :2] = special_cases
    return bank


def generate_layouts(events):
    """Yields the same events in many dtypes and strides. Some layouts add events that are off the sensor."""
    x = events["x"]
    y = events["y"]
    t = events["t"] - events["t"].min()
    yield events[::-1]
    yield events.astype(events.dtype.newbyteorder())
    yield np.repeat(events, 2)[::2]
    for names, formats, times in (
        ("t,y,x", "u8,u1,i1", t.astype("u8") + np.uint64(2**63 - 5)),
        ("x,t,y", "i2,i4,u4", t - 70_000),
        ("y,x,t", "f4,f8,i8", t - 2**62),
        ("x,y,t", "i8,u8,f4", t / 1e6),
        ("x,y,t,other", "f2,u2,f8,S40", t / 1e6),
    ):
        records = np.zeros(len(t), {"names": names.split(","), "formats": formats.split(",")})
        records["x"] = x
        records["y"] = y
        records["t"] = times
        off_sensor = records[:3].copy()
        off_sensor["x"] = -1, -3, -100
        yield np.concatenate([off_sensor, records], dtype=records.dtype)
    rows = np.c_[x, y, t]
    yield rows
    yield np.asfortranarray(rows)
    yield rows.astype("i4")[:, ::-1].copy()[:, ::-1]
    yield rows / [1, 1, 1e6]


def assert_contrasts_match_cpu(rng, sensor, event_counts, model_name, has_camera, polarity):
    """Compares the contrast backends on random windows, with candidates that move some events off the canvas."""
    width, height = sensor
    camera = Camera(width, width, width / 2, height / 3, (-0.3, 0.1, 0.001, 0.002)) if has_camera else None
    model = MODELS[model_name]
    geometry = Geometry(model, sensor, camera)
    candidates = rng.normal(0, 4, (7, len(model.axis_names))) @ geometry.to_parameters
    windows = [np.c_[rng.uniform(-1, (*sensor, 1), (count, 3))] for count in event_counts]
    results = {"cpu": [], "gpu": []}
    for name, values in results.items():
        with Scorer(np.eye(3), sensor, name, polarity=polarity) as scorer:
            backend = scorer.scoring_backend.create_contrast_backend(
                ContrastOptions(model.code, *sensor, geometry.ray_table)
            )
            for events in windows:
                scorer.score(events, events[:, 0] < 0.7 * width)
                event_count, _, span = scorer.scoring_backend.get_counts()
                backend.load_window(event_count, span)
                values.append(np.array(backend.count_pixels()))
                for cell_px, threshold in ((2.1, HASH_RANGE // 2), (1.05, HASH_RANGE)):
                    canvas = geometry.create_canvas(cell_px, 1)
                    values.append(backend.compute_contrasts(candidates, canvas, threshold))
                    values.append(
                        backend.compute_gradient_moments(candidates[:4], canvas, threshold, threshold // 2)
                    )
    for actual, expected in zip(results["gpu"], results["cpu"], strict=True):
        assert expected[0] > 0
        np.testing.assert_allclose(
            actual, expected, rtol=1e-5, atol=1e-4 * (len(expected) == 6) * expected.max()
        )


def make_window(events, time_unit="s"):
    windows = Windows(time_unit, count=len(events))
    [window] = [*windows.add(events), *windows.flush()]
    return window


def make_moving_dots(rng, count, velocity, duration_s=0.1, noise_fraction=0.0, events_per_dot=15):
    """Returns (count, 3) events on the scene's sensor, from dots that wrap around its borders."""
    times = np.sort(rng.uniform(0, duration_s, count))
    dots = rng.uniform(0, scene.SENSOR, (count // events_per_dot + 1, 2))
    pixels = np.floor(rng.choice(dots, count) + np.outer(times, velocity)) % scene.SENSOR
    is_noise = rng.random(count) < noise_fraction
    pixels[is_noise] = rng.integers(0, scene.SENSOR, (is_noise.sum(), 2))
    return np.column_stack([pixels, times])


def make_dense_texture(rng, speed, duration_s):
    """Returns the events of a sensor that fires whenever a pixel's brightness has changed by a threshold.

    A smooth random texture moves along x at `speed` px/s. No pixel fires twice in quick succession.
    """
    width, height = scene.SENSOR
    y_frequencies = np.fft.fftfreq(height)[:, np.newaxis]
    x_frequencies = np.fft.rfftfreq(width)
    spectrum = np.fft.rfft2(rng.normal(size=(height, width))) * np.exp(
        -80 * (x_frequencies**2 + y_frequencies**2)
    )
    threshold = 0.7 * np.fft.irfft2(spectrum).std()
    step_s = 0.1 / speed
    levels = np.fft.irfft2(spectrum) + rng.uniform(-threshold, threshold, (height, width))
    batches = []
    for time in np.arange(-30 * step_s, duration_s, step_s):  # the levels reach a steady state before time 0
        brightness = np.fft.irfft2(
            spectrum * np.exp(-2j * np.pi * x_frequencies * speed * (time + 30 * step_s))
        )
        y, x = np.nonzero(np.abs(brightness - levels) >= threshold)
        levels[y, x] += threshold * np.sign(brightness - levels)[y, x]
        batches.append(np.column_stack([x, y, time + rng.uniform(0, step_s, len(x))]))
    events = np.concatenate(batches[30:])
    return events[events[:, 2].argsort()]
