"""Decides the time unit with which a command passes a file's particles to a bank."""

from typing import TYPE_CHECKING

from persist.cli.output.terminal import print_stderr

if TYPE_CHECKING:
    from persist.files import ParticleFile


def select_time_unit(particles: "ParticleFile", bank_unit: str | None) -> str | None:
    """Returns the stream's unit, or None if it is in doubt and the bank does not depend on it."""
    if bank_unit is None:
        return particles.time_unit if particles.is_time_unit_reliable else None
    unit = particles.require_time_unit(bank_unit)
    if unit != particles.time_unit:
        print_stderr(
            f"warning: the times are assumed to be in {unit}, the bank's unit, but may be in "
            f"{particles.time_unit}; --time-unit states it"
        )
    return unit
