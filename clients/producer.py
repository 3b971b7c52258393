"""`Producer`: pushes particles to a service, and retains them until they are delivered."""

import warnings
from typing import override

from numpy.typing import ArrayLike

from persist.clients.blocking import run_blocking
from persist.clients.client import BlockingClient, Client
from persist.clients.operations.producer import (
    DEFAULT_TIMEOUT_SECONDS,
    FINISH_TIMEOUT_SECONDS,
    ProducerStream,
)
from persist.clients.session.base import TransportName
from persist.clients.transports.zeromq import ZmqTransport
from persist.clients.waiting import Steps, parse_timeout
from persist.data.particles import TimeOrigin
from persist.errors import Error
from persist.limits import MIB
from persist.protocol.keys import KeyPath


class BaseProducer(Client):
    """One stream of particles, in order, to a service or a cluster. It takes one call at a time.

    `t0`, a number or "first", is subtracted from every time. Consumers are told it, with `sensor` (width,
    height) and `time_unit` ("s", "ms", "us" or "ns"). Up to `replay_bytes` of undelivered particles are kept, to
    be sent again if the service restarts. `transport` is "shm", "zmq", or "auto" for shared memory where the
    service is local and this user's. `key` and `service_key` are the files for CURVE.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        t0: TimeOrigin = None,
        sensor: tuple[int, int] | None = None,
        time_unit: str | None = None,
        replay_bytes: int = 256 * MIB,
        transport: TransportName = "auto",
        key: KeyPath | None = None,
        service_key: KeyPath | None = None,
        connect_timeout: float | None = 3,
    ) -> None:
        self._connect_timeout = parse_timeout(connect_timeout, "connect_timeout")
        self._stream = ProducerStream(
            t0=t0, sensor=sensor, time_unit=time_unit, replay_bytes=replay_bytes, transport=transport
        )
        super().__init__("producer", self._stream.description.producer, address, key, service_key)

    @property
    def t0(self) -> int | float | None:
        return self._stream.converter.t0

    @property
    def position(self) -> int:
        """How many particles have entered the stream."""
        return self._stream.buffer.position

    @property
    def accepted(self) -> int:
        """How many the service had in memory, as of the last call."""
        return 0 if self._peer is None else self._stream.sink.window.accepted

    @property
    def delivered(self) -> int:
        """How many the blocking consumers had taken, as of the last call."""
        return self._stream.buffer.delivered

    @override
    def _connect(self) -> Steps[None]:
        yield from self._stream.connect(ZmqTransport(self.address, self._keys), self._connect_timeout)
        self._peer = self._stream.sink

    @override
    def _describe_stream(self) -> str:
        return f"position={self.position}, accepted={self.accepted}, delivered={self.delivered}"

    @override
    def _exit_context(self, *, has_failed: bool) -> Steps[None]:
        if not self._stream.is_closed:
            yield from self._stream.exit_context(has_failed=has_failed)

    @override
    def _finalize(self) -> Steps[None]:
        try:
            yield from self._stream.close(FINISH_TIMEOUT_SECONDS)
        except Error as error:
            warnings.warn(f"a producer was never closed, and closing it now failed: {error}", stacklevel=1)
            self._stream.disconnect()


class Producer(BaseProducer, BlockingClient):
    """One stream of particles, in order, to a service or a cluster. `BaseProducer` describes the arguments.

    After an exception in a `with` block the stream is not ended, so that consumers learn that it was truncated.
    """

    def push(
        self,
        particles: ArrayLike,
        timeout: float | None = DEFAULT_TIMEOUT_SECONDS,
        *,
        polarity: ArrayLike | None = None,
    ) -> None:
        """Copies particles into the stream, and waits while the store is full.

        A structured array's field p serves as `polarity`. On `persist.Timeout`, the first `accepted` particles
        of this call have entered the stream, and the rest have not.
        """
        guard = self._guard
        try:
            del guard.is_idle
        except AttributeError:
            guard.reject_call()
        try:
            steps = self._stream.start_push(particles, timeout, polarity)
            if steps is not None:
                run_blocking(steps, guard.require_open)
        finally:
            guard.is_idle = True
            if guard.is_closing:
                guard.finish_interrupted_call()

    def flush(self, delivered: bool = False, timeout: float | None = DEFAULT_TIMEOUT_SECONDS) -> None:
        """Waits until the service has accepted every particle, or until the blocking consumers have taken them."""
        self._run_call(lambda: self._stream.flush(delivered, timeout))

    def set_bank(self, bank: ArrayLike, timeout: float | None = DEFAULT_TIMEOUT_SECONDS) -> str:
        """Changes the service's bank for every producer, and returns its version. Earlier pushes keep the old one."""
        return self._run_call(lambda: self._stream.set_bank(bank, timeout))

    def close(self, timeout: float | None = DEFAULT_TIMEOUT_SECONDS) -> None:
        """Waits until every particle is accepted, and ends the stream. After an error, only this can be repeated."""
        self._run_close(self._stream.close(parse_timeout(timeout)))
