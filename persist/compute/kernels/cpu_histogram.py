"""Histogram on the CPU. The threads divide the matrices, so that no count is shared."""

from typing import Any, NamedTuple

import numpy as np

from persist.compute import thread_pool
from persist.compute.kernels import cpu_lanes
from persist.compute.kernels.cpu_lanes import LANES, get_words
from persist.compute.reductions import rules
from persist.compute.reductions.layout import (
    BEST_INDEX,
    BEST_SCORE,
    CELL_COUNT,
    COUNTS_ADDRESS,
    EDGES_ADDRESS,
    IS_PEAK,
    ITEMSIZE,
    MASK_BITS,
    MATRIX_COUNT,
    PITCH,
    SCORES_ADDRESS,
    TASK_ADDRESS,
)
from persist.jit.compiler import compiled
from persist.jit.intrinsics import load_record, pointer, prefer_wide_vectors
from persist.jit.simd import allocate_stack_array

MIN_LANE_PARTICLES = 16
VOTE_COST_BYTES = 16
CACHE_MISS_COST_BYTES = 128  # of the first vote for a matrix
CELLS_PER_VOTE = 4  # scanning this many cells takes as long as scoring one vote and finding its cell again


class HistogramJob(NamedTuple):
    plan: int
    particles: (
        int  # for MIN_LANE_PARTICLES or more, or a whole window: columns, each padded with NaN to whole lanes
    )
    weights: int  # int32, or zero
    particle_count: int
    is_whole_window: int  # then the counts are left clear


@compiled(inline=True)
def _load_grid(plan: int, like: Any) -> rules.Grid:
    words = get_words(plan)
    return rules.load_grid(words, cpu_lanes.get_parameters(plan, like), pointer(words[EDGES_ADDRESS], like))


@compiled(inline=True)
def _add_vote(counts: Any, cell: Any, weight: Any, score: int, is_peak: bool) -> int:
    old_count = counts[cell]
    counts[cell] = old_count + weight
    return rules.combine_scores(score, rules.score_vote(old_count, weight, cell, is_peak), is_peak)


@compiled(inline=True)
def _extend_lane_cells(
    cells: Any, row: Any, columns: Any, lanes: Any, axis: Any, edges: Any, is_exact: bool
) -> None:
    first, lane_count = lanes
    for lane in range(lane_count):
        value = rules.project_row(row, cpu_lanes.get_lane_particle(columns, first + lane), True)
        cells[lane] = rules.extend_cell(cells[lane], value, axis, edges, is_exact)


@compiled(inline=True)
def _find_lane_cells(cells: Any, job: HistogramJob, matrix_index: int, first: int, like: Any) -> int:
    """Find the cells of the particles from `first` on, one axis at a time. Return how many particles that is."""
    words = get_words(job.plan)
    grid = _load_grid(job.plan, like)
    column_bytes = cpu_lanes.count_lanes(job.particle_count) * words[ITEMSIZE]
    columns = (
        pointer(job.particles, like),
        pointer(job.particles + column_bytes, like),
        pointer(job.particles + 2 * column_bytes, like),
    )
    count = min(job.particle_count - first, LANES)
    lanes = first, cpu_lanes.count_lanes(count)
    for lane in range(lanes[1]):
        cells[lane] = 0
    for axis_index in range(grid.axis_count):
        row = rules.load_row(
            cpu_lanes.get_coefficients(job.plan, like), words[PITCH], matrix_index, axis_index
        )
        axis = rules.load_axis(words, cpu_lanes.get_parameters(job.plan, like), axis_index)
        if grid.has_exact_widths:
            _extend_lane_cells(cells, row, columns, lanes, axis, grid.edges, True)
        else:
            _extend_lane_cells(cells, row, columns, lanes, axis, grid.edges, False)
    return count


@compiled(inline=True)
def _get_weight(job: HistogramJob, n: int) -> Any:
    return pointer(job.weights, np.int32(0))[n] if job.weights else np.int32(1)


@compiled(inline=True)
def _score_and_clear(counts: Any, cell_count: int, is_peak: bool) -> int:
    """Score each count as if it were one vote for an empty cell."""
    score = 0
    for cell in range(cell_count):
        score = rules.combine_scores(score, rules.score_vote(0, counts[cell], cell, is_peak), is_peak)
        counts[cell] = 0
    return score


@compiled()
def _score_dense_windows(job: HistogramJob, start: int, stop: int, like: Any) -> None:
    """A whole window with many votes for each cell: count first, and score afterwards, in one reused histogram."""
    prefer_wide_vectors()
    words = get_words(job.plan)
    counts = pointer(words[COUNTS_ADDRESS] + 4 * start * words[CELL_COUNT], np.int32(0))
    scores = pointer(words[SCORES_ADDRESS], np.int64(0))
    cells = allocate_stack_array(np.int32(0))
    for matrix_index in range(start, stop):
        for first in range(0, job.particle_count, LANES):
            for lane in range(_find_lane_cells(cells, job, matrix_index, first, like)):
                if cells[lane] >= 0:
                    counts[cells[lane]] += _get_weight(job, first + lane)
        if words[IS_PEAK]:
            scores[matrix_index] = _score_and_clear(counts, words[CELL_COUNT], True)
        else:
            scores[matrix_index] = _score_and_clear(counts, words[CELL_COUNT], False)


@compiled()
def _vote_by_matrix(job: HistogramJob, start: int, stop: int, like: Any) -> None:
    prefer_wide_vectors()
    words = get_words(job.plan)
    scores = pointer(words[SCORES_ADDRESS], np.int64(0))
    is_peak = words[IS_PEAK] != 0
    cells = allocate_stack_array(np.int32(0))
    for matrix_index in range(start, stop):
        # A whole window reuses one histogram, which stays in the cache.
        histogram_index = start if job.is_whole_window else matrix_index
        counts = pointer(words[COUNTS_ADDRESS] + 4 * histogram_index * words[CELL_COUNT], np.int32(0))
        score = scores[matrix_index]
        for first in range(0, job.particle_count, LANES):
            for lane in range(_find_lane_cells(cells, job, matrix_index, first, like)):
                if cells[lane] >= 0:
                    score = _add_vote(counts, cells[lane], _get_weight(job, first + lane), score, is_peak)
        scores[matrix_index] = score
        if job.is_whole_window:
            for first in range(0, job.particle_count, LANES):
                for lane in range(_find_lane_cells(cells, job, matrix_index, first, like)):
                    counts[max(cells[lane], 0)] = 0


@compiled()
def _vote_by_particle(job: HistogramJob, start: int, stop: int, like: Any) -> None:
    """Find several matrices' cells first, so that the cache misses of their votes overlap."""
    words = get_words(job.plan)
    coefficients = cpu_lanes.get_coefficients(job.plan, like)
    grid = _load_grid(job.plan, like)
    scores = pointer(words[SCORES_ADDRESS], np.int64(0))
    pitch = words[PITCH]
    cells = allocate_stack_array(np.int32(0))
    for first in range(start, stop, MASK_BITS):
        width = min(MASK_BITS, stop - first)
        for n in range(job.particle_count):
            particle = rules.load_triple(pointer(job.particles, like), 3 * n)
            weight = _get_weight(job, n)
            for lane in range(width):
                cells[lane] = rules.find_cell(
                    rules.load_matrix(coefficients, pitch, first + lane), particle, grid
                )
            for lane in range(width):
                if cells[lane] >= 0:
                    counts = pointer(
                        words[COUNTS_ADDRESS] + 4 * (first + lane) * words[CELL_COUNT], np.int32(0)
                    )
                    scores[first + lane] = _add_vote(
                        counts, cells[lane], weight, scores[first + lane], words[IS_PEAK] != 0
                    )


@compiled(inline=True)
def _run_task(job_address: int, task_index: int, task_count: int, like: Any) -> int:
    job = load_record(job_address, HistogramJob)
    start, stop = thread_pool.get_task_range(get_words(job.plan)[MATRIX_COUNT], task_index, task_count)
    if job.is_whole_window and get_words(job.plan)[CELL_COUNT] <= CELLS_PER_VOTE * job.particle_count:
        _score_dense_windows(job, start, stop, like)
    elif job.particle_count >= MIN_LANE_PARTICLES or job.is_whole_window:
        _vote_by_matrix(job, start, stop, like)
    else:
        _vote_by_particle(job, start, stop, like)
    return 0


@compiled(by_address=True)
def run_float32_task(job_address: int, task_index: int, task_count: int) -> int:
    return _run_task(job_address, task_index, task_count, np.float32(0))


@compiled(by_address=True)
def run_float64_task(job_address: int, task_index: int, task_count: int) -> int:
    return _run_task(job_address, task_index, task_count, np.float64(0))


@compiled(nogil=True)
def cast_votes(plan: int, particles: int, weights: int, count: int, is_whole_window: int) -> None:
    """Add to the counts and the running scores, and put the best into the plan. See `HistogramJob`."""
    words = get_words(plan)
    job = HistogramJob(plan, particles, weights, count, is_whole_window)
    cost_bytes = words[MATRIX_COUNT] * (count * VOTE_COST_BYTES + CACHE_MISS_COST_BYTES)
    thread_pool.run_job(cpu_lanes.get_thread_pool(plan), words[TASK_ADDRESS], job, cost_bytes)
    scores = pointer(words[SCORES_ADDRESS], np.int64(0))
    is_peak = words[IS_PEAK] != 0
    best_index = 0
    best_score = -1
    for matrix_index in range(words[MATRIX_COUNT]):
        score = rules.get_final_score(scores[matrix_index], is_peak)
        if score > best_score:
            best_index = matrix_index
            best_score = score
    words[BEST_INDEX] = best_index
    words[BEST_SCORE] = best_score
