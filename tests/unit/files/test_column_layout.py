"""Column role detection, in generated files and in real recordings."""

import numpy as np
import pytest

from persist import InputError
from persist.files import open_particles


def make_events(count=200):
    rng = np.random.default_rng(1)
    return {
        "x": rng.integers(0, 240, count),
        "y": rng.integers(0, 180, count),
        "t": 1_605_537_493_718_345 + np.cumsum(rng.integers(0, 20, count)),
        "p": rng.integers(0, 2, count),
    }


@pytest.fixture(params=["npy", "txt"])
def save_file(request, tmp_path):
    def save_file(*columns):
        path = tmp_path / f"events.{request.param}"
        if request.param == "npy":
            np.save(path, np.column_stack(columns))
        else:
            rows = zip(*(np.asarray(column).tolist() for column in columns), strict=True)
            path.write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
        return path

    return save_file


def read_particles(path, **options):
    with open_particles(path, **options) as file:
        return np.concatenate(list(file)), file


@pytest.mark.parametrize("order", ["xyt", "txyp", "xypt", "xytp", "tpxy"])
@pytest.mark.parametrize("kind", ["plain", "signed polarity", "one polarity", "jitter"])
def test_unnamed_columns_are_inferred(save_file, order, kind):
    data = make_events()
    if kind == "signed polarity":
        data["p"] = data["p"] * 2 - 1
    elif kind == "one polarity":
        data["p"][:] = 1
    elif kind == "jitter":
        data["t"] += np.random.default_rng(2).integers(0, 60, len(data["t"]))
    particles, file = read_particles(save_file(*(data[role] for role in order)))
    assert ",".join(order) in file.reading
    assert set(particles.dtype.names) == set(order)
    for role in order:
        assert particles[role].tolist() == data[role].tolist()


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 8, 32, 100])
def test_three_columns_of_random_floats_are_x_y_t(save_file, count):
    for seed in range(15):
        values = np.random.default_rng(seed).normal(size=(count, 3)) * 10.0 ** (seed - 5)
        assert read_particles(save_file(*values.T))[0].tolist() == [tuple(row) for row in values.tolist()]


def make_ambiguous_tables():
    x, y, t, p = make_events().values()
    return {
        "t x y": (t, x, y),
        "x t y": (x, t, y),
        "a few rows of t x y": ([0.1, 0.2, 0.3], [96, 127, 4], [133, 171, 160]),
        "t x y of a line sensor": (t, x, 0 * y),
        "x y p": (x, y, p),
        "no polarity": (x, y, t, x),
        "two polarities": (t, x, p, p),
        "two rising": (np.sort(x), y, t, p),
        "one instant, sorted by x": (np.sort(x), y, 0 * t + 5, p),
        "sorted by x, not by time": (np.sort(x), y, t[::-1], p),
        "shuffled": (x, y, t[::-1], p),
        "one row": ([0.5], [96], [133], [1]),
        "five columns": (t, x, y, p, p),
    }


@pytest.mark.parametrize("name", make_ambiguous_tables())
def test_ambiguous_values_require_columns_option(save_file, name):
    with pytest.raises(InputError, match="--columns"):
        open_particles(save_file(*make_ambiguous_tables()[name]))


def test_columns_option_overrides_inference(save_file):
    x, y, t, p = make_events().values()
    particles, file = read_particles(save_file(t, p, y, x, p), columns="T, _,y,x,_")
    assert particles.tolist() == list(zip(x, y, t, strict=True))
    assert file.reading == "columns t,_,y,x,_ (from --columns)"


@pytest.mark.parametrize("columns", ["", "x,y", "x,y,t,t", "x,y,z", "x,y,t,p,p", "x,y,t,p"])
def test_invalid_columns_option_is_rejected(save_file, columns):
    with pytest.raises(InputError, match="--columns"):
        open_particles(save_file([1], [2], [3]), columns=columns)


def test_unknown_time_unit(save_file):
    with pytest.raises(InputError, match="s, ms, us, ns"):
        open_particles(save_file([1], [2], [3]), time_unit="days")


@pytest.mark.parametrize("header", ["x,y,z", "x,y,t,time"])
def test_ambiguous_names_require_columns_option(tmp_path, header):
    path = tmp_path / "events.csv"
    path.write_text(f"{header}\n" + ",".join("5" for _ in header.split(",")))
    with pytest.raises(InputError, match=r"x, y and t once each.*--columns"):
        open_particles(path)


@pytest.mark.parametrize(
    ("name", "count", "first", "last"),
    [
        ("shapes_translation.txt", 30_000, (98, 52, 51.980787, 1), (213, 153, 52.026841001, 0)),
        ("slider_depth.txt", 50_000, (96, 133, 0.003811, 0), (70, 103, 0.174156, 1)),
        ("shapes_rotation.txt", 20_000, (162, 27, 2.097134001, 0), (127, 147, 2.195729, 1)),
        ("boxes_rotation.txt", 30_000, (190, 82, 13.582595999, 1), (42, 145, 13.595874999000001, 1)),
        ("boxes_rotation_fast.txt", 30_000, (192, 13, 49.006624, 0), (151, 95, 49.012157999, 0)),
        ("dynamic_rotation.npy", 28_856, (193.54, 74.71, -0.010225296, 0), (163.90, 126.69, 0.010826111, 0)),
    ],
)
def test_real_recording(recordings, name, count, first, last):
    particles, file = read_particles(recordings / name)
    assert (len(particles), file.time_unit) == (count, "s")
    tolerance = 1e-4 if name.endswith(".npy") else 0
    np.testing.assert_allclose(particles[[0, -1]].tolist(), [first, last], rtol=tolerance)
