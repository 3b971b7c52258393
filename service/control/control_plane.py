"""`ControlPlane`: routes each message that a transport does not handle itself. Frames and the time go in."""

import logging
import math
from collections.abc import Callable
from typing import Any

from persist.compute.bank import Bank
from persist.errors import InputError, ProtocolError
from persist.limits import MAX_HEADER_BYTES
from persist.options import Options
from persist.protocol import codec, messages
from persist.protocol.process import parse_process
from persist.service.control import requests
from persist.service.control.bank_upload import SWAP_STEP_SECONDS, BankUploader
from persist.service.control.consumers import ConsumerManager
from persist.service.control.producers import ProducerManager
from persist.service.control.reductions import ReduceRequests, ReductionHandshakes
from persist.service.control.sessions import ConsumerSession, ProducerSession, SendFrame, SessionTable
from persist.service.dispatch.dispatcher import Dispatcher
from persist.service.dispatch.reductions.reducer_pool import ReducerPool
from persist.service.settings import Settings
from persist.service.store.store import Store
from persist.service.store.tables import RETAIN_ALL

log = logging.getLogger("persist.service")

STREAMING_SECONDS = 0.001  # after this long without a block, a bank swap has nothing to stall


class ControlPlane:
    def __init__(
        self,
        store: Store,
        dispatcher: Dispatcher,
        settings: Settings,
        options: Options,
        send_frame: SendFrame,
        wake_loop: Callable[[], None],
    ) -> None:
        self.store = store
        self.dispatcher = dispatcher
        self.sessions = SessionTable(store, dispatcher, send_frame, settings.grace)
        self.reducers = ReducerPool(dispatcher.projector, options, dispatcher.state, wake_loop)
        self._reduction_handshakes = ReductionHandshakes(self.sessions, store, self.reducers)
        self._reduce_requests = ReduceRequests(self.sessions, store)
        self.consumers = ConsumerManager(
            self.sessions, store, dispatcher, self._reduction_handshakes, self._is_bank_needed, settings.shard
        )
        self.producers = ProducerManager(self.sessions, store, self.consumers, self.describe_backlog)
        self.refused_count = 0
        self.swap_reply_at = math.inf  # when `send_swap_reply` is due
        self._swap_route: bytes | None = None
        self._uploader = BankUploader(dispatcher, wake_loop)
        self._is_shard = settings.shard

    def close(self) -> None:
        self._uploader.close()
        self.reducers.close()

    # Messages.

    def handle_frame(self, route: bytes, frame: codec.Buffer) -> None:
        try:
            message, payload = codec.decode_message(frame, MAX_HEADER_BYTES)
            session = self.sessions.by_route.get(route)
            if session is not None:
                session.received_at = self.sessions.now
                if not session.is_attached:
                    session = None
            kind = type(message)
            if kind is messages.Push and type(session) is ProducerSession:
                if not self.store.state.is_closing:
                    self.producers.handle_push(session, message, payload)
            elif kind is messages.Taken and type(session) is ConsumerSession:
                self.consumers.handle_taken(session, message)
            elif kind is messages.Sync and type(session) is ProducerSession:
                self.producers.handle_sync(session)
            elif kind is messages.Finish and type(session) is ProducerSession:
                self.producers.handle_finish(session, message)
            elif kind is messages.Reduce and type(session) is ConsumerSession:
                self._reduce_requests.handle_request(session, message, payload)
            else:
                self._handle_sessionless_message(route, message, payload)
        except (InputError, ProtocolError) as error:
            self.refuse_message(route, str(error))

    def _handle_sessionless_message(
        self, route: bytes, message: messages.Message, payload: memoryview
    ) -> None:
        match message:
            case messages.Produce():
                self.producers.handle_handshake(route, message)
                self._record_process(route, message.process)
            case messages.Consume():
                self.consumers.handle_handshake(route, message, payload)
                self._record_process(route, message.process)
            case messages.Leave():
                self.consumers.handle_leave(route, message)
            case messages.Status():
                self.sessions.reply(route, messages.Report(self.get_status()))
            case messages.Fetch():
                requests.handle_fetch(self.sessions, self.store, route, message)
            case messages.Project():
                requests.handle_project(self.sessions, self.store, self.dispatcher, route, message, payload)
            case messages.BankPart() if self._is_shard:
                raise InputError(messages.CLUSTER_SWAP_ERROR)
            case messages.BankPart():
                self._uploader.handle_part(route, message, payload, self.sessions.now, self._is_streaming())
                self.swap_uploaded_bank()
            case messages.Push() | messages.Sync() | messages.Finish() | messages.Taken() | messages.Reduce():
                self.sessions.reply(route, messages.Reset())
            case _:
                raise ProtocolError(f"a {messages.WIRE_NAMES[type(message)]} message is not for this socket")

    def _record_process(self, route: bytes, process: tuple[object, ...]) -> None:
        if session := self.sessions.by_route.get(route):
            session.process = parse_process(process)

    def refuse_message(self, route: bytes, reason: str) -> None:
        self.refused_count += 1
        self.sessions.reply(route, messages.Refusal(reason))

    # Reductions.

    def run_reductions(self) -> None:
        """Call whenever `DispatchState.has_deferred_reduction` is set."""
        for reader_index, reason in self.dispatcher.reductions.run_slices():
            self.refused_count += 1
            self.consumers.expel_consumer(reader_index, reason)

    def resume_reductions(self) -> None:
        """Continue whatever waits for a reducer. Call after `wake_loop`."""
        self.dispatcher.reductions.resume_waiting()
        for route, handshake in self._reduction_handshakes.list_waiting():
            self.handle_frame(route, self.sessions.encode(handshake))
        for consumer in list(self.consumers.by_name.values()):
            if consumer.waiting_request and consumer.route is not None:
                self.handle_frame(consumer.route, self.sessions.encode(*consumer.waiting_request))

    # Bank swaps.

    def swap_uploaded_bank(self) -> None:
        """If an upload is complete, accept every particle from now on with its bank."""
        upload = self._uploader.pop_completed()
        if upload is None:
            return
        self.send_swap_reply()
        route, bank = upload
        try:
            if not isinstance(bank, Bank):
                raise InputError(str(bank))
            if conflict := self.consumers.find_bank_conflict(bank):
                raise InputError(f"the bank cannot be set: {conflict}")
            self.producers.require_time_unit(bank.time_unit)
            self.store.banks.set_current(bank, self._is_bank_needed_after_release)
        except InputError as error:
            self.refuse_message(route, str(error))
            return
        self.producers.record_bank_swap()
        self._swap_route = route
        self.swap_reply_at = (
            self.sessions.now + SWAP_STEP_SECONDS
        )  # delayed, to keep the stream's pause short
        if not self._is_streaming():
            self.send_swap_reply()
        log.debug("bank %s is in force, with %d matrices", bank.version, bank.matrix_count)

    def send_swap_reply(self) -> None:
        if self._swap_route is not None:
            self.producers.send_all_acks()
            self.sessions.reply(self._swap_route, messages.Done(self.store.banks.current.version))
            self._swap_route = None
            self.swap_reply_at = math.inf

    def _is_streaming(self) -> bool:
        return self.sessions.now - self.dispatcher.state.active_at_ns / 1e9 < STREAMING_SECONDS

    def _is_bank_needed(self, bank_key: int, sequence: int) -> bool:
        """Returns whether future particles, those stored from `sequence` on, or a replay need a bank."""
        return (
            bank_key == self.store.state.bank_key
            or self.store.is_bank_stored(bank_key, sequence)
            or self.producers.is_bank_replayed(bank_key)
        )

    def _is_bank_needed_after_release(self, bank_key: int) -> bool:
        self.store.release_delivered()
        return self._is_bank_needed(bank_key, 0)

    # Status.

    def describe_backlog(self) -> str:
        """Returns why undelivered particles are still stored, or an empty string if there are none."""
        state = self.store.state
        if state.is_closing:
            return "the service is shutting down"
        blocking = self.consumers.get_blocking()
        if state.retention == RETAIN_ALL and (state.delivered == state.head or not blocking):
            return "the service has restarted, and waits out its grace period for consumers to return"
        if state.delivered == state.head:
            return ""
        if not blocking:
            return "no blocking consumer is connected; start one, or serve with --lossy"
        slowest = self.consumers.find_slowest(blocking)
        if not slowest.is_connected:
            grace_seconds = self.sessions.grace_seconds
            return f"consumer {slowest.name} has lost its connection, and has {grace_seconds:g} s to return"
        return f"consumer {slowest.name} has not taken its blocks; it does so in receive()"

    def get_status(self) -> dict[str, Any]:
        """Returns what `persist status --json` prints."""
        store = self.store
        state = store.state
        return self.reducers.add_to_stats(self.dispatcher.projector.get_stats()) | {
            "matrices": store.banks.current.matrix_count,
            "bank_version": store.banks.current.version,
            "bank_time_unit": store.banks.current.time_unit,
            "accepted": state.accepted_total,
            "undelivered": state.undelivered_count,
            "discarded": state.discarded_total,
            "store_bytes": store.capacity * store.particle_bytes,
            "stored_bytes": state.stored_count * store.particle_bytes,
            "store_full": store.is_full(),
            "waiting_for": self.describe_backlog(),
            "streams": len(store.stream_indices),
            "refused_messages": self.refused_count,
            "producers": list(map(self._get_producer_status, self.producers.by_name.values())),
            "consumers": list(map(self._get_consumer_status, self.consumers.by_name.values())),
        }

    def _get_producer_status(self, producer: ProducerSession) -> dict[str, Any]:
        positions = self.producers.get_positions(producer)
        return {
            "id": producer.name,
            "transport": producer.transport,
            "connected": producer.is_connected,
            "accepted": positions.accepted,
            "delivered": positions.delivered,
        } | producer.process._asdict()

    def _get_consumer_status(self, consumer: ConsumerSession) -> dict[str, Any]:
        return {
            "id": consumer.name,
            "transport": consumer.transport,
            "connected": consumer.is_connected,
            "on_lag": "drop" if consumer.is_viewer else "block",
            "lag": self.store.state.head - self.store.readers[consumer.index].acknowledged,
        } | consumer.process._asdict()

    # Timers and shutdown.

    def tick(self) -> None:
        self.sessions.tick()
        self.reducers.tick()
        self.producers.tick()
        self.dispatcher.tick()
        self.consumers.tick()
        self.store.advance_watermarks()
        self.store.evict_ended_streams()

    def is_drained(self) -> bool:
        """Returns whether waiting longer could deliver nothing more."""
        state = self.store.state
        expects_consumers = bool(self.consumers.get_blocking()) or state.retention == RETAIN_ALL
        return state.delivered == state.head or not expects_consumers

    def shut_down(self, fault: str | None = None) -> int:
        """Notify every client. Returns the number of undelivered particles."""
        self.send_swap_reply()
        self.store.advance_watermarks()
        self.producers.shut_down()
        positions = self.store.get_stream_positions("accepted")
        for session in list(self.sessions.by_route.values()):
            is_blocking_consumer = isinstance(session, ConsumerSession) and not session.is_viewer
            shutdown_message = messages.Shutdown(positions if is_blocking_consumer else ())
            self.sessions.send(session, messages.Fault(fault) if fault else shutdown_message)
        return self.store.state.undelivered_count
