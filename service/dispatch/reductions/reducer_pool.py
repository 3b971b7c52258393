"""`ReducerPool`: creates reducers on a worker thread, within one memory budget for all consumers."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from numba import types

from persist.compute.bank import Bank
from persist.compute.projector import Projector
from persist.compute.reductions import small_jobs
from persist.compute.reductions.factory import ReducerFactory
from persist.compute.reductions.reducer import Reducer
from persist.errors import Error, InputError
from persist.jit.compiler import get_function_address
from persist.limits import MAX_WINDOW_BYTES, MIB
from persist.options import Options
from persist.protocol.reductions import count_window_bytes
from persist.reductions import Gate, Histogram, Reduction
from persist.service.dispatch.tables import DispatchState
from persist.system.memory import get_available_memory

REDUCER_OVERHEAD_BYTES = MIB
COEFFICIENTS_PER_MATRIX = 12
WINDOW_COPIES = 3  # of a closed window: the reducer's, the payload, and the transport's
GATE_SCRATCH_BYTES = 8 * MIB


def estimate_reducer_bytes(reduction: Reduction, bank: Bank) -> int:
    size_bytes = REDUCER_OVERHEAD_BYTES + COEFFICIENTS_PER_MATRIX * bank.matrix_count * bank.dtype.itemsize
    if isinstance(reduction, Gate):
        size_bytes += GATE_SCRATCH_BYTES
    if isinstance(reduction, Histogram):
        size_bytes += 4 * bank.matrix_count * math.prod(reduction.bins)
        size_bytes += WINDOW_COPIES * count_window_bytes(reduction, bank.matrix_count)
    return size_bytes


class PendingReducer:
    """A reducer's share of the budget, and the reducer itself once the worker has created it."""

    def __init__(self, future: Future[Reducer], size_bytes: int, bank: Bank) -> None:
        self.future = future
        self.size_bytes = size_bytes
        self.bank = bank

    def poll(self) -> Reducer | None:
        """Raises InputError if the reducer could not be created."""
        if not self.future.done():
            return None
        try:
            return self.future.result()
        except (Error, MemoryError) as error:
            raise InputError(str(error) or "the service has no memory for this reduction") from None


class ReducerPool:
    """`wake_loop` is called from the worker's thread whenever a reducer is ready.

    Linux grants memory that it does not have, and a histogram touches its pages only later. So all reducers
    together are limited to `max_bytes`: half of what was available when the service started.
    """

    def __init__(
        self, projector: Projector, options: Options, state: DispatchState, wake_loop: Callable[[], None]
    ) -> None:
        self.max_bytes = get_available_memory() // 2
        self.used_bytes = 0
        self._factory = ReducerFactory(projector, options, shares_with_cpu=options.backend == "hybrid")
        self._state = state
        self._wake_loop = wake_loop
        self._worker = ThreadPoolExecutor(1, "persist-reducers")
        self._abandoned: list[PendingReducer] = []

    def require_capacity(self, reduction: Reduction, bank: Bank, freed_bytes: int = 0) -> int:
        """Returns the size of one more reducer, or raises InputError if that does not fit."""
        hint = "use fewer bins or matrices"
        if isinstance(reduction, Histogram):
            window_bytes = count_window_bytes(reduction, bank.matrix_count)
            if window_bytes > MAX_WINDOW_BYTES:
                raise InputError(
                    f"each window would take {window_bytes // MIB:,} MiB, but a service sends at most "
                    f"{MAX_WINDOW_BYTES // MIB:,} MiB; omit return_counts, or {hint}"
                )
        size_bytes = estimate_reducer_bytes(reduction, bank)
        free_bytes = self.max_bytes - self.used_bytes + freed_bytes
        if size_bytes > free_bytes:
            raise InputError(
                f"the reduction needs {size_bytes // MIB:,} MiB (a histogram, that much for each open stream), "
                f"but only {free_bytes // MIB:,} of the service's {self.max_bytes // MIB:,} MiB of memory for "
                f"reductions are free; {hint}, or close another consumer"
            )
        return size_bytes

    def request_reducer(self, reduction: Reduction, bank: Bank) -> PendingReducer:
        size_bytes = self.require_capacity(reduction, bank)
        future = self._worker.submit(self._create_reducer, reduction, bank)
        future.add_done_callback(lambda _: self._wake_loop())
        self.used_bytes += size_bytes
        return PendingReducer(future, size_bytes, bank)

    def release(self, pending: PendingReducer) -> None:
        future = pending.future
        if not (future.done() or future.cancel()):
            self._abandoned.append(pending)
            return
        self.used_bytes -= pending.size_bytes
        if not future.cancelled() and future.exception() is None:
            future.result().close()

    def tick(self) -> None:
        self._factory.check_health()
        abandoned = self._abandoned
        self._abandoned = []
        for pending in abandoned:
            self.release(pending)

    def add_to_stats(self, stats: dict[str, Any]) -> dict[str, Any]:
        return self._factory.add_to_stats(stats)

    def wait_until_idle(self) -> None:
        """Returns once every requested reducer is ready."""
        self._worker.submit(int).result()

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)
        self._factory.close()

    def _create_reducer(self, reduction: Reduction, bank: Bank) -> Reducer:
        """Compiling here, and not at the start, costs a service without reductions nothing."""
        self._state.try_reduce_address = get_function_address(small_jobs.try_reduce, *[types.int64] * 6)
        return self._factory.create_reducer(reduction, bank)
