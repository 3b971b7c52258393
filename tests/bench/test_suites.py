"""The suites run on the CPU, survive a failing baseline, and produce the tables of the documentation."""

import json
import re
import subprocess
import sys
import types

import pytest

from bench.harness import report
from bench.harness.config import QUICK_CONFIG, Case
from bench.harness.rows import Recorder, get_figure, select_rows
from bench.harness.tables import Section
from bench.suites import auto, compare, summary
from tests.support.paths import REPOSITORY_ROOT

CPP_LINES = """\
C++ graph replay + sync          M   1024 p50    7.20 p99    8.10 us (no error)
C++ launch + sync                M   1024 p50    0.10 p99    0.20 us (unknown error)
"""


def run_bench(*arguments, expected_status=0):
    command = [sys.executable, "-m", "bench", *map(str, arguments)]
    result = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, timeout=280)
    assert result.returncode == expected_status, result.stdout + result.stderr
    return result


def read_results(directory):
    return json.loads((directory / "results.json").read_text())


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_quick_run_writes_rows_and_reproducible_summary(tmp_path):
    cpp = tmp_path / "cpp"
    cpp.write_text(f"#!/bin/sh\ncat <<END\n{CPP_LINES}END\n")
    cpp.chmod(0o700)
    suites = "engine,cpp,numpy,sockets,zmq,shm,sweep"
    output = run_bench(
        "--quick", "--only", suites, "--cpp", cpp, "--commit", "abc123", "--out", tmp_path
    ).stdout
    results = read_results(tmp_path)
    rows = results["rows"]

    assert results["machine"]["commit"] == "abc123"
    assert [row["subject"] for row in rows if "error" in row] == ["C++ launch + sync"], output
    assert get_figure(rows, "p50_us", "call", "C++ graph replay + sync") == 7.2
    for subject in ("cpu", "numpy", "pyzmq relay", "pyzmq round trip, spinning on EVENTS", "zmq", "shm"):
        assert 0 < get_figure(rows, "p50_us", "call", subject) <= get_figure(rows, "max_us", "call", subject)
        assert get_figure(rows, "p50_us", "paced", subject, arrivals="poisson") > 0
    assert all(select_rows(rows, kind) for kind in ("stream", "load", "bulk", "bandwidth", "swap"))
    assert (
        len(select_rows(rows, "sweep", subject="cpu"))
        == len(select_rows(rows, "sweep", subject="numpy"))
        == 14
    )
    assert output == (tmp_path / "results.md").read_text()
    assert run_bench("--report", tmp_path / "results.json", "--out", tmp_path / "copy").stdout == output
    refused = run_bench("--report", tmp_path / "results.json", "--update-docs", expected_status=2)
    assert "--quick run" in refused.stderr


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_service_reduction_suites_measure_every_row(tmp_path):
    output = run_bench("--quick", "--only", "reduce-service,reduce-shards", "--out", tmp_path).stdout
    rows = read_results(tmp_path)["rows"]
    assert not [row for row in rows if "error" in row], output
    assert len(select_rows(rows, "reduction-service-single", subject="shm")) >= 3
    assert len(select_rows(rows, "reduction-service-bulk")) == 8
    assert [row["particles_per_s"] > 0 for row in select_rows(rows, "reduction-shards")] == [True, True]


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_compare_pairs_every_figure(tmp_path):
    output = run_bench(
        "--quick", "--only", "compare", "--baseline", REPOSITORY_ROOT, "--out", tmp_path
    ).stdout
    rounds = read_results(tmp_path)["rows"]
    figures = ("irregular, µs", "back to back, µs", "bulk, GB/s")
    expected = {f"{path}, {figure}" for path in ("engine", "shm", "zmq") for figure in figures}
    expected |= {"scoring, 240x180, G warps/s", "scoring, 1280x720, G warps/s"}
    assert len(rounds) == 2
    for row in rounds:
        assert set(row["baseline"]) == set(row["this tree"]) == expected
        assert min(row["this tree"].values()) > 0
    assert all(name in output for name in expected)
    assert "Fastest mode" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "compare"], "compare requires --baseline"),
        (["--only", "missing"], "unknown suite 'missing'"),
        (["--seconds", "nan"], "expected a finite number above 0"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    assert message in run_bench(*arguments, expected_status=2).stderr


def test_compare_partitions_cores_only_if_each_process_can_spin():
    assert list(map(len, compare.partition_cores(list(range(16))))) == [5, 5, 6]
    assert sorted(core for cores in compare.partition_cores(list(range(16))) for core in cores) == list(
        range(16)
    )
    assert compare.partition_cores([0, 1]) == ([0, 1], [0, 1], [0, 1])


@pytest.mark.parametrize(
    ("best_us", "hybrid_us", "is_met"), [(1, 1.4, True), (1, 1.6, False), (10, 12, True), (10, 13, False)]
)
def test_hybrid_target_allows_ratio_or_absolute_margin(best_us, hybrid_us, is_met):
    times_us = {"cpu": 100, "gpu": best_us, "hybrid": hybrid_us}
    rows = [
        {"kind": "choice", "subject": name, "p50_us": us} | Case().to_row() for name, us in times_us.items()
    ]
    assert [comparison.is_met for comparison in summary.compare_hybrid(rows)] == [is_met]


def test_performance_page_matches_committed_summary():
    text = (REPOSITORY_ROOT / "bench/results/results.md").read_text()
    sections = [Section(title, body.strip()) for title, body in re.findall(r"^## (.*)\n([^#]*)", text, re.M)]
    page = (REPOSITORY_ROOT / "docs/performance.md").read_text()
    assert report.GENERATED_BLOCK.search(page)
    assert report.replace_generated_blocks(page, sections) == page


@pytest.mark.slow
@pytest.mark.parametrize("capability", [(7, 5), (9, 0), (12, 0)], ids=str)
def test_baseline_kernels_assemble(capability, monkeypatch):
    dispatcher = pytest.importorskip("numba.cuda.dispatcher")
    pytest.importorskip("cuda.bindings.nvjitlink")
    from bench.baselines import floor, kernels, scoring_atomics
    from bench.suites import neighbour

    device = types.SimpleNamespace(compute_capability=capability)
    monkeypatch.setattr(dispatcher, "get_current_device", lambda: device)
    typed_kernels = [
        *scoring_atomics.KERNELS,
        (floor.answer_pings, floor.SIGNATURE),
        (neighbour.repeat_multiply_add, neighbour.SIGNATURE),
        kernels.select_kernel(is_inline=True, dtype="float32", use_pointers=True),
        kernels.select_kernel(is_inline=False, dtype="float64", use_pointers=False),
    ]
    for function, signature in typed_kernels:
        assert kernels.compile_cubin(function, signature, capability).startswith(b"\x7fELF")


def test_files_suite_reports_rate_and_memory(tmp_path):
    output = run_bench(
        "--quick", "--only", "files", "--subjects", "events.csv,hits.tpx3", "--out", tmp_path
    ).stdout
    text, tpx3 = read_results(tmp_path)["rows"]
    assert (text["events"], text["baseline"], tpx3["baseline"]) == (30_000, "np.loadtxt", None)
    assert min(text["events_per_s"], text["baseline_events_per_s"], tpx3["peak_mib"]) > 0
    assert "| .tpx3 " in output


def test_auto_suite_compares_with_the_fastest_backend(monkeypatch):
    bank = Case("float64", 100)
    monkeypatch.setattr(auto, "BANKS", [bank])
    monkeypatch.setattr(auto, "RIVALS", ("cpu",))
    monkeypatch.setattr(auto, "BATCH_SIZES", (1, 4))
    monkeypatch.setattr(auto, "MEAN_GAPS_US", (0,))
    rows = []
    auto.run(Recorder(rows.append), QUICK_CONFIG)
    assert [row["subject"] for row in rows if row["p50_us"] > 0] == ["auto", "auto", "cpu", "cpu"]
    for row, median_us in zip(rows, (0.9, 13, 0.5, 10), strict=True):
        row["p50_us"] = median_us
    assert re.findall("met|missed", auto.summarize(rows)[0].body) == ["met", "missed"]
