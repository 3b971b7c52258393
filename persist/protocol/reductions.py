"""How a reduction is described in a handshake, and how its results are laid out in a payload."""

import dataclasses
import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from persist.array_types import Array
from persist.errors import InputError
from persist.limits import MAX_POSITION
from persist.protocol.codec import Buffer
from persist.reductions import (
    MAX_WINDOW_WEIGHT,
    Gate,
    GateResult,
    Histogram,
    HistogramResult,
    HistogramWindow,
    Nearest,
    NearestResult,
    Reduction,
    ReductionResult,
)

WIRE_KINDS: dict[type[Reduction], str] = {Nearest: "nearest", Gate: "gate", Histogram: "histogram"}
OFFSET_DTYPE = np.dtype("<f8")
POLARITY_FIELD = "p"  # the only field that travels with a stream, and so the only `weight_field`
NO_BEST_INDEX = -1

# best_index, best_score, and the open window's start position and first time.
HISTOGRAM_HEADER = struct.Struct("<3qd")
# start_position, particle_count, best_index, is_complete.
WINDOW_HEADER = struct.Struct("<4q")

_INT32 = np.dtype("<i4")
_INT64 = np.dtype("<i8")
_create_record = tuple.__new__  # NamedTuple's own constructor would add a Python call to every block


class OpenWindow(NamedTuple):
    """A histogram has counted the particles from `start_position` up to `position`, of which there may be none."""

    position: int
    start_position: int
    first_time: float = math.nan  # NaN unless the histogram uses times and the window has a finite one

    def validate(self) -> None:
        min_start = max(self.position - MAX_WINDOW_WEIGHT, 0)
        if not min_start <= self.start_position <= self.position <= MAX_POSITION or math.isinf(
            self.first_time
        ):
            raise InputError(
                "a window needs 0 <= start_position <= position <= 2**62, fewer than 2**31 particles "
                f"and no infinite time, not {self}"
            )


def encode_parameters(reduction: Reduction) -> dict[str, Any]:
    """Returns a handshake's `transforms` field. The offsets go in its payload."""
    names = [field.name for field in dataclasses.fields(reduction) if field.name != "offsets"]
    return {"kind": WIRE_KINDS[type(reduction)]} | {name: getattr(reduction, name) for name in names}


def decode_reduction(parameters: dict[str, Any], offsets: Array | None) -> Reduction:
    arguments = dict(parameters)
    kind = arguments.pop("kind", None)
    for reduction_type, wire_kind in WIRE_KINDS.items():
        if kind == wire_kind:
            create_reduction: Callable[..., Reduction] = reduction_type
            try:
                return create_reduction(**arguments, offsets=offsets)
            except TypeError:
                raise InputError(
                    f"the reduction {kind!r} has an unknown or a missing parameter in {list(arguments)!r:.200}"
                ) from None
    raise InputError(f"a reduction's kind is one of {', '.join(WIRE_KINDS.values())}, not {kind!r:.40}")


def require_streamable(reduction: object) -> None:
    """Raises InputError unless a service can compute `reduction`."""
    if type(reduction) not in WIRE_KINDS:
        names = ", ".join(reduction_type.__name__ for reduction_type in WIRE_KINDS)
        raise InputError(f"reduction must be one of {names} from persist.reductions, not {reduction!r:.80}")
    if isinstance(reduction, Histogram) and reduction.weight_field not in (None, POLARITY_FIELD):
        raise InputError(
            f"weight_field={reduction.weight_field!r:.40} does not travel with a stream; "
            f"a service can weight only by {POLARITY_FIELD!r}, the polarity"
        )


# Results. Wider types come first, so that every array is aligned.


def encode_result(result: ReductionResult, open_window: OpenWindow | None = None) -> list[Array]:
    """Returns at most three contiguous arrays, whose bytes in order are the payload."""
    if isinstance(result, NearestResult):
        return [result.squared_distances, result.indices]
    if isinstance(result, GateResult):
        return [result.particle_indices, result.projections, result.matrix_indices]
    assert open_window is not None
    best_index = NO_BEST_INDEX if result.best_index is None else result.best_index
    parts: list[Any] = [
        HISTOGRAM_HEADER.pack(
            best_index, result.best_score or 0, open_window.start_position, open_window.first_time
        )
    ]
    for window in result.windows:
        parts.append(
            WINDOW_HEADER.pack(
                window.start_position, window.particle_count, window.best_index, window.is_complete
            )
        )
        parts.append(window.scores)
        if window.peak_bins is not None:
            parts.append(np.ascontiguousarray(window.peak_bins, _INT64))
        if window.counts is not None:
            parts.extend((window.counts, bytes(window.counts.nbytes % 8)))
    return [np.frombuffer(b"".join(parts), np.uint8)]


def count_window_bytes(histogram: Histogram, matrix_count: int) -> int:
    """Returns the size of one closed window in a payload."""
    size_bytes = WINDOW_HEADER.size + 8 * matrix_count
    if histogram.score == "peak":
        size_bytes += 8 * matrix_count * len(histogram.axes)
    if histogram.return_counts:
        size_bytes += 4 * matrix_count * math.prod(histogram.bins)
    return size_bytes + size_bytes % 8


# The decoders return views of a payload that is aligned to 8 bytes, and raise ValueError or TypeError if it is short.


def decode_nearest(payload: Buffer, count: int, k: int, dtype: np.dtype[Any]) -> NearestResult:
    distances = np.ndarray((count, k), dtype, payload)
    indices = np.ndarray((count, k), _INT32, payload, count * k * dtype.itemsize)
    return _create_record(NearestResult, (indices, distances))


def decode_gate(payload: Buffer, size_bytes: int, dtype: np.dtype[Any]) -> GateResult:
    projection_bytes = 3 * dtype.itemsize
    hit_count, extra_bytes = divmod(size_bytes, 8 + projection_bytes + 4)
    if extra_bytes:
        raise ValueError
    particle_indices = np.ndarray(hit_count, _INT64, payload)
    projections = np.ndarray((hit_count, 3), dtype, payload, 8 * hit_count)
    matrix_indices = np.ndarray(hit_count, _INT32, payload, (8 + projection_bytes) * hit_count)
    return _create_record(GateResult, (particle_indices, matrix_indices, projections))


def decode_windows(
    payload: Buffer, size_bytes: int, histogram: Histogram, matrix_count: int
) -> list[HistogramWindow]:
    """Returns the closed windows, which follow the HISTOGRAM_HEADER."""
    window_bytes = count_window_bytes(histogram, matrix_count)
    if (size_bytes - HISTOGRAM_HEADER.size) % window_bytes:
        raise ValueError
    windows = []
    for start in range(HISTOGRAM_HEADER.size, size_bytes, window_bytes):
        start_position, particle_count, best_index, is_complete = WINDOW_HEADER.unpack_from(payload, start)
        scores = np.ndarray(matrix_count, _INT64, payload, start + WINDOW_HEADER.size)
        offset = start + WINDOW_HEADER.size + scores.nbytes
        peak_bins = None
        if histogram.score == "peak":
            peak_bins = np.ndarray((matrix_count, len(histogram.axes)), _INT64, payload, offset)
            offset += peak_bins.nbytes
        counts = None
        if histogram.return_counts:
            counts = np.ndarray((matrix_count, *histogram.bins), _INT32, payload, offset)
        windows.append(
            HistogramWindow(
                start_position, particle_count, scores, best_index, peak_bins, counts, bool(is_complete)
            )
        )
    return windows


def create_histogram_result(
    best_index: int, best_score: int, windows: list[HistogramWindow]
) -> HistogramResult:
    """Returns the result for the first two values of a HISTOGRAM_HEADER."""
    if best_index == NO_BEST_INDEX:
        return HistogramResult(None, None, windows)
    return _create_record(HistogramResult, (best_index, best_score, windows))
