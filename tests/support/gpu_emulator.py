"""Emulates a GPU for scoring: runs a kernel's Python source on host memory, with one thread for each CUDA thread."""

import importlib.util
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import get_args, get_type_hints

import numpy as np

MAX_SHARED_BYTES = 1024  # so that small sensors need several bands
POISON = 0x7B  # fills uninitialized memory

_PACKAGE = "persist.motion.backends"
# In import order.
_EMULATED_MODULES = ("gpu_voting", "gpu_scoring", "gpu_sorting", "gpu_contrast_kernel", "gpu_contrast", "gpu")


class EmulatedCuda(threading.local):
    """The part of `numba.cuda` that the kernels use, as one thread sees it."""

    _atomic_lock = threading.Lock()

    def __init__(self):
        self.atomic = SimpleNamespace(add=self.add_atomically)
        self.shared = SimpleNamespace(array=self._get_shared_array)

    def add_atomically(self, array, index, value):
        assert index >= 0
        with self._atomic_lock:
            old = array[index]
            array[index] += value
        return old

    def _get_shared_array(self, size, dtype, alignment=None):
        if not size:
            return self.block.dynamic_memory.view(dtype)
        return self.block.static_arrays.setdefault((size, dtype), np.full(size, POISON, dtype))

    def syncthreads(self):
        self.block.barrier.wait(10)


cuda = EmulatedCuda()
_INTRINSICS = {
    "device_function": lambda function: function,
    "add_atomically": cuda.add_atomically,
    "add_shared_float64": cuda.add_atomically,
    "load_float32x4": lambda values, group: values[4 * int(group) :][[0, 1, 2, 3]],
    "fma": lambda a, b, c: np.float32(float(a) * float(b) + float(c)),
}


class EmulatedLauncher:
    def __init__(self, gpu, kernel, record_type, arguments):
        self._gpu = gpu
        self._kernel = kernel
        self._record_type = record_type
        self.arguments = np.array(arguments, np.int64)

    def enqueue_phases(self, block_count, thread_count, shared_bytes, phase_count):
        for phase in range(phase_count):
            self.arguments[0] = phase
            self.enqueue(block_count, thread_count, shared_bytes)

    def enqueue(self, block_count, thread_count, shared_bytes=0):
        hints = get_type_hints(self._record_type).values()
        arguments = self._record_type(*map(self._decode_argument, hints, self.arguments))
        blocks = [
            SimpleNamespace(
                barrier=threading.Barrier(thread_count),
                dynamic_memory=np.full(shared_bytes, POISON, np.uint8),
                static_arrays={},
            )
            for _ in range(block_count)
        ]

        def run_thread(thread_index):
            cuda.gridDim = SimpleNamespace(x=block_count)
            cuda.threadIdx = SimpleNamespace(x=thread_index)
            for block_index, block in enumerate(blocks):
                cuda.blockIdx = SimpleNamespace(x=block_index)
                cuda.block = block
                with np.errstate(over="ignore", invalid="ignore"):
                    self._kernel(arguments)

        with ThreadPoolExecutor(thread_count) as pool:
            futures = [pool.submit(run_thread, thread_index) for thread_index in range(thread_count)]
        errors = [error for future in futures if (error := future.exception())]
        if errors:  # a broken barrier is only a consequence of another thread's error
            raise min(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError))

    def _decode_argument(self, hint, word):
        if element_types := get_args(hint):
            return self._gpu.view_bytes(word).view(element_types[0])
        return word.view(np.dtype(hint))


class EmulatedGpu:
    """Its cubin is a pair of a kernel and the record type of its arguments."""

    name = "an emulator"
    capability = (9, 0)

    def __init__(self):
        self._allocations = []

    def get_attribute(self, name):
        assert name == "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"
        return MAX_SHARED_BYTES

    def view_bytes(self, address):
        """The view ends with the allocation, so that an access beyond it raises."""
        for array in self._allocations:
            offset = int(address) - array.ctypes.data
            if 0 <= offset < array.nbytes:
                return array.reshape(-1).view(np.uint8)[offset:]
        raise AssertionError(f"{address:#x} is not a device address")

    def register_host_memory(self, array):
        self._allocations.append(array)
        return array.ctypes.data

    def allocate(self, size_bytes):
        return self.register_host_memory(np.full(size_bytes, POISON, np.uint8))

    def upload(self, address, array):
        self.view_bytes(address)[: array.nbytes] = np.frombuffer(array.data, np.uint8)

    enqueue_upload = upload

    def download(self, array, address):
        array.reshape(-1).view(np.uint8)[:] = self.view_bytes(address)[: array.nbytes]

    def get_cubin(self, module_name, name, compile_ptx):
        return compile_ptx()

    def load_cubin(self, cubin, arguments):
        return EmulatedLauncher(self, *cubin, arguments)

    def set_max_shared_memory(self, launcher, size_bytes):
        assert size_bytes <= MAX_SHARED_BYTES

    def synchronize(self):
        """Launches are synchronous."""

    close = synchronize


def install_emulator(monkeypatch):
    """Makes `Scorer(backend="gpu")` use the emulator, with limits so small that little data exceeds each."""
    monkeypatch.setattr("persist.compute.backends.require_gpu", lambda: None)
    monkeypatch.setattr(
        f"{_PACKAGE}.gpu_compiler._compile_ptx", lambda kernel, record_type, *_, **__: (kernel, record_type)
    )
    for name in ("SORTING_THREADS", "SCORING_THREADS", "CONTRAST_THREADS", "BAND_RANGE_WORDS"):
        monkeypatch.setattr(f"{_PACKAGE}.gpu_layout.{name}", 4)
    for name, replacement in _INTRINSICS.items():
        monkeypatch.setattr(f"persist.gpu.intrinsics.{name}", replacement)
    # These modules bind the names above on import, so the test gets its own copies of them.
    for name in _EMULATED_MODULES:
        spec = importlib.util.find_spec(f"{_PACKAGE}.{name}")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, spec.name, module)
        spec.loader.exec_module(module)
        module.cuda = cuda
    backend = sys.modules[f"{_PACKAGE}.gpu"]
    backend.Gpu = EmulatedGpu
    backend.MAX_LAUNCH_CANDIDATES = 9
    backend.INITIAL_EVENT_CAPACITY = 64
    contrast_backend = sys.modules[f"{_PACKAGE}.gpu_contrast"]
    contrast_backend.MAX_BLOCKS = 6
    contrast_backend.MAX_LAUNCH_CELLS = 2000
