"""The shared-memory loop's private records, and waking a client that sleeps."""

import socket
from typing import Annotated, NamedTuple

from persist.jit.clock import TIMESPEC_WORDS
from persist.jit.compiler import compiled
from persist.jit.intrinsics import load_acquire, send
from persist.protocol.shm_layout import NOTIFY_COUNT, WAKE_AT_COUNT
from persist.service.records import Record, Table, Words, record

WAKE_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


@record
class LoopState(Record):
    status_address: int  # of the status region
    descriptions_address: int  # DESCRIPTION_BYTES for each stream
    producer_count: int
    consumer_count: int
    progress_count: int  # iterations that made progress
    yield_after_ns: int
    epoll_interval_ns: int
    timespec: Annotated[Words, TIMESPEC_WORDS]
    poll_entry: Annotated[Words, 1]  # struct pollfd, for the service's epoll descriptor


@record
class Channel(Record):
    index: int  # of its stream, or of its reader
    client_address: int  # of the client region
    service_address: int  # of the service region
    fd: int
    last_wake_count: int  # the WAKE_AT_COUNT that was last answered
    has_invalid_position: int  # it is then ignored, until Python disconnects it
    ring_slots: int  # producers only
    written_count: int  # consumers only: as WRITTEN_COUNT
    results_address: int  # for a consumer with a reduction, and otherwise zero
    results_end: int  # the offset after its newest result


class LoopTables(NamedTuple):
    state: Table[LoopState]  # one record
    producers: Table[Channel]  # the first `producer_count` are in use
    consumers: Table[Channel]  # the first `consumer_count` are in use
    consumer_numbers: Table[int]  # by reader index: the index in `consumers`


@compiled(inline=True)
def wake_client(channel: Channel) -> None:
    """Send a byte to a client that sleeps until a NOTIFY_COUNT which has been reached."""
    wake_count = load_acquire(channel.client_address, WAKE_AT_COUNT)
    if (
        wake_count != channel.last_wake_count
        and load_acquire(channel.service_address, NOTIFY_COUNT) >= wake_count
    ):
        channel.last_wake_count = wake_count
        send(channel.fd, channel.service_address, 1, WAKE_FLAGS)
