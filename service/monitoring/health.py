"""Whether a service is live and ready, and the one way for other threads to read its metrics."""

import queue
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Literal

Phase = Literal["starting", "serving", "draining", "stopped"]
MetricsSnapshot = dict[str, Any]

STUCK_SECONDS = 5.0  # without a tick, of which there are ten a second
SNAPSHOT_TIMEOUT_SECONDS = 0.5  # within the second that probes are usually given


class Health:
    """The service's thread sets `phase` and calls `tick`. Any other thread may call the other methods."""

    def __init__(self) -> None:
        self.phase: Phase = "starting"
        self._ticked_at = time.monotonic()
        self._requests: deque[queue.SimpleQueue[MetricsSnapshot]] = deque(
            maxlen=64
        )  # a stuck loop answers none

    def tick(self, take_snapshot: Callable[[], MetricsSnapshot]) -> None:
        """A snapshot is taken here, between two iterations of the loop, so its values are consistent."""
        self._ticked_at = time.monotonic()
        if self._requests:
            snapshot = take_snapshot()
            while self._requests:
                self._requests.popleft().put(snapshot)

    def request_snapshot(self) -> MetricsSnapshot | None:
        """Returns the snapshot of the next tick, or None if the loop is not running."""
        if self.phase in ("starting", "stopped"):
            return None
        reply: queue.SimpleQueue[MetricsSnapshot] = queue.SimpleQueue()
        self._requests.append(reply)
        try:
            return reply.get(timeout=SNAPSHOT_TIMEOUT_SECONDS)
        except queue.Empty:
            return None

    def get_state(self) -> str:
        """Returns the phase, or "stuck". A backend failure ends the loop, so its state is "stopped"."""
        is_tick_late = time.monotonic() - self._ticked_at > STUCK_SECONDS
        # If the whole process was suspended, the loop has not run since. Waiting for a snapshot lets it.
        if is_tick_late and self.phase in ("serving", "draining") and self.request_snapshot() is None:
            return "stuck"
        return self.phase


def is_live(state: str) -> bool:
    return state in ("starting", "serving", "draining")


def is_ready(state: str) -> bool:
    return state == "serving"
