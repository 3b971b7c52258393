"""The CPU backend. The ring projects a small batch as it is submitted, and a larger one in `process_pending`."""

from typing import Literal, override

from numba import types

from persist.array_types import Array
from persist.compute.backends.base import Backend
from persist.compute.bank import Bank
from persist.compute.layout import MAX_CPU_ROWS
from persist.compute.ring import Ring, project_pending
from persist.compute.thread_pool import ThreadPool
from persist.jit.compiler import compile_entry_point
from persist.limits import MIB

MAX_IMMEDIATE_BYTES = 2 * MIB  # of output that is computed during submission, which holds the GIL

# Set by tests, so that a new CPU backend takes the host code paths of a GPU backend. With "gpu", every particle
# passes through the ring's doorbell; with "hybrid", small batches are still projected as they are submitted.
EMULATED_BACKEND: Literal["gpu", "hybrid"] | None = None


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, ring: Ring, thread_pool: ThreadPool) -> None:
        self.device = f"CPU, {thread_pool.thread_count} threads"
        self.supports_direct_projection = EMULATED_BACKEND is None
        self._uses_doorbell_only = EMULATED_BACKEND == "gpu"
        self._ring = ring
        self._project_pending = compile_entry_point(project_pending, types.int64, types.int64)

    @override
    def prepare_bank(self, bank: Bank) -> None:
        """The CPU reads the bank in place."""

    @override
    def activate_bank(self, bank: Bank) -> None:
        if not self._uses_doorbell_only:
            self._ring.write_word(MAX_CPU_ROWS, max(MAX_IMMEDIATE_BYTES // bank.row_bytes, 1))

    @override
    def register_host_memory(self, memory: Array) -> int:
        return int(memory.ctypes.data - self._ring.output.ctypes.data)

    @override
    def process_pending(self) -> None:
        self._project_pending(self._ring.control, self._ring.slots.itemsize)

    @override
    def check_health(self) -> None:
        """There is no kernel that could fail."""

    @override
    def close(self) -> None:
        """The projector owns the memory and the threads."""
