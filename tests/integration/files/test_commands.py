"""File formats and --stream in the commands, and the live camera example."""

import json
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest

from persist.clients import Consumer
from tests.support.clusters import find_free_port
from tests.support.commands import get_error_line, project_with_test_bank, run_command
from tests.support.event_files import SENSOR, encode_aedat4, get_columns, make_events
from tests.support.paths import REPOSITORY_ROOT

EVENTS = make_events(300, start_time=1_700_000_000_000_000)
PARTICLES = np.column_stack(get_columns(EVENTS)[:3])

# Sends the events in a .npy file to one client on loopback, and disconnects when its standard input closes.
CAMERA_PROGRAM = """
import sys, time, dv_processing as dv, numpy as np
writer = dv.io.NetworkWriter("127.0.0.1", int(sys.argv[1]), dv.io.Stream.EventStream(0, "events", "test", (240, 180)))
print("listening", flush=True)
deadline = time.monotonic() + 60
while not writer.getClientCount() and time.monotonic() < deadline:
    time.sleep(0.01)
for packet in np.array_split(np.load(sys.argv[2]), 10):
    store = dv.EventStore()
    for x, y, t, p in packet.tolist():
        store.push_back(t, x, y, bool(p))
    writer.writeEvents(store)
sys.stdin.read()
"""


@pytest.fixture
def stereo_file(working_directory):
    pytest.importorskip("cramjam")
    path = working_directory / "stereo.aedat4"
    path.write_bytes(encode_aedat4({"left": make_events(seed=1), "right": EVENTS}))
    return path


def assert_receives_events(consumer):
    particles = []
    polarity = []
    while len(particles) < len(EVENTS):
        block = consumer.receive(60)
        assert (block.sensor, block.time_unit) == (SENSOR, "us")
        particles += block.projections[:, 0].tolist()
        polarity += block.polarity.tolist()
    assert (particles, polarity) == (PARTICLES.tolist(), (EVENTS["p"] * 2 - 1).tolist())


def test_project_selects_stream(stereo_file):
    arguments = ["project", stereo_file, "--transforms", "bank.npy", "-o", "out.npy", "--backend", "cpu"]
    assert "'left', 'right'; choose one with --stream" in get_error_line(run_command(*arguments))
    assert run_command(*arguments, "--stream", "right", "--t0", "first").returncode == 0
    np.testing.assert_array_equal(
        np.load("out.npy"), project_with_test_bank(PARTICLES - [0, 0, EVENTS["t"][0]])
    )


def test_push_selects_stream_and_declares_its_sensor(stereo_file, serve):
    address = serve(np.eye(3), backend="cpu").address
    assert (
        run_command("push", stereo_file, "--stream", "right", "--address", address, "--no-wait").returncode
        == 0
    )
    with Consumer(address) as consumer:
        assert_receives_events(consumer)


def test_motion_selects_stream(stereo_file):
    result = run_command("motion", stereo_file, "--stream", "right", "--json", "--backend", "cpu")
    assert sum(json.loads(line)["events"] for line in result.stdout.splitlines()) == len(EVENTS)
    assert "--stream" in get_error_line(run_command("motion", "--stream", "right"))


def test_unused_polarity_does_not_stop_command(working_directory):
    rows = "".join(f"{x},{y},{t},{t % 7}\n" for x, y, t, _ in make_events().tolist())
    (working_directory / "in.csv").write_text("x,y,t,p\n" + rows)
    project = run_command(
        "project", "in.csv", "--transforms", "bank.npy", "-o", "out.npy", "--backend", "cpu"
    )
    assert (project.returncode, len(np.load("out.npy"))) == (0, 200)
    assert run_command("motion", "in.csv", "--backend", "cpu").returncode == 0
    assert "is not a polarity" in run_command("motion", "in.csv", "--backend", "cpu", "--polarity").stderr


def test_live_camera_example(tmp_path, serve):
    pytest.importorskip("dv_processing")
    np.save(tmp_path / "events.npy", EVENTS)
    address = serve(np.eye(3), backend="cpu").address
    port = str(find_free_port())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:

        def start_python(*arguments):
            process = stack.enter_context(subprocess.Popen([sys.executable, *arguments], **pipes))
            stack.callback(process.kill)
            return process

        consumer = stack.enter_context(Consumer(address))
        camera = start_python("-c", CAMERA_PROGRAM, port, tmp_path / "events.npy")
        assert camera.stdout.readline() == "listening\n"
        example = start_python(REPOSITORY_ROOT / "examples/live_camera.py", "127.0.0.1", port, address)
        assert_receives_events(consumer)
        camera.stdin.close()
        assert (example.wait(60), example.stdout.read()) == (0, "sent 300 events\n")
