"""Admits one call at a time to a client, and coordinates that call with `close`, a fork and interpreter exit.

A call holds the guard while the attribute `is_idle` is absent. Deleting an attribute is an atomic test-and-clear,
on free-threaded Python too. Unlike `Lock.acquire` it is not a function call, so no signal handler can raise
between it and the `try` that follows. For that reason, and for speed, each call inlines this sequence:

    guard = self._guard
    try:
        del guard.is_idle
    except AttributeError:
        guard.reject_call()
    try:
        ...  # call `guard.require_open` before each wait
    finally:
        guard.is_idle = True
        if guard.is_closing:
            guard.finish_interrupted_call()
"""

import contextlib
import math
import sys
import threading
import time
from types import FrameType
from typing import NoReturn

from persist.clients.blocking import run_blocking
from persist.clients.waiting import Steps, Wait
from persist.errors import Closed, Error, Refused

CLOSE_POLL_SECONDS = 0.002


class CallGuard:
    """`role` is "producer" or "consumer", for error messages."""

    def __init__(self, role: str) -> None:
        self.is_idle = True
        self.is_closing = False  # never cleared: once a close has begun, only a close can follow
        self.is_inherited = False
        self._role = role
        self._is_close_idle = True  # absent while a close runs, as `is_idle` is while a call runs
        self._is_retired = False  # `is_idle` has been deleted permanently
        self._exiting_thread_id: int | None = None
        self._has_close_failed = False
        self._deferred_close: Steps[None] | None = None

    def require_open(self) -> None:
        if not self.is_closing:
            return
        if self.is_inherited:
            raise Closed(
                f"a forked process cannot use its parent's {self._role}; make a {self._role} in each process"
            )
        self._stop_daemon_thread()
        if self._has_close_failed:
            raise Closed(f"the {self._role} is closing; call close() again to finish that")
        raise Closed(f"the {self._role} is closed")

    def reject_call(self) -> NoReturn:
        try:
            self.require_open()
        except Closed as error:
            raise error from None  # hides the caller's AttributeError
        raise Refused(
            f"the {self._role} is in the middle of another call; use it from one thread or task at a time, "
            "and let a signal handler only set a flag or close it"
        ) from None

    def finish_interrupted_call(self) -> None:
        """Keeps later calls out, and runs the close that a signal handler has deferred."""
        self._retire()
        steps = self._deferred_close
        self._deferred_close = None
        if steps is None:
            return
        try:
            run_blocking(self.close_exclusively(steps))
        except Error as error:
            raise Closed(f"a signal handler closed the {self._role}, and that failed: {error}") from error

    def is_held_by_stack(self, frame: FrameType | None) -> bool:
        """Returns whether `frame` or one of its callers is a call or a close of this client.

        A signal handler cannot wait for the call that it has interrupted. Searching for that call's variable
        `guard` detects this case at no cost to the calls.
        """
        while frame is not None:
            if frame.f_globals.get("__package__") == __package__ and frame.f_locals.get("guard") is self:
                return True
            frame = frame.f_back
        return False

    def defer_close(self, steps: Steps[None]) -> None:
        """Interrupts the call in progress, which runs `steps` before it returns."""
        if not self.is_closing:
            self._deferred_close = steps
            self.is_closing = True

    def close_exclusively(self, steps: Steps[None], timeout: float = math.inf) -> Steps[None]:
        """Interrupts the call in progress, and runs `steps` once that call and any other close have ended.

        Does nothing in a forked child, or if they have not ended within `timeout` seconds.
        """
        if self.is_inherited:
            return
        self._stop_daemon_thread()
        deadline = time.monotonic() + timeout
        while True:
            try:
                del self._is_close_idle
                break
            except AttributeError:
                if time.monotonic() > deadline:
                    return
            yield Wait(CLOSE_POLL_SECONDS)
        try:
            # Set only now, so that the `__exit__` of the interrupted thread cannot overtake this close.
            self.is_closing = True
            while not self._retire():
                if time.monotonic() > deadline:
                    return
                yield Wait(CLOSE_POLL_SECONDS)
            yield from steps
            self._has_close_failed = False
        except BaseException:
            self._has_close_failed = True
            raise
        finally:
            self._is_close_idle = True

    def invalidate_after_fork(self) -> None:
        """In a forked child: rejects every call, and leaves the connection to the parent."""
        self.is_inherited = True
        self.is_closing = True
        self._deferred_close = None
        self._retire()

    def begin_exit(self) -> None:
        """Interrupts the call of any daemon thread. The calling thread must then close the client."""
        self._exiting_thread_id = threading.get_ident()
        self.is_closing = True

    def _stop_daemon_thread(self) -> None:
        """SystemExit ends a thread without a traceback, and still runs its `finally` clauses."""
        if self._exiting_thread_id not in (None, threading.get_ident()):
            sys.exit()

    def _retire(self) -> bool:
        """Acquires the guard permanently, unless a call holds it. Returns whether it is retired."""
        with contextlib.suppress(AttributeError):
            del self.is_idle
            self._is_retired = True
        return self._is_retired
