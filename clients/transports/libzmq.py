"""Receives a frame without a copy, through the libzmq that pyzmq has loaded.

pyzmq's own `Frame` runs signal handlers in its destructor, where their exceptions are dropped: a Ctrl-C during
the release of a block would be lost. Releasing one of these frames runs no signal handler and no Python code.
"""

import ctypes
import errno
from functools import partial
from types import MethodType
from typing import Any

import zmq
from zmq.backend.cython import _zmq

NOBLOCK = int(zmq.NOBLOCK)

_library_with_gil = ctypes.PyDLL(_zmq.__file__)
_library_without_gil = ctypes.CDLL(_zmq.__file__, use_errno=True)
_zmq_msg_init = _library_with_gil.zmq_msg_init
_zmq_msg_data = _library_with_gil.zmq_msg_data
_zmq_msg_data.restype = ctypes.c_void_p
_zmq_msg_recv = _library_without_gil.zmq_msg_recv


class _Message(ctypes.c_int64 * 8):  # type: ignore[misc]
    """A zmq_msg_t."""

    __slots__ = ()
    __del__ = property(partial(MethodType, _library_with_gil.zmq_msg_close))  # a method made only of C calls


class _MessageBytes(ctypes.c_char * (1 << 48)):  # type: ignore[misc]
    """Longer than any frame, since each length would need its own ctypes type."""

    __slots__ = ("message",)  # kept alive by every view of the bytes


def receive_frame(socket: Any, flags: int) -> memoryview | None:
    """Returns None if nothing arrives within the socket's timeout, or before a signal."""
    message = _Message()
    _zmq_msg_init(message)
    while (size := _zmq_msg_recv(message, ctypes.c_void_p(socket.underlying), flags)) < 0:
        error_number = ctypes.get_errno()
        if error_number == errno.EAGAIN:
            return None
        if error_number != errno.EINTR:
            raise zmq.ZMQError(error_number)
        flags = NOBLOCK
    data = _MessageBytes.from_address(_zmq_msg_data(message))
    data.message = message
    return memoryview(data).cast("B")[:size]
