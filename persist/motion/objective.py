"""The function that the estimator maximizes: a window's contrast as a function of its displacement.

The contrast is a sum over all pairs of events of a Gaussian kernel of their distance after the warp. That view
gives the corrections here, and the noise model in `support`.
"""

import math
from typing import NamedTuple

import numpy as np

from persist.array_types import Array
from persist.motion.backends.contrast import (
    BORDER_PX,
    HASH_RANGE,
    MAX_SAMPLE_SIZE,
    Canvas,
    ContrastBackend,
    PixelCounts,
)
from persist.motion.geometry import Geometry
from persist.motion.warps.models import MAX_PARAMETERS

# In squared cells: each of a pair's events has 1 from the blur, and 1/6 from its vote.
KERNEL_VARIANCE = 7 / 3
KERNEL_PEAK = 1 / (2 * math.pi * KERNEL_VARIANCE)

# Bilinear votes are sharpest on a cell's centre. If cells were pixels, every event would be there at rest, and
# rest would win. With this size the pixels fall evenly on all parts of a cell.
_MIN_CELL_PX = 1.0472
_MAX_COARSE_CELLS = 90  # along the sensor's longer side
_MIN_LARGE_SENSOR_SIDE = 600
_SPARSE_PIXELS_PER_EVENT = 25
_MIN_LEVEL_SAMPLE_SIZE = 5000
_SMALL_SAMPLE_SIZE = 2000  # for the gradient's covariance, and for checking a prior
_COARSE_EVENTS_PER_CELL = 1.5
_FINE_EVENTS_PER_CELL = 6
_PADDING_PER_DISPLACEMENT = 0.75  # events move by half the displacement, or more far from the optical axis
_MOMENT_INDICES = np.array([[0, 1, 3], [1, 2, 4], [3, 4, 5]])
_BORDER_WIDTH = math.sqrt(2 * KERNEL_VARIANCE / math.pi)  # in cells: the kernel's mean absolute distance


class Level(NamedTuple):
    """One resolution of the search."""

    cell_px: float
    threshold: int  # selects its sample of the events

    @property
    def sampled_fraction(self) -> float:
        return self.threshold / HASH_RANGE


class _MissingPairs(NamedTuple):
    pair_count: float
    mean_squared_lag: float  # in squared spans


def get_cell_sizes(sensor: tuple[int, int]) -> list[float]:
    """Returns the levels' cell sizes in pixels, coarsest first. There are at least two."""
    level_count = 1 + max(math.ceil(math.log2(max(sensor) / _MAX_COARSE_CELLS)), 1)
    return [_MIN_CELL_PX * 2**level for level in reversed(range(level_count))]


def _select_cell_sizes(sensor: tuple[int, int], event_count: int) -> list[float]:
    """A sparse window on a large sensor omits the finest level, where blurring empty cells takes most of the time."""
    is_sparse = math.prod(sensor) > _SPARSE_PIXELS_PER_EVENT * event_count
    cell_sizes_px = get_cell_sizes(sensor)
    return cell_sizes_px[:-1] if is_sparse and max(sensor) >= _MIN_LARGE_SENSOR_SIDE else cell_sizes_px


def _estimate_border_density(border_fraction: float, sensor: tuple[int, int]) -> float:
    """Returns 1 if events are as dense at two of the sensor's four sides as they are on average, or denser."""
    inner_pixel_count = math.prod(max(side - 2 * BORDER_PX, 0) for side in sensor)
    return min(2 * border_fraction / (1 - inner_pixel_count / math.prod(sensor)), 1.0)


def get_sample_threshold(sample_size: float, event_count: int) -> int:
    sample_size = min(sample_size, MAX_SAMPLE_SIZE)
    return min(math.ceil(HASH_RANGE * sample_size / max(event_count, 1)), HASH_RANGE)


def _estimate_missing_pairs(pairs: PixelCounts, event_count: int) -> _MissingPairs:
    """A pixel does not fire twice in quick succession, so pairs within a pixel are rarer than between neighbours.

    That makes the image at rest smoother than chance, and in a short window any smear would beat it. The missing
    pairs are taken to be those with the shortest lags. The correction fades out as the window grows and pixels
    fire again, since the plain contrast is accurate there.
    """
    expected_count = max(pairs.right, pairs.below, pairs.right + pairs.below - pairs.diagonal / 2)
    missing_count = expected_count - max(pairs.same - event_count, 0)
    if missing_count <= 0:
        return _MissingPairs(0.0, 0.0)
    missing_fraction = missing_count / expected_count
    max_lag = 1 - math.sqrt(1 - missing_fraction)  # the lag between random events has the density 2 (1 - lag)
    mean_squared_lag = (2 * max_lag**3 / 3 - max_lag**4 / 2) / missing_fraction
    return _MissingPairs(missing_count * missing_fraction**2, mean_squared_lag)


class Objective:
    """The contrast of the window that `backend` has loaded. Displacements are (M, axes), in pixels."""

    def __init__(self, backend: ContrastBackend, geometry: Geometry, event_count: int) -> None:
        self._backend = backend
        self._geometry = geometry
        self._event_count = event_count
        pixel_counts = backend.count_pixels()
        self._missing_pairs = _estimate_missing_pairs(pixel_counts, event_count)
        *coarse_sizes_px, fine_size_px = _select_cell_sizes(geometry.sensor, event_count)
        self.coarse_levels = [self._create_level(size, _COARSE_EVENTS_PER_CELL) for size in coarse_sizes_px]
        self.fine_level = self._create_level(fine_size_px, _FINE_EVENTS_PER_CELL)
        self.check_level = Level(coarse_sizes_px[0], get_sample_threshold(_SMALL_SAMPLE_SIZE, event_count))
        # About the fraction of the contrast that lies within a cell of the border.
        border_density = _estimate_border_density(pixel_counts.border / max(event_count, 1), geometry.sensor)
        self.border_share = border_density * fine_size_px / min(geometry.sensor)

    def _create_level(self, cell_px: float, events_per_cell: float) -> Level:
        sample_size = max(
            events_per_cell * math.prod(self._geometry.sensor) / cell_px**2, _MIN_LEVEL_SAMPLE_SIZE
        )
        return Level(cell_px, get_sample_threshold(sample_size, self._event_count))

    def compute_contrasts(self, displacements: Array, level: Level) -> Array:
        """Includes what the missing pairs would have added."""
        candidates = displacements @ self._geometry.to_parameters
        canvas = self._create_canvas(displacements, level)
        contrasts = self._backend.compute_contrasts(candidates, canvas, level.threshold)
        missing_count, mean_squared_lag = self._missing_pairs
        if missing_count:
            decay = mean_squared_lag / (KERNEL_VARIANCE * level.cell_px**2)
            peak = KERNEL_PEAK * missing_count * level.sampled_fraction**2
            contrasts += peak / np.sqrt(1 + decay * np.vecdot(displacements, displacements))
        return contrasts

    def compute_mean_squares(self, displacements: Array, level: Level) -> Array:
        """Returns the contrasts for each pixel of the sensor, as if no event were left out of the sample."""
        scale = 1 / (level.sampled_fraction * level.cell_px) ** 2 / math.prod(self._geometry.sensor)
        return self.compute_contrasts(displacements, level) * scale

    def compute_border_losses(self, displacements: Array, level: Level) -> Array:
        """Returns the contrast that uniform events would lose, because motion blurs the sensor's border."""
        extent = self._geometry.extent_px / level.cell_px
        uniform_contrast = (self._event_count * level.sampled_fraction) ** 2 / extent.prod()
        shifts = np.abs(displacements[:, :2]) / level.cell_px
        losses: Array = (
            uniform_contrast * (np.hypot(_BORDER_WIDTH, shifts / 3) - _BORDER_WIDTH).sum(1) / extent.mean()
        )
        return losses

    def compute_gradient_covariance(self, displacement: Array, axes: Array) -> Array:
        """Returns the covariance of the fine level's gradient along `axes`, per cell, over independent events."""
        level = self.fine_level
        axis_count = len(axes)
        displacements = np.repeat([displacement], MAX_PARAMETERS + 1, axis=0)
        displacements[1 : 1 + axis_count] += axes * level.cell_px
        gradient_threshold = self.check_level.threshold
        moments = self._backend.compute_gradient_moments(
            displacements @ self._geometry.to_parameters,
            self._create_canvas(displacements, level),
            level.threshold,
            gradient_threshold,
        )
        covariance: Array = moments[_MOMENT_INDICES[:axis_count, :axis_count]]
        return covariance * (level.threshold / gradient_threshold)

    def _create_canvas(self, displacements: Array, level: Level) -> Canvas:
        padding_px = _PADDING_PER_DISPLACEMENT * float(np.abs(displacements).max())
        return self._geometry.create_canvas(level.cell_px, padding_px)
