"""`persist demo`: verifies and times the whole data path on generated input."""

import tempfile
from collections.abc import Mapping
from typing import TYPE_CHECKING

import typer

from persist.cli.options import common
from persist.cli.output.formatting import format_engine_summary, format_table
from persist.cli.output.progress import show_progress
from persist.cli.output.terminal import print_stdout

if TYPE_CHECKING:
    from persist.cli.runtime.demo_workers import PassTimes

app = typer.Typer()


@app.command("demo")
def run_demo(backend: common.Backend = "auto", dtype: common.Dtype = "float64") -> None:
    """Run a service, a producer and a consumer on a generated scene."""
    from persist.cli.runtime import demo_workers
    from persist.cli.runtime.processes import WorkerGroup

    print_stdout("a service, a producer and a consumer: three processes, on a generated scene")
    with tempfile.TemporaryDirectory(prefix="persist-") as socket_directory, WorkerGroup() as workers:
        address = f"ipc://{socket_directory}/demo"
        with show_progress("compiling", counts=False):
            workers.start_worker("service", demo_workers.run_service, address, backend, dtype)
            stats = workers.wait_for_result("service")
        print_stdout(format_engine_summary(stats))
        workers.start_worker("consumer", demo_workers.run_consumer, address)
        workers.start_worker("producer", demo_workers.run_producer, address)
        push_times = workers.wait_for_result("producer")
        receive_times = workers.wait_for_result("consumer")

    _print_transport_results(push_times, receive_times, stats["matrices"])
    if stats["backend"] != "cpu":
        _compare_gpu_backends(dtype)


def _print_transport_results(
    push_times: Mapping[str, "PassTimes"], receive_times: Mapping[str, "PassTimes"], matrix_count: int
) -> None:
    import statistics

    from persist.cli.runtime.demo_workers import BULK_PARTICLE_COUNT, SINGLE_PARTICLE_COUNT, TRANSPORT_LABELS

    table = [["transport", "particles/s", "projections/s", "latency p50", "p99"]]
    for transport, label in TRANSPORT_LABELS.items():
        pushed = push_times[transport]
        received = receive_times[transport]
        particles_per_second = BULK_PARTICLE_COUNT / (received.bulk - pushed.bulk)
        intervals = zip(pushed.single_particles, received.single_particles, strict=True)
        latencies_us = [(end - start) * 1e6 for start, end in intervals]
        table.append(
            [
                label,
                f"{particles_per_second:,.0f}",
                f"{particles_per_second * matrix_count / 1e6:,.1f} million",
                f"{statistics.median(latencies_us):,.1f} us",
                f"{statistics.quantiles(latencies_us, n=100)[-1]:,.1f} us",
            ]
        )
    verified_count = (BULK_PARTICLE_COUNT + SINGLE_PARTICLE_COUNT) * matrix_count
    print_stdout(f"check ok: {verified_count:,} projections match NumPy on each transport")
    print_stdout("", *format_table(table), "")
    print_stdout("latency is of a single particle, from calling push() until receive(copy=False) returns")


def _compare_gpu_backends(dtype: str) -> None:
    """Time one particle in this process. The service has stopped, so its kernel does not compete."""
    from persist import Engine, scene
    from persist.diagnostics import measure_particle_latency_us

    table = [["one particle in process", "latency p50", "launches", "particles"]]
    for backend, label in (("gpu", "resident kernel"), ("launch", "one launch per particle")):
        with show_progress("timing", counts=False), Engine(scene.velocity_bank(), backend, dtype) as engine:
            stats_before = engine.stats()
            latency_us = measure_particle_latency_us(engine)
            stats_after = engine.stats()
        counts = [f"{stats_after[key] - stats_before[key]:,}" for key in ("launches", "particles")]
        table.append([label, f"{latency_us:,.1f} us", *counts])
    print_stdout("", *format_table(table))
