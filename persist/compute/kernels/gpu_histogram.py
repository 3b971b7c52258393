"""The bulk kernel of Histogram. Each block takes one matrix at a time.

Few particles vote straight into the counts in device memory. Many vote into shared memory, one band of cells at
a time; a window that begins and ends in one launch then never touches the counts.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from persist.compute.kernels.gpu_collectives import ALL_LANES, get_lane, get_warp
from persist.compute.layout import WARP_SIZE
from persist.compute.reductions import rules
from persist.compute.reductions.layout import (
    CELL_COUNT,
    COEFFICIENTS_ADDRESS,
    COUNTS_ADDRESS,
    EDGES_ADDRESS,
    MATRIX_COUNT,
    PARAMETERS,
    PITCH,
    SCORES_ADDRESS,
)
from persist.gpu.intrinsics import add_atomically, device_function
from persist.gpu.pointers import cast_global_pointer, get_shared_pointer
from persist.jit.portable import to_int64

UNROLL = 4


class Votes(NamedTuple):
    particles: Any
    weights: Any
    has_weights: bool
    count: int  # type: ignore[assignment]


@device_function
def fill_cells(cells: Any, cell_count: int, source: Any, is_zero: bool) -> None:
    for cell in range(cuda.threadIdx.x, cell_count, cuda.blockDim.x):
        cells[cell] = 0 if is_zero else source[cell]


@device_function
def combine_over_warp(score: int, is_peak: bool) -> int:
    for level in range(5):
        score = rules.combine_scores(score, cuda.shfl_xor_sync(ALL_LANES, score, 1 << level), is_peak)
    return score


@device_function
def combine_over_block(score: int, warp_scores: Any, is_peak: bool) -> int:
    warp_scores[get_warp()] = combine_over_warp(score, is_peak)
    cuda.syncthreads()
    score = warp_scores[get_lane()] if get_lane() * WARP_SIZE < cuda.blockDim.x else 0
    cuda.syncthreads()  # before the next matrix overwrites them
    return combine_over_warp(score, is_peak)


def create_kernel(real: Any, axis_count: int, has_exact_widths: bool, is_peak: bool) -> Callable[..., None]:
    """Return the kernel for numbers of type `real`. A launch provides `band_cells` int32 of shared memory."""

    @device_function
    def cast_votes(cells: Any, first_cell: int, cell_count: int, matrix: Any, grid: Any, votes: Votes) -> int:
        """Return the running score of this thread's votes. `cells` holds `cell_count` from `first_cell` on."""
        score = 0
        found = cuda.local.array(UNROLL, np.int32)
        weights = cuda.local.array(UNROLL, np.int32)
        old_counts = cuda.local.array(UNROLL, np.int32)
        base = np.uint32(cuda.threadIdx.x)
        while base < np.uint32(votes.count):
            # Three loops, so that the loads, and then the atomics, are in flight together.
            for step in range(UNROLL):
                index = np.uint32(base + step * cuda.blockDim.x)
                is_present = index < np.uint32(votes.count)
                index = index if is_present else base
                found[step] = rules.find_cell(
                    matrix, rules.load_triple(votes.particles, 3 * to_int64(index)), grid
                )
                is_in_band = np.uint32(found[step] - first_cell) < np.uint32(cell_count)
                weight = votes.weights[index] if votes.has_weights else np.int32(1)
                weights[step] = weight if is_present & is_in_band else np.int32(0)
            for step in range(UNROLL):
                old_counts[step] = 0
                if weights[step]:
                    old_counts[step] = add_atomically(cells, found[step] - first_cell, weights[step])
            for step in range(UNROLL):
                vote_score = rules.score_vote(old_counts[step], weights[step], found[step], is_peak)
                score = rules.combine_scores(score, vote_score, is_peak)
            base = np.uint32(base + UNROLL * cuda.blockDim.x)
        return score

    def accumulate_histograms(
        plan_address: int, particles_address: int, weights_address: int, count: int, band_cells: int,
        is_empty: int, closes: int, output_address: int,
    ) -> None:  # fmt: skip
        band = get_shared_pointer(cuda.shared.array(0, np.int32))
        warp_scores = cuda.shared.array(WARP_SIZE, np.int64)
        plan = cast_global_pointer(plan_address, np.int64(0))
        parameters = cast_global_pointer(plan_address + 8 * PARAMETERS, real(0))
        loaded = rules.load_grid(plan, parameters, cast_global_pointer(plan[EDGES_ADDRESS], real(0)))
        grid = rules.Grid(loaded.axes, axis_count, loaded.edges, has_exact_widths)
        votes = Votes(
            cast_global_pointer(particles_address, real(0)),
            cast_global_pointer(weights_address, np.int32(0)),
            weights_address != 0,
            count,
        )
        cell_count = plan[CELL_COUNT]
        for matrix_index in range(cuda.blockIdx.x, plan[MATRIX_COUNT], cuda.gridDim.x):
            matrix = rules.load_matrix(
                cast_global_pointer(plan[COEFFICIENTS_ADDRESS], real(0)), plan[PITCH], matrix_index
            )
            counts_address = plan[COUNTS_ADDRESS] + 4 * matrix_index * cell_count
            score = 0
            if band_cells == 0:
                counts = cast_global_pointer(counts_address, np.int32(0))
                score = cast_votes(counts, 0, cell_count, matrix, grid, votes)
                if closes:
                    cuda.syncthreads()  # every vote has arrived
                    fill_cells(counts, cell_count, counts, True)
            else:
                for first_cell in range(0, cell_count, band_cells):
                    counts = cast_global_pointer(counts_address + 4 * first_cell, np.int32(0))
                    size = min(band_cells, cell_count - first_cell)
                    fill_cells(band, size, counts, is_empty != 0)
                    cuda.syncthreads()
                    score = rules.combine_scores(
                        score, cast_votes(band, first_cell, size, matrix, grid, votes), is_peak
                    )
                    cuda.syncthreads()  # every vote has arrived; from here on a thread touches only its own cells
                    if not (is_empty and closes):
                        fill_cells(counts, size, band, closes != 0)
            score = combine_over_block(score, warp_scores, is_peak)
            if cuda.threadIdx.x == 0:
                scores = cast_global_pointer(plan[SCORES_ADDRESS], np.int64(0))
                score = rules.combine_scores(score, scores[matrix_index], is_peak)
                scores[matrix_index] = 0 if closes else score
                cast_global_pointer(output_address, np.int64(0))[matrix_index] = score

    return accumulate_histograms
