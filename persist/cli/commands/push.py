"""`persist push`: sends a file of particles to a service."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from persist.cli.options import common
from persist.cli.options.parsers import parse_sensor, parse_t0, validate_positive
from persist.cli.options.time_units import select_time_unit
from persist.cli.output.formatting import format_count
from persist.cli.output.progress import TrackedBatches, show_progress
from persist.cli.output.terminal import print_stderr, print_stdout
from persist.cli.runtime import signals
from persist.cli.runtime.imports import suspend_gc
from persist.errors import Error, InputError, Refused, Timeout, Unreachable

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from persist.clients import Producer
    from persist.files import ParticleFile

app = typer.Typer()

# The timeout of one push or flush. After the first, the command prints why it is waiting.
_ATTEMPT_TIMEOUT_SECONDS = 1.0


@app.command("push")
def push_file(
    file: common.ParticleFile,
    address: common.Address = None,
    transport: common.Transport = "auto",
    speed: Annotated[
        float | None,
        typer.Option(
            metavar="FACTOR",
            callback=validate_positive,
            help="Pace by the timestamps: 1 is real time. The default is no pacing.",
        ),
    ] = None,
    wait: Annotated[
        bool,
        typer.Option("--wait/--no-wait", help="Wait until every particle is delivered to the consumers."),
    ] = True,
    timeout: Annotated[
        float,
        typer.Option(
            metavar="SECONDS", callback=validate_positive, help="Fail if the service is silent for this long."
        ),
    ] = 30,
    t0: common.T0 = None,
    columns: common.Columns = None,
    stream: common.Stream = None,
    time_unit: common.TimeUnit = None,
    sensor: Annotated[
        str | None,
        typer.Option(metavar="WxH", help="The sensor's size, if the file lacks it. Consumers receive it."),
    ] = None,
    key: common.Key = None,
    service_key: common.ServiceKey = None,
) -> None:
    """Send a file of particles to a service."""
    with suspend_gc():
        from persist.cli.runtime.pacing import pace_batches
        from persist.clients import Producer, status
        from persist.files import open_particles

    time_origin = parse_t0(t0)
    sensor_size = parse_sensor(sensor)
    with open_particles(file, columns, time_unit, stream=stream) as particles:
        print_stdout(particles.reading)
        if speed is not None:
            particles.require_time_unit()
        create_producer = partial(
            Producer,
            address,
            t0=time_origin,
            sensor=sensor_size or particles.sensor,
            transport=transport,
            key=key,
            service_key=service_key,
        )

        def get_bank_unit() -> str | None:
            return status(address, key=key, service_key=service_key).get("bank_time_unit")

        producer, stream_unit = _connect_producer(particles, create_producer, get_bank_unit)
        tracked_batches = TrackedBatches(particles)
        batches: Iterable[NDArray[Any]] = tracked_batches
        if speed is not None and stream_unit is not None:
            unit_note = " (assumed; --time-unit sets it)" if particles.time_unit_assumed else ""
            print_stdout(f"pacing at {speed:g}x, with times in {stream_unit}{unit_note}")
            batches = pace_batches(tracked_batches, stream_unit, speed)
        print_stdout(f"connected over {producer.transport}")
        with producer, show_progress("pushing") as update_progress:

            def report_progress() -> None:
                particle_count = producer.delivered if wait else producer.position
                update_progress(particle_count, tracked_batches.estimate_fraction(particle_count))

            _BlockingSender(producer, timeout, report_progress).send_batches(batches, wait_for_delivery=wait)
    outcome = "delivered" if wait else "accepted"
    t0_note = "" if producer.t0 is None else f", t0 {producer.t0}"
    print_stdout(f"{format_count(producer.position)} {outcome}, as producer {producer.id}{t0_note}")


def _connect_producer(
    particles: "ParticleFile",
    create_producer: Callable[..., "Producer"],
    get_bank_unit: Callable[[], str | None],
) -> tuple["Producer", str | None]:
    """Returns the producer and the unit that it declared. The bank's unit may replace an assumed one."""
    if particles.is_time_unit_reliable:
        try:
            return create_producer(time_unit=particles.time_unit), particles.time_unit
        except Refused:
            if not particles.time_unit_assumed or (bank_unit := get_bank_unit()) is None:
                raise
    else:
        bank_unit = get_bank_unit()
    stream_unit = select_time_unit(particles, bank_unit)
    return create_producer(time_unit=stream_unit), stream_unit


class _BlockingSender:
    """Blocks like a write to a pipe, for as long as the service responds, and prints the reason once."""

    def __init__(
        self, producer: "Producer", silence_timeout: float, report_progress: Callable[[], None]
    ) -> None:
        self._producer = producer
        self._silence_timeout = silence_timeout
        self._report_progress = report_progress
        self._has_printed_reason = False

    def send_batches(self, batches: Iterable["NDArray[Any]"], wait_for_delivery: bool) -> None:
        """Any exception gets a note with the number of particles that are already in the stream."""
        producer = self._producer
        try:
            for batch in batches:
                self._push_batch(batch)
            self._flush(delivered=wait_for_delivery)
        except BaseException as error:
            if isinstance(error, InputError):
                with suppress(Error):  # makes the accepted count equal the rows before the bad batch
                    producer.flush(timeout=self._silence_timeout)
            error.add_note(
                f"{format_count(producer.position)} already pushed, "
                f"{producer.accepted:,} accepted, {producer.delivered:,} delivered"
            )
            raise

    def _push_batch(self, batch: "NDArray[Any]") -> None:
        while True:
            signals.raise_if_interrupted()
            self._report_progress()
            try:
                self._producer.push(batch, timeout=_ATTEMPT_TIMEOUT_SECONDS)
                break
            except Timeout as error:
                batch = batch[error.accepted :]
                self._handle_timeout(error)
        # A slow stream can run on its remaining credit for hours, without a push ever timing out.
        if self._producer.silence > self._silence_timeout:
            self._flush(delivered=False)

    def _flush(self, delivered: bool) -> None:
        while True:
            signals.raise_if_interrupted()
            self._report_progress()
            try:
                self._producer.flush(delivered=delivered, timeout=_ATTEMPT_TIMEOUT_SECONDS)
                return
            except Timeout as error:
                self._handle_timeout(error)

    def _handle_timeout(self, error: Timeout) -> None:
        # `silence` is conclusive only after a timeout: a producer receives nothing between its calls.
        if self._producer.silence > self._silence_timeout:
            raise Unreachable(
                f"the service has been silent for {self._silence_timeout:g} s: "
                "check that it is running, or raise --timeout"
            )
        if not self._has_printed_reason:
            self._has_printed_reason = True
            print_stderr(f"waiting: {error}")
