"""Splits a reduction among shards, and merges their results into what one service would have returned."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from persist.array_types import Array
from persist.errors import InputError, ProtocolError, Refused
from persist.protocol.reductions import decode_reduction, encode_parameters
from persist.reductions import GateResult, HistogramResult, HistogramWindow, NearestResult, Reduction


def split_reduction(reduction: Reduction, matrix_ranges: Sequence[range]) -> list[Reduction]:
    """Returns each shard's reduction, which has the offsets of its own matrices."""
    try:
        reduction.require_matrix_count(matrix_ranges[-1].stop)
    except InputError as error:
        raise Refused(str(error)) from None
    offsets = reduction.offsets
    if offsets is None or offsets.ndim == 1:
        return [reduction] * len(matrix_ranges)
    parameters = encode_parameters(reduction)
    return [decode_reduction(parameters, offsets[part.start : part.stop]) for part in matrix_ranges]


def merge_results(results: Sequence[Any], matrix_ranges: Sequence[range]) -> Any:
    """`results` are of the same particles, in the order of the shards. Ties therefore go to the earlier one."""
    first_matrices = [part.start for part in matrix_ranges]
    if isinstance(results[0], NearestResult):
        return _merge_nearest(results, first_matrices)
    if isinstance(results[0], GateResult):
        return _merge_hits(results, first_matrices)
    return _merge_histograms(results, first_matrices)


def _merge_nearest(results: Sequence[NearestResult], first_matrices: list[int]) -> NearestResult:
    k = results[0].indices.shape[1]
    indices = np.hstack(
        [
            np.where(result.indices < 0, result.indices, result.indices + first_matrix)
            for result, first_matrix in zip(results, first_matrices, strict=True)
        ]
    )
    distances = np.hstack([result.squared_distances for result in results])
    order = distances.argmin(axis=1)[:, None] if k == 1 else distances.argsort(axis=1, kind="stable")[:, :k]
    return NearestResult(np.take_along_axis(indices, order, 1), np.take_along_axis(distances, order, 1))


def _merge_hits(results: Sequence[GateResult], first_matrices: list[int]) -> GateResult:
    particle_indices = np.concatenate([result.particle_indices for result in results])
    matrix_indices = np.concatenate(
        [result.matrix_indices + first for result, first in zip(results, first_matrices, strict=True)]
    )
    projections = np.concatenate([result.projections for result in results])
    order = particle_indices.argsort(kind="stable")
    return GateResult(particle_indices[order], matrix_indices[order], projections[order])


def _merge_histograms(results: Sequence[HistogramResult], first_matrices: list[int]) -> HistogramResult:
    spans = [
        [(window.start_position, window.particle_count) for window in result.windows] for result in results
    ]
    if any(shard_spans != spans[0] for shard_spans in spans):
        raise ProtocolError("the shards have closed different windows of the same particles")
    windows = [_merge_window(parts) for parts in zip(*(result.windows for result in results), strict=True)]
    best = HistogramResult(None, None, windows)
    for (best_index, best_score, _), first_matrix in zip(results, first_matrices, strict=True):
        if best_index is None or best_score is None:
            continue
        if best.best_score is None or best_score > best.best_score:
            best = HistogramResult(first_matrix + best_index, best_score, windows)
    return best


def _merge_window(parts: Sequence[HistogramWindow]) -> HistogramWindow:
    scores = np.concatenate([part.scores for part in parts])
    return HistogramWindow(
        parts[0].start_position,
        parts[0].particle_count,
        scores,
        int(scores.argmax()),
        _concatenate_optional([part.peak_bins for part in parts]),
        _concatenate_optional([part.counts for part in parts]),
        all(part.is_complete for part in parts),
    )


def _concatenate_optional(arrays: list[Array | None]) -> Array | None:
    present = [array for array in arrays if array is not None]
    return np.concatenate(present) if present else None
