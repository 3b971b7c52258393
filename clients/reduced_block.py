"""Blocks that carry a reduction's result: decoding them from a payload, and slicing them."""

import math
import struct
from dataclasses import dataclass
from typing import Any, override

import numpy as np

from persist.clients.block import Block
from persist.errors import ProtocolError
from persist.protocol import reductions as payloads
from persist.protocol.codec import Buffer
from persist.protocol.reductions import HISTOGRAM_HEADER, OpenWindow
from persist.reductions import (
    GateResult,
    Histogram,
    HistogramResult,
    HistogramWindow,
    Nearest,
    NearestResult,
    Reduction,
)

NO_PROJECTIONS: Any = None

_unpack_histogram_header = HISTOGRAM_HEADER.unpack_from


@dataclass(slots=True, eq=False, repr=False)
class ReducedBlock(Block):
    """Has a `result` and no `projections`. One without particles carries the window that something else closed."""

    count: int = 0
    matrix_count: int = 0
    # For a histogram: the window that is open after this block, as in `OpenWindow`.
    window_start: int = 0
    window_first_time: float = math.nan

    @override
    def __len__(self) -> int:
        return self.count

    @property
    def end(self) -> int:
        return self.first + self.count

    @property
    def open_window(self) -> OpenWindow:
        return OpenWindow(self.end, self.window_start, self.window_first_time)

    @property
    def has_open_window(self) -> bool:
        return self.window_start < self.end

    @override
    def slice_particles(self, start: int, stop: int) -> "ReducedBlock":
        """A histogram's best matrix is known only at the block's end. Each window goes with its last particle."""
        block = self._copy_header(start, stop)
        result = self.result
        if isinstance(result, NearestResult):
            block.result = NearestResult(result.indices[start:stop], result.squared_distances[start:stop])
        elif isinstance(result, GateResult):
            hits = slice(*np.searchsorted(result.particle_indices, (start, stop)))
            block.result = GateResult(
                result.particle_indices[hits] - start, result.matrix_indices[hits], result.projections[hits]
            )
        else:
            windows = [window for window in result.windows if not start or _get_end(window) > block.first]
            later_windows = [window for window in windows if _get_end(window) > block.end]
            windows = windows[: len(windows) - len(later_windows)]
            is_last = stop == self.count
            block.result = (
                result._replace(windows=windows) if is_last else HistogramResult(None, None, windows)
            )
            block.window_start = later_windows[0].start_position if later_windows else self.window_start
            if not later_windows and block.has_open_window:
                block.window_first_time = self.window_first_time
        return block

    def create_lost_window(self, histogram: Histogram) -> "ReducedBlock":
        """Returns a block that closes this one's open window, whose counts the service no longer has."""
        matrix_count = self.matrix_count
        window = HistogramWindow(
            self.window_start,
            self.end - self.window_start,
            np.zeros(matrix_count, np.int64),
            0,
            np.zeros((matrix_count, len(histogram.axes)), np.int64) if histogram.score == "peak" else None,
            np.zeros((matrix_count, *histogram.bins), np.int32) if histogram.return_counts else None,
            is_complete=False,
        )
        block = self.create_empty_block(self.end)
        block.result.windows.append(window)
        return block

    def create_empty_block(self, position: int) -> "ReducedBlock":
        """Returns a histogram's block of the same stream, with no particles and no windows."""
        block = self._copy_header(0, 0)
        block.first = position
        block.polarity = None
        block.result = HistogramResult(None, None, [])
        block.window_start = position
        return block

    def _copy_header(self, start: int, stop: int) -> "ReducedBlock":
        return ReducedBlock(
            NO_PROJECTIONS,
            self.first + start,
            self.bank_version,
            None if self.polarity is None else self.polarity[start:stop],
            self.producer,
            self.t0,
            self.sensor,
            self.time_unit,
            count=stop - start,
            matrix_count=self.matrix_count,
        )


def _get_end(window: HistogramWindow) -> int:
    return window.start_position + window.particle_count


class ResultDecoder:
    """`row_bytes` is a particle's share of the payload if that is constant, and zero otherwise.

    If it is constant, `decode` reads nothing, so the payload may be filled afterwards.
    """

    def __init__(self, reduction: Reduction, dtype: str) -> None:
        self._dtype = np.dtype(dtype)
        self._k = reduction.k if isinstance(reduction, Nearest) else 0
        self._histogram = reduction if isinstance(reduction, Histogram) else None
        self.row_bytes = self._k * (self._dtype.itemsize + 4)

    def decode(self, block: ReducedBlock, payload: Buffer, has_polarity: bool) -> None:
        """Sets a block's result and polarity to views of `payload`, which is aligned to 8 bytes."""
        size_bytes = len(payload)
        try:
            if has_polarity:
                size_bytes -= block.count
                block.polarity = np.ndarray(block.count, np.int8, payload, size_bytes)
            if self._k:
                block.result = payloads.decode_nearest(payload, block.count, self._k, self._dtype)
            elif self._histogram is None:
                block.result = payloads.decode_gate(payload, size_bytes, self._dtype)
            else:
                best_index, best_score, block.window_start, block.window_first_time = (
                    _unpack_histogram_header(payload)
                )
                windows = []
                if size_bytes > HISTOGRAM_HEADER.size:
                    windows = payloads.decode_windows(
                        payload, size_bytes, self._histogram, block.matrix_count
                    )
                block.result = payloads.create_histogram_result(best_index, best_score, windows)
        except (TypeError, ValueError, struct.error):
            raise ProtocolError(
                f"a result of {len(payload):,} bytes does not match its reduction and header "
                f"(count={block.count}, matrices={block.matrix_count})"
            ) from None
