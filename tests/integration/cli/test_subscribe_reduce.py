"""`persist subscribe --reduce`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from persist.clients import Consumer, Producer, set_bank, status
from persist.reductions import Histogram, Nearest
from tests.support import reduction_oracle as oracle
from tests.support.commands import (
    BANK,
    get_error_line,
    make_sensor_events,
    read_index,
    run_command,
    wait_for_exit,
)
from tests.support.services import wait_until

pytestmark = pytest.mark.slow

HISTOGRAM_CALL = "histogram(8, [(-2000, 2000), (-2000, 2000)], window_size=2000)"
HISTOGRAM = Histogram(8, [(-2000, 2000), (-2000, 2000)])
PARTICLES = make_sensor_events(5000)


def compute_scores(bank, particles):
    return oracle.compute_scores(
        HISTOGRAM, oracle.count_votes(HISTOGRAM, oracle.compute_q(HISTOGRAM, bank, particles))
    )


def test_recordings_equal_those_of_project(start_service, start_subscriber):
    """`push` returns while the histogram's last window is open, and its end then closes that window."""
    start_service()
    calls = {"nearest": "nearest(k=2)", "gate": "gate(-500, 500)", "histogram": HISTOGRAM_CALL}
    subscribers = [
        start_subscriber("--reduce", call, "-o", f"{name}.npy", "--count", 5000)
        for name, call in calls.items()
    ]
    assert run_command("push", "in.npy").returncode == 0
    outputs = [wait_for_exit(subscriber) for subscriber in subscribers]
    assert outputs[2] == ("wrote histogram.npy and histogram.index.jsonl: 5,000 particles, 3 windows\n", "")
    for name, call in calls.items():
        result = run_command(
            "project", "in.npy", "--transforms", "bank.npy", "--reduce", call, "-o", "expected.npy"
        )
        assert result.returncode == 0, result.stderr
        assert len(np.load("expected.npy"))
        assert_array_equal(np.load(f"{name}.npy"), np.load("expected.npy"))
        assert [(run["row"], run["first"], run["count"]) for run in read_index(f"{name}.npy")] == [
            (0, 0, 5000)
        ]
    assert_array_equal(np.load("histogram.scores.npy")[2], compute_scores(BANK, PARTICLES[4000:]))


def test_count_inside_window_leaves_rest_in_stream(start_service, start_subscriber, address):
    start_service()
    subscriber = start_subscriber("--reduce", HISTOGRAM_CALL, "-o", "out.npy", "--count", 2500)
    with Producer(address) as producer:
        producer.push(PARTICLES)
    _, stderr = wait_for_exit(subscriber)
    assert stderr == "no result for the last 500 particles: the window was still open\n"
    assert np.load("out.npy")["particle_count"].tolist() == [2000]
    with Consumer(address, reduction=Nearest()) as consumer:
        assert consumer.receive(60).first == 2500


def test_bank_of_another_size_starts_another_table(start_service, start_subscriber, address):
    start_service()
    subscriber = start_subscriber("--reduce", HISTOGRAM_CALL, "-o", "out.npy", "--count", 300)
    with Producer(address) as producer:
        producer.push(PARTICLES[:100])
        producer.flush()
        set_bank(address, BANK[:3])
        producer.push(PARTICLES[100:300])
    wait_for_exit(subscriber)
    wait_until(lambda: not status(address)["undelivered"])
    assert_array_equal(np.load("out.scores.npy"), [compute_scores(BANK, PARTICLES[:100])])
    assert_array_equal(np.load("out.2.scores.npy"), [compute_scores(BANK[:3], PARTICLES[100:300])])


def test_select_with_reduce_is_refused(working_directory):
    assert "--select or --reduce" in get_error_line(
        run_command("subscribe", "--reduce", "nearest", "--select", "0:2")
    )
