"""Estimates a window's motion and its uncertainty, by maximizing a blurred image's contrast from coarse to fine."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from persist.array_types import Array
from persist.data.camera import Camera
from persist.motion import support
from persist.motion.backends.base import ScoringBackend
from persist.motion.backends.contrast import MARGIN_CELLS, MAX_SAMPLE_SIZE, ContrastOptions
from persist.motion.backends.cpu_contrast import CpuContrastBackend
from persist.motion.backends.task_pool import TaskPool
from persist.motion.geometry import Geometry
from persist.motion.objective import Level, Objective, get_cell_sizes, get_sample_threshold
from persist.motion.optimizer import Peak, find_peak
from persist.motion.warps.models import Model

_COARSE_TOLERANCE = 1.5  # in cells, like the next two
_FINE_TOLERANCE = 0.4
_GRID_STEP = 4
_GRID_RADIUS = 4  # in steps
_SCORE_MAP_RADIUS = 12  # in points
_MIN_SCORE_MAP_STEP_PX = 1.0


class Estimate(NamedTuple):
    """`values` and `uncertainty` are in the model's unit. They are meaningful only if `reason` is None."""

    values: Array
    uncertainty: float
    displacement_px: float  # across the window
    reason: str | None


class ScoreMap(NamedTuple):
    """Scores over the model's first two axes: `scores[row, column]` is that of `(x[column], y[row])`."""

    x: Array
    y: Array
    scores: Array


class Estimator:
    """Works on the window that `scoring_backend` holds, whose hot pixels are therefore already removed."""

    def __init__(
        self, model: Model, sensor: tuple[int, int], camera: Camera | None, scoring_backend: ScoringBackend
    ) -> None:
        self._geometry = Geometry(model, sensor, camera)
        self._scoring_backend = scoring_backend
        options = ContrastOptions(model.code, *sensor, self._geometry.ray_table)
        self._backend = scoring_backend.create_contrast_backend(options)
        self._renderer = CpuContrastBackend(options, scoring_backend.read_window, TaskPool())
        self._axes = np.eye(len(model.axis_names))
        self._rest = np.zeros(len(model.axis_names))
        self._grid = _create_grid(len(self._axes)) * get_cell_sizes(sensor)[0]

    def load_window(self) -> None:
        """Call this after the scoring backend has scored a new window. All but rendering need a time span."""
        self._event_count, hot_event_count, self._span = self._scoring_backend.get_counts()
        self._hot_fraction = hot_event_count / max(self._event_count + hot_event_count, 1)
        self.pixels_per_value = self._geometry.pixels_per_unit * self._span
        self._backend.load_window(self._event_count, self._span)
        self._objective = Objective(self._backend, self._geometry, self._event_count)

    def estimate_motion(self, prior: Array | None) -> Estimate:
        """Returns the estimate from the first starting point that leads to a supported one, or else the last."""
        estimate = Estimate(self._rest, math.inf, 0.0, support.TOO_FEW_EVENTS)
        if self._event_count >= support.MIN_EVENTS:
            for start in self._generate_starts(prior):
                estimate = self._refine_estimate(start, self._axes)
                if estimate.reason is None:
                    break
        return estimate

    def estimate_near(self, values: Array, is_free: Array) -> Estimate:
        """Returns the peak that is uphill of `values`, along the axes on which `is_free`."""
        if self._event_count < support.MIN_EVENTS:
            return Estimate(values, math.inf, 0.0, support.TOO_FEW_EVENTS)
        axes = self._axes[is_free]
        start = self._climb_levels(values * self.pixels_per_value, axes, self._objective.coarse_levels[-1:])
        return self._refine_estimate(start, axes)

    def compute_scores(self, values: Array) -> Array:
        """Returns the blurred image's mean square for each row of `values`."""
        return self._objective.compute_mean_squares(
            values * self.pixels_per_value, self._objective.fine_level
        )

    def compute_score_map(self, values: Array | None) -> ScoreMap:
        """The map is centred on rest and reaches past `values`. It shows the coarsest level."""
        displacement = self._rest if values is None else values * self.pixels_per_value
        step_px = max(1.5 * np.abs(displacement[:2]).max() / _SCORE_MAP_RADIUS, _MIN_SCORE_MAP_STEP_PX)
        axis = step_px * np.arange(-_SCORE_MAP_RADIUS, _SCORE_MAP_RADIUS + 1)
        points = np.tile(displacement, (len(axis), len(axis), 1))
        points[..., 0], points[..., 1] = np.meshgrid(axis, axis)
        level = self._objective.coarse_levels[0]
        scores = self._objective.compute_mean_squares(points.reshape(len(axis) ** 2, -1), level)
        x_scale, y_scale = self.pixels_per_value[:2]
        return ScoreMap(axis / x_scale, axis / y_scale, scores.reshape(len(axis), -1))

    def render_images(self, values: Array) -> list[Array]:
        """Returns the undistorted image at the window's middle for each row of `values`, in the sensor's shape."""
        border = MARGIN_CELLS + 1
        canvas = self._geometry.create_pixel_canvas(border)
        threshold = get_sample_threshold(MAX_SAMPLE_SIZE, self._event_count)
        self._renderer.load_window(self._event_count, self._span)
        candidates = values * self.pixels_per_value @ self._geometry.to_parameters
        images = [self._renderer.render_image(candidate, canvas, threshold) for candidate in candidates]
        return [image[border:-border, border:-border] for image in images]

    def _generate_starts(self, prior: Array | None) -> Iterator[Array]:
        """Yields displacements near a peak of the fine level, the cheapest first.

        The grid is scored even when there is a prior, so that a wrong prior cannot persist.
        """
        objective = self._objective
        levels = objective.coarse_levels
        is_prior_sharpest = False
        if prior is not None:
            prior = prior * self.pixels_per_value
            contrasts = objective.compute_contrasts(np.vstack([prior, self._grid]), objective.check_level)
            is_prior_sharpest = contrasts.argmax() == 0
            if is_prior_sharpest:
                yield prior
        contrasts = objective.compute_contrasts(self._grid, levels[0])
        best_index = contrasts.argmax()
        yield self._climb_levels(self._grid[best_index], self._axes, levels)
        if prior is not None and not is_prior_sharpest:
            yield prior
        # Where noise or a fine texture fills the sensor, its border can outweigh the scene at the coarsest level.
        corrected_index = (contrasts + objective.compute_border_losses(self._grid, levels[0])).argmax()
        if corrected_index != best_index:
            yield self._climb_levels(self._grid[corrected_index], self._axes, levels)

    def _climb_levels(self, displacement: Array, axes: Array, levels: list[Level]) -> Array:
        for level in levels:
            displacement, _ = self._find_peak(displacement, axes, level, _COARSE_TOLERANCE)
        return displacement

    def _find_peak(self, start: Array, axes: Array, level: Level, tolerance: float) -> tuple[Array, Peak]:
        """Returns the peak's displacement, and the peak in cells along `axes` from `start`."""
        basis = axes * level.cell_px

        def evaluate(points: Array) -> Array:
            return self._objective.compute_contrasts(start + points @ basis, level)

        peak = find_peak(evaluate, self._rest[: len(axes)], tolerance)
        return start + peak.position @ basis, peak

    def _refine_estimate(self, start: Array, axes: Array) -> Estimate:
        objective = self._objective
        displacement, peak = self._find_peak(start, axes, objective.fine_level, _FINE_TOLERANCE)
        values = displacement / self.pixels_per_value
        displacement_px = math.hypot(*displacement.tolist())
        reason = support.check_curvature(objective, displacement_px, peak)
        reason = reason or support.check_mirror_images(objective, displacement, axes, peak)
        if reason:
            return Estimate(values, math.inf, displacement_px, reason)
        variances_px = (
            support.compute_error_variances(objective, displacement, axes, peak, self._hot_fraction) @ axes
        )
        if support.COVERAGE_FACTOR * math.sqrt(variances_px.sum()) > support.MAX_ERROR_PX:
            reason = support.TOO_UNCERTAIN
        uncertainty = support.COVERAGE_FACTOR * math.sqrt(variances_px @ self.pixels_per_value**-2)
        return Estimate(values, uncertainty, displacement_px, reason)


def _create_grid(dimensions: int) -> Array:
    """Returns the starting points in cells, rest first: a disc on the first two axes, and a line on the third."""
    steps = sorted(range(-_GRID_RADIUS, _GRID_RADIUS + 1), key=abs)
    points = [(x, y, 0) for x, y in itertools.product(steps, steps) if math.hypot(x, y) < _GRID_RADIUS + 0.5]
    if dimensions == 3:
        points += [(0, 0, z) for z in steps[1:]]
    return _GRID_STEP * np.array(points, np.float64)[:, :dimensions]
