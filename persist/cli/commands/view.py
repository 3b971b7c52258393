"""`persist view`: shows the motion in a file, or in a service's streams, on a web page."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from persist.cli.options import common, scoring
from persist.cli.options.groups import expand_option_groups
from persist.cli.options.parsers import validate_positive

if TYPE_CHECKING:
    from persist.motion.tracker import MotionSettings

app = typer.Typer()


@app.command("view")
@expand_option_groups
def view_motion(
    context: typer.Context,
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help=f"{common.FILE_HELP} Without it, a service's.")
    ] = None,
    speed: Annotated[
        float | None,
        typer.Option(
            metavar="FACTOR",
            callback=validate_positive,
            help="Play FILE at this multiple of real time. The default is 1.",
        ),
    ] = None,
    port: Annotated[
        int,
        typer.Option("--port", metavar="PORT", min=0, max=65_535, help="On loopback. 0 picks a free port."),
    ] = 0,
    create_settings: Callable[[], "MotionSettings"] = scoring.create_motion_settings,
    columns: common.Columns = None,
    stream: common.Stream = None,
    time_unit: common.TimeUnit = None,
    address: common.Address = None,
    deadline: scoring.Deadline = 0.5,
    key: common.Key = None,
    service_key: common.ServiceKey = None,
) -> None:
    """Watch a file's or a service's motion in a browser, until Ctrl-C."""
    scoring.validate_source_options(context, file, columns, stream)
    if speed is not None and not file:
        raise typer.BadParameter("it paces a FILE, so give one", param_hint="'--speed'")
    settings = create_settings()
    from persist.motion.tracker import SearchCache

    with closing(SearchCache(settings)) as searches:
        if file:
            from persist.cli.live_page.file_source import FileSource
            from persist.files import open_particles

            open_file = partial(
                open_particles, file, columns, time_unit, stream=stream, polarity=settings.polarity
            )
            with open_file() as particles:
                FileSource(particles, open_file, searches, speed or 1.0).serve_page(port)
        else:
            from persist.cli.live_page.service_source import ServiceAccess, ServiceSource

            access = ServiceAccess(address, key, service_key)
            ServiceSource(access, searches, deadline, time_unit).serve_page(port)
