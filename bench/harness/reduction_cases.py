"""The inputs of the reduction suites, which persist and every baseline share."""

from typing import NamedTuple

import numpy as np

from bench.harness.rows import Row
from persist import scene
from persist.array_types import Array
from persist.reductions import Gate, Histogram, Nearest, Reduction

SENSOR_BINS = (240, 180)
GPU_BULK_PAIRS = 1 << 33
CPU_BULK_PAIRS = 1 << 27


class ReductionCase(NamedTuple):
    name: str  # "nearest", "gate" or "histogram"
    matrix_count: int
    particle_count: int
    dtype: str = "float32"
    k: int = 1
    hits_per_particle: float = 1.0  # roughly
    bins: tuple[int, int] = SENSOR_BINS

    def to_row(self) -> Row:
        return {"reduction": self.name, "workload": self.describe()}

    def describe(self) -> str:
        detail = {
            "nearest": f"Nearest(k={self.k})",
            "gate": f"Gate, {self.hits_per_particle:g} hits a particle",
            "histogram": "Histogram {}x{}".format(*self.bins),
        }[self.name]
        return f"{detail}, M = {self.matrix_count:,}, N = {self.particle_count:,}, {self.dtype}"


class Inputs(NamedTuple):
    bank: Array
    offsets: Array
    particles: Array
    reduction: Reduction
    half_width: float  # of the gate


def make_inputs(case: ReductionCase) -> Inputs:
    """Nearest and Gate compare with random affine models. A histogram warps a moving circle by velocities."""
    random = np.random.default_rng(0)
    offsets = random.normal(size=(case.matrix_count, 3)).astype(case.dtype)
    if case.name == "histogram":
        bank = np.tile(np.eye(3, dtype=case.dtype), (case.matrix_count, 1, 1))
        bank[:, :2, 2] = random.uniform(-800, 800, (case.matrix_count, 2))
        particles = scene.moving_circle(case.particle_count).astype(case.dtype)
        histogram = Histogram(case.bins, [(-0.5, size - 0.5) for size in scene.SENSOR])
        return Inputs(bank, np.zeros_like(offsets), particles, histogram, 0)
    bank = random.normal(size=(case.matrix_count, 3, 3)).astype(case.dtype)
    particles = random.standard_normal((case.particle_count, 3), np.dtype(case.dtype))
    if case.name == "nearest":
        return Inputs(bank, offsets, particles, Nearest(case.k, offsets=offsets), 0)
    sample = np.einsum("mij,nj->nmi", bank[:512], random.normal(size=(512, 3))) + offsets[:512]
    fraction = case.hits_per_particle / case.matrix_count
    half_width = (
        np.inf if fraction >= 1 else float(np.float32(np.quantile(np.abs(sample).max(axis=2), fraction)))
    )
    half_width = half_width if fraction else 0
    return Inputs(bank, offsets, particles, Gate(-half_width, half_width, offsets=offsets), half_width)


def list_gpu_bulk_cases(is_quick: bool) -> list[ReductionCase]:
    pair_count = GPU_BULK_PAIRS >> (12 if is_quick else 0)
    return [
        ReductionCase(name, matrix_count, pair_count // matrix_count)
        for name in ("nearest", "gate")
        for matrix_count in (1024, 16_384)
    ]


def list_cpu_bulk_cases(is_quick: bool) -> list[ReductionCase]:
    particle_count = CPU_BULK_PAIRS // 1024 >> (8 if is_quick else 0)
    cases = [ReductionCase(name, 1024, particle_count) for name in ("nearest", "gate")]
    return [*cases, ReductionCase("histogram", 1024, particle_count // 4)]


def compute_rates(case: ReductionCase, seconds: float) -> Row:
    pair_count = case.matrix_count * case.particle_count
    return {"call_us": round(seconds * 1e6, 2), "g_pairs_per_s": round(pair_count / seconds / 1e9, 3)}
