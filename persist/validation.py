"""Generic argument validation."""

import math
from collections.abc import Collection

from persist.errors import InputError


def require_one_of(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def require_between(name: str, value: object, low: float, high: float, number_type: type = float) -> None:
    if not (isinstance(value, int | float) and isinstance(value, int | number_type) and low <= value <= high):
        type_name = "an integer" if number_type is int else "a number"
        range_text = f"of at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
        raise InputError(f"{name} must be {type_name} {range_text}, not {value!r}")
