"""`persist subscribe`, and the recordings that it writes."""

import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from persist.clients import Producer, set_bank, status
from tests.support.commands import (
    BANK,
    get_error_line,
    get_recorded_bytes,
    limit_file_size,
    make_sensor_events,
    project_with_test_bank,
    read_index,
    run_command,
    wait_for_exit,
)
from tests.support.services import wait_until

pytestmark = pytest.mark.slow


def test_interrupted_recordings_partition_stream_exactly(
    working_directory, start_service, start_subscriber, address
):
    start_service()
    Path("old.npy").write_text("old")
    particles = make_sensor_events(1_000_000)
    stop_pushing = threading.Event()

    def push_until_stopped():
        with Producer(address) as producer:
            while not stop_pushing.wait(0.005):
                producer.push(particles[producer.position : producer.position + 10])
        return producer.position

    with ThreadPoolExecutor(1) as pool:
        pushed_count_future = pool.submit(push_until_stopped)
        try:
            for arguments, signal_number, expected_status in [
                (("-o", "a.npy"), signal.SIGINT, 0),
                (("-o", "old.npy"), signal.SIGTERM, 0),
                (("-o", "c.npy", "--count", len(particles)), signal.SIGINT, 130),
            ]:
                subscriber = start_subscriber(*arguments)
                wait_until(lambda: get_recorded_bytes() > 1000)
                subscriber.send_signal(signal_number)
                wait_for_exit(subscriber, expected_status)
            last_subscriber = start_subscriber("-o", "d.npy")
        finally:
            stop_pushing.set()
    wait_until(lambda: status(address)["undelivered"] == 0)
    last_subscriber.terminate()
    wait_for_exit(last_subscriber)

    assert Path("old.npy").read_text() == "old"
    assert not Path("c.npy").exists()
    [old_partial_path] = working_directory.glob("old.partial-*.npy")
    [c_partial_path] = working_directory.glob("c.partial-*.npy")
    paths = ["a.npy", old_partial_path, c_partial_path, "d.npy"]
    arrays = [np.load(path) for path in paths]
    assert_array_equal(
        np.concatenate(arrays), project_with_test_bank(particles[: pushed_count_future.result()])
    )
    assert [sum(run["count"] for run in read_index(path)) for path in paths] == list(map(len, arrays))
    assert not list(working_directory.glob("*.tmp"))


def test_full_disk_keeps_acknowledged_blocks_and_leaves_rest_in_stream(
    working_directory, start_service, start_subscriber, address
):
    start_service(grace=0.2)
    particles = make_sensor_events(5000)
    subscriber = start_subscriber("-o", "a.npy", preexec_fn=limit_file_size(500_000))
    with Producer(address) as producer:
        producer.push(particles[:1000])
        producer.flush(delivered=True)
        producer.push(particles[1000:])
    _, stderr = wait_for_exit(subscriber, 1)
    [partial_path] = working_directory.glob("a.partial-*.npy")
    kept = np.load(partial_path)
    assert re.fullmatch(
        f"error: cannot write a.npy: .*; kept {len(kept):,} particles in .*{partial_path.name}\n", stderr
    )
    assert [run["count"] for run in read_index(partial_path)] == [len(kept)]

    assert run_command("subscribe", "-o", "b.npy", "--count", 5000 - len(kept)).returncode == 0
    assert_array_equal(np.concatenate([kept, np.load("b.npy")]), project_with_test_bank(particles))


def test_selection_is_recorded_over_requested_transport(start_service, address, transport):
    start_service()
    flags = ("--address", address, "--transport", transport)
    expected = project_with_test_bank(make_sensor_events(5000))
    assert f"\nconnected over {transport}\n" in run_command("push", "in.npy", *flags, "--no-wait").stdout
    assert "8" in get_error_line(run_command("subscribe", *flags, "-o", "a.npy", "--select", "0:9"))
    for text, indices, rows in [("2:5", [2, 3, 4], slice(2500)), ("7,0,3", [7, 0, 3], slice(2500, None))]:
        result = run_command("subscribe", *flags, "-o", "a.npy", "--select", text, "--count", 2500)
        assert result.stdout.startswith(f"connected over {transport}: 3 of 8 matrices")
        assert_array_equal(np.load("a.npy"), expected[rows, indices])
        assert read_index("a.npy")[0] == {"kind": "selection", "transforms": indices}


@pytest.mark.parametrize("is_link", [False, True])
def test_earlier_recording_is_kept_with_its_index(
    working_directory, start_service, start_subscriber, address, is_link
):
    service = start_service()
    if is_link:
        Path("disk").mkdir()
        Path("out.npy").symlink_to("disk/data.npy")
    particles = make_sensor_events(10)
    with Producer(address) as producer:
        producer.push(particles)
    assert run_command("subscribe", "-o", "out.npy", "--count", 10).stderr == ""
    index = read_index("out.npy")
    Path("out.scores.npy").write_text("scores")
    subscriber = start_subscriber("-o", "out.npy")
    service.stop()
    _, stderr = wait_for_exit(subscriber)

    stem = re.search(r"kept the earlier out\.npy as (out\.earlier-\w+)\.npy", stderr)[1]
    assert_array_equal(np.load(f"{stem}.npy"), project_with_test_bank(particles))
    assert read_index(f"{stem}.npy") == index
    assert Path(f"{stem}.scores.npy").read_text() == "scores"
    assert (len(np.load("out.npy")), read_index("out.npy")) == (0, [])
    assert Path("out.npy").is_symlink() == is_link


def test_bank_swaps_write_one_array_per_layout(
    working_directory, start_service, start_subscriber, address, transport
):
    start_service()
    Path("out.2.npy").write_text("unrelated")
    particles = make_sensor_events(400)
    with Producer(address) as producer:
        small_version = producer.set_bank(BANK[:3])
        producer.push(particles[:100])  # a backlog of an older bank than the one that the subscriber finds
        producer.flush()
        swap_result = run_command("bank", "set", "bank.npy")
        large_version = status(address)["bank_version"]
        assert swap_result.stdout == f"bank {large_version} is in force: 8 matrices\n"
        subscriber = start_subscriber("-o", "out.npy", "--count", 400, "--transport", transport)
        producer.push(particles[100:200])
        negated_version = producer.set_bank(-BANK)
        producer.push(particles[200:300])
        producer.set_bank(BANK[:3])
        producer.push(particles[300:])
    stdout, stderr = wait_for_exit(subscriber)

    assert stdout == "wrote out.npy, out.3.npy and out.index.jsonl: 400 particles\n"
    assert stderr == "blocks now have 8 matrices, float64: recording those in out.3.npy\n"
    expected = project_with_test_bank(particles)
    assert_array_equal(np.load("out.npy"), np.concatenate([expected[:100, :3], expected[300:, :3]]))
    assert_array_equal(np.load("out.3.npy"), np.concatenate([expected[100:200], -expected[200:300]]))
    *runs, file_record = read_index("out.npy")
    assert file_record == {"kind": "file", "name": "out.3.npy", "matrices": 8, "dtype": "float64"}
    runs += read_index("out.3.npy")
    assert [(run["row"], run["first"], run["count"], run["bank_version"]) for run in runs] == [
        (0, 0, 100, small_version),
        (100, 300, 100, small_version),
        (0, 100, 100, large_version),
        (100, 200, 100, negated_version),
    ]
    assert Path("out.2.npy").read_text() == "unrelated"
    assert not list(working_directory.glob("*.tmp"))


def test_interrupted_recording_keeps_and_indexes_every_array(
    working_directory, start_service, start_subscriber, address
):
    start_service()
    subscriber = start_subscriber("-o", "out.npy", "--count", 999)
    particles = make_sensor_events(10)
    with Producer(address) as producer:
        for matrix_count in (2, 5):
            producer.push(particles)
            producer.flush(delivered=True)
            set_bank(address, BANK[:matrix_count])
    subscriber.send_signal(signal.SIGINT)
    _, stderr = wait_for_exit(subscriber, 130)
    assert "kept 20 particles" in stderr
    [primary_path] = working_directory.glob("out.partial-*.npy")
    secondary_name = read_index(primary_path)[-1]["name"]
    assert secondary_name.startswith("out.2.partial-")
    assert_array_equal(np.load(primary_path), project_with_test_bank(particles))
    assert_array_equal(np.load(secondary_name), project_with_test_bank(particles)[:, :2])
    assert [(run["first"], run["count"]) for run in read_index(secondary_name)] == [(10, 10)]
