"""`Consumer`: receives blocks of projections, or of a reduction's results, from a service or a cluster."""

from collections.abc import Iterator, Sequence
from time import monotonic
from typing import Literal, override

from persist.array_types import Array
from persist.clients.block import Block
from persist.clients.blocking import run_blocking
from persist.clients.client import BlockingClient, Client
from persist.clients.operations.connect import generate_client_id
from persist.clients.operations.consumer import (
    connect_consumer,
    create_receive_timeout,
    parse_subscription,
    validate_receive_arguments,
)
from persist.clients.session.base import TransportName
from persist.clients.transports.zeromq import ZmqTransport
from persist.clients.waiting import Steps, parse_timeout
from persist.errors import Closed
from persist.protocol.keys import KeyPath
from persist.reductions import Reduction


class BaseConsumer(Client):
    """Sees each particle once, in its producer's order. It takes one call at a time.

    With `on_lag="block"` nothing is dropped: a particle stays in the service until this consumer has taken its
    block, by calling `receive` again or closing. With "drop" it is a viewer, which gets the newest blocks and
    delays no other client. `transforms`, a range or a list of indices, selects matrices; "particles" selects the
    particles themselves, with shape (N, 1, 3), and has nothing projected. With a `reduction` from
    `persist.reductions`, the service computes that, and each block has a `result` in place of projections.
    `transport` is "shm", "zmq", or "auto" for shared memory where the service is local and this user's.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        on_lag: Literal["block", "drop"] = "block",
        transforms: range | Sequence[int] | Array | Literal["particles"] | None = None,
        reduction: Reduction | None = None,
        transport: TransportName = "auto",
        key: KeyPath | None = None,
        service_key: KeyPath | None = None,
        connect_timeout: float | None = 3,
    ) -> None:
        timeout = parse_timeout(connect_timeout, "connect_timeout")
        subscription = parse_subscription(on_lag, transforms, transport, reduction)
        self._subscription = subscription
        self._requested_transport = transport
        self._connect_timeout = timeout
        self._is_connected = False
        # The latest valid `timeout` argument and its value, so that a loop validates it only once.
        self._timeout_argument: float | None = None
        self._timeout_seconds = parse_timeout(None)
        super().__init__("consumer", generate_client_id(), address, key, service_key)

    @override
    def _connect(self) -> Steps[None]:
        self._source = yield from connect_consumer(
            ZmqTransport(self.address, self._keys),
            self.id,
            self._subscription,
            self._requested_transport,
            self._connect_timeout,
        )
        self._is_connected = True
        self._peer = self._source

    @override
    def _describe_stream(self) -> str:
        return "on_lag='drop'" if self._subscription.is_viewer else "on_lag='block'"

    @override
    def _exit_context(self, *, has_failed: bool) -> Steps[None]:
        return self._leave(acknowledge_last_block=not has_failed)

    @override
    def _finalize(self) -> Steps[None]:
        return self._leave(acknowledge_last_block=False)

    def _leave(self, *, acknowledge_last_block: bool) -> Steps[None]:
        if not self._is_connected:
            return
        try:
            yield from self._source.leave(acknowledge_last_block=acknowledge_last_block)
        finally:
            self._is_connected = False
            self._source.close()


class Consumer(BaseConsumer, BlockingClient):
    """Sees each particle once, in its producer's order. `BaseConsumer` describes the arguments.

    After an exception in a `with` block the last block is not taken, so it waits for the next consumer.
    """

    def receive(self, timeout: float | None = None, *, copy: bool = True, limit: int | None = None) -> Block:
        """Takes the previous block, and waits for the next, of at most `limit` particles.

        With `copy=False` its arrays are borrowed, and may be read-only, until the next call. Raises `TimeoutError`
        or `persist.Gap`, after which reading can continue, and `persist.Closed` once the service has shut down.
        """
        guard = self._guard
        try:
            del guard.is_idle
        except AttributeError:
            guard.reject_call()
        try:
            if timeout is not self._timeout_argument or limit is not None:
                self._timeout_seconds = validate_receive_arguments(timeout, limit)
                self._timeout_argument = timeout
            source = self._source
            block = source.poll_block(copy, limit)
            if block is not None:
                return block
            now = monotonic()
            deadline = now + self._timeout_seconds
            while True:
                has_progress = source.wait_blocking(now, deadline) or run_blocking(source.wait(deadline))
                block = source.poll_block(copy, limit)
                if block is not None:
                    return block
                guard.require_open()
                now = monotonic()
                if not has_progress and now >= deadline:
                    raise create_receive_timeout(source, self._timeout_seconds)
        finally:
            guard.is_idle = True
            if guard.is_closing:
                guard.finish_interrupted_call()

    def __iter__(self) -> Iterator[Block]:
        """Ends when the service shuts down cleanly. After a `Gap`, the same iterator can continue."""
        return self

    def __next__(self) -> Block:
        try:
            return self.receive()
        except Closed:
            if self._guard.is_closing:
                raise
            raise StopIteration from None

    def close(self) -> None:
        """Takes the last block, and disconnects. Borrowed arrays stay readable, though they may be overwritten."""
        self._run_close(self._leave(acknowledge_last_block=True))
