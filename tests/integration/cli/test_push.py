"""`persist push` against a running service."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from persist.clients import Consumer, status
from tests.support.commands import (
    get_error_line,
    get_recorded_bytes,
    make_sensor_events,
    project_with_test_bank,
    read_index,
    run_command,
    wait_for_exit,
)
from tests.support.services import ENDLESS_SECONDS, suspend_process, wait_until

pytestmark = pytest.mark.slow


def test_push_blocks_until_subscribers_have_received_everything(start_service, start_command, address):
    start_service(store=1)
    t0 = 2**60 + 1
    particles = make_sensor_events(100_000)
    np.save("in.npy", particles + np.array([0, 0, t0]))
    push = start_command("push", "in.npy", "--t0", "first", "--sensor", "240x180", "--time-unit", "ns")
    assert re.match("waiting: .*consumer", push.stderr.readline())
    assert run_command("subscribe", "-o", "a.npy", "--count", 33_333).returncode == 0
    assert push.poll() is None
    assert run_command("subscribe", "-o", "b.npy", "--count", 66_667).returncode == 0
    stdout, stderr = wait_for_exit(push)

    assert stderr == ""
    producer_id = re.search(r"100,000 particles delivered, as producer (\w+)", stdout)[1]
    assert_array_equal(
        np.concatenate([np.load("a.npy"), np.load("b.npy")]), project_with_test_bank(particles)
    )
    assert read_index("b.npy") == [
        {
            "kind": "particles",
            "row": 0,
            "producer": producer_id,
            "first": 33_333,
            "count": 66_667,
            "t0": t0,
            "bank_version": status(address)["bank_version"],
            "time_unit": "ns",
            "sensor": [240, 180],
        }
    ]


def test_speed_withholds_particles_until_they_are_due(start_service, start_command, address):
    start_service()
    np.save("in.npy", [[1, 2, 0], [3, 4, 1000], [5, 6, ENDLESS_SECONDS * 10**6]])
    real_time_push = start_command("push", "in.npy", "--no-wait", "--speed", 1)
    wait_until(lambda: status(address)["accepted"] == 2, 30)
    fast_result = run_command("push", "in.npy", "--no-wait", "--speed", 10**6)
    assert "times in us (assumed" in fast_result.stdout
    assert "3 particles accepted" in fast_result.stdout
    assert status(address)["accepted"] == 2 + 3
    assert real_time_push.poll() is None


def test_push_and_subscribe_survive_service_restart(start_service, start_subscriber, start_command, address):
    service = start_service(grace=1, store=1 / 16)
    subscriber = start_subscriber("-o", "out.npy", "--count", 5000)
    with Consumer(address, transport="zmq"):  # it never receives, so the store fills in mid-stream
        push = start_command("push", "in.npy")
        assert push.stderr.readline().startswith("waiting: ")
        wait_until(lambda: get_recorded_bytes() > 1000)
        service.restart()
    wait_for_exit(subscriber)
    wait_for_exit(push)
    assert_array_equal(np.load("out.npy"), project_with_test_bank(make_sensor_events(5000)))
    assert [(run["first"], run["count"]) for run in read_index("out.npy")] == [(0, 5000)]


def test_invalid_row_reports_pushed_count_and_becomes_gap(start_service, start_subscriber):
    service = start_service(grace=0.2)
    particles = make_sensor_events(400_000)
    rows = "".join(f"{x},{y},{t}\n" for x, y, t in particles.tolist())
    Path("in.csv").write_text(f"x,y,t\n{rows}1,invalid,3\n")
    subscriber = start_subscriber("-o", "out.npy")
    line = get_error_line(run_command("push", "in.csv"))
    assert "line 400002" in line
    pushed_count = int(re.search(r"([\d,]+) particles already pushed", line)[1].replace(",", ""))
    assert pushed_count > 0
    assert subscriber.stderr.readline().startswith("gap: ")
    service.stop()

    stdout, stderr = wait_for_exit(subscriber, 1)
    assert "1 gap" in stdout
    assert stderr.endswith("error: particles were lost: the stream had 1 gap\n")
    assert_array_equal(np.load("out.npy"), project_with_test_bank(particles[:pushed_count]))
    records = [
        (record["kind"], record["row"], record["first"], record["count"]) for record in read_index("out.npy")
    ]
    assert records == [("particles", 0, 0, pushed_count), ("gap", pushed_count, pushed_count, None)]


def test_push_fails_when_service_is_silent(start_service, start_command, address):
    service = start_service()
    paced_push = start_command("push", "in.npy", "--timeout", 1, "--speed", 0.00001)
    blocked_push = start_command("push", "in.npy", "--timeout", 1)
    assert blocked_push.stderr.readline().startswith("waiting: ")
    wait_until(lambda: status(address)["accepted"] > 5000)
    assert paced_push.poll() is None
    with suspend_process(service.process.pid):
        _, stderr = wait_for_exit(blocked_push, 1)
        assert re.fullmatch("error: .* silent for 1 s.* 5,000 accepted, 0 delivered\n", stderr)
        _, stderr = wait_for_exit(paced_push, 1)
        assert "silent for 1 s" in stderr
