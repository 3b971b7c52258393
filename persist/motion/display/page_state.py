"""The live page's model. The threads that receive and score events update it, and request threads read it."""

import itertools
import re
import threading
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import NamedTuple

from persist.limits import MAX_PRODUCERS
from persist.motion.display.encoding import JsonObject, encode_pictures
from persist.motion.display.stream_state import StreamState
from persist.motion.search import Motion
from persist.motion.warps.models import Model

MAX_ENDED_STREAMS = 16
RENDER_INTERVAL_SECONDS = 0.1
_REQUEST_LIFETIME_SECONDS = 2.0  # for which a stream counts as displayed after a browser has asked for it
_RATE_INTERVAL_SECONDS = 1.0
_MAX_LOG_LINES = 8

_GENERATED_ID = re.compile("[0-9a-f]{16}")
_PULL_SENDER_ID = re.compile(r"(.+)\.[0-9a-f]{12}")  # the service appends the suffix


class StateRequest(NamedTuple):
    """The versions are those that the browser displays already."""

    stream_id: str = ""  # empty to select automatically
    history_version: str = ""
    pictures_version: str = ""


class Notice(NamedTuple):
    text: str
    command: str | None = None  # shown below the text, for copying


class Outage(NamedTuple):
    status: str  # replaces the stream's activity in the page's header
    text: str


class PageState:
    """`source` is a service's address or a file's path. `instructions` are shown until there is a stream."""

    def __init__(
        self,
        source: str,
        model: Model,
        instructions: Sequence[Notice] = (),
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self.first_request = threading.Event()
        self.outage: Outage | None = None
        self.notice: Notice | None = None
        self._source = source
        self._model = model
        self._instructions = instructions
        self._clock = clock
        self._lock = threading.Lock()
        self._streams: dict[str, StreamState] = {}  # in order of appearance
        self._automatic_stream: StreamState | None = None
        self._name_counts: Counter[str] = Counter()
        self._log_lines: deque[str] = deque(maxlen=_MAX_LOG_LINES)
        self._versions = itertools.count(1)  # shared, so that no two streams have the same one
        self._rendered_at = -RENDER_INTERVAL_SECONDS
        self._lag_s: float | None = None
        self._gap_count = 0
        self._missed_count = 0
        self._events_per_second = 0.0
        self._interval_event_count = 0
        self._interval_started_at = clock()

    def add_log_line(self, text: str) -> None:
        with self._lock:
            self._log_lines.append(text)

    def open_stream(self, stream_id: str, name: str | None = None) -> str:
        """Adds the stream if it is new, and returns its name. The default name is derived from `stream_id`."""
        with self._lock:
            return self._get_or_add_stream(stream_id, name).name

    def record_events(
        self, stream_id: str, event_count: int, sensor: tuple[int, int] | None = None, missed_count: int = 0
    ) -> None:
        with self._lock:
            stream = self._get_or_add_stream(stream_id)
            stream.connection = "open"
            stream.last_event_at = self._clock()
            stream.sensor = stream.sensor or sensor
            self._update_rate()
            self._interval_event_count += event_count + missed_count
            if missed_count:
                self._gap_count += 1
                self._missed_count += missed_count

    def record_error(self, stream_id: str, message: str) -> bool:
        """Returns False if the page still shows an earlier error of this stream."""
        with self._lock:
            return self._get_or_add_stream(stream_id).record_error(message, self._clock())

    def add_motion(self, stream_id: str, motion: Motion, lag_s: float | None = None) -> None:
        with self._lock:
            if stream := self._streams.get(stream_id):
                stream.add_motion(motion, next(self._versions), self._clock())
                self._lag_s = lag_s

    def update_connections(self, is_connected: Mapping[str, bool], requested_at: float) -> None:
        """`is_connected` lists the service's producers by id, as of `requested_at` or later.

        A stream that it omits has ended, unless it has had events since. A service never lists `--pull` senders.
        """
        with self._lock:
            for stream in self._streams.values():
                if stream.id in is_connected:
                    stream.connection = "open" if is_connected[stream.id] else "disconnected"
                elif stream.last_event_at < requested_at and not _get_pull_sender(stream.id):
                    stream.connection = "ended"

    def end_all_streams(self) -> None:
        with self._lock:
            for stream in self._streams.values():
                stream.connection = "ended"

    def render_pictures(self, render: Callable[[Motion], Motion]) -> None:
        """Call this often, in the scoring thread. It renders only the results that a browser is about to show."""
        now = self._clock()
        if now - self._rendered_at < RENDER_INTERVAL_SECONDS:
            return
        with self._lock:
            streams = list(self._streams.values())
        for stream in streams:
            if stream.unrendered_motion and now - stream.requested_at < _REQUEST_LIFETIME_SECONDS:
                pictures = encode_pictures(render(stream.unrendered_motion))
                with self._lock:
                    stream.unrendered_motion = None
                    stream.pictures = pictures
                    stream.pictures_version = next(self._versions)
        self._rendered_at = self._clock()

    def encode_state(self, request: StateRequest) -> JsonObject:
        self.first_request.set()
        outage = self.outage
        notice = self.notice
        with self._lock:
            now = self._clock()
            self._update_rate()
            stream = self._streams.get(request.stream_id) or self._select_automatic_stream()
            return {
                "source": self._source,
                "axes": self._model.axis_names,
                "unit": self._model.unit,
                "outage": outage._asdict() if outage else None,
                "notice": notice._asdict() if notice else None,
                "instructions": [] if stream else [step._asdict() for step in self._instructions],
                "rate": self._events_per_second,
                "lag_ms": None if self._lag_s is None else self._lag_s * 1000,
                "gaps": self._gap_count,
                "missed": self._missed_count,
                "log": list(self._log_lines),
                "streams": [
                    listed.encode_summary(now, listed is stream) for listed in self._streams.values()
                ],
                "stream": _encode_displayed_stream(stream, request, now) if stream else None,
            }

    def _select_automatic_stream(self) -> StreamState | None:
        """Keeps one stream while it is open, so that the page does not alternate between concurrent ones."""
        stream = self._automatic_stream
        if stream is None or stream.connection != "open" or stream.id not in self._streams:
            self._automatic_stream = max(
                self._streams.values(),
                key=lambda candidate: (candidate.connection == "open", candidate.last_event_at),
                default=None,
            )
        return self._automatic_stream

    def _get_or_add_stream(self, stream_id: str, name: str | None = None) -> StreamState:
        if stream := self._streams.get(stream_id):
            return stream
        if sender := _get_pull_sender(stream_id):
            for stream in self._streams.values():
                if _get_pull_sender(stream.id) == sender:  # the service opens one stream for each sender
                    stream.connection = "ended"
        self._evict_streams()
        stream = StreamState(stream_id, name or self._create_name(stream_id), self._clock())
        self._streams[stream_id] = stream
        if self._automatic_stream is None:
            self._automatic_stream = stream
        return stream

    def _create_name(self, stream_id: str) -> str:
        is_generated = _GENERATED_ID.fullmatch(stream_id) is not None
        name = "producer" if is_generated else _get_pull_sender(stream_id) or stream_id
        self._name_counts[name] += 1
        count = self._name_counts[name]
        if is_generated:
            return f"{name} {count}"
        return name if count == 1 else f"{name} ({count})"

    def _evict_streams(self) -> None:
        """Makes space for one stream. Ended streams that no browser displays are evicted first."""
        now = self._clock()
        streams = sorted(
            self._streams.values(),
            key=lambda stream: (
                stream.connection != "ended",
                now - stream.requested_at < _REQUEST_LIFETIME_SECONDS,
                stream.last_event_at,
            ),
        )
        ended_count = sum(stream.connection == "ended" for stream in streams)
        excess_count = max(ended_count - MAX_ENDED_STREAMS, len(streams) + 1 - MAX_PRODUCERS, 0)
        for stream in streams[:excess_count]:
            del self._streams[stream.id]

    def _update_rate(self) -> None:
        now = self._clock()
        elapsed_seconds = now - self._interval_started_at
        if elapsed_seconds >= _RATE_INTERVAL_SECONDS:
            self._events_per_second = self._interval_event_count / elapsed_seconds
            self._interval_event_count = 0
            self._interval_started_at = now


def _get_pull_sender(stream_id: str) -> str | None:
    match = _PULL_SENDER_ID.fullmatch(stream_id)
    return match[1] if match else None


def _encode_displayed_stream(stream: StreamState, request: StateRequest, now: float) -> JsonObject:
    """Omits the history and the pictures if the browser has them already."""
    stream.requested_at = now
    encoded = stream.encode_summary(now, is_displayed=True) | stream.encode_results(now)
    encoded["history_version"] = str(stream.history_version)
    encoded["pictures_version"] = str(stream.pictures_version)
    if encoded["history_version"] != request.history_version:
        encoded["history"] = stream.encode_history()
    if encoded["pictures_version"] != request.pictures_version:
        encoded["pictures"] = stream.pictures
    return encoded
