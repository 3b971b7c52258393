"""The `launch` backend: one kernel launch for each call. It is the baseline, so it is fully optimized too.

Compiled code calls the driver, a single particle is passed in the kernel's arguments, and the host polls the
kernel's completed position, which is faster than synchronizing the stream.
"""

import os
from typing import override

import numpy as np
from numba import types

from persist.compute.backends.cuda_base import CudaBackend
from persist.compute.bank import Bank
from persist.compute.kernels import build
from persist.compute.layout import (
    BLOCK_THREADS,
    FIRST_BACKEND_WORD,
    HEAD_POSITION,
    INLINE_PARTICLE,
    LAUNCH_CALLBACK,
    LEASE_QUEUED,
    SLOTS_ADDRESS,
    WORKER_COUNT,
)
from persist.compute.ring import get_output_offset, get_pending_run
from persist.gpu.launcher import LAUNCH_KERNEL, launch_kernel, require_launched
from persist.jit.compiler import compiled, get_function_address
from persist.jit.intrinsics import load_acquire, pointer, store_release

# This backend's control words.
(
    CALL_TABLE_ADDRESS,
    ARGUMENTS_ADDRESS,
    DEVICE_OUTPUT_ADDRESS,
    PARTICLE_BYTES,
    MAX_SINGLE_BLOCK_ROWS,
    LAUNCHED_POSITION,
    LAUNCH_COUNT,
) = range(FIRST_BACKEND_WORD, FIRST_BACKEND_WORD + 7)


@compiled(nogil=True, by_address=True)
def launch_pending(control: int) -> int:
    """Launch a kernel for each run of announced particles. Returns the driver's status."""
    arguments_address = load_acquire(control, ARGUMENTS_ADDRESS)
    arguments = pointer(arguments_address, np.int64(0))
    inline_particle = pointer(arguments_address + 8 * build.ARG_INLINE_PARTICLE, np.uint32(0))
    particle_bytes = load_acquire(control, PARTICLE_BYTES)
    while load_acquire(control, LAUNCHED_POSITION) < load_acquire(control, HEAD_POSITION):
        position = load_acquire(control, LAUNCHED_POSITION)
        slot, count = get_pending_run(control, position)
        output_address = load_acquire(control, DEVICE_OUTPUT_ADDRESS) + get_output_offset(control, slot)
        arguments[build.ARG_OUTPUT] = output_address
        arguments[build.ARG_FIRST_SLOT] = slot
        arguments[build.ARG_PARTICLE_COUNT] = INLINE_PARTICLE if count == 1 else count
        arguments[build.ARG_END_POSITION] = position + count
        particle = pointer(load_acquire(control, SLOTS_ADDRESS) + slot * particle_bytes, np.uint32(0))
        for index in range(particle_bytes // 4):
            inline_particle[index] = particle[index]
        is_small = count <= load_acquire(control, MAX_SINGLE_BLOCK_ROWS)
        block_count = 1 if is_small else load_acquire(control, WORKER_COUNT)
        call_table = load_acquire(control, CALL_TABLE_ADDRESS)
        status = launch_kernel(call_table, LAUNCH_KERNEL, block_count, BLOCK_THREADS, 0)
        if status:
            return status
        store_release(control, LAUNCHED_POSITION, position + count)
        store_release(control, LAUNCH_COUNT, load_acquire(control, LAUNCH_COUNT) + 1)
    return 0


class LaunchBackend(CudaBackend):
    name = "launch"
    kernel = build.ONE_SHOT_KERNEL

    @override
    def _initialize_arguments(self) -> None:
        """`launch_pending` sets the arguments for each launch, from these control words."""
        ring = self._ring
        ring.write_word(CALL_TABLE_ADDRESS, self._launcher.call_table_address)
        ring.write_word(ARGUMENTS_ADDRESS, self._launcher.arguments.ctypes.data)
        ring.write_word(DEVICE_OUTPUT_ADDRESS, self.output_address)
        ring.write_word(PARTICLE_BYTES, ring.slots[0].nbytes)
        ring.write_word(LAUNCHED_POSITION, ring.head_position)
        ring.write_word(LAUNCH_CALLBACK, get_function_address(launch_pending, types.int64))
        ring.write_word(LEASE_QUEUED, 1)  # the callback launches, so `needs_launch` must always be false

    @property
    @override
    def launch_count(self) -> int:
        return self._ring.read_word(LAUNCH_COUNT)

    @override
    def activate_bank(self, bank: Bank) -> None:
        self._launcher.arguments[build.ARG_BANK] = self._bank_addresses[bank]
        self._launcher.arguments[build.ARG_ELEMENT_COUNT] = bank.element_count
        self._ring.write_word(MAX_SINGLE_BLOCK_ROWS, self._max_single_block_elements // bank.element_count)

    @override
    def process_pending(self) -> None:
        """The ring's callback has already launched, unless that failed."""
        if self._ring.read_word(LAUNCHED_POSITION) < self._ring.head_position:
            require_launched(launch_pending(self._ring.control))

    @override
    def check_health(self) -> None:
        self._detect_failure()
        if self._failure is not None:
            raise self._failure

    @override
    def close(self) -> None:
        if os.getpid() == self._owner_pid:
            self._release_gpu()
