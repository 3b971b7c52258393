"""`persist bank`: creates a bank, or replaces that of a service."""

from pathlib import Path
from typing import Annotated

import typer

from persist.cli.options import common
from persist.cli.options.parsers import SPEED_RANGE_METAVAR, parse_speeds
from persist.cli.output.formatting import format_matrix_count
from persist.cli.output.terminal import print_stdout
from persist.cli.runtime.imports import suspend_gc

app = typer.Typer(name="bank", help="Work with banks of matrices.")


@app.command("make")
def make_bank(
    vx: Annotated[
        str, typer.Option(metavar=SPEED_RANGE_METAVAR, help="Horizontal speeds, in px/s, STOP included.")
    ],
    vy: Annotated[
        str, typer.Option(metavar=SPEED_RANGE_METAVAR, help="Vertical speeds, positive downwards.")
    ],
    output: Annotated[Path, common.make_output_option("BANK.npy", "The output file.")],
    time_unit: Annotated[
        common.TimeUnitName,
        typer.Option(
            help="The unit of the particles' times, which the file records. `persist motion` needs s."
        ),
    ] = "s",
) -> None:
    """Write a bank that undoes each velocity of a grid."""
    with suspend_gc():
        from persist.banks import VelocityGrid
        from persist.data.time_units import TIME_UNITS
        from persist.files.bank import write_bank

    grid = VelocityGrid(parse_speeds(vx, "--vx"), parse_speeds(vy, "--vy"))
    write_bank(output, grid.bank(TIME_UNITS[time_unit]), time_unit)
    shape = f"{len(grid.vx):,} of vx by {len(grid.vy):,} of vy"
    print_stdout(f"wrote {output}: {format_matrix_count(len(grid))}, {shape}, for times in {time_unit}")


@app.command("set")
def set_bank(
    file: Annotated[Path, typer.Argument(metavar="FILE", help=common.BANK_HELP)],
    address: common.Address = None,
    key: common.Key = None,
    service_key: common.ServiceKey = None,
) -> None:
    """Replace a running service's bank with one of any size."""
    with suspend_gc():
        from persist import clients
        from persist.files import read_bank

    bank = read_bank(file)
    version = clients.set_bank(address, bank, key=key, service_key=service_key)
    print_stdout(f"bank {version} is in force: {format_matrix_count(len(bank))}")
