"""Banks that undo image motion: grids of velocities, and the conversion of a matrix back to its velocity."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from persist.errors import InputError
from persist.limits import MAX_MATRICES

type FloatArray = NDArray[np.float64]
type Velocity = tuple[float, float]  # (vx, vy) in px/s

_REFINEMENT_FACTOR = 4  # a refined grid divides each step into this many


def speeds(start: float, stop: float, step: float) -> FloatArray:
    """Returns the speeds from `start` to `stop`, which is included if a whole number of steps reaches it."""
    if not (all(map(math.isfinite, (start, stop, step))) and step > 0 and start <= stop):
        raise InputError(
            f"a range needs finite numbers, START at most STOP, and STEP above zero, not {start}:{stop}:{step}"
        )
    step_count = (stop - start) / step + 1e-9  # 0.3 / 0.1 is just under 3
    if step_count >= MAX_MATRICES:
        raise InputError(f"a range holds at most {MAX_MATRICES:,} speeds; use a STEP larger than {step}")
    values = start + step * np.arange(int(step_count) + 1)
    # Rounding removes floating-point error, such as 5e-17 in place of 0. Adding 0.0 turns -0.0 into 0.0.
    decimals = min(9 - math.floor(math.log10(step)), 100)
    return np.round(values, decimals) + 0.0


def extract_velocity(matrix: ArrayLike) -> Velocity | None:
    """Returns the velocity that `matrix` undoes, or None if it is any other transform."""
    values = np.asarray(matrix, np.float64)
    vx, vy = 0.0 - values[:2, 2]  # unlike negation, this never yields -0.0
    return (float(vx), float(vy)) if np.array_equal(values, [[1, 0, -vx], [0, 1, -vy], [0, 0, 1]]) else None


@dataclass(frozen=True, eq=False, init=False)
class VelocityGrid:
    """Every pair of a `vx` and a `vy`, in px/s. Matrix `i * len(vy) + j` undoes `(vx[i], vy[j])`."""

    vx: FloatArray
    vy: FloatArray

    def __init__(self, vx: ArrayLike, vy: ArrayLike) -> None:
        for name, values in (("vx", vx), ("vy", vy)):
            axis = np.array(values, np.float64, ndmin=1)
            if axis.ndim > 1 or not len(axis) or not np.isfinite(axis).all() or (np.diff(axis) <= 0).any():
                summary = " ".join(np.array2string(axis, threshold=6).split())
                raise InputError(
                    f"{name} must be one finite speed, or several in increasing order, not {summary}"
                )
            object.__setattr__(self, name, axis)
        if len(self) > MAX_MATRICES:
            raise InputError(
                f"the grid has {len(self):,} velocities, over {MAX_MATRICES:,}; use larger steps"
            )

    @classmethod
    def from_bank(cls, bank: FloatArray) -> Self | None:
        """Returns the grid whose `bank()` equals `bank`, or None if there is none."""
        vx, vy = (np.unique(0.0 - bank[:, row, 2]) for row in (0, 1))
        if len(vx) * len(vy) != len(bank):
            return None
        grid = cls(vx, vy)
        return grid if np.array_equal(grid.bank(), bank) else None

    def __len__(self) -> int:
        return len(self.vx) * len(self.vy)

    def bank(self, seconds_per_tick: float = 1.0) -> FloatArray:
        """Returns the matrices that map [x, y, t] to [x - vx t, y - vy t, t]. By default t is in seconds."""
        bank = np.tile(np.eye(3), (len(self), 1, 1))
        bank[:, 0, 2] -= np.repeat(self.vx, len(self.vy)) * seconds_per_tick
        bank[:, 1, 2] -= np.tile(self.vy, len(self.vx)) * seconds_per_tick
        return bank

    def velocity(self, index: int) -> Velocity:
        """Returns the velocity that matrix `index` undoes."""
        x_index, y_index = divmod(index, len(self.vy))
        return float(self.vx[x_index]), float(self.vy[y_index])

    def on_edge(self, index: int) -> bool:
        """Returns whether velocity `index` is at either end of an axis. An axis with one speed has no edge."""
        x_index, y_index = divmod(index, len(self.vy))
        return _is_at_end(self.vx, x_index) or _is_at_end(self.vy, y_index)

    def around(self, index: int) -> "VelocityGrid":
        """Returns a finer grid between the neighbours of velocity `index`, which it includes."""
        x_index, y_index = divmod(index, len(self.vy))
        return VelocityGrid(_refine_axis(self.vx, x_index), _refine_axis(self.vy, y_index))


def _is_at_end(axis: FloatArray, index: int) -> bool:
    return len(axis) > 1 and index in (0, len(axis) - 1)


def _refine_axis(axis: FloatArray, index: int) -> FloatArray:
    neighbours = axis[max(index - 1, 0)], axis[min(index + 1, len(axis) - 1)]
    return np.unique([np.linspace(axis[index], end, _REFINEMENT_FACTOR + 1) for end in neighbours])
