"""Finds the motion in one window: by the estimator, or among given candidates, whose winner the estimator tests."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from persist.array_types import Array
from persist.banks import Velocity, VelocityGrid, extract_velocity
from persist.data.camera import Camera
from persist.data.matrices import validate_matrices
from persist.errors import InputError
from persist.motion import support
from persist.motion.estimator import Estimate, Estimator, ScoreMap
from persist.motion.geometry import validate_camera
from persist.motion.scorer import Scorer, Scores
from persist.motion.warps.linear import require_bank_in_seconds
from persist.motion.warps.models import MODELS, ROTATION, TRANSLATION, Model
from persist.motion.windows import Window
from persist.validation import require_one_of

NO_EVENTS = "no events"
NO_TIME_SPAN = "the events have no time span"
NOT_A_VELOCITY = "the winning matrix is not a velocity"
NOT_THE_PEAK = "the winning candidate is not the motion that the events show"

# The step of a fitted axis is measured in the pixels that an event moves across the window.
_FITTED_AXIS_STEPS = np.arange(-16, 17)
_MIN_STEP_PX = 2.0  # about the width of a peak
_STEPS_ACROSS_SENSOR = 120
_MAX_WIDENINGS = 2
_MAX_REFINEMENTS = 4
_TARGET_STEP_PX = 0.15
_NOISE_COEFFICIENT = 0.5  # a score's relative noise is this divided by the square root of the event count
_MIN_SCALE = 0.999  # that a matrix may apply to the image, in any direction
_RELATIVE_WINNER_TOLERANCE = 0.2  # with several depths in a scene, the voting rules differ by this much
_MIN_FALLBACK_PX = 5.0  # a slower winner of the fitted grid is within the estimator's own reach
_MAX_MAGNITUDE = 1e30  # of a span or a speed, which the kernels hold in float32
_SIGNIFICANT_DIGITS = 6
_UNCERTAINTY_DIGITS = 3


@dataclass(frozen=True, eq=False)
class Candidates:
    """A `bank`, or speeds in px/s. An axis that is None is fitted to each window.

    With no arguments there is no fixed set of candidates, and the estimator finds the motion.
    """

    vx: Array | None = None
    vy: Array | None = None
    bank: Array | None = None
    refine: bool | None = None  # None refines only if `vx`, `vy` and `bank` are all None

    def __post_init__(self) -> None:
        require_bank_in_seconds(self.bank)
        self.create_grid(_FITTED_AXIS_STEPS)  # raises now if an axis is invalid or the grid is too large
        if self.bank is not None:
            bank = validate_matrices(self.bank, np.dtype(np.float64))
            _reject_shrinking_matrices(bank)
            object.__setattr__(self, "bank", bank)

    @property
    def is_automatic(self) -> bool:
        return self.vx is None and self.vy is None and self.bank is None and self.refine is not False

    def create_grid(self, fitted_axis: Array) -> VelocityGrid:
        """Returns the grid in which `fitted_axis` replaces each axis that is None."""
        return VelocityGrid(*(fitted_axis if axis is None else axis for axis in (self.vx, self.vy)))


def _reject_shrinking_matrices(bank: Array) -> None:
    scales = np.linalg.svd(bank[:, :2, :2], compute_uv=False)[:, -1]
    if (scales < _MIN_SCALE).any():
        index = int(scales.argmin())
        raise InputError(
            f"matrix {index} of the bank shrinks the image to {scales[index]:.3g} of its size in one direction. "
            "That piles events up and raises the score whatever the motion; remove such matrices"
        )


def resolve_model(name: str, camera: Camera | None, candidates: Candidates) -> Model:
    """Raises if the model cannot be used with `camera` and `candidates`."""
    require_one_of("model", name, tuple(MODELS))
    validate_camera(MODELS[name], camera)
    if camera is not None and not candidates.is_automatic:
        raise InputError(
            "given candidates are scored on the sensor's own pixels, so they take no calibration; "
            "omit --vx, --vy, --transforms and --no-refine"
        )
    return MODELS[name]


@dataclass(frozen=True, eq=False)
class Motion:
    """The result for one window. `estimate` is None exactly if `reason` is not."""

    window: Window
    sensor: tuple[int, int]
    model: Model
    coarse: Scores  # the counts of events; with given candidates, also their scores before refinement
    rest: float  # the score with no warp
    estimate: tuple[float, ...] | None = None  # on `model.axis_names`, in `model.unit`
    uncertainty: float | None = None  # in `model.unit`: the error is within it about 95 times in 100
    reason: str | None = None
    displacement_px: float | None = None  # how far the estimate moves events across the window
    score: float | None = None
    grid: VelocityGrid | None = None  # that of `coarse`, if it has one
    matrix: int | None = None  # the winner's index, for a bank that is not a grid
    edge: bool = False  # the winner lies on the grid's edge, so a better velocity may lie beyond it
    raw_image: Array | None = None
    image: Array | None = None  # the raw image if nothing won
    score_map: ScoreMap | None = None  # only with the images, and not for a bank that is not a grid

    @property
    def velocity(self) -> Velocity | None:
        """(vx, vy) in px/s."""
        return (self.estimate[0], self.estimate[1]) if self.estimate and self.model is TRANSLATION else None

    @property
    def angular_velocity(self) -> tuple[float, ...] | None:
        """The camera's (wx, wy, wz) in rad/s, with x right, y down and z forward."""
        return self.estimate if self.model is ROTATION else None

    @property
    def gain(self) -> float | None:
        """The ratio of the score to the score at rest."""
        return self.score / self.rest if self.score is not None and self.rest else None


class _GridResult(NamedTuple):
    grid: VelocityGrid
    scores: Scores
    winner: int


class Search:
    """A result depends on no earlier call. The arguments from `sensor` to `time_unit` are those of `Scorer`.

    `model` is "translation" or "rotation". A `camera` undistorts the events, and rotation needs one.
    """

    def __init__(
        self,
        candidates: Candidates,
        sensor: tuple[int, int],
        backend: str = "auto",
        hot_pixels: str | ArrayLike = "filter",
        voting: str = "nearest",
        polarity: bool = False,
        time_unit: str | None = None,
        *,
        model: str = "translation",
        camera: Camera | None = None,
    ) -> None:
        self._model = resolve_model(model, camera, candidates)
        self._has_camera = camera is not None
        self._candidates = candidates
        self._time_unit = time_unit
        self._has_polarity = polarity
        self._loaded_window: Window | None = None
        self._bank = candidates.bank  # None if a grid is fitted to each window
        self._grid = None
        if candidates.bank is not None:
            self._grid = VelocityGrid.from_bank(candidates.bank)
        elif candidates.vx is not None and candidates.vy is not None:
            self._grid = VelocityGrid(candidates.vx, candidates.vy)
            self._bank = self._grid.bank()
        self._bank_velocities = None  # of a bank that is not a grid
        if self._bank is not None and self._grid is None:
            self._bank_velocities = np.array(list(filter(None, map(extract_velocity, self._bank))))
        initial_bank = np.eye(3) if self._bank is None else self._bank
        self.scorer = Scorer(initial_bank, sensor, backend, hot_pixels, voting, polarity, time_unit)
        try:
            self._estimator = Estimator(self._model, self.scorer.sensor, camera, self.scorer.scoring_backend)
        except BaseException:
            self.scorer.close()
            raise

    def find(self, window: Window, images: bool = False, *, prior: ArrayLike | None = None) -> Motion:
        """`prior` is an earlier `estimate`. The search starts there unless another start is clearly sharper."""
        scores = self._load_window(window)
        motion = Motion(window, self.scorer.sensor, self._model, scores, scores.rest)
        if scores.winner is None:
            motion = replace(motion, reason=NO_TIME_SPAN if scores.events else NO_EVENTS)
        elif self._candidates.is_automatic:
            motion = self._estimate_motion(motion, None if prior is None else self._parse_prior(prior))
        elif self._bank_velocities is None:
            motion = self._search_grid(motion, scores.winner)
        else:
            motion = self._search_bank(motion, scores.winner)
        return self.render(motion) if images else motion

    def render(self, motion: Motion, with_score_map: bool = True) -> Motion:
        """Returns an earlier result of this search, with its images."""
        if motion.window is not self._loaded_window:
            self._load_window(motion.window)
        motion = self._add_images(motion)
        return self._add_score_map(motion) if with_score_map else motion

    def _load_window(self, window: Window) -> Scores:
        self._loaded_window = None
        if self._time_unit not in (None, window.time_unit):
            raise InputError(
                f"the window's times are in {window.time_unit}, but time_unit is {self._time_unit!r}"
            )
        self.scorer.time_unit = window.time_unit
        scores = self.scorer.score(window.events, window.polarity if self._has_polarity else None)
        if scores.winner is not None and not 1 / _MAX_MAGNITUDE < window.span_s < _MAX_MAGNITUDE:
            raise InputError(
                f"a window spans {window.span_s:g} s, which fits no speed; check the times and their unit"
            )
        self._estimator.load_window()
        self._loaded_window = window
        return scores

    def _parse_prior(self, prior: ArrayLike) -> Array:
        names = self._model.axis_names
        with suppress(TypeError, ValueError):
            values = np.asarray(prior, np.float64)
            if values.shape == (len(names),) and (np.abs(values) < _MAX_MAGNITUDE).all():
                return values
        raise InputError(f"prior must be the finite numbers ({', '.join(names)}), not {prior!r:.80}")

    def _estimate_motion(self, motion: Motion, prior: Array | None) -> Motion:
        estimate = self._estimator.estimate_motion(prior)
        if estimate.reason not in (None, support.TOO_FEW_EVENTS) and not self._has_camera:
            estimate = self._estimate_from_fitted_grid(motion.window.span_s) or estimate
        values = tuple(_round_to_digits(value, _SIGNIFICANT_DIGITS) for value in estimate.values.tolist())
        if self._has_camera:
            score, rest = self._estimator.compute_scores(np.array([values, np.zeros(len(values))])).tolist()
            motion = replace(motion, rest=rest)
        if estimate.reason:
            return replace(motion, reason=estimate.reason)
        if not self._has_camera:
            score = float(self.scorer.rescore(_create_velocity_matrix(values)).scores[0])
        uncertainty = _round_to_digits(estimate.uncertainty, _UNCERTAINTY_DIGITS)
        return replace(
            motion,
            estimate=values,
            uncertainty=uncertainty,
            displacement_px=estimate.displacement_px,
            score=score,
        )

    def _estimate_from_fitted_grid(self, span_s: float) -> Estimate | None:
        """A fast, fine texture leaves no trace at the estimator's coarse levels, but whole pixels resolve it."""
        result = self._fit_grid(span_s)
        velocity = np.array(result.grid.velocity(result.winner))
        if math.hypot(*velocity) * span_s < _MIN_FALLBACK_PX:
            return None
        estimate = self._estimator.estimate_near(velocity, np.ones(2, bool))
        return None if estimate.reason else estimate

    def _search_grid(self, motion: Motion, winner: int) -> Motion:
        span_s = motion.window.span_s
        result = (
            self._fit_grid(span_s) if self._grid is None else _GridResult(self._grid, motion.coarse, winner)
        )
        grid = result.grid
        motion = replace(motion, coarse=result.scores, grid=grid)
        is_on_edge = grid.on_edge(result.winner)
        if self._candidates.refine:
            result = self._refine_result(result, span_s)
        velocities = np.stack(np.meshgrid(result.grid.vx, result.grid.vy), axis=-1).reshape(-1, 2)
        score = float(result.scores.scores[result.winner])
        motion = self._test_winner(motion, result.grid.velocity(result.winner), score, velocities)
        return motion if motion.reason else replace(motion, edge=is_on_edge)

    def _search_bank(self, motion: Motion, winner: int) -> Motion:
        assert self._bank is not None and self._bank_velocities is not None
        velocity = extract_velocity(self._bank[winner])
        score = float(motion.coarse.scores[winner])
        if velocity is None:
            return replace(motion, reason=NOT_A_VELOCITY, score=score, matrix=winner)
        motion = self._test_winner(motion, velocity, score, self._bank_velocities)
        return motion if motion.reason else replace(motion, matrix=winner)

    def _test_winner(self, motion: Motion, velocity: Velocity, score: float, velocities: Array) -> Motion:
        """The winner stands if a supported peak lies uphill of it, and no candidate is much nearer that peak.

        An axis on which all `velocities` agree is taken as given.
        """
        is_free = (velocities != velocities[0]).any(axis=0)
        estimate = self._estimator.estimate_near(np.array(velocity), is_free if is_free.any() else ~is_free)
        if estimate.reason:
            return replace(motion, reason=estimate.reason)
        pixels_per_speed = float(self._estimator.pixels_per_value[0])
        distance = math.dist(velocity, estimate.values)
        min_distance = float(np.linalg.norm(velocities - estimate.values, axis=1).min())
        tolerance_px = max(support.MAX_ERROR_PX, _RELATIVE_WINNER_TOLERANCE * estimate.displacement_px)
        if distance * pixels_per_speed > max(tolerance_px, 2 * min_distance * pixels_per_speed):
            return replace(motion, reason=NOT_THE_PEAK)
        return replace(
            motion,
            estimate=velocity,
            uncertainty=_round_to_digits(distance + estimate.uncertainty, _UNCERTAINTY_DIGITS),
            displacement_px=math.hypot(*velocity) * pixels_per_speed,
            score=score,
        )

    def _add_images(self, motion: Motion) -> Motion:
        if self._has_camera:
            rest = np.zeros(len(self._model.axis_names))
            raw_image, image = self._estimator.render_images(np.array([rest, motion.estimate or rest]))
            return replace(motion, raw_image=raw_image, image=image)
        if motion.matrix is not None and self._bank is not None:
            matrix = self._bank[motion.matrix]
        else:
            matrix = _create_velocity_matrix(motion.estimate or (0.0, 0.0))
        rendered = self.scorer.rescore(matrix, image=True)
        return replace(motion, raw_image=rendered.raw_image, image=rendered.image)

    def _add_score_map(self, motion: Motion) -> Motion:
        grid = motion.grid
        if grid is not None:
            scores = motion.coarse.scores.reshape(len(grid.vx), len(grid.vy)).T
            return replace(motion, score_map=ScoreMap(grid.vx, grid.vy, scores))
        if self._candidates.is_automatic and motion.coarse.winner is not None:
            values = None if motion.estimate is None else np.array(motion.estimate)
            return replace(motion, score_map=self._estimator.compute_score_map(values))
        return motion

    def _fit_grid(self, span_s: float) -> _GridResult:
        """Doubles the step while the winner lies at the end of a fitted axis."""
        step_px = max(_MIN_STEP_PX, max(self.scorer.sensor) / _STEPS_ACROSS_SENSOR)
        step = _round_to_digits(step_px / span_s, 2)  # two significant digits give readable speeds
        explicit_axes = (self._candidates.vx, self._candidates.vy)
        for widening in range(_MAX_WIDENINGS + 1):
            fitted_axis = _FITTED_AXIS_STEPS * step * 2**widening
            result = self._score_grid(self._candidates.create_grid(fitted_axis), (0.0, 0.0))
            speeds = zip(result.grid.velocity(result.winner), explicit_axes, strict=True)
            if all(abs(speed) < fitted_axis[-1] for speed, axis in speeds if axis is None):
                break
        return result

    def _refine_result(self, result: _GridResult, span_s: float) -> _GridResult:
        for _ in range(_MAX_REFINEMENTS):
            grid = result.grid
            step = max(np.diff(axis).max(initial=0) for axis in (grid.vx, grid.vy))
            if step * span_s < _TARGET_STEP_PX:
                break
            result = self._score_grid(grid.around(result.winner), grid.velocity(result.winner))
        return result

    def _score_grid(self, grid: VelocityGrid, prior_velocity: Velocity) -> _GridResult:
        """Scores within counting noise of the highest are tied, and the one nearest `prior_velocity` wins."""
        scores = self.scorer.rescore(grid.bank())
        noise = _NOISE_COEFFICIENT / math.sqrt(scores.events)
        tied_indices: list[int] = np.flatnonzero(scores.scores >= scores.scores.max() * (1 - noise)).tolist()
        winner = min(tied_indices, key=lambda index: math.dist(grid.velocity(index), prior_velocity))
        return _GridResult(grid, scores, winner)

    def close(self) -> None:
        self.scorer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _round_to_digits(value: float, significant_digits: int) -> float:
    return float(f"{value:.{significant_digits}g}") + 0.0  # adding 0.0 turns -0.0 into 0.0


def _create_velocity_matrix(velocity: tuple[float, ...]) -> Array:
    vx, vy = velocity
    return np.array([[1, 0, -vx], [0, 1, -vy], [0, 0, 1]])
