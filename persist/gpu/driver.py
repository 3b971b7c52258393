"""Opens a GPU, and owns its streams, memory and modules."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numba import types

from persist.array_types import Array
from persist.errors import BackendError, BackendFailure, Closed
from persist.gpu import compiler, launcher
from persist.gpu.launcher import Launcher
from persist.jit.compiler import compile_entry_point
from persist.limits import MIB

__all__ = ["Gpu", "Launcher", "call_driver", "describe_gpu", "initialize_driver"]

MIN_CAPABILITY = (7, 0)  # for loads and stores with acquire and release semantics
_DRIVER_API_VERSION = 12000  # selects the signatures of the functions in the call table


def call_driver(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function of `cuda.bindings.driver`. Returns its outputs, or raises BackendError."""
    status, *outputs = function(*arguments)
    if status != cu.CUresult.CUDA_SUCCESS:
        raise BackendError(f"{function.__name__} failed with {status.name}")
    return outputs[0] if len(outputs) == 1 else outputs


def initialize_driver() -> None:
    try:
        call_driver(cu.cuInit, 0)
    except BackendError as error:
        message = f"the NVIDIA driver finds no usable GPU ({error})"
        raise BackendError(message, reason=BackendFailure.NO_DEVICE) from None
    except (RuntimeError, OSError):
        raise BackendError("no NVIDIA driver is installed", reason=BackendFailure.NO_DRIVER) from None


@contextlib.contextmanager
def _push_context(context: Any) -> Iterator[None]:
    call_driver(cu.cuCtxPushCurrent, context)
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


def _decode_c_string(buffer: bytes) -> str:
    return buffer.partition(b"\0")[0].decode()


def describe_gpu() -> str:
    """Return the name, the bus id and the driver version of the first visible GPU, without opening it."""
    initialize_driver()
    device = call_driver(cu.cuDeviceGet, 0)
    name = _decode_c_string(call_driver(cu.cuDeviceGetName, 128, device))
    bus_id = _decode_c_string(call_driver(cu.cuDeviceGetPCIBusId, 16, device))
    return f"{name}, {bus_id}, driver {call_driver(cu.cuDriverGetVersion)}"


class Gpu:
    """The first visible GPU, a stream for kernels, and every resource acquired through this object.

    It uses the primary context, as PyTorch and CuPy do, and makes it current only during its own calls.
    """

    def __init__(self, has_copy_stream: bool = True) -> None:
        """Streams beyond eight share hardware queues, and would wait behind a resident kernel's leases."""
        initialize_driver()
        self._device = call_driver(cu.cuDeviceGet, 0)
        self.name = _decode_c_string(call_driver(cu.cuDeviceGetName, 128, self._device))
        self.capability = (
            self.get_attribute("COMPUTE_CAPABILITY_MAJOR"),
            self.get_attribute("COMPUTE_CAPABILITY_MINOR"),
        )
        if self.capability < MIN_CAPABILITY:
            message = "{} is older than compute capability {}.{}".format(self.name, *MIN_CAPABILITY)
            raise BackendError(message, reason=BackendFailure.DEVICE_TOO_OLD)
        self.has_watchdog = bool(self.get_attribute("KERNEL_EXEC_TIMEOUT"))
        self.driver_version: int = call_driver(cu.cuDriverGetVersion)
        self.bus_id = _decode_c_string(call_driver(cu.cuDeviceGetPCIBusId, 16, self._device))
        # Never released: if we are its only user, that would destroy the context after every engine.
        self._context = call_driver(cu.cuDevicePrimaryCtxRetain, self._device)
        self._resources = contextlib.ExitStack()
        self._allocations: set[int] = set()
        self._resources.callback(self._free_all)
        self._launchers: list[Launcher] = []
        self._is_closed = False
        self.stream = self._create_stream()
        self._call_table = self._create_call_table(self._create_stream() if has_copy_stream else self.stream)
        self.call_table_address: int = self._call_table.ctypes.data
        self._query_kernel_stream = compile_entry_point(launcher.query_kernel_stream, types.int64)
        self._copy_to_device = compile_entry_point(launcher.copy_to_device, *[types.int64] * 4)

    def _create_stream(self) -> Any:
        with self.make_current():
            # A blocking stream would make all default-stream work in the process wait for the resident kernel.
            stream = call_driver(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._resources.callback(cu.cuStreamDestroy, stream)
        return stream

    def _create_call_table(self, copy_stream: Any) -> Array:
        table = np.zeros(launcher.CALL_TABLE_WORDS, np.int64)
        for index, name in enumerate(launcher.DRIVER_FUNCTIONS):
            table[index] = int(call_driver(cu.cuGetProcAddress, name, _DRIVER_API_VERSION, 0)[0])
        table[launcher.CONTEXT] = int(self._context)
        table[launcher.KERNEL_STREAM] = int(self.stream)
        table[launcher.COPY_STREAM] = int(copy_stream)
        return table

    def get_attribute(self, name: str) -> int:
        """Return the device attribute `CU_DEVICE_ATTRIBUTE_<name>`."""
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call_driver(cu.cuDeviceGetAttribute, attribute, self._device))

    def make_current(self) -> contextlib.AbstractContextManager[None]:
        if self._is_closed:
            raise Closed(launcher.CLOSED_MESSAGE)
        return _push_context(self._context)

    def register_host_memory(self, array: Array) -> int:
        """Pin and map `array` until `close`. Returns its device address."""
        address = array.ctypes.data
        with self.make_current():
            call_driver(cu.cuMemHostRegister, address, array.nbytes, cu.CU_MEMHOSTREGISTER_DEVICEMAP)
            # The closure also keeps `array` alive.
            self._resources.callback(lambda: cu.cuMemHostUnregister(array.ctypes.data))
            return int(call_driver(cu.cuMemHostGetDevicePointer, address, 0))

    def allocate(self, size_bytes: int) -> int:
        """Allocate device memory until `close`. Returns its address."""
        with self.make_current():
            free_bytes, _ = call_driver(cu.cuMemGetInfo)
            if size_bytes > free_bytes:
                raise BackendError(
                    f"{self.name} has {free_bytes // MIB} MiB free, and {size_bytes // MIB} are needed",
                    reason=BackendFailure.OUT_OF_MEMORY,
                )
            address = call_driver(cu.cuMemAlloc, size_bytes)
        self._allocations.add(int(address))
        return int(address)

    def free(self, device_address: int) -> None:
        """Free memory before `close`. This waits for all kernels on the GPU."""
        self._allocations.remove(device_address)
        with self.make_current():
            call_driver(cu.cuMemFree, device_address)

    def _free_all(self) -> None:
        while self._allocations:
            cu.cuMemFree(self._allocations.pop())

    def upload(self, device_address: int, array: Array) -> None:
        """Copy a contiguous array to the device, without waiting for a running kernel."""
        self.upload_bytes(device_address, array.ctypes.data, array.nbytes)

    def upload_bytes(self, device_address: int, source_address: int, size_bytes: int) -> None:
        status = self._copy_to_device(self.call_table_address, device_address, source_address, size_bytes)
        if status:
            raise BackendError(f"a copy to the GPU failed with {launcher.parse_status(status).name}")

    def get_cubin(self, module_name: str, kernel_name: str, generate_ptx: Callable[[], str]) -> bytes:
        """Return a kernel's machine code for this GPU. `compiler.get_cached_cubin` describes the parameters."""
        try:
            with self.make_current():
                return compiler.get_cached_cubin(
                    module_name, kernel_name, generate_ptx, self.capability, self.driver_version
                )
        except Exception as error:
            cause = str(error).strip().split("\n")[0]
            raise BackendError(
                f"the kernel does not compile ({type(error).__name__}: {cause}); "
                "install the cu12 or cu13 extra that matches the driver",
                reason=BackendFailure.COMPILATION_FAILED,
            ) from error

    def load_cubin(self, cubin: bytes, arguments: list[int]) -> Launcher:
        with self.make_current():
            module = call_driver(cu.cuModuleLoadData, cubin)
            self._resources.callback(cu.cuModuleUnload, module)
            function = call_driver(cu.cuModuleGetFunction, module, compiler.ENTRY_NAME.encode())
        self._launchers.append(Launcher(self._call_table, function, arguments))
        return self._launchers[-1]

    def set_max_shared_memory(self, kernel: Launcher, size_bytes: int) -> None:
        """Raise a kernel's limit on dynamic shared memory, which is 48 KiB a block by default."""
        attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self.make_current():
            call_driver(cu.cuFuncSetAttribute, kernel.function, attribute, size_bytes)

    def enqueue_upload(self, device_address: int, array: Array) -> None:
        """Copy a contiguous array before the next launch. `array` must not change until `synchronize`."""
        with self.make_current():
            call_driver(cu.cuMemcpyHtoDAsync, device_address, array.ctypes.data, array.nbytes, self.stream)

    def enqueue_clear(self, device_address: int, size_bytes: int) -> None:
        with self.make_current():
            call_driver(cu.cuMemsetD8Async, device_address, 0, size_bytes, self.stream)

    def download(self, array: Array, device_address: int) -> None:
        """Fill a contiguous array, after all enqueued work."""
        with self.make_current():
            call_driver(cu.cuMemcpyDtoHAsync, array.ctypes.data, device_address, array.nbytes, self.stream)
        self.synchronize()

    def synchronize(self) -> None:
        """Wait for the stream. Use this only with kernels that terminate by themselves."""
        with self.make_current():
            call_driver(cu.cuStreamSynchronize, self.stream)

    def is_idle(self) -> bool:
        """Whether the stream is empty. The query also flushes queued launches, and raises if one has failed."""
        status = launcher.parse_status(self._query_kernel_stream(self.call_table_address))
        if status not in (cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_NOT_READY):
            raise BackendError(f"the GPU kernel died with {status.name}; restart the process")
        return bool(status == cu.CUresult.CUDA_SUCCESS)

    def close(self) -> None:
        """Release every resource. That waits for all kernels on the GPU, so the stream must be idle."""
        self._is_closed = True
        self._call_table[launcher.KERNEL_STREAM] = launcher.CLOSED
        for kernel in self._launchers:
            kernel.close()
        with _push_context(self._context):
            self._resources.close()
