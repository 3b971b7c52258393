"""Every calibration format gives the same camera, and anything else gives a clear error."""

from dataclasses import replace

import pytest

from persist.data.camera import Camera
from persist.errors import InputError
from persist.files import read_calibration

CAMERA = Camera(199.5, 198.0, 132.0, 110.5, (-0.37, 0.15, -3e-4, 7e-4, 0.0), sensor=(240, 180))
FISHEYE = replace(CAMERA, distortion=CAMERA.distortion[:4], distortion_model="equidistant")

TEXT = "# fx fy cx cy k1 k2 p1 p2 k3: in pixels\n199.5 198 132 110.5 -0.37 0.15 -3e-4 7e-4 0\n"
OPENCV = """%YAML:1.0
---
calibration_time: "Mon Mar  2 10:00:00 2020"
image_width: 240
image_height: 180
camera_matrix: !!opencv-matrix
   rows: 3
   cols: 3
   dt: d
   data: [ 1.995e+02, 0., 132., 0., 198.,
       110.5, 0., 0., 1. ]
distortion_coefficients: !!opencv-matrix
   rows: 5
   cols: 1
   dt: d
   data: [ -0.37, 0.15, -3e-04, 7e-04, 0. ]
"""
ROS = """image_width: 240
image_height: 180
camera_name: davis
camera_matrix: {rows: 3, cols: 3, data: [199.5, 0, 132, 0, 198, 110.5, 0, 0, 1]}
distortion_model: plumb_bob
distortion_coefficients: {rows: 1, cols: 5, data: [-0.37, 0.15, -0.0003, 0.0007, 0]}
projection_matrix: {rows: 3, cols: 4, data: [168, 0, 135, 0, 0, 178, 113, 0, 0, 0, 1, 0]}
"""
ROS_MESSAGE = """header: {seq: 1}
height: 180
width: 240
distortion_model: "equidistant"
D: [-0.37, 0.15, -0.0003, 0.0007]
K: [199.5, 0.0, 132.0, 0.0, 198.0, 110.5, 0.0, 0.0, 1.0]
---
"""
KALIBR = """cam0:
  camera_model: pinhole
  distortion_coeffs: [-0.37, 0.15, -0.0003, 0.0007]
  distortion_model: equidistant
  intrinsics: [199.5, 198.0, 132.0, 110.5]
  resolution: [240, 180]
  rostopic: /cam0/image_raw
"""
STEREO = KALIBR + KALIBR.replace("cam0", "cam1").replace("equidistant", "radtan")


@pytest.fixture
def read_text(tmp_path):
    def read(text, camera_name=None):
        (tmp_path / "camera").write_text(text)
        return read_calibration(tmp_path / "camera", camera_name)

    return read


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (TEXT, replace(CAMERA, sensor=None)),
        (OPENCV, CAMERA),
        (OPENCV.replace(", 0. ]", " ]") + "fisheye_model: 1\n", FISHEYE),
        (ROS, CAMERA),
        (ROS_MESSAGE, FISHEYE),
        (KALIBR, FISHEYE),
    ],
    ids=["text", "OpenCV", "OpenCV fisheye", "ROS", "ROS message", "Kalibr"],
)
def test_format_is_read(read_text, text, expected):
    assert read_text(text) == expected


def test_camera_is_selected_by_name(read_text):
    assert read_text(STEREO, "cam1") == replace(FISHEYE, distortion_model="radial-tangential")
    with pytest.raises(InputError, match="its names are: cam0, cam1"):
        read_text(STEREO, "left")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "has 0 values"),
        ("1 2 3 4 5", "has 5 values"),
        ("199 0 132\n0 198 110\n0 0 1", "3x3 camera matrix"),
        ("fx fy cx cy", "not a list of numbers"),
        ("nan 198 132 110", "finite"),
        ("\0\1", "is not a calibration"),
        ("a: [", "not valid YAML"),
        ("a: 1", "neither camera_matrix nor intrinsics"),
        (STEREO, r"several cameras \(cam0, cam1\)"),
        (KALIBR.replace("pinhole", "omni"), "only pinhole"),
        (KALIBR.replace("equidistant", "fov"), "distortion_model 'fov'"),
        (KALIBR.replace("distortion_coeffs", "other"), "no distortion_coefficients"),
        (KALIBR.replace("[240, 180]", "[240]"), "a width and a height"),
        (ROS.replace("199.5, 0,", "199.5, 3,"), "camera_matrix must be"),
    ],
)
def test_invalid_file_is_rejected(read_text, text, expected_message):
    with pytest.raises(InputError, match=f"camera.*{expected_message}"):
        read_text(text)
