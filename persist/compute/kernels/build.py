"""The host's view of the kernels: their arguments and their compilation.

Importing this module does not load numba-cuda, which is needed only when the kernel cache misses.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from persist.compute.layout import BLOCK_THREADS
from persist.gpu import compiler

if TYPE_CHECKING:
    from persist.gpu.driver import Gpu

# Indices of the arguments, each 64 bits wide. The resident and one-shot kernels start with the same ones.
ARG_SLOTS, ARG_OUTPUT, ARG_BUFFER_PITCH, ARG_CONTROL, COMMON_ARGUMENT_COUNT = range(5)
(
    ARG_JOB_QUEUE,
    ARG_MAX_LEADER_ELEMENTS,
    ARG_MAX_JOB_ELEMENTS,
    ARG_LEASE_NUMBER,
    ARG_LEASE_NS,
    RESIDENT_ARGUMENT_COUNT,
) = range(COMMON_ARGUMENT_COUNT, COMMON_ARGUMENT_COUNT + 6)
(
    ARG_BANK,
    ARG_ELEMENT_COUNT,
    ARG_FIRST_SLOT,
    ARG_PARTICLE_COUNT,
    ARG_END_POSITION,
    ARG_INLINE_PARTICLE,  # three words
) = range(COMMON_ARGUMENT_COUNT, COMMON_ARGUMENT_COUNT + 6)
ONE_SHOT_ARGUMENT_COUNT = ARG_INLINE_PARTICLE + 3

BULK_ARGUMENT_COUNT = 9
BULK_BLOCK_THREADS = 256
BULK_THREAD_ELEMENTS = 6  # output elements whose coefficients one thread keeps in registers
BULK_STAGED_PARTICLES = 1024  # the most that one block projects


class Kernel(NamedTuple):
    name: str  # in the kernel cache
    create_function: Callable[[str], Callable[..., None]]  # takes the dtype's name
    argument_count: int
    block_threads: int = BLOCK_THREADS  # at most
    takes_slots: bool = True  # as a typed pointer, in the first argument

    def compile_ptx(self, dtype: str, capability: tuple[int, int]) -> str:
        argument_types = [f"*{dtype}" if self.takes_slots else "int64"] + ["int64"] * (
            self.argument_count - 1
        )
        function = self.create_function(dtype)
        return compiler.compile_ptx(
            function, argument_types, capability, max_block_threads=self.block_threads
        )

    def get_cubin(self, gpu: "Gpu", dtype: str) -> bytes:
        return gpu.get_cubin(
            __name__, f"{self.name}-{dtype}", lambda: self.compile_ptx(dtype, gpu.capability)
        )


def _create_resident_function(dtype: str) -> Callable[..., None]:
    from persist.compute.kernels import resident

    return resident.create_kernel(dtype)


def _create_one_shot_function(dtype: str) -> Callable[..., None]:
    from persist.compute.kernels import one_shot

    return one_shot.create_kernel(dtype)


def _create_bulk_function(dtype: str) -> Callable[..., None]:
    from persist.compute.kernels import bulk

    return bulk.create_kernel(dtype)


RESIDENT_KERNEL = Kernel("resident", _create_resident_function, RESIDENT_ARGUMENT_COUNT)
ONE_SHOT_KERNEL = Kernel("one_shot", _create_one_shot_function, ONE_SHOT_ARGUMENT_COUNT)
BULK_KERNEL = Kernel("bulk", _create_bulk_function, BULK_ARGUMENT_COUNT, BULK_BLOCK_THREADS)
