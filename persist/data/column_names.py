"""Parses a column's name into its role (x, y, t or p) and its unit."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

_ROLE_BY_NAME = {
    name: role
    for role, names in {
        "x": "x xs xpos posx xposition positionx xcoord xcoordinate xcoordinates xaddr pixelx xpixel col",
        "y": "y ys ypos posy yposition positiony ycoord ycoordinate ycoordinates yaddr pixely ypixel row",
        "t": "t ts time times timestamp timestamps tstamp toa",
        "p": "p ps pol polarity polarities on",
    }.items()
    for name in names.split()
}
_UNIT_BY_NAME = {
    name: unit
    for unit, names in {
        "s": "s sec secs second seconds",
        "ms": "ms msec millis millisecond milliseconds",
        "us": "us usec micros microsecond microseconds",
        "ns": "ns nsec nanos nanosecond nanoseconds",
        "ps": "ps psec picoseconds",
        "min": "min minutes",
        "ticks": "ticks",
        "px": "px pix pixel pixels",
        "mm": "mm",
        "um": "um",
    }.items()
    for name in names.split()
}
_EXTENT = re.compile(r"(.*)@(\d{1,9})")
_BRACKETED_UNIT = re.compile(r"(.*?)[\[({](.*)[\])}]\W*")


class ColumnName(NamedTuple):
    role: str | None
    unit: str | None  # as in `T [us]`, `time_ms` or `t/s`; not necessarily a unit of time
    extent: int | None  # the sensor's width or height, as in faery's `x@240`


@lru_cache
def parse_column_name(name: str) -> ColumnName:
    unit = None
    extent = None
    if with_extent := _EXTENT.fullmatch(name):
        name = with_extent[1]
        extent = int(with_extent[2])
    if bracketed := _BRACKETED_UNIT.fullmatch(name):
        words = _split_words(bracketed[1])
        unit = parse_unit(bracketed[2]) or bracketed[2].strip() or None
    else:
        words = _split_words(name)
        if len(words) > 1 and words[-1] in _UNIT_BY_NAME:
            unit = _UNIT_BY_NAME[words[-1]]
            words = [word for word in words[:-1] if word != "in"]
    return ColumnName(_ROLE_BY_NAME.get("".join(words)), unit, extent)


def parse_unit(text: str) -> str | None:
    """Returns the unit's symbol if `text` is only a unit."""
    return _UNIT_BY_NAME.get("".join(_split_words(text)))


def get_role(name: str) -> str | None:
    return parse_column_name(name).role


def get_roles(names: Iterable[str]) -> set[str]:
    return {role for name in names if (role := get_role(name))}


def has_required_roles(names: Iterable[str]) -> bool:
    return get_roles(names) >= set("xyt")


def _split_words(text: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", text)
    # casefold() converts the micro sign to the Greek letter.
    return re.findall(r"[^\W_]+", spaced.casefold().replace("\N{GREEK SMALL LETTER MU}", "u"))
