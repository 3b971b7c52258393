"""`persist.Engine`: project particles in this process."""

import dataclasses
import math
import os
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self, cast, overload

import numpy as np
from numba import types
from numpy import ndarray
from numpy.typing import ArrayLike, DTypeLike

from persist.array_types import Array
from persist.compute.backends.cpu import MAX_IMMEDIATE_BYTES
from persist.compute.bank import Bank
from persist.compute.conversion import CompiledConverter
from persist.compute.cuda_arrays import is_cuda_array
from persist.compute.cuda_particles import download_particles, import_cuda_particles
from persist.compute.layout import MAX_CPU_ROWS, SUBMITTED_COUNT, USE_NONTEMPORAL_STORES
from persist.compute.projector import Projector
from persist.data.matrices import get_bank_time_unit
from persist.data.particles import ParticleConverter, TimeOrigin
from persist.data.tables import is_table
from persist.data.time_units import require_matching_units
from persist.engine import fast_path, routing
from persist.engine.fast_path import MAX_COPY_ROWS, MAX_VIEW_ROWS
from persist.engine.forking import inherit_output_on_fork
from persist.engine.outputs import compute_result_shape, validate_host_output
from persist.engine.pipeline import BlockQueue, Pipeline, copy_if_aliased
from persist.engine.reentrancy import ReentrancyGuard, StreamState
from persist.engine.result_pool import ResultPool
from persist.errors import InputError
from persist.jit.compiler import compile_entry_point
from persist.jit.cpython_abi import compiled_method
from persist.limits import BUFFER_SLOTS, MIB
from persist.options import Options
from persist.reductions import HistogramWindow, Reduction
from persist.validation import require_between

if TYPE_CHECKING:
    from persist.engine.device_output import DeviceOutput
    from persist.engine.reducing import EngineReduction

MAX_RING_DEVICE_BYTES = 8 * MIB  # into device memory, a launch on the whole GPU writes more in less time
MAX_CPU_CHUNK_BYTES = 256 * MIB  # Ctrl-C is handled between chunks
MAX_CACHED_RESULT_BYTES = 160 * MIB  # a larger result would not stay in any cache
MIN_NONTEMPORAL_ROW_BYTES = 240  # shorter rows take longer to compute than to store
# A stream on the CPU splits a long batch into blocks that fit the threads' caches.
BLOCK_BYTES_PER_THREAD = MIB
MIN_BLOCK_BYTES = 4 * MIB
MIN_BLOCK_ROWS = 8  # with fewer, reading the bank dominates


class Engine:
    """Multiplies particles by a bank of M 3x3 matrices: `out[n, m] = bank[m] @ particles[n]`.

    `backend` is "gpu" (the resident kernel), "hybrid", "launch", "cpu", or "auto", which sends each call to
    the faster of the CPU and the resident kernel, if there is a usable GPU.
    `t0`, a number or "first", is subtracted from every time. With `idle="park"` the kernel leaves the
    GPU after a second without work; with "spin" it stays. It takes at most `max_sms` multiprocessors, for
    `lease` seconds at a time with `pause` seconds between. There are two output buffers of `buffer_bytes`, or of
    one particle's projections if that is more. `position` is where the ring's count of particles starts.
    `time_unit` declares the unit of the times, which must be the bank's if that has one.
    `reduction`, from `persist.reductions`, is what `reduce` computes.

    An engine takes one call at a time.
    """

    __slots__ = ("__dict__", "__weakref__", "_state_array")  # compiled code reads this as the first slot

    def __init__(
        self,
        bank: ArrayLike,
        backend: str = "auto",
        dtype: DTypeLike = "float64",
        *,
        t0: TimeOrigin = None,
        idle: Literal["park", "spin"] = "park",
        max_sms: int | None = None,
        lease: float | None = None,
        pause: float | None = None,
        buffer_bytes: int = Options.buffer_bytes,
        position: int = 0,
        time_unit: str | None = None,
        reduction: Reduction | None = None,
    ) -> None:
        options = Options(backend, idle, max_sms, lease, pause, buffer_bytes)
        self._converter = ParticleConverter(dtype, t0, time_unit)
        require_matching_units(time_unit, get_bank_time_unit(bank))
        self.dtype = self._converter.dtype
        self._max_sms = max_sms
        self._router: routing.Router | None = None
        if backend == "auto" and fast_path.is_enabled():
            self._router = routing.create_router(
                bank, self.dtype, options, partial(_open_engine, bank, dtype)
            )
        self._projector = Projector(bank, self.dtype, options, position=position)
        self._ring = self._projector.ring
        self._is_on_cpu = self._projector.backend.supports_direct_projection
        inherit_output_on_fork(self._ring.output, is_device_written=not self._is_on_cpu)
        if self._is_on_cpu:  # the GPU has failed to start
            self._router = None
        self._device_output: DeviceOutput | None = None
        self._has_fast_path = fast_path.is_enabled()
        self._compiled_converter = CompiledConverter(self._converter, self._ring.control)
        self._project_batch = compile_entry_point(fast_path.project_batch, *[types.int64] * 4)
        self._project_into = compile_entry_point(fast_path.project_into, *[types.int64] * 3)
        state_array = self._create_state()
        self._guard = ReentrancyGuard(self._projector, state_array)
        self._state = self._guard.state
        self._results = ResultPool()
        self._pipeline = Pipeline(self._projector, self._compiled_converter, self._results, self._guard)
        self.matrices = 0
        self._reduction: EngineReduction | None = None
        self._bank: Bank | None = None  # the bank for which the limits were computed; None during a swap
        self._finish_bank_swap()
        self._state_array = state_array
        _engines.add(self)
        if reduction is not None:
            self._start_reduction(reduction, options)

    def _start_reduction(self, reduction: Reduction, options: Options) -> None:
        from persist.engine.reducing import EngineReduction

        try:
            self._reduction = EngineReduction(
                reduction,
                self._projector,
                options,
                self._converter,
                self._state_array,
                self._results.allocate,
            )
        except BaseException:
            self.close()
            raise

    def _create_state(self) -> Array:
        """The class keeps the callbacks alive, and the ring its output."""
        state = np.zeros(fast_path.STATE_WORDS, np.int64)
        state[fast_path.DESCRIPTOR] = self._compiled_converter.descriptor if self._has_fast_path else 0
        state[fast_path.OUTPUT_ARRAY] = id(self._ring.output)
        state[fast_path.PROJECT_CALLBACK] = id(Engine._project_in_python)
        state[fast_path.WAIT_CALLBACK] = id(Engine._wait_until_drained)
        state[fast_path.REJECT_CALLBACK] = id(Engine._reject_call)
        state[fast_path.NONE_OBJECT] = id(None)
        state[fast_path.STREAM_DTYPE] = id(self._converter.dtype)
        state[fast_path.ROUTER] = self._router.address if self._router else 0
        return state

    @property
    def t0(self) -> int | float | None:
        """What is subtracted from every time; None without one, or until "first" has seen a time."""
        return self._converter.t0

    @property
    def bank_version(self) -> str:
        return self._ring.bank.version

    @overload
    def project(self, particles: ArrayLike, copy: bool = True, *, out: None = None) -> Array: ...

    @overload
    def project[T](self, particles: ArrayLike, copy: bool = True, *, out: T) -> T: ...

    @compiled_method(fast_path.project, is_enabled=fast_path.is_enabled())
    def project(self, particles: ArrayLike, copy: bool = True, *, out: Any = None) -> Any:
        """(N, 3) -> (N, M, 3), or (3,) -> (M, 3).

        With `copy=False` the result is borrowed until the next call, and N is at most `buffer_particles`.
        With `out`, the result is written to that array, which is returned. It must be C-contiguous, with the
        result's shape and dtype. `particles` and `out` may be CUDA arrays of PyTorch, CuPy or numba.
        """
        return self._guard.call_exclusively(partial(self._project_in_python, particles, copy, out=out))

    def stream(
        self, batches: Iterable[ArrayLike], copy: bool = True, ahead: bool | None = None
    ) -> Iterator[Array]:
        """Yield the projections of each batch in order, while the backend works on what follows.

        A batch longer than `buffer_particles` comes back as several blocks, and an empty one as none. With
        `copy=False` a block is borrowed until the next call, or the next block of any stream.

        Reading `ahead` takes further batches while one is being projected. It is the default for lists and
        other collections. An iterator may wait for its next batch, which would hold a finished block back, so
        pass `ahead=True` only for one that never does.
        """
        is_one_array = isinstance(batches, ndarray) and batches.ndim <= (1 if batches.dtype.names else 2)
        if is_one_array or is_table(batches):
            batches = [cast(ArrayLike, batches)]
        elif not getattr(batches, "time_unit_assumed", True):  # a ParticleFile that states its unit
            self._converter.resolve_time_unit(getattr(batches, "time_unit", None))
        if not isinstance(batches, Iterable):
            raise InputError(f"stream takes an iterable of batches, not {batches!r}")
        reads_ahead = isinstance(batches, Collection) if ahead is None else ahead
        if self._streams_on_cpu or not (reads_ahead and self._has_fast_path):
            return self._stream_sequentially(batches, copy)
        stream_state = StreamState()
        blocks = self._pipeline.stream(batches, copy, stream_state, partial(self._acquire_ring, stream_state))
        self._guard.register_stream(blocks, stream_state)
        return blocks

    def reduce(self, particles: ArrayLike, weights: ArrayLike | None = None) -> Any:
        """Return the result of the engine's reduction for (N, 3) or (3,) particles.

        A Histogram counts each particle by its integer in `weights`, if given.
        """
        reduction = self._reduction or self._get_reduction()
        result = reduction.try_reduce(id(particles)) if weights is None else None
        return result or self._call_reduction(partial(self._reduce_in_python, particles, weights))[1]

    def reduce_prefix(
        self, particles: ArrayLike, max_result_bytes: int, weights: ArrayLike | None = None
    ) -> tuple[int, Any]:
        """Reduce as many of the first particles as keep the result to about `max_result_bytes`, and at least one.

        Return their count and the result. This streams hits or windows that would not fit in memory at once.
        """
        require_between("max_result_bytes", max_result_bytes, 1, math.inf, int)
        return self._call_reduction(partial(self._reduce_in_python, particles, weights, max_result_bytes))

    def get_counts(self, matrix_indices: ArrayLike | None = None) -> Array:
        """Return the histograms of the open window, as (M, *bins) or for `matrix_indices`."""
        return self._call_reduction(partial(self._get_reduction().get_counts, matrix_indices))

    def close_window(self) -> HistogramWindow | None:
        """Close the histogram's open window and return it; None if it has no particle."""
        return self._call_reduction(self._get_reduction().close_window)

    def set_bank(self, bank: ArrayLike) -> None:
        """Project with another bank, of any M, from now on.

        Batches that a stream has already submitted keep the old bank.
        """
        self._guard.call_exclusively(partial(self._swap_bank, bank))

    def check(self) -> None:
        """Raise `persist.BackendError` if the kernel has died or is stuck. Calls that wait do so themselves."""
        self._projector.check_health()
        if self._reduction:
            self._reduction.factory.check_health()

    def stats(self) -> dict[str, Any]:
        stats = self._projector.get_stats()
        if self._router:
            stats["cpu_particles"] = self._max_cpu_rows
        if self._device_output:
            stats["launches"] += self._device_output.launch_count
        stats["t0"] = self.t0
        return self._reduction.factory.add_to_stats(stats) if self._reduction else stats

    def close(self) -> None:
        """End the kernel. Borrowed views stay readable."""
        self._disable_fast_path()
        self._compiled_converter.clear_dtype()  # disables the fast path of streams too
        if self._reduction:
            self._reduction.close()
        self._results.close()
        if self._device_output:
            self._device_output.close()
        self._projector.close()
        self._pipeline.close()

    def __repr__(self) -> str:
        if not hasattr(self, "_state_array"):  # a debugger may ask during construction
            return "<Engine>"
        fields = [f"matrices={self.matrices}", self.dtype.name]
        if self._projector.is_inherited:
            fields.append("inherited by a fork")
        elif not self._projector.close.alive:
            fields.append("closed")
        return f"<Engine backend={self._projector.backend_name!r}, {', '.join(fields)}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _get_reduction(self) -> "EngineReduction":
        if self._reduction is None:
            raise InputError(
                "this engine has no reduction; create it with reduction=, from persist.reductions"
            )
        return self._reduction

    def _call_reduction[T](self, function: Callable[[], T]) -> T:
        def call() -> T:
            self._guard.require_no_running_stream()
            self._projector.require_open()
            if self._bank is None:
                self._finish_bank_swap()
            return function()

        return self._guard.call_exclusively(call)

    def _reject_call(self) -> NoReturn:
        self._guard.reject_call()

    def _wait_until_drained(self) -> None:
        """The fast path calls this when a result takes long, or the kernel is parked."""
        self._projector.wait_for_position(self._ring.head_position)

    def _disable_fast_path(self) -> None:
        """It stays disabled until a call has passed every check in Python."""
        self._state[MAX_VIEW_ROWS] = 0
        self._state[MAX_COPY_ROWS] = 0

    def _enable_fast_path(self) -> None:
        if self._has_fast_path:
            self._state[MAX_VIEW_ROWS] = self._max_cpu_rows if self._is_on_cpu else self.buffer_particles
            self._state[MAX_COPY_ROWS] = (
                self._max_cpu_rows if self._is_on_cpu else self._pipeline.max_copied_rows
            )

    def _drain_ring(self) -> None:
        self._projector.require_open()
        if self._bank is None:
            self._finish_bank_swap()
        self._pipeline.drain_ring()

    def _acquire_ring(self, stream_state: StreamState, blocks: BlockQueue) -> None:
        """Give the ring to a stream. Until another call drains it, every call takes the checked path."""

        def acquire() -> None:
            self._guard.require_no_running_stream(ignored=stream_state)
            self._disable_fast_path()
            self._drain_ring()
            self._pipeline.active_queue = blocks

        self._guard.call_exclusively(acquire)

    def _swap_bank(self, matrices: ArrayLike) -> None:
        self._guard.require_no_running_stream()
        require_matching_units(self._converter.time_unit, get_bank_time_unit(matrices))
        bank = self._projector.prepare_bank(matrices)
        if self._reduction:
            self._reduction.prepare_bank(bank)
        self._drain_ring()
        self._disable_fast_path()
        self._bank = None  # after an interruption, the next call finishes the swap
        self._projector.activate_bank(bank)
        self._finish_bank_swap()
        self._enable_fast_path()

    def _finish_bank_swap(self) -> None:
        ring = self._ring
        if self._projector.pending_bank is not None:
            self._projector.activate_bank(self._projector.pending_bank)
        if ring.bank.matrix_count != self.matrices:
            self.buffer_particles = ring.buffer_rows
            self._row_bytes = ring.bank.row_bytes
            if self._router:
                self._router.update_limits(self._row_bytes)
                self._state[fast_path.MAX_ROUTED_ROWS] = max_rows = self._count_rows(MAX_IMMEDIATE_BYTES)
                ring.write_word(MAX_CPU_ROWS, min(self._router.max_cpu_rows, max_rows))
            self._streams_on_cpu = self._router.streams_on_cpu if self._router else self._is_on_cpu
            self._state[fast_path.MAX_DEVICE_ROWS] = self._count_rows(MAX_RING_DEVICE_BYTES)
            self._max_cpu_rows = min(ring.read_word(MAX_CPU_ROWS), ring.buffer_rows)
            self._pipeline.update_limits()
            self.matrices = ring.bank.matrix_count
        if ring.bank.time_unit != self._converter.bank_time_unit:
            self._compiled_converter.clear_dtype()  # it was accepted for the previous bank's unit
            self._converter.bank_time_unit = ring.bank.time_unit
        if self._reduction:
            self._reduction.activate_bank(ring.bank)
        self._bank = ring.bank

    def _count_rows(self, size_bytes: int) -> int:
        """Return how many rows fit both `size_bytes` and one buffer, but at least one."""
        return min(max(size_bytes // self._row_bytes, 1), self.buffer_particles)

    def _project_in_python(self, particles: Any, copy: bool = True, *, out: Any = None) -> Any:
        """`project`, for whatever the fast path has declined. The caller holds IS_BUSY."""
        router = self._router
        is_for_cpu = self._is_on_cpu or (router and router.words[routing.IS_ROUTED_TO_CPU])
        if out is None and copy and self._state[MAX_VIEW_ROWS] and not is_for_cpu:
            result = self._pipeline.try_project_pinned(particles)
            if result is not None:
                return result
        self._guard.require_no_running_stream()
        self._drain_ring()
        self._enable_fast_path()
        if out is not None and is_cuda_array(out):
            self._project_to_device(particles, out)
            return out
        batch, is_single = copy_if_aliased(self._move_to_host(particles), self._ring.output)
        if out is None:
            result = self._project_to_new_array(batch, copy)
            return result[0] if is_single else result
        shape = compute_result_shape(len(batch), self.matrices, is_single)
        rows = validate_host_output(out, shape, batch, self._ring.output).reshape(-1, self.matrices, 3)
        self._call_or_roll_back(self._project_in_chunks, batch, True, bool(router) or self._is_on_cpu, rows)
        return out

    def _project_to_new_array(self, batch: Array, copy: bool) -> Array:
        count = len(batch)
        if count > self.buffer_particles and not copy:
            raise InputError(
                f"{count:,} particles do not fit one output buffer of {self.buffer_particles:,}; "
                "use stream(), copy=True or a larger buffer_bytes"
            )
        is_for_cpu = self._is_on_cpu
        max_count = self._state[MAX_COPY_ROWS if copy else MAX_VIEW_ROWS]
        if self._router and count > self._max_cpu_rows and self._router.prefers_cpu(count, copy):
            is_for_cpu = True
            max_count = self._state[fast_path.MAX_ROUTED_ROWS]
        if 0 < count <= max_count:
            result: Array = self._compiled_converter.call(self._project_batch, batch, id(self), bool(copy))
            return result
        return self._call_or_roll_back(self._project_in_chunks, batch, copy, is_for_cpu, None)

    def _call_or_roll_back[*Ts, T](self, project: Callable[[*Ts], T], *arguments: *Ts) -> T:
        """If `project` rejects a later chunk, undo the effects of the earlier ones on this engine."""
        t0 = self._converter.t0
        submitted_count = self._ring.read_word(SUBMITTED_COUNT)
        try:
            return project(*arguments)
        except InputError:
            self._ring.write_word(SUBMITTED_COUNT, submitted_count)
            self._compiled_converter.clear_dtype()
            self._converter.t0 = t0
            raise

    def _project_in_chunks(self, batch: Array, copy: bool, is_for_cpu: bool, out: Array | None) -> Array:
        if not self._has_fast_path:
            return self._project_without_fast_path(batch, copy, out)
        if is_for_cpu or len(batch) <= self._max_cpu_rows:
            return self._project_on_cpu(
                batch, self._allocate_result(len(batch), copy) if out is None else out
            )
        return self._pipeline.project(batch, out)

    def _allocate_result(self, count: int, copy: bool) -> Array:
        if copy:
            return self._results.allocate((count, self.matrices, 3), self.dtype)
        return self._ring.buffers[0][:count]

    def _project_on_cpu(self, batch: Array, result: Array) -> Array:
        chunk_rows = min(MAX_CPU_CHUNK_BYTES // self._row_bytes, BUFFER_SLOTS)
        bypasses_caches = (
            result.nbytes > MAX_CACHED_RESULT_BYTES and self._row_bytes >= MIN_NONTEMPORAL_ROW_BYTES
        )
        try:
            self._ring.write_word(USE_NONTEMPORAL_STORES, bypasses_caches)
            for start in range(0, len(batch), chunk_rows):
                target = result[start : start + chunk_rows]
                self._compiled_converter.call(
                    self._project_into, batch[start : start + chunk_rows], id(target)
                )
        finally:
            self._ring.write_word(USE_NONTEMPORAL_STORES, False)
        return result

    def _project_without_fast_path(self, batch: Array, copy: bool, out: Array | None) -> Array:
        """This passes arrays to compiled code only through numba, so it depends on no object layout."""
        particles = self._converter.convert_batch(batch)
        if not copy and len(particles):
            return self._projector.project(particles)
        result = self._allocate_result(len(particles), True) if out is None else out
        for start in range(0, len(particles), self.buffer_particles):
            chunk = slice(start, start + self.buffer_particles)
            self._projector.copy_rows(result[chunk], self._projector.project(particles[chunk]))
        return result

    def _require_gpu(self, name: str) -> None:
        if self._projector.backend.name == "cpu":
            reason = self._projector.get_stats()["reason"]
            raise InputError(f"{name} is a CUDA array, but the backend is cpu ({reason}); pass a NumPy array")

    def _reduce_in_python(self, particles: Any, *arguments: Any) -> tuple[int, Any]:
        return self._get_reduction().reduce(self._move_to_host(particles), *arguments)

    def _move_to_host(self, particles: Any) -> Any:
        """Return a NumPy copy of a CUDA array, or any other `particles` unchanged."""
        if not is_cuda_array(particles):
            return particles
        self._require_gpu("particles")
        source = import_cuda_particles(particles, self.dtype)
        rows = download_particles(source, self.dtype)
        return rows.reshape(3) if source.is_single else rows

    def _project_to_device(self, particles: Any, out: object) -> None:
        self._require_gpu("out")
        if self._device_output is None:
            from persist.engine.device_output import DeviceOutput

            self._device_output = DeviceOutput(
                self._projector, self._converter, self._compiled_converter, self._state, self._max_sms
            )
        self._call_or_roll_back(self._device_output.project, particles, out, id(self))

    def _stream_sequentially(self, batches: Iterable[ArrayLike], copy: bool) -> Iterator[Array]:
        """Finish each batch before reading the next."""
        project = self.project
        for particles in batches:
            is_array = type(particles) is ndarray and particles.ndim
            if is_array and self._bank and 0 < len(particles) <= self.buffer_particles:  # type: ignore[arg-type]
                result = project(particles, copy)
                yield result if result.ndim == 3 else result[None]
            elif self._streams_on_cpu or not self._has_fast_path:
                batch, _ = copy_if_aliased(particles, self._ring.output)
                yield from self._stream_in_chunks(batch, copy)
            else:
                yield from self.stream([particles], copy)

    def _stream_in_chunks(self, batch: Array, copy: bool) -> Iterator[Array]:
        is_split = False
        while len(batch):  # the reader may change the bank, and so the chunk size, at any yield
            if self._bank is None:
                self.project(batch[:0])  # finishes an interrupted swap
            is_split |= len(batch) > self.buffer_particles
            row_count = self._compute_block_rows() if is_split else len(batch)
            chunk = batch[:row_count]
            batch = batch[row_count:]
            yield self.project(chunk, copy)

    def _compute_block_rows(self) -> int:
        block_bytes = max(self._projector.thread_pool.thread_count * BLOCK_BYTES_PER_THREAD, MIN_BLOCK_BYTES)
        return min(max(block_bytes // self._row_bytes, MIN_BLOCK_ROWS), self.buffer_particles)


def _open_engine(bank: ArrayLike, dtype: DTypeLike, options: Options) -> Engine:
    keywords = dataclasses.asdict(options)
    del keywords["threads"]
    return Engine(bank, dtype=dtype, **keywords)


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _invalidate_engines_after_fork() -> None:
    """A forked child has neither the ring's memory nor the threads."""
    for engine in _engines:
        engine._compiled_converter.clear_dtype()  # so compiled code rejects every array before it reads the ring
        if engine._reduction:
            engine._reduction.disable_fast_path()
        engine._projector.invalidate_after_fork()


os.register_at_fork(after_in_child=_invalidate_engines_after_fork)
