"""Consumers' sessions: handshakes, acknowledgements, heartbeats and expiry."""

import logging
from collections import OrderedDict
from collections.abc import Callable

from persist.compute.bank import Bank
from persist.data.stream_description import require_client_name
from persist.errors import InputError
from persist.limits import MAX_CONSUMERS
from persist.protocol import messages
from persist.service.control.reductions import ReductionHandshakes, parse_windows
from persist.service.control.sessions import ConsumerSession, SessionTable
from persist.service.dispatch.dispatcher import Dispatcher
from persist.service.dispatch.outputs import Output, parse_output
from persist.service.dispatch.reductions.outputs import HistogramOutput, ReductionOutput
from persist.service.dispatch.tables import MESSAGE, PAUSED
from persist.service.store.store import Store
from persist.service.store.tables import BLOCKING, VIEWER

log = logging.getLogger("persist.service")

MAX_REMOVED_CONSUMERS = 16_384


class ConsumerManager:
    def __init__(
        self,
        sessions: SessionTable,
        store: Store,
        dispatcher: Dispatcher,
        reduction_handshakes: ReductionHandshakes,
        is_bank_needed: Callable[[int, int], bool],
        is_shard: bool,
    ) -> None:
        self._sessions = sessions
        self._store = store
        self._dispatcher = dispatcher
        self._reduction_handshakes = reduction_handshakes
        self._is_bank_needed = is_bank_needed
        self._is_shard = is_shard
        self.by_name: dict[str, ConsumerSession] = {}
        # How far each removed consumer had been sent, which bounds what it may acknowledge if it returns.
        self._removed_sent_sequences: OrderedDict[str, int] = OrderedDict()

    def get_blocking(self) -> list[ConsumerSession]:
        return [consumer for consumer in self.by_name.values() if not consumer.is_viewer]

    def find_slowest(self, consumers: list[ConsumerSession]) -> ConsumerSession:
        return min(consumers, key=lambda consumer: self._store.readers[consumer.index].acknowledged)

    def find_bank_conflict(self, bank: Bank) -> str | None:
        """Returns why some consumer could not be served with `bank`, if any could not."""
        for consumer in self.by_name.values():
            if conflict := consumer.output.describe_conflict(bank):
                return f"consumer {consumer.name} {conflict}; close that consumer"
        return None

    # Handshakes.

    def handle_handshake(self, route: bytes, handshake: messages.Consume, payload: memoryview) -> None:
        sessions = self._sessions
        require_client_name(handshake.consumer)
        windows = parse_windows(handshake)
        consumer = self.by_name.get(handshake.consumer)
        is_same_epoch = handshake.epoch == sessions.epoch
        acknowledged = handshake.taken if is_same_epoch else 0
        _require_sent(acknowledged, self._get_sent_sequence(consumer, handshake))
        if sessions.handle_duplicate_handshake(consumer, route, handshake.attempt):
            return
        output = self._poll_output(route, handshake, payload, consumer)
        if output is None:
            return
        resumed = consumer is not None and is_same_epoch
        try:
            self._require_servable(output, max(acknowledged, self._get_start_sequence(consumer, handshake)))
            consumer = consumer or self._add_consumer(handshake, output)
        except InputError:
            if consumer is None or consumer.output is not output:
                output.close()
            raise
        self._subscribe(consumer, route, handshake, output)
        if isinstance(output, HistogramOutput) and not consumer.is_on_request:
            output.continue_windows(windows)
        self._send_welcome(consumer, handshake, acknowledged, resumed)

    def _poll_output(
        self, route: bytes, handshake: messages.Consume, payload: memoryview, consumer: ConsumerSession | None
    ) -> Output | ReductionOutput | None:
        """Returns None if the handshake must be repeated, because its reduction is not ready."""
        is_reduction = isinstance(handshake.transforms, dict)
        is_viewer = consumer.is_viewer if consumer else handshake.viewer
        if handshake.on_request and not (is_reduction and is_viewer and not handshake.lane):
            raise InputError("on_request is for a viewer with a reduction, and with lane false")
        if is_reduction:
            return self._reduction_handshakes.poll_output(route, handshake, payload, consumer)
        return parse_output(handshake.transforms, payload)

    def _subscribe(
        self,
        consumer: ConsumerSession,
        route: bytes,
        handshake: messages.Consume,
        output: Output | ReductionOutput,
    ) -> None:
        previous_output = consumer.output
        consumer.output = output
        consumer.is_on_request = handshake.on_request
        consumer.waiting_request = None
        self._sessions.attach(
            consumer, route, handshake.attempt, handshake.lane and output.supports_shared_buffers
        )
        if consumer.is_on_request:
            self._dispatcher.unsubscribe(consumer.index)
        else:  # a shared-memory consumer is sent nothing until its channel opens
            self._dispatcher.subscribe(consumer.index, output, PAUSED if consumer.shm_token else MESSAGE)
        if previous_output is not output:
            previous_output.close()

    def _send_welcome(
        self, consumer: ConsumerSession, handshake: messages.Consume, acknowledged: int, resumed: bool
    ) -> None:
        sessions = self._sessions
        store = self._store
        if consumer.is_viewer:
            store.seek_reader(consumer.index, store.state.head)
            streams = store.get_stream_positions("accepted")
            sessions.send_welcome(consumer, store.state.head, resumed, streams=streams)
            return
        start = max(acknowledged, store.readers[consumer.index].acknowledged)
        store.seek_reader(consumer.index, start)
        was_forgotten = bool(handshake.epoch) and not resumed
        evicted_since = None
        if was_forgotten:  # it must learn what was delivered without it
            evicted_since = acknowledged
        elif self._is_shard and not handshake.epoch:  # another shard may still hold what was delivered here
            evicted_since = -1
        streams = store.get_stream_positions("delivered", evicted_since)
        forgot = was_forgotten and acknowledged < store.forgotten_before
        sessions.send_welcome(consumer, start, resumed, forgot, streams)
        store.advance_watermarks()

    def _get_sent_sequence(self, consumer: ConsumerSession | None, handshake: messages.Consume) -> int:
        """Returns the highest sequence number that a handshake may acknowledge."""
        if consumer.is_viewer if consumer else handshake.viewer:  # it restarts at the head in any case
            return self._store.state.head
        if consumer:
            return self._store.get_sent_sequence(consumer.index)
        return max(self._removed_sent_sequences.get(handshake.consumer, 0), self._store.state.delivered)

    def _get_start_sequence(self, consumer: ConsumerSession | None, handshake: messages.Consume) -> int:
        """Returns the lowest sequence number that can be sent as a result of a handshake."""
        state = self._store.state
        if consumer.is_viewer if consumer else handshake.viewer:
            return state.head
        if consumer:
            return self._store.readers[consumer.index].acknowledged
        return state.tail if self._sessions.is_recovering_from(handshake.epoch) else state.delivered

    def _require_servable(self, output: Output | ReductionOutput, start_sequence: int) -> None:
        banks = self._store.banks
        output.require_bank_size(banks.current)
        for key, bank in banks.by_key.items():
            if not output.accepts_bank(bank) and self._is_bank_needed(key, start_sequence):
                hint = "; let a consumer without that selection take them first"
                output.require_bank_size(bank, "the bank of some waiting particles", hint)

    def _add_consumer(self, handshake: messages.Consume, output: Output | ReductionOutput) -> ConsumerSession:
        store = self._store
        name = handshake.consumer
        if len(self.by_name) >= MAX_CONSUMERS:
            raise InputError(f"the service has its limit of {MAX_CONSUMERS} consumers; close one")
        max_cursor = max(self._removed_sent_sequences.pop(name, 0), store.state.delivered)
        if not handshake.viewer and self._sessions.is_recovering_from(handshake.epoch):
            self._sessions.record_epoch(handshake.epoch)
            store.rewind_delivered()
        reader_index = store.add_reader(VIEWER if handshake.viewer else BLOCKING, store.state.delivered)
        if handshake.epoch in ("", self._sessions.epoch):
            store.readers[reader_index].max_cursor = max_cursor
        consumer = ConsumerSession(name=name, index=reader_index, is_viewer=handshake.viewer, output=output)
        self.by_name[name] = consumer
        log.info("%s %s joined", "viewer" if handshake.viewer else "consumer", name)
        return consumer

    # Acknowledging and leaving.

    def handle_taken(self, consumer: ConsumerSession, taken: messages.Taken) -> None:
        if taken.epoch == self._sessions.epoch and not consumer.shm_token:
            self._acknowledge_sequence(consumer, taken.sequence)

    def handle_leave(self, route: bytes, leave: messages.Leave) -> None:
        """This needs no handshake, so that closing just after a reconnection still acknowledges."""
        self._reduction_handshakes.discard(leave.consumer)
        if consumer := self.by_name.get(leave.consumer):
            if leave.epoch == self._sessions.epoch:
                self._acknowledge_sequence(consumer, leave.sequence)
            self._remove_consumer(consumer)
            log.info("consumer %s left", consumer.name)
        self._sessions.reply(route, messages.Done(""))

    def expel_consumer(self, reader_index: int, reason: str) -> None:
        """Refuse and remove a consumer whose reduction has failed, so that the others do not wait for it."""
        consumer = next(consumer for consumer in self.by_name.values() if consumer.index == reader_index)
        self._sessions.send(consumer, messages.Refusal(reason))
        self._remove_consumer(consumer)
        log.warning("consumer %s was refused: %s", consumer.name, reason)

    def _acknowledge_sequence(self, consumer: ConsumerSession, sequence: int) -> None:
        _require_sent(sequence, self._store.get_sent_sequence(consumer.index))
        self._dispatcher.acknowledge_sequence(consumer.index, sequence)

    def _remove_consumer(self, consumer: ConsumerSession) -> None:
        self._sessions.disconnect(consumer)
        del self.by_name[consumer.name]
        self._removed_sent_sequences[consumer.name] = self._store.get_sent_sequence(consumer.index)
        if len(self._removed_sent_sequences) > MAX_REMOVED_CONSUMERS:
            self._removed_sent_sequences.popitem(last=False)
        self._dispatcher.unsubscribe(consumer.index)
        consumer.output.close()
        self._store.remove_reader(consumer.index)

    # Messages to consumers.

    def announce_stream(self, producer: str, position: int) -> None:
        """Sent ahead of the stream's blocks, so that after a crash the consumers know which stream they miss."""
        for consumer in self.get_blocking():
            if consumer.is_attached:
                self._sessions.send(consumer, messages.Opened(producer, position))

    def tick(self) -> None:
        sessions = self._sessions
        self._reduction_handshakes.tick()
        for consumer in list(self.by_name.values()):
            if consumer.is_on_request:  # it reads nothing, so the store must keep nothing for it
                self._store.seek_reader(consumer.index, self._store.state.head)
            if sessions.is_expired(consumer) or (consumer.is_viewer and not consumer.is_connected):
                self._remove_consumer(consumer)
                if not consumer.is_viewer:
                    self._store.state.lost_consumer_total += 1
                log.warning("consumer %s went away without closing", consumer.name)
            elif sessions.claim_heartbeat(consumer):
                cursor = self._store.readers[consumer.index].cursor
                heartbeat = messages.Beat(cursor, sessions.is_settled, self._find_blocker(consumer))
                sessions.send(consumer, heartbeat if consumer.is_attached else messages.Reset())

    def _find_blocker(self, consumer: ConsumerSession) -> str:
        """Returns the name of the shared-memory consumer that delays this one's next block, or an empty string."""
        is_at_head = self._store.readers[consumer.index].cursor == self._store.state.head
        if consumer.is_viewer or not _reads_shared_buffers(consumer) or is_at_head:
            return ""
        slowest = self.find_slowest(list(filter(_reads_shared_buffers, self.get_blocking())))
        return "" if slowest is consumer else slowest.name


def _reads_shared_buffers(consumer: ConsumerSession) -> bool:
    return consumer.transport == "shm" and isinstance(consumer.output, Output)


def _require_sent(sequence: int, sent_sequence: int) -> None:
    if not 0 <= sequence <= sent_sequence:
        raise InputError(f"sequence={sequence} has not been sent; the valid range is 0..{sent_sequence}")
