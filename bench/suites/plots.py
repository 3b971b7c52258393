"""The plots of docs/performance.md, from the rows of the default suites. A plot without rows is omitted."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter

from bench.harness.config import DEFAULT_CASE
from bench.harness.machine import format_machine
from bench.harness.report import Results
from bench.harness.rows import Row, select_rows
from bench.harness.tables import format_cell

COLORS = {
    "gpu": "#0072b2",
    "launch": "#d55e00",
    "cpu": "#009e73",
    "hybrid": "#56b4e9",
    "shm": "#7b3294",
    "shm, launch": "#c2a5cf",
    "zmq": "#e69f00",
    "floor": "black",
}
BASELINE_COLOR = "#999999"
BASELINE_MARKERS = {"floor": "", "C++ graph replay + sync": "s", "numba": "^", "pytorch": "D", "numpy": "x"}


def save_plots(results: Results, output_directory: Path) -> None:
    plots = {"latency": _draw_latency, "throughput": _draw_throughput, "load": _draw_load, "hold": _draw_hold}
    for name, draw in plots.items():
        figure = Figure(figsize=(12, 5.5), layout="constrained")
        draw(figure, results.rows)
        if any(axes.has_data() for axes in figure.axes):
            figure.supxlabel(format_machine(results.machine), fontsize=8, color="#555555")
            figure.savefig(output_directory / f"{name}.png", dpi=110)


def _draw_curve(axes: Axes, subject: str, rows: list[Row], x_key: str, y_key: str) -> None:
    points = [row for row in rows if row["subject"] == subject and row.get(y_key)]
    if points:
        style: dict[str, Any] = {
            "color": COLORS.get(subject, BASELINE_COLOR),
            "marker": "o",
            "markersize": 4.5,
        }
        if subject in BASELINE_MARKERS:
            style |= {"marker": BASELINE_MARKERS[subject], "linestyle": "--"}
        axes.plot([row[x_key] for row in points], [row[y_key] for row in points], label=subject, **style)


def _label_axes(axes: Axes, title: str, x_label: str, y_label: str) -> None:
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":
            axis.set_major_formatter(EngFormatter(sep=""))
            axis.set_minor_formatter(NullFormatter())


def _draw_bars(axes: Axes, rows: list[Row], key: str) -> None:
    """Draws the first row at the top."""
    colors = [COLORS.get(row["subject"], BASELINE_COLOR) for row in rows]
    labels = [f"{row['subject']}  ({format_cell(row[key])})" for row in rows]
    axes.barh(range(len(rows)), [row[key] for row in rows], color=colors)
    axes.set_yticks(range(len(rows)), labels, fontsize=9)
    axes.invert_yaxis()


def _draw_by_bank_size(
    axes: Axes, rows: list[Row], subjects: list[str], key: str, title: str, unit: str
) -> None:
    for subject in subjects:
        _draw_curve(axes, subject, rows, "matrices", key)
    axes.set_xscale("log")
    axes.set_xticks(sorted({row["matrices"] for row in rows}))
    axes.minorticks_off()
    if axes.has_data():
        axes.legend(fontsize=9, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    _label_axes(axes, title, "matrices", unit)
    axes.xaxis.set_major_formatter("{x:,.0f}")


def _draw_latency(figure: Figure, rows: list[Row]) -> None:
    irregular = sorted(select_rows(rows, "paced"), key=lambda row: row["p50_us"])
    if not irregular:
        return
    calls = select_rows(rows, "call", dtype=DEFAULT_CASE.dtype, batch=1)
    back_to_back_us = {
        row["subject"]: row["p50_us"] for row in calls if row["matrices"] == DEFAULT_CASE.matrix_count
    }
    left, right = figure.subplots(1, 2)
    _draw_bars(left, irregular, "p50_us")
    indices = range(len(irregular))
    left.plot([row["p99_us"] or np.nan for row in irregular], indices, "k|", label="p99")
    medians_us = [back_to_back_us.get(row["subject"], np.nan) for row in irregular]
    left.plot(medians_us, indices, "k.", label="median, back to back")
    left.set_xscale("log")
    left.set_xlim(left=irregular[0]["p50_us"] / 4)
    left.legend(fontsize=9, frameon=False, loc="upper right")
    _label_axes(left, "One particle at irregular times, 1,024 matrices, float32", "µs; bars are medians", "")
    right.set_yscale("log")
    subjects = ["gpu", "launch", "cpu", "shm", "zmq", *BASELINE_MARKERS]
    _draw_by_bank_size(right, calls, subjects, "p50_us", "Back to back, by bank size", "median, µs")


def _draw_throughput(figure: Figure, rows: list[Row]) -> None:
    measured = [row for row in rows if row.get("dtype") == DEFAULT_CASE.dtype and row.get("gb_per_s")]
    sustained = select_rows(measured, "stream", source="list") + select_rows(measured, "bulk", pairs=1)
    batches = select_rows(measured, "call", matrices=DEFAULT_CASE.matrix_count, batch=64)
    left, right = figure.subplots(1, 2)
    _draw_bars(left, sorted(batches, key=lambda row: -row["gb_per_s"]), "gb_per_s")
    _label_axes(left, "Calls of 64 particles, 1,024 matrices, float32", "GB/s of projections", "")
    for row, style in zip(select_rows(rows, "bandwidth"), ("--", ":"), strict=False):
        right.axhline(row["gb_per_s"], color="black", linestyle=style, linewidth=1, label=row["subject"])
    title = "Sustained: stream(), or bulk through the service"
    _draw_by_bank_size(right, sustained, list(COLORS), "gb_per_s", title, "GB/s of projections")
    right.set_ylim(bottom=0)


def _draw_load(figure: Figure, rows: list[Row]) -> None:
    load_rows = select_rows(rows, "load")
    if not load_rows:
        return
    for axes, name in zip(figure.subplots(1, 2, sharex=True, sharey=True), ("p50", "p99"), strict=True):
        for subject in COLORS:
            _draw_curve(axes, subject, load_rows, "offered_per_s", f"{name}_us")
        axes.set(xscale="log", yscale="log")
        title = f"{name} with Poisson arrivals, 1,024 matrices, float32"
        _label_axes(axes, title, "offered particles per second", "µs from the scheduled time")
    figure.axes[0].legend(frameon=False)


def _draw_hold(figure: Figure, rows: list[Row]) -> None:
    series = {"lag_series_ms": ("Maximum lag", "ms"), "memory_series_mib": ("The service's memory", "MiB")}
    for row in select_rows(rows, "hold"):
        verdict = "held" if row["held"] else "not held"
        figure.suptitle(
            f"{row['offered_per_s']:,} particles per second over shared memory for {row['seconds']:g} s: {verdict}"
        )
        step_seconds = row["seconds"] / len(row["lag_series_ms"])
        for axes, (key, (title, unit)) in zip(figure.subplots(1, 2), series.items(), strict=True):
            axes.plot(step_seconds * np.arange(1, len(row[key]) + 1), row[key], color=COLORS["shm"])
            axes.set(xlim=(0, row["seconds"]), ylim=(0, 1.15 * max(row[key])))
            _label_axes(axes, title, "seconds", unit)
