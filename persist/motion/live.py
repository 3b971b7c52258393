"""Tracks the motion in each producer's stream from a service. The windows are formed here, not in the service."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from persist.data.time_units import resolve_time_unit
from persist.errors import Closed, Gap, InputError
from persist.limits import MAX_PRODUCERS
from persist.motion.search import Motion
from persist.motion.tracker import SearchCache, Sensor, StreamTracker
from persist.motion.windows import Window

if TYPE_CHECKING:
    from persist.clients import Block, Consumer

_POLL_SECONDS = 0.05
_SILENCE_THRESHOLD_SECONDS = 5.0


class MotionResult(NamedTuple):
    producer: str
    motion: Motion
    t0: int | float | None  # the offset that the producer subtracted from its times
    arrival_time: float  # of the window's last block, on the monotonic clock


class LiveListener:
    """Receives everything but the results, from either of the tracker's threads."""

    def __init__(self, log_message: Callable[[str], None]) -> None:
        self.log_message = log_message

    def log_stream_message(self, producer: str, text: str) -> None:
        self.log_message(f"producer {producer}: {text}")

    def record_block(self, block: "Block") -> None:
        """Called for each block, before its events are added to a window."""

    def handle_stream_error(self, producer: str, error: InputError) -> None:
        """If an override returns, the tracker discards the block or window at fault, and continues."""
        raise error


@dataclass
class _Stream:
    producer: str
    tracker: StreamTracker
    listener: LiveListener
    t0: int | float | None
    arrival_time: float = 0.0
    report_deadline: float = math.inf  # for its unreported events; infinite if there are none

    def prepare_window(self, window: Window) -> Iterator["_PendingWindow"]:
        """Yields the window with its sensor, or nothing if no sensor can hold its events."""
        try:
            sensor = self.tracker.fit_sensor(window)
        except InputError as error:
            self.listener.handle_stream_error(self.producer, error)
        else:
            yield _PendingWindow(self, window, sensor, self.arrival_time)

    def flush_windows(self) -> Iterator["_PendingWindow"]:
        """Closes the open window, and yields it unless a partial result already covers all its events."""
        has_unreported_events = self.report_deadline != math.inf
        self.report_deadline = math.inf
        for window in self.tracker.windows.flush():
            if has_unreported_events:
                yield from self.prepare_window(window)

    def discard_open_window(self) -> None:
        for _ in self.tracker.windows.flush():
            pass


class _PendingWindow(NamedTuple):
    """A window that has not been scored yet."""

    stream: _Stream
    window: Window
    sensor: Sensor
    arrival_time: float


class LiveTracker:
    """`consumer` must receive the particles themselves. Events wait at most `deadline_s` for a partial result."""

    def __init__(
        self,
        consumer: "Consumer",
        searches: SearchCache,
        deadline_s: float,
        listener: LiveListener,
        time_unit: str | None = None,
    ) -> None:
        self.is_service_silent = False
        self.is_closed = False
        self._consumer = consumer
        self._searches = searches
        self._deadline_s = deadline_s
        self._listener = listener
        self._time_unit = time_unit
        self._streams: dict[str, _Stream] = {}  # the least recently active first
        # Receiving and windowing take half as long as scoring on a GPU, so a thread prefetches the next windows.
        self._reader = ThreadPoolExecutor(1)
        self._prefetch: Future[list[_PendingWindow]] | None = None

    def poll(self) -> Iterator[MotionResult]:
        """Yields the next results, or none after a short wait. Sets `is_closed` once the service has shut down.

        The call raises the errors of receiving, and the iteration raises those of scoring.
        """
        windows = self._prefetch.result() if self._prefetch else self._wait_for_windows()
        self._prefetch = None if self.is_closed else self._reader.submit(self._wait_for_windows)
        return filter(None, map(self._score_window, windows))

    def finish(self) -> Iterator[MotionResult]:
        """Yields the results for all events that were received but not yet reported."""
        windows = self._prefetch.result() if self._prefetch else []
        self._prefetch = None
        for stream in self._streams.values():
            windows += stream.flush_windows()
        return filter(None, map(self._score_window, windows))

    def close(self) -> None:
        """Call this before closing the consumer, which the reader thread may be using."""
        self._reader.shutdown()

    def _score_window(self, pending: _PendingWindow) -> MotionResult | None:
        stream = pending.stream
        try:
            motion = stream.tracker.find_motion(pending.window, pending.sensor)
        except InputError as error:
            self._listener.handle_stream_error(stream.producer, error)
            return None
        return MotionResult(stream.producer, motion, stream.t0, pending.arrival_time) if motion else None

    def _wait_for_windows(self) -> list[_PendingWindow]:
        deadline = monotonic() + _POLL_SECONDS
        while True:
            self._update_silence()
            windows = [*self._receive_block(), *self._peek_overdue_windows()]
            if windows or self.is_closed or monotonic() >= deadline:
                return windows

    def _update_silence(self) -> None:
        is_silent = self._consumer.silence > _SILENCE_THRESHOLD_SECONDS
        if is_silent != self.is_service_silent:
            self.is_service_silent = is_silent
            self._listener.log_message(
                "the service is silent: waiting for it to return" if is_silent else "the service is back"
            )

    def _receive_block(self) -> Iterator[_PendingWindow]:
        try:
            block = self._consumer.receive(min(_POLL_SECONDS, self._deadline_s))
        except TimeoutError:
            pass
        except Closed:
            self.is_closed = True
            self._listener.log_message("the service has shut down")
        except Gap as gap:
            self._listener.log_message(f"gap: {gap}")
            for stream in self._streams.values():
                if gap.producer in (None, stream.producer):
                    yield from stream.flush_windows()
        else:
            self._listener.record_block(block)
            try:
                yield from self._add_block(block)
            except InputError as error:
                self._listener.handle_stream_error(block.producer, error)
                if failed_stream := self._streams.get(block.producer):
                    failed_stream.discard_open_window()  # no window may span the discarded block

    def _peek_overdue_windows(self) -> Iterator[_PendingWindow]:
        for stream in self._streams.values():
            if monotonic() >= stream.report_deadline:
                stream.report_deadline = math.inf
                for window in stream.tracker.windows.peek():
                    yield from stream.prepare_window(window)

    def _add_block(self, block: "Block") -> Iterator[_PendingWindow]:
        # This must raise before the next `receive`, which acknowledges the block.
        self._searches.settings.check_polarity(block.polarity)
        stream = self._streams.pop(block.producer, None) or self._create_stream(block)
        self._streams[block.producer] = stream
        if len(self._streams) > MAX_PRODUCERS:  # consumers are not notified when a stream ends
            oldest_producer = next(iter(self._streams))
            yield from self._streams.pop(oldest_producer).flush_windows()
        if block.missed:
            stream.discard_open_window()
        stream.arrival_time = monotonic()
        stream.t0 = block.t0
        for window in stream.tracker.add_events(block.projections[:, 0], block.polarity):
            stream.report_deadline = math.inf
            yield from stream.prepare_window(window)
        stream.report_deadline = min(stream.report_deadline, monotonic() + self._deadline_s)

    def _create_stream(self, block: "Block") -> _Stream:
        log_message = partial(self._listener.log_stream_message, block.producer)
        time_unit = self._time_unit or block.time_unit
        if time_unit is None:
            times = block.projections[:, 0, 2].astype(float) + float(block.t0 or 0)
            time_unit = resolve_time_unit(times).require_unit() if times.any() else "s"
            log_message(f"times in {time_unit} (assumed; --time-unit sets it)")
        tracker = StreamTracker(self._searches, block.sensor, time_unit, log_message)
        return _Stream(block.producer, tracker, self._listener, block.t0)
