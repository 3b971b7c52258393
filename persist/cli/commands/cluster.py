"""`persist cluster`: serves one bank from several GPUs or machines."""

import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from persist.cli.commands.status import show_status
from persist.cli.options import common, serving
from persist.cli.options.groups import expand_option_groups
from persist.cli.output.formatting import format_count, format_matrix_count, format_undelivered
from persist.cli.output.terminal import print_stdout
from persist.cli.runtime import signals
from persist.errors import Error
from persist.options import Options

if TYPE_CHECKING:
    from persist.cluster import RunningCluster
    from persist.service import Settings

app = typer.Typer(name="cluster", help="Serve one bank from several GPUs or machines.")


@app.command("up")
@expand_option_groups
def start_cluster(
    transforms: common.Transforms,
    shards: Annotated[
        int | None,
        typer.Option(
            metavar="K",
            min=1,
            help="How many services share the bank. The default is one for each free GPU, or 1.",
        ),
    ] = None,
    address: common.Address = None,
    ray_address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="The head of a running Ray. The default starts one on loopback."
        ),
    ] = None,
    dtype: common.Dtype = "float64",
    create_options: Callable[[], Options] = serving.create_compute_options,
    create_settings: Callable[[], "Settings"] = serving.create_service_settings,
    keys: Annotated[
        Path | None,
        typer.Option(
            metavar="DIRECTORY", help="Keep the cluster's keys here, and use them even on loopback."
        ),
    ] = None,
    metrics: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="As for `persist serve`, on each shard's node. Shard k uses PORT + k."
        ),
    ] = None,
) -> None:
    """Start the shards, and return once they are ready."""
    from persist import cluster
    from persist.files import read_bank

    config = cluster.ClusterConfig(
        shard_count=shards,
        ray_address=ray_address,
        key_directory=keys,
        dtype=dtype,
        settings=replace(create_settings(), address=address, metrics=metrics),
        options=create_options(),
    )
    bank = read_bank(transforms)
    # An exception between starting a process and recording it would leak the process.
    with signals.defer_interrupts():
        running_cluster = cluster.start_cluster(bank, config, signals.raise_if_interrupted)
    try:
        print_stdout(*_format_ready_lines(running_cluster, dtype))
    except Error as error:
        error.add_note("the cluster is up, until `persist cluster down`")
        raise


@app.command("status")
def show_cluster_status(
    address: common.Address = None,
    as_json: common.Json = False,
    watch: common.Watch = False,
    key: common.Key = None,
    service_key: common.ServiceKey = None,
) -> None:
    """Show the shards and the clients.

    Like `persist status`, but it finds the keys of a cluster that this user started on this machine.
    """
    from persist import cluster

    client_keys = cluster.find_client_keys(address)
    if client_keys and not (key or service_key):
        key, service_key = client_keys
    show_status(address, as_json, watch, key, service_key)


@app.command("down")
def stop_cluster(address: common.Address = None) -> None:
    """Deliver the stored particles, and stop what `up` started. Ctrl-C ends the drain early."""
    from persist import cluster

    with signals.defer_interrupts():
        undelivered_by_shard = cluster.stop_cluster(address, signals.is_interrupted)
    reported_counts = [count for count in undelivered_by_shard if count is not None]
    summary = "stopped"
    if reported_counts:
        summary += f" with {format_undelivered(max(reported_counts))}"
    if unresponsive_count := undelivered_by_shard.count(None):
        summary += f"; {format_count(unresponsive_count, 'shard')} did not answer"
    print_stdout(summary)


def _format_ready_lines(cluster: "RunningCluster", dtype: str) -> list[str]:
    shards = format_count(len(cluster.shard_stats), "shard")
    backends = " and ".join(sorted({stats["backend"] for stats in cluster.shard_stats}))
    matrices = format_matrix_count(sum(stats["matrices"] for stats in cluster.shard_stats))
    lines = [f"ready at {cluster.address}, {shards}, backend {backends}, {matrices}, {dtype}"]
    for index, stats in enumerate(cluster.shard_stats):
        if stats["backend"] == "cpu" and stats["reason"] != "as asked":
            lines.append(f"shard {index} has a GPU, but runs on the CPU, because {stats['reason']}")
        if stats["metrics"]:
            lines.append(f"shard {index} on {stats['host']} has its metrics at {stats['metrics']}")
    if cluster.client_keys:
        key, service_key = (shlex.quote(str(path)) for path in cluster.client_keys)
        lines.append(
            f"clients need two files, of which the first is secret: --key {key} --service-key {service_key}"
        )
    return lines
