"""Validates and converts option values. A bad value raises `typer.BadParameter`."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import typer

from persist.errors import InputError
from persist.limits import MAX_MATRICES, MIB, MIN_STORE_BYTES

if TYPE_CHECKING:
    from persist.array_types import Array

SPEED_RANGE_METAVAR = "START:STOP:STEP"


def validate_positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter(f"{value:g} is not a finite number above zero")
    return value


def validate_non_negative(value: float) -> float:
    if not 0 <= value < math.inf:
        raise typer.BadParameter(f"{value:g} is not a finite number of at least zero")
    return value


def validate_store_size(size_mib: float) -> float:
    if not MIN_STORE_BYTES <= size_mib * MIB < math.inf:
        raise typer.BadParameter(f"{size_mib:g} is not a size in MiB, of at least {MIN_STORE_BYTES / MIB:g}")
    return size_mib


def validate_npy_path(path: Path | None) -> Path | None:
    """Outputs are always in the .npy format, so a name such as out.csv or - would mislead."""
    if path and path.suffix.lower() != ".npy" and path != Path(os.devnull):
        raise typer.BadParameter(f"the output is a .npy file, but {str(path)!r} does not end in .npy")
    return path


def convert_ms_to_seconds(milliseconds: float | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1000


def parse_t0(text: str | None) -> int | float | Literal["first"] | None:
    """An integer stays an integer, because a float would round nanoseconds since 1970."""
    if text is None:
        return None
    if text == "first":
        return "first"
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise typer.BadParameter(f"{text!r} is neither a finite number nor 'first'", param_hint="'--t0'")


def parse_sensor(text: str | None) -> tuple[int, int] | None:
    """Returns the width and the height."""
    if text is None:
        return None
    if not (match := re.fullmatch(r"([1-9][0-9]{0,8})[xX]([1-9][0-9]{0,8})", text)):
        raise typer.BadParameter(f"{text!r} is not WIDTHxHEIGHT, such as 640x480", param_hint="'--sensor'")
    return int(match[1]), int(match[2])


def parse_selection(text: str | None) -> range | list[int] | None:
    """Returns the matrix indices of `[START]:STOP[:STEP]` or `I,J,...`."""
    if text is None:
        return None

    def make_error(problem: str) -> typer.BadParameter:
        return typer.BadParameter(f"{text!r} {problem}", param_hint="'--select'")

    index_pattern = " *([0-9]{1,18}) *"
    step_pattern = " *([1-9][0-9]{0,17})"
    selection: range | list[int]
    if match := re.fullmatch(f"(?:{index_pattern})?:{index_pattern}(?::{step_pattern})?", text):
        selection = range(int(match[1] or 0), int(match[2]), int(match[3] or 1))
    elif re.fullmatch(f"{index_pattern}(,{index_pattern})*", text):
        selection = [int(item) for item in text.split(",")]
    else:
        raise make_error("is neither START:STOP, such as 0:64, nor a list of indices, such as 3,7,9")
    if not selection:
        raise make_error("selects nothing: a range excludes STOP, so STOP must be above START")
    if any(
        index >= MAX_MATRICES for index in reversed(selection)
    ):  # reversed, to reject a huge range at once
        raise make_error(f"exceeds the largest bank, of {MAX_MATRICES:,} matrices")
    return selection


def parse_speeds(text: str, flag: str) -> "Array":
    """Returns the speeds of `START:STOP:STEP`, with STOP included, or of a single number."""
    from persist.banks import speeds

    try:
        numbers = [float(part) for part in text.split(":")]
        start, stop, step = (numbers[0], numbers[0], 1) if len(numbers) == 1 else numbers
        return speeds(start, stop, step)
    except InputError as error:
        problem = str(error)
    except ValueError:
        problem = f"give {SPEED_RANGE_METAVAR} or one speed, as in {flag}=-800:800:50"
    raise typer.BadParameter(f"{text!r}: {problem}", param_hint=f"'{flag}'")
