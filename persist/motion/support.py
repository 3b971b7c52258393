"""Tests whether the events support a peak of the contrast, and bounds its error.

Noise has peaks too, and so has a scene along its parallel edges. The thresholds were set on generated scenes
and on short windows of real recordings. Lengths are in cells of the fine level unless their names say px.
"""

import math

import numpy as np

from persist.array_types import Array
from persist.motion.objective import KERNEL_PEAK, KERNEL_VARIANCE, Objective
from persist.motion.optimizer import Peak

MAX_ERROR_PX = 1.5  # across the window. An estimate whose uncertainty is larger is withheld
MIN_EVENTS = 32

TOO_FEW_EVENTS = "too few events"
NO_PEAK = "no motion stands out from noise"
ONE_DIRECTION = "the scene does not constrain every direction"
AMBIGUOUS = "the opposite motion fits as well"
TOO_UNCERTAIN = f"uncertain by over {MAX_ERROR_PX:g} px across the window"

COVERAGE_FACTOR = 2.0  # this many standard errors hold the error about 95 times in 100

_CURVATURE_NOISE = (
    0.1  # the curvature's standard deviation from chance pairs, over sqrt(KERNEL_PEAK * contrast)
)
_MIN_SIGNIFICANCE_AT_REST = 3.5  # in those standard deviations
_MIN_SIGNIFICANCE = 8.0  # far from rest, where the search has had many more chances to find noise
_SIGNIFICANCE_PER_PX = 1.0
_BORDER_CURVATURE = 0.09  # what the sensor's border alone gives, over the contrast within a cell of it
_MAX_BORDER_SLOPE = 1 / 3  # in the same unit: the slope that it gives far from rest
_MIN_BORDER_RATIO = 5.0
_PEAK_WIDTH_SQUARED = 6 * KERNEL_VARIANCE  # a pair's mean squared lag is 1/6
_MIN_MIRRORED_PX = 0.7
_MIN_MIRROR_DROP = 0.5  # of the drop that the peak's curvature predicts
_MIN_GRADIENT_VARIANCE = 0.002  # a few pairs can be aligned exactly, and then show no gradient
_SYSTEMATIC_ERROR_PX = 0.05  # on each axis: the part that does not average out over events
_SUBPIXEL_ERROR_PX = 0.15  # more of that, while few events cross from one pixel to the next
_HOT_FILTER_ERROR_PX = 0.7  # and more, times the fraction of hot events: the filter also takes slow dots
_SUBPIXEL_RANGE_PX = 2.0


def check_curvature(objective: Objective, displacement_px: float, peak: Peak) -> str | None:
    """Returns why the peak's flattest direction could be that of noise or of the sensor's border, or None."""
    significance = min(_MIN_SIGNIFICANCE_AT_REST + _SIGNIFICANCE_PER_PX * displacement_px, _MIN_SIGNIFICANCE)
    noise = _CURVATURE_NOISE * math.sqrt(KERNEL_PEAK * max(peak.value, 0.0))
    border = _BORDER_CURVATURE * peak.value * objective.border_share
    threshold = max(significance * noise, _MIN_BORDER_RATIO * border)
    if peak.curvatures[-1] <= threshold:
        return NO_PEAK
    if peak.curvatures[0] <= threshold:
        return ONE_DIRECTION
    return None if peak.has_converged else NO_PEAK


def check_mirror_images(objective: Objective, displacement: Array, axes: Array, peak: Peak) -> str | None:
    """Whatever does not depend on the order of the events scores a motion and its reverse alike.

    So the contrast must drop if the motion is reversed along any of the peak's principal directions.
    """
    directions = peak.directions.T @ axes
    components_px = directions @ displacement
    is_tested = np.abs(components_px) > _MIN_MIRRORED_PX
    if not is_tested.any():
        return None
    mirrored = displacement - 2 * (directions * components_px[:, np.newaxis])[is_tested]
    drops = peak.value - objective.compute_contrasts(mirrored, objective.fine_level)
    squared_distances = (2 / objective.fine_level.cell_px * components_px[is_tested]) ** 2
    depths = 1 - 1 / np.sqrt(1 + squared_distances / _PEAK_WIDTH_SQUARED)
    expected_drops = _PEAK_WIDTH_SQUARED * peak.curvatures[is_tested] * depths
    return None if (drops >= _MIN_MIRROR_DROP * expected_drops).all() else AMBIGUOUS


def compute_error_variances(
    objective: Objective, displacement: Array, axes: Array, peak: Peak, hot_fraction: float
) -> Array:
    """Returns the variance along each of `axes`, in squared pixels.

    This is the sandwich estimator: the gradient's covariance, divided on both sides by the peak's curvature.
    The sensor's border, which is sharpest at rest, adds a bias.
    """
    inverse_curvature = peak.directions / peak.curvatures @ peak.directions.T
    covariance = objective.compute_gradient_covariance(displacement, axes)
    covariance.flat[:: len(axes) + 1] += _MIN_GRADIENT_VARIANCE
    variances: Array = np.vecdot(inverse_curvature @ covariance, inverse_curvature)
    border_slopes = (
        np.tanh(axes @ displacement / objective.fine_level.cell_px * (_BORDER_CURVATURE / _MAX_BORDER_SLOPE))
        * _MAX_BORDER_SLOPE
    )
    border_biases = inverse_curvature @ border_slopes * (peak.value * objective.border_share)
    variances += (border_biases / COVERAGE_FACTOR) ** 2
    subpixel_variance = _SUBPIXEL_ERROR_PX**2 + (_HOT_FILTER_ERROR_PX * hot_fraction) ** 2
    subpixel_variance /= 1 + float(displacement @ displacement) / _SUBPIXEL_RANGE_PX**2
    return variances * objective.fine_level.cell_px**2 + (_SYSTEMATIC_ERROR_PX**2 + subpixel_variance)
