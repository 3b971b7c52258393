"""`Engine.project` beside NumPy's fastest variant, in float64, at sizes that nothing was tuned for."""

from bench.baselines import numpy_matmul
from bench.baselines.variants import select_fastest
from bench.harness import timing
from bench.harness.config import Case, RunConfig
from bench.harness.processes import wait_until_idle
from bench.harness.rows import Recorder, Row, get_figure, select_rows
from bench.harness.tables import Section, format_table
from bench.suites.engine import open_engine

BANKS = [Case("float64", matrix_count) for matrix_count in (3, 100, 777, 5_000, 100_003)]
BATCH_SIZES = (1, 7, 250)
BACKENDS = ("cpu", "gpu")


def run(recorder: Recorder, config: RunConfig) -> None:
    for backend in BACKENDS if config.has_gpu else ("cpu",):
        for bank in BANKS:
            with open_engine(backend, bank) as engine:
                for case in bank.expand_batch_sizes(BATCH_SIZES):
                    with recorder.record_row("sweep", backend, case) as row:
                        timing.check_subject(engine.project, case)
                        row |= timing.measure_back_to_back(engine.project, case, config.base_seconds)
    wait_until_idle()  # the engine's threads would take cores from BLAS
    for bank in BANKS:
        for case in bank.expand_batch_sizes(BATCH_SIZES):
            with (
                recorder.record_row("sweep", "numpy", case) as row,
                numpy_matmul.open_variants(case) as variants,
            ):
                project = select_fastest(variants, case, config.base_seconds / 8, row)
                row |= timing.measure_back_to_back(project, case, config.base_seconds)


def summarize(rows: list[Row]) -> list[Section]:
    backends = [backend for backend in BACKENDS if select_rows(rows, "sweep", subject=backend)]
    headings = ["M", "N", "NumPy, µs"]
    for backend in backends:
        headings += [f"{backend}, µs", "Speedup"]
    lines = []
    for bank in BANKS:
        for case in bank.expand_batch_sizes(BATCH_SIZES):
            numpy_us = get_figure(rows, "p50_us", "sweep", "numpy", case)
            line = [case.matrix_count, case.batch_size, numpy_us]
            for backend in backends:
                engine_us = get_figure(rows, "p50_us", "sweep", backend, case)
                line += [engine_us, numpy_us / engine_us if numpy_us and engine_us else None]
            lines.append(line)
    return [Section("Sweep", format_table(headings, lines))]
