"""The messages of the protocol. docs/protocol.md is the specification.

A field with a default is optional: it is omitted from a header while it and all later fields have their defaults.
"""

from typing import Any, NamedTuple

VERSION = 1
CLUSTER_SWAP_ERROR = (
    "a cluster keeps its bank; to change it, run `persist cluster down`, and `up` with the new one"
)

Number = int | float | None
Sensor = tuple[int, int] | None
StreamPositions = tuple[tuple[str, int, str], ...]  # producer, position, and "open", "finished" or "broken"
WindowPositions = tuple[
    tuple[str, str, int, int, float], ...
]  # producer, bank, and a `reductions.OpenWindow`


# From a client.


class Produce(NamedTuple):
    producer: str
    attempt: int  # grows with each disconnect; a repeated handshake changes nothing
    epoch: str  # of the service that last welcomed it; empty at first
    dtype: str  # empty at first
    delivered: int
    banks: tuple[tuple[int, str], ...]  # for undelivered particles: each bank's end position and version
    t0: Number
    sensor: Sensor
    time_unit: str | None
    lane: bool  # whether it requests a shared-memory channel
    process: tuple[Any, ...] = ()  # pid, host and program


class Push(NamedTuple):
    first: int
    count: int  # type: ignore[assignment]
    polarity: bool


class Sync(NamedTuple):
    """Asks for an Ack now, and for each change until the next Push."""


class Finish(NamedTuple):
    position: int


class Consume(NamedTuple):
    consumer: str
    attempt: int
    epoch: str
    taken: int
    viewer: bool
    # Start, stop and step; "particles"; a reduction's parameters; or nil, with any uint32 indices in the payload.
    transforms: tuple[int, int, int] | str | dict[str, Any] | None
    lane: bool  # whether it requests a shared-memory channel
    process: tuple[Any, ...] = ()  # pid, host and program
    offset_rows: int = 0  # of a reduction's (M, 3) offsets, which may take several handshakes
    offset_first: int = 0  # the first row in the payload
    windows: WindowPositions = ()  # for a histogram to continue
    on_request: bool = False  # it is sent no stream, and sends Reduce messages


class Taken(NamedTuple):
    epoch: str
    sequence: int


class Leave(NamedTuple):
    consumer: str
    epoch: str
    sequence: int


class Status(NamedTuple):
    pass


class BankPart(NamedTuple):
    matrices: int
    first: int
    dtype: str
    time_unit: str | None = None  # of the times that the bank is for


class Fetch(NamedTuple):
    """Asks for stored particles, without acknowledging them."""

    ticket: int
    epoch: str
    sequence: int
    count: int  # type: ignore[assignment]


class Project(NamedTuple):
    """Asks for the projections of the particles in the payload, which enter no stream."""

    ticket: int
    count: int  # type: ignore[assignment]
    transforms: tuple[int, int, int] | None  # or uint32 after the particles


class Reduce(NamedTuple):
    """Asks for the reduction of the particles in the payload. A Block answers, with the ticket as its sequence."""

    ticket: int
    producer: str
    first: int
    count: int  # type: ignore[assignment]
    polarity: bool
    window_start: int  # of a histogram's open window
    window_first_time: float
    complete: bool  # with no particles, that window is closed: whether as a complete one


class Particles(NamedTuple):
    """On the plain --pull socket only."""

    producer: str
    first: int
    dtype: str


# From the service.


class Welcome(NamedTuple):
    attempt: int
    epoch: str
    dtype: str
    matrices: int
    bank: str
    sequence: int  # to a producer: the position to send from
    resumed: bool
    forgot: bool
    streams: StreamPositions
    lane: str  # the name of the Unix socket for a shared-memory channel, or empty
    token: str


class Preparing(NamedTuple):
    """Answers the handshake of a consumer whose reduction is not ready."""

    offset_rows: int  # that the service has received


class Ack(NamedTuple):
    accepted: int
    delivered: int
    limit: int
    discarded: int
    bank: str
    bank_since: int
    waiting_for: str


class Block(NamedTuple):
    sequence: int
    producer: str
    first: int
    count: int  # type: ignore[assignment]
    matrices: int
    dtype: str
    bank: str
    polarity: bool
    t0: Number
    sensor: Sensor
    time_unit: str | None


class Opened(NamedTuple):
    producer: str
    position: int


class Ended(NamedTuple):
    sequence: int
    producer: str
    position: int
    clean: bool


class Beat(NamedTuple):
    sequence: int
    settled: bool
    held_by: str  # on shared memory: the consumer that blocks this one's next block


class Reset(NamedTuple):
    pass


class Done(NamedTuple):
    result: str


class Report(NamedTuple):
    status: dict[str, Any]


class Refusal(NamedTuple):
    reason: str


class Fault(NamedTuple):
    reason: str


class Shutdown(NamedTuple):
    streams: StreamPositions


class Rows(NamedTuple):
    """Answers a Fetch or a Project, for the first `count` of its particles."""

    ticket: int
    count: int  # type: ignore[assignment]
    matrices: int


# From a cluster's address, in answer to anything.


class Shards(NamedTuple):
    dtype: str
    bank: str
    shards: tuple[tuple[int, int, str, str], ...]  # start and stop in the bank, address, host name
    key: str  # from an ipc address: the files with which its own user reaches the shards; or empty
    service_key: str


Message = Any  # one of the classes above

# The kind as it is written in a header. These strings are part of the protocol; the class names are not.
WIRE_NAMES: dict[type[Any], str] = {
    Produce: "produce",
    Push: "push",
    Sync: "sync",
    Finish: "finish",
    Consume: "consume",
    Taken: "taken",
    Leave: "leave",
    Status: "status",
    BankPart: "bankpart",
    Fetch: "fetch",
    Project: "project",
    Reduce: "reduce",
    Particles: "particles",
    Welcome: "welcome",
    Preparing: "preparing",
    Ack: "ack",
    Block: "block",
    Opened: "opened",
    Ended: "ended",
    Beat: "beat",
    Reset: "reset",
    Done: "done",
    Report: "report",
    Refusal: "refusal",
    Fault: "fault",
    Shutdown: "shutdown",
    Rows: "rows",
    Shards: "shards",
}
