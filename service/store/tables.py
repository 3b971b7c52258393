"""The store's records.

Each accepted particle, and each end of a stream, takes the next *sequence number*. The store holds those from
`tail` to `head`, as runs. Everything before `delivered` has been acknowledged by every blocking consumer. What lies
between `tail` and `delivered` is retained only for viewers, or for consumers that may reconnect after a restart.
"""

from typing import NamedTuple

from persist.limits import MAX_CONSUMERS
from persist.service.records import Record, Table, record

MAX_READERS = MAX_CONSUMERS + 1  # --pub is a reader too

# Reader.role
UNUSED, BLOCKING, VIEWER = range(3)

# StoreState.retention: which delivered particles stay in the store.
RETAIN_NONE, RETAIN_BELOW_HALF_CAPACITY, RETAIN_ALL = range(3)


@record
class StoreState(Record):
    # Sequence numbers.
    head: int
    tail: int
    delivered: int

    # In particles.
    capacity: int
    stored_count: int
    undelivered_count: int
    reserved_count: int  # the unspent credit of all streams
    write_slot: int

    # Run numbers only grow until the store is empty. `runs.get_run` maps them to the table.
    first_run: int
    end_run: int
    max_runs: int  # beyond this, no credit is granted

    reader_count: int  # no reader at or beyond this index is in use
    particles_address: int
    polarity_address: int
    particle_bytes: int
    bank_key: int  # of the bank that particles are accepted with
    retention: int
    is_lossy: int
    is_closing: int
    latency_address: int  # of a `latency.LatencyRecorder`, or zero

    # Counters for status and metrics.
    accepted_total: int
    discarded_total: int
    lost_producer_total: int
    lost_consumer_total: int
    position_skip_total: int


@record
class Run(Record):
    """Consecutive particles of one stream, bank and kind in consecutive slots; or the end of a stream."""

    sequence: int
    count: int
    kind: int  # as in `shm_layout`
    stream_index: int
    first: int  # the position of its first particle
    slot: int
    bank_key: int


@record
class Stream(Record):
    # Positions.
    accepted: int
    limit: int  # the producer has credit up to here
    delivered: int
    released: int  # particles before this have left the store
    discarded: int

    max_credit: int
    run_count: int
    serial: int  # identifies the stream's description; never zero, and never reused
    acks_every_change: int  # set by a Sync, and cleared by the next particle

    # An earlier service accepted the positions before `replay_until` with this bank.
    replay_until: int
    replay_bank_key: int


@record
class Reader(Record):
    """A consumer, a viewer or --pub. Apart from `role`, the fields are sequence numbers."""

    role: int
    cursor: int  # the next one to send
    acknowledged: int
    max_cursor: int  # the highest cursor before the last handshake, which may have moved the cursor back


class StoreTables(NamedTuple):
    state: Table[StoreState]  # one record
    runs: Table[Run]  # a ring whose length is a power of two
    streams: Table[Stream]
    readers: Table[Reader]
