"""The harness detects wrong results, enforces timeouts, and computes its statistics correctly."""

import pkgutil
import subprocess
import sys
import time
from functools import partial

import numpy as np
import psutil
import pytest

from bench.harness import pairing, report, timing, workload
from bench.harness.arrivals import Arrivals
from bench.harness.config import QUICK_CONFIG, Case
from bench.harness.pairing import Interval
from bench.harness.processes import Interpreter, wait_until_idle
from bench.harness.rows import WrongResult
from bench.harness.runner import Suite, run_suite
from bench.harness.tables import Section
from bench.harness.workers import Worker
from tests.support.services import wait_until

BLOCKING_SUITE = """
import subprocess, sys

def run(recorder, config):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    with recorder.record_row("child", "sleep") as row:
        row["pid"] = child.pid
    child.wait()
"""


@pytest.mark.parametrize("error", [np.nan, 1e-4])
def test_check_detects_one_wrong_number(error):
    case = Case(batch_size=64)
    particles = workload.make_inputs(case)[0]
    projections = particles @ workload.make_bank_columns(case.dtype, case.matrix_count)
    workload.check_projections(projections, case, particles)
    projections[50, 1000] += error
    with pytest.raises(WrongResult):
        workload.check_projections(projections, case, particles)


def test_check_detects_stale_result():
    case = Case()
    for particle in workload.make_inputs(case)[-2:]:
        stale = particle @ workload.make_bank_columns(case.dtype, case.matrix_count)
        with pytest.raises(WrongResult):
            timing.check_subject(lambda particles, copy, stale=stale: stale, case)


def test_wait_until_idle_waits_for_spinning_child():
    script = "import time\nend = time.monotonic() + 0.5\nprint(end)\nwhile time.monotonic() < end: pass"
    with subprocess.Popen([sys.executable, "-uc", script], stdout=subprocess.PIPE) as child:
        end_time = float(child.stdout.readline())
        wait_until_idle(max_busy_cores=0.05)  # on a busy machine, the child gets little CPU time
        assert time.monotonic() >= end_time


@pytest.mark.parametrize("pattern", ["fixed", "poisson"])
def test_source_yields_every_particle_in_order_and_none_early(pattern):
    arrivals = Arrivals(pattern, 2e6, 0.1)
    source = arrivals.make_source("float32")
    blocks = []
    times_ns = []
    start_ns = time.perf_counter_ns()
    for particles in source(start_ns):
        times_ns.append(time.perf_counter_ns() - start_ns)
        blocks.append(particles.reshape(-1, 3))
    expected = workload.make_particle_pool("float32")[np.arange(arrivals.count) % workload.POOL_SIZE]
    assert np.array_equal(np.concatenate(blocks), expected)
    assert arrivals.compute_latencies(times_ns, list(map(len, blocks))).min() >= 0


def test_median_interval_matches_sign_test_table():
    assert pairing.compute_median_interval([1.0] * 5) is None
    assert pairing.compute_median_interval(list(range(20, 0, -1))) == (6, 15)


@pytest.mark.parametrize(
    ("figure", "interval", "verdict"),
    [
        ("shm, µs", Interval(0.9, 1.04), "met"),
        ("shm, µs", Interval(1.0, 1.06), "undecided"),
        ("shm, µs", Interval(1.06, 1.1), "MISSED"),
        ("shm, µs", None, "undecided"),
        ("shm, GB/s", Interval(0.9, 0.94), "MISSED"),
        ("shm, GB/s", Interval(0.96, 1.2), "met"),
    ],
)
def test_verdict_requires_whole_interval(figure, interval, verdict):
    assert pairing.judge_interval(interval, partial(pairing.is_within_tolerance, figure)) == verdict


def test_paired_ratio_cancels_drift():
    rounds = [{"old": {"call, µs": drift}, "new": {"call, µs": 1.1 * drift}} for drift in range(1, 8)]
    last_line = pairing.tabulate_pairs(rounds, "old", "new").splitlines()[-1]
    cells = [cell.strip() for cell in last_line.split("|")[1:-1]]
    assert cells == ["call, µs", "4", "4.4", "1.100", "1.100 to 1.100", "MISSED"]


def test_rounds_alternate_order():
    assert list(pairing.alternate_order("AB", deadline=0, min_rounds=3)) == ["AB", "BA", "AB"]


def test_generated_blocks_are_replaced_by_title():
    page = "before\n<!-- generated: A -->\nold\n<!-- end -->\nafter\n"
    updated = report.replace_generated_blocks(page, [Section("B", "other"), Section("A", "new")])
    assert updated == "before\n<!-- generated: A -->\n\nnew\n\n<!-- end -->\nafter\n"
    with pytest.raises(ValueError, match="no section 'A'"):
        report.replace_generated_blocks(page, [])


def test_worker_imports_persist_from_its_source_tree(tmp_path):
    for package in "persist", "bench":
        (tmp_path / package).mkdir()
    (tmp_path / "persist/__init__.py").write_text("def get_path(connection):\n    return __file__\n")
    (tmp_path / "bench/__init__.py").write_text("raise ImportError('the bench of the source tree')\n")

    class RemoteFunction:
        def __reduce__(self):
            return pkgutil.resolve_name, ("persist:get_path",)

    with Worker(Interpreter(tmp_path)) as worker:
        assert worker.run_task(RemoteFunction()) == str(tmp_path / "persist/__init__.py")


@pytest.mark.slow
def test_suite_timeout_keeps_rows_and_ends_child_processes(tmp_path, monkeypatch):
    (tmp_path / "blocking_suite.py").write_text(BLOCKING_SUITE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    row, failure = run_suite("blocking", Suite("blocking_suite:run", ""), QUICK_CONFIG, timeout=4)
    assert failure["error"] == "the suite exceeded timeout=4 s"

    def has_child_exited():
        try:
            return psutil.Process(row["pid"]).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_child_exited)
