"""Each reduction as a user would write it for one core: as a fused numba loop, and in NumPy."""

from typing import Any

import numba
import numpy as np

from bench.harness.reduction_cases import SENSOR_BINS, Inputs
from persist.array_types import Array

TILE = 256  # particles; the inner loops run over these, so that they vectorize
NUMPY_CHUNK_PAIRS = 1 << 16  # stays in the cache
_fused: Any = numba.njit(fastmath=True, error_model="numpy")


@_fused  # type: ignore[untyped-decorator]
def _project(row: Any, x: Any, y: Any, t: Any) -> Any:
    return row[0] * x + row[1] * y + row[2] * t + row[3]


@_fused  # type: ignore[untyped-decorator]
def _load_row(table: Array, matrix: int, axis: int) -> Any:
    return table[matrix, axis, 0], table[matrix, axis, 1], table[matrix, axis, 2], table[matrix, axis, 3]


@_fused  # type: ignore[untyped-decorator]
def _find_nearest(table: Array, columns: Array) -> Array:
    best = np.full(columns.shape[1], np.inf, np.float32)
    indices = np.zeros(columns.shape[1], np.int32)
    for first in range(0, len(best), TILE):
        x, y, t = (
            columns[0, first : first + TILE],
            columns[1, first : first + TILE],
            columns[2, first : first + TILE],
        )
        tile_best, tile_indices = best[first : first + TILE], indices[first : first + TILE]
        for matrix in range(len(table)):
            a, b, c = _load_row(table, matrix, 0), _load_row(table, matrix, 1), _load_row(table, matrix, 2)
            for n in range(len(x)):
                u, v, w = (
                    _project(a, x[n], y[n], t[n]),
                    _project(b, x[n], y[n], t[n]),
                    _project(c, x[n], y[n], t[n]),
                )
                distance = u * u + v * v + w * w
                tile_indices[n] = np.int32(matrix) if distance < tile_best[n] else tile_indices[n]
                tile_best[n] = min(distance, tile_best[n])
    return indices


@_fused  # type: ignore[untyped-decorator]
def _find_hits(table: Array, particles: Array, half_width: Any, capacity: int) -> Array:
    rows = np.ascontiguousarray(table.reshape(-1, 12).T)
    is_hit = np.zeros((len(table) + 7) // 8 * 8, np.uint8)
    words = is_hit.view(np.uint64)
    hits = np.empty((capacity, 2), np.int32)
    projections = np.empty((capacity, 3), np.float32)
    count = 0
    for n in range(len(particles)):
        x, y, t = particles[n, 0], particles[n, 1], particles[n, 2]
        for m in range(len(table)):
            u = rows[0, m] * x + rows[1, m] * y + rows[2, m] * t + rows[3, m]
            v = rows[4, m] * x + rows[5, m] * y + rows[6, m] * t + rows[7, m]
            w = rows[8, m] * x + rows[9, m] * y + rows[10, m] * t + rows[11, m]
            is_above = (u >= -half_width) & (v >= -half_width) & (w >= -half_width)
            is_hit[m] = is_above & (u < half_width) & (v < half_width) & (w < half_width)
        for word in range(len(words)):
            if words[word]:
                for m in range(8 * word, 8 * word + 8):
                    if is_hit[m] and count < capacity:
                        hits[count, 0], hits[count, 1] = n, m
                        for axis in range(3):
                            projections[count, axis] = _project(_load_row(table, m, axis), x, y, t)
                        count += 1
    return hits[:count, 1]


@_fused  # type: ignore[untyped-decorator]
def _score_histograms(table: Array, columns: Array, width: int, height: int) -> Array:
    x, y, t = columns[0], columns[1], columns[2]
    cells = np.empty(len(x), np.uint32)
    counts = np.zeros(width * height + 1, np.int32)
    scores = np.zeros(len(table), np.int64)
    half = np.float32(0.5)
    for matrix in range(len(table)):
        a, b = _load_row(table, matrix, 0), _load_row(table, matrix, 1)
        for n in range(len(x)):
            u, v = _project(a, x[n], y[n], t[n]) + half, _project(b, x[n], y[n], t[n]) + half
            is_inside = (u >= 0) & (u < np.float32(width)) & (v >= 0) & (v < np.float32(height))
            cells[n] = np.int32(u) * np.int32(height) + np.int32(v) if is_inside else np.int32(width * height)
        for cell in cells:
            counts[cell] += 1
        score = 0
        for index in range(width * height):
            score += counts[index] * counts[index]
        scores[matrix] = score
        counts[:] = 0
    return scores


def reduce_with_numba(name: str, inputs: Inputs) -> Array:
    """Returns the indices of Nearest, the matrix indices of Gate, or the scores of Histogram."""
    table = np.concatenate([inputs.bank, inputs.offsets[:, :, None]], axis=2)
    if name == "gate":
        result: Array = _find_hits(
            table, inputs.particles, np.float32(inputs.half_width), 4 * len(inputs.particles)
        )
    elif name == "nearest":
        result = _find_nearest(table, inputs.particles.T.copy())
    else:
        result = _score_histograms(table, inputs.particles.T.copy(), *SENSOR_BINS)
    return result


def reduce_with_numpy(name: str, inputs: Inputs) -> Array:
    """Returns the same as `reduce_with_numba`."""
    if name == "histogram":
        return np.array([_score_with_numpy(matrix[:2] @ inputs.particles.T) for matrix in inputs.bank])
    weights = inputs.bank.transpose(2, 1, 0).reshape(3, -1).copy()
    offsets = inputs.offsets.T.ravel()
    step = NUMPY_CHUNK_PAIRS // len(inputs.bank)
    parts = []
    for first in range(0, len(inputs.particles), step):
        q = inputs.particles[first : first + step] @ weights
        q += offsets
        q = q.reshape(len(q), 3, -1)
        if name == "nearest":
            parts.append(np.einsum("nam,nam->nm", q, q).argmin(axis=1))
        else:
            parts.append(((q >= -inputs.half_width) & (q < inputs.half_width)).all(axis=1).nonzero()[1])
    return np.concatenate(parts)


def _score_with_numpy(positions: Array) -> int:
    width, height = SENSOR_BINS
    u, v = np.floor(positions + np.float32(0.5)).astype(np.int32)
    counts = np.bincount((u * height + v)[(u >= 0) & (u < width) & (v >= 0) & (v < height)])
    return int(counts @ counts)
