"""A 1280x720 recording, repeated with advancing times, scored by `persist motion` through a service."""

import contextlib
import json
import math
import subprocess
import time
from functools import partial
from multiprocessing.connection import Connection

import numpy as np

from bench.harness.config import RunConfig
from bench.harness.events import load_events
from bench.harness.processes import DEFAULT_INTERPRETER, stop_process
from bench.harness.rows import Recorder, Row, WrongResult
from bench.harness.service_fixture import ServiceFixture
from bench.harness.workload import Array
from persist.clients import Producer

RECORDING = "street_evt3.raw"
SENSOR = (1280, 720)
SPEED_RANGE = "-1600:1500:100"  # 32 x 32 = 1,024 matrices
SEARCH_OPTIONS = {"default": [], "grid": [f"--vx={SPEED_RANGE}", f"--vy={SPEED_RANGE}"]}
DEFAULT_SECONDS = 6
MAX_MEDIAN_LAG_MS = 100
WARM_UP_SECONDS = 0.25  # while the store's pages are first touched


def run(recorder: Recorder, config: RunConfig) -> None:
    assert config.recordings is not None
    events = load_events(config.recordings, RECORDING)
    particles = np.column_stack([events["x"], events["y"], events["t"] - events["t"][0]]).astype(np.float64)
    seconds = config.seconds or DEFAULT_SECONDS
    for search, options in SEARCH_OPTIONS.items():
        measure_pass = partial(_measure_pass, particles, [*options, "--backend", config.backend])
        keys = {"backend": config.backend, "search": search}
        with recorder.record_row("live", f"paced at {config.speed:g}x", None, **keys) as row:
            row |= measure_pass(config.speed, seconds)
        with recorder.record_row("live", "unpaced", None, **keys) as row:
            row |= measure_pass(math.inf, seconds / 3)


def _get_period_us(particles: Array) -> float:
    return float(particles[-1, 2]) + 1


def _produce(connection: Connection, address: str, particles: Array, speed: float) -> None:
    """Pushes each repetition when its last event is due, as a camera's driver would, until the worker is closed."""
    period_us = _get_period_us(particles)
    with Producer(address, sensor=SENSOR, time_unit="us") as producer:
        producer.push(particles)  # the scorer compiles on this window, before the clock starts
        origin = connection.recv()
        while True:
            particles[:, 2] += period_us
            time.sleep(max(origin + particles[-1, 2] * 1e-6 / speed - time.monotonic(), 0))
            producer.push(particles)


def _measure_pass(particles: Array, options: list[str], speed: float, seconds: float) -> Row:
    """Each pass has its own service, so that it inherits no backlog. The service projects nothing."""
    period_us = _get_period_us(particles)
    result_times: list[float] = []
    lags_ms = []
    with ServiceFixture("cpu", "float64") as service, service.use_bank(), contextlib.ExitStack() as stack:
        scorer = DEFAULT_INTERPRETER.start_process(
            *("-m", "persist", "motion", "--json", "--address", service.address, *options),
            *("--window", len(particles), "--deadline", 60),
            stdout=subprocess.PIPE,
        )
        stack.callback(stop_process, scorer, timeout=0)
        assert scorer.stdout is not None
        (worker,) = service.client_pool.get_workers(1)
        worker.start_task(_produce, service.address, particles, speed)
        scorer.stdout.readline()
        start_time = time.monotonic()
        origin = start_time - period_us * 1e-6 / speed  # when the recording's time 0 was due
        worker.send(origin)
        for index, line in enumerate(scorer.stdout, 1):
            now = time.monotonic()
            window = json.loads(line)
            if (window["start"], window["end"]) != (index * period_us, (index + 1) * period_us - 1):
                raise WrongResult(
                    f"window {index} spans {window['start']}..{window['end']}, not one repetition"
                )
            if now > start_time + WARM_UP_SECONDS:
                result_times.append(now)
                lags_ms.append((now - origin - window["end"] * 1e-6 / speed) * 1000)
            if len(result_times) >= 4 and now > start_time + WARM_UP_SECONDS + seconds:
                break
        else:
            raise RuntimeError(f"persist motion exited with status {scorer.wait()}")
    windows_per_second = (len(result_times) - 1) / (result_times[-1] - result_times[0])
    row: Row = {
        "windows": len(result_times),
        "million_events_per_s": round(windows_per_second * len(particles) / 1e6, 2),
    }
    if speed == math.inf:
        return row
    return row | {
        "median_lag_ms": round(float(np.median(lags_ms)), 1),
        "max_lag_ms": round(max(lags_ms), 1),
        "kept_up": bool(np.median(np.array_split(lags_ms, 4)[-1]) < MAX_MEDIAN_LAG_MS),
    }
