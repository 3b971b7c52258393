"""The control plane's part in reductions: handshakes that wait for offsets or a reducer, and Reduce requests."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from persist.array_types import Array
from persist.data.stream_description import require_client_name
from persist.errors import InputError
from persist.limits import MAX_CONSUMERS, MAX_MATRICES, MAX_OPEN_WINDOWS
from persist.protocol import messages
from persist.protocol.reductions import OFFSET_DTYPE, OpenWindow, decode_reduction, require_streamable
from persist.service.control.sessions import ConsumerSession, Reply, SendResult, SessionTable
from persist.service.dispatch.reductions.outputs import (
    HistogramOutput,
    Particles,
    ReductionOutput,
    Result,
    create_reduction_output,
)
from persist.service.dispatch.reductions.reducer_pool import ReducerPool
from persist.service.store.store import Store

HANDSHAKE_TIMEOUT_SECONDS = 5.0  # without a repetition, after which its offsets and reducer are released
OFFSET_ROW_BYTES = 3 * OFFSET_DTYPE.itemsize


class WaitingHandshake(NamedTuple):
    route: bytes
    handshake: messages.Consume


@dataclass(eq=False)
class _PendingReduction:
    route: bytes
    handshake: messages.Consume
    received_at: float = 0.0
    offsets: bytearray = field(default_factory=bytearray)
    output: ReductionOutput | None = None


class ReductionHandshakes:
    """A new consumer is welcomed once its reducer exists, so that its constructor raises any error.

    One that returns is welcomed at once, since its grace period is running.
    """

    def __init__(self, sessions: SessionTable, store: Store, pool: ReducerPool) -> None:
        self._sessions = sessions
        self._store = store
        self._pool = pool
        self._pending: dict[str, _PendingReduction] = {}  # by consumer

    def poll_output(
        self, route: bytes, handshake: messages.Consume, payload: memoryview, consumer: ConsumerSession | None
    ) -> ReductionOutput | None:
        """Returns the output that a handshake asks for, which the caller then owns; or replies with Preparing."""
        name = handshake.consumer
        if name not in self._pending and len(self._pending) >= MAX_CONSUMERS:
            raise InputError(f"the service is preparing its limit of {MAX_CONSUMERS} reductions; try again")
        pending = self._pending.get(name)
        if pending is None or _get_reduction_fields(pending.handshake) != _get_reduction_fields(handshake):
            self.discard(name)
            pending = self._pending[name] = _PendingReduction(route, handshake)
        pending.route = route
        pending.handshake = handshake
        pending.received_at = self._sessions.now
        try:
            output = pending.output or self._receive_offsets(pending, payload)
            if output is not None and consumer is not None and _is_same_reduction(consumer.output, output):
                self.discard(name)
                return consumer.output if isinstance(consumer.output, ReductionOutput) else None
            if output is not None and (handshake.epoch or output.prepare(self._store.banks.current)):
                del self._pending[name]
                return output
        except InputError:
            self.discard(name)
            raise
        self._send_preparing(pending)
        return None

    def list_waiting(self) -> list[WaitingHandshake]:
        """Returns the handshakes that lack only their reducer. Those of clients that have gone are discarded."""
        for name, pending in list(self._pending.items()):
            if self._send_preparing(pending) is SendResult.DISCONNECTED:
                self.discard(name)
        return [
            WaitingHandshake(pending.route, pending.handshake)
            for pending in self._pending.values()
            if pending.output
        ]

    def discard(self, name: str) -> None:
        pending = self._pending.pop(name, None)
        if pending is not None and pending.output is not None:
            pending.output.close()

    def tick(self) -> None:
        for name, pending in list(self._pending.items()):
            if self._sessions.now - pending.received_at > HANDSHAKE_TIMEOUT_SECONDS:
                self.discard(name)

    def _send_preparing(self, pending: _PendingReduction) -> SendResult:
        frame = self._sessions.encode(messages.Preparing(len(pending.offsets) // OFFSET_ROW_BYTES))
        return self._sessions.send_frame(pending.route, frame)

    def _receive_offsets(self, pending: _PendingReduction, payload: memoryview) -> ReductionOutput | None:
        """Returns the output once all of the offsets have arrived."""
        handshake = pending.handshake
        row_count, extra_bytes = divmod(len(payload), OFFSET_ROW_BYTES)
        if extra_bytes or not (
            0 <= handshake.offset_rows <= MAX_MATRICES
            and 0 <= handshake.offset_first <= (handshake.offset_rows or 1) - row_count
        ):
            raise InputError(
                "a reduction's payload is whole rows of three float64, within those announced; got "
                f"offset_rows={handshake.offset_rows}, offset_first={handshake.offset_first} "
                f"and {len(payload):,} bytes"
            )
        offsets: Array | None = np.frombuffer(payload, OFFSET_DTYPE) if payload else None
        if handshake.offset_rows:
            if handshake.offset_first * OFFSET_ROW_BYTES == len(pending.offsets):
                pending.offsets += payload
            if len(pending.offsets) < handshake.offset_rows * OFFSET_ROW_BYTES:
                return None
            offsets = np.frombuffer(pending.offsets, OFFSET_DTYPE).reshape(-1, 3)
        assert isinstance(handshake.transforms, dict)
        reduction = decode_reduction(handshake.transforms, offsets)
        require_streamable(reduction)
        is_throttled = handshake.viewer and not handshake.on_request
        pending.output = create_reduction_output(reduction, self._pool, is_throttled)
        pending.output.require_bank_size(self._store.banks.current)
        return pending.output


def _get_reduction_fields(handshake: messages.Consume) -> tuple[object, ...]:
    return handshake.transforms, handshake.offset_rows, handshake.viewer, handshake.on_request


def _is_same_reduction(current: object, requested: ReductionOutput) -> bool:
    return isinstance(current, ReductionOutput) and current.reduction == requested.reduction


def parse_windows(handshake: messages.Consume) -> list[tuple[str, str, OpenWindow]]:
    """Returns the producer, the bank's version and the window of each entry of `windows`."""
    windows = []
    if len(handshake.windows) > MAX_OPEN_WINDOWS:
        raise InputError(f"windows may have {MAX_OPEN_WINDOWS} entries, not {len(handshake.windows):,}")
    for entry in handshake.windows:
        match entry:
            case (str(producer), str(bank_version), int(position), int(start), int(time) | float(time)):
                window = OpenWindow(position, start, float(time))
                window.validate()
                windows.append((producer, bank_version, window))
            case _:
                raise InputError(
                    "windows is a list of [producer, bank, position, start position, first time]"
                )
    return windows


class ReduceRequests:
    """Answers the Reduce messages of consumers that are served on request, as a cluster's client is."""

    def __init__(self, sessions: SessionTable, store: Store) -> None:
        self._sessions = sessions
        self._store = store

    def handle_request(
        self, consumer: ConsumerSession, request: messages.Reduce, payload: memoryview
    ) -> None:
        """A repeated request gets the same reply, so that a histogram counts nothing twice."""
        output = consumer.output
        if not (consumer.is_on_request and isinstance(output, ReductionOutput)):
            raise InputError("a reduce message needs a handshake with a reduction and on_request")
        if consumer.last_reply is None or consumer.last_reply.ticket != request.ticket:
            consumer.waiting_request = None
            result = self._reduce(output, request, payload)
            if result is None:
                consumer.waiting_request = request, payload
                return
            header = messages.Block(
                request.ticket,
                request.producer,
                result.first,
                result.count,
                result.bank.matrix_count,
                result.bank.dtype.name,
                result.bank.version,
                result.has_polarity,
                None,
                None,
                None,
            )
            frame = b"".join((self._sessions.encode(header), *(part.data for part in result.parts)))
            consumer.last_reply = Reply(request.ticket, frame)
        if consumer.route is not None:
            send_result = self._sessions.send_frame(consumer.route, consumer.last_reply.frame)
            self._sessions.handle_send_result(consumer, send_result)

    def _reduce(
        self, output: ReductionOutput, request: messages.Reduce, payload: memoryview
    ) -> Result | None:
        store = self._store
        bank = store.banks.current
        count = request.count
        rows_bytes = count * store.particle_bytes
        require_client_name(request.producer)
        window = OpenWindow(request.first, request.window_start, request.window_first_time)
        window.validate()
        if count < 0 or len(payload) != rows_bytes + (count if request.polarity else 0):
            raise InputError(
                "a reduce's payload must be `count` particles of the service's type, then any polarity; "
                f"got count={count} and {len(payload):,} bytes"
            )
        if isinstance(output, HistogramOutput):
            output.continue_window(request.producer, bank.version, window)
            if not count and window.start_position < window.position:
                if output.open_stream(request.producer, request.first, bank) is None:
                    return None
                return output.close_window(request.producer, request.complete)
        if not count:
            raise InputError("a reduce with count=0 closes a histogram's open window, but there is none")
        rows = np.frombuffer(payload, store.dtype, 3 * count).reshape(-1, 3)
        polarity = np.frombuffer(payload, np.int8, offset=rows_bytes) if request.polarity else None
        result = output.reduce(
            Particles(request.producer, request.first, bank, np.require(rows, None, "A"), polarity)
        )
        if isinstance(output, HistogramOutput):
            output.release_if_empty(request.producer)
        return result
