"""Handles SIGINT, SIGTERM and SIGHUP alike: each interrupts the running command."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from persist.errors import Error


class Interrupted(BaseException):
    """A signal arrived. It is not a KeyboardInterrupt, because typer would discard that and its notes."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"interrupted by {signal.Signals(signal_number).name}")
        self.signal_number = signal_number


_received_signals: list[int] = []
_deferred_callbacks: list[Callable[[], object]] = []  # one for each active `defer_interrupts`


def install_handlers() -> None:
    """Make each signal raise `Interrupted`, except inside `defer_interrupts`."""
    sys.unraisablehook = _report_unraisable
    signal.signal(signal.SIGINT, _handle_signal)
    signal.signal(signal.SIGTERM, _handle_signal)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        signal.signal(signal.SIGHUP, _handle_signal)


def is_interrupted() -> bool:
    return bool(_received_signals)


def raise_if_interrupted() -> None:
    """Long loops call this: the handler's exception is lost when it is raised in a callback or a finalizer."""
    if _received_signals:
        raise Interrupted(_received_signals[0])


@contextmanager
def defer_interrupts(on_signal: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Inside the block, a signal is recorded and calls `on_signal`, but raises nothing."""
    _deferred_callbacks.append(on_signal)
    try:
        yield
    finally:
        _deferred_callbacks.pop()


@contextmanager
def attribute_errors_to_interrupt() -> Iterator[None]:
    """Replace an unexpected exception with `Interrupted` if a signal came first.

    numba swallows an exception raised in one of its callbacks, and later fails with an unrelated one.
    """
    try:
        yield
    except (Error, OSError):
        raise
    except Exception:
        raise_if_interrupted()
        raise


def _report_unraisable(unraisable: Any) -> None:
    if not isinstance(unraisable.exc_value, Interrupted):
        sys.__unraisablehook__(unraisable)


def _handle_signal(signal_number: int, _frame: FrameType | None) -> None:
    _received_signals.append(signal_number)
    if _deferred_callbacks:
        _deferred_callbacks[-1]()
    else:
        raise Interrupted(signal_number)
