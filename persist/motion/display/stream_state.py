"""What the live page shows about one stream: its state, its latest results and their history."""

import math
from collections import deque
from typing import Literal, NamedTuple

from persist.data.time_units import TIME_UNITS
from persist.motion.display.encoding import JsonObject, encode_number, encode_result
from persist.motion.search import Motion
from persist.motion.windows import Window

type ConnectionState = Literal["open", "disconnected", "ended"]

IDLE_SECONDS = 2.0  # without events, after which an open stream is no longer shown as live
ERROR_NOTICE_SECONDS = 60.0
MAX_HISTORY_POINTS = 1000


class _TimedResult(NamedTuple):
    result: JsonObject
    created_at: float


class _HistoryPoint(NamedTuple):
    """Sent as a JSON array."""

    time_s: float  # of the window's middle, since the stream's first window began
    estimate: tuple[float, ...] | None
    uncertainty: float | None


class StreamState:
    """Not thread-safe. Attributes whose names end in `_at` are on the monotonic clock."""

    def __init__(self, stream_id: str, name: str, now: float) -> None:
        self.id = stream_id
        self.name = name
        self.connection: ConnectionState = "open"
        self.sensor: tuple[int, int] | None = None
        self.last_event_at = now
        self.requested_at = -math.inf
        self.unrendered_motion: Motion | None = None
        self.pictures: JsonObject | None = None
        self.pictures_version = 0
        self.history_version = 0
        self._error: str | None = None
        self._error_at = -math.inf
        self._is_failing = False  # there has been no result since the error
        self._latest: _TimedResult | None = None
        self._latest_full: _TimedResult | None = None
        self._latest_full_estimate: _TimedResult | None = None
        self._latest_partial_estimate: _TimedResult | None = None
        self._history: deque[_HistoryPoint] = deque(maxlen=MAX_HISTORY_POINTS)
        self._partial_point: _HistoryPoint | None = None
        self._segment: int | None = None
        self._segment_start: float = 0  # in the stream's unit
        self._segment_start_s = 0.0  # on the history's axis
        self._end_s = 0.0

    def add_motion(self, motion: Motion, version: int, now: float) -> None:
        """A partial window never replaces a full one, either in the headline or in the pictures."""
        self.sensor = motion.sensor
        self._is_failing = False
        self.history_version = version
        self._latest = _TimedResult(encode_result(motion), now)
        point = self._create_point(motion)
        if motion.window.partial:
            self._partial_point = point
            if motion.estimate is not None:
                self._latest_partial_estimate = self._latest
            if self._latest_full is None:
                self.unrendered_motion = motion
            return
        self._partial_point = None
        self._latest_full = self._latest
        self.unrendered_motion = motion
        if motion.estimate is not None:
            self._latest_full_estimate = self._latest
        if point is not None:
            self._history.append(point)

    def record_error(self, message: str, now: float) -> bool:
        """Returns False if the previous error is still shown."""
        is_first_error = now - self._error_at >= ERROR_NOTICE_SECONDS
        self._error = message
        self._error_at = now
        self._is_failing = True
        return is_first_error

    def get_activity(self, now: float) -> str:
        """Returns "live", "idle", "disconnected" or "ended"."""
        if self.connection != "open":
            return self.connection
        return "live" if now - self.last_event_at < IDLE_SECONDS else "idle"

    def encode_summary(self, now: float, is_displayed: bool) -> JsonObject:
        """An error is shown for a limited time, unless it is why the displayed stream has no newer result."""
        has_notice = now - self._error_at < ERROR_NOTICE_SECONDS or (is_displayed and self._is_failing)
        return {
            "id": self.id,
            "name": self.name,
            "sensor": self.sensor,
            "activity": self.get_activity(now),
            "error": self._error if has_notice else None,
        }

    def encode_results(self, now: float) -> JsonObject:
        """`newer` is the latest result, unless that is the headline."""
        headline = self._latest_full_estimate or self._latest_partial_estimate
        newer = self._latest.result if self._latest and self._latest is not headline else None
        if headline is None:
            return {"headline": None, "newer": newer}
        is_superseded = self._latest_full is not None and self._latest_full is not headline
        is_stale = is_superseded or self._is_failing or self.get_activity(now) != "live"
        return {
            "headline": headline.result | {"age_s": now - headline.created_at, "stale": is_stale},
            "newer": newer,
        }

    def encode_history(self) -> JsonObject:
        return {"full": list(self._history), "partial": self._partial_point}

    def _create_point(self, motion: Motion) -> _HistoryPoint | None:
        time_s = self._compute_middle_time(motion.window)
        if time_s is None:
            return None
        return _HistoryPoint(time_s, motion.estimate, encode_number(motion.uncertainty))

    def _compute_middle_time(self, window: Window) -> float | None:
        """After the stream's clock restarts, the history's axis continues from the previous window."""
        if window.start is None:
            return None
        if window.segment != self._segment:
            self._segment = window.segment
            self._segment_start = window.start
            self._segment_start_s = self._end_s
        start_s = self._segment_start_s + (window.start - self._segment_start) * TIME_UNITS[window.time_unit]
        if not math.isfinite(start_s + window.span_s):
            return None
        self._end_s = start_s + window.span_s
        return start_s + window.span_s / 2
