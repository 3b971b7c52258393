"""Progress bars on stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from persist.files import ParticleFile

type UpdateProgress = Callable[[int, float | None], None]


class TrackedBatches:
    """Iterates over a file's batches, and converts a count of processed particles to a fraction of the file."""

    def __init__(self, file: "ParticleFile") -> None:
        self._file = file
        self._read_count = 0

    def __iter__(self) -> Iterator["NDArray[Any]"]:
        for batch in self._file:
            self._read_count += len(batch)
            yield batch

    def estimate_fraction(self, processed_count: int) -> float:
        """Processing lags behind reading, so the file's own fraction is scaled down."""
        return self._file.fraction * processed_count / max(self._read_count, 1)


@contextmanager
def show_progress(label: str, counts: bool = True) -> Iterator[UpdateProgress]:
    """Yield `update(particle_count, fraction)`, which draws a bar if stderr is a terminal.

    `fraction` is None when the total is unknown. `counts=False` hides the particle count.
    """
    if not sys.stderr.isatty():
        yield lambda particle_count, fraction: None
        return

    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn(label),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[particle_count]:,} particles" if counts else ""),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=5,
    ) as bar:
        task = bar.add_task(label, total=None, particle_count=0)
        yield lambda particle_count, fraction: bar.update(
            task, particle_count=particle_count, completed=fraction, total=None if fraction is None else 1
        )
