"""The voting rules: which cells of an image a position (u, v) adds to. Both backends compile these functions.

Pixel centres lie on integers. An image is built one band at a time: the rows [top, bottom), with its cells
numbered from 0 in row-major order. Bounds are compared as floats, so NaN and huge values fall outside.
"""

from typing import Any, NamedTuple

import numpy as np

type Integer = int | np.int32  # loops over events vectorise better in 32 bits

INVALID_INDEX = -1
# A Python float literal would promote float32 arithmetic to float64.
ZERO = np.float32(0)
HALF = np.float32(0.5)
ONE = np.float32(1)


class Band(NamedTuple):
    """The rows [top, bottom) of an image."""

    width: Any
    top: Any
    bottom: Any


class BilinearVote(NamedTuple):
    """A vote for the 2x2 cells around a position. They may extend one cell beyond the band on any side."""

    overlaps_band: Any
    right_column: Any
    lower_row: Any  # relative to the band's top
    upper_left: Any  # each cell's share of the weight, in float32
    upper_right: Any
    lower_left: Any
    lower_right: Any


def get_cell_dtype(is_bilinear: bool) -> np.dtype[Any]:
    """A window has fewer than 2^31 events, so neither type overflows."""
    return np.dtype(np.float64 if is_bilinear else np.int32)


def find_nearest_row(y: Any) -> Any:
    """`y` must be on the sensor."""
    return np.int32(y + HALF)


def find_nearest_cell(u: Any, v: Any, width: Integer, top: Integer, bottom: Integer) -> Any:
    """Returns the cell's index within the band, or INVALID_INDEX."""
    u = u + HALF
    v = v + HALF
    is_inside = (u >= ZERO) & (u < np.float32(width)) & (v >= np.float32(top)) & (v < np.float32(bottom))
    return np.int32((np.int32(v) - top) * width + np.int32(u)) if is_inside else np.int32(INVALID_INDEX)


def compute_bilinear_vote(u: Any, v: Any, weight: Any, band: Band) -> BilinearVote:
    """The shares are zero if no cell is in the band."""
    u = u + ONE
    v = v + ONE
    overlaps_band = (
        (u >= ZERO)
        & (u < np.float32(band.width) + ONE)
        & (v >= np.float32(band.top))
        & (v < np.float32(band.bottom) + ONE)
    )
    u = u if overlaps_band else ZERO
    v = v if overlaps_band else ZERO
    weight = weight if overlaps_band else ZERO
    column = np.int32(u)
    row = np.int32(v)
    right = u - np.float32(column)
    lower = (v - np.float32(row)) * weight
    left = ONE - right
    upper = weight - lower
    return BilinearVote(
        overlaps_band,
        column,
        np.int32(row - band.top),
        upper * left,
        upper * right,
        lower * left,
        lower * right,
    )
