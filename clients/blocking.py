"""The driver that runs `Steps` by blocking the calling thread."""

import select
from collections.abc import Callable

from persist.clients.waiting import Spin, Steps, Wait
from persist.system import cpu


def run_blocking[T](steps: Steps[T], before_wait: Callable[[], None] | None = None) -> T:
    """Runs `steps` to completion and returns its result. An exception from `before_wait` is thrown into them."""
    try:
        request = next(steps)
        while True:
            try:
                if before_wait is not None:
                    before_wait()
                is_ready = request.run() if isinstance(request, Spin) else _poll_descriptors(request)
            except BaseException as error:  # Ctrl-C, for example: the generator must be able to clean up
                request = steps.throw(error)
            else:
                request = steps.send(is_ready)
    except StopIteration as stop:
        result: T = stop.value
        return result


def _poll_descriptors(wait: Wait) -> bool:
    poller = select.poll()
    for descriptor in wait.file_descriptors:
        poller.register(descriptor, select.POLLIN)
    if wait.spin_seconds and cpu.poll_briefly(poller.poll, min(wait.seconds, wait.spin_seconds)):
        return True
    return bool(poller.poll(wait.seconds * 1000))
