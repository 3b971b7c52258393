"""The hardware and software that a run measured."""

import contextlib
import datetime
import os
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

from bench.harness.processes import REPOSITORY_ROOT

PACKAGES = ("numpy", "numba", "numba-cuda", "cuda-bindings", "pyzmq", "torch", "cupy-cuda12x", "cupy-cuda13x")


def describe_machine(commit: str | None) -> dict[str, Any]:
    """Queries `nvidia-smi`, so that the runner's process never loads CUDA."""
    gpu = _read_first_line("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    card, _, driver = (gpu or "").rpartition(", ")
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "card": card or None,
        "driver": driver or None,
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "system": platform.platform(),
        "versions": versions,
        "commit": commit or _read_first_line("git", "describe", "--always", "--dirty", "--exclude=*"),
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
    }


def format_machine(machine: dict[str, Any]) -> str:
    card = f"{machine['card']}, driver {machine['driver']}" if machine["card"] else "No GPU"
    return f"{card}; {machine['cpu']}, {machine['cores']} cores; commit {machine['commit'] or 'unknown'}"


def _read_first_line(*command: str) -> str | None:
    try:
        output = subprocess.check_output(
            command, cwd=REPOSITORY_ROOT, stderr=subprocess.DEVNULL, text=True, timeout=20
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return output.partition("\n")[0] or None
