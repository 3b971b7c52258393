"""The linear warp: (u, v) are the first two outputs of a 3x3 matrix applied to [x, y, dt]."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from persist.array_types import Array
from persist.data.matrices import get_bank_time_unit, validate_matrices
from persist.errors import InputError

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_RELATIVE_ERROR_BOUND = 1e-6  # well above the relative error of the warp in float32


class LinearParameters(NamedTuple):
    """The first two rows of a matrix, in float32."""

    u_per_x: Any
    u_per_y: Any
    u_per_dt: Any
    v_per_x: Any
    v_per_y: Any
    v_per_dt: Any


PARAMETER_COUNT = len(LinearParameters._fields)


def require_bank_in_seconds(bank: object) -> None:
    if (unit := get_bank_time_unit(bank)) not in (None, "s"):
        raise InputError(
            f"the bank is for times in {unit}, but scoring applies it to seconds, whatever the events' unit; "
            "make the bank with `persist bank make --time-unit s`"
        )


def encode_bank(bank: ArrayLike) -> Array:
    """Returns (M + 1, PARAMETER_COUNT) float32: the parameters of each matrix, then those of the identity."""
    require_bank_in_seconds(bank)
    matrices = np.concatenate([validate_matrices(bank, np.dtype(np.float64)), [np.eye(3)]])
    # A clipped coefficient still moves an event off the sensor, and unlike infinity its product with 0 is 0.
    rows: Array = matrices[:, :2].clip(-_FLOAT32_MAX, _FLOAT32_MAX)
    return rows.astype(np.float32, order="C").reshape(-1, PARAMETER_COUNT)


def load_parameters(table: Any, offset: int) -> LinearParameters:
    return LinearParameters(
        table[offset],
        table[offset + 1],
        table[offset + 2],
        table[offset + 3],
        table[offset + 4],
        table[offset + 5],
    )


def create_warp_function(fma: Callable[[Any, Any, Any], Any]) -> Callable[..., tuple[Any, Any]]:
    """Explicit fused multiply-adds make both processors round identically."""

    def warp_event(parameters: LinearParameters, x: Any, y: Any, dt: Any) -> tuple[Any, Any]:
        u = fma(parameters.u_per_dt, dt, fma(parameters.u_per_y, y, parameters.u_per_x * x))
        v = fma(parameters.v_per_dt, dt, fma(parameters.v_per_y, y, parameters.v_per_x * x))
        return u, v

    return warp_event


def find_source_rows(
    parameters: LinearParameters, width: int, height: int, span: Any, top: int, bottom: int, is_bilinear: bool
) -> tuple[int, int]:
    """Returns a half-open range of sensor rows that holds every event that can vote in rows [top, bottom).

    `span` is the window's largest dt.
    """
    v_per_x = np.float64(parameters.v_per_x)
    v_per_y = np.float64(parameters.v_per_y)
    time_shift = np.float64(parameters.v_per_dt) * span
    if v_per_y == 0:
        return 0, height
    error = _RELATIVE_ERROR_BOUND * (abs(v_per_x) * width + (abs(v_per_y) + 1) * height + abs(time_shift))
    margin = error + 0.5 * abs(v_per_x) + (0.5 if is_bilinear else 0.0)
    top_source = (top - 0.5 - margin - max(v_per_x * width, 0.0) - max(time_shift, 0.0)) / v_per_y + 0.5
    bottom_source = (bottom - 0.5 + margin - min(v_per_x * width, 0.0) - min(time_shift, 0.0)) / v_per_y + 0.5
    start = min(top_source, bottom_source)  # a negative v_per_y reverses their order
    stop = max(top_source, bottom_source) + 1
    return int(min(max(start, 0.0), float(height))), int(min(max(stop, 0.0), float(height)))
