"""A producer's stream: pushing, flushing and ending it, on a service or a cluster."""

import contextlib
import math
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from persist.array_types import Array
from persist.clients.cluster.directory import Directory
from persist.clients.cluster.producer import ClusterProducer
from persist.clients.connection.producer import ProducerConnection
from persist.clients.operations.bank import BankUploader
from persist.clients.operations.connect import TRANSPORT_NAMES, connect_peer, generate_client_id
from persist.clients.session.base import TransportName
from persist.clients.session.producer import ProducerSession
from persist.clients.session.replay_buffer import CHUNK_BYTES, MAX_APPEND_BYTES, ReplayBuffer
from persist.clients.transports.zeromq import ZmqTransport
from persist.clients.waiting import BUILTIN_NUMBER_TYPES, Steps, parse_timeout
from persist.data.particles import ParticleConverter, TimeOrigin, as_batch, extract_polarity
from persist.data.stream_description import StreamDescription, parse_sensor_size
from persist.data.tables import get_column_time_unit
from persist.data.time_units import TIME_UNITS
from persist.errors import Closed, Discarded, Error, Refused, Timeout
from persist.validation import require_between, require_one_of

DEFAULT_TIMEOUT_SECONDS = 30
MAX_FAST_PATH_PARTICLES = MAX_APPEND_BYTES // 24
CONTROL_POLL_SECONDS = 0.05  # how often a series of fast pushes reads the service's messages
IDLE_SECONDS = 1.0  # after this long between calls the next may be as late, so each call asks for an ack
FINISH_TIMEOUT_SECONDS = 3.0  # for ending a stream whose particles are all delivered
RESTART_TIMEOUT_SECONDS = 0.5  # at close, for a service that replaces one that has shut down
HANDSHAKE_TIMEOUT_SECONDS = 1.0  # the minimum for a push that has to announce t0
ABORT_TIMEOUT_SECONDS = 1.0

type ParticleSink = ProducerConnection | ClusterProducer


class ProducerStream:
    """Validates its arguments on construction. Run `connect`, or call `attach`, before anything else."""

    def __init__(
        self,
        *,
        t0: TimeOrigin,
        sensor: tuple[int, int] | None,
        time_unit: str | None,
        replay_bytes: int,
        transport: TransportName,
    ) -> None:
        require_between("replay_bytes", replay_bytes, 1, math.inf, int)
        require_one_of("transport", transport, TRANSPORT_NAMES)
        self.converter = ParticleConverter("float64", t0, time_unit)
        sensor_size = None if sensor is None else parse_sensor_size(sensor)
        self.description = StreamDescription(generate_client_id(), self.converter.t0, sensor_size, time_unit)
        self.description.validate()
        self.buffer = ReplayBuffer(replay_bytes)
        self.is_closed = True
        self._requested_transport = transport
        self._is_closing = False
        self._fast_path_dtype: np.dtype[Any] | None = None
        self._reported_discarded = 0

    def connect(self, transport: ZmqTransport, timeout: float) -> Steps[None]:
        sink = yield from connect_peer(transport, timeout, self.create_service_sink, self.create_cluster_sink)
        self.attach(sink, transport)

    def create_service_sink(self, transport: ZmqTransport) -> ParticleSink:
        session = ProducerSession(self.description, self.buffer, self._requested_transport)
        return ProducerConnection(session, transport)

    def create_cluster_sink(self, directory: Directory) -> ParticleSink:
        return ClusterProducer(directory, self.description, self.buffer, self._requested_transport)

    def attach(self, sink: ParticleSink, transport: ZmqTransport) -> None:
        """Starts the stream on a connected sink. `transport` is the one to the user's address."""
        self.sink = sink
        self._clock = transport.clock
        self._bank_uploader = BankUploader(transport.address, transport.keys)
        self._control_poll_at = self._clock() + CONTROL_POLL_SECONDS
        self.converter.dtype = np.dtype(sink.service_info.dtype)
        self._fast_path_dtype = None if self.converter.subtracts_t0 else self.converter.dtype
        self.is_closed = False

    def start_push(
        self, particles: ArrayLike, timeout: float | None, polarity: ArrayLike | None
    ) -> Steps[None] | None:
        """Returns None if the push is complete, or else the steps that complete it."""
        count = 0
        signs = None
        if (
            type(particles) is ndarray
            and particles.dtype is self._fast_path_dtype
            and polarity is None
            and (
                timeout is DEFAULT_TIMEOUT_SECONDS
                or timeout is None
                or (type(timeout) in BUILTIN_NUMBER_TYPES and timeout >= 0)
            )
        ):
            rows = particles
            shape = rows.shape
            if shape == (3,):
                count = 1
            elif len(shape) == 2 and shape[1] == 3:
                count = shape[0]
        if not count:
            self._require_open()
            seconds = parse_timeout(timeout)  # before the conversion, so that a refused call cannot fix t0
            batch, _ = as_batch(particles)
            sign_array = extract_polarity(batch, polarity)
            signs = None if sign_array is None else sign_array.tobytes()
            rows = self.converter.convert_batch(batch)
            count = len(rows)
            if batch.dtype.metadata and self.description.time_unit is None:
                column_unit = get_column_time_unit(batch.dtype)
                if column_unit in TIME_UNITS:
                    return self._push_with_time_unit(rows, signs, seconds, column_unit)
            if not count or self.converter.t0 != self.description.t0:
                return self._push_rows(rows, signs, seconds)
        sink = self.sink
        buffer = self.buffer
        first = buffer.position
        end = first + count
        if count > MAX_FAST_PATH_PARTICLES or end > sink.fast_path_limit or first != sink.window.sent:
            return self._push_rows(rows.reshape(count, 3), signs, parse_timeout(timeout))
        # The fast path: a few particles, with credit for them and nothing unsent before them.
        data = rows.tobytes()
        if signs is None and buffer.polarity is None:  # `append`, without the call
            buffer.tail += data
            buffer.position = end
        else:
            buffer.append(data, signs)
        transmit = sink.transmit
        if transmit(first, count, data, signs):
            sink.window.sent = end
            clock = self._clock
            if clock() < self._control_poll_at:
                return None
        return self._push_rows(rows[:0], None, parse_timeout(timeout), count)

    def flush(self, delivered: bool, timeout: float | None) -> Steps[None]:
        self._require_open()
        return self._flush(delivered, parse_timeout(timeout))

    def set_bank(self, bank: ArrayLike, timeout: float | None) -> Steps[str]:
        self._require_open()
        seconds = parse_timeout(timeout)
        if self._undelivered_count:
            yield from self._flush(False, seconds)
        version = yield from self._bank_uploader.upload(bank, seconds, self._poll_control_messages)
        self.sink.service_info.bank_version = version
        self.sink.service_info.matrices = np.size(bank) // 9
        return version

    def close(self, timeout: float | None) -> Steps[None]:
        """Ends the stream and disconnects. After an error, only `close` can be repeated."""
        if self.is_closed:
            return
        seconds = parse_timeout(timeout)
        deadline = self._clock() + seconds
        sink = self.sink
        # The service may act on the finish message even if this call times out.
        self._is_closing = True
        self._fast_path_dtype = None
        yield from self._poll_control_messages()
        if sink.is_shut_down and self._undelivered_count:
            with contextlib.suppress(Timeout):
                yield from self._flush(False, RESTART_TIMEOUT_SECONDS)
            if sink.is_shut_down:
                raise Closed(f"the service shut down with {self._undelivered_count:,} particles undelivered")
        if not self._undelivered_count:
            deadline = min(deadline, self._clock() + FINISH_TIMEOUT_SECONDS)
        if not sink.is_shut_down:
            is_finished = yield from sink.finish_stream(deadline)
            if not is_finished and self._undelivered_count:
                reason = yield from sink.describe_timeout()
                raise Timeout(f"the stream could not be ended within {seconds:g} s: {reason}")
        self.disconnect()

    def exit_context(self, *, has_failed: bool) -> Steps[None]:
        """After an exception the stream is not ended, so that consumers learn that it was truncated."""
        try:
            if has_failed:
                with contextlib.suppress(Error):
                    yield from self.flush(False, ABORT_TIMEOUT_SECONDS)
            else:
                yield from self.close(DEFAULT_TIMEOUT_SECONDS)
        finally:
            self.disconnect()

    def disconnect(self) -> None:
        """Closes the sockets without ending the stream."""
        self.is_closed = True
        self._fast_path_dtype = None
        self._bank_uploader.close()
        self.sink.close()

    @property
    def _undelivered_count(self) -> int:
        return self.buffer.position - self.buffer.delivered

    def _require_open(self) -> None:
        if self.is_closed:
            raise Closed("the producer is closed")
        if self._is_closing:
            raise Closed("the producer is closing; call close() again to finish that")

    def _poll_control_messages(self) -> Steps[None]:
        was_idle = self._clock() > self._control_poll_at + IDLE_SECONDS
        yield from self.sink.poll_control_messages(was_idle=was_idle)
        self._control_poll_at = self._clock() + CONTROL_POLL_SECONDS

    def _push_with_time_unit(
        self, rows: Array, signs: bytes | None, timeout: float, time_unit: str
    ) -> Steps[None]:
        """Declares the unit that a table states. If the service refuses it, the call has no effect."""
        previous_description = self.description
        position = self.buffer.position
        self.converter.time_unit = time_unit
        try:
            yield from self._push_rows(rows, signs, timeout)
        except Refused:
            if self.buffer.position == position:
                self.converter.t0 = previous_description.t0
                self.converter.time_unit = None
                self.description = previous_description
                self.sink.update_description(previous_description)
            raise

    def _push_rows(
        self, rows: Array, signs: bytes | None, timeout: float, earlier_count: int = 0
    ) -> Steps[None]:
        """`earlier_count` particles of this call have entered the stream already, through the fast path."""
        sink = self.sink
        buffer = self.buffer
        now = self._clock()
        deadline = now + timeout
        converter = self.converter
        # Either t0="first" has just been resolved, or a table has stated the unit.
        if converter.t0 != self.description.t0 or converter.time_unit != self.description.time_unit:
            description = self.description._replace(t0=converter.t0, time_unit=converter.time_unit)
            sink.update_description(description)
            self.description = description
            deadline = max(deadline, now + HANDSHAKE_TIMEOUT_SECONDS)
        if now >= self._control_poll_at:
            yield from self._poll_control_messages()
        max_chunk_particles = CHUNK_BYTES // buffer.particle_bytes
        row_count = len(rows)
        start = 0
        while True:
            stop = min(row_count, start + max_chunk_particles, start + self._get_available_count())
            if stop > start:
                data = np.ascontiguousarray(rows[start:stop]).tobytes()
                buffer.append(data, None if signs is None else signs[start:stop])
                start = stop
            sink.send_pending()
            if start == row_count and sink.window.sent == buffer.position and sink.is_established:
                return
            if start < row_count and self._get_available_count() > 0:
                if timeout == 0 or self._clock() < deadline:  # a timeout of 0 takes all that needs no wait
                    continue
            elif (yield from sink.wait(deadline)) or self._clock() < deadline:
                continue
            entered_count = earlier_count + start
            reason = yield from sink.describe_timeout()
            raise Timeout(
                f"{entered_count:,} of {earlier_count + row_count:,} particles entered the stream "
                f"within {timeout:g} s: {reason}",
                entered_count,
            )

    def _get_available_count(self) -> int:
        """Returns how many particles may enter the stream now."""
        if not self.sink.is_established:
            return 0
        return min(self.sink.window.limit - self.buffer.position, self.buffer.free_count)

    def _flush(self, awaits_delivery: bool, timeout: float) -> Steps[None]:
        sink = self.sink
        buffer = self.buffer
        deadline = self._clock() + timeout
        yield from self._poll_control_messages()
        if self._undelivered_count:
            yield from sink.check_responsiveness()  # waits briefly, so that even a timeout of 0 gets an answer
        while self._undelivered_count:
            sink.send_pending()
            position = buffer.delivered if awaits_delivery else sink.window.accepted
            if position == buffer.position and sink.is_responsive:
                break
            if not (yield from sink.wait(deadline)) and self._clock() >= deadline:
                state = "delivered" if awaits_delivery else "confirmed as accepted"
                count = buffer.position - position or self._undelivered_count
                reason = yield from sink.describe_timeout(awaits_delivery=awaits_delivery)
                raise Timeout(f"{count:,} particles were not {state} within {timeout:g} s: {reason}")
        discarded = sink.window.discarded
        if awaits_delivery and discarded > self._reported_discarded:
            self._reported_discarded = discarded
            raise Discarded(
                f"the service is lossy and had no blocking consumer, so it discarded particles before "
                f"position {discarded:,}; start a blocking consumer first (a viewer is not one), "
                "or do not wait for delivery (`persist push --no-wait`)"
            )
