"""`persist motion`: estimates the motion in each window of a file, or of a service's particles."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from persist.cli.options import common, scoring
from persist.cli.options.groups import expand_option_groups
from persist.cli.output.motion_report import MotionReport
from persist.cli.output.terminal import print_stderr
from persist.cli.runtime import signals

if TYPE_CHECKING:
    from persist.motion.live import LiveTracker, MotionResult
    from persist.motion.tracker import MotionSettings

app = typer.Typer()


@app.command("motion")
@expand_option_groups
def estimate_motion(
    context: typer.Context,
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help=f"{common.FILE_HELP} Without it, a service's.")
    ] = None,
    create_settings: Callable[[], "MotionSettings"] = scoring.create_motion_settings,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each window.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="OUT.png", help="Plot the window with the highest gain.")
    ] = None,
    plot_window: Annotated[
        int | None, typer.Option(metavar="INDEX", min=0, help="Make --plot show this window instead.")
    ] = None,
    plot_history: Annotated[
        Path | None,
        typer.Option(metavar="OUT.pdf", help="Plot the estimates against time, with their uncertainty."),
    ] = None,
    images: Annotated[
        Path | None, typer.Option(metavar="OUT.npy|OUT.mp4", help="Write every window's sharpened image.")
    ] = None,
    columns: common.Columns = None,
    stream: common.Stream = None,
    time_unit: common.TimeUnit = None,
    address: common.Address = None,
    deadline: scoring.Deadline = 0.5,
    key: common.Key = None,
    service_key: common.ServiceKey = None,
) -> None:
    """Find the motion that sharpens each window of events."""
    if as_json and as_csv:
        raise typer.BadParameter("give either it or --json, not both", param_hint="'--csv'")
    scoring.validate_source_options(context, file, columns, stream)
    if plot_window is not None and not plot:
        raise typer.BadParameter(
            "it selects the window for --plot, so give that", param_hint="'--plot-window'"
        )
    settings = create_settings()
    from persist.cli.output.motion_figures import FigurePaths, MotionFigures
    from persist.motion.tracker import SearchCache

    figure_paths = FigurePaths(plot, plot_window, plot_history, images)
    report = MotionReport("json" if as_json else "csv" if as_csv else "table")
    with closing(SearchCache(settings)) as searches, MotionFigures(figure_paths, searches) as figures:
        if file:
            from persist.cli.runtime.file_tracking import create_file_tracker, track_batches
            from persist.files import open_particles

            open_file = partial(
                open_particles, file, columns, time_unit, stream=stream, polarity=settings.polarity
            )
            with open_file() as particles:
                file_tracker = create_file_tracker(particles, open_file, searches, print_stderr)
                for motion in track_batches(file_tracker, particles):
                    signals.raise_if_interrupted()
                    report.add_motion(motion)
                    figures.add_motion(motion)
        else:
            from persist.clients import Consumer
            from persist.motion.live import LiveListener, LiveTracker

            consumer = Consumer(address, transforms="particles", key=key, service_key=service_key)
            # An exception between acknowledging a block and reporting its windows would lose them.
            with (
                signals.defer_interrupts(),
                consumer,
                closing(
                    LiveTracker(consumer, searches, deadline, LiveListener(print_stderr), time_unit)
                ) as tracker,
            ):
                print_stderr(f"connected to {consumer.address}, {searches.describe_backend()}")
                for result in _poll_until_stopped(tracker):
                    report.add_motion(result.motion, producer=result.producer, t0=result.t0)
                    figures.add_motion(result.motion, result.producer)
        if not report.row_count:
            print_stderr("there were no events")
        figures.finish()


def _poll_until_stopped(tracker: "LiveTracker") -> Iterator["MotionResult"]:
    while not (tracker.is_closed or signals.is_interrupted()):
        yield from tracker.poll()
    yield from tracker.finish()
