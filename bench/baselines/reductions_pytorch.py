"""Nearest and Gate in PyTorch, eager and compiled, from a NumPy array to NumPy arrays. The best variant counts."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from bench.harness import reduction_cases, timing
from bench.harness.config import RunConfig
from bench.harness.reduction_cases import Inputs
from bench.harness.rows import Recorder, WrongResult
from persist import Engine
from persist.array_types import Array

CHUNK_PAIRS = {"eager": 1 << 27, "compiled": 1 << 30}  # bounded by memory, and by 32-bit indices


def _project_elementwise(particles: Any, columns: Any) -> list[Any]:
    """The form that the compiler fuses. `columns` is (3, 4, M)."""
    x, y, t = particles[:, 0:1], particles[:, 1:2], particles[:, 2:3]
    return [row[0] * x + row[1] * y + row[2] * t + row[3] for row in columns]


def _project_with_matmul(particles: Any, columns: Any) -> Any:
    weights = columns[:, :3].permute(1, 0, 2).reshape(3, -1)
    return torch.addmm(columns[:, 3].reshape(-1), particles, weights).view(len(particles), 3, -1)


def _find_nearest_fused(particles: Any, columns: Any, half_width: float) -> Any:
    u, v, w = _project_elementwise(particles, columns)
    return (u * u + v * v + w * w).min(dim=1)


def _mark_hits_fused(particles: Any, columns: Any, half_width: float) -> Any:
    u, v, w = ((q >= -half_width) & (q < half_width) for q in _project_elementwise(particles, columns))
    return u & v & w


def _find_nearest_eager(particles: Any, columns: Any, half_width: float) -> Any:
    return _project_with_matmul(particles, columns).square_().sum(dim=1).min(dim=1)


def _mark_hits_eager(particles: Any, columns: Any, half_width: float) -> Any:
    q = _project_with_matmul(particles, columns)
    return ((q >= -half_width) & (q < half_width)).all(dim=1)


def _reduce(
    name: str, kernel: Callable[..., Any], inputs: Inputs, columns: Any, step: int, pinned: Any
) -> list[Array]:
    source = torch.from_numpy(inputs.particles)
    particles = source.cuda() if pinned is None else pinned.copy_(source).cuda(non_blocking=True)
    parts: list[tuple[Any, ...]] = []
    for first in range(0, len(particles), step):
        chunk = particles[first : first + step]
        result = kernel(chunk, columns, inputs.half_width)
        if name == "nearest":
            parts.append((result[1].int(), result[0]))
        else:
            rows, matrices = result.nonzero(as_tuple=True)
            selected = columns[:, :, matrices]
            q = (selected[:, :3] * chunk[rows].T).sum(dim=1) + selected[:, 3]
            parts.append((rows + first, matrices.int(), q.T))
    # With non_blocking, PyTorch takes the results from its pool of pinned memory.
    results = [torch.cat(column).to("cpu", non_blocking=True) for column in zip(*parts, strict=True)]
    torch.cuda.synchronize()
    return [result.numpy() for result in results]


def _check_result(name: str, result: list[Array], inputs: Inputs) -> None:
    """PyTorch rounds differently, so a few near ties may differ."""
    with Engine(inputs.bank, "cpu", "float32", reduction=inputs.reduction) as engine:
        expected = engine.reduce(inputs.particles[:2000])
    if name == "nearest":
        is_right = (result[0][:2000] == expected.indices[:, 0]).mean() > 0.99
    else:
        is_right = abs(np.count_nonzero(result[0] < 2000) - len(expected.matrix_indices)) <= 3
    if not is_right:
        raise WrongResult(f"PyTorch's {name} differs from persist's")


def run(recorder: Recorder, config: RunConfig) -> None:
    kernels = {
        ("nearest", "eager"): _find_nearest_eager,
        ("gate", "eager"): _mark_hits_eager,
        ("nearest", "compiled"): torch.compile(_find_nearest_fused, dynamic=False),
        ("gate", "compiled"): torch.compile(_mark_hits_fused, dynamic=False),
    }
    for case, mode in itertools.product(reduction_cases.list_gpu_bulk_cases(config.is_quick), CHUNK_PAIRS):
        inputs = reduction_cases.make_inputs(case)
        with recorder.record_row("reduction-bulk", f"pytorch {mode}", **case.to_row()) as row:
            table = np.concatenate([inputs.bank, inputs.offsets[:, :, None]], axis=2).transpose(1, 2, 0)
            columns = torch.from_numpy(table.copy()).cuda()
            step = CHUNK_PAIRS[mode] // case.matrix_count
            seconds = []
            for pinned in (None, torch.empty(inputs.particles.shape, pin_memory=True)):
                reduce = partial(_reduce, case.name, kernels[case.name, mode], inputs, columns, step, pinned)
                _check_result(case.name, reduce(), inputs)
                seconds.append(timing.measure_median_seconds(reduce, 3 * config.base_seconds))
            row |= reduction_cases.compute_rates(case, min(seconds))
