"""Short chaos runs, and the audit's detection of each kind of invalid log."""

import math
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

from bench.chaos.__main__ import format_summary
from bench.chaos.audit import HISTOGRAM_ROLE, History, audit_histories
from bench.chaos.particles import BANKS_BY_VERSION, is_block_correct, make_batch
from bench.chaos.run import ChaosConfig, ChaosRun
from bench.chaos.schedule import build_schedule
from persist.clients import Block
from tests.support.oracle import project_with_einsum


@pytest.mark.slow
@pytest.mark.timeout(300)  # above a first compile plus the run's own limit, whose error is more specific
@pytest.mark.parametrize(("transport", "seed"), [("zmq", 1), ("shm", 2), ("mixed", 3)])
def test_chaos_run_accounts_for_every_particle(transport, seed):
    backend = os.environ.get("PERSIST_TEST_BACKEND", "auto")
    config = ChaosConfig(2_000_000, transport, backend, seed, seconds=6, grace=3.5, store_mib=8, limit=90)
    with tempfile.TemporaryDirectory(prefix="persist-") as directory:
        run = ChaosRun(config, Path(directory))
        report = run.execute()
        transports = {history.events[0][3] for history in run.read_histories() if history.events}
    assert not report["problems"], format_summary(report)
    assert transports == ({"zmq", "shm"} if transport == "mixed" else {transport})
    assert report["counts"]["unknown_gaps"] > 0
    assert 0 < report["counts"]["incomplete_windows"] < report["counts"]["windows"]


def test_schedule_depends_only_on_seed():
    assert build_schedule(1, 16, 3) == build_schedule(1, 16, 3) != build_schedule(2, 16, 3)


def make_valid_histories():
    """Producer p pushes 30 particles and closes; q is killed; c sees all of it, and v only some."""
    p = [[1, "joined", "p", "zmq"], [2, "pushing", 20], [4, "pushing", 30], [5, "delivered", 20]]
    p += [[8, "delivered", 30], [9, "closed", 30]]
    q = [[1, "joined", "q", "zmq"], [2, "pushing", 9]]
    c = [
        [0, "joined", "c", "zmq"],
        [3, "block", "p", 0, 10, 0, True],
        [4, "block", "p", 10, 10, 0, True],
        [6, "block", "p", 20, 10, 0, True],
        [7, "block", "q", 0, 5, 0, True],
        [9, "gap", "q", 5, None],
    ]
    v = [[0, "joined", "v", "zmq"], [3, "block", "p", 0, 10, 0, True], [6, "block", "p", 25, 5, 15, True]]
    return {
        "p": History("p", "producer", p),
        "q": History("q", "producer", q, killed_at=3),
        "c": History("c", "consumer", c),
        "v": History("v", "viewer", v),
    }


def test_audit_accepts_valid_histories():
    result = audit_histories(list(make_valid_histories().values()))
    assert result.problems == []
    counts = [result.counts[key] for key in ("pushed", "seen", "died_with_producers", "skipped_by_viewers")]
    assert counts == [39, 35, 4, 15]


@pytest.mark.parametrize(
    ("client", "index", "replacement", "expected_problem"),
    [
        ("c", 2, [], "unreported loss"),
        ("c", 1, [], "began at 10"),
        ("c", 3, [], "stopped at 20 of 30"),
        ("c", 2, [[4, "block", "p", 9, 11, 0, True]], "duplicate"),
        ("c", 2, [[4, "block", "p", 15, 5, 0, True], [4, "block", "p", 10, 5, 0, True]], "out of order"),
        ("c", 2, [[4, "block", "p", 10, 10, 0, False]], "wrong values"),
        ("c", 2, [[4, "gap", "p", 10, 10]], "never evicted"),
        ("c", 2, [[4, "gap", "p", 10, None]], "never evicted"),
        ("c", 2, [[4, "gap", "p", 10, 9]], "unreported loss"),
        ("c", 2, [[5.5, "block", "p", 10, 10, 0, True]], "had delivered=20"),
        ("c", 3, [[6, "block", "p", 20, 11, 0, True]], "never pushed"),
        ("c", 5, [], "did not end in a Gap"),
        ("c", 5, [[9, "gap", None, None, None]], "names no producer"),
        ("c", 4, [[7, "block", "r", 0, 5, 0, True]], "unknown producer r"),
        ("v", 2, [[6, "block", "p", 25, 5, 14, True]], "unreported loss"),
        ("v", 2, [[6, "block", "p", 5, 5, 0, True]], "duplicate"),
        ("p", 5, [], "never closed"),
    ],
)
def test_audit_rejects_modified_history(client, index, replacement, expected_problem):
    histories = make_valid_histories()
    histories[client].events[index : index + 1] = replacement
    assert expected_problem in "\n".join(audit_histories(list(histories.values())).problems)


@pytest.mark.parametrize(("evicted_at", "is_valid"), [(3.5, True), (math.inf, False)])
def test_audit_allows_known_length_gap_only_after_eviction(evicted_at, is_valid):
    histories = make_valid_histories()
    histories["c"].events[2] = [4, "gap", "p", 10, 10]
    histories["c"].evicted_at = evicted_at
    assert (not audit_histories(list(histories.values())).problems) == is_valid


@pytest.mark.parametrize(
    ("windows", "expected_problem"),
    [
        ([(0, 25, True), (25, 5, True)], None),
        ([(0, 25, True), (25, 5, False)], "wrong scores"),
        ([(0, 25, True), (0, 25, True), (25, 5, True)], "repeated"),
        ([(25, 5, True)], "follows a lost one"),
        ([(0, 25, True)], "at 25 was never closed"),
    ],
)
def test_audit_requires_each_particle_in_one_window(windows, expected_problem):
    histories = make_valid_histories()
    histories["c"].role = HISTOGRAM_ROLE
    histories["c"].events += [[9, "window", "q", 0, 5, False, True]]
    histories["c"].events += [
        [9, "window", "p", start, count, True, is_correct] for start, count, is_correct in windows
    ]
    problems = "\n".join(audit_histories(list(histories.values())).problems)
    assert expected_problem in problems if expected_problem else not problems


def test_block_check_covers_every_field():
    _, (version, bank) = BANKS_BY_VERSION.items()
    particles, polarity = make_batch("abcdef", 5000, 4)

    def make_block(**changes):
        fields = {"projections": project_with_einsum(bank, particles), "first": 5000, "bank_version": version}
        fields |= {"polarity": polarity, "producer": "abcdef"}
        return Block(**fields | changes, t0=None, sensor=None, time_unit=None)

    assert is_block_correct(make_block(), None)
    assert is_block_correct(make_block(projections=project_with_einsum(bank[[2, 0]], particles)), [2, 0])
    off_by_one_ulp = project_with_einsum(bank, particles)
    off_by_one_ulp[3, 2, 1] = np.nextafter(off_by_one_ulp[3, 2, 1], 0)
    for change in [
        {"projections": off_by_one_ulp},
        {"first": 5004},
        {"producer": "abcde1"},
        {"bank_version": next(iter(BANKS_BY_VERSION))},
        {"bank_version": "0" * 16},
        {"polarity": None},
        {"polarity": -polarity},
    ]:
        assert not is_block_correct(make_block(**change), None), change
