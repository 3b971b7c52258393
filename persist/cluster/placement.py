"""Splits a bank into shards that fit the available resources. It makes no call to Ray."""

import dataclasses
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from persist.errors import InputError
from persist.options import Options
from persist.protocol.address import join_port
from persist.service import Settings
from persist.service.settings import parse_metrics_address

type ResourceName = Literal["CPU", "GPU"]


@dataclass(frozen=True)
class ClusterConfig:
    shard_count: int | None = None  # by default one for each free GPU, or 1
    ray_address: str | None = None  # by default a local Ray is started
    key_directory: Path | None = None  # setting it enables CURVE even where that is not required
    dtype: str = "float64"
    settings: Settings = field(default_factory=Settings)  # of each shard; `address` is the cluster's
    options: Options = field(default_factory=Options)


@dataclass(frozen=True)
class Placement:
    matrix_ranges: list[range]  # one for each shard
    resource: ResourceName  # each shard reserves one unit
    options: Options


def validate_shard_count(shard_count: int | None, matrix_count: int) -> None:
    if shard_count is not None and not 1 <= shard_count <= matrix_count:
        raise InputError(
            f"{shard_count:,} shards cannot share {matrix_count:,} matrices; give --shards 1 to {matrix_count:,}"
        )


def compute_placement(
    config: ClusterConfig,
    matrix_count: int,
    total_resources: Mapping[str, float],
    free_resources: Mapping[str, float],
) -> Placement:
    """Raises `InputError` if the shards need more than `free_resources`."""
    backend = config.options.backend
    if backend == "auto" and not total_resources.get("GPU"):
        backend = "cpu"
    resource: ResourceName = "CPU" if backend == "cpu" else "GPU"
    free_count = int(free_resources.get(resource, 0))
    default_shard_count = max(min(free_count, matrix_count), 1) if resource == "GPU" else 1
    shard_count = config.shard_count or default_shard_count
    if shard_count > free_count:
        total_count = int(total_resources.get(resource, 0))
        raise InputError(_describe_shortage(resource, shard_count, total_count, free_count))
    # A shard reserves at most one core, so that Ray can restart it on another node, but uses its share of all.
    thread_count = max(int(total_resources.get("CPU", 1)) // shard_count, 1)
    boundaries = [matrix_count * index // shard_count for index in range(shard_count + 1)]
    return Placement(
        matrix_ranges=list(itertools.starmap(range, itertools.pairwise(boundaries))),
        resource=resource,
        options=dataclasses.replace(config.options, backend=backend, threads=thread_count),
    )


def derive_shard_settings(settings: Settings, shard_index: int) -> Settings:
    """Shards may share a machine, so each gets its own metrics port. Port 0 stays 0."""
    if settings.metrics is None:
        return settings
    host, port = parse_metrics_address(settings.metrics)
    return dataclasses.replace(settings, metrics=join_port(host, port + shard_index if port else 0))


def _describe_shortage(resource: ResourceName, shard_count: int, total_count: int, free_count: int) -> str:
    available = f"{total_count}" if shard_count > total_count else f"{free_count} free"
    hints = []
    if free_count > 0:
        hints.append("give fewer --shards")
    if resource == "GPU":
        hints.append("use --backend cpu")
    hints.append("add nodes")
    return (
        f"each shard needs a {resource}, so these need {shard_count:,}, but Ray has {available}; "
        + ", or ".join(hints)
    )
