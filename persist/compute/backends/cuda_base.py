"""What the GPU backends share: device memory, the grid size, and the detection of a dead or stuck kernel."""

import math
import os
import time
import weakref
from abc import abstractmethod
from collections import defaultdict
from typing import ClassVar, override

from persist.array_types import Array
from persist.compute.backends.base import Backend
from persist.compute.bank import Bank
from persist.compute.kernels import build
from persist.compute.layout import BLOCK_THREADS, MAX_WORKERS, WORKER_COUNT
from persist.compute.ring import Ring
from persist.errors import BackendError
from persist.gpu.driver import Gpu
from persist.gpu.launcher import Launcher
from persist.options import Options

MAX_SINGLE_BLOCK_ELEMENTS = 12 * BLOCK_THREADS  # up to this size, one block finishes a job sooner than many
RUNNING_TIMEOUT_SECONDS = 0.7  # without progress, for a kernel that has started
QUEUED_TIMEOUT_SECONDS = 60.0  # for a kernel that waits behind other work on the GPU
MAX_CHECK_INTERVAL_SECONDS = 0.15  # a longer interval means that this process was suspended, not the kernel

# Never closed: freeing the memory of a stuck kernel would hang, or let the kernel write to reused memory.
_abandoned_gpus: list[Gpu] = []


class CudaBackend(Backend):
    kernel: ClassVar[build.Kernel]

    def __init__(self, ring: Ring, options: Options) -> None:
        self._ring = ring
        self._owner_pid = os.getpid()  # a forked child has neither the memory nor the kernel
        self._failure: BackendError | None = None
        self._last_progress_count = -1
        self._last_check_time = 0.0
        self._stalled_seconds = 0.0
        self._bank_addresses: weakref.WeakKeyDictionary[Bank, int] = weakref.WeakKeyDictionary()
        self._free_addresses_by_size: defaultdict[int, list[int]] = defaultdict(list)
        self.max_buffer_id = 0  # kernels can access foreign memory up to this buffer id
        self._gpu = Gpu()
        self.device = self._gpu.name
        try:
            self._require_device_support()
            self._worker_count = self._choose_worker_count(options)
            self._max_single_block_elements = MAX_SINGLE_BLOCK_ELEMENTS if self._worker_count else ring.pitch
            self.output_address = self._gpu.register_host_memory(ring.output)
            self.slots_address = self._gpu.register_host_memory(ring.slots)
            self._launcher = self._load_kernel()
            self._initialize_arguments()
        except BaseException:
            self._gpu.close()
            raise
        ring.write_word(WORKER_COUNT, self._worker_count)

    def _require_device_support(self) -> None:
        """Raise BackendError if the GPU lacks a feature that this backend needs."""

    def _choose_worker_count(self, options: Options) -> int:
        """A few dozen blocks saturate the bus. By default, half of the multiprocessors are left to other work."""
        multiprocessor_count = self._gpu.get_attribute("MULTIPROCESSOR_COUNT")
        block_count = min(options.max_sms or max(multiprocessor_count // 2, 1), multiprocessor_count)
        return min(block_count - 1, MAX_WORKERS, math.ceil(self._ring.pitch / BLOCK_THREADS))

    def _load_kernel(self) -> Launcher:
        gpu = self._gpu
        cubin = self.kernel.get_cubin(gpu, self._ring.slots.dtype.name)
        arguments = [0] * self.kernel.argument_count
        arguments[build.ARG_SLOTS] = self.slots_address
        arguments[build.ARG_OUTPUT] = self.output_address
        arguments[build.ARG_BUFFER_PITCH] = self._ring.pitch
        arguments[build.ARG_CONTROL] = gpu.register_host_memory(self._ring.words)
        return gpu.load_cubin(cubin, arguments)

    @abstractmethod
    def _initialize_arguments(self) -> None:
        """Set up the launcher's arguments that are specific to `kernel`."""

    @override
    def prepare_bank(self, bank: Bank) -> None:
        # Freeing device memory would wait for the resident kernel, so a dropped bank's memory is reused instead.
        size_bytes = 1 << (bank.size_bytes - 1).bit_length()
        free_addresses = self._free_addresses_by_size[size_bytes]
        if not free_addresses:
            address = self._gpu.allocate(size_bytes)
            self._make_new_memory_visible()
            free_addresses.append(address)
        address = free_addresses.pop()
        self._bank_addresses[bank] = address
        weakref.finalize(bank, free_addresses.append, address)
        self._gpu.upload_bytes(address, bank.address, bank.size_bytes)

    @override
    def register_host_memory(self, memory: Array) -> int:
        address = self._gpu.register_host_memory(memory)
        self._make_new_memory_visible()
        return address - self.output_address

    def register_device_memory(self, buffer_id: int) -> None:
        """Let this backend's kernel access another library's allocation, and every older one."""
        if buffer_id > self.max_buffer_id:
            self._make_new_memory_visible()
            self.max_buffer_id = buffer_id

    def get_bank_address(self, bank: Bank) -> int:
        """Return the device address of a prepared bank."""
        return self._bank_addresses[bank]

    def _make_new_memory_visible(self) -> None:
        """Ensure that any kernel that will use the memory just acquired is launched after its acquisition."""

    def _is_kernel_running(self) -> bool:
        """Whether the kernel is known to have started, rather than to be queued."""
        return False

    def _detect_failure(self) -> None:
        """Record a dead or stuck kernel in `_failure`."""
        now = time.monotonic()
        progress_count = self._ring.get_progress_count()
        try:
            is_responsive = self._gpu.is_idle() or progress_count != self._last_progress_count
        except BackendError as error:
            self._failure = self._failure or error
            return
        timeout_seconds = RUNNING_TIMEOUT_SECONDS if self._is_kernel_running() else QUEUED_TIMEOUT_SECONDS
        if is_responsive:
            self._stalled_seconds = 0.0
        else:
            self._stalled_seconds += min(now - self._last_check_time, MAX_CHECK_INTERVAL_SECONDS)
        self._last_progress_count = progress_count
        self._last_check_time = now
        if self._stalled_seconds > timeout_seconds:
            self._failure = self._failure or BackendError(
                f"the GPU kernel is stuck: no progress for {self._stalled_seconds:.1f} s; restart the process"
            )

    def _release_gpu(self) -> None:
        """Wait for the kernel to end, and free its resources."""
        while self._failure is None:
            self._detect_failure()
            if self._failure is None and self._gpu.is_idle():
                self._gpu.close()
                return
            time.sleep(0.0002)
        _abandoned_gpus.append(self._gpu)
