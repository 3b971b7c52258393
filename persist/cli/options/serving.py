"""The option groups that `serve` and `cluster up` share."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from persist.cli.options.common import Backend, Lease, MaxSms, Pause
from persist.cli.options.parsers import convert_ms_to_seconds, validate_non_negative, validate_store_size
from persist.limits import MIB
from persist.options import Options

if TYPE_CHECKING:
    from persist.service import Settings

Idle = Annotated[
    Literal["park", "spin"], typer.Option(help="park frees the GPU after a second without work.")
]
Store = Annotated[
    float, typer.Option(metavar="MIB", callback=validate_store_size, help="Memory for undelivered particles.")
]
Grace = Annotated[
    float,
    typer.Option(
        metavar="SECONDS", callback=validate_non_negative, help="How long a client may stay disconnected."
    ),
]
Drain = Annotated[
    float,
    typer.Option(
        metavar="SECONDS", callback=validate_non_negative, help="How long to keep delivering at shutdown."
    ),
]
Lossy = Annotated[
    bool,
    typer.Option("--lossy/--no-lossy", help="Discard particles while no blocking consumer is connected."),
]
Insecure = Annotated[
    bool,
    typer.Option("--insecure/--no-insecure", help="Without keys, admit other users and machines over TCP."),
]


def create_compute_options(
    backend: Backend = "auto",
    idle: Idle = "park",
    max_sms: MaxSms = None,
    lease: Lease = None,
    pause: Pause = None,
) -> Options:
    return Options(backend, idle, max_sms, convert_ms_to_seconds(lease), convert_ms_to_seconds(pause))


def create_service_settings(
    store: Store = 256, grace: Grace = 10, drain: Drain = 5, lossy: Lossy = False, insecure: Insecure = False
) -> "Settings":
    from persist.service import Settings

    return Settings(store_bytes=int(store * MIB), grace=grace, drain=drain, lossy=lossy, insecure=insecure)
