"""What a producer declares about its stream, and the service passes on to consumers."""

import math
import operator
import re
from typing import Any, NamedTuple

from persist.data.time_units import TIME_UNITS
from persist.errors import InputError
from persist.validation import require_one_of

Number = int | float | None
Sensor = tuple[int, int] | None


class StreamDescription(NamedTuple):
    producer: str
    t0: Number = None
    sensor: Sensor = None
    time_unit: str | None = None

    def validate(self) -> None:
        require_client_name(self.producer)
        if self.t0 is not None and not math.isfinite(self.t0):
            raise InputError("t0 must be finite")
        sensor = self.sensor
        if sensor is not None and not (
            len(sensor) == 2 and all(type(n) is int and 0 < n < 2**31 for n in sensor)
        ):
            raise InputError("sensor must be two positive integers: width and height")
        if self.time_unit is not None:
            require_one_of("time_unit", self.time_unit, TIME_UNITS)


def parse_sensor_size(sensor: Any) -> tuple[int, int]:
    """Return width and height as Python integers, or zeros for invalid input, which every size check rejects."""
    try:
        width, height = map(operator.index, sensor)
    except (TypeError, ValueError):
        return 0, 0
    return width, height


def require_client_name(name: str, max_length: int = 64) -> None:
    """Names appear in logs and tables, so their characters are restricted."""
    if len(name) > max_length or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", name):
        raise InputError(f"a client's name is 1 to {max_length} letters, digits or, after the first, _ . -")
