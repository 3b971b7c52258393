"""Addresses: the default one, their parts, and whether they are local."""

import ipaddress
import os
import re
import stat
import tempfile
from pathlib import Path

from persist.errors import InputError

MAX_PATH_BYTES = 107  # of a Unix socket

_HOST_AND_PORT = re.compile(
    r"(?:(?P<name>(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?)|\[(?P<ipv6>[0-9a-fA-F.]*:[0-9a-fA-F:.]*)\]):(?P<port>\d{1,5})",
    re.ASCII,
)


def get_default_address() -> str:
    return f"ipc://{create_runtime_directory(os.environ.get('XDG_RUNTIME_DIR'))}/service"


def create_runtime_directory(parent: str | None = None) -> Path:
    """Returns a directory that only this user can access. `parent` defaults to the temporary directory."""
    directory = Path(parent or tempfile.gettempdir(), f"persist-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    metadata = directory.lstat()
    if not stat.S_ISDIR(metadata.st_mode) or metadata.st_uid != os.getuid() or metadata.st_mode & 0o077:
        raise InputError(
            f"{directory} is not a directory private to this user; remove it, or specify an address"
        )
    return directory


def validate_address(address: str | None) -> str:
    """Returns `address` in canonical form, or the default address for None."""
    if address is None:
        address = get_default_address()
    if not isinstance(address, str):
        raise InputError(f"an address is a string, tcp://HOST:PORT or ipc://PATH, not {address!r}")
    if (path := get_ipc_path(address)) is not None:
        if str(path).startswith(("@", "*")) or not path.name:
            raise InputError(f"{address!r} must name a file, so that the socket can be kept private")
        if len(os.fsencode(path.absolute())) > MAX_PATH_BYTES:
            raise InputError(
                f"the path in {address!r} is longer than {MAX_PATH_BYTES} bytes; choose a shorter one"
            )
        return f"ipc://{path.absolute()}"
    match = re.fullmatch(r"tcp://[^/;\s]+:(\d+|\*)", address)
    if not match or (match[1] != "*" and int(match[1]) > 65535):
        raise InputError(f"{address!r} is not an address; write tcp://HOST:PORT or ipc://PATH")
    return address.replace("tcp://localhost:", "tcp://127.0.0.1:")


def get_ipc_path(address: str) -> Path | None:
    return Path(address.removeprefix("ipc://")) if address.startswith("ipc://") else None


def split_port(text: str) -> tuple[str, int] | None:
    """Returns the host and port of HOST:PORT, or None if `text` has another form."""
    match = _HOST_AND_PORT.fullmatch(text)
    if not match or int(match["port"]) > 65535:
        return None
    return match["name"] or match["ipv6"], int(match["port"])


def join_port(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_local(address: str) -> bool:
    """Returns whether a validated address is an ipc path or a loopback address."""
    if get_ipc_path(address) is not None:
        return True
    try:
        return ipaddress.ip_address(address.removeprefix("tcp://").rpartition(":")[0].strip("[]")).is_loopback
    except ValueError:
        return False
