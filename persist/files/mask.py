"""Reads a mask of hot pixels."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from persist.array_types import Array
from persist.data.column_names import get_role
from persist.files.errors import make_file_error
from persist.files.npy_array import REAL_KINDS, NpyArray
from persist.files.table_file import open_table
from persist.files.text.table import TextTable

_FORMAT_HINT = "list one pixel a row as x,y, or give an image of 0 and 1 with shape (height, width)"


@dataclass(frozen=True, eq=False)
class Mask:
    path: Path
    hot: Array  # a bool image, or (K, 2) integers: x and y

    @property
    def sensor(self) -> tuple[int, int] | None:
        """The width and height of an image, or None for a list of pixels."""
        return (self.hot.shape[1], self.hot.shape[0]) if self.hot.dtype == bool else None

    def image(self, sensor: tuple[int, int]) -> NDArray[np.bool_]:
        """Returns a (height, width) array that is True at the hot pixels."""
        width, height = sensor
        if self.sensor == sensor:
            return self.hot.copy()
        if self.sensor:
            message = f"is not an image of the {width}x{height} sensor; give it shape {(height, width)}"
            raise make_file_error(self.path, message)
        is_outside = (self.hot >= sensor).any(axis=1)
        if is_outside.any():
            x, y = self.hot[is_outside.argmax()]
            message = f"pixel {x},{y} is off the {width}x{height} sensor; list x, then y, or give --sensor"
            raise make_file_error(self.path, message)
        image = np.zeros((height, width), bool)
        image[self.hot[:, 1], self.hot[:, 0]] = True
        return image


def read_mask(path: Path) -> Mask:
    """Reads a list of pixels or an image, from .npy or text."""
    with open_table(path) as table:
        values = _read_npy_mask(table) if isinstance(table, NpyArray) else _read_text_mask(table)
    if values.dtype == bool:
        return Mask(path, values)
    if values.shape[1] != 2:
        if not np.isin(values, (0, 1, 255)).all():
            message = (
                f"is not a mask, with shape {values.shape} and other values than 0 and 1; {_FORMAT_HINT}"
            )
            raise make_file_error(path, message)
        return Mask(path, values.astype(bool))
    is_valid = (values >= 0) & (values < 2**31) & (values == np.floor(values))
    if not is_valid.all():
        message = f"{values[~is_valid][0]:g} is not a pixel's coordinate; use whole numbers from 0 up"
        raise make_file_error(path, message)
    return Mask(path, values.astype(np.int64))


def _read_npy_mask(array: NpyArray) -> Array:
    if array.shape == (0,):  # np.array([])
        return np.empty((0, 2))
    if len(array.shape) != 2 or array.dtype.kind not in REAL_KINDS:
        message = f"is not a mask, with shape {array.shape} and type {array.dtype}; {_FORMAT_HINT}"
        raise make_file_error(array.path, message)
    return array.read_all()


def _read_text_mask(table: TextTable) -> Array:
    if not table.column_count and table.header_roles:
        return np.empty((0, 2))
    if not table.column_count:
        message = "is not a mask, since it is empty; to drop nothing, use --hot-pixels keep"
        raise make_file_error(table.path, message)
    roles = [get_role(name) for name in table.names or []]
    if len(roles) == table.column_count and roles.count("x") == roles.count("y") == 1:
        column_indices = [roles.index("x"), roles.index("y")]
    else:
        column_indices = list(range(table.column_count))
    parts = (table.parse_floats(chunk, column_indices) for chunk in table.read_chunks())
    return np.concatenate([np.column_stack(list(columns.values())) for columns in parts])
