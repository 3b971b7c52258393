"""The sizes and durations of a run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

MIB = 1 << 20
OUTPUT_BUFFER_BYTES = 32 * MIB  # the default of Engine(buffer_bytes=...)
BATCH_SIZES = (1, 8, 64, 1024)
# Particles per second with irregular arrivals: low enough that few particles queue.
ARRIVAL_RATE = 5_000
SOCKET_ARRIVAL_RATE = 2_000


class Case(NamedTuple):
    """A bank and the number of particles in one call."""

    dtype: str = "float32"
    matrix_count: int = 1024
    batch_size: int = 1

    @property
    def bytes_per_particle(self) -> int:
        return 3 * self.matrix_count * np.dtype(self.dtype).itemsize

    def to_row(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "matrices": self.matrix_count, "batch": self.batch_size}

    def expand_batch_sizes(self, batch_sizes: tuple[int, ...] = BATCH_SIZES) -> list["Case"]:
        """Returns this case at each of `batch_sizes` whose result fits one output buffer."""
        max_batch_size = OUTPUT_BUFFER_BYTES // self.bytes_per_particle
        return [self._replace(batch_size=size) for size in batch_sizes if size <= max_batch_size]


DEFAULT_CASE = Case()


@dataclass(frozen=True)
class RunConfig:
    """The fields from `backend` on are command-line options."""

    dtypes: tuple[str, ...] = ("float32", "float64")
    matrix_counts: tuple[int, ...] = (64, 1024, 16_384, 262_144)
    offered_rates: tuple[float, ...] = (3e3, 1e4, 3e4, 1e5, 2e5, 5e5, 1e6, 2e6, 3e6, 3.5e6, 4e6, 6e6)
    base_seconds: float = 0.04  # the duration of an ordinary row; the other durations are multiples
    swap_count: int = 31
    round_count: int = 5
    is_quick: bool = False
    has_gpu: bool = False
    backend: str = "cpu"
    hold_seconds: float = 60
    seconds: float | None = None  # each suite that reads it has its own default
    speed: float = 2
    subjects: tuple[str, ...] = ()
    cpp: Path | None = None
    recordings: Path | None = None
    baseline: Path | None = None

    def list_banks(self) -> list[Case]:
        return [Case(dtype, matrix_count) for dtype in self.dtypes for matrix_count in self.matrix_counts]

    def get_duration(self, case: Case) -> float:
        """Returns the seconds to time `case` for. Single particles get more, for their tail percentiles."""
        if case == DEFAULT_CASE:
            return 12 * self.base_seconds
        return 2 * self.base_seconds if case.batch_size == 1 else self.base_seconds


QUICK_CONFIG = RunConfig(
    dtypes=("float32",),
    matrix_counts=(64, 1024),
    offered_rates=(1e4, 1e5),
    base_seconds=0.004,
    swap_count=3,
    round_count=1,
    is_quick=True,
    hold_seconds=1,
    seconds=0.01,
)
