"""Reductions, which turn a particle's M projections into a few numbers, and their results.

Each works on `q[n, m] = bank[m] @ particle[n] + offsets[m]`. A `q` that is not finite matches nothing. They are
immutable values, and importing them loads neither numba nor CUDA.
"""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple, override

import numpy as np
from numpy.typing import ArrayLike

from persist.array_types import Array
from persist.errors import InputError
from persist.limits import MAX_MATRICES
from persist.validation import require_between, require_one_of

__all__ = [
    "Gate",
    "GateResult",
    "Histogram",
    "HistogramResult",
    "HistogramWindow",
    "Nearest",
    "NearestResult",
    "Reduction",
]

MAX_K = 16
MAX_AXIS_BINS = 1 << 20
MAX_HISTOGRAM_BINS = 1 << 28
MAX_WINDOW_WEIGHT = (
    2**31 - 1
)  # the sum of a window's absolute weights: counts then fit int32, and scores int64
SCORES = ("sum_of_squares", "peak")


class NearestResult(NamedTuple):
    """Both are (N, k), best first. Where fewer than k matrices match, the index is -1 and the distance is inf."""

    indices: Array
    squared_distances: Array


class GateResult(NamedTuple):
    """One entry for each hit, ordered by particle and then by matrix. `projections` is (K, 3), and holds `q`."""

    particle_indices: Array
    matrix_indices: Array
    projections: Array


class HistogramWindow(NamedTuple):
    """A closed window. `is_complete` is false if it lacks particles, or was cut short to avoid an overflow."""

    start_position: int
    particle_count: int
    scores: Array  # (M,) int64
    best_index: int
    peak_bins: Array | None  # (M, axes) for score="peak": the first bin, in C order, that holds the peak
    counts: Array | None  # (M, *bins) int32, with return_counts
    is_complete: bool


class HistogramResult(NamedTuple):
    """The open window's best matrix so far, or None while it is empty; and the windows that this call closed."""

    best_index: int | None
    best_score: int | None
    windows: list[HistogramWindow]


type ReductionResult = NearestResult | GateResult | HistogramResult


@dataclass(frozen=True, eq=False, init=False)
class Reduction:
    """The base of the three reductions. `offsets` is None, or a read-only (3,) or (M, 3) float64 array."""

    offsets: Array | None

    def _assign_fields(self, offsets: ArrayLike | None, **values: object) -> None:
        for name, value in (values | {"offsets": _parse_offsets(offsets)}).items():
            object.__setattr__(self, name, value)

    def _get_identity(self) -> tuple[object, ...]:
        offsets = None if self.offsets is None else (self.offsets.shape, self.offsets.tobytes())
        return type(self), offsets, *(getattr(self, field.name) for field in fields(self)[1:])

    @override
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Reduction) and self._get_identity() == other._get_identity()

    @override
    def __hash__(self) -> int:
        return hash(self._get_identity())

    def require_matrix_count(self, matrix_count: int) -> None:
        """Raise InputError unless this reduction can be used with a bank of `matrix_count` matrices."""
        if self.offsets is not None and self.offsets.ndim == 2 and len(self.offsets) != matrix_count:
            raise InputError(
                f"offsets has {len(self.offsets):,} rows, but the bank has {matrix_count:,} matrices"
            )


@dataclass(frozen=True, eq=False, init=False)
class Nearest(Reduction):
    """For each particle, the `k` matrices with the least `sum(axis_weights * q**2)`. Ties go to the lower index."""

    k: int
    axis_weights: tuple[float, ...]

    def __init__(
        self, k: int = 1, *, offsets: ArrayLike | None = None, axis_weights: ArrayLike = (1, 1, 1)
    ) -> None:
        k = _parse_integer("k", k, MAX_K)
        weights = _parse_vector("axis_weights", axis_weights)
        if not all(0 <= weight < math.inf for weight in weights):
            raise InputError(f"axis_weights must be finite and not negative, not {weights}")
        self._assign_fields(offsets, k=k, axis_weights=weights)


@dataclass(frozen=True, eq=False, init=False)
class Gate(Reduction):
    """Every pair of a particle and a matrix with `lower <= q < upper` on all three axes."""

    lower: tuple[float, ...]
    upper: tuple[float, ...]

    def __init__(self, lower: ArrayLike, upper: ArrayLike, *, offsets: ArrayLike | None = None) -> None:
        lower_bounds = _parse_vector("lower", lower)
        upper_bounds = _parse_vector("upper", upper)
        if not all(low <= high for low, high in zip(lower_bounds, upper_bounds, strict=True)):
            raise InputError(
                f"lower={lower_bounds} must not exceed upper={upper_bounds}, and neither may be NaN"
            )
        self._assign_fields(offsets, lower=lower_bounds, upper=upper_bounds)


@dataclass(frozen=True, eq=False, init=False)
class Histogram(Reduction):
    """One histogram of `q[..., axes]` for each matrix, accumulated over a window of particles.

    `bins` and `range` are those of `numpy.histogramdd`, but every bin is open above. A window closes when it has
    `window_size` particles, or before a particle whose time is at least `window_duration` after its first.
    """

    bins: tuple[int, ...]
    range: tuple[tuple[float, float], ...]
    axes: tuple[int, ...]
    window_size: int | None
    window_duration: int | float | None
    relative_time: bool
    score: Literal["sum_of_squares", "peak"]
    return_counts: bool
    weight_field: str | None

    def __init__(
        self,
        bins: ArrayLike,
        range: ArrayLike,
        *,
        axes: ArrayLike = (0, 1),
        offsets: ArrayLike | None = None,
        window_size: int | None = None,
        window_duration: float | None = None,
        relative_time: bool = False,
        score: Literal["sum_of_squares", "peak"] = "sum_of_squares",
        return_counts: bool = False,
        weight_field: str | None = None,
    ) -> None:
        axis_indices = _parse_axes(axes)
        require_one_of("score", score, SCORES)
        if window_size is not None:
            window_size = _parse_integer("window_size", window_size, MAX_WINDOW_WEIGHT)
        if weight_field is not None and not isinstance(weight_field, str):
            raise InputError(f"weight_field must be the name of a field, not {weight_field!r}")
        self._assign_fields(
            offsets,
            bins=_parse_bins(bins, axis_indices),
            range=_parse_range(range, axis_indices),
            axes=axis_indices,
            window_size=window_size,
            window_duration=None if window_duration is None else _parse_duration(window_duration),
            relative_time=bool(relative_time),
            score=score,
            return_counts=bool(return_counts),
            weight_field=weight_field,
        )


def _parse_numbers(name: str, value: Any, kinds: str = "iuf") -> Array:
    try:
        numbers = np.array(value)
    except (ValueError, TypeError):
        numbers = np.array(None)
    if numbers.dtype.kind not in kinds:
        raise InputError(
            f"{name} must hold {'real numbers' if 'f' in kinds else 'integers'}, not {value!r:.80}"
        )
    return numbers


def _parse_integer(name: str, value: Any, maximum: int) -> int:
    number = value.item() if isinstance(value, np.generic) else value
    require_between(name, number, 1, maximum, int)
    return int(number)


def _parse_duration(value: Any) -> int | float:
    duration = value.item() if isinstance(value, np.generic) else value
    if not (isinstance(duration, int | float) and 0 < duration < 2**63):
        raise InputError(f"window_duration must be a number above 0 and below 2**63, not {value!r}")
    return duration


def _parse_vector(name: str, value: ArrayLike) -> tuple[float, ...]:
    numbers = _parse_numbers(name, value)
    if numbers.shape not in ((), (3,)):
        raise InputError(f"{name} must be one number, or three for x, y and t, not shape {numbers.shape}")
    return tuple(np.broadcast_to(numbers, 3).astype(float).tolist())


def _parse_offsets(offsets: ArrayLike | None) -> Array | None:
    if offsets is None:
        return None
    numbers = _parse_numbers("offsets", offsets).astype(np.float64, order="C", copy=False)
    if numbers.shape[-1:] != (3,) or numbers.ndim > 2 or not 1 <= numbers.size // 3 <= MAX_MATRICES:
        raise InputError(f"offsets must have shape (3,) or (M, 3), not {numbers.shape}")
    if not np.isfinite(numbers).all():
        raise InputError("offsets must be finite")
    numbers.flags.writeable = False
    return numbers


def _parse_axes(axes: ArrayLike) -> tuple[int, ...]:
    numbers = np.atleast_1d(_parse_numbers("axes", axes, "iu"))
    indices = tuple(numbers.tolist())
    if numbers.ndim > 1 or not indices or len(set(indices) & {0, 1, 2}) != len(indices):
        raise InputError(f"axes must be one to three different indices out of 0, 1 and 2, not {axes!r}")
    return indices


def _parse_bins(bins: ArrayLike, axes: tuple[int, ...]) -> tuple[int, ...]:
    numbers = _parse_numbers("bins", bins, "iu")
    if numbers.shape not in ((), (len(axes),)):
        raise InputError(f"bins must have one count for each of axes={axes}, not {bins!r}")
    counts = tuple(
        _parse_integer("bins", count, MAX_AXIS_BINS) for count in np.broadcast_to(numbers, len(axes))
    )
    if math.prod(counts) > MAX_HISTOGRAM_BINS:
        raise InputError(f"bins={counts} make more than {MAX_HISTOGRAM_BINS:,} bins for each matrix")
    return counts


def _parse_range(bounds: ArrayLike, axes: tuple[int, ...]) -> tuple[tuple[float, float], ...]:
    numbers = np.atleast_2d(_parse_numbers("range", bounds)).astype(float)
    if numbers.shape != (len(axes), 2):
        raise InputError(f"range must have one (lower, upper) pair for each of axes={axes}, not {bounds!r}")
    pairs = tuple((lower, upper) for lower, upper in numbers.tolist())
    if not all(0 < upper - lower < math.inf for lower, upper in pairs):
        raise InputError(f"range must be finite, with each lower bound below its upper bound, not {pairs}")
    return pairs
