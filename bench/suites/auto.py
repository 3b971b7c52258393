"""`Engine(bank)` with all its defaults, beside each backend, with owned results."""

import itertools
from collections import defaultdict

from bench.harness import timing, workload
from bench.harness.config import Case, RunConfig
from bench.harness.rows import Recorder, Row, get_figure
from bench.harness.tables import Section, format_table
from bench.suites.engine import open_engine

BANKS = [Case("float64", matrix_count) for matrix_count in (100, 1_000, 5_000, 20_000)]
BATCH_SIZES = (1, 4, 20, 75, 300)
MEAN_GAPS_US = (0, 200, 1000)
RIVALS = ("cpu", "gpu", "launch")
MAX_RATIO = 1.25
MAX_EXCESS_US = 0.5


def run(recorder: Recorder, config: RunConfig) -> None:
    """Alternates the backends, because the host's speed drifts by more than the target's margin."""
    for bank in BANKS:
        cases = [bank._replace(batch_size=batch_size) for batch_size in BATCH_SIZES]
        medians_us: defaultdict[tuple[str, Case, int], list[float]] = defaultdict(list)
        for backend in min(config.round_count, 3) * ("auto", *RIVALS):
            with recorder.record_failure("auto", backend, bank), open_engine(backend, bank) as engine:
                for case, gap_us in itertools.product(cases, MEAN_GAPS_US):
                    inputs = workload.make_inputs(case)
                    if not gap_us and case.batch_size * case.matrix_count < 100_000:
                        workload.check_projections(engine.project(inputs[0]), case, inputs[0])
                    figures = timing.measure_with_gaps(
                        engine.project, inputs, gap_us / 1e6, config.base_seconds
                    )
                    medians_us[backend, case, gap_us].append(figures["p50_us"])
        for (backend, case, gap_us), values in medians_us.items():
            with recorder.record_row("auto", backend, case, mean_gap_us=gap_us) as row:
                row["p50_us"] = min(values)


def summarize(rows: list[Row]) -> list[Section]:
    headings = ["Mean gap, µs", "M", "N", *[f"{name}, µs" for name in ("auto", *RIVALS)], "Ratio", "Verdict"]
    lines = []
    for gap_us, bank, batch_size in itertools.product(MEAN_GAPS_US, BANKS, BATCH_SIZES):
        case = bank._replace(batch_size=batch_size)
        auto_us, *rivals_us = (
            get_figure(rows, "p50_us", "auto", backend, case, mean_gap_us=gap_us)
            for backend in ("auto", *RIVALS)
        )
        if auto_us and all(rivals_us):
            best_us = min(rivals_us)
            is_met = auto_us <= max(MAX_RATIO * best_us, best_us + MAX_EXCESS_US)
            verdict = "met" if is_met else "missed"
            lines.append(
                [gap_us, case.matrix_count, batch_size, auto_us, *rivals_us, auto_us / best_us, verdict]
            )
    return [Section("Automatic choice", format_table(headings, lines))]
