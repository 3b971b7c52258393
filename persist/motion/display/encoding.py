"""Converts a window's result to the JSON objects that the live page draws."""

import base64
import math
from typing import Any

import numpy as np

from persist.array_types import Array
from persist.motion.display.images import compute_full_scale
from persist.motion.search import Motion

type JsonObject = dict[str, Any]

MAX_SCORE_MAP_SIDE = 512  # a bank can have more matrices than a browser's canvas has columns


def encode_number(value: float | None) -> float | None:
    """JSON has no infinity, which corrupt timestamps can produce."""
    return value if value is not None and math.isfinite(value) else None


def encode_result(motion: Motion) -> JsonObject:
    window = motion.window
    return {
        "window": window.index,
        "partial": window.partial,
        "events": motion.coarse.events,
        "span_ms": encode_number(window.span_s * 1000),
        "estimate": motion.estimate,
        "uncertainty": encode_number(motion.uncertainty),
        "reason": motion.reason,
        "matrix": motion.matrix,
        "edge": motion.edge,
        "gain": encode_number(motion.gain),
    }


def encode_pictures(motion: Motion) -> JsonObject:
    """`motion` must have been rendered. In the two event images, level 128 is a count of 0."""
    assert motion.raw_image is not None and motion.image is not None
    full_scale = compute_full_scale(motion.image)
    return {
        "result": encode_result(motion),
        "raw": _encode_image(motion.raw_image, -full_scale, full_scale),
        "sharp": _encode_image(motion.image, -full_scale, full_scale),
        "scores": _encode_score_map(motion),
    }


def _encode_score_map(motion: Motion) -> JsonObject | None:
    """Returns the scores with their axes and the winner's coordinates, or None if nothing was scored."""
    if motion.coarse.winner is None:
        return None
    winner: tuple[float, ...] | None
    if motion.score_map is not None:
        x, y, scores = motion.score_map
        x_label, y_label = (f"{name} ({motion.model.unit})" for name in motion.model.axis_names[:2])
        winner = None if motion.estimate is None else motion.estimate[:2]
    else:
        scores = motion.coarse.scores[np.newaxis]
        x = np.arange(scores.size)
        y = np.zeros(1)
        x_label = "matrix index"
        y_label = ""
        winner = None if motion.matrix is None else (motion.matrix, 0)
    rows, columns = (np.arange(0, side, math.ceil(side / MAX_SCORE_MAP_SIDE)) for side in scores.shape)
    maxima = np.maximum.reduceat(np.maximum.reduceat(scores, rows, axis=0), columns, axis=1)
    return {
        "image": _encode_image(maxima, maxima.min(), maxima.max()),
        "x": {"label": x_label, "values": x[columns].tolist()},
        "y": {"label": y_label, "values": y[rows].tolist()},
        "winner": winner,
    }


def _encode_image(values: Array, low: float, high: float) -> JsonObject:
    """Quantizes [low, high] to one byte for each pixel."""
    levels = np.rint((values - low) * (255 / ((high - low) or 1))).clip(0, 255).astype(np.uint8)
    height, width = levels.shape
    return {"width": width, "height": height, "levels": base64.b64encode(levels.tobytes()).decode()}
