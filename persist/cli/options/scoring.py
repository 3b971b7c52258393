"""The option group that `motion` and `view` share."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import typer

from persist.cli.options.parsers import SPEED_RANGE_METAVAR, parse_sensor, parse_speeds, validate_positive
from persist.cli.runtime.imports import suspend_gc
from persist.errors import InputError

if TYPE_CHECKING:
    from persist.motion.tracker import MotionSettings

_HOT_PIXEL_MODES = ("filter", "keep")

Sensor = Annotated[
    str | None,
    typer.Option(
        metavar="WxH", help="The sensor's size. By default the file's or producer's, else the events' extent."
    ),
]
Window = Annotated[
    str | None,
    typer.Option(
        metavar="COUNT|DURATION",
        help="Such as 20000 or 10ms. By default an event for every four pixels, and at least 20,000, grown until "
        "it holds enough motion.",
    ),
]
Vx = Annotated[
    str | None,
    typer.Option(
        metavar=SPEED_RANGE_METAVAR,
        help="Horizontal speeds to try, in px/s, STOP included. By default any speed.",
    ),
]
Vy = Annotated[
    str | None, typer.Option(metavar=SPEED_RANGE_METAVAR, help="Vertical speeds, positive downwards.")
]
Transforms = Annotated[
    Path | None, typer.Option(metavar="BANK", help="Try these matrices on [x, y, seconds] instead.")
]
Refine = Annotated[
    bool | None,
    typer.Option(
        "--refine/--no-refine",
        help="Search finer grids around the winner. On unless you give the candidates.",
    ),
]
HotPixels = Annotated[
    str,
    typer.Option(metavar="filter|keep|MASK", help="Find and drop them, keep them, or drop those in a file."),
]
Voting = Annotated[
    Literal["nearest", "bilinear"],
    typer.Option(help="An event counts for one pixel, or is shared among four."),
]
Polarity = Annotated[bool, typer.Option("--polarity", help="Weight each event by its polarity, +1 or -1.")]
Backend = Annotated[
    Literal["auto", "gpu", "cpu"], typer.Option(help="auto uses the GPU if it is usable, else the CPU.")
]
Model = Annotated[
    Literal["translation", "rotation"],
    typer.Option(help="The image's velocity in px/s, or the camera's angular velocity in rad/s."),
]
Calibration = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="fx fy cx cy k1 k2 p1 p2 k3 as text, or the YAML of OpenCV, ROS or Kalibr. Rotation needs it.",
    ),
]
CameraName = Annotated[
    str | None,
    typer.Option("--camera", metavar="NAME", help="One camera of a calibration with several, such as cam0."),
]
Deadline = Annotated[
    float,
    typer.Option(
        metavar="SECONDS",
        callback=validate_positive,
        help="Live: report a window as partial after this long.",
    ),
]


def validate_source_options(
    context: typer.Context, file: Path | None, columns: str | None, stream: str | None
) -> None:
    """The events come from either FILE or a service, so the other source's options are usage errors."""
    if file and (source := context.get_parameter_source("address")) and source.name == "COMMANDLINE":
        raise typer.BadParameter("give either it or FILE, not both", param_hint="'--address'")
    for option, value in (("--columns", columns), ("--stream", stream)):
        if value and not file:
            raise typer.BadParameter("it describes a FILE, so give one", param_hint=f"'{option}'")


def create_motion_settings(
    model: Model = "translation",
    calibration: Calibration = None,
    camera_name: CameraName = None,
    sensor: Sensor = None,
    window: Window = None,
    vx: Vx = None,
    vy: Vy = None,
    transforms: Transforms = None,
    refine: Refine = None,
    hot_pixels: HotPixels = "filter",
    voting: Voting = "nearest",
    polarity: Polarity = False,
    backend: Backend = "auto",
) -> "MotionSettings":
    if model == "rotation" and not calibration:
        raise typer.BadParameter("rotation needs the camera's --calibration", param_hint="'--model'")
    if camera_name and not calibration:
        raise typer.BadParameter("it names a camera of --calibration, so give one", param_hint="'--camera'")
    if transforms and (vx or vy):
        raise typer.BadParameter("give either it or --vx and --vy, not both", param_hint="'--transforms'")
    if hot_pixels not in _HOT_PIXEL_MODES and not Path(hot_pixels).exists():
        raise typer.BadParameter(f"{hot_pixels!r} is not filter, keep or a file", param_hint="'--hot-pixels'")
    sensor_size = parse_sensor(sensor)
    x_speeds = None if vx is None else parse_speeds(vx, "--vx")
    y_speeds = None if vy is None else parse_speeds(vy, "--vy")

    with suspend_gc():
        from persist.banks import VelocityGrid
        from persist.files import read_bank, read_calibration, read_mask
        from persist.motion.search import Candidates
        from persist.motion.tracker import MotionSettings

    bank = read_bank(transforms) if transforms else None
    if refine and bank is not None and VelocityGrid.from_bank(bank) is None:
        raise InputError(f"{transforms} is not a grid of velocities, so it cannot be refined; omit --refine")
    window_length = _parse_window(window)
    return MotionSettings(
        candidates=Candidates(x_speeds, y_speeds, bank, refine),
        sensor=sensor_size,
        window_size=window_length.event_count,
        window_duration_s=window_length.duration_s,
        backend=backend,
        hot_pixels=hot_pixels if hot_pixels in _HOT_PIXEL_MODES else read_mask(Path(hot_pixels)),
        voting=voting,
        polarity=polarity,
        model=model,
        camera=read_calibration(calibration, camera_name) if calibration else None,
    )


class _WindowLength(NamedTuple):
    event_count: int | None = None
    duration_s: float | None = None


def _parse_window(text: str | None) -> _WindowLength:
    from persist.data.time_units import TIME_UNITS
    from persist.motion.windows import MAX_WINDOW_EVENTS

    if text is None:
        return _WindowLength()
    if re.fullmatch("[0-9]{1,18}", text) and 0 < int(text) <= MAX_WINDOW_EVENTS:
        return _WindowLength(event_count=int(text))
    match = re.fullmatch(r"([0-9]{1,9}\.?[0-9]{0,9}|\.[0-9]{1,9}) ?([mun]?s)", text)
    if match and float(match[1]):
        return _WindowLength(duration_s=float(match[1]) * TIME_UNITS[match[2]])
    raise typer.BadParameter(
        f"{text!r} is neither a count of 1 to {MAX_WINDOW_EVENTS:,} events, such as 20000, "
        "nor a duration, such as 10ms",
        param_hint="'--window'",
    )
