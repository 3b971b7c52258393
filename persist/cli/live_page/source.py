"""What the page's sources share: serving the page until Ctrl-C, the log, and rendering."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from persist.cli.output.terminal import print_stderr, print_stdout
from persist.cli.runtime import signals
from persist.motion.display.page_state import RENDER_INTERVAL_SECONDS, PageState
from persist.motion.display.server import PageServer
from persist.motion.tracker import SearchCache


class PageSource(ABC):
    def __init__(self, page: PageState, searches: SearchCache) -> None:
        self.page = page
        self.searches = searches

    def serve_page(self, port: int) -> None:
        """Returns at Ctrl-C. The page outlives the events, so that their last results stay visible."""
        with signals.defer_interrupts(), PageServer(port, self.page) as server:
            print_stdout(f"ready at {server.url}")
            self._publish_results()
            self._wait_until(lambda: False)

    def log_message(self, text: str) -> None:
        print_stderr(text)
        self.page.add_log_line(text)

    @abstractmethod
    def _publish_results(self) -> None:
        """Scores events until there are no more, or until Ctrl-C."""

    def _render_pictures(self) -> None:
        self.page.render_pictures(self.searches.render_motion)

    def _wait_until(self, condition: Callable[[], bool]) -> bool:
        """Returns False at Ctrl-C. Meanwhile it renders the results that browsers ask for."""
        while not signals.is_interrupted():
            if condition():
                return True
            self._render_pictures()
            time.sleep(RENDER_INTERVAL_SECONDS)
        return False
