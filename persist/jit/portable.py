"""Functions that both compiled CPU code and GPU kernels call, so that a rule is written once."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numba.extending import register_jitable


def portable[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` into each caller. It may use `jit.intrinsics.fma`, builtins and other such functions."""
    return cast(F, register_jitable(forceinline=True, error_model="numpy", _nrt=False)(function))


@portable
def to_int64(value: Any) -> int:
    """Widen an integer. In compiled code `int()` keeps a narrower type, and its arithmetic may be unsigned."""
    return np.int64(value)  # type: ignore[return-value]
