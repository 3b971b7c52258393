"""A cluster consumer's position in each stream, and its gaps. No socket and no clock.

Every shard stores every particle, so a gap on one shard need not be a gap for the consumer.
"""

from collections import deque
from typing import NamedTuple, override

from persist.clients.session.gap_tracker import MAX_ENDED_STREAMS, GapTracker
from persist.errors import Gap
from persist.protocol import messages

MAX_TRACKED_STREAMS = 2 * MAX_ENDED_STREAMS  # beyond this, those that no shard's tracker knows are evicted


class StreamPosition(NamedTuple):
    producer: str
    position: int


class StreamEnd(NamedTuple):
    producer: str
    is_clean: bool


class ShardGapTracker(GapTracker):
    def __init__(self) -> None:
        super().__init__(is_viewer=False)
        self.new_ends: list[StreamEnd] = []  # for the cluster's tracker to collect
        self.needs_welcome = (
            False  # the cluster's tracker waits for one, since it lists all the shard's streams
        )
        self.early_block: StreamPosition | None = None  # the last block offered beyond the expected position

    @override
    def handle_welcome(self, welcome: messages.Welcome) -> None:
        super().handle_welcome(welcome)
        self.needs_welcome = False
        self.early_block = None

    def has_stream(self, producer: str) -> bool:
        return producer in self.expected or producer in self.ended

    def is_stream_undetermined(self, producer: str) -> bool:
        """Returns whether only the next welcome can tell if the shard has this stream."""
        return self.needs_welcome and not self.has_stream(producer)

    def get_positions(self) -> dict[str, int]:
        return {**self.ended, **self.expected}

    @override
    def _close_stream(self, producer: str, *, is_clean: bool) -> None:
        super()._close_stream(producer, is_clean=True)
        self.new_ends.append(StreamEnd(producer, is_clean))


class ClusterGapTracker:
    def __init__(self, shards: list[ShardGapTracker]) -> None:
        """Starts after all that earlier consumers took, which some shards may not have been told of."""
        self.expected: dict[str, int] = {}  # the user has received everything before these positions
        self.gaps: deque[Gap] = deque()
        self._shards = shards
        self._finished: dict[str, int] = {}  # end positions; a stream that ended before connecting may reopen
        self._possibly_truncated: set[str] = set()  # truncated on some shard, and still open on another
        self._skipped: dict[str, int] = {}  # some shard has advanced to these positions without this consumer
        for shard in shards:
            for producer, position in shard.get_positions().items():
                self.expected[producer] = max(self.expected.get(producer, 0), position)

    def admit_block(self, shard: ShardGapTracker, producer: str, first: int) -> int:
        """Returns how many particles the user has received of a shard's block that starts at `first`.

        A block that is not due must wait while another shard supplies the particles before it.
        """
        if shard.expected.get(producer) != first:
            shard.admit_block(producer, first)
        if shard.gaps:  # includes a welcome's gaps; otherwise an unknown stream would seem to begin here
            self._collect_gaps(shard)
        expected = self.expected.setdefault(producer, first)
        if expected >= first:
            return expected - first
        shard.early_block = StreamPosition(producer, first)
        self._record_skip(producer, expected, first)
        return 0

    def is_block_due(self, producer: str, first: int) -> bool:
        return self.expected.get(producer, first) >= first

    def is_finished_at(self, producer: str, position: int) -> bool:
        return self._finished.get(producer) == position

    def update(self, *, is_shut_down: bool = False) -> None:
        """Merges what the shards' trackers have found. After a shutdown, no shard supplies anything more."""
        for shard in self._shards:
            if shard.gaps or shard.new_ends:
                self._collect_gaps(shard)
                self._collect_ends(shard)
        if self._skipped:
            self._resolve_skips(is_shut_down)
        if self._possibly_truncated:
            self._resolve_truncations(is_shut_down)
        if len(self.expected) > MAX_TRACKED_STREAMS or len(self._finished) > MAX_TRACKED_STREAMS:
            self._evict_streams()

    def _collect_gaps(self, shard: ShardGapTracker) -> None:
        while shard.gaps:
            gap = shard.gaps[0]
            if gap.producer is not None and gap.first is not None and gap.count is not None:
                self._record_skip(gap.producer, gap.first, gap.first + gap.count)
            elif not any(known.producer is None for known in self.gaps):
                self.gaps.append(gap)
            shard.gaps.popleft()  # last, so that Ctrl-C cannot lose it

    def _collect_ends(self, shard: ShardGapTracker) -> None:
        while shard.new_ends:
            producer, is_clean = shard.new_ends[-1]
            if is_clean:
                self._finished[producer] = self._get_end_position(producer)
            else:
                self._request_welcomes(producer)
                self._possibly_truncated.add(producer)
            shard.new_ends.pop()  # last, so that Ctrl-C cannot lose it

    def _resolve_skips(self, is_shut_down: bool) -> None:
        """What one shard has skipped is a gap only up to the lowest position that any shard may still send."""
        for producer, skipped_position in list(self._skipped.items()):
            lowest_position = skipped_position
            for shard in [] if is_shut_down else self._shards:
                position = self._get_available_position(shard, producer)
                if position is not None:
                    lowest_position = min(lowest_position, position)
            self._advance_position(producer, lowest_position)
            if self.expected[producer] >= skipped_position:
                del self._skipped[producer]

    def _resolve_truncations(self, is_shut_down: bool) -> None:
        """A stream is truncated only if no shard has it open, and none has ended it cleanly."""
        for producer in list(self._possibly_truncated):
            end = self._get_end_position(producer)
            if self._finished.get(producer, -1) >= end:
                self._possibly_truncated.remove(producer)
            elif producer not in self._skipped and not any(
                producer in shard.expected or (not is_shut_down and shard.is_stream_undetermined(producer))
                for shard in self._shards
            ):
                self.gaps.append(Gap(producer, self.expected.get(producer, end), None))
                self._possibly_truncated.remove(producer)

    def _evict_streams(self) -> None:
        known = {producer for shard in self._shards for producer in shard.get_positions()}
        known.update(self._skipped)
        self.expected = {producer: end for producer, end in self.expected.items() if producer in known}
        self._finished = {producer: end for producer, end in self._finished.items() if producer in known}

    def _get_end_position(self, producer: str) -> int:
        return max(shard.ended.get(producer, 0) for shard in self._shards)

    def _record_skip(self, producer: str, start: int, position: int) -> None:
        """Some shard will send nothing before `position`. An unknown stream begins at `start`."""
        if position > self._skipped.get(producer, self.expected.setdefault(producer, start)):
            self._request_welcomes(producer)
            self._skipped[producer] = position

    def _request_welcomes(self, producer: str) -> None:
        """A shard's messages about this stream may be queued behind its head block."""
        for shard in self._shards:
            if not shard.has_stream(producer):
                shard.needs_welcome = True

    def _get_available_position(self, shard: ShardGapTracker, producer: str) -> int | None:
        """Returns the lowest position of a stream that a shard may still send."""
        if shard.is_stream_undetermined(producer):
            return 0
        # Two shards must not each wait for what is queued behind the other's head block.
        early = shard.early_block
        if early and early.producer != producer and not self.is_block_due(early.producer, early.position):
            return None
        return None if producer in shard.missing else shard.expected.get(producer)

    def _advance_position(self, producer: str, position: int) -> None:
        """Records that nothing before `position` will arrive."""
        expected = self.expected[producer]
        if expected < position:
            gap = Gap(producer, expected, position - expected)
            self.expected[producer] = position
            self.gaps.append(gap)
