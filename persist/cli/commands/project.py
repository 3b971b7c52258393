"""`persist project`: converts a file of particles to a file of projections or reduced results, in one process."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from persist.cli.options import common
from persist.cli.options.parsers import convert_ms_to_seconds, parse_t0
from persist.cli.options.reduction import Reduce, parse_reduction
from persist.cli.options.time_units import select_time_unit
from persist.cli.output.formatting import format_count, format_engine_summary
from persist.cli.output.progress import TrackedBatches, show_progress
from persist.cli.output.terminal import print_stdout
from persist.cli.runtime import signals
from persist.cli.runtime.imports import suspend_gc
from persist.errors import InputError
from persist.limits import MIB

if TYPE_CHECKING:
    from persist import Engine
    from persist.cli.output.reduction_recording import ReductionWriter
    from persist.files import NpyWriter

MAX_RESULT_BYTES = 64 * MIB  # of one call to a reduction

app = typer.Typer()


@app.command("project")
def project_file(
    file: common.ParticleFile,
    transforms: common.Transforms,
    output: Annotated[
        Path,
        common.make_output_option("OUT.npy", "The output file: shape (N, M, 3), or a table with --reduce."),
    ],
    backend: common.Backend = "auto",
    dtype: common.Dtype = "float64",
    max_sms: common.MaxSms = None,
    lease: common.Lease = None,
    pause: common.Pause = None,
    t0: common.T0 = None,
    columns: common.Columns = None,
    stream: common.Stream = None,
    time_unit: common.TimeUnit = None,
    reduce: Reduce = None,
) -> None:
    """Project a file of particles, with no service."""
    with suspend_gc():
        from persist.cli.output.reduction_recording import ReductionWriter
        from persist.data.matrices import get_bank_time_unit
        from persist.files import NpyWriter, open_particles, read_bank

    time_origin = parse_t0(t0)
    reduction = None if reduce is None else parse_reduction(reduce)
    if output.is_file() and any(path.exists() and output.samefile(path) for path in (file, transforms)):
        raise InputError(f"{output} is an input of this command: give -o another name")
    bank = read_bank(transforms)
    uses_polarity = getattr(reduction, "weight_field", None) == "p"
    with (
        open_particles(file, columns, time_unit, stream=stream, polarity=uses_polarity) as particles,
        (
            ReductionWriter(output, reduction, len(bank), dtype)
            if reduction
            else NpyWriter(output, (len(bank), 3), dtype)
        ) as writer,
    ):
        print_stdout(particles.reading)
        stream_unit = select_time_unit(particles, get_bank_time_unit(bank))
        with suspend_gc():  # after opening the files, so that their errors do not wait for numba to load
            from persist import Engine

        with (
            Engine(
                bank,
                backend,
                dtype,
                t0=time_origin,
                time_unit=stream_unit,
                max_sms=max_sms,
                lease=convert_ms_to_seconds(lease),
                pause=convert_ms_to_seconds(pause),
                reduction=reduction,
            ) as engine,
            show_progress("projecting") as update_progress,
        ):
            print_stdout(format_engine_summary(engine.stats()))
            batches = TrackedBatches(particles)
            particle_count = 0
            if isinstance(writer, ReductionWriter):
                counts = _write_reduction(engine, batches, writer)
            else:
                counts = _write_projections(engine, batches, writer)
            for count in counts:
                signals.raise_if_interrupted()
                particle_count += count
                update_progress(particle_count, batches.estimate_fraction(particle_count))
            print_stdout("t0 none: times are unchanged" if engine.t0 is None else f"t0 {engine.t0}")
        signals.raise_if_interrupted()
        writer.commit()
    if isinstance(writer, ReductionWriter):
        contents = format_count(writer.table.rows, "row")
    else:
        contents = f"shape {(particle_count, len(bank), 3)}"
    print_stdout(f"wrote {output}: {format_count(particle_count)}, {contents}")


def _write_projections(engine: "Engine", batches: TrackedBatches, writer: "NpyWriter") -> Iterator[int]:
    """Yield the particle count of each block that is written."""
    for projections in engine.stream(batches, copy=False, ahead=True):
        writer.write(projections)
        yield len(projections)


def _write_reduction(engine: "Engine", batches: TrackedBatches, writer: "ReductionWriter") -> Iterator[int]:
    position = 0
    for batch in batches:
        while len(batch):
            count, result = engine.reduce_prefix(batch, MAX_RESULT_BYTES)
            writer.write(result, position)
            position += count
            batch = batch[count:]
            yield count
    if writer.has_windows and (window := engine.close_window()):
        writer.write_window(window)
