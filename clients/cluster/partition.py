"""Splits a selection of matrices among shards, and joins their columns."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from persist.array_types import Array
from persist.clients.selection import EMPTY_SELECTION, Selection, get_min_bank_size
from persist.errors import Refused
from persist.limits import MAX_MATRICES


class Partition(NamedTuple):
    """What one shard contributes to a block."""

    selection: Selection  # in that shard's own bank
    columns: slice | Array  # of the block
    column_count: int


class PartialResult(NamedTuple):
    partition: Partition
    projections: Array


def partition_selection(selection: Selection, matrix_ranges: Sequence[range]) -> list[Partition]:
    """Returns one partition for each shard's range of the bank."""
    matrix_count = matrix_ranges[-1].stop
    min_bank_size = get_min_bank_size(selection)
    if min_bank_size > matrix_count:
        raise Refused(
            f"the selection names matrix {min_bank_size - 1:,}, but the bank has only {matrix_count:,}"
        )
    if isinstance(selection, np.ndarray):
        return [_partition_indices(selection, shard_range) for shard_range in matrix_ranges]
    selected = range(matrix_count) if selection is None else range(MAX_MATRICES)[selection]
    return [_partition_range(selected, shard_range) for shard_range in matrix_ranges]


def join_columns(results: Sequence[PartialResult], particle_count: int, dtype: str) -> Array:
    """Returns the projections of the first `particle_count` particles."""
    column_count = sum(result.partition.column_count for result in results)
    joined = np.empty((particle_count, column_count, 3), dtype)
    for partition, projections in results:
        joined[:, partition.columns] = projections[:particle_count]
    return joined


def _partition_indices(indices: Array, shard_range: range) -> Partition:
    columns = np.flatnonzero((shard_range.start <= indices) & (indices < shard_range.stop))
    selection = indices[columns] - shard_range.start if len(columns) else EMPTY_SELECTION
    return Partition(selection, columns, len(columns))


def _partition_range(selected: range, shard_range: range) -> Partition:
    start = bisect.bisect_left(selected, shard_range.start)
    stop = bisect.bisect_left(selected, shard_range.stop)
    columns = slice(start, stop)
    indices = selected[columns]
    if not indices:
        return Partition(EMPTY_SELECTION, columns, 0)
    selection = slice(indices[0] - shard_range.start, indices[-1] + 1 - shard_range.start, indices.step)
    return Partition(None if indices == shard_range else selection, columns, len(indices))
