"""The interface between a projector and a backend."""

from abc import ABC, abstractmethod

from persist.array_types import Array
from persist.compute.bank import Bank


class Backend(ABC):
    """Projects the particles that the ring's doorbell announces."""

    name: str
    device: str
    # Whether callers should bypass the ring, and project with `cpu_jobs` straight into any memory.
    supports_direct_projection = False

    @property
    def launch_count(self) -> int:
        return 0

    @property
    def is_parked(self) -> bool:
        """Whether this backend has no kernel running or queued."""
        return True

    @abstractmethod
    def prepare_bank(self, bank: Bank) -> None:
        """Do the slow part of activating `bank`. Another thread may call this while particles are projected."""

    @abstractmethod
    def activate_bank(self, bank: Bank) -> None:
        """Project with this prepared bank from now on. The ring must be drained."""

    @abstractmethod
    def register_host_memory(self, memory: Array) -> int:
        """Make whole pages writable by the backend until `close`. Returns their offset in bytes from buffer 0."""

    @abstractmethod
    def process_pending(self) -> None:
        """Ensure that every announced particle will be projected. This need not wait for the results."""

    def park_early(self, even_if_active: bool) -> None:  # noqa: B027
        """Free a resident kernel's multiprocessors for a large launch. The next particle wakes it.

        Unless `even_if_active`, do so only if it has had no particle since the previous call.
        """

    @abstractmethod
    def check_health(self) -> None:
        """Raise BackendError if the kernel is dead or stuck."""

    @abstractmethod
    def close(self) -> None:
        """Stop the kernel and release its resources. Views of the output stay readable."""
