"""Tracks the motion in one stream, from a file or a service: sizes its sensor, and searches each window."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from persist.array_types import Array
from persist.data.camera import Camera
from persist.errors import InputError
from persist.files import Mask
from persist.motion.growth import WindowGrower
from persist.motion.scorer import MAX_SENSOR_SIDE, Scorer, validate_sensor
from persist.motion.search import Candidates, Motion, Search, resolve_model
from persist.motion.windows import Window, Windows, get_pixel_columns

type Sensor = tuple[int, int]  # (width, height)

_MIN_DEFAULT_WINDOW_SIZE = 20_000
_PIXELS_PER_EVENT = 4
_MAX_CACHED_SEARCHES = 8
_EVENTS_PER_OUTLIER = 1000  # at most one event in this many, or a single one, is taken for corrupt
_MIN_EVENTS_FOR_OUTLIERS = 100
_OUTLIER_RATIO = 2


@dataclass(frozen=True, eq=False)
class MotionSettings:
    """Validated as early as possible, since a live stream's particles cannot be received again after an error."""

    candidates: Candidates = field(default_factory=Candidates)
    sensor: Sensor | None = None
    window_size: int | None = None
    window_duration_s: float | None = None
    backend: str = "auto"
    hot_pixels: str | Mask = "filter"  # or "keep"
    voting: str = "nearest"
    polarity: bool = False
    model: str = "translation"
    camera: Camera | None = None

    def __post_init__(self) -> None:
        resolve_model(self.model, self.camera, self.candidates)
        self.resolve_sensor(None)

    def resolve_sensor(self, declared_sensor: Sensor | None) -> Sensor | None:
        """Returns the size from these settings, or else that of the stream, the mask or the camera, or else None."""
        mask = self.hot_pixels if isinstance(self.hot_pixels, Mask) else None
        mask_sensor = mask.sensor if mask else None
        camera_sensor = self.camera.sensor if self.camera else None
        sensor = self.sensor or declared_sensor or mask_sensor or camera_sensor
        if sensor:
            validate_sensor(sensor)
            if self.camera:
                self.camera.validate_sensor(sensor)
            if mask:
                mask.image(sensor)  # raises if the mask does not fit
        return sensor

    def check_polarity(self, polarity: Array | None) -> None:
        if self.polarity and polarity is None:
            raise InputError("these events have no polarity; drop --polarity")


def _get_default_window_size(sensor: Sensor) -> int:
    """Returns enough events for edges to move by several pixels."""
    width, height = sensor
    return max(_MIN_DEFAULT_WINDOW_SIZE, width * height // _PIXELS_PER_EVENT)


def _compute_side(coordinates: Array, min_side: int) -> int:
    """Returns the pixels that `coordinates` need, apart from a few that lie far beyond all the others."""
    highest = float(np.fmax.reduce(coordinates, initial=0))
    if highest + 0.5 < min_side:
        return min_side
    values = np.append(coordinates[np.isfinite(coordinates)].astype(np.float64), [0, 0])
    rank = -1 - max(len(values) // _EVENTS_PER_OUTLIER, 1)
    bulk_side = max(float(np.partition(values, rank)[rank]) + 1, min_side)
    limit = MAX_SENSOR_SIDE - 0.5
    if bulk_side > MAX_SENSOR_SIDE:
        limit = math.inf
    elif len(values) >= _MIN_EVENTS_FOR_OUTLIERS:
        limit = min(_OUTLIER_RATIO * bulk_side, limit)
    return max(min_side, int(values[values < limit].max() + 0.5) + 1)


def compute_extent(events: Array, min_sensor: Sensor = (1, 1)) -> Sensor:
    """Returns the smallest sensor of at least `min_sensor` that contains the events, apart from corrupt ones."""
    width, height = map(_compute_side, get_pixel_columns(events), min_sensor)
    if max(width, height) > MAX_SENSOR_SIDE:
        raise InputError(
            f"the events reach x={width - 1:.6g}, y={height - 1:.6g}, beyond any sensor; "
            "check the columns, or give --sensor to leave such events out"
        )
    return width, height


class SearchCache:
    """Streams with the same sensor and time unit share a search, which keeps no state between windows."""

    def __init__(self, settings: MotionSettings) -> None:
        self.settings = settings
        # An evicted search's scorer is closed by its finalizer.
        self.get_search = functools.lru_cache(_MAX_CACHED_SEARCHES)(self._create_search)

    def _create_search(self, sensor: Sensor, time_unit: str) -> Search:
        settings = self.settings
        hot_pixels = settings.hot_pixels
        return Search(
            settings.candidates,
            sensor,
            backend=settings.backend,
            hot_pixels=hot_pixels.image(sensor) if isinstance(hot_pixels, Mask) else hot_pixels,
            voting=settings.voting,
            polarity=settings.polarity,
            time_unit=time_unit,
            model=settings.model,
            camera=settings.camera,
        )

    def render_motion(self, motion: Motion, with_score_map: bool = True) -> Motion:
        """Returns a result of one of these searches, with its images."""
        return self.get_search(motion.sensor, motion.window.time_unit).render(motion, with_score_map)

    def describe_backend(self) -> str:
        """Returns the backend and why it was chosen. It raises if that cannot start, so call it before receiving."""
        with Scorer(np.eye(3), (1, 1), self.settings.backend) as scorer:
            return f"backend {scorer.backend} ({scorer.reason})"

    def close(self) -> None:
        self.get_search.cache_clear()


class StreamTracker:
    """If no sensor is stated, it uses the extent of the events so far, starting from `initial_extent`."""

    def __init__(
        self,
        searches: SearchCache,
        declared_sensor: Sensor | None,
        time_unit: str,
        log_message: Callable[[str], None],
        initial_extent: Sensor | None = None,
    ) -> None:
        settings = searches.settings
        self._searches = searches
        self._time_unit = time_unit
        self._log_message = log_message
        self._segment = 0
        self._prior: tuple[float, ...] | None = None  # the last estimate of a full window

        stated_sensor = settings.resolve_sensor(declared_sensor)
        self._infers_sensor = not stated_sensor
        self.sensor = stated_sensor or initial_extent or (1, 1)
        if self._infers_sensor and isinstance(settings.hot_pixels, Mask):
            width, height = np.maximum(
                settings.hot_pixels.hot.max(axis=0, initial=0) + 1, self.sensor
            ).tolist()
            self.sensor = validate_sensor((width, height))

        self._infers_window_size = not (settings.window_size or settings.window_duration_s)
        window_size = (
            _get_default_window_size(self.sensor) if self._infers_window_size else settings.window_size
        )
        should_grow = self._infers_window_size and settings.candidates.is_automatic
        self._grower = WindowGrower() if should_grow else None
        self.windows = Windows(
            time_unit, window_size, settings.window_duration_s, yields_empty_ends=should_grow
        )
        # The stream's first events, for as long as the first window's size depends on their extent.
        self._first_batches: list[Array] | None = None
        self._first_event_count = 0
        if stated_sensor or initial_extent:
            self._log_sizes()
        elif self._infers_window_size:
            self._first_batches = []

    def add_events(self, events: Array, polarity: Array | None = None) -> Iterator[Window]:
        """Yields the windows that these events close. Exhaust the iterator before the next call.

        An inferred sensor is fitted one event before the first default window would close, so that a large
        sensor's first window is not sized for a small one.
        """
        while self._first_batches is not None and len(events):
            count = min(self.windows.count - 1 - self._first_event_count, len(events))
            yield from self.windows.add(events[:count], None if polarity is None else polarity[:count])
            self._first_batches.append(events[:count])
            self._first_event_count += count
            events = events[count:]
            polarity = None if polarity is None else polarity[count:]
            if self._first_event_count == self.windows.count - 1:
                with suppress(InputError):  # `fit_sensor` raises it for the window that holds those events
                    self._fit_events(np.concatenate(self._first_batches))
            if self._first_event_count == self.windows.count - 1:  # the window did not grow
                self._first_batches = None
        if len(events):
            yield from self.windows.add(events, polarity)

    def fit_sensor(self, window: Window) -> Sensor:
        """Returns the sensor for scoring `window`. It may resize the next window, so call it before that closes."""
        self._fit_events(window.events)
        return self.sensor

    def _fit_events(self, events: Array) -> None:
        if self._infers_sensor and (sensor := compute_extent(events, self.sensor)) != self.sensor:
            self.sensor = sensor
            if self._infers_window_size:
                self.windows.count = _get_default_window_size(sensor)
            self._log_sizes()

    def find_motion(self, window: Window, sensor: Sensor) -> Motion | None:
        """Returns None if a default window is still growing: its events then go into a later result.

        This may run in a different thread from `windows` and `fit_sensor`.
        """
        self._searches.settings.check_polarity(window.polarity)
        scored_window = self._grower.add_window(window) if self._grower else window
        if scored_window is None:
            return None
        if window.segment != self._segment:
            self._segment = window.segment
            self._prior = None
            self._log_message(
                f"the clock restarted: segment {window.segment} begins with window {scored_window.index}"
            )
        try:
            motion = self._searches.get_search(sensor, self._time_unit).find(scored_window, prior=self._prior)
        except InputError:
            if self._grower and not window.partial:
                self._grower.discard_window()
            raise
        # A partial result leaves no trace, so that the full ones do not depend on when a live stream was polled.
        if not window.partial:
            if self._grower and not self._grower.accept_motion(motion):
                return None
            self._prior = motion.estimate or self._prior
        return motion

    def _log_sizes(self) -> None:
        width, height = self.sensor
        duration_s = self._searches.settings.window_duration_s
        window_size = f"{duration_s * 1000:g} ms" if duration_s else f"{self.windows.count:,} events"
        if self._grower:
            window_size += ", or more where they move little"
        note = " (the events' extent; --sensor sets it)" if self._infers_sensor else ""
        self._log_message(f"sensor {width}x{height}{note}, windows of {window_size}")
