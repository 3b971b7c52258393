"""Rejects a call that would overlap another call, or a step of a stream, on the same engine.

A call sets IS_BUSY and then checks for running streams; a stream becomes running and then checks IS_BUSY. So at
least one of the two sees the other.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from numba import types

from persist.array_types import Array
from persist.compute.projector import Projector
from persist.engine import fast_path
from persist.errors import Refused
from persist.jit.compiler import compile_entry_point


class StreamState:
    """While a stream waits for its source, the code that produces the next batch may use the engine."""

    def __init__(self) -> None:
        self.is_waiting_for_source = True


class ReentrancyGuard:
    def __init__(self, projector: Projector, state: Array) -> None:
        self.state = state.data  # a memoryview is faster to index than an array
        self._state_address = state.ctypes.data
        self._projector = projector
        self._streams: dict[weakref.ref[Any], StreamState] = {}
        self._call_exclusively = compile_entry_point(fast_path.call_exclusively, *[types.int64] * 3)

    def call_exclusively[T](self, function: Callable[[], T]) -> T:
        reject_call = self.reject_call  # must outlive its id
        result: T = self._call_exclusively(self._state_address, id(function), id(reject_call))
        return result

    def register_stream(self, generator: Iterator[Array], stream_state: StreamState) -> None:
        self._streams[weakref.ref(generator, self._streams.pop)] = stream_state

    def require_no_running_stream(self, ignored: StreamState | None = None) -> None:
        """The interpreter maintains `gi_running`, so Ctrl-C cannot leave a stream marked as running."""
        for reference, stream_state in self._streams.copy().items():
            if stream_state is ignored or stream_state.is_waiting_for_source:
                continue
            if getattr(reference(), "gi_running", False):
                self.reject_call()

    def reject_call(self) -> NoReturn:
        self._projector.require_open()
        raise Refused(
            "the engine is in the middle of another call; use it from one thread at a time, "
            "and let a signal handler only set a flag or close it"
        )
