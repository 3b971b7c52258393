"""Writes a reduction's results as a table in a .npy file, which `pandas.DataFrame(numpy.load(path))` opens.

A histogram's arrays go beside the table, with one row for each of its rows: NAME.scores.npy, and, if the
reduction has them, NAME.peak_bins.npy and NAME.counts.npy.
"""

import contextlib
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from persist.array_types import Array
from persist.files import NpyWriter
from persist.reductions import (
    Gate,
    GateResult,
    Histogram,
    HistogramWindow,
    Nearest,
    NearestResult,
    Reduction,
    ReductionResult,
)

WINDOW_COLUMNS = [
    ("start_position", "i8"),
    ("particle_count", "i8"),
    ("best_index", "i4"),
    ("best_score", "i8"),
    ("is_complete", "?"),
]
ARRAY_NAMES = ("scores", "peak_bins", "counts")


def get_array_path(table_path: Path, name: str) -> Path:
    return table_path.with_suffix(f".{name}.npy")


def get_table_dtype(reduction: Reduction, dtype: DTypeLike) -> np.dtype[Any]:
    if isinstance(reduction, Nearest):
        return np.dtype([("particle", "i8"), ("rank", "i4"), ("matrix", "i4"), ("squared_distance", dtype)])
    if isinstance(reduction, Gate):
        return np.dtype([("particle", "i8"), ("matrix", "i4"), ("x", dtype), ("y", dtype), ("t", dtype)])
    return np.dtype(WINDOW_COLUMNS)


class ReductionWriter:
    """Finishes as `NpyWriter` does. `table` is the writer of `path`, and is the last to appear."""

    def __init__(self, path: Path, reduction: Reduction, matrix_count: int, dtype: DTypeLike) -> None:
        self._table_dtype = get_table_dtype(reduction, dtype)
        self.has_windows = isinstance(reduction, Histogram)
        arrays: dict[str, tuple[tuple[int, ...], DTypeLike]] = {}
        if isinstance(reduction, Histogram) and not path.is_char_device():
            arrays["scores"] = (matrix_count,), np.int64
            if reduction.score == "peak":
                arrays["peak_bins"] = (matrix_count, len(reduction.axes)), np.int64
            if reduction.return_counts:
                arrays["counts"] = (matrix_count, *reduction.bins), np.int32
        self._array_writers: dict[str, NpyWriter] = {}
        with contextlib.ExitStack() as on_failure:
            self.table = NpyWriter(path, (), self._table_dtype)
            on_failure.callback(self.discard)
            for name, (row_shape, row_dtype) in arrays.items():
                self._array_writers[name] = NpyWriter(get_array_path(path, name), row_shape, row_dtype)
            on_failure.pop_all()

    def write(self, result: ReductionResult, first_position: int) -> None:
        """`first_position` is that of the first particle that `result` covers."""
        if isinstance(result, NearestResult):
            particles, ranks = np.divmod(np.arange(result.indices.size), result.indices.shape[1])
            self._write_columns(particles + first_position, ranks, result.indices, result.squared_distances)
        elif isinstance(result, GateResult):
            self._write_columns(
                result.particle_indices + first_position, result.matrix_indices, *result.projections.T
            )
        else:
            for window in result.windows:
                self.write_window(window)

    def write_window(self, window: HistogramWindow) -> None:
        for name, writer in self._array_writers.items():
            writer.write(getattr(window, name)[np.newaxis])
        best_score = window.scores[window.best_index]
        row = window.start_position, window.particle_count, window.best_index, best_score, window.is_complete
        self.table.write(np.array([row], self._table_dtype))

    @property
    def rows(self) -> int:
        """As `NpyWriter.rows`: lowering it removes the rows of a failed `write`."""
        return self.table.rows

    @rows.setter
    def rows(self, row_count: int) -> None:
        for writer in (*self._array_writers.values(), self.table):
            writer.rows = row_count

    def _write_columns(self, *columns: Array) -> None:
        self.table.write(np.rec.fromarrays([column.ravel() for column in columns], self._table_dtype))

    def commit(self) -> None:
        for writer in (*self._array_writers.values(), self.table):
            writer.commit()

    def discard(self) -> None:
        for writer in (*self._array_writers.values(), self.table):
            writer.discard()

    def keep_partial(self) -> Path:
        for writer in self._array_writers.values():
            writer.keep_partial()
        return self.table.keep_partial()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.discard()
