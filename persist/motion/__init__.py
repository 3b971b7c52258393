"""Estimates motion in event-camera data by contrast maximization: the sharpest image of warped events wins."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from persist.motion.scorer import Scorer, Scores

__all__ = ["Scorer", "Scores"]


def __getattr__(name: str) -> Any:
    # Imported on first use, since the scorer loads numba and `persist --help` must not.
    if name in __all__:
        from persist.motion import scorer

        return getattr(scorer, name)
    raise AttributeError(f"module 'persist.motion' has no attribute {name!r}")
