"""A ring, a backend and the active bank: what both the engine and the service compute with."""

import contextlib
import dataclasses
import time
import weakref
from typing import Any

import numpy as np
from numba import types
from numpy.typing import ArrayLike, DTypeLike

from persist.array_types import Array
from persist.compute import backends, calibration, cpu_jobs, layout
from persist.compute.backends.base import Backend
from persist.compute.bank import Bank
from persist.compute.layout import MAX_CPU_ROWS, SUBMITTED_COUNT
from persist.compute.ring import RING_FULL, YIELDS_WITHOUT_GIL, Ring
from persist.compute.thread_pool import ThreadPool, compile_task
from persist.data.particles import parse_stream_dtype
from persist.errors import BackendError, Closed, InputError
from persist.jit.compiler import compile_entry_point, get_array_type
from persist.limits import BUFFER_SLOTS, MAX_POSITION
from persist.options import Options
from persist.validation import require_between

SPINS_BEFORE_SLEEP = 20
CALIBRATION_REPEATS = 9


class Projector:
    """Has `buffers` output buffers, which other processes can map if `shared`. Positions start at `position`."""

    def __init__(
        self,
        matrices: ArrayLike,
        dtype: DTypeLike,
        options: Options,
        *,
        buffers: int = 2,
        position: int = 0,
        shared: bool = False,
    ) -> None:
        require_between("position", position, 0, MAX_POSITION, int)
        self.dtype = parse_stream_dtype(dtype)
        self.is_inherited = False
        self.pending_bank: Bank | None = None
        self._max_cpu_bytes: int | None = (
            None  # for "hybrid": the most memory that a job for the CPU may touch
        )
        rows_type = get_array_type(self.dtype, 3)
        self._copy_array = compile_entry_point(cpu_jobs.copy_array, types.int64, rows_type, rows_type)
        bank = Bank(matrices, self.dtype)

        def create_ring() -> Ring:
            return Ring(self.dtype, max(options.buffer_bytes, bank.row_bytes), buffers, position, shared)

        try:
            self._start(create_ring(), bank, options)
        except BackendError as error:
            if options.backend != "auto":
                raise
            # The upload or the first launch failed. A stuck kernel could still write to that ring, so replace it.
            self._start(create_ring(), bank, dataclasses.replace(options, backend="cpu"))
            self._selection_reason = str(error)

    def _start(self, ring: Ring, bank: Bank, options: Options) -> None:
        """Start a backend on `ring` and project one particle, or release everything and raise."""
        self.ring = ring
        with contextlib.ExitStack() as on_failure:
            if ring.output_file is not None:
                on_failure.callback(ring.output_file.close)
            self.thread_pool = ThreadPool(options.threads)
            on_failure.callback(self.thread_pool.close)
            ring.write_word(layout.THREAD_POOL_ADDRESS, self.thread_pool.address)
            ring.write_word(layout.PROJECTION_TASK_ADDRESS, compile_task(cpu_jobs.run_projection_task))
            ring.write_word(layout.COPY_TASK_ADDRESS, compile_task(cpu_jobs.run_copy_task))
            self.backend, self._selection_reason = backends.start_backend(ring, self.thread_pool, options)
            self.close = weakref.finalize(self, _shut_down, self.backend, self.thread_pool)
            on_failure.callback(self.close)
            self.backend_name = "hybrid" if options.backend == "hybrid" else self.backend.name
            self.backend.prepare_bank(bank)
            self.activate_bank(bank)
            self.project(np.ones((1, 3), self.dtype))  # a kernel that cannot run fails here
            if options.backend == "hybrid":
                self._max_cpu_bytes = (self._measure_max_cpu_rows() + cpu_jobs.BANK_ROWS) * bank.row_bytes
                self._update_max_cpu_rows(bank)
            ring.write_word(SUBMITTED_COUNT, 0)
            on_failure.pop_all()

    @property
    def bank(self) -> Bank:
        return self.ring.bank

    def prepare_bank(self, matrices: ArrayLike) -> Bank:
        """Validate a bank and copy it to where the backend reads it. Another thread may call this."""
        self.require_open()
        bank = Bank(matrices, self.dtype)
        if bank.row_bytes > self.ring.buffer_bytes:
            raise InputError(
                f"{bank.matrix_count:,} matrices need a buffer_bytes of at least {bank.row_bytes:,}"
            )
        self.backend.prepare_bank(bank)
        return bank

    def activate_bank(self, bank: Bank) -> None:
        """Drain the ring, and project with a prepared bank from then on.

        If this is interrupted, `pending_bank` stays set, and the caller must repeat it before submitting more.
        """
        self.wait_for_position(self.ring.head_position)
        self.pending_bank = bank
        self.backend.activate_bank(bank)
        self._update_max_cpu_rows(bank)
        self.ring.activate_bank(bank)
        self.pending_bank = None

    def project(self, particles: Array) -> Array:
        """Project 1 to `ring.buffer_rows` particles to the start of buffer 0, which must have no reader."""
        rows, position = self.submit_to_buffer(particles, 0)
        self.wait_for_position(position)
        return rows

    def submit_to_buffer(self, particles: Array, buffer_index: int) -> tuple[Array, int]:
        """Start projecting to the start of one buffer, leaving the others unchanged.

        Returns the rows, and the position that the caller must wait for before it reads them or submits again.
        """
        ring = self.ring
        first_slot = buffer_index * BUFFER_SLOTS
        while (position := ring.submit_to_buffer(ring.control, particles, first_slot)) == RING_FULL:
            self.wait_for_position(ring.head_position)
        return ring.buffers[buffer_index][: len(particles)], position

    def wait_for_position(self, position: int) -> None:
        """Wait until every particle before `position` is projected. The backend's health check is the timeout."""
        ring = self.ring
        spin_count = 0
        while not ring.spin_until_projected(ring.control, position, YIELDS_WITHOUT_GIL):
            self.check_health()
            self.backend.process_pending()
            spin_count += 1
            if spin_count > SPINS_BEFORE_SLEEP:
                time.sleep(0.0005)

    def copy_rows(self, target: Array, source: Array) -> None:
        """Copy between contiguous (N, M, 3) arrays of this dtype, with the thread pool."""
        self._copy_array(self.ring.control, target, source)

    def invalidate_after_fork(self) -> None:
        """In a forked child: reject all work, and leave the cleanup to the parent."""
        self.close.detach()
        self.is_inherited = True

    def require_open(self) -> None:
        if self.is_inherited:
            raise Closed("a forked process cannot use its parent's engine; make an engine in each process")
        if not self.close.alive:
            raise Closed("the engine is closed")

    def check_health(self) -> None:
        self.require_open()
        self.backend.check_health()

    def get_stats(self) -> dict[str, Any]:
        if self.is_inherited:
            self.require_open()
        return {
            "particles": self.ring.read_word(SUBMITTED_COUNT),
            "launches": self.backend.launch_count,
            "backend": self.backend_name,
            "reason": self._selection_reason,
            "device": self.backend.device,
            "parked": self.backend.is_parked,
            "cpu_particles": self.ring.read_word(MAX_CPU_ROWS) if self.backend_name == "hybrid" else None,
            "dtype": self.dtype.name,
            "matrices": self.bank.matrix_count,
            "bank_version": self.bank.version,
        }

    def _update_max_cpu_rows(self, bank: Bank) -> None:
        if self._max_cpu_bytes is not None:
            self.ring.write_word(
                MAX_CPU_ROWS, max(self._max_cpu_bytes // bank.row_bytes - cpu_jobs.BANK_ROWS, 0)
            )

    def _measure_max_cpu_rows(self) -> int:
        """Return the CPU's batch size limit that minimizes the worst slowdown over all batch sizes."""
        max_count = self.ring.buffer_rows
        particles = np.random.default_rng(0).random((max_count, 3)).astype(self.dtype)
        counts = sorted({round(count) for count in np.geomspace(1, max_count, 2 * max_count.bit_length())})

        def measure_seconds(count: int, max_cpu_rows: int) -> float:
            self.ring.write_word(MAX_CPU_ROWS, max_cpu_rows)
            durations = []
            for _ in range(CALIBRATION_REPEATS):
                start_time = time.perf_counter()
                self.project(particles[:count])
                durations.append(time.perf_counter() - start_time)
            return min(durations)

        cpu_seconds = [measure_seconds(count, count) for count in counts]
        gpu_seconds = [measure_seconds(count, 0) for count in counts]
        return calibration.choose_threshold(counts, cpu_seconds, gpu_seconds)


def _shut_down(backend: Backend, thread_pool: ThreadPool) -> None:
    backend.close()
    thread_pool.close()
