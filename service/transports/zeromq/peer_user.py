"""Admits only this user's connections to the keyless sockets on loopback TCP.

libzmq holds each handshake until a ZAP handler (ZeroMQ RFC 27) has replied, but does not tell it which connection
is asking. So the handler shuts down every connection of another user, and approves a request only once none is
left. The asking connection is then either this user's or closed, and no message has passed on a closed one.
"""

import contextlib
import ipaddress
import logging
import os
import socket
import stat
import struct
import threading
import time
from typing import NamedTuple

import zmq

from persist.system.memory import PROCFS

log = logging.getLogger("persist.service")

ZAP_ENDPOINT = "inproc://zeromq.zap.01"
CLOSE_TIMEOUT_SECONDS = 2.0  # for libzmq to close a connection that has been shut down
CLOSE_POLL_SECONDS = 0.001

_ZAP_APPROVED = b"200"
_ZAP_INTERNAL_ERROR = b"500"


class Endpoint(NamedTuple):
    host: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int


class Connection(NamedTuple):
    local: Endpoint
    remote: Endpoint


class PeerUserFilter:
    """The context's ZAP handler. Its thread ends when the context is terminated."""

    def __init__(self, context: zmq.SyncContext) -> None:
        self._listeners: list[Endpoint] = []
        self._is_bound = threading.Event()
        self._admitted_inodes: set[int] = set()  # of the sockets that need no further check
        self._reported_uids: set[int] = set()
        handler = context.socket(zmq.REP)
        handler.linger = 0
        handler.bind(ZAP_ENDPOINT)
        threading.Thread(target=self._serve_requests, args=[handler], name="persist-zap", daemon=True).start()

    def bind_listener(self, listener: zmq.Socket[bytes], address: str) -> None:
        """`listener` must have a ZAP domain. Requests wait meanwhile, since the port may not be known yet."""
        self._is_bound.clear()
        try:
            listener.bind(address)
            host, _, port = listener.get_string(zmq.LAST_ENDPOINT).removeprefix("tcp://").rpartition(":")
            self._listeners.append(_create_endpoint(host.strip("[]"), int(port)))
        finally:
            self._is_bound.set()

    def _serve_requests(self, handler: zmq.Socket[bytes]) -> None:
        with handler, contextlib.suppress(zmq.ContextTerminated):
            while True:
                version, request_id, *_ = handler.recv_multipart()
                self._is_bound.wait()
                try:
                    self._disconnect_other_users()
                    status = _ZAP_APPROVED
                except OSError as error:
                    log.warning("refused a connection, since its user could not be checked: %s", error)
                    status = _ZAP_INTERNAL_ERROR
                handler.send_multipart([version, request_id, status, b"", b"", b""])

    def _disconnect_other_users(self) -> None:
        """Returns once libzmq has closed each of their connections that existed at the call."""
        inodes = _list_socket_inodes()
        self._admitted_inodes &= set(inodes.values())
        owners: dict[Connection, int] | None = None
        rejected_inodes = {}
        for fd, inode in inodes.items():
            if inode in self._admitted_inodes or (duplicate := _duplicate_socket(fd, inode)) is None:
                continue
            with duplicate:
                if not self._is_accepted_connection(duplicate):
                    continue
                if owners is None:
                    owners = read_connection_owners()
                uid = _get_peer_uid(duplicate, owners)
                if uid == os.geteuid():
                    self._admitted_inodes.add(inode)
                    continue
                self._report_rejection(uid)
                rejected_inodes[fd] = inode
                with contextlib.suppress(OSError):  # the peer has reset the connection
                    duplicate.shutdown(socket.SHUT_RDWR)
        deadline = time.monotonic() + CLOSE_TIMEOUT_SECONDS
        while any(_get_socket_inode(fd) == inode for fd, inode in rejected_inodes.items()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"another user's connection is open after {CLOSE_TIMEOUT_SECONDS:g} s")
            time.sleep(CLOSE_POLL_SECONDS)

    def _is_accepted_connection(self, candidate: socket.socket) -> bool:
        return (
            candidate.proto == socket.IPPROTO_TCP
            and candidate.family in (socket.AF_INET, socket.AF_INET6)
            and _create_endpoint(*candidate.getsockname()[:2]) in self._listeners
            and not candidate.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        )

    def _report_rejection(self, uid: int | None) -> None:
        if uid is not None and uid not in self._reported_uids:
            self._reported_uids.add(uid)
            log.warning("refused a connection of uid %d; to admit other users, use keys or --insecure", uid)


def read_connection_owners() -> dict[Connection, int]:
    """Returns the uid of each TCP socket in this network namespace that a process has open."""
    rows = (PROCFS / "net/tcp").read_text().splitlines()[1:]
    with contextlib.suppress(FileNotFoundError):  # a kernel without IPv6
        rows += (PROCFS / "net/tcp6").read_text().splitlines()[1:]
    owners = {}
    for row in rows:
        _, local, remote, _, _, _, _, uid, _, inode, *_ = row.split()
        if inode != "0":  # a closed socket may be listed with uid 0, whoever owned it
            owners[Connection(_parse_endpoint(local), _parse_endpoint(remote))] = int(uid)
    return owners


def _get_peer_uid(accepted: socket.socket, owners: dict[Connection, int]) -> int | None:
    """Returns None if the peer has closed its socket."""
    try:
        peer = _create_endpoint(*accepted.getpeername()[:2])
    except OSError:
        return None
    return owners.get(Connection(peer, _create_endpoint(*accepted.getsockname()[:2])))


def _parse_endpoint(text: str) -> Endpoint:
    """The kernel prints an address as hexadecimal 32-bit words in the host's byte order."""
    host, _, port = text.partition(":")
    words = [word for (word,) in struct.iter_unpack(">I", bytes.fromhex(host))]
    return _create_endpoint(struct.pack(f"={len(words)}I", *words), int(port, 16))


def _create_endpoint(host: str | bytes, port: int) -> Endpoint:
    """An IPv6 socket shows its IPv4 connection with mapped addresses, and the other end may not."""
    address = ipaddress.ip_address(host)
    return Endpoint(getattr(address, "ipv4_mapped", None) or address, port)


def _list_socket_inodes() -> dict[int, int]:
    """Returns the inode of each of this process's sockets, by file descriptor."""
    fds = map(int, os.listdir(PROCFS / "self/fd"))
    return {fd: inode for fd in fds if (inode := _get_socket_inode(fd)) is not None}


def _get_socket_inode(fd: int) -> int | None:
    try:
        metadata = os.fstat(fd)
    except OSError:  # it has been closed
        return None
    return metadata.st_ino if stat.S_ISSOCK(metadata.st_mode) else None


def _duplicate_socket(fd: int, inode: int) -> socket.socket | None:
    """Returns None if that socket has been closed. Another thread may have reused `fd` since."""
    try:
        duplicate_fd = os.dup(fd)
    except OSError:
        if _get_socket_inode(fd) == inode:
            raise
        return None
    if _get_socket_inode(duplicate_fd) == inode:
        return socket.socket(fileno=duplicate_fd)
    os.close(duplicate_fd)
    return None
