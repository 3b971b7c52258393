"""Producers' sessions: handshakes, replays, credit, acknowledgements and expiry."""

import logging
from collections import deque
from collections.abc import Callable

from persist.data.stream_description import StreamDescription
from persist.data.time_units import require_matching_units
from persist.errors import InputError
from persist.limits import MAX_POSITION, MAX_PRODUCERS, MAX_STREAMS
from persist.protocol import messages
from persist.service.control.acks import AckScanner
from persist.service.control.consumers import ConsumerManager
from persist.service.control.sessions import AckPositions, ProducerSession, ReplaySpan, SessionTable
from persist.service.store.store import Store

log = logging.getLogger("persist.service")

ACK_INTERVAL_SECONDS = 0.005  # an Ack that nobody waits for is sent at most this often


class ProducerManager:
    def __init__(
        self,
        sessions: SessionTable,
        store: Store,
        consumers: ConsumerManager,
        describe_backlog: Callable[[], str],
    ) -> None:
        self._sessions = sessions
        self._store = store
        self._consumers = consumers
        self._describe_backlog = describe_backlog
        self.by_name: dict[str, ProducerSession] = {}
        self._acked_at = 0.0
        self._ack_scanner = AckScanner(store.tables)
        self._zmq_producers: dict[int, ProducerSession] = {}  # by stream index
        self._zmq_producers_revision = sessions.revision

    @property
    def has_delayed_acks(self) -> bool:
        return self._ack_scanner.has_delayed_acks

    # Handshakes.

    def handle_handshake(self, route: bytes, handshake: messages.Produce) -> None:
        sessions = self._sessions
        store = self._store
        description = StreamDescription(
            handshake.producer, handshake.t0, handshake.sensor, handshake.time_unit
        )
        description.validate()
        require_matching_units(description.time_unit, store.banks.current.time_unit)
        if not 0 <= handshake.delivered <= MAX_POSITION:
            raise InputError(f"a position lies between 0 and 2**62, but delivered={handshake.delivered}")
        sessions.record_epoch(handshake.epoch)
        producer = self.by_name.get(handshake.producer)
        if sessions.handle_duplicate_handshake(producer, route, handshake.attempt):
            return
        resumed = producer is not None
        producer = producer or self._add_producer(handshake, description)
        stream = store.streams[producer.index]
        store.set_description(producer.index, description)
        if handshake.delivered > stream.accepted:  # an older handshake arrived first
            store.skip_to_position(producer.index, handshake.delivered)
        sessions.attach(producer, route, handshake.attempt, handshake.lane)
        # On shared memory, credit must never exceed the producer's ring.
        store.set_max_credit(producer.index, store.shm_credit if producer.shm_token else store.socket_credit)
        self._grant_credit(producer)
        sessions.send_welcome(producer, stream.accepted, resumed)
        self._send_ack(producer)

    def _add_producer(self, handshake: messages.Produce, description: StreamDescription) -> ProducerSession:
        store = self._store
        is_after_restart = self._sessions.is_earlier_epoch(handshake.epoch)
        replay_spans = self._parse_replay_spans(handshake) if is_after_restart else deque()
        if handshake.dtype not in ("", store.dtype.name):
            raise InputError(
                f"the service now computes in {store.dtype.name}; restart it as it was, or make a new producer"
            )
        if len(self.by_name) >= MAX_PRODUCERS:
            raise InputError(f"the service has its limit of {MAX_PRODUCERS} producers; close one")
        stream_index = store.open_stream(description, handshake.delivered)
        if stream_index is None:
            raise InputError(f"the store holds its limit of {MAX_STREAMS:,} streams; start a consumer")
        stream = store.streams[stream_index]
        producer = ProducerSession(
            name=handshake.producer,
            index=stream_index,
            replay_spans=replay_spans,
            bank_since=max(stream.accepted, replay_spans[-1].end_position if replay_spans else 0),
        )
        self.by_name[producer.name] = producer
        self._consumers.announce_stream(producer.name, stream.delivered)
        log.info("producer %s %s", producer.name, "is back after a restart" if is_after_restart else "joined")
        return producer

    def _parse_replay_spans(self, handshake: messages.Produce) -> deque[ReplaySpan]:
        spans: deque[ReplaySpan] = deque()
        for entry in handshake.banks:
            start_position = spans[-1].end_position if spans else 0
            match entry:
                case (int(end_position), str(version)) if start_position < end_position <= MAX_POSITION:
                    spans.append(ReplaySpan(end_position, self._require_replay_bank(version)))
                case _:
                    raise InputError("banks is a list of [position, version], in rising order")
        return spans

    def _require_replay_bank(self, version: str) -> int:
        """Returns the key of a bank that replayed particles can be accepted with."""
        banks = self._store.banks
        key = banks.find_key(version)
        if key is None:
            raise InputError(
                f"undelivered particles were accepted with bank {version[:16]!r}, which this service "
                "lacks; restart it with that bank, or give it with `persist bank set`"
            )
        if conflict := self._consumers.find_bank_conflict(banks.by_key[key]):
            raise InputError(f"undelivered particles were accepted with bank {version}, but {conflict}")
        return key

    # Messages from producers.

    def handle_push(self, producer: ProducerSession, push: messages.Push, payload: memoryview) -> None:
        """The transport accepts ordinary pushes itself. Repeated and invalid ones arrive here."""
        store = self._store
        first, count, has_polarity = push
        bytes_per_particle = store.particle_bytes + (1 if has_polarity else 0)
        if count < 1 or first < 0 or len(payload) != count * bytes_per_particle:
            raise InputError(
                "a push's payload must be `count` particles of the service's type, then any polarity; "
                f"got first={first}, count={count} and {len(payload):,} bytes"
            )
        stream = store.streams[producer.index]
        if first > stream.accepted or first + count > stream.limit or producer.shm_token:
            self._reset_session(producer)  # an earlier push was lost, or this one is for an earlier service
        elif first + count > stream.accepted:
            store.accept_payload(producer.index, payload, count, has_polarity, stream.accepted - first)

    def handle_sync(self, producer: ProducerSession) -> None:
        self._store.streams[producer.index].acks_every_change = True
        self._grant_credit(producer)
        self._send_ack(producer)

    def handle_finish(self, producer: ProducerSession, finish: messages.Finish) -> None:
        if finish.position != self._store.streams[producer.index].accepted:
            self._reset_session(producer)
            return
        self._send_ack(producer)
        self._sessions.send(producer, messages.Done(""))
        self._remove_producer(producer, is_clean=True)
        log.info("producer %s finished at position %d", producer.name, finish.position)

    def _reset_session(self, producer: ProducerSession) -> None:
        self._sessions.detach(producer)
        self._sessions.send(producer, messages.Reset())

    def _remove_producer(self, producer: ProducerSession, is_clean: bool) -> None:
        self._sessions.disconnect(producer)
        self._store.end_stream(producer.index, is_clean)
        del self.by_name[producer.name]

    # Credit and acknowledgements.

    def _grant_credit(self, producer: ProducerSession) -> bool:
        spans = producer.replay_spans
        stream = self._store.streams[producer.index]
        while spans and spans[0].end_position <= stream.accepted:
            spans.popleft()
        stream.replay_until, stream.replay_bank_key = spans[0] if spans else ReplaySpan(0, 0)
        return self._store.grant_credit(producer.index)

    def get_positions(self, producer: ProducerSession) -> AckPositions:
        stream = self._store.streams[producer.index]
        return AckPositions(stream.accepted, self._store.get_reported_delivered(producer.index), stream.limit)

    def _send_ack(self, producer: ProducerSession) -> None:
        positions = self.get_positions(producer)
        self._ack_scanner.record_ack(producer.index, positions)
        ack = messages.Ack(
            *positions,
            self._store.streams[producer.index].discarded,
            self._store.banks.current.version,
            producer.bank_since,
            self._describe_backlog(),
        )
        self._sessions.send(producer, ack)

    def _send_heartbeat(self, producer: ProducerSession) -> None:
        if producer.is_attached:
            self._send_ack(producer)
        else:
            self._sessions.send(producer, messages.Reset())

    def send_due_acks(self) -> None:
        """Grant credit to the producers on ZeroMQ, and tell them what has changed."""
        now = self._sessions.now
        is_interval_over = now - self._acked_at >= ACK_INTERVAL_SECONDS
        self._update_zmq_producers()
        for stream_index in self._ack_scanner.find_due_streams(self._store.tables, is_interval_over):
            producer = self._zmq_producers[stream_index]
            if producer.replay_spans:
                self._grant_credit(producer)
            self._send_ack(producer)
            self._acked_at = now

    def _update_zmq_producers(self) -> None:
        if self._zmq_producers_revision != self._sessions.revision:
            self._zmq_producers_revision = self._sessions.revision
            self._zmq_producers = {
                producer.index: producer for producer in self.by_name.values() if producer.streams_over_zmq
            }
            self._ack_scanner.set_streams(list(self._zmq_producers))

    def send_all_acks(self) -> None:
        for producer in self.by_name.values():
            if producer.is_attached:
                self._send_ack(producer)

    def is_any_waiting(self) -> bool:
        """Returns whether a producer on ZeroMQ has undelivered particles, or no credit."""
        self._update_zmq_producers()
        return self._ack_scanner.is_any_stream_waiting(self._store.tables)

    # Banks.

    def require_time_unit(self, bank_unit: str | None) -> None:
        """Raises if a producer has declared another unit than that of a new bank."""
        for producer in self.by_name.values():
            try:
                require_matching_units(self._store.descriptions[producer.index].time_unit, bank_unit)
            except InputError as error:
                raise InputError(
                    f"the bank cannot be set while producer {producer.name} is open: {error}"
                ) from None

    def record_bank_swap(self) -> None:
        for producer in self.by_name.values():
            producer.bank_since = max(producer.bank_since, self._store.streams[producer.index].accepted)

    def is_bank_replayed(self, bank_key: int) -> bool:
        return any(
            span.bank_key == bank_key for producer in self.by_name.values() for span in producer.replay_spans
        )

    # Timers and shutdown.

    def tick(self) -> None:
        for producer in list(self.by_name.values()):
            if producer.replay_spans:
                self._grant_credit(producer)
            self._announce_skipped_positions(producer)
            if self._sessions.is_expired(producer):
                self._remove_producer(producer, is_clean=False)
                log.warning("producer %s went away without ending its stream", producer.name)
            elif self._sessions.claim_heartbeat(producer):
                self._send_heartbeat(producer)

    def _announce_skipped_positions(self, producer: ProducerSession) -> None:
        """No block shows a skip until the next push, and meanwhile consumers would wait for those positions."""
        state = self._store.state
        stream = self._store.streams[producer.index]
        if state.delivered == state.head and stream.delivered < stream.accepted:
            stream.delivered = stream.accepted
            self._consumers.announce_stream(producer.name, stream.accepted)

    def shut_down(self) -> None:
        """Send the final positions. That also detects producers that disconnected without ending their stream."""
        for producer in list(self.by_name.values()):
            self._send_heartbeat(producer)
            if not producer.is_connected:
                self._remove_producer(producer, is_clean=False)
