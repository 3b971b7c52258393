"""Reads a camera's calibration: nine numbers as text, or the YAML of OpenCV, ROS or Kalibr."""

import re
from pathlib import Path
from typing import Any

from persist.data.camera import EQUIDISTANT, RADIAL_TANGENTIAL, Camera
from persist.errors import InputError, describe_os_error
from persist.files.errors import make_file_error

_MAX_FILE_BYTES = 4 << 20
_FORMAT_HINT = "give the nine numbers fx fy cx cy k1 k2 p1 p2 k3, or the YAML of OpenCV, ROS or Kalibr"
_DISTORTION_MODELS = {
    "radtan": RADIAL_TANGENTIAL,
    "radial-tangential": RADIAL_TANGENTIAL,
    "plumb_bob": RADIAL_TANGENTIAL,
    "rational_polynomial": RADIAL_TANGENTIAL,
    "none": RADIAL_TANGENTIAL,
    "equidistant": EQUIDISTANT,
    "equi": EQUIDISTANT,
    "fisheye": EQUIDISTANT,
}
# Keys are compared in lower case and without underscores.
_MATRIX_KEYS = ("cameramatrix", "k")
_DISTORTION_KEYS = ("distortioncoefficients", "distortioncoeffs", "distcoeffs", "distcoeff", "d")


def read_calibration(path: Path | str, camera_name: str | None = None) -> Camera:
    """`camera_name` selects one camera of a file that has several, such as Kalibr's "cam0"."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise make_file_error(path, f"cannot be read: {describe_os_error(error)}") from None
    try:
        if len(content) > _MAX_FILE_BYTES or b"\0" in content:
            raise InputError(f"is not a calibration; {_FORMAT_HINT}")
        text = re.sub(r"(?m)^\s*#.*", "", content.decode("utf-8-sig", errors="replace"))
        if ":" in text:
            return _parse_camera(_select_camera(_load_yaml(text), camera_name))
        if camera_name is not None:
            raise InputError(f"has no named cameras, so none is {camera_name!r}")
        return _parse_text(text)
    except InputError as error:
        raise make_file_error(path, str(error)) from None


def _parse_text(text: str) -> Camera:
    words = text.replace(",", " ").split()
    if len(words) not in (4, 8, 9):
        raise InputError(f"has {len(words)} values; {_FORMAT_HINT}")
    fx, fy, cx, cy, *distortion = _parse_numbers("the file", words)
    if fy == 0:
        raise InputError(f"has fy = 0, as a 3x3 camera matrix would; {_FORMAT_HINT}")
    return Camera(fx, fy, cx, cy, tuple(distortion))


def _load_yaml(text: str) -> Any:
    """BaseLoader constructs only strings, lists and dicts, and ignores tags such as `!!opencv-matrix`."""
    import yaml

    text = re.sub(r"\A\s*%YAML.*", "", text)  # OpenCV writes `%YAML:1.0`, which is not valid YAML
    try:
        return next(yaml.load_all(text, yaml.BaseLoader), None)  # `rostopic echo` ends a message with ---
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(
            f"is not valid YAML ({' '.join(str(error).split())[:200]}); {_FORMAT_HINT}"
        ) from None


def _normalize_keys(fields: Any) -> dict[str, Any]:
    if not isinstance(fields, dict):
        return {}
    return {str(key).lower().replace("_", ""): value for key, value in fields.items()}


def _is_camera(fields: Any) -> bool:
    return not _normalize_keys(fields).keys().isdisjoint(("intrinsics", *_MATRIX_KEYS))


def _select_camera(document: Any, camera_name: str | None) -> dict[str, Any]:
    if _is_camera(document) and camera_name is None:
        return _normalize_keys(document)
    entries = document.items() if isinstance(document, dict) else ()
    cameras = {name: fields for name, fields in entries if _is_camera(fields)}
    if camera_name is not None:
        if camera_name not in cameras:
            raise InputError(f"has no camera {camera_name!r}; its names are: {', '.join(cameras) or 'none'}")
        return _normalize_keys(cameras[camera_name])
    if not cameras:
        raise InputError(f"has neither camera_matrix nor intrinsics; {_FORMAT_HINT}")
    if len(cameras) > 1:
        raise InputError(f"has several cameras ({', '.join(cameras)}); select one with --camera")
    return _normalize_keys(*cameras.values())


def _parse_numbers(name: str, value: Any) -> list[float]:
    """`value` is a list, a list of rows, or a matrix with the key `data`."""
    if isinstance(value, dict):
        value = value.get("data")
    try:
        if not isinstance(value, list):
            raise TypeError
        return [float(item) for row in value for item in (row if isinstance(row, list) else [row])]
    except (TypeError, ValueError):
        raise InputError(f"{name} is not a list of numbers; {_FORMAT_HINT}") from None


def _find_field(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def _parse_camera(fields: dict[str, Any]) -> Camera:
    camera_model = fields.get("cameramodel", "pinhole")
    if camera_model != "pinhole":
        raise InputError(f"has camera_model {camera_model!r:.40}; only pinhole is supported")
    default_model = "fisheye" if fields.get("fisheyemodel") in ("1", "true") else "radtan"
    model_name = fields.get("distortionmodel", default_model)
    if not isinstance(model_name, str) or model_name.lower() not in _DISTORTION_MODELS:
        raise InputError(
            f"has distortion_model {model_name!r:.40}; use one of {', '.join(_DISTORTION_MODELS)}"
        )
    coefficients = _find_field(fields, _DISTORTION_KEYS)
    if coefficients is None and model_name != "none":
        raise InputError("has no distortion_coefficients; for an ideal lens, add `distortion_model: none`")
    distortion = _parse_numbers("distortion_coefficients", coefficients or [])
    if len(distortion) > 8 and not any(distortion[8:]):  # OpenCV pads with unused thin-prism and tilt terms
        del distortion[8:]
    fx, fy, cx, cy = _parse_intrinsics(fields)
    model = _DISTORTION_MODELS[model_name.lower()]
    return Camera(fx, fy, cx, cy, tuple(distortion), model, _parse_resolution(fields))


def _parse_intrinsics(fields: dict[str, Any]) -> list[float]:
    if "intrinsics" in fields:
        intrinsics = _parse_numbers("intrinsics", fields["intrinsics"])
        if len(intrinsics) != 4:
            raise InputError(f"intrinsics must be [fx, fy, cx, cy], not {len(intrinsics)} numbers")
        return intrinsics
    match _parse_numbers("camera_matrix", _find_field(fields, _MATRIX_KEYS)):
        case [fx, 0, cx, 0, fy, cy, 0, 0, 1]:
            return [fx, fy, cx, cy]
        case matrix:
            raise InputError(f"camera_matrix must be [fx, 0, cx, 0, fy, cy, 0, 0, 1], not {matrix[:12]}")


def _parse_resolution(fields: dict[str, Any]) -> tuple[int, int] | None:
    size = [_find_field(fields, (f"image{side}", side)) for side in ("width", "height")]
    if None in size and "resolution" not in fields:
        return None
    numbers = _parse_numbers("the resolution", fields.get("resolution", size))
    if len(numbers) != 2 or not all(number.is_integer() and number > 0 for number in numbers):
        raise InputError(f"the resolution must be a width and a height in pixels, not {numbers[:4]}")
    return int(numbers[0]), int(numbers[1])
