"""Runs the `persist` command as a user does, and reads what it writes."""

import json
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np

PERSIST_COMMAND = [sys.executable, "-m", "persist"]
CAPTURE_OUTPUT = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
TRACE_IMPORTS = {"PYTHONPROFILEIMPORTTIME": "1"}
# Small integers, so that every backend's result equals NumPy's exactly.
BANK = np.random.default_rng(0).integers(-9, 10, (8, 3, 3)).astype(float)


def run_command(*arguments, **options):
    """`options` go to `subprocess.run`."""
    return subprocess.run([*PERSIST_COMMAND, *map(str, arguments)], timeout=100, **CAPTURE_OUTPUT | options)


def wait_for_exit(process, expected_status=0):
    """Returns the rest of stdout and of stderr."""
    stdout, stderr = process.communicate(timeout=30)
    assert process.returncode == expected_status, stderr
    return stdout, stderr


def get_error_line(result):
    """Returns the only line on stderr of a command that failed."""
    assert result.returncode != 0
    [line] = result.stderr.splitlines()
    assert line.startswith("error: ")
    return line


def list_imported_modules(stderr):
    """For a command whose environment had `TRACE_IMPORTS`."""
    return {line.split()[-1] for line in stderr.splitlines()}


def read_index(array_path):
    """Returns the records of the index that `subscribe` wrote beside `array_path`."""
    lines = Path(array_path).with_suffix(".index.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def get_recorded_bytes():
    """Returns the size of the arrays that running `subscribe` commands are writing in the current directory."""
    return sum(path.stat().st_size for path in Path().glob("*.tmp") if "index" not in path.name)


def make_sensor_events(count):
    """Returns integer [x, y, t] rows on a 240x180 sensor, with t equal to the row index."""
    indices = np.arange(count)
    return np.column_stack([indices % 240, indices * 7 % 180, indices])


def project_with_test_bank(particles):
    return np.einsum("mij,nj->nmi", BANK, particles)


def limit_file_size(size_bytes):
    """Returns a `preexec_fn` that makes writes beyond `size_bytes` fail partway, as on a full disk."""
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, size_bytes))
