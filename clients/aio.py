"""`AsyncProducer` and `AsyncConsumer`: the clients for asyncio."""

import asyncio
from collections.abc import Callable, Generator
from time import monotonic
from typing import Any, Self, override

from numpy.typing import ArrayLike

from persist.clients.async_driver import run_async
from persist.clients.block import Block
from persist.clients.client import Client
from persist.clients.consumer import BaseConsumer
from persist.clients.operations.consumer import create_receive_timeout, validate_receive_arguments
from persist.clients.operations.producer import DEFAULT_TIMEOUT_SECONDS
from persist.clients.producer import BaseProducer
from persist.clients.waiting import Steps, parse_timeout
from persist.errors import Closed

YIELD_INTERVAL_SECONDS = 0.001  # a series of calls that never wait lets other tasks run this often
# A service treats an abandoned handshake or close as a crash, so these may finish after a cancellation.
CONNECT_GRACE_SECONDS = 0.25
CLOSE_GRACE_SECONDS = 1.0


class AsyncClient(Client):
    """Runs a client's operations on the event loop. It connects when it is awaited, entered or first called."""

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._peer is None:
            try:
                await self._run_call(lambda: None)
            except asyncio.CancelledError:  # the caller gets no client to close
                await self._run_close(self._finalize())
                raise
        return self

    async def __aexit__(self, error_type: object, *exception_info: object) -> None:
        await self._run_close(self._exit_context(has_failed=error_type is not None))

    @override
    def _start(self) -> None:
        self._yield_at = 0.0

    async def _run_call(self, start_call: Callable[[], Steps[Any] | None]) -> Any:
        """`start_call` returns None if the call is complete, or else the steps that complete it."""
        if monotonic() >= self._yield_at:
            await asyncio.sleep(0)  # before the call has any effect, since a cancellation is raised here
            self._yield_at = monotonic() + YIELD_INTERVAL_SECONDS
        guard = self._guard
        try:
            del guard.is_idle
        except AttributeError:
            guard.reject_call()
        try:
            if self._peer is None:
                await run_async(self._connect(), guard.require_open, grace_seconds=CONNECT_GRACE_SECONDS)
            steps = start_call()
            return None if steps is None else await run_async(steps, guard.require_open)
        finally:
            guard.is_idle = True
            if guard.is_closing:
                guard.finish_interrupted_call()

    async def _run_close(self, steps: Steps[None]) -> None:
        await run_async(self._guard.close_exclusively(steps), grace_seconds=CLOSE_GRACE_SECONDS)


class AsyncProducer(BaseProducer, AsyncClient):
    """`Producer` for asyncio, with the same arguments and methods."""

    async def push(
        self,
        particles: ArrayLike,
        timeout: float | None = DEFAULT_TIMEOUT_SECONDS,
        *,
        polarity: ArrayLike | None = None,
    ) -> None:
        """As `Producer.push`. After a cancellation, `position` has grown by the particles that entered the stream."""
        await self._run_call(lambda: self._stream.start_push(particles, timeout, polarity))

    async def flush(self, delivered: bool = False, timeout: float | None = DEFAULT_TIMEOUT_SECONDS) -> None:
        """As `Producer.flush`."""
        await self._run_call(lambda: self._stream.flush(delivered, timeout))

    async def set_bank(self, bank: ArrayLike, timeout: float | None = DEFAULT_TIMEOUT_SECONDS) -> str:
        """As `Producer.set_bank`. After a cancellation, the service has either the old bank or the new one."""
        version: str = await self._run_call(lambda: self._stream.set_bank(bank, timeout))
        return version

    async def close(self, timeout: float | None = DEFAULT_TIMEOUT_SECONDS) -> None:
        """As `Producer.close`."""
        await self._run_close(self._stream.close(parse_timeout(timeout)))


class AsyncConsumer(BaseConsumer, AsyncClient):
    """`Consumer` for asyncio, with the same arguments and methods."""

    async def receive(
        self, timeout: float | None = None, *, copy: bool = True, limit: int | None = None
    ) -> Block:
        """As `Consumer.receive`. After a cancellation, the next call returns the block that this one would have."""
        block: Block = await self._run_call(lambda: self._receive_block(timeout, copy, limit))
        return block

    def __aiter__(self) -> Self:
        """Ends when the service shuts down cleanly. After a `Gap`, the same iterator can continue."""
        return self

    async def __anext__(self) -> Block:
        try:
            return await self.receive()
        except Closed:
            if self._guard.is_closing:
                raise
            raise StopAsyncIteration from None

    async def close(self) -> None:
        """As `Consumer.close`."""
        await self._run_close(self._leave(acknowledge_last_block=True))

    def _receive_block(self, timeout: float | None, copy: bool, limit: int | None) -> Steps[Block]:
        """No wait follows the poll that returns a block, so a cancellation cannot drop one."""
        seconds = validate_receive_arguments(timeout, limit)
        deadline = monotonic() + seconds
        source = self._source
        has_progress = True
        while (block := source.poll_block(copy, limit)) is None:
            if not has_progress and monotonic() >= deadline:
                raise create_receive_timeout(source, seconds)
            has_progress = yield from source.wait(deadline)
        return block
