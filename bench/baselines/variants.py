"""The fastest way to write a baseline depends on the size, so each has variants, and the fastest is timed."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from bench.harness import timing
from bench.harness.config import DEFAULT_CASE, Case, RunConfig
from bench.harness.rows import Recorder, Row, format_error
from bench.harness.timing import Project

type Variants = dict[
    str, Callable[[], Project]
]  # built lazily, so that one failure does not affect the others
type OpenVariants = Callable[[Case], AbstractContextManager[Variants]]

BATCH_SIZES = (1, 64, 1024)


def record_baseline(recorder: Recorder, config: RunConfig, subject: str, open_variants: OpenVariants) -> None:
    for bank in config.list_banks():
        for case in bank.expand_batch_sizes(BATCH_SIZES):
            seconds = config.get_duration(case)
            with recorder.record_row("call", subject, case) as row, open_variants(case) as variants:
                project = select_fastest(variants, case, seconds / 16, row)
                row |= timing.measure_back_to_back(project, case, seconds)
                if case == DEFAULT_CASE:
                    timing.record_irregular_arrivals(recorder, config, subject, project)


def select_fastest(variants: Variants, case: Case, trial_seconds: float, row: Row) -> Project:
    """Returns the fastest correct variant. Adds its name to `row`, and each variant's median or error."""
    medians_us = {}
    errors = {}
    functions = {}
    for name, build in variants.items():
        try:
            functions[name] = build()
            medians_us[name] = timing.measure_back_to_back(functions[name], case, trial_seconds)["p50_us"]
        except Exception as error:
            errors[name] = format_error(error)
    for name in sorted(medians_us, key=medians_us.__getitem__):
        try:
            timing.check_subject(functions[name], case)
        except Exception as error:
            errors[name] = format_error(error)
        else:
            row["form"] = name
            row["forms"] = medians_us | errors
            return functions[name]
    raise RuntimeError(f"every variant failed: {next(iter(errors.values()))}")
