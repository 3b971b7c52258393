"""`persist doctor`: what this machine has, and which backend to use on it."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from persist.cli.options import common
from persist.cli.output.formatting import format_matrix_count, format_table
from persist.cli.output.progress import show_progress
from persist.cli.output.terminal import write_stdout
from persist.cli.runtime import signals
from persist.errors import BackendError
from persist.limits import MAX_MATRICES

if TYPE_CHECKING:
    from persist.diagnostics import GpuInfo, Report

app = typer.Typer()

_DEFAULT_MATRIX_COUNT = 1024


@app.command("doctor")
def run_doctor(
    transforms: Annotated[Path | None, typer.Option(metavar="BANK", help="Measure with this bank.")] = None,
    matrices: Annotated[
        int | None,
        typer.Option(
            metavar="M",
            min=1,
            max=MAX_MATRICES,
            help=f"Measure with M random matrices: {_DEFAULT_MATRIX_COUNT:,} by default.",
        ),
    ] = None,
    dtype: common.Dtype = "float64",
    as_json: common.Json = False,
) -> None:
    """Examine the GPU, time each backend, and recommend one."""
    if transforms and matrices:
        raise typer.BadParameter("give either it or --transforms, not both", param_hint="'--matrices'")
    import numpy as np

    from persist.files import read_bank

    shape = matrices or _DEFAULT_MATRIX_COUNT, 3, 3
    bank = read_bank(transforms) if transforms else np.random.default_rng(0).normal(size=shape)
    with show_progress("measuring", counts=False):
        from persist.diagnostics import run_diagnostics

        report = run_diagnostics(bank, dtype)
    signals.raise_if_interrupted()
    write_stdout((json.dumps(dataclasses.asdict(report)) if as_json else format_report(report)) + "\n")
    if report.wrong:
        raise BackendError(
            f"the results of {', '.join(report.wrong)} differ from the CPU's: "
            f"report this, and use --backend {report.advice.backend}"
        )


def format_report(report: "Report") -> str:
    from persist.diagnostics import BATCH_SIZE

    summary_rows = [["cpu", report.cpu.removeprefix("CPU, ")]]
    if report.card:
        summary_rows += _format_gpu_rows(report.card, report)
    for problem in report.problems:
        summary_rows += [
            ["unusable", f"{', '.join(problem.backends)}: {problem.cause}"],
            ["cure", problem.cure],
        ]
    summary_rows.append(["bank", f"{format_matrix_count(report.matrices)}, {report.dtype}"])

    table = [["backend", "one particle", f"batch of {BATCH_SIZE}", "sustained", "results"]]
    for timing in report.timings:
        result_text = "WRONG" if timing.backend in report.wrong else "same bits"
        table.append(
            [
                timing.backend,
                f"{timing.lone_us:,.1f} us",
                f"{timing.batch_us:,.1f} us",
                f"{timing.particles_per_s:,.0f} particles/s, {timing.gb_per_s:.1f} GB/s",
                "reference" if timing.backend == "cpu" else result_text,
            ]
        )
    advice = f"use --backend {report.advice.backend}: {report.advice.why}"
    reductions = [["reduction", "backend", "one particle", "in bulk"]]
    for reduction in report.reductions:
        rate = f"{reduction.particles_per_s:,.0f} particles/s" if reduction.is_right else "WRONG"
        reductions.append([reduction.reduction, reduction.backend, f"{reduction.particle_us:,.1f} us", rate])
    tables = [line for rows in (summary_rows, table, reductions) for line in (*format_table(rows), "")]
    return "\n".join([*tables, advice])


def _format_gpu_rows(card: "GpuInfo", report: "Report") -> list[list[str]]:
    bus = f"{card.bus_id}, PCIe {card.link or 'speed not reported'}"
    if card.best_link not in (None, card.link):
        bus += f" (at most {card.best_link})"
    if rates := [timing.gb_per_s for timing in report.timings if timing.backend in ("launch", "gpu")]:
        bus += f"; measured {max(rates):.1f} GB/s of projections"
    return [
        ["driver", f"{card.driver or 'release not reported'}, for CUDA up to {card.cuda}"],
        ["card", f"{card.name}, compute capability {card.capability}, {card.multiprocessors} SMs"],
        ["watchdog", "yes: leases are short, with pauses for the display" if card.watchdog else "none"],
        ["bus", bus],
    ]
