"""Turns a failure inside an actor into an exit of its process, which makes Ray restart the actor."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator

_LOGGER = logging.getLogger(__name__)

_RESTART_DELAY_SECONDS = 1.0


def start_critical_thread(target: Callable[[], object]) -> threading.Thread:
    """Run `target` in a daemon thread. An exception ends the process."""

    def run_target() -> None:
        try:
            target()
        except BaseException:
            _LOGGER.exception("failed; Ray will restart this actor")
            os._exit(1)

    thread = threading.Thread(target=run_target, daemon=True)
    thread.start()
    return thread


@contextlib.contextmanager
def retry_failed_restart() -> Iterator[None]:
    """For an actor's constructor. Ray never restarts an actor whose constructor raises.

    That is right for the first start, whose error `cluster up` reports. A later start exits instead.
    """
    import ray

    try:
        yield
    except Exception:
        if not ray.get_runtime_context().was_current_actor_reconstructed:
            raise
        _LOGGER.exception("restart failed; retrying in %g s", _RESTART_DELAY_SECONDS)
        time.sleep(_RESTART_DELAY_SECONDS)
        os._exit(1)
