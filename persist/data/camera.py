"""A pinhole camera with lens distortion, in OpenCV's conventions: x right, y down, pixel centres on integers."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.polynomial import polyder, polyval
from numpy.typing import ArrayLike

from persist.array_types import Array
from persist.errors import InputError
from persist.validation import require_one_of

RADIAL_TANGENTIAL = "radial-tangential"
EQUIDISTANT = "equidistant"
_COEFFICIENT_COUNTS = {RADIAL_TANGENTIAL: (0, 4, 5, 8), EQUIDISTANT: (4,)}
_MAX_ITERATIONS = 50
_TOLERANCE_PX = 1e-4


@dataclass(frozen=True)
class Camera:
    """`fx`, `fy`, `cx` and `cy` are in pixels, and `sensor` is the (width, height) that they were measured at.

    `distortion` is (k1, k2, p1, p2[, k3[, k4, k5, k6]]) for "radial-tangential", and (k1, k2, k3, k4) for
    "equidistant".
    """

    fx: float
    fy: float
    cx: float
    cy: float
    distortion: tuple[float, ...] = ()
    distortion_model: str = RADIAL_TANGENTIAL
    sensor: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        require_one_of("distortion_model", self.distortion_model, tuple(_COEFFICIENT_COUNTS))
        intrinsics = (self.fx, self.fy, self.cx, self.cy)
        try:
            object.__setattr__(self, "distortion", tuple(map(float, self.distortion)))
            is_finite = all(map(math.isfinite, (*intrinsics, *self.distortion)))
        except (TypeError, ValueError):
            is_finite = False
        if not is_finite:
            raise InputError(
                f"fx, fy, cx, cy and distortion must be finite numbers, not {intrinsics} and {self.distortion}"
            )
        if min(self.fx, self.fy) < 1:
            raise InputError(f"fx and fy must be at least 1 pixel, not {self.fx:g} and {self.fy:g}")
        counts = _COEFFICIENT_COUNTS[self.distortion_model]
        if len(self.distortion) not in counts:
            raise InputError(
                f"{self.distortion_model} distortion has {' or '.join(map(str, counts))} coefficients, "
                f"not {len(self.distortion)}"
            )

    def validate_sensor(self, sensor: tuple[int, int]) -> None:
        """Raises if the camera was calibrated at another resolution."""
        if self.sensor and tuple(self.sensor) != tuple(sensor):
            raise InputError(
                "the calibration is for a {}x{} sensor, not {}x{}".format(*self.sensor, *sensor)
                + "; use this camera's own calibration, or correct --sensor"
            )

    def project(self, x: ArrayLike, y: ArrayLike) -> tuple[Array, Array]:
        """Returns the pixel at which the ray (x, y, 1) arrives."""
        point = self._distort(np.asarray(x) + 1j * np.asarray(y))
        return self.fx * point.real + self.cx, self.fy * point.imag + self.cy

    def unproject(self, u: ArrayLike, v: ArrayLike) -> tuple[Array, Array]:
        """Returns x and y of the ray (x, y, 1) that arrives at pixel (u, v), or NaN if there is none."""
        target = (np.asarray(u) - self.cx) / self.fx + 1j * (np.asarray(v) - self.cy) / self.fy
        with np.errstate(all="ignore"):
            if self.distortion_model == EQUIDISTANT:
                point = self._invert_equidistant(target)
            else:
                point = self._invert_radial_tangential(target)
            point = np.where(self._is_within_tolerance(self._distort(point) - target), point, np.nan * 1j)
        return point.real, point.imag

    def _is_within_tolerance(self, error: Array) -> Array:
        return np.asarray(np.abs(error) * max(self.fx, self.fy) < _TOLERANCE_PX)

    def _distort(self, point: Array) -> Array:
        """A point of the plane z = 1 is the complex number x + iy."""
        squared_radius = point.real**2 + point.imag**2
        if self.distortion_model == EQUIDISTANT:
            angle = np.arctan(np.sqrt(squared_radius))
            return np.asarray(polyval(angle, self._get_angle_polynomial()) * np.exp(1j * np.angle(point)))
        _, _, p1, p2 = (*self.distortion, 0, 0, 0, 0)[:4]
        tangential = 2 * squared_radius * complex(p2, p1) + point**2 * complex(p2, -p1)
        return np.asarray(point * self._compute_radial_factor(squared_radius) + tangential)

    def _compute_radial_factor(self, squared_radius: Array) -> Array:
        k1, k2, _, _, k3, k4, k5, k6 = (*self.distortion, *[0.0] * 8)[:8]
        factor = polyval(squared_radius, (1, k1, k2, k3))
        return np.asarray(factor / polyval(squared_radius, (1, k4, k5, k6)) if k4 or k5 or k6 else factor)

    def _get_angle_polynomial(self) -> tuple[float, ...]:
        k1, k2, k3, k4 = self.distortion
        return 0, 1, 0, k1, 0, k2, 0, k3, 0, k4

    def _invert_equidistant(self, target: Array) -> Array:
        """Newton's method on the angle from the optical axis."""
        polynomial = self._get_angle_polynomial()
        angle = radius = np.abs(target)
        for _ in range(_MAX_ITERATIONS):
            error = polyval(angle, polynomial) - radius
            angle = angle - error / polyval(angle, polyder(polynomial))
            if self._is_within_tolerance(error).all():
                break
        is_in_front = (angle >= 0) & (angle < math.pi / 2)
        return np.asarray(np.where(is_in_front, np.tan(angle), np.nan) * np.exp(1j * np.angle(target)))

    def _invert_radial_tangential(self, target: Array) -> Array:
        """Newton's method with the radial terms' derivative. The tangential terms are small enough to omit."""
        point = target
        for _ in range(_MAX_ITERATIONS):
            error = self._distort(point) - target
            squared_radius = point.real**2 + point.imag**2
            factor = self._compute_radial_factor(squared_radius)
            factor_slope = (self._compute_radial_factor(squared_radius + 1e-7) - factor) / 1e-7
            radial_slope = factor + 2 * squared_radius * factor_slope
            radial_error = point * (error * point.conjugate()).real
            point = point - (error - radial_error * (2 * factor_slope / radial_slope)) / factor
            # Beyond the radius at which the polynomial turns back, a solution is not a ray through the lens.
            point = np.where((radial_slope > 0) & (factor > 0), point, np.nan)
            if (self._is_within_tolerance(error) | np.isnan(point)).all():
                break
        return point
