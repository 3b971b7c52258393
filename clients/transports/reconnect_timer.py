"""Decides when a silent connection is probed with a second one."""

RECONNECT_TIMEOUT_SECONDS = 2.0
MAX_RECONNECT_TIMEOUT_SECONDS = 30.0


class ReconnectTimer:
    """The timeout doubles at each reconnection, so that a large message gets through a slow network.

    It returns to its initial value once frames have arrived promptly for a whole timeout. One frame is not enough:
    even on a slow network, the replies to a new handshake arrive at once.
    """

    def __init__(self, now: float) -> None:
        self.timeout = RECONNECT_TIMEOUT_SECONDS
        self.received_at = now
        self.probed_at = now
        self._responsive_since = now

    def record_frame(self, now: float) -> None:
        self.received_at = now
        if now - self._responsive_since > self.timeout:
            self.timeout = RECONNECT_TIMEOUT_SECONDS

    def record_silence(self, now: float) -> None:
        """The socket had nothing to read."""
        if now - self.received_at > RECONNECT_TIMEOUT_SECONDS:
            self._responsive_since = now

    def record_reconnect(self, now: float) -> None:
        self.timeout = min(2 * self.timeout, MAX_RECONNECT_TIMEOUT_SECONDS)
        self._responsive_since = now

    def is_probe_due(self, now: float) -> bool:
        return now - max(self.received_at, self.probed_at) > self.timeout

    def is_probe_expired(self, now: float) -> bool:
        return now - self.probed_at > MAX_RECONNECT_TIMEOUT_SECONDS
