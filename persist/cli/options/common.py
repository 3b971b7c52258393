"""Declares the arguments and options that several commands share, so that they mean the same in each."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from persist.cli.options.parsers import validate_npy_path
from persist.options import MAX_LEASE_SECONDS

FILE_HELP = "Particles: text, NumPy, HDF5, Parquet, a ROS bag, or a camera's or Timepix3 recording."
BANK_HELP = "The matrices: .npy, or text with nine numbers a row, row-major."

# typer does not resolve `type` aliases, so these are plain assignments.
TransportName = Literal["auto", "zmq", "shm"]
TimeUnitName = Literal["s", "ms", "us", "ns"]


def make_output_option(metavar: str, help: str) -> Any:
    return typer.Option("--output", "-o", metavar=metavar, callback=validate_npy_path, help=help)


ParticleFile = Annotated[Path, typer.Argument(metavar="FILE", help=FILE_HELP)]
Transforms = Annotated[Path, typer.Option(metavar="BANK", help=BANK_HELP)]
Backend = Annotated[
    Literal["auto", "gpu", "hybrid", "launch", "cpu"],
    typer.Option(
        help="gpu is the resident kernel; hybrid sends small batches to the CPU; launch starts a kernel for "
        "each call. auto uses gpu if it is usable, else cpu."
    ),
]
Dtype = Annotated[
    Literal["float64", "float32"],
    typer.Option(help="float32 halves the bytes, but merges microsecond timestamps after 17 s."),
]
MaxSms = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="Use at most N of the GPU's multiprocessors. The default is half."),
]
Lease = Annotated[
    float | None,
    typer.Option(
        metavar="MS",
        min=1,
        max=round(1000 * MAX_LEASE_SECONDS),
        help="Milliseconds that one launch stays on the GPU: 50, or 8 under a display watchdog.",
    ),
]
Pause = Annotated[
    float | None,
    typer.Option(
        metavar="MS", min=0, max=1000, help="Milliseconds between leases: 0, or 2 under a display watchdog."
    ),
]
T0 = Annotated[
    str | None,
    typer.Option("--t0", metavar="NUMBER|first", help="Subtract this from every time, in the file's unit."),
]
Columns = Annotated[
    str | None,
    typer.Option(metavar="NAMES", help="The file's columns in order, such as t,x,y,p; _ skips one."),
]
Stream = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The camera, topic, group or chip to read, if the file has several."),
]
TimeUnit = Annotated[
    TimeUnitName | None,
    typer.Option(help="The unit of the particles' times. They are never converted."),
]
Address = Annotated[
    str | None,
    typer.Option(
        "--address",
        metavar="ADDRESS",
        help="ipc://PATH or tcp://HOST:PORT. The default is a socket private to this user.",
    ),
]
Transport = Annotated[
    TransportName,
    typer.Option(help="auto uses shared memory if the service is local and this user's, else ZeroMQ."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one line of JSON.")]
Watch = Annotated[bool, typer.Option("--watch", help="Refresh every second, until Ctrl-C.")]
Key = Annotated[
    Path | None, typer.Option(metavar="FILE", help="This client's .key_secret file, from `persist keygen`.")
]
ServiceKey = Annotated[Path | None, typer.Option(metavar="FILE", help="The service's public .key file.")]
