"""`persist.Engine` in this process. Only one engine is open at a time."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterable
from functools import partial

from bench.harness import timing, workload
from bench.harness.config import DEFAULT_CASE, Case, RunConfig
from bench.harness.rows import Recorder, Row
from bench.harness.workload import Array
from persist import Engine


def run(recorder: Recorder, config: RunConfig) -> None:
    backends = ("cpu", "hybrid", "gpu", "launch") if config.has_gpu else ("cpu",)
    for case, backend in itertools.product(config.list_banks(), backends):
        with recorder.record_failure("call", backend, case), open_engine(backend, case) as engine:
            _record_calls(recorder, config, engine, backend, case)
            if backend != "hybrid":
                _record_streams(recorder, config, engine, backend, case)
            if case == DEFAULT_CASE:
                timing.record_irregular_arrivals(recorder, config, backend, engine.project)
                measure = partial(
                    timing.measure_arrivals, engine.project, max_batch_size=engine.buffer_particles
                )
                timing.record_load_curve(recorder, config, backend, measure)
    if config.has_gpu:
        for case in config.list_banks():
            with recorder.record_failure("choice", "hybrid", case):
                _record_hybrid_choice(recorder, config, case)


def open_engine(backend: str, case: Case) -> Engine:
    return Engine(workload.make_bank(case.dtype, case.matrix_count), backend, case.dtype)


def check_stream(engine: Engine, bank: Case) -> None:
    case = bank._replace(batch_size=engine.buffer_particles)
    batches = workload.make_inputs(case)[:2]
    for block, particles in zip(engine.stream(batches, copy=False), batches, strict=True):
        workload.check_projections(block, case, particles)


def measure_stream(engine: Engine, bank: Case, seconds: float, source: str = "list") -> Row:
    """Returns the throughput of batches that fill an output buffer. `source` is "list" or "generator"."""
    case = bank._replace(batch_size=engine.buffer_particles)
    inputs = workload.make_inputs(case)

    def make_batches(batch_count: int) -> Iterable[Array]:
        batches = (batch for batch in itertools.islice(itertools.cycle(inputs), batch_count))
        return list(batches) if source == "list" else batches

    def read_stream(batch_count: int) -> float:
        blocks = engine.stream(make_batches(batch_count), copy=False)
        with timing.disable_gc():
            start_time = time.perf_counter()
            for block in blocks:
                block.item(0)
                block.item(-1)
            return time.perf_counter() - start_time

    read_stream(2)  # touches the pages of both output buffers
    result = timing.scale_to_duration(read_stream, 4, seconds)
    return timing.compute_throughput(case, result.item_count * case.batch_size, result.seconds)


def _record_calls(recorder: Recorder, config: RunConfig, engine: Engine, backend: str, bank: Case) -> None:
    for case in bank.expand_batch_sizes():
        with recorder.record_row("call", backend, case) as row:
            timing.check_subject(engine.project, case)
            row |= timing.measure_back_to_back(engine.project, case, config.get_duration(case))


def _record_streams(recorder: Recorder, config: RunConfig, engine: Engine, backend: str, bank: Case) -> None:
    for source in ("list", "generator") if backend == config.backend else ("list",):
        with recorder.record_row("stream", backend, bank, batch=None, source=source) as row:
            check_stream(engine, bank)
            row |= measure_stream(engine, bank, 2 * config.base_seconds, source)


def _record_hybrid_choice(recorder: Recorder, config: RunConfig, bank: Case) -> None:
    """Alternates the three backends, because the host's speed drifts by more than the target's margin."""
    medians_us: defaultdict[tuple[str, Case], list[float]] = defaultdict(list)
    for backend in config.round_count * ("cpu", "hybrid", "gpu"):
        with open_engine(backend, bank) as engine:
            for case in bank.expand_batch_sizes():
                figures = timing.measure_back_to_back(engine.project, case, config.base_seconds / 5)
                medians_us[backend, case].append(figures["p50_us"])
    for (backend, case), values in medians_us.items():
        with recorder.record_row("choice", backend, case) as row:
            row["p50_us"] = min(values)
