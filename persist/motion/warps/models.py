"""The motion models, and the function through which the estimator's kernels call their warps."""

from collections.abc import Callable
from typing import Any, NamedTuple

from persist.motion.warps import rotation, translation

MAX_PARAMETERS = 3  # a table of candidates has this many float32 columns, whatever the model
_TRANSLATION_CODE, _ROTATION_CODE = range(2)


class Model(NamedTuple):
    name: str
    code: int  # selects the warp in a kernel
    axis_names: tuple[str, ...]
    unit: str


TRANSLATION = Model("translation", _TRANSLATION_CODE, ("vx", "vy"), "px/s")
ROTATION = Model("rotation", _ROTATION_CODE, ("wx", "wy", "wz"), "rad/s")
MODELS = {model.name: model for model in (TRANSLATION, ROTATION)}


def create_warp_function(
    compile_function: Callable[[Any], Any], fma: Callable[[Any, Any, Any], Any]
) -> Callable[..., tuple[Any, Any]]:
    warp_by_translation = compile_function(translation.create_warp_function(fma))
    warp_by_rotation = compile_function(rotation.create_warp_function(fma))

    def warp_by_model(model_code: int, parameters: Any, x: Any, y: Any, time: Any) -> tuple[Any, Any]:
        if model_code == _ROTATION_CODE:
            u, v = warp_by_rotation(parameters, x, y, time)
        else:
            u, v = warp_by_translation(parameters, x, y, time)
        return u, v

    return warp_by_model


def load_parameters(table: Any, candidate: int) -> tuple[Any, Any, Any]:
    """`table` is flat."""
    offset = MAX_PARAMETERS * candidate
    return table[offset], table[offset + 1], table[offset + 2]
