"""The tables of docs/performance.md, from the rows of the default suites.

Unless a line says otherwise, it is the median for one float32 particle and 1,024 matrices.
"""

import operator
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from bench.harness.config import Case, RunConfig
from bench.harness.rows import Row, get_figure, select_rows
from bench.harness.tables import Section, format_cell, format_table

CPP_GRAPH = "C++ graph replay + sync"
CPP_LAUNCH = "C++ launch + sync"
HYBRID_RATIO = 1.25
HYBRID_MARGIN_US = 0.5
OPERATORS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
LATENCY_LABELS = {
    "gpu": "**`Engine`, `gpu`**",
    "launch": "`Engine`, `launch`",
    "cpu": "`Engine`, `cpu`",
    "shm": "**Service, shared memory**",
    "shm, launch": "Service, shared memory, `launch`",
    "zmq": "**Service, ZeroMQ**",
    CPP_GRAPH: "C++ graph replay",
    CPP_LAUNCH: "C++ launch",
    "graph": "Graph replay from Python",
    "pytorch-graph": "PyTorch, captured graph",
    "pytorch": "PyTorch",
    "cupy": "CuPy",
    "numba-pointers": "numba launch, raw pointers",
    "numba": "numba launch",
    "numpy": "NumPy, fastest variant",
}


class Comparison(NamedTuple):
    """`target` is an operator and a bound. It applies to `ratio` if there is a baseline, and else to `value`."""

    name: str
    unit: str
    value: float | None
    baseline: float | None
    ratio: float | None
    target: str
    is_met: bool | None


def summarize(rows: list[Row]) -> list[Section]:
    tables = {
        "One particle": _tabulate_latency(rows),
        "Backends": _tabulate_backends(rows),
        "In one process": _tabulate_comparisons(_compare_engine(rows)),
        "Through the service": _tabulate_comparisons(_compare_service(rows)),
        "Resources": _tabulate_comparisons(_compare_resources(rows)),
        "Start-up": _tabulate_comparisons(_compare_startup(rows)),
    }
    return [Section(title, table) for title, table in tables.items() if table]


def _check_target(value: float | None, target: str) -> bool | None:
    if value is None or not target:
        return None
    symbol, bound = target.split()
    return bool(OPERATORS[symbol](value, float(bound)))


def _compare_value(name: str, unit: str, value: float | None, target: str = "") -> Comparison:
    return Comparison(name, unit, value, None, None, target, _check_target(value, target))


def _compare_ratio(
    name: str, unit: str, value: float | None, baseline: float | None, target: str = ""
) -> Comparison:
    ratio = value / baseline if value and baseline else None
    return Comparison(name, unit, value, baseline, ratio, target, _check_target(ratio, target))


def _compare_speedup(
    name: str, time_us: float | None, baseline_us: float | None, target: str = ""
) -> Comparison:
    ratio = baseline_us / time_us if time_us and baseline_us else None
    return Comparison(name, "µs", time_us, baseline_us, ratio, target, _check_target(ratio, target))


def _select_worst(comparisons: Iterable[Comparison]) -> Iterator[Comparison]:
    """Yields the worst of the measured comparisons, preferring one that misses its target."""
    measured = [item for item in comparisons if item.ratio is not None]
    if measured:
        candidates = [item for item in measured if not item.is_met] or measured
        select = min if measured[0].target.startswith(">") else max
        worst = select(candidates, key=lambda item: item.ratio or 0)
        yield worst._replace(name=f"{worst.name}, worst of {len(measured)}")


def _tabulate_comparisons(comparisons: Iterable[Comparison]) -> str:
    lines = []
    for item in comparisons:
        if item.value is not None:
            verdict = {True: "met", False: "MISSED", None: "not measured" if item.target else ""}[item.is_met]
            value = f"{format_cell(item.value)} {item.unit}"
            lines.append([item.name, value, item.baseline or "", item.ratio or "", item.target, verdict])
    return format_table(["", "persist", "Baseline", "Ratio", "Target", "Verdict"], lines) if lines else ""


def _tabulate_latency(rows: list[Row]) -> str:
    socket_subjects = [
        row["subject"] for row in select_rows(rows, "call") if row["subject"].startswith("pyzmq")
    ]
    lines = []
    for subject, label in (LATENCY_LABELS | {name: name for name in socket_subjects}).items():
        figures = [
            get_figure(rows, name, kind, subject)
            for kind in ("paced", "call")
            for name in ("p50_us", "p99_us")
        ]
        if any(figures):
            lines.append([label, *figures])
    headings = ["µs", "Irregular, median", "p99", "Back to back, median", "p99"]
    return format_table(headings, lines) if lines else ""


def _tabulate_backends(rows: list[Row]) -> str:
    lines = []
    for subject in "gpu", "launch", "cpu", "floor":
        cases = [Case(matrix_count=matrix_count) for matrix_count in RunConfig.matrix_counts]
        times_us = [get_figure(rows, "p50_us", "call", subject, case) for case in cases]
        if subject == "floor":
            line = [
                "The floor for a GPU",
                *times_us,
                get_figure(rows, "gb_per_s", "bandwidth", "copy engine"),
            ]
        else:
            line = [f"`{subject}`", *times_us, get_figure(rows, "gb_per_s", "stream", subject, source="list")]
        if any(times_us):
            lines.append(line)
    sizes = [f"M = {matrix_count:,}" for matrix_count in RunConfig.matrix_counts]
    return format_table(["One particle, µs", *sizes, "Sustained, GB/s"], lines) if lines else ""


def _list_cases(rows: list[Row], kind: str, subject: str) -> list[Case]:
    return [
        Case(row["dtype"], row["matrices"], row["batch"]) for row in select_rows(rows, kind, subject=subject)
    ]


def _compare_engine(rows: list[Row]) -> Iterator[Comparison]:
    get_median = partial(get_figure, rows, "p50_us", "call")
    get_irregular = partial(get_figure, rows, "p50_us", "paced")
    gpu_us = get_median("gpu")
    yield _compare_speedup("Irregular, speedup over `launch`", get_irregular("gpu"), get_irregular("launch"))
    yield _compare_speedup("Speedup over `launch`", gpu_us, get_median("launch"))
    yield _compare_speedup("Speedup over C++ graph replay", gpu_us, get_median(CPP_GRAPH), ">= 2")
    yield _compare_speedup("Speedup over a numba launch", gpu_us, get_median("numba"), ">= 10")
    yield _compare_ratio("p99 / median", "µs", get_figure(rows, "p99_us", "call", "gpu"), gpu_us, "< 1.5")
    for case in Case(matrix_count=16_384), Case(matrix_count=262_144):
        name = f"M = {case.matrix_count:,} / floor"
        yield _compare_ratio(name, "µs", get_median("gpu", case), get_median("floor", case), "<= 1.25")
    batch = Case(batch_size=64)
    name = "Batches of 64, speedup over PyTorch"
    yield _compare_speedup(name, get_median("gpu", batch), get_median("pytorch", batch), ">= 2")
    yield _compare_speedup(f"{name}'s graph", get_median("gpu", batch), get_median("pytorch-graph", batch))
    copy_rate = get_figure(rows, "gb_per_s", "bandwidth", "copy engine")
    for dtype in RunConfig.dtypes:
        for source in "list", "generator":
            rate = get_figure(rows, "gb_per_s", "stream", "gpu", Case(dtype), source=source)
            yield _compare_ratio(
                f"`stream({source})`, {dtype} / copy engine", "GB/s", rate, copy_rate, ">= 0.85"
            )
    stacked_us = (get_figure(rows, "forms", "call", "numpy") or {}).get("matmul(bank, p)")
    yield _compare_speedup(
        "`cpu`, speedup over `numpy.matmul(bank, p)`", get_median("cpu"), stacked_us, ">= 2"
    )
    yield _compare_speedup(
        "`cpu`, speedup over NumPy's fastest", get_median("cpu"), get_median("numpy"), ">= 2"
    )
    yield from _select_worst(
        _compare_speedup(
            "`cpu` batches, speedup over NumPy", get_median("cpu", case), get_median("numpy", case), ">= 1"
        )
        for case in _list_cases(rows, "call", "cpu")
        if case.batch_size >= 64
    )
    yield from _select_worst(compare_hybrid(rows))


def compare_hybrid(rows: list[Row]) -> Iterator[Comparison]:
    """`hybrid` may exceed the faster backend by the ratio or by the absolute margin."""
    get_median = partial(get_figure, rows, "p50_us", "choice")
    for case in _list_cases(rows, "choice", "hybrid"):
        hybrid_us, cpu_us, gpu_us = (get_median(backend, case) for backend in ("hybrid", "cpu", "gpu"))
        if hybrid_us and cpu_us and gpu_us:
            best_us = min(cpu_us, gpu_us)
            is_met = hybrid_us <= max(HYBRID_RATIO * best_us, best_us + HYBRID_MARGIN_US)
            target = f"<= {HYBRID_RATIO}, or +{HYBRID_MARGIN_US} µs"
            yield Comparison(
                "`hybrid` / faster backend", "µs", hybrid_us, best_us, hybrid_us / best_us, target, is_met
            )


def _find_fastest_median(rows: list[Row], subject_prefix: str) -> float | None:
    medians_us = [
        row["p50_us"] for row in select_rows(rows, "call") if row["subject"].startswith(subject_prefix)
    ]
    return min(medians_us, default=None)


def _compare_service(rows: list[Row]) -> Iterator[Comparison]:
    get_median = partial(get_figure, rows, "p50_us", "call")
    get_bulk = partial(get_figure, rows, "gb_per_s", "bulk", pairs=1)
    get_bandwidth = partial(get_figure, rows, "gb_per_s", "bandwidth")
    shm_us = get_median("shm")
    yield _compare_value("Shared memory, `push` to `receive`", "µs", shm_us, "<= 6")
    yield _compare_value("Its p99", "µs", get_figure(rows, "p99_us", "call", "shm"), "<= 12")
    yield _compare_speedup("Speedup over a blocking pyzmq round trip", shm_us, get_median("pyzmq round trip"))
    spinning_us = _find_fastest_median(rows, "pyzmq round trip, spinning")
    yield _compare_speedup("Speedup over a spinning pyzmq round trip", shm_us, spinning_us, ">= 10")
    yield _compare_speedup("Speedup over a C++ launch in one process", shm_us, get_median(CPP_LAUNCH), "> 1")
    yield _compare_speedup("Speedup over the service on `launch`", shm_us, get_median("shm, launch"))
    yield _compare_ratio(
        "Bulk / copy engine", "GB/s", get_bulk("shm"), get_bandwidth("copy engine"), ">= 0.8"
    )
    name = "Bulk with four producers and consumers / one of each"
    yield _compare_ratio(name, "GB/s", get_bulk("shm", pairs=4), get_bulk("shm"), ">= 0.8")
    for row in select_rows(rows, "hold"):
        rate = _compare_value(
            f"Particles held for {row['seconds']:g} s", "million/s", row["offered_per_s"] / 1e6
        )
        yield rate._replace(target="no loss", is_met=row["held"])
    for row in select_rows(rows, "swap", subject="shm"):
        yield _compare_value("Stall at a bank swap", "µs", row["stall_us"], "< 200")
        yield _compare_value("The longest of those stalls", "µs", row["longest_stall_us"])
        yield _compare_value("Stall without a swap", "µs", row["gap_without_swap_us"])
    relay_us = _find_fastest_median(rows, "pyzmq relay")
    yield _compare_ratio(
        "ZeroMQ, `push` to `receive` / pyzmq relay", "µs", get_median("zmq"), relay_us, "<= 1.3"
    )
    yield _compare_ratio(
        "ZeroMQ bulk / pyzmq socket", "GB/s", get_bulk("zmq"), get_bandwidth("pyzmq socket"), ">= 0.8"
    )
    for row in select_rows(rows, "swap", subject="zmq"):
        yield _compare_ratio(
            "ZeroMQ stall at a bank swap / without", "µs", row["stall_us"], row["gap_without_swap_us"]
        )
    yield from _select_worst(_compare_metrics(rows, "Latency", "p50_us", "µs", "<= 1.05"))
    yield from _select_worst(_compare_metrics(rows, "Bulk", "gb_per_s", "GB/s", ">= 0.95"))


def _compare_metrics(
    rows: list[Row], label: str, figure: str, unit: str, target: str
) -> Iterator[Comparison]:
    for row in select_rows(rows, "metrics"):
        if row["metrics"] != "off":
            baseline = get_figure(rows, figure, "metrics", row["subject"], metrics="off")
            yield _compare_ratio(f"{label} with `--metrics` / without", unit, row[figure], baseline, target)


def _compare_resources(rows: list[Row]) -> Iterator[Comparison]:
    for row in select_rows(rows, "idle"):
        idle = _compare_value("Idle service with its kernel parked", "% of a core", row["cpu_percent"], "< 2")
        yield idle if row["parked"] else idle._replace(is_met=False)
    yield _compare_value(
        "Memory with a full store", "MiB", get_figure(rows, "peak_mib", "memory", "service"), "< 1024"
    )
    for row in select_rows(rows, "hold"):
        name = "Memory late in the sustained run / halfway"
        yield _compare_ratio(name, "MiB", row["most_after_halfway_mib"], row["halfway_mib"], "<= 1.02")
    get_speed = partial(get_figure, rows, "kernels_per_s", "neighbour")
    for state, target in {"parked": ">= 0.98", "idle": "", "busy": ""}.items():
        name = f"Another GPU process while the kernel is {state} / alone"
        yield _compare_ratio(name, "kernels/s", get_speed(state), get_speed("alone"), target)


def _compare_startup(rows: list[Row]) -> Iterator[Comparison]:
    get_seconds = partial(get_figure, rows, "seconds", "start")
    yield _compare_value("`persist --help`", "s", get_seconds("persist --help"), "< 0.3")
    yield _compare_value(
        "Importing `Producer` and `Consumer`", "s", get_seconds("import persist.clients"), "< 0.3"
    )
    yield _compare_value("`serve` ready, `cpu`", "s", get_seconds("serve, cpu"), "< 2")
    yield _compare_value("`serve` ready, `gpu`", "s", get_seconds("serve, gpu"), "< 4")
    name = "`persist project` on a small file, `cpu` / a NumPy script"
    yield _compare_ratio(name, "s", get_seconds("project, cpu"), get_seconds("NumPy script"))
