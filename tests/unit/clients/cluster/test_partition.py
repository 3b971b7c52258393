"""Splitting a selection among shards, and joining their columns."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from persist.clients.cluster.partition import PartialResult, join_columns, partition_selection
from persist.clients.selection import parse_selection

MATRIX_RANGES = [range(0, 4), range(4, 5), range(5, 12)]
ranges = st.builds(range, st.integers(0, 11), st.integers(0, 12), st.integers(-3, 13).filter(bool))


@given(st.none() | ranges | st.lists(st.integers(0, 11)))
def test_joined_partitions_equal_selection(transforms):
    projections = np.arange(2 * 12 * 3.0).reshape(2, 12, 3)
    partitions = partition_selection(parse_selection(transforms), MATRIX_RANGES)
    results = []
    for partition, matrix_range in zip(partitions, MATRIX_RANGES, strict=True):
        selection = slice(None) if partition.selection is None else partition.selection
        results.append(PartialResult(partition, projections[:, matrix_range][:, selection]))
    expected = projections if transforms is None else projections[:, list(transforms)]
    assert np.array_equal(join_columns(results, 2, "float64"), expected)
