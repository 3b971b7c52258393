"""One consumer's reduction: its reducers, and for a histogram the open window of each stream."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, cast, override

from persist.array_types import Array
from persist.compute.bank import Bank
from persist.compute.reductions.histogram import HistogramReducer
from persist.compute.reductions.reducer import Reducer
from persist.errors import InputError
from persist.limits import MAX_WINDOW_BYTES, MIB
from persist.protocol.reductions import POLARITY_FIELD, OpenWindow, encode_result
from persist.reductions import Histogram, HistogramResult, Reduction
from persist.service.dispatch.reductions.reducer_pool import PendingReducer, ReducerPool

SLICE_SECONDS = 0.004  # that one call may keep the service from its other clients
HISTOGRAM_SLICE_SECONDS = 0.05  # on a CPU, a short slice would miss the cache with every vote
VIEWER_SLICE_SECONDS = 0.0005
MAX_SLICE_GROWTH = 8
WHOLE_WINDOW_SPEEDUP = 4  # so a whole window may have this many times the particles of a slice
MIN_SLICE_PAIRS = 1 << 22
MIN_SLICE_PARTICLES = 16  # for fewer, reading a large bank takes longer than reducing with it
RESULT_BYTES = 4 * MIB  # of one block, unless one particle's hits or one window take more
MAX_PAYLOAD_BYTES = 64 * MIB  # without `return_counts`: enough for either of those with the largest bank


class Particles(NamedTuple):
    producer: str
    first: int
    bank: Bank
    rows: Array
    polarity: Array | None


class Result(NamedTuple):
    """The payload for the first `count` of some particles, or with none for a window that has been closed."""

    first: int
    count: int  # type: ignore[assignment]
    bank: Bank
    parts: list[Array]
    has_polarity: bool = False


class SmallJobPlan(NamedTuple):
    """What compiled code needs to continue with the next few particles."""

    address: int
    window: OpenWindow | None = None


class ReductionOutput(ABC):
    """Its methods raise InputError if the consumer cannot be served any further."""

    supports_shared_buffers = True
    blocking_slice_seconds = SLICE_SECONDS

    def __init__(self, reduction: Reduction, pool: ReducerPool, is_viewer: bool) -> None:
        self.reduction = reduction
        self.max_payload_bytes = MAX_PAYLOAD_BYTES
        self._pool = pool
        self._slice_seconds = VIEWER_SLICE_SECONDS if is_viewer else self.blocking_slice_seconds
        self._slice_pairs = MIN_SLICE_PAIRS
        self._idle: list[PendingReducer] = []  # those that hold no window; the last was used last

    def accepts_bank(self, bank: Bank) -> bool:
        offsets = self.reduction.offsets
        return offsets is None or offsets.ndim == 1 or len(offsets) == bank.matrix_count

    def require_bank_size(self, bank: Bank, bank_name: str = "the bank", hint: str = "") -> None:
        if not self.accepts_bank(bank):
            row_count = len(cast(Array, self.reduction.offsets))
            raise InputError(
                f"offsets has {row_count:,} rows, but {bank_name} has {bank.matrix_count:,} matrices{hint}"
            )

    def describe_conflict(self, bank: Bank) -> str | None:
        """Returns why this output could not be served with a new bank, if it could not."""
        try:
            self.require_bank_size(bank)
            self._pool.require_capacity(
                self.reduction, bank, sum(held.size_bytes for held in self._list_held())
            )
        except InputError as error:
            return f"cannot reduce with it ({error})"
        return None

    def prepare(self, bank: Bank) -> bool:
        """Returns whether an idle reducer for `bank` is ready, and if so makes it the last. Requests one otherwise."""
        pending = next((idle for idle in self._idle if idle.bank is bank), None)
        if pending is None:
            self.release_idle(keep_count=1)
            pending = self._pool.request_reducer(self.reduction, bank)
        else:
            self._idle.remove(pending)
        self._idle.append(pending)
        return pending.poll() is not None

    def release_idle(self, keep_count: int) -> None:
        while len(self._idle) > keep_count:
            self._pool.release(self._idle.pop(0))

    def close(self) -> None:
        for held in self._list_held():
            self._pool.release(held)
        self._idle.clear()

    @abstractmethod
    def reduce(self, particles: Particles) -> Result | None:
        """Reduce for one time slice at most. Returns None while the reducer is being created."""

    @abstractmethod
    def get_plan(self, producer: str, bank: Bank) -> SmallJobPlan | None:
        """Returns the plan for the particles after those of the last `reduce`. It is valid until the next call."""

    def _list_held(self) -> list[PendingReducer]:
        return list(self._idle)

    def _run_slice[R](
        self, particles: Particles, min_count: int, reduce: Callable[[int], tuple[int, R]]
    ) -> tuple[int, R]:
        """Call `reduce` with as many particles as earlier calls have reduced in a time slice."""
        matrix_count = particles.bank.matrix_count
        max_count = max(self._slice_pairs // matrix_count, min_count)
        start_time = time.perf_counter()
        count, result = reduce(max_count)
        elapsed_seconds = time.perf_counter() - start_time
        slice_pairs = int(self._slice_seconds / elapsed_seconds * count * matrix_count)
        if elapsed_seconds > self._slice_seconds:  # one pause of the process says little about the speed
            self._slice_pairs = max(slice_pairs, self._slice_pairs // MAX_SLICE_GROWTH, 1)
        elif len(particles.rows) >= max_count:
            max_pairs = MAX_SLICE_GROWTH * count * matrix_count
            self._slice_pairs = max(min(slice_pairs, max_pairs), self._slice_pairs)
        return count, result


def _create_result(particles: Particles, count: int, parts: list[Array]) -> Result:
    if particles.polarity is None:
        return Result(particles.first, count, particles.bank, parts)
    # The store may move its particles before this is sent.
    return Result(particles.first, count, particles.bank, [*parts, particles.polarity[:count].copy()], True)


class StatelessOutput(ReductionOutput):
    """For Nearest and Gate, one reducer serves every stream."""

    @override
    def reduce(self, particles: Particles) -> Result | None:
        if not self.prepare(particles.bank):
            return None
        reducer = self._idle[-1].future.result()
        count, result = self._run_slice(
            particles, MIN_SLICE_PARTICLES, lambda count: reducer.reduce(particles.rows[:count], RESULT_BYTES)
        )
        return _create_result(particles, count, encode_result(result))

    @override
    def get_plan(self, producer: str, bank: Bank) -> SmallJobPlan | None:
        return SmallJobPlan(self._idle[-1].future.result().plan.address)


class _ListedWindow(NamedTuple):
    """As the client has listed it. Its counts are lost."""

    bank_version: str
    window: OpenWindow


class HistogramOutput(ReductionOutput):
    blocking_slice_seconds = HISTOGRAM_SLICE_SECONDS

    def __init__(self, histogram: Histogram, pool: ReducerPool, is_viewer: bool) -> None:
        super().__init__(histogram, pool, is_viewer)
        self._window_size = histogram.window_size
        self._is_weighted = histogram.weight_field is not None
        if histogram.return_counts:
            self.max_payload_bytes += MAX_WINDOW_BYTES
        self.streams: dict[str, PendingReducer] = {}  # by producer; each is ready
        self._listed_windows: dict[str, _ListedWindow] = {}

    def continue_windows(self, windows: Iterable[tuple[str, str, OpenWindow]]) -> None:
        """Keep exactly the windows that a client lists by producer and bank version."""
        self._listed_windows.clear()
        unlisted = set(self.streams)
        for producer, bank_version, window in windows:
            unlisted.discard(producer)
            self.continue_window(producer, bank_version, window)
        for producer in unlisted:
            self.discard_window(producer)

    def continue_window(self, producer: str, bank_version: str, window: OpenWindow) -> None:
        """The counts are kept only if the client has received the results of exactly their particles."""
        if (held := self.streams.get(producer)) is not None:
            own = _get_open_window(_get_reducer(held))
            if held.bank.version == bank_version and own[:2] == window[:2]:
                return
            self.discard_window(producer)
        self._listed_windows[producer] = _ListedWindow(bank_version, window)

    def discard_window(self, producer: str) -> None:
        held = self.streams.pop(producer)
        if _get_reducer(held).window_particle_count:
            self._pool.release(held)
        else:
            self._idle.append(held)

    def release_if_empty(self, producer: str) -> None:
        """For a client that says nothing of a stream's end unless a window is open."""
        if producer in self.streams and not _get_reducer(self.streams[producer]).window_particle_count:
            self.discard_window(producer)

    def close_window(
        self, producer: str, is_complete: bool, end_position: int | None = None
    ) -> Result | None:
        """Returns the stream's window, if one is open. It is incomplete unless it reaches any `end_position`."""
        held = self.streams.get(producer)
        if held is None:
            return None
        reducer = _get_reducer(held)
        position = reducer.position
        window = reducer.close_window(is_complete and end_position in (None, position))
        self.discard_window(producer)
        if window is None:
            return None
        parts = encode_result(HistogramResult(None, None, [window]), OpenWindow(position, position))
        return Result(position, 0, held.bank, parts)

    def open_stream(self, producer: str, first: int, bank: Bank) -> HistogramReducer | None:
        """Returns the stream's reducer, or None while that is being created."""
        if producer not in self.streams:
            if any(idle.bank is not bank for idle in self._idle):  # two banks' counts may not fit at once
                self._idle.sort(key=lambda idle: idle.bank is bank)
                self.release_idle(sum(idle.bank is bank for idle in self._idle))
            if not self.prepare(bank):
                return None
            self.streams[producer] = self._idle.pop()
            reducer = _get_reducer(self.streams[producer])
            reducer.position = first
            bank_version, window = self._listed_windows.pop(producer, ("", OpenWindow(first, first)))
            if bank_version == bank.version and window.start_position < window.position == first:
                first_time = None if math.isnan(window.first_time) else window.first_time
                reducer.resume_window(first - window.start_position, first_time)
        return _get_reducer(self.streams[producer])

    @override
    def reduce(self, particles: Particles) -> Result | None:
        producer, first, bank, rows, polarity = particles
        listed = self._listed_windows.get(producer)
        if listed is not None and first < listed.window.position:  # a replay, which the client drops
            count = min(len(rows), listed.window.position - first)
            parts = encode_result(HistogramResult(None, None, []), OpenWindow(first + count, first + count))
            return Result(first, count, bank, parts)
        if (held := self.streams.get(producer)) is not None:
            is_cut = held.bank is not bank or _get_reducer(held).position < first
            if is_cut and (closed := self.close_window(producer, True, first)):
                return closed
        if self._is_weighted and polarity is None:
            raise InputError(
                f"weight_field={POLARITY_FIELD!r} needs a polarity, but producer {producer} pushes none"
            )
        reducer = self.open_stream(producer, first, bank)
        if reducer is None:
            return None
        if reducer.position > first:  # compiled code has counted them, but did not wait for the GPU
            count = min(reducer.position - first, len(rows))
            _, result = reducer.reduce(rows[:0])
        else:
            count, result = self._run_slice(particles, 1, partial(self._count_particles, reducer, particles))
        return _create_result(particles, count, encode_result(result, _get_open_window(reducer)))

    def _count_particles(
        self, reducer: HistogramReducer, particles: Particles, max_count: int
    ) -> tuple[int, HistogramResult]:
        """A slice of a backlog ends with a window, since whole windows are counted much faster than parts."""
        count = min(max_count, len(particles.rows))
        window_size = self._window_size
        if window_size is not None and len(particles.rows) >= window_size:
            end = reducer.window_particle_count + count
            if end >= window_size:
                count -= end % window_size
            elif not reducer.window_particle_count and window_size <= WHOLE_WINDOW_SPEEDUP * max_count:
                count = window_size
        weights = particles.polarity[:count] if self._is_weighted and particles.polarity is not None else None
        return reducer.reduce(particles.rows[:count], RESULT_BYTES, weights)

    @override
    def get_plan(self, producer: str, bank: Bank) -> SmallJobPlan | None:
        if producer not in self.streams:
            return None
        reducer = _get_reducer(self.streams[producer])
        return SmallJobPlan(reducer.plan.address, _get_open_window(reducer))

    @override
    def close(self) -> None:
        super().close()
        self.streams.clear()

    @override
    def _list_held(self) -> list[PendingReducer]:
        return [*self._idle, *self.streams.values()]


def _get_reducer(held: PendingReducer) -> HistogramReducer:
    reducer: Reducer = held.future.result()
    return cast(HistogramReducer, reducer)


def _get_open_window(reducer: HistogramReducer) -> OpenWindow:
    position = reducer.position
    first_time = math.nan if reducer.first_time is None else float(reducer.first_time)
    return OpenWindow(position, position - reducer.window_particle_count, first_time)


def create_reduction_output(reduction: Reduction, pool: ReducerPool, is_viewer: bool) -> ReductionOutput:
    if isinstance(reduction, Histogram):
        return HistogramOutput(reduction, pool, is_viewer)
    return StatelessOutput(reduction, pool, is_viewer)
