"""Chooses between the CPU and the GPU by measurement, and caches the result on disk."""

import contextlib
import functools
import hashlib
import os
import platform
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from persist.jit.compiler import compute_source_digest
from persist.system.cache_directory import get_cache_directory, store_cache_file

UNLIMITED = 2**62
MIN_GPU_SPEEDUP = 1.05  # at equal speed, the GPU is left to other work
INTERPOLATION_STEPS = 8
MAX_CACHED_FILES = 512
MAX_AGE_SECONDS = 7 * 24 * 3600  # so that a measurement taken under unusual load is eventually replaced


def choose_threshold(sizes: Sequence[int], cpu_seconds: Sequence[float], gpu_seconds: Sequence[float]) -> int:
    """Return the largest of the ascending `sizes` that the CPU should take, or 0 for none.

    The threshold minimizes the worst slowdown, over all sizes, against the faster processor.
    """
    ratios = np.divide(cpu_seconds, gpu_seconds)
    # Candidate k sends the k smallest sizes to the CPU, and the rest to the GPU.
    worst_slowdowns = [max([1, *ratios[:k], *1 / ratios[k:]]) for k in range(len(sizes) + 1)]
    return [0, *sizes][int(np.argmin(worst_slowdowns))]


def choose_gpu_range(
    sizes: Sequence[int], cpu_seconds: Sequence[float], gpu_seconds: Sequence[float]
) -> tuple[int, int]:
    """Return `(start, end)` such that the GPU should take each size with `start < size <= end`.

    The range maximizes the geometric mean speedup over the CPU, interpolated between the ascending `sizes`.
    `end` is UNLIMITED if the range includes the largest size, and so are both if the range is empty.
    """
    if not sizes:
        return UNLIMITED, UNLIMITED
    grid = np.geomspace(sizes[0], sizes[-1], INTERPOLATION_STEPS * (len(sizes) - 1) + 1)
    log_speedups = np.log(np.divide(cpu_seconds, gpu_seconds) / MIN_GPU_SPEEDUP)
    totals = np.cumsum([0, *np.interp(np.log(grid), np.log(sizes), log_speedups)])
    stop = int(np.argmax(totals - np.minimum.accumulate(totals)))
    if stop == 0:
        return UNLIMITED, UNLIMITED
    start = int(np.argmin(totals[:stop]))
    return round(grid[start]) - 1, UNLIMITED if stop == len(grid) else round(grid[stop - 1])


def load_or_measure(name: str, measure: Callable[[], int], **conditions: object) -> int:
    """`load_or_measure_values`, for a single integer."""
    return load_or_measure_values(name, lambda: [measure()], **conditions)[0]


def load_or_measure_values(name: str, measure: Callable[[], list[int]], **conditions: object) -> list[int]:
    """Return the integers that are cached for `name` and `conditions`, or call `measure` and cache its result.

    `conditions` are whatever changes the result, such as the GPU, the thread count and the dtype; each needs a
    stable `repr`. The CPU and the version of this package are always part of the key.
    """
    key = repr((sorted(conditions.items()), _describe_cpu(), compute_source_digest(__name__)))
    path = get_cache_directory() / f"{name}-{_compute_digest(key)}.calibration"
    values = _load_values(path)
    if values is None:
        values = measure()
        with contextlib.suppress(OSError):
            store_cache_file(path, _encode_values(values), MAX_CACHED_FILES)
    return values


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _encode_values(values: list[int]) -> bytes:
    text = " ".join(map(str, values))
    return f"{text} {_compute_digest(text)}\n".encode()


def _load_values(path: Path) -> list[int] | None:
    """Return None if the file is missing, expired or damaged."""
    try:
        if abs(time.time() - path.stat().st_mtime) > MAX_AGE_SECONDS:
            return None
        content = path.read_bytes()
        values = [int(word) for word in content.split()[:-1]]
    except (OSError, ValueError):
        return None
    return values if content == _encode_values(values) else None


@functools.cache
def _describe_cpu() -> str:
    """Machines can share a home directory, and so the cache."""
    model = ""
    with contextlib.suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        model = next((line for line in lines if line.startswith(("model name", "CPU part"))), "")
    return f"{platform.machine()}, {os.cpu_count()} cores, {model.strip()}"
