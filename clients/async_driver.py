"""The driver that runs `Steps` on asyncio's event loop. It uses no thread."""

import asyncio
import select
from collections.abc import Callable
from time import monotonic

from persist.clients.waiting import Spin, Steps, Wait


async def run_async[T](
    steps: Steps[T], before_wait: Callable[[], None] | None = None, *, grace_seconds: float = 0.0
) -> T:
    """Runs `steps` to completion and returns its result. An exception from `before_wait` is thrown into them.

    So is a cancellation, unless `steps` complete within `grace_seconds` of it. It is raised in either case.
    """
    cancellation: asyncio.CancelledError | None = None
    grace_deadline = 0.0
    try:
        request = next(steps)
        while True:
            try:
                if before_wait is not None:
                    before_wait()
                if cancellation is not None and monotonic() > grace_deadline:
                    raise cancellation
                # A spin on shared memory would block the event loop.
                is_ready = False if isinstance(request, Spin) else await _wait_for_descriptors(request)
            except BaseException as error:
                if grace_seconds and cancellation is None and isinstance(error, asyncio.CancelledError):
                    cancellation = error
                    grace_deadline = monotonic() + grace_seconds
                else:
                    request = steps.throw(error)
            else:
                request = steps.send(is_ready)
    except StopIteration as stop:
        result: T = stop.value
    except Exception:
        if cancellation is None:
            raise
    if cancellation is not None:
        raise cancellation
    return result


async def _wait_for_descriptors(wait: Wait) -> bool:
    if wait.spin_seconds and await _poll_briefly(wait):
        return True
    loop = asyncio.get_running_loop()
    is_ready: asyncio.Future[bool] = loop.create_future()
    timer = loop.call_later(wait.seconds, _set_result_once, is_ready, False)
    try:
        for descriptor in wait.file_descriptors:
            loop.add_reader(descriptor, _set_result_once, is_ready, True)
        return await is_ready
    finally:
        timer.cancel()
        for descriptor in wait.file_descriptors:
            loop.remove_reader(descriptor)


async def _poll_briefly(wait: Wait) -> bool:
    """Keeps the thread from sleeping, as the blocking driver does, but runs other tasks between polls."""
    poller = select.poll()
    for descriptor in wait.file_descriptors:
        poller.register(descriptor, select.POLLIN)
    deadline = monotonic() + min(wait.seconds, wait.spin_seconds)
    while monotonic() < deadline:
        await asyncio.sleep(0)
        if poller.poll(0):
            return True
    return False


def _set_result_once(future: asyncio.Future[bool], result: bool) -> None:
    if not future.done():
        future.set_result(result)
