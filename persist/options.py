"""How an engine or a service computes. Importing this loads neither numba nor CUDA."""

import math
from dataclasses import dataclass

from persist.limits import MAX_BUFFER_BYTES, MIB
from persist.validation import require_between, require_one_of

BACKENDS = ("auto", "gpu", "hybrid", "launch", "cpu")
MAX_LEASE_SECONDS = 0.25  # a lease that does not end must be detected as stuck within a second


@dataclass(frozen=True)
class Options:
    """`lease` and `pause` are in seconds. Left at None, they depend on whether the GPU has a display watchdog."""

    backend: str = "auto"
    idle: str = "park"
    max_sms: int | None = None
    lease: float | None = None
    pause: float | None = None
    buffer_bytes: int = 32 * MIB
    threads: int | None = None  # the maximum for CPU jobs; by default, one for each core

    def __post_init__(self) -> None:
        require_one_of("backend", self.backend, BACKENDS)
        require_one_of("idle", self.idle, ("park", "spin"))
        require_between("buffer_bytes", self.buffer_bytes, 1, MAX_BUFFER_BYTES, int)
        if self.max_sms is not None:
            require_between("max_sms", self.max_sms, 1, math.inf, int)
        if self.threads is not None:
            require_between("threads", self.threads, 1, math.inf, int)
        if self.lease is not None:
            require_between("lease, in seconds,", self.lease, 0.001, MAX_LEASE_SECONDS)
        if self.pause is not None:
            require_between("pause, in seconds,", self.pause, 0, 1)
