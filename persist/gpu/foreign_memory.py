"""Device memory and streams that belong to other libraries in this process."""

from cuda.bindings import driver as cu
from numba import types

from persist.errors import BackendError, InputError
from persist.gpu.driver import Gpu
from persist.gpu.launcher import (
    GET_POINTER_ATTRIBUTE,
    QUERY_STREAM,
    SYNCHRONIZE_STREAM,
    call_in_context,
    parse_status,
)
from persist.jit.compiler import compile_entry_point, compiled, get_function_address
from persist.jit.intrinsics import copy_record_to_stack, load_acquire

_BUFFER_ID = int(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID)
_DEVICE_ORDINAL = int(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
_NOT_READY = int(cu.CUresult.CUDA_ERROR_NOT_READY)
UNKNOWN_POINTER = -1
MAX_STREAM_QUERIES = 16  # with the GIL held; a longer wait is left to `ForeignMemory.acquire`


@compiled()
def query_pointer(call_table: int, attribute: int, address: int) -> int:
    """Return a non-negative attribute of the memory at `address`, or UNKNOWN_POINTER."""
    value_address = copy_record_to_stack((0,))
    if call_in_context(call_table, GET_POINTER_ATTRIBUTE, (value_address, attribute, address)):
        return UNKNOWN_POINTER
    return load_acquire(value_address, 0)


@compiled(nogil=True)
def synchronize_stream(call_table: int, stream: int) -> int:
    return call_in_context(call_table, SYNCHRONIZE_STREAM, (stream,))


@compiled(by_address=True)
def is_memory_ready(call_table: int, address: int, stream: int, max_buffer_id: int) -> int:
    """Return 1 if `stream` is idle and the buffer id of `address` is at most `max_buffer_id`, and otherwise 0."""
    if not 0 <= query_pointer(call_table, _BUFFER_ID, address) <= max_buffer_id:
        return 0
    for _ in range(MAX_STREAM_QUERIES):
        status = call_in_context(call_table, QUERY_STREAM, (stream,))
        if status != _NOT_READY:
            return 0 if status else 1
    return 0


class ForeignMemory:
    """`gpu` has a stream with no resident kernel, so its copies and launches never wait for a lease."""

    def __init__(self) -> None:
        self.gpu = Gpu(has_copy_stream=False)
        self.stream = int(self.gpu.stream)
        self.call_table_address = self.gpu.call_table_address
        self.ready_function_address = get_function_address(is_memory_ready, *[types.int64] * 4)
        self._query_pointer = compile_entry_point(query_pointer, *[types.int64] * 3)
        self._synchronize_stream = compile_entry_point(synchronize_stream, types.int64, types.int64)

    def acquire(self, address: int, stream: int, name: str) -> int:
        """Check that the parameter `name` is on this GPU, and wait for `stream`. Returns the memory's buffer id.

        A later allocation has a higher buffer id.
        """
        device_index = self._query_pointer(self.call_table_address, _DEVICE_ORDINAL, address)
        if device_index == UNKNOWN_POINTER:
            self.wait_for_stream(stream)  # reports a failed context, in which every query fails
            raise InputError(f"{name} is at {address:#x}, which is not memory of a CUDA device")
        if device_index:
            raise InputError(f"{name} is on CUDA device {device_index}, but the engine uses device 0")
        self.wait_for_stream(stream)
        buffer_id: int = self._query_pointer(self.call_table_address, _BUFFER_ID, address)
        return buffer_id

    def wait_for_stream(self, stream: int) -> None:
        """The resident kernel's stream is non-blocking, so not even the default stream waits for it."""
        if status := self._synchronize_stream(self.call_table_address, stream):
            raise BackendError(f"waiting for CUDA stream {stream:#x} failed with {parse_status(status).name}")
