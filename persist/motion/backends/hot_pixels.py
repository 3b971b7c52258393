"""Detects hot pixels, which fire without a stimulus. They are sharpest at rest, so they bias the score to zero motion.

A real edge also excites a pixel's neighbours. So a pixel is hot if its event count is several times that of
all its neighbours, apart from a few that are hot too. A moving dot leaves a short trail that looks the same, so
a larger cluster needs a higher count, and must be alone in a larger neighbourhood.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from persist.array_types import Array
from persist.errors import InputError

_COUNT_RATIO = 3
# A cluster of n pixels must be alone within n pixels, so that the end of a longer trail does not count as one.
_PAIR_SIZE = 2
_MIN_PAIR_COUNT = 6  # fewer events on one pixel may be chance
_CLUSTER_SIZE = 4
_MIN_CLUSTER_COUNT = 24


def parse_hot_pixels(hot_pixels: str | ArrayLike, width: int, height: int) -> Array | None:
    """Returns a flat int32 mask that is nonzero on hot pixels, or None if they are detected in each window."""
    if isinstance(hot_pixels, str):
        if hot_pixels not in ("filter", "keep"):
            raise InputError(f"hot_pixels must be filter, keep or a mask, not {hot_pixels!r}")
        return None if hot_pixels == "filter" else np.zeros(width * height, np.int32)
    try:
        mask = np.asarray(hot_pixels)
    except (ValueError, TypeError):
        mask = np.asarray(None)
    if mask.dtype != bool or mask.shape != (height, width):
        raise InputError(
            f"a hot_pixels mask must be bool of shape (height, width) = ({height}, {width}), "
            f"not {mask.dtype} of shape {mask.shape}"
        )
    return mask.astype(np.int32).ravel()


def is_hot_pixel(
    pixel_counts: Any, detects_hot_pixels: bool, pixel: int, y: int, width: int, height: int
) -> bool:
    """Both backends compile this.

    If `detects_hot_pixels`, then `pixel_counts` holds the window's event count at each pixel. Otherwise it is the mask.
    """
    count = pixel_counts[pixel]
    if not detects_hot_pixels:
        return bool(count != 0)
    if count < _MIN_PAIR_COUNT:
        return False
    x = pixel - y * width
    radius = _CLUSTER_SIZE if count >= _MIN_CLUSTER_COUNT else _PAIR_SIZE
    near_count = 0  # of the active pixels within _PAIR_SIZE, this one included
    active_count = 0
    for row in range(max(y - radius, 0), min(y + radius + 1, height)):
        for column in range(max(x - radius, 0), min(x + radius + 1, width)):
            if _COUNT_RATIO * (pixel_counts[row * width + column] + 1) > count:
                active_count += 1
                if max(abs(row - y), abs(column - x)) <= _PAIR_SIZE:
                    near_count += 1
        if near_count > _PAIR_SIZE and active_count > radius:
            return False
    return True
