"""The host's side of the resident reduction kernel: submit a job, wait for it, and read its results.

`mailbox` is the address of the control words of the kernel's ring. Its slots hold the job's particles and then
their weights, and its output holds the results. `layout` describes the protocol.
"""

from typing import Any

import numpy as np

from persist.compute import ring
from persist.compute.kernels.cpu_lanes import get_words
from persist.compute.layout import (
    DOORBELL,
    FIRST_BACKEND_WORD,
    HEAD_POSITION,
    LOW_32_BITS,
    OUTPUT_ADDRESS,
    SLOTS_ADDRESS,
)
from persist.compute.reductions import layout, rules
from persist.compute.reductions.layout import CANDIDATE_WORDS, ITEMSIZE, MAILBOX_ADDRESS, SHARD_COUNT, K
from persist.jit.compiler import compiled
from persist.jit.intrinsics import copy_bytes, load_acquire, pointer, store_release, yield_core
from persist.jit.portable import to_int64

EXPECTED_WORDS, RECEIVED_WORDS = range(
    FIRST_BACKEND_WORD, FIRST_BACKEND_WORD + 2
)  # of the last job's results
WEIGHTS_OFFSET_BYTES = 24 * layout.MAX_JOB_PARTICLES
POLLS_BEFORE_YIELD = 1024


@compiled(inline=True)
def has_pending_job(mailbox: int) -> bool:
    return load_acquire(mailbox, RECEIVED_WORDS) < load_acquire(mailbox, EXPECTED_WORDS)


@compiled(inline=True)
def count_result_words(plan: int, count: int) -> int:
    words = get_words(plan)
    if words[layout.KIND] == layout.GATE:
        return int(count * words[layout.PADDED_COUNT] // layout.MASK_BITS)
    candidates_per_shard = count * words[K] if words[layout.KIND] == layout.NEAREST else 1
    return int(CANDIDATE_WORDS * words[SHARD_COUNT] * candidates_per_shard)


@compiled()
def submit_job(plan: int, particles: int, weights: int, count: int) -> None:
    """No job may be pending. `weights` is an address or zero."""
    words = get_words(plan)
    mailbox = words[MAILBOX_ADDRESS]
    number = load_acquire(mailbox, HEAD_POSITION) + 1
    if number & LOW_32_BITS >> 1 == 0:  # so that no result keeps its tag until the tags repeat
        for index in range(layout.RESULT_WORDS):
            store_release(load_acquire(mailbox, OUTPUT_ADDRESS), index, number - 1 << 32)
    particle_bytes = 3 * words[ITEMSIZE]
    group_size = (count + words[layout.GROUP_COUNT] - 1) // words[layout.GROUP_COUNT] if count > 1 else 1
    shape = count | group_size << layout.GROUP_SIZE_SHIFT
    if words[SHARD_COUNT] > 1 or count > group_size:
        shape |= layout.IS_RELAYED
    if count == 1 and not weights:
        shape |= layout.IS_INLINE
    else:
        copy_bytes(load_acquire(mailbox, SLOTS_ADDRESS), particles, count * particle_bytes)
    if weights:
        shape |= layout.HAS_WEIGHTS
        weight_words = load_acquire(mailbox, SLOTS_ADDRESS) + WEIGHTS_OFFSET_BYTES
        for n in range(count):
            store_release(weight_words, n, pointer(weights, np.int32(0))[n])
    store_release(mailbox, HEAD_POSITION, number)
    store_release(mailbox, EXPECTED_WORDS, count_result_words(plan, count))
    store_release(mailbox, RECEIVED_WORDS, 0)
    tag = number << 32
    payloads = pointer(particles, np.uint32(0))
    for index in range(layout.JOB_SHAPE):
        store_release(
            mailbox, DOORBELL + index, tag | (to_int64(payloads[index]) if 4 * index < particle_bytes else 0)
        )
    store_release(mailbox, DOORBELL + layout.JOB_SHAPE, tag | shape)
    store_release(mailbox, DOORBELL + layout.JOB_PLAN, tag | words[layout.SERIAL])


@compiled(nogil=True)
def spin_until_complete(mailbox: int, max_yields: int) -> bool:
    """Wait briefly for the last job's results. Return False early if the kernel is parked."""
    results = load_acquire(mailbox, OUTPUT_ADDRESS)
    tag = np.int32(load_acquire(mailbox, HEAD_POSITION))
    expected_count = load_acquire(mailbox, EXPECTED_WORDS)
    received_count = load_acquire(mailbox, RECEIVED_WORDS)
    for _ in range(max_yields):
        for _ in range(POLLS_BEFORE_YIELD):
            while (
                received_count < expected_count
                and np.int32(load_acquire(results, received_count) >> 32) == tag
            ):
                received_count += 1
            if received_count == expected_count:
                store_release(mailbox, RECEIVED_WORDS, received_count)
                return True
            if ring.needs_launch(mailbox):
                return False
        yield_core()
    return False


@compiled(inline=True)
def get_results(plan: int) -> Any:
    """Return the results as 32-bit halves, of which the even ones are the payloads."""
    return pointer(load_acquire(get_words(plan)[MAILBOX_ADDRESS], OUTPUT_ADDRESS), np.uint32(0))


@compiled(inline=True)
def _read_candidate(results: Any, number: int) -> tuple[Any, Any]:
    """Return the int64 key and the matrix index."""
    first = 2 * CANDIDATE_WORDS * number
    return to_int64(to_int64(results[first + 2]) << 32 | to_int64(results[first])), np.int32(
        results[first + 4]
    )


@compiled()
def read_nearest(plan: int, count: int, distances: Any, indices: Any) -> None:
    results = get_results(plan)
    k = get_words(plan)[K]
    shard_count = get_words(plan)[SHARD_COUNT]
    rules.clear_candidates(distances, indices, 0, count * k)
    for n in range(count):
        for number in range(n * shard_count * k, (n + 1) * shard_count * k):
            key, matrix_index = _read_candidate(results, number)
            distance = np.int64(key).view(np.float64)
            if distance < distances[n * k + k - 1]:
                rules.insert_candidate(distances, indices, n * k, k, distance, matrix_index)


@compiled(inline=True)
def read_masks(plan: int, count: int, masks: Any) -> None:
    results = get_results(plan)
    for word in range(count_result_words(plan, count)):
        masks[word] = results[2 * word]


@compiled()
def read_best_score(plan: int) -> None:
    """Put a histogram's best matrix and score into its plan."""
    words = get_words(plan)
    results = get_results(plan)
    best_key, best_index = _read_candidate(results, 0)
    for shard in range(1, words[SHARD_COUNT]):
        key, matrix_index = _read_candidate(results, shard)
        if key < best_key:
            best_key = key
            best_index = matrix_index
    words[layout.BEST_INDEX] = best_index
    words[layout.BEST_SCORE] = -best_key
