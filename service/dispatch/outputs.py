"""What a block's payload can be. Each output is a kernel and an `Output` subclass, which `parse_output` selects.

The scheduler and the transports know an output only by its `tables.Binding`. Reductions, which have state and
results of varying size, are in `reductions`.
"""

import weakref
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, override

import numpy as np

from persist.compute import cpu_jobs
from persist.compute.bank import Bank
from persist.compute.layout import SUBMITTED_COUNT
from persist.errors import InputError
from persist.jit.compiler import compiled
from persist.jit.intrinsics import copy_bytes, load_acquire, store_release
from persist.limits import MAX_MATRICES, MIB
from persist.protocol import shm_layout

MAX_SERIAL_BYTES = MIB  # up to here, one core projects faster than a socket sends

# A kernel writes the payload of `count` particles on the CPU, and returns 0. All take the same words.
KERNEL_ARGUMENT_COUNT = 7


@compiled(by_address=True)
def write_projections(
    control: int,
    parameters_address: int,
    particles_address: int,
    target_address: int,
    count: int,
    row_bytes: int,
    itemsize: int,
) -> int:
    use_pool = count * row_bytes > MAX_SERIAL_BYTES
    element_count = row_bytes // itemsize
    cpu_jobs.project_particles(
        control,
        parameters_address,
        element_count,
        particles_address,
        target_address,
        count,
        itemsize,
        use_pool,
    )
    store_release(control, SUBMITTED_COUNT, load_acquire(control, SUBMITTED_COUNT) + count)
    return 0


@compiled(by_address=True)
def write_particles(
    control: int,
    parameters_address: int,
    particles_address: int,
    target_address: int,
    count: int,
    row_bytes: int,
    itemsize: int,
) -> int:
    copy_bytes(target_address, particles_address, count * row_bytes)
    return 0


class OutputParameters(NamedTuple):
    matrix_count: int  # as the block's header states it
    row_bytes: int
    bank: Bank | None = None  # what the kernel or the backend projects with


class Output(ABC):
    """Equal outputs are one object, so that their readers can share blocks."""

    output_type: ClassVar[int]
    kernel: ClassVar[Any]
    supports_shared_buffers: ClassVar[bool] = True
    prefers_backend: ClassVar[bool] = False  # even for a message, to which a GPU's result must be copied
    min_bank_size = 0

    @abstractmethod
    def get_parameters(self, bank: Bank) -> OutputParameters:
        """Returns the parameters for particles that were accepted with `bank`."""

    def close(self) -> None:  # noqa: B027
        """Called when a consumer is done with it. Only a reduction holds anything."""

    def accepts_bank(self, bank: Bank) -> bool:
        return self.min_bank_size <= bank.matrix_count

    def describe_conflict(self, bank: Bank) -> str | None:
        """Returns why this output could not be served with a new bank, if it could not."""
        return None if self.accepts_bank(bank) else f"selects matrices beyond its {bank.matrix_count:,}"

    def require_bank_size(self, bank: Bank, bank_name: str = "the bank", hint: str = "") -> None:
        if not self.accepts_bank(bank):
            raise InputError(
                f"the selection names matrix {self.min_bank_size - 1:,}, "
                f"but {bank_name} has only {bank.matrix_count:,}{hint}"
            )


class Projections(Output):
    """With every matrix of the bank."""

    output_type = shm_layout.OUTPUT_PROJECTIONS
    kernel = staticmethod(write_projections)
    prefers_backend = True

    @override
    def get_parameters(self, bank: Bank) -> OutputParameters:
        return OutputParameters(bank.matrix_count, bank.row_bytes, bank)


class Selection(Output):
    """Projections with some matrices. They become a bank of their own, so that no others are projected.

    For a message the CPU does that, which costs it less than gathering those matrices from a GPU's rows.
    """

    output_type = shm_layout.OUTPUT_SELECTION
    kernel = staticmethod(write_projections)

    def __init__(self, indices: range | bytes) -> None:
        if isinstance(indices, range):
            self._indices = np.arange(indices.start, indices.stop, indices.step, dtype=np.uint32)
        else:
            self._indices = np.frombuffer(indices, "<u4")
        self.matrix_count = len(self._indices)
        self.min_bank_size = int(self._indices.max()) + 1 if self.matrix_count else 0
        # A shared-memory client applies its selection to any row of at least `min_bank_size` matrices. So it can be
        # sent selected rows only if they are shorter than that, or if selecting again changes nothing.
        self.can_preselect = self.matrix_count > 0 and (
            self.matrix_count < self.min_bank_size or isinstance(indices, range)
        )
        self._source_version = ""
        self._parameters = OutputParameters(0, 0)

    @override
    def get_parameters(self, bank: Bank) -> OutputParameters:
        if self.matrix_count and self._source_version != bank.version:
            assert self.min_bank_size <= bank.matrix_count  # `Bank.get_matrices` does not check
            selected = Bank(bank.get_matrices(self._indices), bank.dtype)
            self._parameters = OutputParameters(selected.matrix_count, selected.row_bytes, selected)
            self._source_version = bank.version
        return self._parameters


class Particles(Output):
    """The particles themselves, in the shape of one matrix's projections."""

    output_type = shm_layout.OUTPUT_PARTICLES
    kernel = staticmethod(write_particles)
    supports_shared_buffers = False

    @override
    def get_parameters(self, bank: Bank) -> OutputParameters:
        return OutputParameters(1, 3 * bank.dtype.itemsize)


PROJECTIONS = Projections()
PARTICLES = Particles()
_selections: weakref.WeakValueDictionary[range | bytes, Selection] = weakref.WeakValueDictionary()


def parse_output(transforms: object, payload: memoryview) -> Output:
    """Returns the output that a message's `transforms` field and payload ask for."""
    indices: range | bytes
    match transforms:
        case None if not payload:
            return PROJECTIONS
        case "particles" if not payload:
            return PARTICLES
        case None if len(payload) % 4 == 0:
            indices = bytes(payload)
        case (int(start), int(stop), int(step)) if (
            0 <= start <= stop <= 2 * MAX_MATRICES and 0 < step <= 2**31
        ):
            indices = range(start, stop, step)
        case _:
            raise InputError('transforms is [start, stop, step], "particles", or nil with uint32 indices')
    return _selections.get(indices) or _selections.setdefault(indices, Selection(indices))
