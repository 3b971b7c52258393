"""Small jobs from compiled code, on the CPU or in the resident kernel. The engine and the service both use these.

`begin_job` is followed by `wait_for_job`, and then by the kind's `finish_*`. A caller can allocate its result
between the first two, while the GPU works. `try_reduce` does all three.
"""

from typing import Any

import numpy as np

from persist.compute.kernels import cpu_gate, cpu_histogram, cpu_nearest
from persist.compute.kernels.cpu_lanes import get_words
from persist.compute.layout import SUBMITTED_COUNT
from persist.compute.reductions import layout, mailbox
from persist.compute.reductions.layout import (
    HISTOGRAM,
    IS_JOB_ON_GPU,
    ITEMSIZE,
    KIND,
    MAILBOX_ADDRESS,
    PARTICLE_BUFFER_ADDRESS,
    WINDOW_COUNT,
    WINDOW_WEIGHT,
)
from persist.jit.compiler import compiled
from persist.jit.intrinsics import load_acquire, pointer, store_release
from persist.reductions import MAX_WINDOW_WEIGHT

DECLINED = -1  # nothing was counted: give the same particles to `Reducer.reduce`
COUNTED = (
    -2
)  # a histogram has the particles, but the GPU is late: `Reducer.reduce` of none returns the result


@compiled(inline=True)
def get_max_count(plan: int) -> int:
    """Return the most particles that a small job may have."""
    words = get_words(plan)
    return int(max(words[layout.MAX_CPU_COUNT], words[layout.MAX_RESIDENT_COUNT]))


@compiled(inline=True)
def advance_position(plan: int, count: int) -> None:
    words = get_words(plan)
    words[layout.POSITION] += count
    control = words[layout.CONTROL_ADDRESS]
    store_release(control, SUBMITTED_COUNT, load_acquire(control, SUBMITTED_COUNT) + count)


@compiled(inline=True)
def _rebase_times(plan: int, particles: Any, rebased: Any, count: int, max_exact_integer: float) -> bool:
    """Copy particles with the window's origin subtracted. Return False if Python must look at one of the times."""
    times = pointer(plan, np.float64(0))
    for n in range(count):
        time = np.float64(particles[3 * n + 2])
        elapsed = time - times[layout.TIME_ORIGIN]
        if not (time < times[layout.END_TIME] and abs(elapsed) <= max_exact_integer):
            return False
    for n in range(count):
        rebased[3 * n] = particles[3 * n]
        rebased[3 * n + 1] = particles[3 * n + 1]
        rebased[3 * n + 2] = np.float64(particles[3 * n + 2]) - times[layout.TIME_ORIGIN]
    return True


@compiled()
def _continue_window(plan: int, particles: int, count: int) -> int:
    """Return the address of the particles to count, or zero if they do not all belong to the open window."""
    words = get_words(plan)
    if words[WINDOW_COUNT] + count > words[layout.MAX_WINDOW_COUNT]:
        return 0
    if words[WINDOW_WEIGHT] + count > MAX_WINDOW_WEIGHT:
        return 0
    if words[layout.USES_TIME]:
        buffer = words[PARTICLE_BUFFER_ADDRESS]
        if words[ITEMSIZE] == 4:
            is_inside = _rebase_times(
                plan, pointer(particles, np.float32(0)), pointer(buffer, np.float32(0)), count, 2.0**24
            )
        else:
            is_inside = _rebase_times(
                plan, pointer(particles, np.float64(0)), pointer(buffer, np.float64(0)), count, 2.0**53
            )
        if not is_inside:
            return 0
        particles = buffer
    words[WINDOW_COUNT] += count
    words[WINDOW_WEIGHT] += count
    advance_position(plan, count)
    return particles


@compiled()
def start_job(plan: int, particles: int, weights: int, count: int) -> None:
    """Start a job of 1 to `get_max_count` particles, with no job pending. A histogram's window is not checked."""
    words = get_words(plan)
    words[layout.JOB_COUNT] = count
    words[IS_JOB_ON_GPU] = count > words[layout.MAX_CPU_COUNT]
    if words[IS_JOB_ON_GPU]:
        mailbox.submit_job(plan, particles, weights, count)
    elif words[KIND] == HISTOGRAM:
        cpu_histogram.cast_votes(plan, particles, weights, count, 0)


@compiled(inline=True)
def begin_job(plan: int, particles: int, count: int) -> bool:
    """Start a job if compiled code can do all of it."""
    words = get_words(plan)
    if not 0 < count <= get_max_count(plan):
        return False
    if words[MAILBOX_ADDRESS] and mailbox.has_pending_job(words[MAILBOX_ADDRESS]):
        return False
    if words[KIND] == HISTOGRAM:
        particles = _continue_window(plan, particles, count)
        if not particles:
            return False
    start_job(plan, particles, 0, count)
    return True


@compiled(inline=True)
def wait_for_job(plan: int, max_yields: int) -> bool:
    """Return False if the kernel is parked or slow. The job then stays pending until `Reducer.reduce`."""
    words = get_words(plan)
    return not words[IS_JOB_ON_GPU] or mailbox.spin_until_complete(words[MAILBOX_ADDRESS], max_yields)


@compiled()
def finish_nearest(plan: int, particles: int, count: int, distances: int, indices: int) -> None:
    words = get_words(plan)
    if not words[IS_JOB_ON_GPU]:
        cpu_nearest.find_nearest(plan, particles, count, distances, indices)
    elif words[ITEMSIZE] == 4:
        mailbox.read_nearest(plan, count, pointer(distances, np.float32(0)), pointer(indices, np.int32(0)))
    else:
        mailbox.read_nearest(plan, count, pointer(distances, np.float64(0)), pointer(indices, np.int32(0)))


@compiled()
def finish_gate(plan: int, particles: int, count: int) -> int:
    """Return the number of hits, which `cpu_gate.emit_hits` then writes."""
    if not get_words(plan)[IS_JOB_ON_GPU]:
        return cpu_gate.mark_hits(plan, particles, count)
    mailbox.read_masks(plan, count, cpu_gate.get_masks(plan))
    return cpu_gate.count_hits(plan, count)


@compiled()
def finish_histogram(plan: int) -> None:
    """Leave the best matrix and score in the plan."""
    words = get_words(plan)
    if words[IS_JOB_ON_GPU]:
        mailbox.read_best_score(plan)
        words[IS_JOB_ON_GPU] = 0


@compiled(by_address=True)
def try_reduce(
    plan: int, particles: int, count: int, output: int, capacity_bytes: int, max_yields: int
) -> int:
    """Reduce `count` particles of the plan's dtype into `output`, which is aligned to 8 bytes.

    Return the size of the result in bytes, DECLINED or COUNTED. The result's arrays follow each other:
    Nearest: `squared_distances`, `indices`. Gate: `particle_indices`, `projections`, `matrix_indices`.
    Histogram: `best_index` and `best_score` as int64; no window closes here.
    """
    words = get_words(plan)
    itemsize = words[ITEMSIZE]
    fixed_bytes = 16 if words[KIND] == HISTOGRAM else count * words[layout.K] * (itemsize + 4)
    if fixed_bytes > capacity_bytes or not begin_job(plan, particles, count):
        return DECLINED
    if not wait_for_job(plan, max_yields):
        return COUNTED if words[KIND] == HISTOGRAM else DECLINED
    if words[KIND] == HISTOGRAM:
        finish_histogram(plan)
        store_release(output, 0, words[layout.BEST_INDEX])
        store_release(output, 1, words[layout.BEST_SCORE])
        return int(fixed_bytes)
    if words[KIND] == layout.NEAREST:
        finish_nearest(plan, particles, count, output, output + count * words[layout.K] * itemsize)
        advance_position(plan, count)
        return int(fixed_bytes)
    hit_count = finish_gate(plan, particles, count)
    matrix_indices = output + hit_count * (8 + 3 * itemsize)
    size_bytes = matrix_indices + 4 * hit_count - output
    if size_bytes > capacity_bytes:
        return DECLINED
    cpu_gate.emit_hits(plan, particles, count, hit_count, 0, output, matrix_indices, output + 8 * hit_count)
    advance_position(plan, count)
    return int(size_bytes)
