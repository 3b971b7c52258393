"""Listening sockets that are private, or keyed, and never taken from another service."""

import contextlib
import fcntl
import os
import socket
import stat
from pathlib import Path
from typing import Any

import zmq
from zmq.auth import load_certificate
from zmq.utils import z85

from persist.errors import InputError
from persist.limits import MAX_MESSAGE_BYTES
from persist.protocol import address as addresses
from persist.protocol import tcp
from persist.protocol.keys import KeyReader
from persist.service.settings import Settings
from persist.service.transports.zeromq.peer_user import PeerUserFilter
from persist.system import cpu

ZAP_DOMAIN = "persist"
ZAP_ENFORCE_DOMAIN = 93  # pyzmq lists it as a draft, but every libzmq from 4.2.5 takes it
LINGER_MS = 1000  # for the shutdown messages
IO_THREADS = 4  # each connection stays on one, which does all its copying


class _AllowList:
    def __init__(self, allowed: set[bytes]) -> None:
        self._allowed = allowed

    def callback(self, domain: str, key: bytes) -> bool:
        return key in self._allowed


class Listeners(contextlib.ExitStack[None]):
    """Owns a ZeroMQ context, and the sockets that `listen` binds in it."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._insecure = settings.insecure
        keys = KeyReader(load_certificate, z85.decode)
        self._keys = keys.read_key_pair(settings.key) if settings.key else None
        allowed = keys.read_allowed_keys(settings.allow)
        self._files = self.enter_context(contextlib.ExitStack())  # released last, once nothing listens
        self._context = zmq.Context(IO_THREADS if cpu.has_spare_cores() else 1)
        self.callback(self._context.term)
        self._peer_user_filter: PeerUserFilter | None = None
        if self._keys:
            from zmq.auth.thread import ThreadAuthenticator  # it loads asyncio

            authenticator = ThreadAuthenticator(self._context)
            authenticator.start()
            self.callback(authenticator.stop)
            authenticator.configure_curve_callback(ZAP_DOMAIN, _AllowList(allowed))

    def listen(self, socket_type: int, address: str | None, **options: Any) -> tuple[zmq.Socket[bytes], str]:
        """Returns a bound socket and its resolved address."""
        address = addresses.validate_address(address)
        if not (addresses.is_local(address) or self._keys or self._insecure):
            raise InputError(
                f"{address} can be reached from other machines; give --key and --allow "
                "(see `persist keygen`), or --insecure on a network that you trust"
            )
        listener = self._context.socket(socket_type)
        self.callback(listener.close, LINGER_MS)
        tcp.configure_socket(listener, address)
        for name, value in ({"maxmsgsize": MAX_MESSAGE_BYTES} | options).items():
            setattr(listener, name, value)
        path = addresses.get_ipc_path(address)
        is_user_checked = path is None and not (self._keys or self._insecure)
        if self._keys:
            listener.curve_publickey, listener.curve_secretkey = self._keys
            listener.curve_server = True
        if self._keys or is_user_checked:
            # Without these two, every peer is admitted whenever no ZAP handler is running.
            listener.zap_domain = ZAP_DOMAIN.encode()
            listener.set(ZAP_ENFORCE_DOMAIN, 1)
        try:
            if path is not None:
                self._lock_path(path)
                listener.use_fd = self._listen_privately(path, listener.get(zmq.BACKLOG))
            if is_user_checked:
                self._peer_user_filter = self._peer_user_filter or PeerUserFilter(self._context)
                self._peer_user_filter.bind_listener(listener, address)
            else:
                listener.bind(address)
        except (OSError, zmq.ZMQError) as error:
            raise InputError(
                f"cannot listen at {address}: {os.strerror(error.errno or 0)}; choose another address"
            ) from None
        return listener, listener.get_string(zmq.LAST_ENDPOINT)

    def _listen_privately(self, path: Path, backlog: Any) -> int:
        """Returns the descriptor of a Unix socket with mode 0600, for libzmq to own.

        libzmq's own would get its mode from the umask, which other threads depend on. Here nobody can connect
        before the mode is set, because the socket is not yet listening.
        """
        path.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as unix_socket:
            unix_socket.bind(os.fspath(path))
            self._files.callback(path.unlink, missing_ok=True)
            path.chmod(0o600)
            unix_socket.listen(backlog)
            return unix_socket.detach()

    def _lock_path(self, path: Path) -> None:
        """Ensure that whatever is at `path` can be replaced: it is neither a file nor a live service's socket."""
        with contextlib.suppress(OSError):
            if not stat.S_ISSOCK(path.lstat().st_mode):
                raise InputError(f"{path} exists and is not a socket; choose another address")
        in_use_error = InputError(
            f"another service is already listening at ipc://{path}; stop it, or choose another address"
        )
        try:
            lock_fd = os.open(f"{path}.lock", os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
        except OSError as error:
            raise InputError(
                f"cannot listen at ipc://{path}: {error.strerror}; choose another address"
            ) from None
        # The file stays: removing it would let two services lock two files.
        self._files.callback(os.close, lock_fd)
        try:
            fcntl.flock(lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise in_use_error from None
        if not os.path.lexists(path):
            return
        with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(ConnectionRefusedError):
            probe.setblocking(False)
            with contextlib.suppress(BlockingIOError, PermissionError):
                probe.connect(str(path))
            raise in_use_error
