"""The driver calls that run while particles stream, made from compiled code.

A call from Python would release the GIL, and a busy thread can then keep it for milliseconds. These functions
take `call_table`, the address of an int64 array that holds the driver's function pointers and our handles.
They return the driver's status, or CLOSED.
"""

from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from persist.array_types import Array
from persist.errors import BackendError, Closed
from persist.jit.compiler import compiled
from persist.jit.intrinsics import call_address, pointer

# The call table starts with the addresses of these functions.
DRIVER_FUNCTIONS = (
    b"cuCtxPushCurrent",
    b"cuCtxPopCurrent",
    b"cuLaunchKernel",
    b"cuLaunchCooperativeKernel",
    b"cuStreamQuery",
    b"cuMemcpyHtoDAsync",
    b"cuStreamSynchronize",
    b"cuPointerGetAttribute",
)
(
    PUSH_CONTEXT,
    POP_CONTEXT,
    LAUNCH_KERNEL,
    LAUNCH_COOPERATIVE_KERNEL,
    QUERY_STREAM,
    COPY_TO_DEVICE,
    SYNCHRONIZE_STREAM,
    GET_POINTER_ATTRIBUTE,
    CONTEXT,
    KERNEL_STREAM,
    COPY_STREAM,
    KERNEL_FUNCTION,
    ARGUMENT_POINTERS,
    POPPED_CONTEXT,  # receives the output of cuCtxPopCurrent
    CALL_TABLE_WORDS,
) = range(15)

# Replaces KERNEL_STREAM at close. A signal handler can close the GPU between two calls, and the driver crashes
# on a destroyed stream.
CLOSED = -1
CLOSED_MESSAGE = "the engine is closed"


@compiled(inline=True)
def call_in_context(call_table: int, function_index: int, arguments: tuple[int, ...]) -> int:
    table = pointer(call_table, np.int64(0))
    if table[KERNEL_STREAM] == CLOSED:
        return CLOSED
    call_address(table[PUSH_CONTEXT], (table[CONTEXT],))
    status = call_address(table[function_index], arguments)
    call_address(table[POP_CONTEXT], (call_table + 8 * POPPED_CONTEXT,))
    return status


@compiled(nogil=True)
def launch_kernel(
    call_table: int, function_index: int, block_count: int, block_threads: int, shared_bytes: int
) -> int:
    """`function_index` is LAUNCH_KERNEL or LAUNCH_COOPERATIVE_KERNEL, which ignores the last argument below."""
    table = pointer(call_table, np.int64(0))
    configuration = (block_count, 1, 1, block_threads, 1, 1, shared_bytes)
    arguments = (table[KERNEL_FUNCTION], *configuration, table[KERNEL_STREAM], table[ARGUMENT_POINTERS], 0)
    return call_in_context(call_table, function_index, arguments)


@compiled(nogil=True)
def launch_phases(
    call_table: int, block_count: int, block_threads: int, shared_bytes: int, phase_count: int
) -> int:
    """A launch copies its arguments, so the first one can be changed as soon as the launch returns."""
    argument_pointers = pointer(pointer(call_table, np.int64(0))[ARGUMENT_POINTERS], np.int64(0))
    first_argument = pointer(argument_pointers[0], np.int64(0))
    for phase in range(phase_count):
        first_argument[0] = phase
        status = launch_kernel(call_table, LAUNCH_KERNEL, block_count, block_threads, shared_bytes)
        if status:
            return status
    return 0


@compiled(nogil=True)
def query_kernel_stream(call_table: int) -> int:
    return call_in_context(call_table, QUERY_STREAM, (pointer(call_table, np.int64(0))[KERNEL_STREAM],))


@compiled(nogil=True)
def copy_to_device(call_table: int, device_address: int, source_address: int, size_bytes: int) -> int:
    """Copy synchronously, on a stream that does not wait for the kernels."""
    stream = pointer(call_table, np.int64(0))[COPY_STREAM]
    status = call_in_context(call_table, COPY_TO_DEVICE, (device_address, source_address, size_bytes, stream))
    return status if status else call_in_context(call_table, SYNCHRONIZE_STREAM, (stream,))


def parse_status(status: int) -> Any:
    """Return the CUresult for a status from this module, or raise Closed."""
    if status == CLOSED:
        raise Closed(CLOSED_MESSAGE)
    return cu.CUresult(status)


def require_launched(status: int) -> None:
    if status:
        raise BackendError(f"the kernel launch failed with {parse_status(status).name}")


class Launcher:
    """A loaded kernel and its 64-bit `arguments`, which the caller may change between launches."""

    def __init__(self, call_table: Array, function: Any, arguments: list[int]) -> None:
        self.function = function
        self.arguments = np.array(arguments, np.int64)
        self._argument_pointers = self.arguments.ctypes.data + 8 * np.arange(len(arguments))
        self._call_table = call_table.copy()
        self._call_table[KERNEL_FUNCTION] = int(function)
        self._call_table[ARGUMENT_POINTERS] = self._argument_pointers.ctypes.data
        self.call_table_address: int = self._call_table.ctypes.data

    def copy(self) -> "Launcher":
        """Return a launcher of the same kernel with its own arguments. The caller must close it with the GPU."""
        return Launcher(self._call_table, self.function, self.arguments.tolist())

    def enqueue(self, block_count: int, block_threads: int, shared_bytes: int = 0) -> None:
        require_launched(
            launch_kernel(self.call_table_address, LAUNCH_KERNEL, block_count, block_threads, shared_bytes)
        )

    def enqueue_phases(self, block_count: int, block_threads: int, shared_bytes: int, phases: int) -> None:
        """Launch `phases` times, with the phase's index as the first argument."""
        require_launched(
            launch_phases(self.call_table_address, block_count, block_threads, shared_bytes, phases)
        )

    def close(self) -> None:
        self._call_table[KERNEL_STREAM] = CLOSED
