"""`persist motion`, on files and on a service."""

import csv
import json
import math
import shutil
import signal
import subprocess

import numpy as np
import pytest

from persist import scene
from persist.clients import Consumer, Producer
from persist.errors import InputError
from persist.files import read_mask
from tests.support.commands import get_error_line, run_command
from tests.support.motion import make_dense_texture, make_moving_dots

GRID_OPTIONS = "--vx=-400:400:50", "--vy=-400:400:50"
CIRCLE = scene.moving_circle(6000)


def run_motion(*arguments):
    result = run_command("motion", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return list(map(json.loads, result.stdout.splitlines()))


def get_fields(row, names):
    return tuple(row[name] for name in names.split())


def test_known_answer(recordings):
    options = "--sensor 240x180 --window 20000 --vx=-800:750:50 --vy=-800:750:50 --hot-pixels keep"
    first, last = run_motion(recordings / "shapes_translation.txt", *options.split())
    assert get_fields(first, "vx vy events partial edge") == (0, -550, 20_000, False, False)
    assert get_fields(first, "score rest") == pytest.approx((3.612898, 1.097795), rel=1e-3)
    assert get_fields(last, "events partial") == (10_000, True)


def test_defaults_filter_hot_pixels(recordings):
    pytest.importorskip("eventcv")
    rows = run_motion(recordings / "hot_pixels.aedat4")[:4]
    for row, expected in zip(rows, [(-20, 0), (-40, 0), (-50, 0), (-30, 0)], strict=True):
        assert math.dist(get_fields(row, "vx vy"), expected) * row["span_ms"] / 1000 < 1


def test_plot_with_default_options(working_directory):
    pytest.importorskip("matplotlib")
    np.save("in.npy", CIRCLE)
    result = run_command("motion", "in.npy", "--plot", "out.png")
    header, row = result.stdout.splitlines()
    assert "vx px/s" in header
    assert list(map(float, row.split()[4:6])) == pytest.approx(scene.VELOCITY_PX_S, abs=5)
    assert "the events' extent" in result.stderr
    assert (working_directory / "out.png").read_bytes().startswith(b"\x89PNG")


def test_rotation_rows_and_figures(working_directory):
    pytest.importorskip("matplotlib")
    np.save("in.npy", scene.rotating_camera())
    np.savetxt("camera.txt", [*scene.get_intrinsics(), 0, 0, 0, 0, 0])
    options = "--model rotation --calibration camera.txt --window 10000 --sensor 240x180"
    figures = "--plot window.pdf --plot-window 2 --plot-history history.pdf --images images.npy"
    result = run_command("motion", "in.npy", "--json", *options.split(), *figures.split())
    rows = list(map(json.loads, result.stdout.splitlines()))
    for row in rows:
        assert math.dist(get_fields(row, "wx wy wz"), scene.ANGULAR_VELOCITY_RAD_S) < row["uncertainty"] < 0.2
        assert get_fields(row, "vx vy matrix reason") == (None,) * 4
    assert "wrote window.pdf: window 2" in result.stderr
    for name in ("window.pdf", "history.pdf"):
        content = (working_directory / name).read_bytes()
        assert b"/FontFile2" in content  # an embedded TrueType font
        assert b"/Type3" not in content
    images = np.load("images.npy")
    assert images.shape == (3, 180, 240)
    assert images.sum(axis=(1, 2)) == pytest.approx([row["events"] for row in rows], rel=0.03)
    assert run_motion("in.npy", *options.split()) == rows


def test_missing_plot_window_keeps_other_files(working_directory):
    pytest.importorskip("matplotlib")
    np.save("in.npy", CIRCLE)
    result = run_command(
        "motion", "in.npy", "--plot", "out.png", "--plot-window", 4, "--images", "images.npy"
    )
    assert result.returncode == 1
    assert "there is no window 4" in result.stderr
    assert sorted(path.name for path in working_directory.iterdir()) == ["bank.npy", "images.npy", "in.npy"]


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not installed")
def test_video_has_one_frame_for_each_window(working_directory):
    np.save("in.npy", CIRCLE)
    options = "in.npy", "--window", 2000, "--sensor", "241x181"
    run_motion(*options, "--images", "out.mp4")
    run_motion(*options, "--images", "out.npy")
    decode = ["ffmpeg", "-i", "out.mp4", "-f", "rawvideo", "-pix_fmt", "gray", "-"]
    frames = np.frombuffer(subprocess.run(decode, capture_output=True, check=True).stdout, np.uint8)
    darkness = 255 - frames.reshape(3, 182, 242)[:, :181, :241]
    assert np.corrcoef(darkness.ravel(), np.load("out.npy").ravel())[0, 1] > 0.9


def test_null_estimate_has_reason(working_directory, rng):
    np.save("in.npy", make_moving_dots(rng, 3000, (0, 0), noise_fraction=1))
    [row] = run_motion("in.npy")
    assert get_fields(row, "vx vy uncertainty score gain") == (None,) * 5
    assert row["reason"] in run_command("motion", "in.npy").stdout


def test_corrupt_coordinate_and_first_time_are_counted(working_directory, rng):
    events = make_moving_dots(rng, 3000, (200, -100))
    events[1:, 2] += 5
    events[99, 0] = 65_534
    np.save("in.npy", events)
    [row] = run_motion("in.npy")
    assert get_fields(row, "vx vy") == pytest.approx((200, -100), abs=3)
    assert get_fields(row, "left_out stray") == (1, 1)


def test_csv_reports_pause_restart_and_mask(working_directory):
    segment_events = CIRCLE - [0, 0, CIRCLE[0, 2]]
    segment_events[::10, :2] = 5, 7
    np.save("in.npy", np.concatenate([segment_events, segment_events + np.array([0, 0, 50]), segment_events]))
    np.save("bank.npy", scene.velocity_bank(16))
    (working_directory / "mask.csv").write_text("y,x\n7,5\n")
    options = "--csv --columns x,y,t --window 0.1s --transforms bank.npy --hot-pixels mask.csv"
    result = run_command("motion", "in.npy", *options.split())
    assert [
        get_fields(row, "segment vx vy hot_events") for row in csv.DictReader(result.stdout.splitlines())
    ] == [
        ("0", "300.0", "-150.0", "600"),
        ("0", "", "", "0"),
        ("0", "300.0", "-150.0", "600"),
        ("1", "300.0", "-150.0", "600"),
    ]
    assert "the clock restarted: segment 1 begins with window 3" in result.stderr


def test_mask_formats_are_equivalent(working_directory):
    image = np.zeros((3, 4), bool)
    image[[0, 2], [3, 1]] = True
    np.save("image.npy", image)
    np.savetxt("image.txt", image, "%d")
    np.save("list.npy", [[3, 0], [1, 2]])
    (working_directory / "list.csv").write_text("count;X;Y\n900;3;0\n800;1;2\n")
    for name in ("image.npy", "image.txt", "list.npy", "list.csv"):
        assert np.array_equal(read_mask(working_directory / name).image((4, 3)), image)
        with pytest.raises(InputError, match="3x4 sensor"):
            read_mask(working_directory / name).image((3, 4))
    for text in ("1,2.5\n", "1,-2\n", "1,2,3\n", "x,y\nn/a,2\n1,2\n", ""):
        (working_directory / "bad.csv").write_text(text)
        with pytest.raises(InputError, match="is not a"):
            read_mask(working_directory / "bad.csv")


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--window 1.5", "such as 10ms"),
        ("--vx 5:1:1", "START at most STOP"),
        ("--hot-pixels off", "not filter, keep or a file"),
        ("--transforms bank.npy --refine", "omit --refine"),
        ("--address ipc://socket", "not both"),
        ("--model rotation", "needs the camera's --calibration"),
        ("--calibration missing.txt", "missing.txt"),
        ("--plot-window 2", "selects the window for --plot"),
        ("--images out.gif", "ends in .npy or .mp4"),
    ],
)
def test_invalid_option_prints_one_error_line(working_directory, options, expected_message):
    assert expected_message in get_error_line(run_command("motion", "in.npy", *options.split()))


@pytest.mark.slow
def test_live_error_consumes_no_particles(working_directory, serve):
    np.save("mask.npy", np.zeros((5, 5), bool))
    address = serve(backend="cpu").address
    with Producer(address, sensor=scene.SENSOR) as producer:
        producer.push(CIRCLE)
    for options, expected_message in {
        "--sensor 5000x5000": "from 1 to 4096",
        "--vx 0:100000:1": "use larger steps",
        "--hot-pixels mask.npy": "not an image of the 240x180 sensor",
        "--polarity": "no polarity",
    }.items():
        result = run_command("motion", "--address", address, *options.split())
        assert result.returncode == 1
        assert expected_message in result.stderr.splitlines()[-1]
    with Consumer(address, transforms="particles") as consumer:
        assert consumer.receive(5).first == 0


@pytest.mark.slow
def test_live_windows_are_per_producer_and_match_file(working_directory, serve, start_command):
    options = *GRID_OPTIONS, "--window", 4000, "--sensor", "240x180"
    np.save("in.npy", CIRCLE)
    expected = run_motion("in.npy", *options)
    address = serve(backend="cpu").address
    process = start_command("motion", "--address", address, *options, "--json", "--deadline", 0.2)
    assert "connected" in process.stderr.readline()

    def read_rows_until(is_done):
        rows = []
        while not is_done(rows):
            rows.append(json.loads(process.stdout.readline()))
        return rows

    def get_full_windows(rows):
        return {row["producer"]: row for row in rows if not row["partial"]}

    with Producer(address) as first_producer, Producer(address, time_unit="us") as second_producer:
        first_producer.push(CIRCLE[:1500])
        [partial_row] = read_rows_until(len)
        assert get_fields(partial_row, "window events partial") == (0, 1500, True)
        for part in np.array_split(np.arange(4000), 7):
            first_producer.push(CIRCLE[part[part >= 1500]])
            second_producer.push(CIRCLE[part] * [-1, 1, 1e6] + [239, 0, 0])
        rows = get_full_windows(read_rows_until(lambda rows: len(get_full_windows(rows)) == 2))
        assert rows[first_producer.id] == expected[0] | {"producer": first_producer.id, "t0": None}
        assert get_fields(rows[second_producer.id], "vx vy events") == (-300, -150, 4000)
        first_producer.push(CIRCLE[4000:])
        first_producer.flush(delivered=True)
    process.send_signal(signal.SIGINT)
    assert process.wait(20) == 0
    assert json.loads(process.stdout.readlines()[-1]) == expected[1] | {
        "producer": first_producer.id,
        "t0": None,
    }


@pytest.mark.slow
def test_live_grown_windows_match_file(working_directory, serve, start_command, rng):
    events = make_dense_texture(rng, 400, 0.025)[:120_000]  # it ends exactly with a part of a growing window
    np.save("in.npy", events)
    expected = run_motion("in.npy")
    assert expected[0]["events"] > 30_000
    address = serve(backend="cpu").address
    process = start_command("motion", "--address", address, "--json", "--deadline", 0.05)
    assert "connected" in process.stderr.readline()
    with Producer(address, sensor=scene.SENSOR, time_unit="s") as producer:
        producer.push(events[:20_000])
        assert get_fields(json.loads(process.stdout.readline()), "window events partial") == (0, 20_000, True)
        producer.push(events[20_000:])
        producer.flush(delivered=True)
    process.send_signal(signal.SIGINT)
    last_rows = {row["window"]: row for row in map(json.loads, process.stdout)}
    assert process.wait(20) == 0
    assert list(last_rows.values()) == [row | {"producer": producer.id, "t0": None} for row in expected]
