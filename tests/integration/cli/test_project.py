"""`persist project`."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support.commands import (
    get_error_line,
    limit_file_size,
    make_sensor_events,
    project_with_test_bank,
    run_command,
    wait_for_exit,
)
from tests.support.services import wait_until

PROJECT_ARGUMENTS = ("project", "in.npy", "--transforms", "bank.npy", "-o", "out.npy")


def test_project_keeps_nanosecond_timestamps_exact(working_directory):
    t0 = 1_700_000_000_000_000_001
    particles = make_sensor_events(100)
    Path("in.csv").write_text("t,x,y\n" + "".join(f"{t0 + t},{x},{y}\n" for x, y, t in particles.tolist()))
    result = run_command("project", "in.csv", "--transforms", "bank.npy", "-o", "out.npy", "--t0", t0)
    assert (result.returncode, result.stderr) == (0, "")
    assert "columns t,x,y" in result.stdout
    assert "\nbackend " in result.stdout
    assert f"\nt0 {t0}\n" in result.stdout
    assert_array_equal(np.load("out.npy"), project_with_test_bank(particles), strict=True)


def test_project_on_full_disk_preserves_existing_output(working_directory):
    Path("out.npy").write_text("old")
    result = run_command(*PROJECT_ARGUMENTS, preexec_fn=limit_file_size(500_000))
    assert "cannot write out.npy" in get_error_line(result)
    assert Path("out.npy").read_text() == "old"
    assert sorted(os.listdir()) == ["bank.npy", "in.npy", "out.npy"]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_project_preserves_existing_output(working_directory, start_command, signal_number):
    np.lib.format.open_memmap("in.npy", "w+", [("x", "u1"), ("y", "u1"), ("t", "u1")], (20_000_000,))
    Path("out.npy").write_text("old")
    process = start_command(*PROJECT_ARGUMENTS)
    wait_until(lambda: any(path.stat().st_size > 1000 for path in working_directory.glob("*.tmp")), 60)
    process.send_signal(signal_number)
    _, stderr = wait_for_exit(process, 128 + signal_number)
    assert stderr == f"interrupted by {signal_number.name}\n"
    assert Path("out.npy").read_text() == "old"
    assert sorted(os.listdir()) == ["bank.npy", "in.npy", "out.npy"]
