"""A consumer's position in each producer's stream, from which it detects replays and gaps."""

from collections import OrderedDict, deque
from typing import NoReturn

from persist.errors import Gap
from persist.limits import MAX_STREAMS
from persist.protocol import messages

MAX_ENDED_STREAMS = 4 * MAX_STREAMS  # more than a service can list or replay


def raise_first_gap(gaps: deque[Gap]) -> NoReturn:
    gap = gaps[0]
    del gaps[0]  # not `popleft`: Ctrl-C is handled after a call, and would lose the gap
    raise gap


class GapTracker:
    def __init__(self, *, is_viewer: bool) -> None:
        self.expected: dict[str, int] = {}  # the next position of each open stream
        self.ended: OrderedDict[str, int] = OrderedDict()  # the final position of each ended stream
        self.missing: set[str] = set()  # open before the last welcome, and not mentioned by the service since
        self.gaps: deque[Gap] = deque()
        self._is_viewer = is_viewer
        self._has_been_welcomed = False
        self._has_always_resumed = True  # if so, no particle can have been delivered without this consumer

    def handle_welcome(self, welcome: messages.Welcome) -> None:
        is_first = not self._has_been_welcomed
        self._has_been_welcomed = True
        if not is_first and not welcome.resumed:
            self._has_always_resumed = False
        if self._is_viewer:
            if is_first:
                self.expected = {producer: position for producer, position, _ in welcome.streams}
            return
        if welcome.forgot:
            self.gaps.append(Gap(None, None, None))
        self.missing |= self.expected.keys()
        for producer, position, state in welcome.streams:
            if state == "open":
                self.open_stream(producer, position)
            else:
                self.end_stream(producer, position, is_clean=state == "finished" or is_first)

    def handle_shutdown(self, streams: messages.StreamPositions) -> None:
        """The service will send nothing more."""
        for producer, position, state in streams:
            self.end_stream(producer, position, is_clean=state != "broken")
        self.end_missing_streams()

    def open_stream(self, producer: str, position: int) -> None:
        """The service will send this stream from `position` at the latest."""
        self.missing.discard(producer)
        if self.ended.get(producer, -1) < position:
            self._advance_position(producer, position)

    def get_position(self, producer: str, default: int) -> int:
        """Returns the position before which a stream's particles were seen or reported as a gap."""
        return self.expected.get(producer, self.ended.get(producer, default))

    def admit_block(self, producer: str, first: int) -> int:
        """Returns how many particles from `first` on were seen before; for a viewer, minus the number missed."""
        if self._is_viewer:
            # Viewers are not told when a stream ends, so the least recently used one is evicted.
            expected = self.expected.pop(producer, 0)
            self.expected[producer] = expected
            if len(self.expected) > MAX_ENDED_STREAMS:
                del self.expected[next(iter(self.expected))]
            return expected - first
        self.missing.discard(producer)
        return self._advance_position(producer, first) - first

    def end_stream(self, producer: str, position: int, *, is_clean: bool) -> None:
        self.missing.discard(producer)
        if self.ended.get(producer, -1) >= position:
            return
        self._advance_position(producer, position)
        self._close_stream(producer, is_clean=is_clean)

    def end_missing_streams(self) -> None:
        """The grace period is over, so a stream that is still missing may have lost particles."""
        while self.missing:
            self._close_stream(self.missing.pop(), is_clean=False)

    def _advance_position(self, producer: str, position: int) -> int:
        """Records that nothing before `position` will arrive. Returns the next expected position."""
        expected = self.expected.get(producer)
        if expected is None:
            expected = self.ended.pop(producer, position if self._has_always_resumed else 0)
        if expected < position:
            self.gaps.append(Gap(producer, expected, position - expected))
            expected = position
        self.expected[producer] = expected
        return expected

    def _close_stream(self, producer: str, *, is_clean: bool) -> None:
        position = self.expected.pop(producer)
        self.ended[producer] = position
        if not is_clean:
            self.gaps.append(Gap(producer, position, None))
        if len(self.ended) > MAX_ENDED_STREAMS:
            self.ended.popitem(last=False)
