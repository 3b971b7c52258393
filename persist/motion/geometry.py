"""Relates a model's parameters to pixels, and the plane in which events are warped to a canvas."""

import math

import numpy as np

from persist.array_types import Array
from persist.data.camera import Camera
from persist.errors import InputError
from persist.motion.backends.contrast import MARGIN_CELLS, SUBCELLS, Canvas
from persist.motion.warps.models import MAX_PARAMETERS, ROTATION, Model

_MAX_OVERHANG = 0.5  # of the sensor's size. A fisheye's rays beyond this are not used
_MAX_PADDING = 0.3  # of the sensor's longer side


def validate_camera(model: Model, camera: Camera | None) -> None:
    if camera is not None and not isinstance(camera, Camera):
        raise InputError(
            f"camera must be a Camera, such as read_calibration returns, not a {type(camera).__name__}"
        )
    if model is ROTATION and camera is None:
        raise InputError("the rotation model needs the camera's focal length; give --calibration, or camera=")


class Geometry:
    """The plane is that of the sensor's pixels, or with a camera the undistorted plane z = 1.

    A displacement is a motion in the estimator's unit: the pixels that events move across the window. For
    rotation about x or y that is measured at the optical axis, and about z at the sensor's RMS radius.
    """

    def __init__(self, model: Model, sensor: tuple[int, int], camera: Camera | None) -> None:
        validate_camera(model, camera)
        self.sensor = sensor
        self.ray_table: Array | None = None
        self._focal_lengths = (1.0, 1.0)
        self._principal_point = (0.0, 0.0)
        self._low = (0.0, 0.0)  # the bounds of the undistorted sensor, in pixels
        self._high = (sensor[0] - 1.0, sensor[1] - 1.0)
        if camera is not None:
            self._undistort_sensor(camera)
        self.extent_px = np.subtract(self._high, self._low) + 1  # of the undistorted sensor
        fx, fy = self._focal_lengths
        if model is ROTATION:
            offsets = np.subtract(sensor, 1) / 2 - self._principal_point
            rms_radius = math.sqrt((offsets**2 + np.square(sensor) / 12).sum())
            self.pixels_per_unit = np.array([fy, fx, rms_radius])
            scales = 1 / self.pixels_per_unit
        else:
            self.pixels_per_unit = np.ones(2)
            scales = np.array([1 / fx, 1 / fy])
        # Displacements times this matrix are a table of candidates.
        self.to_parameters = np.eye(len(scales), MAX_PARAMETERS) * scales[:, np.newaxis]

    def _undistort_sensor(self, camera: Camera) -> None:
        camera.validate_sensor(self.sensor)
        width, height = self.sensor
        rays = np.stack(
            camera.unproject(*np.meshgrid(np.arange(-1, width + 1), np.arange(-1, height + 1))), -1
        )
        self._focal_lengths = (camera.fx, camera.fy)
        self._principal_point = (camera.cx, camera.cy)
        pixels = rays * self._focal_lengths + self._principal_point
        # A sensor that is inferred from a few events may be much smaller than the real one.
        size = np.maximum(self.sensor, np.multiply(2, self._principal_point))
        is_used = (np.abs(pixels - size / 2) <= (0.5 + _MAX_OVERHANG) * size + 1).all(axis=-1)
        if not is_used.any():
            raise InputError(f"the calibration maps no pixel of a {width}x{height} sensor to a ray: {camera}")
        rays[~is_used] = np.nan
        self.ray_table = rays.astype(np.float32)
        self._low = tuple(pixels[is_used].min(axis=0).tolist())
        self._high = tuple(pixels[is_used].max(axis=0).tolist())

    def create_canvas(self, cell_px: float, padding_px: float) -> Canvas:
        """Returns a canvas around the whole sensor. Its cells lie at the same positions for any `padding_px`."""
        padding = MARGIN_CELLS + math.ceil(min(padding_px, _MAX_PADDING * max(self.sensor)) / cell_px)
        left, top = self._low
        right, bottom = self._high
        return self._create_canvas(
            cell_px,
            (left - padding * cell_px, top - padding * cell_px),
            math.ceil((right - left) / cell_px) + 2 * padding + 2,
            math.ceil((bottom - top) / cell_px) + 2 * padding + 2,
        )

    def create_pixel_canvas(self, border: int) -> Canvas:
        """Returns a canvas whose cells are the sensor's pixels, with `border` more on every side."""
        width, height = self.sensor
        return self._create_canvas(1.0, (-border, -border), width + 2 * border, height + 2 * border)

    def _create_canvas(
        self, cell_px: float, origin_px: tuple[float, float], width: int, height: int
    ) -> Canvas:
        scale = SUBCELLS / cell_px
        fx, fy = self._focal_lengths
        cx, cy = self._principal_point
        left, top = origin_px
        return Canvas(fx * scale, fy * scale, (cx - left) * scale, (cy - top) * scale, width, height)
