"""Loop unrolling for kernels. numba has no pragma for it, and NVVM unrolls only short bodies by itself."""

from collections.abc import Callable
from typing import Any

from persist.gpu.intrinsics import device_function


def unroll(body: Callable[[int, Any], None], count: int) -> Callable[[int, Any], None]:
    """Return a device function of `(first, context)` that calls `body(first + i, context)` for each i < `count`.

    `count` is a power of two.
    """
    if count == 1:
        return body
    half_count = count // 2
    run_half = unroll(body, half_count)

    @device_function
    def run_both_halves(first: int, context: Any) -> None:
        run_half(first, context)
        run_half(first + half_count, context)

    return run_both_halves
