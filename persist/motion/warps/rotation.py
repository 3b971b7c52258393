"""The rotation warp: the camera turns at a constant angular velocity, with x right, y down and z forward."""

from collections.abc import Callable
from typing import Any

import numpy as np

_ONE = np.float32(1)
_HALF = np.float32(1 / 2)
_MINUS_SIXTH = np.float32(-1 / 6)
_MINUS_TWENTY_FOURTH = np.float32(-1 / 24)
_MIN_DEPTH = np.float32(1e-6)  # a ray that turns behind the camera lands far outside the image


def create_warp_function(fma: Callable[[Any, Any, Any], Any]) -> Callable[..., tuple[Any, Any]]:
    def warp_by_rotation(parameters: Any, x: Any, y: Any, time: Any) -> tuple[Any, Any]:
        """Rotates the ray (x, y, 1) by the rotation vector `parameters * time`, and projects it to z = 1.

        This is Rodrigues' formula to the fourth order, whose error at 0.5 rad is 0.0003 rad.
        """
        rx = parameters[0] * time
        ry = parameters[1] * time
        rz = parameters[2] * time
        squared_angle = fma(rx, rx, fma(ry, ry, rz * rz))
        sine_term = fma(squared_angle, _MINUS_SIXTH, _ONE)
        cosine_term = fma(squared_angle, _MINUS_TWENTY_FOURTH, _HALF)
        # The rotation vector's cross product with the ray, and then with that product.
        first_x = fma(-rz, y, ry)
        first_y = fma(rz, x, -rx)
        first_z = fma(rx, y, -ry * x)
        second_x = fma(ry, first_z, -rz * first_y)
        second_y = fma(rz, first_x, -rx * first_z)
        second_z = fma(rx, first_y, -ry * first_x)
        depth = fma(cosine_term, second_z, fma(sine_term, first_z, _ONE))
        inverse_depth = _ONE / (depth if depth > _MIN_DEPTH else _MIN_DEPTH)
        u = fma(cosine_term, second_x, fma(sine_term, first_x, x)) * inverse_depth
        v = fma(cosine_term, second_y, fma(sine_term, first_y, y)) * inverse_depth
        return u, v

    return warp_by_rotation
