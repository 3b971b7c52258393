"""What all reducers of one process share on the GPU: the resident kernel, device memory and two chunk slots."""

import contextlib
import itertools
import math
import time
from collections import defaultdict
from typing import Any, NamedTuple, override

import numpy as np
from numba import types

from persist.array_types import Array
from persist.compute.backends.base import Backend
from persist.compute.backends.resident import ResidentBackend
from persist.compute.kernels import build
from persist.compute.layout import MAX_WORKERS
from persist.compute.projector import SPINS_BEFORE_SLEEP
from persist.compute.reductions import layout, mailbox
from persist.compute.reductions.kernel_variants import RESIDENT_REDUCTION_KERNEL
from persist.compute.reductions.plan import Plan
from persist.compute.ring import YIELDS_WITHOUT_GIL, Ring
from persist.errors import BackendError, Closed, InputError
from persist.gpu.driver import Gpu
from persist.gpu.launcher import CLOSED_MESSAGE, Launcher
from persist.jit.compiler import compile_entry_point
from persist.limits import MIB
from persist.options import Options
from persist.system.memory import allocate_aligned_array

CHUNK_SLOTS = 2  # one is on the GPU while the host drains and refills the other
CHUNK_INPUT_BYTES = (24 + 4) * layout.MAX_CHUNK_PARTICLES  # particles, and then weights
CHUNK_WEIGHTS_OFFSET = 24 * layout.MAX_CHUNK_PARTICLES
CHUNK_OUTPUT_BYTES = 36 * layout.MAX_CHUNK_HITS
MAX_KEPT_BLOCK_BYTES = 64 * MIB  # a larger idle block of device memory is freed when another size is needed
BLOCKS_PER_MULTIPROCESSOR = 6  # of a bulk kernel, to keep a multiprocessor busy
MIN_PARKING_PAIRS = 1 << 19
MIN_INTERRUPTING_PAIRS = 1 << 27  # such a job gains more time than it takes to wake a kernel
MIN_BULK_SHARD_SIZE = 64


class BulkGrid(NamedTuple):
    shard_size: int
    shard_count: int
    item_count: int  # pairs of a shard and a block of particles
    block_count: int


class ChunkSlot:
    """A stream with its own pinned input and output, and scratch memory on the GPU."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.gpu = Gpu(has_copy_stream=False)
        self._dtype = dtype
        self._launchers: dict[str, Launcher] = {}
        self.is_in_flight = False
        self.launch_count = 0
        try:
            memory = allocate_aligned_array(
                (CHUNK_INPUT_BYTES + CHUNK_OUTPUT_BYTES + 4096,), np.uint8, for_device=True
            )
            self.input_device_address = self.gpu.register_host_memory(memory)
            self.scratch_address = self.gpu.allocate(layout.GATE_SCRATCH_BYTES)
        except BaseException:
            self.gpu.close()
            raise
        self.input = memory[:CHUNK_INPUT_BYTES]
        self.input_address: int = memory.ctypes.data
        self.output = memory[CHUNK_INPUT_BYTES : CHUNK_INPUT_BYTES + CHUNK_OUTPUT_BYTES]
        self.output_address = self.input_address + CHUNK_INPUT_BYTES
        self.output_device_address = self.input_device_address + CHUNK_INPUT_BYTES
        self.status = memory[CHUNK_INPUT_BYTES + CHUNK_OUTPUT_BYTES :].view(np.int64)
        self.status_device_address = self.output_device_address + CHUNK_OUTPUT_BYTES

    def load_kernel(self, kernel: build.Kernel) -> Launcher:
        if kernel.name not in self._launchers:
            cubin = kernel.get_cubin(self.gpu, self._dtype.name)
            self._launchers[kernel.name] = self.gpu.load_cubin(cubin, [0] * kernel.argument_count)
        return self._launchers[kernel.name]

    def launch(
        self,
        kernel: build.Kernel,
        arguments: tuple[int, ...],
        block_count: int,
        threads: int,
        shared_bytes: int = 0,
    ) -> None:
        launcher = self._launchers[kernel.name]
        launcher.arguments[:] = arguments
        self.is_in_flight = True
        self.launch_count += 1
        launcher.enqueue(block_count, threads, shared_bytes)

    def wait(self) -> None:
        """Call this before the slot's memory is touched: an interrupted call may have left a launch behind."""
        if self.is_in_flight:
            self.gpu.synchronize()
            self.is_in_flight = False


class ReductionDevice(ResidentBackend):
    """Keeps the resident reduction kernel on the GPU by leases, as its base does the projection kernel.

    The ring only lends its memory, as the mailbox. With the `launch` backend, no lease is ever queued.
    """

    kernel = RESIDENT_REDUCTION_KERNEL

    def __init__(self, dtype: np.dtype[Any], options: Options, projection_backend: Backend) -> None:
        self._projection_backend = projection_backend
        self.slots: list[ChunkSlot] = []
        self._max_sms = options.max_sms
        self._free_blocks: defaultdict[int, list[int]] = defaultdict(list)
        self._free_plan_slots = list(range(layout.PLAN_SLOTS))
        self._plan_numbers = itertools.cycle(range(1, 2**32 // layout.PLAN_SLOTS))
        self._spin_until_complete = compile_entry_point(mailbox.spin_until_complete, types.int64, types.int64)
        super().__init__(Ring(dtype, 8 * layout.RESULT_WORDS, 1, 0, False), options)
        try:
            self.slots.extend(ChunkSlot(dtype) for _ in range(CHUNK_SLOTS))
        except BaseException:
            self.close()
            raise
        self.mailbox_address = self._ring.control
        self.has_resident_kernel = self._has_bank = options.backend != "launch"
        self.resident_block_count = self._worker_count + 1
        self.multiprocessor_count = self._gpu.get_attribute("MULTIPROCESSOR_COUNT")
        self.max_shared_bytes = self._gpu.get_attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")

    @override
    def _require_device_support(self) -> None:
        """The projector's backend has checked."""

    @override
    def _choose_worker_count(self, options: Options) -> int:
        """By default, take two thirds of what the projection kernel leaves, and so less than half of the card."""
        multiprocessor_count = self._gpu.get_attribute("MULTIPROCESSOR_COUNT")
        available_count = multiprocessor_count - min(multiprocessor_count // 2, MAX_WORKERS + 1)
        block_count = min(options.max_sms or max(2 * available_count // 3, 1), available_count)
        return min(block_count, layout.MAX_RESIDENT_BLOCKS) - 1

    @override
    def _initialize_arguments(self) -> None:
        relay = np.zeros(layout.RELAY_WORDS, np.int64)
        relay_address = self._gpu.allocate(relay.nbytes)
        self._gpu.upload(relay_address, relay)
        self._plans_address = self._gpu.allocate(8 * layout.PLAN_WORDS * layout.PLAN_SLOTS)
        arguments = self._launcher.arguments
        weights_address = arguments[build.ARG_SLOTS] + mailbox.WEIGHTS_OFFSET_BYTES
        arguments[build.COMMON_ARGUMENT_COUNT : build.ARG_LEASE_NUMBER] = (
            relay_address,
            self._plans_address,
            weights_address,
        )

    def allocate(self, size_bytes: int, resources: contextlib.ExitStack) -> int:
        """Return device memory until `resources` closes. Freeing waits for the resident kernels, so it is reused."""
        if size_bytes <= MAX_KEPT_BLOCK_BYTES:
            size_bytes = 1 << (size_bytes - 1).bit_length()
        free_addresses = self._free_blocks[size_bytes]
        if not free_addresses:
            for other_size, addresses in list(self._free_blocks.items()):
                while addresses and other_size > MAX_KEPT_BLOCK_BYTES:
                    self._gpu.free(addresses.pop())
            free_addresses.append(self._gpu.allocate(size_bytes))
            self._make_new_memory_visible()
        address = free_addresses.pop()
        resources.callback(free_addresses.append, address)
        return address

    def allocate_zeros(self, size_bytes: int, resources: contextlib.ExitStack) -> int:
        address = self.allocate(size_bytes, resources)
        self.slots[0].gpu.enqueue_clear(address, size_bytes)
        self.slots[0].gpu.synchronize()
        return address

    def upload_array(self, array: Array, resources: contextlib.ExitStack) -> int:
        address = self.allocate(array.nbytes, resources)
        self._gpu.upload(address, array)
        return address

    def upload_plan(self, plan: Plan, addresses: dict[int, int], resources: contextlib.ExitStack) -> int:
        """Give the GPU a copy of `plan` with other `addresses`, by word index. Return that copy's address."""
        if not self._free_plan_slots:
            raise InputError(f"the GPU holds its limit of {layout.PLAN_SLOTS} reductions; close one")
        slot = self._free_plan_slots.pop()
        resources.callback(self._free_plan_slots.append, slot)
        words = plan.array[: layout.PLAN_WORDS].copy()
        words[layout.COEFFICIENTS_ADDRESS] = self.upload_array(plan.coefficients, resources)
        words[list(addresses)] = list(addresses.values())
        address = self._plans_address + 8 * layout.PLAN_WORDS * slot
        self._gpu.upload(address, words)
        plan.words[layout.SERIAL] = next(self._plan_numbers) * layout.PLAN_SLOTS + slot
        plan.words[layout.MAILBOX_ADDRESS] = self.mailbox_address
        return address

    def load_kernel(self, kernel: build.Kernel, shared_bytes: int = 0) -> None:
        for slot in self.slots:
            launcher = slot.load_kernel(kernel)
            if shared_bytes:
                slot.gpu.set_max_shared_memory(launcher, shared_bytes)

    def make_room_for_launches(self, pair_count: int) -> None:
        """The two resident kernels hold the registers of most multiprocessors, even while they only poll."""
        if self._max_sms is None and pair_count >= MIN_PARKING_PAIRS:
            for backend in (self, self._projection_backend):
                backend.park_early(even_if_active=pair_count >= MIN_INTERRUPTING_PAIRS)

    def limit_block_count(self, block_count: int) -> int:
        """Both slots' kernels may run at once, so each gets half of `max_sms`."""
        return (
            block_count if self._max_sms is None else min(block_count, max(self._max_sms // CHUNK_SLOTS, 1))
        )

    def choose_grid(self, plan: Plan, count: int, particles_per_block: int, max_shard_count: int) -> BulkGrid:
        """Divide the matrices into shards only if the particles alone do not fill the card."""
        group_count = math.ceil(count / particles_per_block)
        useful_blocks = self.limit_block_count(BLOCKS_PER_MULTIPROCESSOR * self.multiprocessor_count)
        shard_count = max(min(useful_blocks // group_count, max_shard_count), 1)
        shard_size, shard_count = plan.divide_into_shards(shard_count, MIN_BULK_SHARD_SIZE)
        item_count = group_count * shard_count
        return BulkGrid(
            shard_size,
            shard_count,
            item_count,
            self.limit_block_count(min(item_count, layout.MAX_BULK_BLOCKS)),
        )

    def wait_for_job(self) -> None:
        """Wait until the resident kernel has no job, and wake it if necessary. The health check is the timeout."""
        spin_count = 0
        while not self._spin_until_complete(self.mailbox_address, YIELDS_WITHOUT_GIL):
            self.check_health()
            if self._is_closing:
                raise Closed(CLOSED_MESSAGE)
            self.process_pending()
            spin_count += 1
            if spin_count > SPINS_BEFORE_SLEEP:
                time.sleep(0.0005)

    @property
    def is_closed(self) -> bool:
        return self._is_closing

    def count_launches(self) -> int:
        return self.launch_count + sum(slot.launch_count for slot in self.slots)

    @override
    def _release_gpu(self) -> None:
        super()._release_gpu()
        if self._failure is None:  # freeing would wait for a stuck kernel
            for slot in self.slots:
                with contextlib.suppress(BackendError):
                    slot.wait()
                slot.gpu.close()
