"""Tracks the motion in a particle file, for `motion` and `view`."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from persist.array_types import Array
from persist.files import ParticleFile
from persist.motion.search import Motion
from persist.motion.tracker import SearchCache, Sensor, StreamTracker, compute_extent


def create_file_tracker(
    particles: ParticleFile,
    reopen_file: Callable[[], ParticleFile],
    searches: SearchCache,
    log_message: Callable[[str], None],
) -> StreamTracker:
    """Logs what is assumed about the file. If no sensor is stated, it reads the file once to find the extent."""
    log_message(particles.reading)
    particles.require_time_unit()
    if particles.time_unit_assumed:
        log_message(f"times in {particles.time_unit} (assumed; --time-unit sets it)")
    extent = None
    # Scores are comparable only if all windows share one sensor size. A pipe cannot be read twice.
    if not searches.settings.resolve_sensor(particles.sensor) and particles.path.is_file():
        extent = _scan_extent(reopen_file)
    tracker = StreamTracker(searches, particles.sensor, particles.time_unit, log_message, extent)
    log_message(searches.describe_backend())
    return tracker


def track_batches(tracker: StreamTracker, batches: Iterable[Array]) -> Iterator[Motion]:
    """Yields a result for every window, including the last, partial one."""
    complete_windows = chain.from_iterable(map(tracker.add_events, batches))
    for window in chain(complete_windows, tracker.windows.flush()):
        if motion := tracker.find_motion(window, tracker.fit_sensor(window)):
            yield motion


def _scan_extent(open_file: Callable[[], ParticleFile]) -> Sensor:
    extent = (1, 1)
    with open_file() as particles:
        for batch in particles:
            extent = compute_extent(batch, extent)
    return extent
