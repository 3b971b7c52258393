"""`Engine.reduce`: one particle at irregular times, bulk on each processor, and sizes that nothing was tuned for."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter_ns
from typing import Any

import numba
import numpy as np

from bench.baselines import reductions_cpu
from bench.harness import reduction_cases, timing
from bench.harness.config import ARRIVAL_RATE, RunConfig
from bench.harness.reduction_cases import Inputs, ReductionCase
from bench.harness.rows import Recorder, Row, WrongResult, select_rows
from bench.harness.tables import Section, format_table
from persist import Engine, scene
from persist.array_types import Array
from persist.motion import Scorer
from persist.reductions import Gate, Histogram

SINGLE_SIZES = {"nearest": (1024, 16_384, 262_144), "gate": (1024,), "histogram": (1024, 16_384)}
SINGLE_PARTICLES = 1500
WINDOW_CASE = ReductionCase("histogram", 1024, 30_000)
UNTUNED_CASES = [
    *(ReductionCase("nearest", 777, count, k=k) for k in (1, 16) for count in (7, 3001, 300_007)),
    *(ReductionCase("nearest", 100_003, count, k=5) for count in (1, 7, 3001)),
    ReductionCase("nearest", 3, 1_000_003),
    *(ReductionCase("gate", 777, count, hits_per_particle=3) for count in (7, 3001)),
    *(ReductionCase("gate", 777, 30_011, hits_per_particle=hits) for hits in (0, 40, 777)),
    ReductionCase("gate", 100_003, 301),
    *(ReductionCase("histogram", 777, count) for count in (7, 1000, 300_007)),
    ReductionCase("histogram", 777, 30_011, bins=(5, 3)),
    ReductionCase("histogram", 777, 30_011, bins=(1280, 720)),
    ReductionCase("histogram", 5, 300_007),
]


def open_engine(backend: str, case: ReductionCase, inputs: Inputs) -> Engine:
    return Engine(inputs.bank, backend, case.dtype, reduction=inputs.reduction)


def reduce_batch(engine: Engine, inputs: Inputs) -> Array:
    """Returns the indices of Nearest, the matrix indices of Gate, or the scores of one window."""
    result = engine.reduce(inputs.particles)
    if isinstance(inputs.reduction, Histogram):
        window = result.windows[0] if result.windows else engine.close_window()
        assert window is not None
        return window.scores
    indices: Array = result.matrix_indices if isinstance(inputs.reduction, Gate) else result.indices.ravel()
    return indices


def make_whole_windows(inputs: Inputs) -> Inputs:
    histogram = inputs.reduction
    if not isinstance(histogram, Histogram):
        return inputs
    return inputs._replace(
        reduction=Histogram(histogram.bins, histogram.range, window_size=len(inputs.particles))
    )


def require_cpu_result(actual: Array, case: ReductionCase, inputs: Inputs) -> None:
    with open_engine("cpu", case, inputs) as engine:
        if not np.array_equal(actual, reduce_batch(engine, inputs)):
            raise WrongResult(f"the GPU's result differs from the CPU's for {case.describe()}")


def measure_irregular(reduce: Callable[[Array], object], particles: Array, rate: float) -> Row:
    """Times each particle from its scheduled moment, which is an exponential interval after the last result."""
    intervals_ns = np.random.default_rng(0).exponential(1e9 / rate, len(particles)).astype(int).tolist()
    times_ns = []
    read_clock = perf_counter_ns
    with timing.disable_gc():
        for particle, interval_ns in zip(list(particles), intervals_ns, strict=True):
            due_ns = read_clock() + interval_ns
            while read_clock() < due_ns:
                pass
            reduce(particle)
            times_ns.append(read_clock() - due_ns)
    return timing.compute_percentiles(times_ns[len(times_ns) // 10 :])


@numba.njit(fastmath=True)  # type: ignore[untyped-decorator]
def find_least_norm(projections: Array, offsets: Array) -> int:
    best_index = 0
    best = np.float32(1e30)
    for m in range(len(offsets)):
        u, v, w = (
            projections[m, 0] + offsets[m, 0],
            projections[m, 1] + offsets[m, 1],
            projections[m, 2] + offsets[m, 2],
        )
        if u * u + v * v + w * w < best:
            best_index, best = m, u * u + v * v + w * w
    return best_index


def record_single_particles(recorder: Recorder, config: RunConfig) -> None:
    particle_count = 50 if config.is_quick else SINGLE_PARTICLES
    for name, matrix_counts in SINGLE_SIZES.items():
        for case in (
            ReductionCase(name, count, 1, dtype)
            for count in matrix_counts
            for dtype in ("float32", "float64")
        ):
            inputs = reduction_cases.make_inputs(case._replace(particle_count=particle_count))
            for backend in ("gpu", "auto", "cpu") if case.dtype == "float32" else ("gpu",):
                with (
                    recorder.record_row("reduction-single", backend, **case.to_row()) as row,
                    open_engine(backend, case, inputs) as engine,
                ):
                    row |= measure_irregular(
                        engine.reduce, inputs.particles[: 500 if backend == "cpu" else None], ARRIVAL_RATE
                    )
            if name == "nearest" and case.dtype == "float32":
                record_project_and_argmin(recorder, case, inputs)


def record_project_and_argmin(recorder: Recorder, case: ReductionCase, inputs: Inputs) -> None:
    with recorder.record_row("reduction-single", "project and argmin", **case.to_row()) as row:
        timings = []
        for backend in ("cpu", "gpu"):
            with Engine(inputs.bank, backend, case.dtype) as engine:
                reduce = partial(
                    lambda engine, particle: find_least_norm(engine.project(particle, False), inputs.offsets),
                    engine,
                )
                timings.append(measure_irregular(reduce, inputs.particles[:300], ARRIVAL_RATE))
        row |= min(timings, key=lambda timing: timing["p50_us"])


def record_batches(
    recorder: Recorder, config: RunConfig, kind: str, backend: str, case: ReductionCase
) -> None:
    inputs = reduction_cases.make_inputs(case)
    inputs = make_whole_windows(inputs) if case == WINDOW_CASE else inputs
    with recorder.record_row(kind, backend, **case.to_row()) as row:
        with open_engine(backend, case, inputs) as engine:
            result = reduce_batch(engine, inputs).copy()
            seconds = timing.measure_median_seconds(
                partial(engine.reduce, inputs.particles), config.base_seconds
            )
        if backend != "cpu":
            require_cpu_result(result, case, inputs)
        row |= reduction_cases.compute_rates(case, seconds)


def run_gpu(recorder: Recorder, config: RunConfig) -> None:
    record_single_particles(recorder, config)
    for case in reduction_cases.list_gpu_bulk_cases(config.is_quick):
        for dtype in ("float32", "float64"):
            record_batches(recorder, config, "reduction-bulk", "gpu", case._replace(dtype=dtype))
    record_batches(recorder, config, "reduction-bulk", "gpu", WINDOW_CASE)
    inputs = reduction_cases.make_inputs(WINDOW_CASE)
    with (
        recorder.record_row("reduction-bulk", "Scorer", **WINDOW_CASE.to_row()) as row,
        Scorer(inputs.bank, scene.SENSOR, backend="gpu", hot_pixels="keep") as scorer,
    ):
        seconds = timing.measure_median_seconds(partial(scorer.score, inputs.particles), config.base_seconds)
        row |= reduction_cases.compute_rates(WINDOW_CASE, seconds)
    for case in UNTUNED_CASES:
        for backend in ("gpu", "cpu"):
            record_batches(recorder, config, "reduction-untuned", backend, case)


@contextlib.contextmanager
def limit_cores(core_count: int) -> Iterator[None]:
    """Every other core, since neighbours may be the hyperthreads of one."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, (cores[::2] if len(cores) >= 2 * core_count else cores)[:core_count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def run_cpu(recorder: Recorder, config: RunConfig) -> None:
    for case in reduction_cases.list_cpu_bulk_cases(config.is_quick):
        inputs = make_whole_windows(reduction_cases.make_inputs(case))

        def record(subject: str, reduce: Callable[[], Any], case: ReductionCase = case) -> None:
            with recorder.record_row("reduction-cpu", subject, **case.to_row()) as row:
                row |= reduction_cases.compute_rates(
                    case, timing.measure_median_seconds(reduce, config.base_seconds)
                )

        for core_count, subject in ((2, "two cores"), (1, "one core")):
            with limit_cores(core_count), open_engine("cpu", case, inputs) as engine:
                expected = reduce_batch(engine, inputs)
                record(subject, partial(reduce_batch, engine, inputs))
        for subject, function in (
            ("numba", reductions_cpu.reduce_with_numba),
            ("numpy", reductions_cpu.reduce_with_numpy),
        ):
            with limit_cores(1):
                # They round differently, which moves a few results.
                if not np.isclose(function(case.name, inputs).sum(), expected.sum(), rtol=0.01):
                    raise WrongResult(f"{subject} differs from persist for {case.describe()}")
                record(subject, partial(function, case.name, inputs))


def tabulate_subjects(rows: list[Row], figure: str) -> str:
    """Returns a table with a line for each workload, and a column for each subject."""
    figures = {(row["workload"], row["subject"]): row[figure] for row in rows}
    subjects = list(dict.fromkeys(subject for _, subject in figures))
    cases = dict.fromkeys(case for case, _ in figures)
    lines = [[case, *(figures.get((case, subject)) for subject in subjects)] for case in cases]
    return format_table(["Case", *subjects], lines)


def summarize(rows: list[Row]) -> list[Section]:
    sections = []
    for kind, title, figure in (
        ("reduction-single", "Reducing one particle at irregular times, median µs", "p50_us"),
        ("reduction-bulk", "Reducing in bulk on the GPU, billion pairs a second", "g_pairs_per_s"),
        ("reduction-cpu", "Reducing in bulk on the CPU, billion pairs a second", "g_pairs_per_s"),
        ("reduction-untuned", "Reducing other sizes, µs a call", "call_us"),
    ):
        if measured := select_rows(rows, kind):
            sections.append(Section(title, tabulate_subjects(measured, figure)))
    return sections
