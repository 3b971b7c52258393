"""Examines this machine: its GPU, why that is unusable if it is, and which backend suits a bank."""

import contextlib
import math
import statistics
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from persist.array_types import Array
from persist.engine.engine import Engine
from persist.errors import BackendError, BackendFailure
from persist.reductions import Gate, Histogram, Nearest

BACKENDS = ("cpu", "launch", "gpu", "hybrid")  # in order of preference: earlier ones use the GPU less
BATCH_SIZE = 64
MEASURE_SECONDS = 0.15  # for each figure
REDUCTION_SECONDS = 0.04
REDUCTION_PAIRS = 1 << 26  # of one batch
MAX_HISTOGRAM_CELLS = 1 << 24  # of all matrices
SUSTAINED_BUFFERS = 8  # enough that filling and emptying the pipeline hardly counts
TIE_FACTOR = 1.15  # timings this close may swap order in the next run
SYSFS = Path("/sys")

_INSTALL_COMMAND = 'pip install ".[cu12]" in the source directory, or ".[cu13]" for driver 580 or newer'
HINTS = {
    BackendFailure.NO_CUDA_PACKAGES: f"with an NVIDIA card, run {_INSTALL_COMMAND}",
    BackendFailure.NO_DRIVER: "with an NVIDIA card, install its driver; in a container, add --gpus all",
    BackendFailure.NO_DEVICE: "check nvidia-smi and CUDA_VISIBLE_DEVICES; after a driver update, reboot",
    BackendFailure.DEVICE_TOO_OLD: "use a Volta card or newer; CUDA_VISIBLE_DEVICES chooses among several",
    BackendFailure.NO_COOPERATIVE_LAUNCH: "use backend launch, or a GPU that supports cooperative launches",
    BackendFailure.COMPILATION_FAILED: f"in a fresh environment, run {_INSTALL_COMMAND}",
    BackendFailure.OUT_OF_MEMORY: "end other programs that use the GPU, or use a smaller bank",
    BackendFailure.OTHER: "see in nvidia-smi whether another program holds the GPU, and update the driver",
}


@dataclass(frozen=True)
class GpuInfo:
    """A value that the system does not report is None. A virtual machine may also misreport the link."""

    name: str
    capability: str
    multiprocessors: int
    watchdog: bool
    driver: str | None
    cuda: str
    bus_id: str
    link: str | None
    best_link: str | None


@dataclass(frozen=True)
class Timing:
    """Medians, with borrowed results. Equal checksums mean the same bits."""

    backend: str
    lone_us: float
    batch_us: float
    particles_per_s: float
    gb_per_s: float
    checksum: int

    def get_costs(self) -> dict[str, float]:
        return {
            "for one particle": self.lone_us,
            f"for batches of {BATCH_SIZE}": self.batch_us,
            "for a sustained stream": 1 / self.particles_per_s,
        }


@dataclass(frozen=True)
class ReductionTiming:
    """Medians. `is_right` says that the results have the CPU's bits."""

    reduction: str
    backend: str
    particle_us: float
    particles_per_s: float
    is_right: bool


@dataclass(frozen=True)
class Problem:
    backends: list[str]
    cause: str
    cure: str


@dataclass(frozen=True)
class Advice:
    backend: str
    why: str


@dataclass(frozen=True)
class Report:
    """`wrong` names the backends whose bits differ from the CPU's."""

    matrices: int
    dtype: str
    cpu: str
    card: GpuInfo | None
    problems: list[Problem]
    timings: list[Timing]
    wrong: list[str]
    advice: Advice
    reductions: list[ReductionTiming] = field(default_factory=list)


def run_diagnostics(bank: Array, dtype: str = "float64") -> Report:
    """One engine is open at a time, so that none competes with another for the GPU or the cores."""
    with Engine(bank, "cpu", dtype) as engine:
        cpu = engine.stats()["device"]
        timings = [measure_backend(engine)]
    problems: dict[str, Problem] = {}
    for backend in BACKENDS[1:]:
        try:
            with Engine(bank, backend, dtype) as engine:
                timings.append(measure_backend(engine))
        except Exception as error:  # a broken CUDA installation can raise anything, which is then reported
            cause = _describe_cause(error)
            reason = error.reason if isinstance(error, BackendError) else BackendFailure.OTHER
            problems.setdefault(cause, Problem([], cause, HINTS[reason])).backends.append(backend)
    reductions = list(measure_reductions(bank, dtype, any(timing.backend == "gpu" for timing in timings)))
    gpu_info = query_gpu_info()  # last, because an idle GPU lowers its link speed
    correct = [timing for timing in timings if timing.checksum == timings[0].checksum]
    wrong = [timing.backend for timing in timings if timing not in correct]
    if "gpu" not in wrong and not all(timing.is_right for timing in reductions):
        wrong.append("gpu")
    advice = recommend_backend([timing for timing in correct if timing.backend not in wrong])
    return Report(
        len(bank), dtype, cpu, gpu_info, list(problems.values()), timings, wrong, advice, reductions
    )


class _Slowdown(NamedTuple):
    factor: float
    faster_backend: str
    workload: str

    def __str__(self) -> str:
        return f"{self.factor:.1f}x as long as {self.faster_backend} {self.workload}"


def recommend_backend(timings: Sequence[Timing]) -> Advice:
    """Choose the backend with the smallest worst-case slowdown. A tie goes to the earlier one."""
    if len(timings) == 1:
        return Advice(timings[0].backend, "it is the only one that works here")
    worst = {
        timing.backend: max(
            _Slowdown(cost / other.get_costs()[workload], other.backend, workload)
            for workload, cost in timing.get_costs().items()
            for other in timings
        )
        for timing in timings
    }
    max_tied_factor = TIE_FACTOR * min(worst.values()).factor
    chosen = next(backend for backend, slowdown in worst.items() if slowdown.factor <= max_tied_factor)
    if worst[chosen].factor <= TIE_FACTOR:
        reason = f"it is the fastest, or within {TIE_FACTOR - 1:.0%} of it, in all three measures"
    else:
        reason = f"none wins everywhere, and at worst it takes {worst[chosen]}"
    runner_up = min((backend for backend in worst if backend != chosen), key=worst.__getitem__)
    if worst[runner_up].factor <= max_tied_factor:
        return Advice(chosen, f"{reason}; {runner_up} does as well, but asks more of the GPU")
    return Advice(chosen, f"{reason}; the next best, {runner_up}, takes {worst[runner_up]}")


def measure_particle_latency_us(engine: Engine) -> float:
    """Return the median time to project one particle, with a borrowed result."""
    particle = np.array([120, 90, 0.05], engine.dtype)
    return 1e6 * _measure_median_seconds(lambda: engine.project(particle, copy=False))


def measure_backend(engine: Engine) -> Timing:
    row_count = engine.buffer_particles
    particles = (
        np.random.default_rng(0).uniform(0, 1000, (max(row_count, BATCH_SIZE), 3)).astype(engine.dtype)
    )
    single = particles[0]
    full_buffer = particles[:row_count]
    # With a very large bank, even a small batch exceeds an output buffer.
    chunks = [
        particles[start : min(start + row_count, BATCH_SIZE)] for start in range(0, BATCH_SIZE, row_count)
    ]

    def project_batch() -> None:
        for chunk in chunks:
            engine.project(chunk, copy=False)

    def run_stream() -> None:
        for _ in engine.stream([full_buffer] * SUSTAINED_BUFFERS, copy=False):
            pass

    # Small and large work take different paths, so each is checked. That also warms them.
    checksum = 0
    for workload in (single, chunks[-1]):
        checksum = zlib.crc32(engine.project(workload, copy=False).tobytes(), checksum)
    for block in engine.stream([full_buffer, full_buffer[::-1]], copy=False):
        checksum = zlib.crc32(block.tobytes(), checksum)

    lone_us = measure_particle_latency_us(engine)
    batch_us = 1e6 * _measure_median_seconds(project_batch)
    rate = row_count * SUSTAINED_BUFFERS / _measure_median_seconds(run_stream)
    gb_per_s = rate * engine.matrices * 3 * engine.dtype.itemsize / 1e9
    return Timing(engine.stats()["backend"], lone_us, batch_us, rate, gb_per_s, checksum)


def measure_reductions(bank: Array, dtype: str, has_gpu: bool) -> Iterator[ReductionTiming]:
    """The gate and the histogram are fitted to the bank, so that some pairs fall inside them."""
    particles = (
        np.random.default_rng(0)
        .uniform(0, 1000, (max(REDUCTION_PAIRS // max(len(bank), 64), 1), 3))
        .astype(dtype)
    )
    sample = np.abs(np.einsum("mij,nj->nmi", bank[:256], particles[:256])).max(axis=2)
    half_width, extent = np.clip(np.quantile(sample, [min(1 / len(bank), 0.5), 0.9]), 1e-6, 1e30).tolist()
    bin_count = max(min(math.isqrt(MAX_HISTOGRAM_CELLS // len(bank)), 64), 1)
    for reduction in (
        Nearest(),
        Gate(-half_width, half_width),
        Histogram(bin_count, [(-extent, extent)] * 2),
    ):
        expected = None
        for backend in ("cpu", "gpu") if has_gpu else ("cpu",):
            with Engine(bank, backend, dtype, reduction=reduction) as engine:
                results = [
                    np.asarray(field).tobytes()
                    for part in (particles, particles[0])
                    for field in engine.reduce(part)
                ]
                expected = expected or results
                yield ReductionTiming(
                    type(reduction).__name__,
                    backend,
                    1e6 * _measure_median_seconds(partial(engine.reduce, particles[0]), REDUCTION_SECONDS),
                    len(particles)
                    / _measure_median_seconds(partial(engine.reduce, particles), REDUCTION_SECONDS),
                    results == expected,
                )


def query_gpu_info() -> GpuInfo | None:
    """Return None if no GPU can be opened. Starting an engine reports the reason."""
    try:
        from persist.gpu.driver import Gpu

        gpu = Gpu()
    except Exception:
        return None
    with contextlib.closing(gpu):
        return GpuInfo(
            name=gpu.name,
            capability="{}.{}".format(*gpu.capability),
            multiprocessors=gpu.get_attribute("MULTIPROCESSOR_COUNT"),
            watchdog=gpu.has_watchdog,
            driver=_read_sysfs("module/nvidia/version"),
            cuda=f"{gpu.driver_version // 1000}.{gpu.driver_version % 1000 // 10}",
            bus_id=gpu.bus_id,
            link=_describe_link(gpu.bus_id, "current"),
            best_link=_describe_link(gpu.bus_id, "max"),
        )


def _describe_cause(error: Exception) -> str:
    """Omit the engine's prefix, which names the backend and so would differ for the same cause."""
    if not isinstance(error, BackendError):
        return f"{type(error).__name__}: {error}"
    return str(error.__cause__ if isinstance(error.__cause__, BackendError) else error)


def _measure_median_seconds(workload: Callable[[], object], seconds: float = MEASURE_SECONDS) -> float:
    durations: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(durations) < 3 or time.perf_counter() < deadline:
        start_time = time.perf_counter()
        workload()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def _describe_link(bus_id: str, link_state: str) -> str | None:
    prefix = f"bus/pci/devices/{bus_id.lower()}/{link_state}_link"
    speed = _read_sysfs(f"{prefix}_speed")
    width = _read_sysfs(f"{prefix}_width")
    if not speed or "GT/s" not in speed or width in (None, "0", "255"):  # how Linux reports "unknown"
        return None
    return f"{speed.removesuffix(' PCIe')} x{width}"


def _read_sysfs(name: str) -> str | None:
    try:
        return (SYSFS / name).read_text().strip()
    except OSError:
        return None
