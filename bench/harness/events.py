"""Events and velocity banks for the scoring suites."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from bench.harness.workload import Array
from persist.files import open_particles

type Sensor = tuple[int, int]
type Score = Callable[[Array], Array]  # events in host memory to scores in host memory

EVENT_DTYPE = np.dtype([("x", "u2"), ("y", "u2"), ("t", "i8"), ("p", "i1")])
GRID_SIDE = 32


def format_sensor(sensor: Sensor) -> str:
    return "{}x{}".format(*sensor)


def make_velocity_bank(step: float) -> Array:
    """Returns the 1,024 matrices of a square grid of velocities that are `step` px/s apart."""
    speeds = (np.arange(GRID_SIDE) - GRID_SIDE // 2) * step
    bank = np.tile(np.eye(3), (GRID_SIDE**2, 1, 1))
    bank[:, 0, 2] = -np.repeat(speeds, GRID_SIDE)
    bank[:, 1, 2] = -np.tile(speeds, GRID_SIDE)
    return bank


def generate_events(sensor: Sensor, event_count: int, velocity: tuple[float, float]) -> Array:
    """Returns 20 ms of events from random points that move at `velocity` px/s, with times in microseconds."""
    rng = np.random.default_rng(5)
    points = rng.uniform((0, 0), sensor, (event_count // 20, 2))
    times_us = np.sort(rng.integers(0, 20_000, event_count))
    positions = rng.choice(points, event_count) + np.outer(times_us * 1e-6, velocity)
    events = np.empty(event_count, EVENT_DTYPE)
    events["x"], events["y"] = (positions % sensor).T
    events["t"] = times_us
    events["p"] = rng.integers(0, 2, event_count)
    return events


def load_events(directory: Path, name: str) -> Array:
    """Returns a recording with times in microseconds. `NAME.npy` replaces a file whose reader is missing."""
    converted_path = directory / f"{name}.npy"
    if converted_path.exists():
        records = np.load(converted_path)
    else:
        with open_particles(directory / name, "t,x,y,p" if name.endswith(".txt") else None) as file:
            records = np.concatenate(list(file))
    events = np.empty(len(records), EVENT_DTYPE)
    for field in "xyp":
        events[field] = records[field]
    events["t"] = np.round(records["t"] * 1e6) if records["t"].dtype.kind == "f" else records["t"]
    return events
