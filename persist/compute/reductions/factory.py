"""Creates reducers on a projector's backend. A new kind of reduction is one entry in REDUCER_TYPES."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numba import types

from persist.array_types import Array
from persist.compute import calibration
from persist.compute.bank import Bank
from persist.compute.kernels.cpu_lanes import BANK_READ_PARTICLES
from persist.compute.layout import THREAD_POOL_ADDRESS
from persist.compute.projector import Projector
from persist.compute.reductions import small_jobs
from persist.compute.reductions.gate import GateReducer
from persist.compute.reductions.histogram import HistogramReducer
from persist.compute.reductions.nearest import NearestReducer
from persist.compute.reductions.reducer import UNLIMITED, Allocator, Processors, Reducer
from persist.compute.ring import YIELDS_WITHOUT_GIL
from persist.compute.thread_pool import ThreadPool
from persist.errors import BackendError, InputError
from persist.jit.compiler import compile_entry_point
from persist.options import Options
from persist.reductions import Gate, Histogram, Nearest, Reduction

if TYPE_CHECKING:
    from persist.compute.reductions.device import ReductionDevice

REDUCER_TYPES: dict[type[Reduction], Callable[[Any, Array, Processors], Reducer]] = {
    Nearest: NearestReducer,
    Gate: GateReducer,
    Histogram: HistogramReducer,
}

CALIBRATION_MATRICES = 1024
CALIBRATION_COUNTS = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 1024, 2048)
CALIBRATION_REPEATS = 15


def require_reduction(reduction: object) -> None:
    if type(reduction) not in REDUCER_TYPES:
        names = ", ".join(kind.__name__ for kind in REDUCER_TYPES)
        raise InputError(f"reduction must be one of {names} from persist.reductions, not {reduction!r:.80}")


class ReducerFactory:
    """With `shares_with_cpu`, each job goes to the faster processor, and the CPU takes what the GPU cannot."""

    def __init__(
        self, projector: Projector, options: Options, shares_with_cpu: bool, allocate: Allocator = np.empty
    ) -> None:
        self._projector = projector
        self._options = options
        self._shares_with_cpu = shares_with_cpu
        self._allocate = allocate
        self._processors: Processors | None = None
        self._creation_lock = threading.Lock()
        self._resources = contextlib.ExitStack()
        self.close = weakref.finalize(self, self._resources.close)

    @property
    def device(self) -> "ReductionDevice | None":
        return self._processors.device if self._processors else None

    def create_reducer(self, reduction: Reduction, bank: Bank) -> Reducer:
        """This can compile for seconds, so another thread may call it while earlier reducers work."""
        require_reduction(reduction)
        reduction.require_matrix_count(bank.matrix_count)
        matrices = bank.get_matrices(np.arange(bank.matrix_count, dtype=np.uint32))
        with self._creation_lock:
            self._projector.require_open()
            self._processors = self._processors or self._start_processors()
            return REDUCER_TYPES[type(reduction)](reduction, matrices, self._processors)

    def check_health(self) -> None:
        if self.device:
            self.device.check_health()

    def add_to_stats(self, stats: dict[str, Any]) -> dict[str, Any]:
        """Return a projector's statistics with the reduction kernels included."""
        if device := self.device:
            return stats | {
                "launches": stats["launches"] + device.count_launches(),
                "parked": stats["parked"] and device.is_parked,
            }
        return stats

    def _start_processors(self) -> Processors:
        on_cpu = Processors(self._projector.ring.control, None, UNLIMITED, True, self._allocate)
        if self._projector.backend.name == "cpu":
            return on_cpu
        from persist.compute.reductions.device import ReductionDevice

        try:
            device = ReductionDevice(self._projector.dtype, self._options, self._projector.backend)
        except BackendError:
            if self._options.backend == "auto":
                return on_cpu
            raise
        self._resources.callback(device.close)
        if not self._shares_with_cpu:
            return on_cpu._replace(device=device, max_cpu_pairs=0, may_use_cpu=False)
        max_cpu_pairs = calibration.load_or_measure(
            "reductions",
            lambda: self._measure_max_cpu_pairs(device),
            gpu=device.device,
            blocks=device.resident_block_count,
            threads=self._projector.thread_pool.thread_count,
            dtype=self._projector.dtype.name,
        )
        return on_cpu._replace(device=device, max_cpu_pairs=max_cpu_pairs)

    def _measure_max_cpu_pairs(self, device: "ReductionDevice") -> int:
        """The projector's thread pool may be in use on another thread, so this has its own."""
        random = np.random.default_rng(0)
        matrices = random.normal(size=(CALIBRATION_MATRICES, 3, 3)).astype(self._projector.dtype)
        rows = random.normal(size=(max(CALIBRATION_COUNTS), 3)).astype(self._projector.dtype)
        output = np.empty((len(rows), 2))
        rows_address = rows.ctypes.data
        output_address = output.ctypes.data
        try_reduce = compile_entry_point(small_jobs.try_reduce, *[types.int64] * 6)

        def measure_seconds(reducer: NearestReducer, count: int) -> float:
            durations = []
            for _ in range(CALIBRATION_REPEATS):
                start_time = time.perf_counter()
                arguments = rows_address, count, output_address, output.nbytes, YIELDS_WITHOUT_GIL
                if try_reduce(reducer.plan.address, *arguments) < 0:
                    reducer.reduce(rows[:count])
                durations.append(time.perf_counter() - start_time)
            return float(np.median(durations))

        with contextlib.closing(ThreadPool(self._options.threads)) as pool:
            control = self._projector.ring.words.copy()
            control[THREAD_POOL_ADDRESS] = pool.address
            seconds = []
            for processors in (
                Processors(control.ctypes.data, None, UNLIMITED, True, np.empty),
                Processors(control.ctypes.data, device, 0, False, np.empty),
            ):
                with contextlib.closing(NearestReducer(Nearest(), matrices, processors)) as reducer:
                    seconds.append([measure_seconds(reducer, count) for count in CALIBRATION_COUNTS])
        max_count = calibration.choose_threshold(CALIBRATION_COUNTS, *seconds)
        return (max_count + BANK_READ_PARTICLES) * CALIBRATION_MATRICES
