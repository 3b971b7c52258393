"""Detects a TCP peer that has become unreachable."""

import contextlib
import socket
from typing import Any

MAX_UNANSWERED_RETRIES = 6  # each waits twice as long as the last, so about 13 s on a fast network


def configure_socket(zmq_socket: Any, address: str) -> None:
    """Enables TCP keepalive, since ZeroMQ's own heartbeats can abort the process when a queue is full."""
    zmq_socket.linger = 0
    zmq_socket.ipv6 = "[" in address
    zmq_socket.tcp_keepalive = 1
    zmq_socket.tcp_keepalive_idle = 5
    zmq_socket.tcp_keepalive_intvl = 2
    zmq_socket.tcp_keepalive_cnt = 5


def is_peer_unresponsive(fd: int) -> bool:
    """Returns whether the host at the other end of a TCP connection has stopped answering.

    Keepalive watches only idle connections, and Linux retransmits for a quarter of an hour. A user timeout would
    also drop a peer that is merely stopped, whose host still answers. So read the count of unanswered retries.
    """
    with contextlib.suppress(OSError), socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM) as connection:
        _, _, retransmits, probes = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)
        return max(retransmits, probes) >= MAX_UNANSWERED_RETRIES
    return False
