"""`persist subscribe`: receives blocks from a service, and optionally records them."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from persist.cli.options import common
from persist.cli.options.parsers import parse_selection, validate_positive
from persist.cli.options.reduction import Reduce, parse_reduction
from persist.cli.output.formatting import format_count, format_matrix_count
from persist.cli.output.progress import show_progress
from persist.cli.output.terminal import print_stderr, print_stdout
from persist.cli.runtime import signals
from persist.cli.runtime.imports import suspend_gc
from persist.errors import Closed, Error, Gap, InputError

if TYPE_CHECKING:
    from persist.cli.output.recording import Recording
    from persist.clients import Block, Consumer

app = typer.Typer()

_RECEIVE_TIMEOUT_SECONDS = 0.1  # bounds the delay of a signal, which is handled between blocks
_SILENCE_WARNING_SECONDS = 5.0
_LAST_WINDOW_TIMEOUT_SECONDS = 2.0  # after --count, for a stream's end to close a histogram's window


class _BeyondCount(Exception):
    """Leaves the consumer without acknowledging its last block, which lies beyond --count."""


@dataclass
class _ReceivedCounts:
    particles: int = 0
    gaps: int = 0
    missed: int = 0
    windows: int = 0
    open_particles: dict[str, int] = field(
        default_factory=dict
    )  # by producer: in a window that is not closed

    def add_block(self, block: "Block") -> None:
        self.particles += len(block)
        self.missed += block.missed
        windows = getattr(block.result, "windows", None)
        if windows is not None:
            self.windows += len(windows)
            open_count = self.open_particles.pop(block.producer, 0) + len(block)
            if open_count := open_count - sum(window.particle_count for window in windows):
                self.open_particles[block.producer] = open_count

    def __str__(self) -> str:
        gaps = f", {format_count(self.gaps, 'gap')}" if self.gaps else ""
        missed = f", {self.missed:,} skipped" if self.missed else ""
        windows = f", {format_count(self.windows, 'window')}" if self.windows else ""
        return f"{format_count(self.particles)}{windows}{gaps}{missed}"


@app.command("subscribe")
def receive_projections(
    output: Annotated[
        Path | None, common.make_output_option("OUT.npy", "Record here. Without it, blocks are only counted.")
    ] = None,
    count: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            callback=validate_positive,
            help="Stop after N particles. The rest stay in the stream.",
        ),
    ] = None,
    on_lag: Annotated[
        Literal["block", "drop"],
        typer.Option(help="block loses nothing; drop only views, and skips ahead when it falls behind."),
    ] = "block",
    select: Annotated[
        str | None,
        typer.Option(
            metavar="START:STOP|I,J,...", help="Only these matrices of the bank, such as 0:64 or 3,7,9."
        ),
    ] = None,
    reduce: Reduce = None,
    address: common.Address = None,
    transport: common.Transport = "auto",
    key: common.Key = None,
    service_key: common.ServiceKey = None,
) -> None:
    """Receive projections or a reduction's results from a service, until --count or Ctrl-C."""
    with suspend_gc():
        from persist.cli.output.recording import Recording, RowLayout, get_index_path
        from persist.clients import Consumer

    selection = parse_selection(select)
    reduction = None if reduce is None else parse_reduction(reduce)
    if reduction is not None and selection is not None:
        raise InputError("--reduce uses every matrix; pass --select or --reduce, not both")
    if output == Path(os.devnull):
        output = None
    recording = None
    counts = _ReceivedCounts()
    consumer = Consumer(
        address,
        on_lag=on_lag,
        transforms=selection,
        reduction=reduction,
        transport=transport,
        key=key,
        service_key=service_key,
    )
    # An exception between writing a block and acknowledging it would duplicate the block.
    with signals.defer_interrupts():
        try:
            with contextlib.suppress(_BeyondCount), consumer:
                if output:
                    layout = RowLayout(len(selection) if selection else consumer.matrices, consumer.dtype)
                    recording = Recording(output, layout, selection, reduction)
                print_stdout(_format_connected_line(consumer, selection))
                _receive_blocks(consumer, recording, count, counts)
                if counts.particles == count:
                    _receive_last_windows(consumer, recording, counts)
            if open_count := sum(counts.open_particles.values()):
                print_stderr(f"no result for the last {format_count(open_count)}: the window was still open")
            if count is not None and counts.particles < count:
                signals.raise_if_interrupted()
                raise Closed(f"the service shut down before --count {count} was reached")
            if not (output and recording):
                summary = f"received {counts}"
            elif count is None and signals.is_interrupted() and output.exists():
                partial_summary = _save_partial_recording(recording, counts)
                summary = f"{output} exists, and an interrupted run never replaces it; {partial_summary}"
            else:
                summary = f"wrote {_join_paths(recording.commit())} and {get_index_path(output)}: {counts}"
        except BaseException as error:
            if recording:
                error.add_note(_save_partial_recording(recording, counts))
            raise
        print_stdout(summary)
    if counts.gaps:
        raise Error(f"particles were lost: the stream had {format_count(counts.gaps, 'gap')}")


def _format_connected_line(consumer: "Consumer", selection: Sequence[int] | None) -> str:
    matrices = format_matrix_count(consumer.matrices)
    if selection:
        matrices = f"{len(selection):,} of {matrices}"
    return f"connected over {consumer.transport}: {matrices}, {consumer.dtype}, bank {consumer.bank_version}"


def _receive_blocks(
    consumer: "Consumer", recording: "Recording | None", max_particles: int | None, counts: _ReceivedCounts
) -> None:
    """Returns at `max_particles`, at a signal, or when the service shuts down cleanly."""
    was_silent = False
    with show_progress("receiving") as update_progress:
        while counts.particles != max_particles and not signals.is_interrupted():
            update_progress(counts.particles, counts.particles / max_particles if max_particles else None)
            is_silent = consumer.silence > _SILENCE_WARNING_SECONDS
            if is_silent != was_silent:
                was_silent = is_silent
                print_stderr(
                    "the service is silent: waiting for it to return" if is_silent else "the service is back"
                )
            remaining_count = max_particles - counts.particles if max_particles else None
            try:
                block = consumer.receive(_RECEIVE_TIMEOUT_SECONDS, limit=remaining_count)
            except TimeoutError:
                continue
            except Closed:
                print_stderr("the service has shut down")
                return
            except Gap as gap:
                counts.gaps += 1
                print_stderr(f"gap: {gap}")
                if recording:
                    recording.write_gap(gap)
                continue
            if recording:
                recording.write_block(block)
            counts.add_block(block)


def _receive_last_windows(
    consumer: "Consumer", recording: "Recording | None", counts: _ReceivedCounts
) -> None:
    """If --count is a whole stream, its end follows, and closes the histogram's last window."""
    with contextlib.suppress(TimeoutError, Closed, Gap):
        while counts.open_particles and not signals.is_interrupted():
            block = consumer.receive(_LAST_WINDOW_TIMEOUT_SECONDS, limit=1)
            if len(block):
                raise _BeyondCount
            if recording:
                recording.write_block(block)
            counts.add_block(block)


def _save_partial_recording(recording: "Recording", counts: _ReceivedCounts) -> str:
    """Acknowledged blocks exist nowhere else, so they are kept. Returns a description of the result."""
    if not (counts.particles or counts.gaps):
        recording.discard()
        return "nothing was recorded"
    return f"kept {counts} in {_join_paths(recording.keep_partial())}"


def _join_paths(paths: list[Path]) -> str:
    return ", ".join(map(str, paths))
