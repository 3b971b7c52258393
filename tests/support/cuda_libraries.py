"""Libraries of CUDA arrays behind one interface, and fake ones whose "device memory" is host memory."""

import ctypes
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

from persist.compute.backends.cpu import CpuBackend
from persist.gpu.compiler import import_numba_cuda
from persist.jit import dlpack_abi

FAKE_STREAM = 0x5000

_create_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Library(NamedTuple):
    upload: Callable
    download: Callable


class FakeArray:
    """The base of arrays that export the host array `values` as device memory."""

    def __init__(self, values):
        self.values = values

    def __getitem__(self, index):
        return type(self)(self.values[index])

    def reshape(self, *shape):
        return type(self)(self.values.reshape(*shape))


class InterfaceArray(FakeArray):
    """Has the CUDA array interface, as CuPy and numba do."""

    @property
    def __cuda_array_interface__(self):
        return self.values.__array_interface__ | {"stream": FAKE_STREAM}


class CapsuleArray(FakeArray):
    """Exports NumPy's own DLPack capsule."""

    requested_stream = None

    def __dlpack_device__(self):
        return dlpack_abi.CUDA_DEVICE, 0

    def __dlpack__(self, *, stream, **options):
        self.requested_stream = stream
        return self.values.__dlpack__(**options)


@dlpack_abi.DescribeFunction
def _describe_tensor(array, tensor_address):
    array.capsule = array.values.__dlpack__(max_version=(1, 0))
    tensor, _ = dlpack_abi.read_capsule(array.capsule)
    tensor.device_type = array.device_type
    ctypes.memmove(tensor_address, ctypes.addressof(tensor), ctypes.sizeof(tensor))
    return 0


@dlpack_abi.StreamFunction
def _get_current_stream(device_type, device_id, stream_address):
    ctypes.c_uint64.from_address(stream_address).value = FAKE_STREAM
    return 0


_FUNCTION_ADDRESSES = [
    ctypes.cast(function, ctypes.c_void_p).value for function in (_describe_tensor, _get_current_stream)
]
_EXCHANGE_TABLE = np.array([3 << 32 | 1, 0, 0, 0, 0, *_FUNCTION_ADDRESSES], np.uint64)  # version 1.3
_CAPSULE_NAME = b"dlpack_exchange_api"


class ExchangeArray(FakeArray):
    """Has DLPack's C exchange API, as PyTorch does."""

    __dlpack_c_exchange_api__ = _create_capsule(_EXCHANGE_TABLE.ctypes.data, _CAPSULE_NAME, None)
    device_type = dlpack_abi.CUDA_DEVICE
    requires_grad = False


FAKE_ARRAY_TYPES = {"interface": InterfaceArray, "capsule": CapsuleArray, "exchange": ExchangeArray}
REAL_LIBRARIES = ("torch", "cupy", "numba")


def load_library(name):
    if name == "torch":
        torch = pytest.importorskip("torch")
        return Library(lambda values: torch.tensor(values, device="cuda"), lambda array: array.cpu().numpy())
    if name == "cupy":
        cupy = pytest.importorskip("cupy")
        return Library(cupy.array, cupy.asnumpy)
    if name == "numba":
        return Library(import_numba_cuda().to_device, lambda array: array.copy_to_host())
    return Library(lambda values: FAKE_ARRAY_TYPES[name](values.copy()), lambda array: array.values)


def view_memory(address, shape, dtype):
    size_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size_bytes).from_address(address), dtype).reshape(shape)


class FakeForeignMemory:
    """Records each stream that is waited for in Python, and each that the fast path queries."""

    call_table_address = 0
    stream = 0

    def __init__(self):
        self.awaited_streams = []
        self.queried_streams = []
        self.is_stream_idle = True
        self.buffer_id = 1
        self.gpu = SimpleNamespace(
            download=lambda array, address: ctypes.memmove(array.ctypes.data, address, array.nbytes),
            upload=lambda address, array: ctypes.memmove(address, array.ctypes.data, array.nbytes),
        )
        self._callback = ctypes.PYFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 4)(self._is_memory_ready)
        self.ready_function_address = ctypes.cast(self._callback, ctypes.c_void_p).value

    def _is_memory_ready(self, call_table, address, stream, max_buffer_id):
        self.queried_streams.append(stream)
        return self.is_stream_idle and self.buffer_id <= max_buffer_id

    def acquire(self, address, stream, name):
        self.awaited_streams.append(stream)
        return self.buffer_id

    def wait_for_stream(self, stream):
        """The fake launches are synchronous."""


class FakeBulkProjector:
    """Exact only for small integers."""

    def __init__(self, gpu, dtype):
        self._dtype = dtype

    def enqueue(self, particles_address, particle_count, bank, element_count, target):
        particles = view_memory(particles_address, (particle_count, 3), self._dtype)
        columns = bank.get_matrices(np.arange(bank.matrix_count)).reshape(-1, 3).T
        view_memory(target, (particle_count, element_count), self._dtype)[:] = particles @ columns

    def close(self):
        """There is nothing to release."""


def install_fake_gpu(monkeypatch):
    """Make the backend "cpu" accept fake arrays, and take the host's code paths for a GPU."""
    device_output = pytest.importorskip("persist.engine.device_output")
    memory = FakeForeignMemory()
    monkeypatch.setattr("persist.compute.backends.cpu.EMULATED_BACKEND", "gpu")
    monkeypatch.setattr("persist.compute.cuda_particles.get_foreign_memory", lambda: memory)
    monkeypatch.setattr(device_output, "get_foreign_memory", lambda: memory)
    monkeypatch.setattr(device_output, "BulkProjector", FakeBulkProjector)
    attributes = {
        "name": "gpu",
        "output_address": property(lambda backend: backend._ring.output.ctypes.data),
        "slots_address": property(lambda backend: backend._ring.slots.ctypes.data),
        "get_bank_address": lambda backend, bank: bank,
        "register_device_memory": lambda backend, buffer_id: setattr(backend, "max_buffer_id", buffer_id),
    }
    for name, value in attributes.items():
        monkeypatch.setattr(CpuBackend, name, value, raising=False)
    return memory
