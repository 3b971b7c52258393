"""Plays a particle file on the page. Every window is scored, even if that is slower than the requested speed."""

from collections.abc import Callable, Iterator
from typing import override

from persist.array_types import Array
from persist.cli.live_page.source import PageSource
from persist.cli.output.formatting import format_error
from persist.cli.runtime import signals
from persist.cli.runtime.file_tracking import create_file_tracker, track_batches
from persist.cli.runtime.pacing import pace_batches
from persist.errors import InputError
from persist.files import ParticleFile
from persist.motion.display.page_state import Notice, PageState
from persist.motion.tracker import SearchCache
from persist.motion.warps.models import MODELS


class FileSource(PageSource):
    def __init__(
        self,
        particles: ParticleFile,
        reopen_file: Callable[[], ParticleFile],
        searches: SearchCache,
        speed: float,
    ) -> None:
        self._stream_id = str(particles.path)
        super().__init__(PageState(self._stream_id, MODELS[searches.settings.model]), searches)
        self._particles = particles
        self._speed = speed
        self._event_count = 0
        self._tracker = create_file_tracker(particles, reopen_file, searches, self.log_message)

    @override
    def _publish_results(self) -> None:
        self.log_message("playback starts when the page is opened")
        if not self._wait_until(self.page.first_request.is_set):
            return
        self.page.open_stream(self._stream_id, self._particles.path.name)
        try:
            for motion in track_batches(self._tracker, self._generate_batches()):
                if signals.is_interrupted():
                    return
                self.page.add_motion(self._stream_id, motion)
                self._render_pictures()
        except (InputError, OSError) as error:
            self._report_problem(f"playback stopped: {format_error(error)}")
        else:
            if not self._event_count:
                self._report_problem("the file has no events")
        self.page.end_all_streams()

    def _generate_batches(self) -> Iterator[Array]:
        for batch in pace_batches(self._particles, self._particles.time_unit, self._speed):
            if len(batch):
                self._event_count += len(batch)
                self.page.record_events(self._stream_id, len(batch))
                yield batch
            if signals.is_interrupted():
                return
            self._render_pictures()

    def _report_problem(self, text: str) -> None:
        self.log_message(text)
        self.page.notice = Notice(text)
