"""The ZeroMQ loop's records: its sockets and messages, and the clients that it serves without Python."""

from typing import Annotated, NamedTuple

from persist.jit.clock import TIMESPEC_WORDS
from persist.service.records import Record, Table, Words, record
from persist.service.transports.zeromq.header_templates import MAX_FIELDS, TEMPLATE_WORDS
from persist.service.transports.zeromq.libzmq import MESSAGE_WORDS

MAX_ROUTE_BYTES = 255  # as ZMTP specifies, though libzmq accepts a longer one from a peer
NO_STREAM = -1

# Why the loop returned.
IDLE = 0
PROGRESSED = 1
DISPATCH_BLOCKED = 2  # Python calls `Dispatcher.unblock`, and then `send_blocks`
OUT_OF_MEMORY = 3
ROUTER_MESSAGE = 4  # this and the next: a received message is deferred to Python
PULL_MESSAGE = 5

# Indices in LoopState.poll_entries.
EPOLL_ENTRY, ROUTER_ENTRY, PULL_ENTRY, POLL_ENTRY_COUNT = range(4)


@record
class LoopState(Record):
    router_socket: int
    pull_socket: int  # zero while it must be left unread
    pull_stream_index: int  # the stream of `pull_template`, or NO_STREAM
    reads_pull_first: int
    producer_count: int
    has_send_error: int
    spin_ns: int
    worked_at_ns: int

    # The last received message.
    frame_count: int
    frame_address: int
    frame_bytes: int
    route_address: int
    route_bytes: int
    source_fd: int
    fields: Annotated[Words, MAX_FIELDS]

    timespec: Annotated[Words, TIMESPEC_WORDS]
    poll_entries: Annotated[Words, POLL_ENTRY_COUNT]  # struct pollfd

    # zmq_msg_t
    route_message: Annotated[Words, MESSAGE_WORDS]
    frame_message: Annotated[Words, MESSAGE_WORDS]
    block_message: Annotated[Words, MESSAGE_WORDS]
    outgoing_message: Annotated[Words, MESSAGE_WORDS]  # one recipient's reference to `block_message`

    push_template: Annotated[Words, TEMPLATE_WORDS]
    taken_template: Annotated[Words, TEMPLATE_WORDS]
    pull_template: Annotated[Words, TEMPLATE_WORDS]


@record
class Peer(Record):
    socket: int
    index: int  # of its stream, or of its reader
    has_received: int  # a message from it, since the last tick
    send_error: int  # an errno, which Python has yet to handle
    route_bytes: int  # zero for --pub, and in an unused record
    route: Annotated[Words, (MAX_ROUTE_BYTES + 7) // 8]


class LoopTables(NamedTuple):
    state: Table[LoopState]  # one record
    producers: Table[Peer]  # the first `producer_count` are in use
    readers: Table[Peer]  # by reader index
