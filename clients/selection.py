"""The matrices that a consumer selects with `transforms`."""

import contextlib
import reprlib
from collections.abc import Sized
from typing import Any, NamedTuple

import numpy as np

from persist.array_types import Array
from persist.errors import InputError
from persist.limits import MAX_MATRICES, MAX_SELECTION

type Selection = slice | Array | None  # None selects every matrix

EMPTY_SELECTION = slice(0, 0, 1)


class EncodedSelection(NamedTuple):
    transforms: tuple[int, int, int] | None  # the message's field
    payload: Array | bytes


def parse_selection(transforms: Any) -> Selection:
    if transforms is None:
        return None
    if isinstance(transforms, range) and transforms.step > 0 and transforms:
        if transforms[0] >= 0 and transforms[-1] < MAX_MATRICES:
            return slice(transforms[0], transforms[-1] + 1, min(transforms.step, MAX_MATRICES))
    elif (
        isinstance(transforms, Sized)
        and getattr(transforms, "ndim", 1) == 1
        and len(transforms) <= MAX_SELECTION
    ):
        if not len(transforms):
            return EMPTY_SELECTION
        with contextlib.suppress(ValueError):
            indices = np.array(transforms)
            if (
                indices.ndim == 1
                and indices.dtype.kind in "iu"
                and 0 <= indices.min() <= indices.max() < MAX_MATRICES
            ):
                return indices.astype(np.intp)
    raise InputError(
        f"transforms must be a range, or a list of at most {MAX_SELECTION:,} matrix indices from 0 up, "
        f"not {reprlib.repr(transforms)}"
    )


def get_min_bank_size(selection: Selection) -> int:
    """Returns the size of the smallest bank that has every selected matrix."""
    if selection is None:
        return 0
    return int(selection.stop if isinstance(selection, slice) else selection.max() + 1)


def encode_selection(selection: Selection) -> EncodedSelection:
    if selection is None:
        return EncodedSelection(None, b"")
    if isinstance(selection, slice):
        return EncodedSelection((selection.start, selection.stop, selection.step), b"")
    return EncodedSelection(None, selection.astype("<u4"))
