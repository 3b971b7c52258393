"""Writes the files of `subscribe -o`: arrays of projections or tables of results, each with an index."""

import contextlib
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from persist.cli.output.earlier_recording import keep_earlier_recording
from persist.cli.output.formatting import format_matrix_count
from persist.cli.output.recording_index import IndexWriter
from persist.cli.output.reduction_recording import ARRAY_NAMES, ReductionWriter, get_array_path
from persist.cli.output.terminal import print_stderr
from persist.clients import Block
from persist.clients.reduced_block import ReducedBlock
from persist.errors import Gap
from persist.files import NpyWriter
from persist.reductions import GateResult, NearestResult, Reduction

_FILE_RECORD_BYTES = 2048  # the index line that names a file, even if JSON escapes every byte of the name


class RowLayout(NamedTuple):
    matrix_count: int
    dtype: np.dtype[Any]


def get_index_path(array_path: Path) -> Path:
    return _replace_npy_suffix(array_path, "index.jsonl")


def _list_files(array_path: Path) -> list[Path]:
    """Returns every file that a recording at `array_path` may have, except the arrays of other layouts."""
    return [
        array_path,
        get_index_path(array_path),
        *(get_array_path(array_path, name) for name in ARRAY_NAMES),
    ]


def _replace_npy_suffix(array_path: Path, suffix: str) -> Path:
    return array_path.with_name(f"{array_path.name.removesuffix('.npy')}.{suffix}")


def _get_layout(block: Block, current: RowLayout) -> RowLayout:
    """A result changes only the part of the `current` layout that its table depends on."""
    if not isinstance(block, ReducedBlock):
        return RowLayout(block.projections.shape[1], block.projections.dtype)
    if isinstance(block.result, NearestResult):
        return current._replace(dtype=block.result.squared_distances.dtype)
    if isinstance(block.result, GateResult):
        return current._replace(dtype=block.result.projections.dtype)
    return current._replace(matrix_count=block.matrix_count)


class Recording:
    """One array for each row layout, since a bank swap or a restart can change the layout of the blocks.

    The primary array, at `path`, takes the layout of the first block, and its index names the other arrays.
    """

    def __init__(
        self,
        path: Path,
        expected_layout: RowLayout,
        selection: Sequence[int] | None,
        reduction: Reduction | None = None,
    ) -> None:
        self._selection = selection
        self._reduction = reduction
        self._primary = _IndexedArray(path, expected_layout, selection, reduction)
        self._current = self._primary
        self._secondaries: dict[RowLayout, _IndexedArray] = {}
        self._finished_paths: list[Path] = []
        self._file_numbers = itertools.count(2)

    def write_block(self, block: Block) -> None:
        layout = _get_layout(block, self._current.layout)
        if layout != self._current.layout:
            self._current = self._select_array(layout)
        self._current.write_block(block)

    def write_gap(self, gap: Gap) -> None:
        self._current.write_gap(gap)

    def commit(self) -> list[Path]:
        """Returns the arrays' paths. If this fails, `keep_partial` can still save the remaining arrays."""
        return self._finish_arrays(_IndexedArray.commit)

    def keep_partial(self) -> list[Path]:
        """Save the arrays under names that mark them as incomplete. Returns those paths."""
        return self._finish_arrays(_IndexedArray.keep_partial)

    def discard(self) -> None:
        for array in (self._primary, *self._secondaries.values()):
            array.discard()

    def _select_array(self, layout: RowLayout) -> "_IndexedArray":
        if not self._primary.row_count:  # a backlog may belong to an older bank than the current one
            self._primary.change_layout(layout)
        if layout == self._primary.layout:
            return self._primary
        if layout not in self._secondaries:
            self._primary.index.grow_reserve(_FILE_RECORD_BYTES)
            path = self._find_unused_path()
            self._secondaries[layout] = _IndexedArray(path, layout, self._selection, self._reduction)
            matrices = format_matrix_count(layout.matrix_count)
            print_stderr(f"blocks now have {matrices}, {layout.dtype}: recording those in {path}")
        return self._secondaries[layout]

    def _find_unused_path(self) -> Path:
        """The user did not choose this name, so it must not replace an existing file."""
        while True:
            path = _replace_npy_suffix(self._primary.path, f"{next(self._file_numbers)}.npy")
            if not (os.path.lexists(path) or os.path.lexists(get_index_path(path))):
                return path

    def _finish_arrays(self, finish_array: Callable[["_IndexedArray"], Path]) -> list[Path]:
        """The primary array is finished last, because its index needs the final names of the others."""
        for layout, array in list(self._secondaries.items()):
            path = finish_array(array)
            del self._secondaries[layout]
            self._finished_paths.append(path)
            self._primary.index.append_record(
                kind="file", name=path.name, matrices=layout.matrix_count, dtype=layout.dtype.name
            )
        return [finish_array(self._primary), *self._finished_paths]


class _IndexedArray:
    """An array and its index, which get their final names together. A block that fails to write is in neither."""

    def __init__(
        self, path: Path, layout: RowLayout, selection: Sequence[int] | None, reduction: Reduction | None
    ) -> None:
        self._reduction = reduction
        self.path = path
        self.layout = layout
        with contextlib.ExitStack() as rollback:
            self._writer = self._open_writer(layout)
            rollback.callback(self._writer.discard)
            self.index = IndexWriter(get_index_path(path))
            rollback.callback(self.index.discard)
            if selection:
                self.index.append_record(kind="selection", transforms=list(selection))
            rollback.pop_all()

    @property
    def row_count(self) -> int:
        return self._writer.rows

    def change_layout(self, layout: RowLayout) -> None:
        """The array must be empty."""
        previous_writer = self._writer
        self._writer = self._open_writer(layout)
        self.layout = layout
        previous_writer.discard()

    def write_block(self, block: Block) -> None:
        first_row = self.row_count
        self.index.reserve_space()
        try:
            if isinstance(self._writer, ReductionWriter):
                self._writer.write(block.result, block.first)
            else:
                self._writer.write(block.projections)
        except BaseException:
            # The block is not acknowledged, so the next consumer receives all of its rows.
            self._writer.rows = first_row
            raise
        self.index.append_block(first_row, block)

    def write_gap(self, gap: Gap) -> None:
        self.index.reserve_space()
        self.index.append_record(
            kind="gap", row=self.row_count, producer=gap.producer, first=gap.first, count=gap.count
        )

    def commit(self) -> Path:
        if kept_paths := keep_earlier_recording(self.path, _list_files):
            print_stderr(f"kept the earlier {self.path} as {', '.join(map(str, kept_paths))}")
        self._writer.commit()
        self.index.commit(get_index_path(self.path))
        return self.path

    def keep_partial(self) -> Path:
        path = self._writer.keep_partial()
        self.index.commit(get_index_path(path))
        return path

    def discard(self) -> None:
        self._writer.discard()
        self.index.discard()

    def _open_writer(self, layout: RowLayout) -> NpyWriter | ReductionWriter:
        if self._reduction is not None:
            return ReductionWriter(self.path, self._reduction, layout.matrix_count, layout.dtype)
        return NpyWriter(self.path, (layout.matrix_count, 3), layout.dtype)
