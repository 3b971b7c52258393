"""`Scorer` and its baselines on real recordings, with every subject's scores checked."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bench.baselines import scoring
from bench.baselines.scoring import ScoreVariants
from bench.harness.config import MIB, RunConfig
from bench.harness.events import GRID_SIDE, Sensor, format_sensor, load_events, make_velocity_bank
from bench.harness.processes import pin_to_cores
from bench.harness.rows import Recorder, Row, WrongResult, select_rows
from bench.harness.tables import Section, format_table
from bench.harness.timing import measure_median_seconds
from bench.harness.workload import Array
from persist.motion import Scorer

SMALL_WINDOW_SIZES = (5_000, 20_000)
# The grid's diagonal. A baseline that loops over matrices has the same rate on a subset.
DIAGONAL = slice(None, None, GRID_SIDE + 1)


class Recording(NamedTuple):
    name: str
    sensor: Sensor
    event_count: int  # of the window that the targets apply to
    velocity_step: int  # px/s


class Subject(NamedTuple):
    open_variants: Callable[[Array, Sensor, Array], ScoreVariants]
    needs_gpu: bool = False
    matrices: slice = slice(None)
    is_exact: bool = False  # otherwise it votes or filters differently, and need only correlate
    has_small_windows: bool = True
    voting: str = "nearest"


class Target(NamedTuple):
    subject: str
    baseline: str
    speedup: int


RECORDINGS = (
    Recording("slider_depth.txt", (240, 180), 30_000, 10),
    Recording("spinner_evt2.raw", (640, 480), 100_000, 100),
    Recording("street_evt3.raw", (1280, 720), 219_596, 50),
)
TARGETS = (
    Target("gpu", "pytorch", 10),
    Target("gpu", "global atomics", 2),
    Target("cpu", "numpy", 15),
    Target("cpu", "dv-processing", 10),
    Target("cpu, bilinear", "eventcv", 10),
)


def _open_scorer(bank: Array, sensor: Sensor, events: Array, **options: Any) -> ScoreVariants:
    with Scorer(bank, sensor, **options) as scorer:
        yield "score", lambda events: scorer.score(events).scores


def _open_single_core_scorer(bank: Array, sensor: Sensor, events: Array) -> ScoreVariants:
    with pin_to_cores([min(os.sched_getaffinity(0))]):
        yield from _open_scorer(bank, sensor, events, backend="cpu")


def _open_rescorer(bank: Array, sensor: Sensor, events: Array) -> ScoreVariants:
    """Scores a window that is already on the device."""
    with Scorer(bank, sensor, "gpu", "keep") as scorer:
        scorer.score(events)
        yield "rescore", lambda events: scorer.rescore(bank).scores


def _open_global_atomics(bank: Array, sensor: Sensor, events: Array) -> ScoreVariants:
    from bench.baselines import scoring_atomics  # imports CUDA

    return scoring_atomics.open_variants(bank, sensor, events)


def _list_subjects(has_gpu: bool) -> dict[str, Subject]:
    open_gpu = partial(_open_scorer, backend="gpu")
    open_cpu = partial(_open_scorer, backend="cpu")
    make_bilinear = partial(Subject, has_small_windows=False, voting="bilinear")
    subjects = {
        "gpu": Subject(open_gpu, needs_gpu=True),
        "gpu, keep": Subject(partial(open_gpu, hot_pixels="keep"), needs_gpu=True, is_exact=True),
        "gpu, rescore": Subject(_open_rescorer, needs_gpu=True, is_exact=True, has_small_windows=False),
        "gpu, bilinear": make_bilinear(partial(open_gpu, voting="bilinear"), needs_gpu=True),
        "global atomics": Subject(_open_global_atomics, needs_gpu=True, is_exact=True),
        "pytorch": Subject(
            scoring.open_pytorch, matrices=slice(None) if has_gpu else DIAGONAL, is_exact=True
        ),
        "cpu": Subject(open_cpu),
        "cpu, one core": Subject(_open_single_core_scorer, has_small_windows=False),
        "cpu, bilinear": make_bilinear(partial(open_cpu, voting="bilinear"), matrices=slice(None, None, 3)),
        "numpy": Subject(scoring.open_numpy, matrices=DIAGONAL, is_exact=True),
        "dv-processing": Subject(scoring.open_dv_processing, matrices=DIAGONAL),
        "eventcv": Subject(scoring.open_eventcv, matrices=DIAGONAL, voting="bilinear"),
    }
    return {name: subject for name, subject in subjects.items() if has_gpu or not subject.needs_gpu}


def run(recorder: Recorder, config: RunConfig) -> None:
    assert config.recordings is not None
    # glibc reuses freed blocks up to the size of the largest so far. Without this, the baselines would take
    # page faults for every 1280x720 image.
    np.empty(30 * MIB, np.uint8)
    subjects = _list_subjects(config.has_gpu)
    if config.subjects:
        subjects = {name: value for name, value in subjects.items() if name.split(",")[0] in config.subjects}
        if not subjects:
            raise ValueError(f"--subjects={','.join(config.subjects)} matches no subject on this machine")
    for recording in RECORDINGS:
        with recorder.record_failure("recording", recording.name):
            events = load_events(config.recordings, recording.name)
            if config.has_gpu and recording is RECORDINGS[-1]:
                with recorder.record_row("scoring memory", "gpu") as row:
                    row["mib"] = _measure_gpu_memory_mib(recording, events)
            for event_count in (recording.event_count, *SMALL_WINDOW_SIZES):
                for name, subject in subjects.items():
                    if subject.has_small_windows or event_count == recording.event_count:
                        sensor = format_sensor(recording.sensor)
                        with recorder.record_row("scoring", name, sensor=sensor, events=event_count) as row:
                            seconds = config.seconds or config.base_seconds
                            row |= _measure_subject(subject, recording, events[:event_count], seconds)


def _measure_subject(subject: Subject, recording: Recording, events: Array, seconds: float) -> Row:
    bank = make_velocity_bank(recording.velocity_step)[subject.matrices]
    checked = DIAGONAL if len(bank) > GRID_SIDE else slice(None)
    with Scorer(bank[checked], recording.sensor, "cpu", "keep", subject.voting) as scorer:
        expected = scorer.score(events).scores
    rates = {}
    with contextlib.closing(subject.open_variants(bank, recording.sensor, events)) as variants:
        for name, score in variants:
            _check_scores(score(events)[checked], expected, subject.is_exact)  # also the warm-up
            rates[name] = (
                len(bank) * len(events) / measure_median_seconds(partial(score, events), seconds) / 1e9
            )
    fastest = max(rates, key=rates.__getitem__)
    return {"gwarps_per_s": rates[fastest], "form": fastest, "forms": rates, "matrices": len(bank)}


def _check_scores(scores: Array, expected: Array, is_exact: bool) -> None:
    difference = float(np.abs(scores / expected - 1).max())
    with np.errstate(invalid="ignore"):  # in a very short window, every velocity has the same score
        correlation = float(np.nan_to_num(np.corrcoef(scores, expected)[0, 1]))
    is_correct = difference < 2e-3 if is_exact else difference < 0.1 or correlation > 0.5
    if not is_correct:
        raise WrongResult(f"the scores have difference={difference:.2g}, correlation={correlation:.2f}")


def _measure_gpu_memory_mib(recording: Recording, events: Array) -> float:
    """Excludes the CUDA context, which every user of the GPU in a process shares."""
    from cuda.bindings import driver as cu

    from persist.gpu.driver import Gpu, call_driver

    with contextlib.closing(Gpu()) as gpu, gpu.make_current():
        free_bytes_before, _ = call_driver(cu.cuMemGetInfo)
        with Scorer(make_velocity_bank(recording.velocity_step), recording.sensor, "gpu") as scorer:
            scorer.score(events, image=True)
            free_bytes, _ = call_driver(cu.cuMemGetInfo)
    return float(free_bytes_before - free_bytes) / MIB


def summarize(rows: list[Row]) -> list[Section]:
    rates: dict[str, dict[str, float]] = {}
    for row in select_rows(rows, "scoring"):
        rates.setdefault(row["subject"], {})[f"{row['sensor']}, {row['events']:,}"] = row["gwarps_per_s"]
    windows = list(dict.fromkeys(window for by_window in rates.values() for window in by_window))
    target_windows = [f"{format_sensor(item.sensor)}, {item.event_count:,}" for item in RECORDINGS]

    def format_speedup(target: Target, window: str) -> str:
        rate = rates.get(target.subject, {}).get(window)
        baseline_rate = rates.get(target.baseline, {}).get(window)
        if not rate or not baseline_rate:
            return "not measured"
        speedup = rate / baseline_rate
        return f"{speedup:.1f}x" if speedup >= target.speedup else f"{speedup:.1f}x, MISSED"

    rate_lines = [[subject, *map(by_window.get, windows)] for subject, by_window in rates.items()]
    target_lines = [
        [f"{target.subject}: {target.speedup}x {target.baseline}"]
        + [format_speedup(target, window) for window in target_windows]
        for target in TARGETS
    ]
    parts = [
        format_table(["G warps/s", *windows], rate_lines),
        format_table(["Target", *target_windows], target_lines),
        *(f"GPU memory at 1280x720: {row['mib']:.0f} MiB." for row in select_rows(rows, "scoring memory")),
    ]
    return [Section("Scoring", "\n\n".join(parts))]
