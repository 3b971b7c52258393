"""How a service listens, stores and waits."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from persist.errors import InputError
from persist.limits import MIB, MIN_STORE_BYTES
from persist.protocol.address import split_port
from persist.validation import require_between


@dataclass(frozen=True)
class Settings:
    """`grace` and `drain` are in seconds. `allow` holds clients' public key files, or directories of them.

    `metrics` is the HTTP address of metrics and probes: HOST:PORT, or a port on loopback. 0 picks a free port.
    """

    address: str | None = None
    store_bytes: int = 256 * MIB
    grace: float = 10.0
    drain: float = 5.0
    lossy: bool = False
    pull: str | None = None
    pub: str | None = None
    metrics: str | int | None = None
    key: Path | None = None
    allow: tuple[Path, ...] = ()
    insecure: bool = False
    shard: bool = False  # of a cluster

    def __post_init__(self) -> None:
        require_between("the store, in bytes,", self.store_bytes, MIN_STORE_BYTES, math.inf, int)
        require_between("grace", self.grace, 0, math.inf)
        require_between("drain", self.drain, 0, math.inf)
        if (self.key is None) != (not self.allow):
            raise InputError("CURVE needs both --key and --allow; make the keys with `persist keygen`")
        if self.metrics is not None:
            parse_metrics_address(self.metrics)


def parse_metrics_address(metrics: str | int) -> tuple[str, int]:
    """Returns the host and the port."""
    text = str(metrics)
    host_and_port = split_port(f"127.0.0.1:{text}" if text.isdigit() else re.sub("^(http|tcp)://", "", text))
    if host_and_port is None:
        raise InputError(
            f"{metrics!r} is not an address for metrics; write a port, such as 9464, for loopback, or HOST:PORT"
        )
    return host_and_port
