"""Socket operations for Python. pyzmq's enums and wrappers cost more than its backend's calls, which are used here."""

import contextlib
import socket
from typing import Any

import zmq

from persist.protocol import codec
from persist.service.control.sessions import SendResult

ZERO_COPY_BYTES = 256 * 1024  # below this, copying a frame is cheaper than tracking it
SEND_BUFFER_BYTES = 1 << 20

_NOBLOCK = int(zmq.NOBLOCK)
_NOBLOCK_SNDMORE = int(zmq.NOBLOCK | zmq.SNDMORE)
_EVENTS = zmq.EVENTS
_POLLIN = int(zmq.POLLIN)
_send: Any = zmq.backend.Socket.send
_get: Any = zmq.backend.Socket.get


def get_send_result(error_number: int | None) -> SendResult:
    """Interpret the failure of a send on a ROUTER socket."""
    if error_number == zmq.EAGAIN:
        return SendResult.QUEUE_FULL
    if error_number == zmq.EHOSTUNREACH:
        return SendResult.DISCONNECTED
    raise zmq.ZMQError(error_number)


def send_frame(router: zmq.Socket[bytes], route: bytes, frame: codec.Buffer) -> SendResult:
    """The caller must not modify `frame` afterwards, since a large one is not copied."""
    try:
        _send(router, route, _NOBLOCK_SNDMORE)
    except zmq.ZMQError as error:
        return get_send_result(error.errno)
    _send(router, frame, _NOBLOCK, len(frame) < ZERO_COPY_BYTES)
    return SendResult.SENT


def has_message(source: zmq.Socket[bytes]) -> bool:
    return bool(_get(source, _EVENTS) & _POLLIN)


def set_send_buffer_size(fd: int) -> None:
    """Let an ipc connection hold whole blocks. Its buffer does not grow as TCP's does, and ZMQ_SNDBUF skips it."""
    with contextlib.suppress(OSError), socket.fromfd(fd, socket.AF_UNIX, socket.SOCK_STREAM) as connection:
        if connection.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN) == socket.AF_UNIX:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
