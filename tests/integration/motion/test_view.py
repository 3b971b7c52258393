"""The command `persist view` and its HTTP server, without a browser."""

import signal
from pathlib import Path

import numpy as np
import psutil
import pytest

from persist import scene
from persist.clients import Producer, status
from tests.support.commands import get_error_line, run_command
from tests.support.live_page import RESULT_TIMEOUT_SECONDS, start_view
from tests.support.services import wait_until

GRID_OPTIONS = ("--window", 4000, "--vx=0:400:50", "--vy=-200:0:50")


@pytest.mark.slow
def test_server_needs_token_and_consumes_no_particles(serve, start_command):
    address = serve(backend="cpu").address
    view = start_view(start_command, "--address", address, *GRID_OPTIONS)
    with Producer(address, sensor=scene.SENSOR) as producer:
        producer.push(scene.moving_circle(4000))
    stream = view.wait_for_stream(lambda stream: stream["pictures"])
    assert (stream["headline"]["estimate"], stream["headline"]["events"]) == ([300, -150], 4000)
    images = stream["pictures"]["sharp"], stream["pictures"]["scores"]["image"]
    assert [(image["width"], image["height"]) for image in images] == [(240, 180), (9, 5)]
    assert "pictures" not in view.get_state(f"pictures_version={stream['pictures_version']}")["stream"]
    assert status(address)["undelivered"] == 4000

    connections = psutil.Process(view.process.pid).net_connections()
    assert [entry.laddr.ip for entry in connections if entry.status == "LISTEN"] == ["127.0.0.1"]
    for query in ("", "token=", f"token={view.token[:-1]}", f"token={view.token}0", "token=%C3%A9%FF"):
        status_code, body = view.send_get_request(f"/state?{query}")
        assert status_code == 403
        assert view.token[:-1].encode() not in body
    state_path = f"/state?token={view.token}"
    assert view.send_get_request(state_path, Host=f"localhost:{view.port}")[0] == 200
    status_code, body = view.send_get_request(state_path, Host=f"localhost.example:{view.port}")
    assert status_code == 403
    assert view.token.encode() not in body
    assert view.send_get_request("/server.py")[0] == 404
    assert "another --port" in run_command("view", "--address", address, "--port", view.port).stderr
    view.process.send_signal(signal.SIGINT)
    assert view.process.wait(20) == 0


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--speed 2", "it paces a FILE"),
        ("in.npy --address ipc://socket", "not both"),
        ("missing.npy", "missing.npy"),
        ("", "persist view FILE"),
    ],
)
def test_invalid_source_prints_one_error_line(working_directory, arguments, expected_message):
    assert expected_message in get_error_line(run_command("view", *arguments.split()))


@pytest.mark.slow
def test_malformed_row_stops_playback_with_notice(working_directory, start_command):
    np.savetxt("events.csv", scene.moving_circle(4000), "%.6f", ",", header="x,y,t", comments="")
    header, rows = Path("events.csv").read_text().split("\n", 1)
    Path("events.csv").write_text(f"{header}\n{rows * 100}1,2,oops\n")
    view = start_view(start_command, "events.csv", "--sensor", "240x180", "--speed", 1000, *GRID_OPTIONS)
    notice = wait_until(lambda: view.get_state()["notice"], RESULT_TIMEOUT_SECONDS)
    assert "playback stopped" in notice["text"]
    assert "oops" in notice["text"]
    stream = view.wait_for_stream(lambda stream: stream["activity"] == "ended")
    assert stream["headline"]["estimate"] == [300, -150]
    view.process.send_signal(signal.SIGINT)
    assert view.process.wait(20) == 0
