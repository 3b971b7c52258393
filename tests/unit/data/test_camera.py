"""`Camera` follows OpenCV's formulas, and inverts them."""

import math

import numpy as np
import pytest

from persist.data.camera import Camera
from persist.errors import InputError

INTRINSICS = (199.0, 198.0, 132.0, 110.0)
RATIONAL = (-0.37, 0.15, -0.003, 0.007, 0.01, 0.02, -0.01, 0.005)
EQUIDISTANT = (-0.05, 0.02, -0.03, 0.01)


def test_radial_tangential_formula():
    k1, k2, p1, p2, k3, k4, k5, k6 = RATIONAL
    x = 0.4
    y = -0.3
    r2 = x * x + y * y
    radial = (1 + k1 * r2 + k2 * r2**2 + k3 * r2**3) / (1 + k4 * r2 + k5 * r2**2 + k6 * r2**3)
    u = 199 * (x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x)) + 132
    v = 198 * (y * radial + p1 * (r2 + 2 * y * y) + 2 * p2 * x * y) + 110
    assert Camera(*INTRINSICS, RATIONAL).project(x, y) == pytest.approx((u, v))


def test_equidistant_formula():
    angle = math.atan(0.5)
    radius = angle * (1 + sum(k * angle ** (2 * index + 2) for index, k in enumerate(EQUIDISTANT)))
    expected = (199 * 0.8 * radius + 132, 198 * -0.6 * radius + 110)
    assert Camera(*INTRINSICS, EQUIDISTANT, "equidistant").project(0.4, -0.3) == pytest.approx(expected)


@pytest.mark.parametrize(
    "lens", [(), (RATIONAL[:4],), (RATIONAL,), ((0.3, 0.1, 0, 0),), (EQUIDISTANT, "equidistant")]
)
def test_unproject_inverts_project(lens):
    camera = Camera(*INTRINSICS, *lens)
    pixels = np.meshgrid(np.arange(0, 241, 2), np.arange(0, 181, 2))
    np.testing.assert_allclose(camera.project(*camera.unproject(*pixels)), pixels, atol=1e-3)


@pytest.mark.parametrize("lens", [((-0.5, 0, 0, 0),), ((0, 0, 0, 0), "equidistant")])
def test_pixel_without_ray_is_nan(lens):
    assert np.isnan(Camera(*INTRINSICS, *lens).unproject(600, 110)).all()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ((0, 1, 2, 3), "fx and fy must be at least 1"),
        ((200, 200, math.nan, 3), "finite numbers"),
        (("200", 200, 2, 3), "finite numbers"),
        ((*INTRINSICS, (1, 2)), "coefficients, not 2"),
        ((*INTRINSICS, (), "fov"), "distortion_model"),
    ],
)
def test_invalid_camera_is_rejected(arguments, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Camera(*arguments)
