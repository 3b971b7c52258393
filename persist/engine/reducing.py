"""An engine's reduction: the compiled path for small calls, and the checked one for everything else."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numba import types
from numpy.typing import ArrayLike

from persist.array_types import Array
from persist.compute import conversion
from persist.compute.bank import Bank
from persist.compute.conversion import CompiledConverter
from persist.compute.kernels import cpu_gate
from persist.compute.kernels.cpu_lanes import get_words
from persist.compute.projector import Projector
from persist.compute.reductions import layout, small_jobs
from persist.compute.reductions.factory import ReducerFactory
from persist.compute.reductions.histogram import HistogramReducer
from persist.compute.reductions.reducer import UNLIMITED, Allocator, Reducer
from persist.data.particles import ParticleConverter, as_batch, get_times
from persist.engine import fast_path
from persist.errors import InputError
from persist.jit import cpython_abi, numpy_abi
from persist.jit.compiler import compile_entry_point, compiled
from persist.jit.intrinsics import exchange_word, load_acquire, store_release
from persist.options import Options
from persist.reductions import HistogramResult, HistogramWindow, Reduction, ReductionResult

# The words that the compiled path reads. PLAN is zero while that path is disabled.
PLAN, DESCRIPTOR, ENGINE_STATE, CREATE_RESULT, FINISH_HISTOGRAM, WORD_COUNT = range(6)
NO_RESULT = -1


@compiled(inline=True)
def _get_field_address(record: int, index: int) -> int:
    """Return the address of the data of an array in a named tuple."""
    return numpy_abi.get_data_address(load_acquire(record, cpython_abi.TUPLE_ITEMS + index))


@compiled(inline=True)
def _call_back(state: int, index: int) -> int:
    return cpython_abi.vectorcall(load_acquire(state, index), 0, 0, 0)


@compiled(inline=True)
def _reduce_small(state: int, array: int) -> int:
    """Return a new reference to the result, zero with an exception set, or NO_RESULT if nothing was counted."""
    plan = load_acquire(state, PLAN)
    descriptor = load_acquire(state, DESCRIPTOR)
    shape = conversion.inspect_array(descriptor, array) if plan else conversion.UNSUPPORTED
    count = max(shape, 1)
    if shape == conversion.UNSUPPORTED or count > small_jobs.get_max_count(plan):
        return NO_RESULT
    words = get_words(plan)
    particles = words[layout.PARTICLE_BUFFER_ADDRESS]
    if not (
        conversion.convert_particles(descriptor, particles, count)
        and small_jobs.begin_job(plan, particles, count)
    ):
        return NO_RESULT
    # Nearest's arrays are allocated while the GPU works. The others depend on its results.
    result = _call_back(state, CREATE_RESULT) if words[layout.KIND] == layout.NEAREST else NO_RESULT
    if result and not small_jobs.wait_for_job(plan, fast_path.YIELDS_WITH_GIL):
        if result != NO_RESULT:
            cpython_abi.decref(result)
        return _call_back(state, FINISH_HISTOGRAM) if words[layout.KIND] == layout.HISTOGRAM else NO_RESULT
    if words[layout.KIND] == layout.HISTOGRAM:
        small_jobs.finish_histogram(plan)
        return _call_back(state, CREATE_RESULT)
    if words[layout.KIND] == layout.GATE:
        hit_count = small_jobs.finish_gate(plan, particles, count)
        result = _call_back(state, CREATE_RESULT)
        if result and hit_count:
            arrays = (
                _get_field_address(result, 0),
                _get_field_address(result, 1),
                _get_field_address(result, 2),
            )
            cpu_gate.emit_hits(plan, particles, count, hit_count, 0, *arrays)
    elif result:
        small_jobs.finish_nearest(
            plan, particles, count, _get_field_address(result, 1), _get_field_address(result, 0)
        )
    if result:
        small_jobs.advance_position(plan, count)
    return result


@compiled()
def try_reduce_small(state: int, array: int) -> Any:
    """Return the result for the array with this id, or None to leave the call to Python."""
    engine_state = load_acquire(state, ENGINE_STATE)
    if exchange_word(engine_state, fast_path.IS_BUSY, 1):
        return None
    result = _reduce_small(state, array)
    store_release(engine_state, fast_path.IS_BUSY, 0)
    return None if result == NO_RESULT else cpython_abi.as_result(result)


@compiled(nogil=True)
def _convert_into(descriptor: int, array: int, target_address: int) -> int | None:
    shape = conversion.inspect_array(descriptor, array)
    if shape == conversion.UNSUPPORTED or not conversion.convert_particles(
        descriptor, target_address, max(shape, 1)
    ):
        return None
    return shape


class EngineReduction:
    """The caller of every method but `try_reduce` holds the engine's busy flag."""

    def __init__(
        self,
        reduction: Reduction,
        projector: Projector,
        options: Options,
        converter: ParticleConverter,
        engine_state: Array,
        allocate: Allocator,
    ) -> None:
        self.factory = ReducerFactory(projector, options, options.backend in ("auto", "hybrid"), allocate)
        self._reduction = reduction
        self._converter = converter
        self._compiled_converter = CompiledConverter(converter, projector.ring.control)
        self._allocate = allocate
        self._convert_into = compile_entry_point(_convert_into, *[types.int64] * 3)
        self._state = np.zeros(WORD_COUNT, np.int64)
        self._state[DESCRIPTOR] = self._compiled_converter.descriptor
        self._state[ENGINE_STATE] = engine_state.ctypes.data
        self._engine_state = engine_state
        self._has_fast_path = fast_path.is_enabled()
        self._closed_windows: list[HistogramWindow] = []  # by a bank swap, for the next result
        self.try_reduce: Callable[[int], ReductionResult | None] = partial(
            compile_entry_point(try_reduce_small, types.int64, types.int64), self._state.ctypes.data
        )
        self._prepared: tuple[Bank, Reducer] | None = None
        try:
            self._activate(self.factory.create_reducer(reduction, projector.bank))
        except BaseException:
            self.factory.close()
            raise

    def _activate(self, reducer: Reducer) -> None:
        no_rows = reducer.plan.particle_buffer[:0]
        # The compiled path holds only the ids of these.
        self._callbacks = reducer.create_small_result, lambda: reducer.reduce(no_rows)[1]
        self._state[[CREATE_RESULT, FINISH_HISTOGRAM]] = [id(callback) for callback in self._callbacks]
        self._reducer = reducer

    def disable_fast_path(self) -> None:
        self._state[PLAN] = 0

    def close(self) -> None:
        self.disable_fast_path()
        self.factory.close()

    def prepare_bank(self, bank: Bank) -> None:
        self.disable_fast_path()
        self._prepared = bank, self.factory.create_reducer(self._reduction, bank)

    def activate_bank(self, bank: Bank) -> None:
        """Switch to the prepared reducer if it is for `bank`. After an interruption, this is called again."""
        if self._prepared is None or self._prepared[0] is not bank or self._prepared[1] is self._reducer:
            return
        self._compiled_converter.clear_dtype()  # it was accepted for the previous bank's time unit
        previous = self._reducer
        reducer = self._prepared[1]
        if window := previous.close_window():
            self._closed_windows.append(window)
        reducer.position = previous.position
        self._activate(reducer)
        previous.close()

    def reduce(
        self, particles: ArrayLike, weights: ArrayLike | None, max_result_bytes: int = UNLIMITED
    ) -> tuple[int, ReductionResult]:
        self.disable_fast_path()
        batch, _ = as_batch(particles)
        reducer = self._reducer
        result: ReductionResult
        if isinstance(reducer, HistogramReducer):
            count, result = reducer.reduce_batch(
                batch, self._converter, self._convert, weights, max_result_bytes
            )
            result = HistogramResult(
                result.best_index, result.best_score, self._closed_windows + result.windows
            )
            self._closed_windows = []
        elif weights is not None:
            raise InputError(
                f"weights are for a Histogram, but the reduction is {type(self._reduction).__name__}"
            )
        else:
            count, result = reducer.reduce(self._convert(batch), max_result_bytes)
        if self._has_fast_path and self.factory.close.alive and len(batch) and self._has_exact_times(batch):
            self._compiled_converter.cache_dtype(batch.dtype)
            self._state[PLAN] = reducer.plan.address
        return count, result

    def close_window(self) -> HistogramWindow | None:
        """A window that a bank swap closed comes first, so that none is lost."""
        reducer = self._get_histogram_reducer("close_window")
        return self._closed_windows.pop(0) if self._closed_windows else reducer.close_window()

    def get_counts(self, matrix_indices: ArrayLike | None) -> Array:
        return self._get_histogram_reducer("get_counts").get_counts(matrix_indices)

    def _get_histogram_reducer(self, method_name: str) -> HistogramReducer:
        if not isinstance(self._reducer, HistogramReducer):
            raise InputError(
                f"{method_name}() is for a Histogram, but the reduction is {type(self._reduction).__name__}"
            )
        return self._reducer

    def _has_exact_times(self, batch: Array) -> bool:
        """Whether the compiled path, which sees converted times, would find the same windows and origins."""
        if not self._reducer.plan.words[layout.USES_TIME]:
            return True
        time_dtype = get_times(batch).dtype
        is_rounded = time_dtype.kind == "f" and time_dtype.itemsize > self._converter.dtype.itemsize
        return not (is_rounded or self._converter.subtracts_t0)

    def _convert(self, batch: Array) -> Array:
        """Return contiguous rows of the engine's dtype."""
        converter = self._converter
        is_ready = batch.dtype == converter.dtype and not converter.subtracts_t0 and batch.flags.c_contiguous
        if is_ready and batch.flags.aligned:
            return batch
        rows = self._allocate((len(batch), 3), converter.dtype)
        if len(batch) and self._has_fast_path:
            self._compiled_converter.call(self._convert_into, batch, rows.ctypes.data)
        else:
            rows[:] = converter.convert_batch(batch)
        return rows
