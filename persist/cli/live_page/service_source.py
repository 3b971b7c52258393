"""Shows a service's streams on the page, as a viewer, and reconnects after the service stops."""

import math
import shlex
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple, override

from persist.cli.live_page.source import PageSource
from persist.cli.runtime import signals
from persist.clients import Block, Consumer, status
from persist.errors import Error, InputError
from persist.motion.display.page_state import Notice, Outage, PageState
from persist.motion.live import LiveListener, LiveTracker, MotionResult
from persist.motion.tracker import SearchCache
from persist.motion.warps.models import MODELS
from persist.motion.windows import Windows
from persist.protocol.address import get_default_address

_STATUS_INTERVAL_SECONDS = 0.5
_SERVICE_STOPPED = Outage(
    "service stopped", "The service has stopped. This page resumes when it starts again."
)
_SERVICE_SILENT = Outage("no service", "The service does not respond. This page resumes when it does.")


class ServiceAccess(NamedTuple):
    address: str | None
    key: Path | None
    service_key: Path | None

    def connect_viewer(self) -> Consumer:
        return Consumer(
            self.address, on_lag="drop", transforms="particles", key=self.key, service_key=self.service_key
        )

    def format_command(self, command: str) -> str:
        """Returns `command` with the options that make it reach this service."""
        options = {"--address": self.address, "--key": self.key, "--service-key": self.service_key}
        arguments = [f"{flag} {shlex.quote(str(value))}" for flag, value in options.items() if value]
        return " ".join([command, *arguments])


class ServiceSource(PageSource):
    """`page.notice` belongs to the status thread, and `page.outage` to the scoring thread."""

    def __init__(
        self, access: ServiceAccess, searches: SearchCache, deadline_s: float, time_unit: str | None
    ) -> None:
        self._consumer_command = access.format_command("persist subscribe --select 0")
        instructions = (
            Notice("To watch a recording, no service is needed:", "persist view FILE"),
            Notice(
                "To send one through this service, first start a consumer, because this page takes no particles "
                "from the stream. This one takes them and discards them:",
                self._consumer_command,
            ),
            Notice("Then, in another terminal:", access.format_command("persist push FILE --speed 1")),
        )
        address = access.address or get_default_address()
        super().__init__(PageState(address, MODELS[searches.settings.model], instructions), searches)
        self._access = access
        self._deadline_s = deadline_s
        self._time_unit = time_unit
        self._answered_request_at = -math.inf  # when the last status request that succeeded was sent
        self._discarded_count: int | None = None  # when a blocking consumer was last connected
        self._consumer: Consumer | None = None

    @override
    def serve_page(self, port: int) -> None:
        """Raises if there is no service at first, which usually means a wrong address."""
        try:
            self._consumer = self._access.connect_viewer()
        except Error as error:
            error.add_note("to watch a recording without a service, run `persist view FILE`")
            raise
        with self._consumer:
            _load_window_scan()
            self.log_message(self.searches.describe_backend())
            self._update_from_status()  # particles discarded before now get no notice
            super().serve_page(port)

    @override
    def _publish_results(self) -> None:
        with self._poll_status_in_background():
            consumer = self._consumer
            while consumer is not None:
                with consumer:
                    self._track_streams(consumer)
                consumer = self._reconnect()

    def _track_streams(self, consumer: Consumer) -> None:
        """Returns at Ctrl-C, or once the service has stopped."""
        tracker = LiveTracker(consumer, self.searches, self._deadline_s, _PageListener(self), self._time_unit)
        with closing(tracker):
            while not (tracker.is_closed or signals.is_interrupted()):
                try:
                    results = tracker.poll()
                except Error as error:
                    self.log_message(f"the service failed: {error}")
                    return
                self._add_results(results)
                self.page.outage = _SERVICE_SILENT if tracker.is_service_silent else None
            if tracker.is_closed:
                self._add_results(tracker.finish())

    def _add_results(self, results: Iterable[MotionResult]) -> None:
        for result in results:
            self.page.add_motion(result.producer, result.motion, monotonic() - result.arrival_time)
            self._render_pictures()
        self._render_pictures()

    def _reconnect(self) -> Consumer | None:
        """Returns None at Ctrl-C. It connects only once the service answers, since a failed attempt blocks."""
        self.page.outage = _SERVICE_STOPPED
        self.page.end_all_streams()
        while self._wait_for_status():
            with suppress(Error):
                consumer = self._access.connect_viewer()
                self.log_message("the service is back")
                return consumer
        return None

    def _wait_for_status(self) -> bool:
        started_at = monotonic()
        return self._wait_until(lambda: self._answered_request_at > started_at)

    @contextmanager
    def _poll_status_in_background(self) -> Iterator[None]:
        """A viewer is not told when a stream ends, but the service's status lists the open ones."""
        should_stop = threading.Event()

        def poll_status() -> None:
            while not should_stop.wait(_STATUS_INTERVAL_SECONDS):
                self._update_from_status()

        thread = threading.Thread(target=poll_status, name="persist-view-status")
        thread.start()
        try:
            yield
        finally:
            should_stop.set()
            thread.join()

    def _update_from_status(self) -> None:
        access = self._access
        requested_at = monotonic()
        try:
            report = status(access.address, key=access.key, service_key=access.service_key)
        except Error:
            self.page.notice = None
            return
        is_connected = {producer["id"]: producer["connected"] for producer in report["producers"]}
        self.page.update_connections(is_connected, requested_at)
        self.page.notice = self._describe_missing_consumer(report)
        self._answered_request_at = requested_at

    def _describe_missing_consumer(self, report: dict[str, Any]) -> Notice | None:
        """Returns a notice if particles are stored or discarded because only viewers are connected."""
        has_blocking_consumer = any(consumer["on_lag"] == "block" for consumer in report["consumers"])
        discarded_count = report["discarded"]
        if has_blocking_consumer or self._discarded_count is None or discarded_count < self._discarded_count:
            self._discarded_count = discarded_count
        if discarded_count > self._discarded_count:
            consequence = "this --lossy service discards them, and persist push reports that as an error"
        elif report["undelivered"] and not has_blocking_consumer:
            consequence = "the service stores them, and persist push waits"
        else:
            return None
        return Notice(
            f"No consumer takes the particles, so {consequence}. This consumer takes them and discards them:",
            self._consumer_command,
        )


def _load_window_scan() -> None:
    """Loads the compiled code now. At the first block, that delay would make the viewer skip events."""
    list(Windows("s", count=1).add([[0.0, 0.0, 0.0]]))


class _PageListener(LiveListener):
    def __init__(self, source: PageSource) -> None:
        super().__init__(source.log_message)
        self._page = source.page

    @override
    def log_stream_message(self, producer: str, text: str) -> None:
        self.log_message(f"{self._page.open_stream(producer)}: {text}")

    @override
    def record_block(self, block: Block) -> None:
        self._page.record_events(block.producer, len(block.projections), block.sensor, block.missed)

    @override
    def handle_stream_error(self, producer: str, error: InputError) -> None:
        if self._page.record_error(producer, str(error)):
            self.log_stream_message(producer, f"events were not scored: {error}")
