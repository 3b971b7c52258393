"""The files that `persist motion` writes beside its rows. Each appears only once it is complete."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from persist.cli.output.terminal import print_stderr
from persist.data.time_units import TIME_UNITS
from persist.errors import InputError
from persist.files import NpyWriter
from persist.motion.display.plot import HistoryPoint, save_history_plot, save_window_plot, validate_plot_path
from persist.motion.display.video import VideoWriter, find_ffmpeg
from persist.motion.search import Motion
from persist.motion.tracker import SearchCache
from persist.motion.warps.models import MODELS
from persist.system.atomic_file import create_staging_directory


class FigurePaths(NamedTuple):
    plot: Path | None
    plot_window: int | None  # None selects the window with the highest gain
    history: Path | None
    images: Path | None


@contextmanager
def _stage_file(path: Path) -> Iterator[Path]:
    with create_staging_directory(path) as directory:
        yield directory / path.name
        (directory / path.name).replace(path.resolve())


def _validate_paths(paths: FigurePaths) -> None:
    for option, path in {"--plot": paths.plot, "--plot-history": paths.history}.items():
        if path:
            validate_plot_path(path, option)
    if paths.images:
        if paths.images.suffix not in (".npy", ".mp4") or paths.images.is_dir():
            raise InputError(f"--images {paths.images} must be a file name that ends in .npy or .mp4")
        if paths.images.suffix == ".mp4":
            find_ffmpeg()
    if paths.plot and paths.history and paths.plot.resolve() == paths.history.resolve():
        raise InputError(f"--plot and --plot-history both name {paths.plot}; give each its own file")
    for path in filter(None, (paths.plot, paths.history, paths.images)):
        with create_staging_directory(path):  # raises if the directory is not writable
            pass


def _get_plot_rank(motion: Motion) -> tuple[bool, float]:
    """A complete window ranks above every partial one; then the higher gain wins."""
    return not motion.window.partial, motion.gain or 0


class MotionFigures:
    """Validates the paths at once, so that no search runs for a file that cannot be written."""

    def __init__(self, paths: FigurePaths, searches: SearchCache) -> None:
        _validate_paths(paths)
        self._paths = paths
        self._searches = searches
        self._plotted_motion: Motion | None = None
        self._histories: dict[str, dict[int, HistoryPoint]] = {}  # a later result replaces a partial one
        self._image_stack = ExitStack()
        self._image_writer: NpyWriter | VideoWriter | None = None
        self._image_shape: tuple[int, ...] = ()
        self._image_count = 0

    def add_motion(self, motion: Motion, producer: str | None = None) -> None:
        window = motion.window
        if self._paths.plot and self._should_plot(motion):
            self._plotted_motion = motion
        if self._paths.history and window.start is not None:
            label = (
                f"segment {window.segment}" if producer is None else f"{producer}, segment {window.segment}"
            )
            start_s = window.start * TIME_UNITS[window.time_unit]
            point = HistoryPoint(start_s, window.span_s, motion.estimate, motion.uncertainty)
            self._histories.setdefault(label, {})[window.index] = point
        if self._paths.images:
            self._write_image(motion, self._paths.images)

    def _should_plot(self, motion: Motion) -> bool:
        if self._paths.plot_window is not None:
            return motion.window.index == self._paths.plot_window
        if motion.score is None:
            return False
        return self._plotted_motion is None or _get_plot_rank(motion) > _get_plot_rank(self._plotted_motion)

    def _write_image(self, motion: Motion, path: Path) -> None:
        image = self._searches.render_motion(motion, with_score_map=False).image
        assert image is not None
        if self._image_writer is None:
            self._image_shape = image.shape
            if path.suffix == ".npy":
                self._image_writer = self._image_stack.enter_context(NpyWriter(path, image.shape, np.float32))
            else:
                staged_path = self._image_stack.enter_context(_stage_file(path))
                video = VideoWriter(staged_path, image.shape, self._searches.settings.polarity)
                self._image_writer = self._image_stack.enter_context(video)
        if image.shape != self._image_shape:
            raise InputError(
                f"--images needs one size, but the images changed from shape {self._image_shape} to {image.shape}; "
                "give --sensor"
            )
        self._image_writer.write(image[np.newaxis])
        self._image_count += 1

    def finish(self) -> None:
        """Writes every file that it can, and then raises if there was nothing to put in one."""
        plot, plot_window, history, images = self._paths
        self._image_stack.close()
        failures = []
        if images and self._image_count:
            print_stderr(f"wrote {images}: one image for each of the {self._image_count:,} rows")
        elif images:
            failures.append(f"there is no window, so {images} was not written")
        if history and self._histories:
            histories = {label: list(points.values()) for label, points in self._histories.items()}
            with _stage_file(history) as staged_path:
                save_history_plot(histories, MODELS[self._searches.settings.model], staged_path)
            print_stderr(f"wrote {history}")
        elif history:
            failures.append(f"there is no window, so {history} was not drawn")
        if plot and self._plotted_motion:
            with _stage_file(plot) as staged_path:
                save_window_plot(self._searches.render_motion(self._plotted_motion), staged_path)
            print_stderr(f"wrote {plot}: window {self._plotted_motion.window.index}")
        elif plot and plot_window is not None:
            failures.append(f"there is no window {plot_window}, so {plot} was not drawn")
        elif plot:
            failures.append(
                f"no window has a winner, so {plot} was not drawn; try a larger --window, or --plot-window"
            )
        if failures:
            raise InputError("; ".join(failures))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._image_stack.__exit__(*exception)
