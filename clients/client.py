"""What all clients share: their attributes, their guard, and closing one that the user has not closed."""

import atexit
import os
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self, override

import numpy as np

from persist.clients.blocking import run_blocking
from persist.clients.guard import CallGuard
from persist.clients.operations.connect import Peer
from persist.clients.transports.curve import read_curve_keys
from persist.clients.waiting import Steps
from persist.errors import Closed
from persist.protocol.address import validate_address
from persist.protocol.keys import KeyPath

FINALIZE_TIMEOUT_SECONDS = 3.0  # at exit, for a daemon thread's call or close to end


class Client(ABC):
    _peer: Peer | None = None  # set once connected
    _is_finalized = False

    def __init__(
        self, role: str, client_id: str, address: str | None, key: KeyPath | None, service_key: KeyPath | None
    ) -> None:
        self.id = client_id
        self.address = validate_address(address)
        self._keys = read_curve_keys(key, service_key)
        self._guard = CallGuard(role)
        _live_clients[client_id] = self
        self._start()

    @property
    def transport(self) -> str:
        """The transport in use: "shm" or "zmq"."""
        return self._get_peer().transport_name

    @property
    def silence(self) -> float:
        """Seconds since a message was last read from the service."""
        return self._get_peer().silence

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self._get_peer().service_info.dtype)

    @property
    def matrices(self) -> int:
        return self._get_peer().service_info.matrices

    @property
    def bank_version(self) -> str:
        return self._get_peer().service_info.bank_version

    @override
    def __repr__(self) -> str:
        name = type(self).__name__
        if not hasattr(self, "_guard"):  # a debugger may ask during construction
            return f"<{name}>"
        if self._guard.is_closing:
            state = "inherited by a fork" if self._guard.is_inherited else "closed"
        elif self._peer is None:
            state = "not connected"
        else:
            state = (
                f"over {self.transport}, matrices={self.matrices}, {self.dtype}, {self._describe_stream()}"
            )
        return f"<{name} {self.id} at {self.address}, {state}>"

    def __del__(self) -> None:
        if self._peer is not None and not self._is_finalized:
            self._is_finalized = True
            run_blocking(self._guard.close_exclusively(self._finalize(), FINALIZE_TIMEOUT_SECONDS))

    def _get_peer(self) -> Peer:
        if self._peer is None:
            raise Closed(f"this {type(self).__name__} is not connected; await it, or use `async with`")
        return self._peer

    @abstractmethod
    def _start(self) -> None:
        """The last step of construction."""

    @abstractmethod
    def _connect(self) -> Steps[None]:
        """Sets `_peer`."""

    @abstractmethod
    def _describe_stream(self) -> str:
        """Returns the end of the repr."""

    @abstractmethod
    def _exit_context(self, *, has_failed: bool) -> Steps[None]:
        """Closes the client at the end of a `with` block."""

    @abstractmethod
    def _finalize(self) -> Steps[None]:
        """Closes the client, if it is open, at garbage collection or at the exit of the process."""


class BlockingClient(Client):
    """Runs a client's operations in the calling thread."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *exception_info: object) -> None:
        self._run_close(self._exit_context(has_failed=error_type is not None))

    @override
    def _start(self) -> None:
        run_blocking(self._connect())

    def _run_call[T](self, start_call: Callable[[], Steps[T]]) -> T:
        guard = self._guard
        try:
            del guard.is_idle
        except AttributeError:
            guard.reject_call()
        try:
            return run_blocking(start_call(), guard.require_open)
        finally:
            guard.is_idle = True
            if guard.is_closing:
                guard.finish_interrupted_call()

    def _run_close(self, steps: Steps[None]) -> None:
        guard = self._guard
        if guard.is_held_by_stack(sys._getframe(1)):
            guard.defer_close(steps)
        else:
            run_blocking(guard.close_exclusively(steps))


_live_clients: weakref.WeakValueDictionary[str, Client] = weakref.WeakValueDictionary()


def _list_live_clients() -> list[Client]:
    """Returns a snapshot, since other threads may be creating clients."""
    return [client for reference in _live_clients.valuerefs() if (client := reference()) is not None]


@atexit.register
def _finalize_live_clients() -> None:
    clients = _list_live_clients()
    for client in clients:
        client._guard.begin_exit()
    for client in clients:
        client.__del__()


def _invalidate_clients_after_fork() -> None:
    for client in _list_live_clients():
        client._guard.invalidate_after_fork()


os.register_at_fork(after_in_child=_invalidate_clients_after_fork)
