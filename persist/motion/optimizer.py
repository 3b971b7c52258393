"""Maximizes a function of one to three variables by Newton's method in a trust region.

The derivatives are finite differences, so each iteration evaluates one batch of points. The unit of length is
such that the function's peak is a few units wide.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from persist.array_types import Array

_DIFFERENCE_STEP = 0.75
_INITIAL_RADIUS = 3.0
_MAX_ITERATIONS = 10


class Peak(NamedTuple):
    position: Array
    value: float  # at `position`, according to the last quadratic model
    curvatures: Array  # the eigenvalues of the negated Hessian, ascending. All are positive at a maximum
    directions: Array  # its eigenvectors, as columns
    has_converged: bool


class _Stencil(NamedTuple):
    offsets: Array  # (points, dimensions). The first is zero
    to_gradient: Array  # these multiply the values at the points
    to_curvature: Array


@functools.cache
def _create_stencil(dimensions: int) -> _Stencil:
    axes = np.eye(dimensions)
    pairs = list(itertools.combinations(range(dimensions), 2))
    diagonals = [axes[first] - axes[second] for first, second in pairs]
    offsets = _DIFFERENCE_STEP * np.array([np.zeros(dimensions), *axes, *-axes, *diagonals])
    products = (offsets[:, :, np.newaxis] * offsets[:, np.newaxis]).reshape(len(offsets), -1)
    # The minimum-norm fit of a quadratic shares each cross term equally, so its Hessian is symmetric.
    fit = np.linalg.pinv(np.column_stack([np.ones(len(offsets)), offsets, products / 2]))
    to_curvature = -fit[1 + dimensions :].reshape(dimensions, dimensions, -1)
    return _Stencil(offsets, fit[1 : 1 + dimensions], to_curvature)


def find_peak(evaluate: Callable[[Array], Array], start: Array, tolerance: float) -> Peak:
    """`evaluate` maps (M, dimensions) points to M values. It ends after a step shorter than `tolerance`."""
    stencil = _create_stencil(len(start))
    position = best_position = start
    best_value = -math.inf
    radius = _INITIAL_RADIUS
    step_length = 0.0
    for _ in range(_MAX_ITERATIONS):
        values = evaluate(position + stencil.offsets)
        value = float(values[0])
        if value < best_value and step_length > _DIFFERENCE_STEP:  # the last step overshot
            radius = step_length = step_length / 2
            position = (position + best_position) / 2
            continue
        best_position = position
        best_value = value
        curvatures, directions = np.linalg.eigh(stencil.to_curvature @ values)
        slopes = stencil.to_gradient @ values @ directions
        # Raising the curvatures to this minimum keeps the step uphill and within the radius.
        min_curvature = math.hypot(*slopes.tolist()) / radius or 1.0
        step = slopes / np.maximum(curvatures, min_curvature)
        step_length = math.hypot(*step.tolist())
        position = position + directions @ step
        if step_length < tolerance:
            return Peak(position, value + float(slopes @ step) / 2, curvatures, directions, True)
    return Peak(best_position, best_value, curvatures, directions, False)
