"""The `gpu` backend: a resident kernel, kept on the GPU by a sequence of leases."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, override

import numpy as np
from numba import types

from persist.compute import layout
from persist.compute.backends.cuda_base import CudaBackend
from persist.compute.bank import Bank
from persist.compute.kernels import build
from persist.compute.layout import LEASE_ENDED, LEASE_QUEUED, LEASE_STARTED, STOP_LEASE
from persist.compute.ring import Ring, publish_bank
from persist.errors import BackendError, BackendFailure, Closed
from persist.gpu.launcher import CLOSED_MESSAGE, LAUNCH_COOPERATIVE_KERNEL, launch_kernel, require_launched
from persist.jit.compiler import compile_entry_point, compiled
from persist.jit.intrinsics import load_acquire, store_release
from persist.limits import MIB
from persist.options import Options


class LeaseTiming(NamedTuple):
    lease_seconds: float
    pause_seconds: float


DEFAULT_TIMING = LeaseTiming(lease_seconds=0.05, pause_seconds=0.0)
WATCHDOG_TIMING = LeaseTiming(lease_seconds=0.008, pause_seconds=0.002)  # a display gets the GPU every frame
PARK_SECONDS = 1.0  # without work, after which no more leases are queued
LEASE_QUEUE_DEPTH = 2  # so that a lease starts as soon as the previous one ends
MAX_JOB_BYTES = 4 * MIB  # of output; progress is published after each job


@compiled(nogil=True)
def launch_lease(call_table: int, block_count: int, block_threads: int, control: int) -> int:
    """Launch cooperatively, so that all blocks run at once, and count the lease. Ctrl-C cannot separate the two."""
    status = launch_kernel(call_table, LAUNCH_COOPERATIVE_KERNEL, block_count, block_threads, 0)
    if not status:
        store_release(control, LEASE_QUEUED, load_acquire(control, LEASE_QUEUED) + 1)
    return status


class ResidentBackend(CudaBackend):
    """The launch thread queues each lease behind the running one, and parks the kernel by ceasing to do so.

    No wake-up can be lost: a thread that waits for a result sees that no lease is queued, and calls
    `process_pending`.
    """

    name = "gpu"
    kernel = build.RESIDENT_KERNEL

    def __init__(self, ring: Ring, options: Options) -> None:
        super().__init__(ring, options)
        timing = WATCHDOG_TIMING if self._gpu.has_watchdog else DEFAULT_TIMING
        self.lease_seconds = timing.lease_seconds if options.lease is None else options.lease
        self.pause_seconds = timing.pause_seconds if options.pause is None else options.pause
        self._launcher.arguments[build.ARG_LEASE_NS] = self.lease_seconds * 1e9
        self._launch_lease = compile_entry_point(launch_lease, *[types.int64] * 4)
        self._publish_bank = compile_entry_point(publish_bank, types.int64, types.int64)
        self._parks_when_idle = options.idle == "park"
        self._pause_start_time: float | None = 0.0
        self._has_bank = False
        self._position_at_park_request = -1
        self._parked_position = -1  # while the head stays here, the launch thread queues no lease
        self._is_closing = False
        self._launch_lock = threading.Lock()
        self._locking_threads: set[threading.Thread] = set()  # those that may hold `_launch_lock`
        # Released to wake the launch thread. An Event would deadlock if a signal handler closed us inside `set`.
        self._wake_signal = threading.Lock()
        self._wake_signal.acquire()
        self._launch_thread = threading.Thread(
            target=self._run_launch_loop, name="persist-leases", daemon=True
        )
        self._launch_thread.start()

    @override
    def _require_device_support(self) -> None:
        if not self._gpu.get_attribute("COOPERATIVE_LAUNCH"):
            message = f"{self.device} does not support cooperative launches"
            raise BackendError(message, reason=BackendFailure.NO_COOPERATIVE_LAUNCH)

    @override
    def _initialize_arguments(self) -> None:
        job_queue = np.zeros(layout.JOB_QUEUE_WORDS, np.int64)
        job_queue[layout.DISPATCHED_POSITION] = self._ring.head_position
        job_queue_address = self._gpu.allocate(job_queue.nbytes)
        self._gpu.upload(job_queue_address, job_queue)
        arguments = self._launcher.arguments
        arguments[build.ARG_JOB_QUEUE] = job_queue_address
        arguments[build.ARG_MAX_LEADER_ELEMENTS] = self._max_single_block_elements
        arguments[build.ARG_MAX_JOB_ELEMENTS] = MAX_JOB_BYTES // self._ring.slots.itemsize

    @property
    @override
    def launch_count(self) -> int:
        return self._ring.read_word(LEASE_QUEUED)

    @property
    @override
    def is_parked(self) -> bool:
        return self._ring.read_word(LEASE_ENDED) >= self.launch_count

    @override
    def activate_bank(self, bank: Bank) -> None:
        descriptor = layout.pack_bank(self._bank_addresses[bank], bank.matrix_count)
        self._publish_bank(self._ring.control, descriptor)
        self._has_bank = True

    @override
    def process_pending(self) -> None:
        if self.is_parked:
            self._parked_position = -1
            self._call_with_lock(self._enqueue_launches)
            self._wake_launch_thread()

    @override
    def park_early(self, even_if_active: bool) -> None:
        if self.is_parked or not self._parks_when_idle:
            return
        position = self._ring.head_position
        is_idle = position == self._position_at_park_request
        self._position_at_park_request = position
        if (is_idle or even_if_active) and position != self._parked_position:
            self._parked_position = position
            self._call_with_lock(lambda: self._ring.write_word(STOP_LEASE, self.launch_count))

    @override
    def check_health(self) -> None:
        if self._failure is not None:
            raise self._failure

    @override
    def close(self) -> None:
        if os.getpid() != self._owner_pid:
            return
        self._is_closing = True
        self._wake_launch_thread()
        # A garbage collection or a signal handler can call this on those threads, where a join would deadlock.
        if threading.current_thread() not in (self._launch_thread, *self._locking_threads):
            self._launch_thread.join()

    @override
    def _make_new_memory_visible(self) -> None:
        self._call_with_lock(self._replace_leases)
        while self._ring.read_word(LEASE_ENDED) < self._ring.read_word(STOP_LEASE):
            self.check_health()
            time.sleep(0.00005)
        self.check_health()  # a failure also sets `_is_closing`
        if self._is_closing:  # by a signal handler that could not join the thread that now frees the memory
            raise Closed(CLOSED_MESSAGE)

    @override
    def _is_kernel_running(self) -> bool:
        return self._ring.read_word(LEASE_STARTED) > self._ring.read_word(LEASE_ENDED)

    def _wake_launch_thread(self) -> None:
        with contextlib.suppress(RuntimeError):  # already released
            self._wake_signal.release()

    def _call_with_lock(self, action: Callable[[], None]) -> None:
        try:
            self._locking_threads.add(threading.current_thread())
            with self._launch_lock:
                action()
        finally:
            self._locking_threads.discard(threading.current_thread())

    def _replace_leases(self) -> None:
        if not self.is_parked:
            self._ring.write_word(STOP_LEASE, self.launch_count)
            self._enqueue_launches()
            # The thread may have seen the last lease end in the meantime, and would not monitor the new ones.
            self._wake_launch_thread()

    def _enqueue_lease(self) -> None:
        if self._has_bank and not self._is_closing:
            self._launcher.arguments[build.ARG_LEASE_NUMBER] = self.launch_count + 1
            block_count = self._worker_count + 1
            require_launched(
                self._launch_lease(
                    self._launcher.call_table_address,
                    block_count,
                    self.kernel.block_threads,
                    self._ring.control,
                )
            )

    def _enqueue_launches(self) -> None:
        """Keep LEASE_QUEUE_DEPTH leases queued; or, with pauses, one at a time."""
        if not self.pause_seconds:
            retired_count = max(self._ring.read_word(LEASE_ENDED), self._ring.read_word(STOP_LEASE))
            for _ in range(self.launch_count - retired_count, LEASE_QUEUE_DEPTH):
                self._enqueue_lease()
        elif self.is_parked:
            if self._pause_start_time is None:
                self._pause_start_time = time.monotonic()
            elif time.monotonic() - self._pause_start_time >= self.pause_seconds:
                self._enqueue_lease()
                self._pause_start_time = None

    def _run_launch_loop(self) -> None:
        last_position = self._ring.head_position
        last_work_time = time.monotonic()
        was_woken = False
        period_seconds = min(self.lease_seconds / 2, self.pause_seconds or 1)
        while not self._is_closing and self._failure is None:
            if self._ring.head_position != last_position or was_woken:
                last_position = self._ring.head_position
                last_work_time = time.monotonic()
            should_run = not self._parks_when_idle or time.monotonic() - last_work_time < PARK_SECONDS
            should_run = should_run and last_position != self._parked_position
            self._detect_failure()
            try:
                if should_run and self._failure is None:
                    self._call_with_lock(self._enqueue_launches)
            except BackendError as error:
                self._failure = error
            if not self._is_closing and self._failure is None:
                timeout_seconds = -1 if self.is_parked and not should_run else period_seconds
                was_woken = self._wake_signal.acquire(timeout=timeout_seconds)
        with self._launch_lock:
            self._is_closing = True
            self._ring.write_word(STOP_LEASE, self.launch_count)
        self._release_gpu()
