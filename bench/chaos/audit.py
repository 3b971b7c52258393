"""Accounts for every particle, from the clients' logs alone. `bench.chaos.clients` lists their events."""

import bisect
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

HISTOGRAM_ROLE = "histogram-consumer"


class TimedPosition(NamedTuple):
    time: float
    position: int


class Restart(NamedTuple):
    killed_at: float
    grace_ends_at: float  # of the service that replaced the killed one


@dataclass
class History:
    """One client's log. From `evicted_at`, it was disconnected for longer than the grace period."""

    name: str
    role: str
    events: list[list[Any]]
    killed_at: float = math.inf
    evicted_at: float = math.inf

    @property
    def joined_at(self) -> float:
        return float(self.events[0][0])

    @property
    def id(self) -> str:
        return str(self.events[0][2])

    @property
    def survived(self) -> bool:
        return self.killed_at == math.inf

    def list_positions(self, event_name: str) -> list[TimedPosition]:
        return [TimedPosition(time, fields[0]) for time, name, *fields in self.events if name == event_name]


@dataclass
class StreamState:
    """What one consumer received of one producer's stream."""

    start: int | None = None
    end: int = 0  # every position from `start` to `end` was received or reported lost
    seen_count: int = 0
    last_loss_end: int = 0
    is_truncated: bool = False  # the last event was a Gap of unknown length
    progress: list[TimedPosition] = field(default_factory=list)


@dataclass
class AuditResult:
    problems: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)


def audit_histories(histories: Sequence[History], restarts: Sequence[Restart] = ()) -> AuditResult:
    result = AuditResult()
    result.problems += [
        f"{item.name} never joined" for item in histories if item.survived and not item.events
    ]
    joined = [history for history in histories if history.events]
    producers = {history.id: history for history in joined if history.role == "producer"}
    for producer in producers.values():
        if producer.survived and not producer.list_positions("closed"):
            result.problems.append(f"{producer.name} never closed")
    max_seen_counts: Counter[str] = Counter()
    for consumer in (history for history in joined if history.role != "producer"):
        streams: defaultdict[str, StreamState] = defaultdict(StreamState)
        for problem in _read_consumer_log(consumer, streams, result.counts):
            result.problems.append(f"{consumer.name}: {problem}")
        if consumer.role == HISTOGRAM_ROLE:
            result.problems += [
                f"{consumer.name}: {problem}" for problem in _check_windows(consumer, result.counts)
            ]
        for producer_id, stream in streams.items():
            # An empty stream may belong to a producer that was killed before it logged its id.
            if stream.end and producer_id not in producers:
                result.problems.append(f"{consumer.name}: unknown producer {producer_id}")
        for producer_id, producer in producers.items():
            stream = streams[producer_id]
            max_seen_counts[producer_id] = max(max_seen_counts[producer_id], stream.seen_count)
            for problem in _check_delivery(consumer, producer, stream, restarts):
                result.problems.append(f"{consumer.name}, from {producer.name}: {problem}")
    for producer_id, producer in producers.items():
        pushed_count = get_position_at(producer.list_positions("pushing"))
        seen_count = max_seen_counts[producer_id]
        result.counts["pushed"] += pushed_count
        result.counts["seen"] += seen_count
        result.counts["died_with_producers"] += 0 if producer.survived else pushed_count - seen_count
    return result


def get_position_at(positions: list[TimedPosition], time: float = math.inf) -> int:
    """Returns the last position that was logged at or before `time`, or 0."""
    count = bisect.bisect_right(positions, time, key=lambda entry: entry.time)
    return positions[count - 1].position if count else 0


def _read_consumer_log(
    consumer: History, streams: defaultdict[str, StreamState], counts: Counter[str]
) -> Iterator[str]:
    """Fills `streams` and `counts`. Yields the inconsistencies within the log."""
    for time, event_name, producer_id, first, count, *block_fields in consumer.events[1:]:
        if event_name == "window":
            continue
        if producer_id is None:
            yield "a Gap names no producer, although the service tracked few streams"
            continue
        stream = streams[producer_id]
        missed, is_correct = block_fields or (0, True)
        if stream.start is None:
            stream.start = first - missed
            stream.end = first - missed
        if not is_correct:
            yield f"wrong values in the block of {producer_id} at {first}"
        if first - missed < stream.end:
            yield f"duplicate or out of order: {event_name} of {producer_id} at {first}, after {stream.end}"
        elif first - missed > stream.end and not stream.is_truncated:
            yield f"unreported loss in {producer_id}, from {stream.end} to {first}"
        if first > stream.end:
            stream.last_loss_end = first
        stream.end = max(stream.end, first + (count or 0))
        stream.is_truncated = count is None
        if event_name == "block":
            stream.seen_count += count
            stream.progress.append(TimedPosition(time, stream.end))
            counts["checked"] += count
            counts["skipped_by_viewers"] += missed
        elif count is None:
            counts["unknown_gaps"] += 1
        else:
            stream.last_loss_end = first + count
            counts["known_gaps"] += 1
            counts["in_known_gaps"] += count


def _check_windows(consumer: History, counts: Counter[str]) -> Iterator[str]:
    """Yields a problem unless the windows cover each received particle once, in order, with correct scores."""
    open_ranges: defaultdict[str, deque[range]] = defaultdict(deque)  # received, and in no window yet
    for _, event_name, producer_id, first, count, *fields in consumer.events[1:]:
        ranges = open_ranges[producer_id]
        if event_name == "block":
            start = ranges.pop().start if ranges and ranges[-1].stop == first else first
            ranges.append(range(start, first + count))
        elif event_name == "window":
            is_complete, is_correct = fields
            counts["windows"] += 1
            counts["incomplete_windows"] += 0 if is_complete else 1
            if not is_correct:
                yield f"wrong scores in the window of {producer_id} at {first}"
            if not ranges or first != ranges[0].start or count > len(ranges[0]):
                yield f"the window of {producer_id} at {first} is repeated, or follows a lost one"
            elif remainder := ranges.popleft()[count:]:
                ranges.appendleft(remainder)
    for producer_id, ranges in open_ranges.items():
        if ranges and consumer.survived:
            yield f"the window of {producer_id} at {ranges[0].start} was never closed"


def _check_delivery(
    consumer: History, producer: History, stream: StreamState, restarts: Sequence[Restart]
) -> Iterator[str]:
    """Yields each delivery guarantee that was violated between `producer` and `consumer`."""
    pushes = producer.list_positions("pushing")
    if stream.end > get_position_at(pushes):
        yield f"reached position {stream.end}, which was never pushed"
    if consumer.role == "viewer":
        return

    # Particles that were pushed before the consumer joined may have been delivered without it.
    required_start = get_position_at(pushes, consumer.joined_at)
    was_evicted = consumer.evicted_at < math.inf
    if stream.start is not None and stream.start > required_start:
        yield f"began at {stream.start}, although positions from {required_start} were pushed after it joined"
    if not was_evicted and stream.last_loss_end > required_start:
        yield f"lost particles before {stream.last_loss_end}, although it was never evicted"
    if consumer.survived and producer.survived:
        end = get_position_at(producer.list_positions("closed"))
        if max(stream.end, required_start) < end and not (stream.is_truncated and was_evicted):
            yield f"stopped at {stream.end} of {end}"
    if consumer.survived and not producer.survived and stream.start is not None and not stream.is_truncated:
        yield "the producer was killed, but its stream did not end in a Gap of unknown length"

    # A service detects its restart only when a client returns, and a new producer may connect before that.
    for killed_at, grace_ends_at in restarts:
        if consumer.joined_at < grace_ends_at and killed_at < producer.joined_at < grace_ends_at:
            required_start = max(required_start, get_position_at(pushes, grace_ends_at))
    connected_until = min(consumer.killed_at, consumer.evicted_at)
    for time, delivered in producer.list_positions("delivered"):
        received = get_position_at(stream.progress, time)
        if time < connected_until and delivered > max(required_start, received):
            yield f"the producer had delivered={delivered} when the consumer had received only {received}"
            break
