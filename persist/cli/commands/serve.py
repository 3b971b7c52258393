"""`persist serve`: runs the service until a signal stops it."""

import gc
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from persist.cli.options import common, serving
from persist.cli.options.groups import expand_option_groups
from persist.cli.output import logs
from persist.cli.output.formatting import format_engine_summary, format_undelivered
from persist.cli.output.terminal import print_stderr, print_stdout
from persist.cli.runtime import signals
from persist.cli.runtime.imports import suspend_gc
from persist.options import Options

if TYPE_CHECKING:
    from persist.service import Service, Settings

app = typer.Typer()


@app.command("serve")
@expand_option_groups
def run_service(
    transforms: common.Transforms,
    address: common.Address = None,
    dtype: common.Dtype = "float64",
    create_options: Callable[[], Options] = serving.create_compute_options,
    create_settings: Callable[[], "Settings"] = serving.create_service_settings,
    pull: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Also accept particles from plain PUSH sockets.")
    ] = None,
    pub: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Also publish blocks to plain SUB sockets.")
    ] = None,
    key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The service's .key_secret file. Enables CURVE.")
    ] = None,
    allow: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="A client's public .key file, or a directory of them. Repeatable."),
    ] = None,
    metrics: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help="Serve /metrics, /live and /ready over HTTP at HOST:PORT, or a PORT on loopback.",
        ),
    ] = None,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        typer.Option(
            callback=logs.set_level, case_sensitive=False, help="The minimum level logged to stderr."
        ),
    ] = "info",
) -> None:
    """Project what producers push, and deliver it to consumers."""
    with suspend_gc():
        from persist.files import read_bank
        from persist.service import Service

    settings = replace(
        create_settings(),
        address=address,
        pull=pull,
        pub=pub,
        key=key,
        allow=tuple(allow or ()),
        metrics=metrics,
    )
    with (
        Service(read_bank(transforms), settings, dtype, create_options()) as service,
        signals.defer_interrupts(service.stop),
    ):
        signals.raise_if_interrupted()
        gc.freeze()  # a full collection would scan all of numba's objects, and stall the stream
        print_stdout(_format_ready_line(service))
        undelivered_count = service.run()
    print_stderr(f"stopped with {format_undelivered(undelivered_count)}")


def _format_ready_line(service: "Service") -> str:
    optional_endpoints = {"pull": service.pull, "pub": service.pub, "metrics": service.metrics}
    endpoints = [f"{name} {address}" for name, address in optional_endpoints.items() if address]
    return ", ".join([f"ready at {service.address}", *endpoints, format_engine_summary(service.stats())])
