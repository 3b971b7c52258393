"""The translation warp: every event has the same velocity."""

from collections.abc import Callable
from typing import Any


def create_warp_function(fma: Callable[[Any, Any, Any], Any]) -> Callable[..., tuple[Any, Any]]:
    def warp_by_translation(parameters: Any, x: Any, y: Any, time: Any) -> tuple[Any, Any]:
        """`parameters` starts with the displacement in x and y for one unit of `time`."""
        return fma(-parameters[0], time, x), fma(-parameters[1], time, y)

    return warp_by_translation
