"""libzmq for compiled code. It is the library that pyzmq has loaded, so the two can share a socket."""

import ctypes
import errno
from typing import Any

import zmq
from numba import types
from zmq.backend.cython import _zmq

from persist.jit.compiler import compiled
from persist.jit.intrinsics import declare_c_function

MESSAGE_WORDS = 8  # of a zmq_msg_t
NOBLOCK = int(zmq.NOBLOCK)
SNDMORE = int(zmq.SNDMORE)
SRCFD = int(zmq.SRCFD)
EINTR = errno.EINTR

_library = ctypes.CDLL(_zmq.__file__)  # symbols are also resolved in the libraries that this one links


def _declare(name: str, argument_count: int, return_type: Any = types.int32) -> Any:
    address = ctypes.cast(_library[name], ctypes.c_void_p).value or 0
    return declare_c_function(f"persist_{name}", address, argument_count, return_type)


msg_init = _declare("zmq_msg_init", 1)
msg_init_size = _declare("zmq_msg_init_size", 2)
msg_close = _declare("zmq_msg_close", 1)
msg_copy = _declare("zmq_msg_copy", 2)
msg_data = _declare("zmq_msg_data", 1, types.int64)
msg_size = _declare("zmq_msg_size", 1, types.int64)
msg_more = _declare("zmq_msg_more", 1)
msg_get = _declare("zmq_msg_get", 2)
_msg_recv = _declare("zmq_msg_recv", 3)
_msg_send = _declare("zmq_msg_send", 3)
_send = _declare("zmq_send", 4)
_errno = _declare("zmq_errno", 0)


@compiled(inline=True)
def receive_frame(socket: int, message: int) -> bool:
    """Replace the content of `message` with the next frame. Returns False if there is none."""
    while _msg_recv(message, socket, NOBLOCK) < 0:
        if _errno() != EINTR:
            return False
    return True


@compiled(inline=True)
def send_message(socket: int, route_address: int, route_bytes: int, message: int) -> int:
    """Send `message`, after its route if that has any bytes. Returns 0, or the errno if nothing was sent."""
    while route_bytes and _send(socket, route_address, route_bytes, NOBLOCK | SNDMORE) < 0:
        if _errno() != EINTR:
            return int(_errno())
    while (
        _msg_send(message, socket, NOBLOCK) < 0
    ):  # left open, the message would take the next route as its data
        if _errno() != EINTR:
            return int(_errno())
    return 0
