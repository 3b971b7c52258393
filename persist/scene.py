"""Synthetic event-camera scenes and a matching bank, for examples and tests that have no recording."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from persist.banks import VelocityGrid

SENSOR = (240, 180)
VELOCITY_PX_S = (300.0, -150.0)
DURATION_SECONDS = 0.1
ANGULAR_VELOCITY_RAD_S = (0.4, -0.8, 0.6)

_EDGE_COUNT = 1200  # in all directions, of which about one in fifteen is in view
_EDGE_LENGTH_RAD = 0.15
_MIN_VISIBLE_DEPTH = 0.7  # of a unit ray: a little beyond the image's corners
_MAX_STEP_SECONDS = 0.002


def moving_circle(count: int, seed: int = 0) -> NDArray[np.float64]:
    """Returns (count, 3) events from the edge of a moving circle: x and y in pixels, and t in sorted seconds."""
    rng = np.random.default_rng(seed)
    t = np.sort(rng.uniform(0, DURATION_SECONDS, count))
    angle = rng.uniform(0, 2 * np.pi, count)
    radius = rng.normal(min(SENSOR) / 4, 0.5, count)
    x = SENSOR[0] / 2 + radius * np.cos(angle) + VELOCITY_PX_S[0] * t
    y = SENSOR[1] / 2 + radius * np.sin(angle) + VELOCITY_PX_S[1] * t
    return np.column_stack([np.rint(x), np.rint(y), t])


def velocity_bank(side: int = 32, step_px_s: float = 50.0) -> NDArray[np.float64]:
    """Returns side² matrices, each undoing one velocity of a grid: [x, y, t] becomes [x - vx t, y - vy t, t]."""
    speeds = (np.arange(side) - side // 2) * step_px_s
    return VelocityGrid(speeds, speeds).bank()


def get_intrinsics(sensor: tuple[int, int] = SENSOR) -> tuple[float, float, float, float]:
    """Returns fx, fy, cx and cy of `rotating_camera`, whose lens has no distortion."""
    width, height = sensor
    return width / 1.2, width / 1.2, (width - 1) / 2, (height - 1) / 2


def rotating_camera(
    duration_s: float = DURATION_SECONDS,
    angular_velocity: ArrayLike = ANGULAR_VELOCITY_RAD_S,
    sensor: tuple[int, int] = SENSOR,
    events_per_pixel: float = 1.0,
    seed: int = 0,
) -> NDArray[np.float64]:
    """Returns (N, 3) events, as `moving_circle` does, from a camera that turns among straight edges.

    `angular_velocity` is in rad/s: (3,), or (K, 3) for K equal parts of `duration_s`. An edge fires
    `events_per_pixel` events, on average, for each pixel that it sweeps.
    """
    rng = np.random.default_rng(seed)
    fx, fy, cx, cy = get_intrinsics(sensor)
    parts = np.atleast_2d(np.asarray(angular_velocity, np.float64))
    steps = np.repeat(parts, math.ceil(duration_s / len(parts) / _MAX_STEP_SECONDS), axis=0)
    step_s = duration_s / len(steps)
    centres = _normalize(rng.normal(size=(_EDGE_COUNT, 3)))
    tangents = _normalize(np.cross(centres, rng.normal(size=(_EDGE_COUNT, 3))))
    batches = []
    for step_index, velocity in enumerate(steps):
        visible = np.flatnonzero(centres[:, 2] > _MIN_VISIBLE_DEPTH)
        swept_pixels = np.abs(tangents[visible] @ velocity) * step_s * _EDGE_LENGTH_RAD * fx * fy
        edges = np.repeat(visible, rng.poisson(events_per_pixel * swept_pixels))
        times = rng.uniform(0, step_s, len(edges))
        offsets = rng.uniform(-0.5, 0.5, (len(edges), 1)) * _EDGE_LENGTH_RAD
        x, y, z = _rotate(centres[edges] + offsets * tangents[edges], -velocity, times[:, np.newaxis]).T
        events = np.column_stack(
            [np.rint(fx * x / z + cx), np.rint(fy * y / z + cy), step_index * step_s + times]
        )
        events = events[((events[:, :2] >= 0) & (events[:, :2] < sensor)).all(axis=1)]
        batches.append(events[events[:, 2].argsort()])
        centres = _rotate(centres, -velocity, step_s)
        tangents = _rotate(tangents, -velocity, step_s)
    return np.concatenate(batches)


def _normalize(vectors: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))


def _rotate(
    vectors: NDArray[np.float64], velocity: NDArray[np.float64], seconds: float | NDArray[np.float64]
) -> NDArray[np.float64]:
    """Rodrigues' formula."""
    speed = float(np.linalg.norm(velocity))
    cross_matrix = np.cross(velocity / (speed or 1.0), np.eye(3))
    first = vectors @ cross_matrix
    return np.asarray(
        vectors + np.sin(speed * seconds) * first + (1 - np.cos(speed * seconds)) * (first @ cross_matrix)
    )
