"""The scale of a result's images, which the plots, the video and the live page share."""

import numpy as np

from persist.array_types import Array

_SATURATION_QUANTILE = 0.95  # not the maximum, or a few very active pixels would make the rest faint


def compute_full_scale(image: Array) -> float:
    """Returns the absolute count that is drawn darkest."""
    counts = np.abs(image[image != 0])
    return max(float(np.quantile(counts, _SATURATION_QUANTILE)), 1.0) if counts.size else 1.0
