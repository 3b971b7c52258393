"""The estimator's objective, and the arithmetic of it that both backends compile.

Events are undistorted, warped to the window's middle, and voted bilinearly onto a canvas. The contrast is the
sum of squares of that image after a blur with a standard deviation of one cell. Votes are integers, so an image
does not depend on the order of the events.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from persist.array_types import Array
from persist.motion.backends.voting import HALF, ONE, ZERO

SUBCELLS = 16  # positions are rounded to this fraction of a cell; a power of two
VOTE_WEIGHT = SUBCELLS * SUBCELLS  # the sum of one event's four shares
MAX_SAMPLE_SIZE = 1 << 22  # so many votes in one cell fit int32, with a factor of two to spare
MARGIN_CELLS = 4  # no vote lands this close to the canvas's border, so no filter needs a bounds check
BLUR_RADIUS = 2
BORDER_PX = 8
HASH_RANGE = 1 << 16
MOMENT_COUNT = 6  # the upper triangle of a symmetric 3x3 matrix

CONTRAST_SCALE = 1 / (VOTE_WEIGHT * 256) ** 2  # `blur_values` has a gain of 16 along each axis
_GRADIENT_RESOLUTION = 16  # gradients are rounded to this fraction of a share, so that their sums are exact
GRADIENT_MOMENT_SCALE = 1 / (VOTE_WEIGHT * _GRADIENT_RESOLUTION) ** 2

# (1 - (r / radius)^2)^3 approximates the blur convolved with itself, at a position between cells.
_KERNEL_RADIUS = 4.4
_KERNEL_CURVATURE = np.float32(1 / _KERNEL_RADIUS**2)
_KERNEL_AREA = (32 / 35 * _KERNEL_RADIUS) ** 2
_GRADIENT_FACTOR = np.float32(2 * 6 / _KERNEL_RADIUS**2 / _KERNEL_AREA * _GRADIENT_RESOLUTION / SUBCELLS)
_CELLS_PER_SUBCELL = np.float32(1 / SUBCELLS)
_TIME_HASH_STEPS = np.float32(1 << 20)
_FOUR = np.float32(4)
_SIX = np.float32(6)

type Fma = Callable[[Any, Any, Any], Any]


class Canvas(NamedTuple):
    """An image of `width` x `height` cells. A position (u, v) is at `scale * position + offset`, in subcells."""

    u_scale: Any
    v_scale: Any
    u_offset: Any
    v_offset: Any
    width: Any
    height: Any


class ContrastOptions(NamedTuple):
    model_code: int
    width: int  # of the sensor
    height: int
    # float32 (height + 2, width + 2, 2): the ray of each pixel from (-1, -1) on. None leaves events in pixels.
    ray_table: Array | None


class PixelCounts(NamedTuple):
    """The first four are sums of the product of two events' weights, over ordered pairs with that pixel offset."""

    same: float  # includes each event paired with itself
    right: float
    below: float
    diagonal: float  # the sum of both downward diagonals
    border: float  # the number of events within BORDER_PX of the sensor's border


class ContrastBackend(Protocol):
    """Evaluates the window that its scoring backend holds.

    `candidates` is (M, MAX_PARAMETERS), in the warp's units for the window's span. A sample is the events whose
    `hash_event` is below a threshold, so both backends draw the same one.
    """

    def load_window(self, event_count: int, span: float) -> None:
        """Call this after the scoring backend has scored a new window."""

    def count_pixels(self) -> PixelCounts:
        """Counts on the sensor's own pixels, before undistortion."""

    def compute_contrasts(self, candidates: Array, canvas: Canvas, threshold: int) -> Array:
        """Returns (M,) float64, in squared events."""

    def compute_gradient_moments(
        self, candidates: Array, canvas: Canvas, threshold: int, gradient_threshold: int
    ) -> Array:
        """Returns (MOMENT_COUNT,): the sum of g g^T over the sample of `gradient_threshold`.

        g[k] is the first-order change in the contrast if one event alone moves from candidate 0 to k + 1.
        """


class Vote(NamedTuple):
    """A position in the 2x2 cells from `cell` on. `right` and `lower` are in subcells."""

    is_inside: Any
    cell: Any
    right: Any
    lower: Any


def hash_event(x: Any, y: Any, time: Any) -> Any:
    """Returns a pseudo-random integer below HASH_RANGE."""
    key = (
        np.int32(x) * np.int64(7_919) + np.int32(y) * np.int64(1_299_709) + np.int32(time * _TIME_HASH_STEPS)
    )
    mixed = (key * np.int64(0x2C1B3C6D)) & np.int64(0xFFFFFFFF)
    mixed = (mixed ^ (mixed >> 15)) * np.int64(0x297A2D39)
    return (mixed >> 16) & (HASH_RANGE - 1)


def create_time_function(fma: Fma) -> Callable[..., Any]:
    def normalize_time(dt: Any, inverse_span: Any) -> Any:
        """Returns -0.5 for the window's earliest event, and 0.5 for its latest."""
        return fma(dt, inverse_span, -HALF)

    return normalize_time


def create_ray_function(fma: Fma) -> Callable[..., Any]:
    def interpolate_ray(ray_table: Any, table_width: int, x: Any, y: Any, axis: int) -> Any:
        """Returns one coordinate of the ray of (x, y), which is on the sensor. `ray_table` is flat."""
        column = np.int32(x + ONE)
        row = np.int32(y + ONE)
        right = x + ONE - np.float32(column)
        lower = y + ONE - np.float32(row)
        upper_index = np.uint32(2 * (row * table_width + column) + axis)
        lower_index = np.uint32(upper_index + 2 * table_width)
        upper_left = ray_table[upper_index]
        lower_left = ray_table[lower_index]
        upper_ray = fma(ray_table[np.uint32(upper_index + 2)] - upper_left, right, upper_left)
        lower_ray = fma(ray_table[np.uint32(lower_index + 2)] - lower_left, right, lower_left)
        return fma(lower_ray - upper_ray, lower, upper_ray)

    return interpolate_ray


def create_vote_function(fma: Fma) -> Callable[..., Vote]:
    def locate_vote(u: Any, v: Any, canvas: Canvas) -> Vote:
        """A position that is NaN or outside the canvas gets cell 0."""
        u = fma(u, canvas.u_scale, canvas.u_offset) + HALF
        v = fma(v, canvas.v_scale, canvas.v_offset) + HALF
        low = np.float32(SUBCELLS * MARGIN_CELLS)
        is_inside = (
            (u >= low)
            & (u < np.float32(SUBCELLS * (canvas.width - MARGIN_CELLS - 1)))
            & (v >= low)
            & (v < np.float32(SUBCELLS * (canvas.height - MARGIN_CELLS - 1)))
        )
        u = u if is_inside else ZERO
        v = v if is_inside else ZERO
        # An integer shift would be done in 64 bits, which halves the width of a vector.
        cell = np.int32(np.int32(v * _CELLS_PER_SUBCELL) * canvas.width + np.int32(u * _CELLS_PER_SUBCELL))
        return Vote(
            is_inside, cell, np.int32(np.int32(u) & (SUBCELLS - 1)), np.int32(np.int32(v) & (SUBCELLS - 1))
        )

    return locate_vote


def split_vote(vote: Vote, weight: Any) -> tuple[Any, Any, Any, Any]:
    """Returns the int32 shares of the upper left, upper right, lower left and lower right cells."""
    lower = np.int32(vote.lower * weight)
    upper = np.int32(SUBCELLS * weight - lower)
    upper_right = np.int32(upper * vote.right)
    lower_right = np.int32(lower * vote.right)
    upper_left = np.int32(SUBCELLS * upper - upper_right)
    lower_left = np.int32(SUBCELLS * lower - lower_right)
    return upper_left, upper_right, lower_left, lower_right


def get_pixel_image_shape(width: int, height: int) -> tuple[int, int]:
    """Returns (height, width) of the image for `find_pixel_cell`, which has an empty last row and column."""
    return height + 1, width + 1


def find_pixel_cell(x: Any, y: Any, image_width: int) -> Any:
    """(x, y) must be on the sensor."""
    return np.int32(y + HALF) * image_width + np.int32(x + HALF)


def is_near_border(x: Any, y: Any, image_width: int, image_height: int) -> Any:
    """The sizes are those of `get_pixel_image_shape`."""
    distance = min(
        min(x + ONE, y + ONE), min(np.float32(image_width - 1) - x, np.float32(image_height - 1) - y)
    )
    return distance <= np.float32(BORDER_PX)


def count_partners(cells: Any, cell: Any, image_width: int) -> tuple[Any, Any, Any, Any]:
    """Returns the first four fields of PixelCounts for one event of weight 1."""
    below = cell + image_width
    diagonal = np.float64(cells[below - 1]) + np.float64(cells[below + 1])
    return np.float64(cells[cell]), np.float64(cells[cell + 1]), np.float64(cells[below]), diagonal


def create_blur_function(fma: Fma) -> Callable[..., Any]:
    def blur_values(a: Any, b: Any, c: Any, d: Any, e: Any) -> Any:
        """The binomial filter, whose variance is 1."""
        outer = np.float32(a) + np.float32(e)
        inner = np.float32(b) + np.float32(d)
        return fma(_SIX, np.float32(c), fma(_FOUR, inner, outer))

    return blur_values


def compute_position_gradient(cells: Any, vote: Vote, width: int) -> tuple[Any, Any]:
    """Returns the derivatives of the contrast by one event's position in subcells, scaled for `round_gradient`."""
    u_gradient = v_gradient = ZERO
    for row in range(2 * MARGIN_CELLS):
        v_distance = np.float32(row + 1 - MARGIN_CELLS) - np.float32(vote.lower) * _CELLS_PER_SUBCELL
        v_base = ONE - v_distance * v_distance * _KERNEL_CURVATURE
        row_start = vote.cell + (row + 1 - MARGIN_CELLS) * width + 1 - MARGIN_CELLS
        row_value = row_slope = ZERO
        for column in range(2 * MARGIN_CELLS):
            u_distance = np.float32(column + 1 - MARGIN_CELLS) - np.float32(vote.right) * _CELLS_PER_SUBCELL
            u_base = ONE - u_distance * u_distance * _KERNEL_CURVATURE
            value = np.float32(cells[np.uint32(row_start + column)]) * (u_base * u_base)
            row_value += value * u_base
            row_slope += value * u_distance
        u_gradient += row_slope * v_base * v_base * v_base
        v_gradient += row_value * v_base * v_base * v_distance
    return u_gradient * _GRADIENT_FACTOR, v_gradient * _GRADIENT_FACTOR


def round_gradient(gradient: tuple[Any, Any], u_shift: Any, v_shift: Any, canvas: Canvas) -> Any:
    """Returns the change in contrast for a shift of the position, as a whole float64."""
    change = gradient[0] * u_shift * canvas.u_scale + gradient[1] * v_shift * canvas.v_scale
    return np.float64(np.int64(change + (HALF if change > ZERO else -HALF)))
