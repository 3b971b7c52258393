"""Scores a window of events against a bank: the variance of the image that each matrix warps them into."""

import weakref
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from persist.array_types import Array
from persist.compute.backends import select_backend
from persist.data.particles import as_batch, extract_polarity, get_times
from persist.data.stream_description import parse_sensor_size
from persist.data.tables import get_column_time_unit
from persist.data.time_units import TIME_UNITS, merge_stated_units, resolve_time_unit
from persist.errors import Closed, InputError
from persist.jit.compiler import compiled
from persist.motion.backends.base import ScoringBackend, ScoringOptions
from persist.motion.backends.cpu import CpuScoringBackend
from persist.motion.backends.cpu_scoring import render_image
from persist.motion.backends.events import split_columns
from persist.motion.backends.hot_pixels import parse_hot_pixels
from persist.motion.warps.linear import encode_bank
from persist.validation import require_one_of

MAX_SENSOR_SIDE = 4096  # one row of float64 cells fits the shared memory of every supported GPU
_MIN_FLOAT_MICROSECONDS = 100  # nothing moves within fewer, so floats such as 0.0, 1.0 and 2.0 are seconds
_REST_INDEX = -1  # of the identity, which `encode_bank` appends


@dataclass(frozen=True, eq=False)
class Scores:
    """One window's result. `events + left_out + hot_events` is the number of events passed to `score`."""

    scores: Array  # (M,) float64
    winner: int | None  # None if the window is empty or has no time span
    rest: float  # the score with no warp
    events: int
    left_out: int  # off the sensor, or not finite
    hot_events: int
    image: Array | None = None  # (height, width): the winner's, or the raw image if there is no winner
    raw_image: Array | None = None


@compiled()
def _compute_variances(moments: Any, pixel_count: int, variances: Any) -> int:
    """Returns the first index of the highest variance, excluding the last, which is the score at rest."""
    best_index = 0
    for index in range(len(variances)):
        mean = moments[index, 0] / pixel_count
        variances[index] = max(moments[index, 1] / pixel_count - mean**2, 0.0)
        if index + 1 < len(variances) and variances[index] > variances[best_index]:
            best_index = index
    return best_index


class Scorer:
    """Scores windows of [x, y, t] events. Not thread-safe.

    The matrices act on [x, y, dt], with dt in seconds since the earliest scored event, and their first two
    outputs are the pixel. Without a `time_unit`, each window's unit is inferred as a file's is.
    `hot_pixels` is "filter", "keep", or a bool mask of shape (height, width) that is True on hot pixels.
    """

    def __init__(
        self,
        bank: ArrayLike,
        sensor: tuple[int, int],
        backend: str = "auto",
        hot_pixels: str | ArrayLike = "filter",
        voting: str = "nearest",
        polarity: bool = False,
        time_unit: str | None = None,
    ) -> None:
        require_one_of("backend", backend, ("auto", "gpu", "cpu"))
        require_one_of("voting", voting, ("nearest", "bilinear"))
        if time_unit is not None:
            require_one_of("time_unit", time_unit, TIME_UNITS)
        if not isinstance(polarity, bool | np.bool_):
            raise InputError(
                f"polarity must be True or False, not a value of type {type(polarity).__name__}; "
                "pass the events' polarity to score()"
            )
        self.sensor = validate_sensor(sensor)
        self._parameters = encode_bank(bank)
        self.time_unit = time_unit
        self._input_count: int | None = None  # of the loaded window; None if there is none
        options = ScoringOptions(
            *self.sensor,
            hot_pixel_mask=parse_hot_pixels(hot_pixels, *self.sensor),
            is_bilinear=voting == "bilinear",
            has_polarity=bool(polarity),
        )
        self._options = options
        self.scoring_backend, self.reason = select_backend(
            backend, lambda: _create_gpu_backend(options), lambda: CpuScoringBackend(options)
        )
        self.backend = self.scoring_backend.name
        self._finalizer = weakref.finalize(self, self.scoring_backend.close)

    def score(self, events: ArrayLike, polarity: ArrayLike | None = None, *, image: bool = False) -> Scores:
        """Scores one window, and keeps it for `rescore`. `polarity` overrides the events' field p."""
        self._require_open()
        self._input_count = None
        batch, _ = as_batch(events)
        weights = None
        if self._options.has_polarity:
            weights = extract_polarity(batch, polarity)
            if weights is None and len(batch):
                raise InputError(
                    "polarity=True needs the events' polarity: pass it to score(), or as a field p"
                )
        elif polarity is not None:
            extract_polarity(batch, polarity)  # unused, but still validated
        seconds_per_tick = TIME_UNITS[self._resolve_time_unit(batch)]
        self.scoring_backend.load_window(split_columns(batch, weights, seconds_per_tick))
        self._input_count = len(batch)
        return self._score_window(self._parameters, self._input_count, image)

    def rescore(self, bank: ArrayLike, image: bool = False) -> Scores:
        """Scores the last window against another bank. The next `score` uses the scorer's own bank again."""
        self._require_open()
        if self._input_count is None:
            raise InputError("there is no window to rescore; call score() first")
        return self._score_window(encode_bank(bank), self._input_count, image)

    def _resolve_time_unit(self, batch: Array) -> str:
        stated_unit = merge_stated_units(self.time_unit, get_column_time_unit(batch.dtype))
        if stated_unit in TIME_UNITS:
            return stated_unit
        times = get_times(batch)
        unit = resolve_time_unit(times, stated_unit).require_unit()
        is_short_float_window = (
            unit == "us"
            and times.dtype.kind == "f"
            and not np.count_nonzero(np.abs(times[np.isfinite(times)]) >= _MIN_FLOAT_MICROSECONDS)
        )
        return "s" if is_short_float_window else unit

    def _score_window(self, parameters: Array, input_count: int, with_images: bool) -> Scores:
        width, height = self.sensor
        variances = np.empty(len(parameters))
        best_index = _compute_variances(
            self.scoring_backend.compute_moments(parameters), width * height, variances
        )
        event_count, hot_event_count, span = self.scoring_backend.get_counts()
        winner = best_index if span else None
        image = raw_image = None
        if with_images:
            window = self.scoring_backend.read_window()
            image, raw_image = (
                render_image(parameters[index], window, width, height, self._options.is_bilinear)
                for index in (_REST_INDEX if winner is None else winner, _REST_INDEX)
            )
        scores = variances[:_REST_INDEX]
        rest = float(variances[_REST_INDEX])
        left_out = input_count - event_count - hot_event_count
        return Scores(scores, winner, rest, event_count, left_out, hot_event_count, image, raw_image)

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise Closed("the scorer is closed")

    def close(self) -> None:
        self._input_count = None
        self._finalizer()

    def __repr__(self) -> str:
        if not hasattr(self, "_finalizer"):  # a debugger may ask during construction
            return "<Scorer>"
        matrix_count = len(self._parameters[:_REST_INDEX])
        voting = "bilinear" if self._options.is_bilinear else "nearest"
        state = "" if self._finalizer.alive else ", closed"
        options = f"sensor={self.sensor}, voting={voting!r}"
        return f"<Scorer backend={self.backend!r}, matrices={matrix_count}, {options}{state}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _create_gpu_backend(options: ScoringOptions) -> ScoringBackend:
    from persist.motion.backends.gpu import GpuScoringBackend

    return GpuScoringBackend(options)


def validate_sensor(sensor: tuple[int, int]) -> tuple[int, int]:
    width, height = parse_sensor_size(sensor)
    if not (1 <= width <= MAX_SENSOR_SIDE and 1 <= height <= MAX_SENSOR_SIDE):
        raise InputError(
            f"sensor must be (width, height), integers from 1 to {MAX_SENSOR_SIDE}, not {sensor!r}"
        )
    return width, height
