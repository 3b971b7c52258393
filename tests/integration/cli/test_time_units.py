"""The commands refuse a bank and a stream whose time units differ, and ask for a unit that is in doubt."""

import json
from pathlib import Path

import numpy as np
import pytest

from persist import scene
from persist.clients import Consumer, status
from persist.data.time_units import TIME_UNITS
from persist.files.bank import write_bank
from tests.support.commands import get_error_line, run_command

PROJECT_ARGUMENTS = ("project", "in.csv", "--transforms", "bank.npy", "-o", "out.npy", "--backend", "cpu")


def save_bank(time_unit):
    """The bank undoes 100 px/s along x."""
    matrix = [[1, 0, -100 * TIME_UNITS[time_unit]], [0, 1, 0], [0, 0, 1]]
    write_bank(Path("bank.npy"), np.array([matrix]), time_unit)


def save_times(time_name, times):
    Path("in.csv").write_text(f"x,y,{time_name}\n" + "".join(f"20,30,{time}\n" for time in times))


def test_project_refuses_bank_for_other_unit(working_directory):
    save_times("t [us]", [100_000])
    make_arguments = ("bank", "make", "--vx", 100, "--vy", 0, "-o", "bank.npy")
    run_command(*make_arguments)
    for flags in ((), ("--time-unit", "us")):
        assert "bank make --time-unit us" in get_error_line(run_command(*PROJECT_ARGUMENTS, *flags))
    assert not list(Path().glob("out*"))
    run_command(*make_arguments, "--time-unit", "us")
    result = run_command(*PROJECT_ARGUMENTS)
    assert (result.returncode, result.stderr) == (0, "")
    assert np.load("out.npy")[0, 0] == pytest.approx([10, 30, 100_000])


def test_project_assumes_bank_unit_only_where_plausible(working_directory):
    save_times("t", range(0, 100_000, 100))
    save_bank("s")
    assert "seem not to be in" in get_error_line(run_command(*PROJECT_ARGUMENTS))
    save_bank("ms")
    result = run_command(*PROJECT_ARGUMENTS)
    assert result.returncode == 0
    assert "assumed to be in ms" in result.stderr


def test_project_in_float32_refuses_epoch_seconds(working_directory):
    save_times("t", 1.7e9 + np.arange(1000) / 1000)
    assert "would round" in get_error_line(run_command(*PROJECT_ARGUMENTS, "--dtype", "float32"))


def test_motion_infers_epoch_nanoseconds_and_asks_for_fractional_ones(working_directory):
    x, y, seconds = scene.moving_circle(3000).T
    arguments = ("motion", "in.npy", "--json", "--backend", "cpu")
    epoch_times = (seconds * 1e9).astype(np.int64) + 1_700_000_000 * 10**9
    np.save("in.npy", np.rec.fromarrays([x, y, epoch_times], names="x,y,t"))
    window = json.loads(run_command(*arguments).stdout)
    assert (window["vx"], window["vy"]) == pytest.approx(scene.VELOCITY_PX_S, abs=10)
    np.save("in.npy", np.c_[x, y, seconds * 1e9])
    result = run_command(*arguments)
    assert (result.returncode, result.stdout) == (1, "")
    assert "--time-unit" in result.stderr.splitlines()[-1]


def test_push_checks_unit_of_served_bank(start_service, address):
    start_service()
    save_bank("ms")
    assert run_command("bank", "set", "bank.npy").returncode == 0
    save_times("t [us]", [1, 2])
    assert "bank make --time-unit us" in get_error_line(run_command("push", "in.csv", "--no-wait"))
    save_times("t", [1_700_000_000_000_000])
    assert "us since 1970" in get_error_line(run_command("push", "in.csv", "--no-wait"))
    assert status(address)["accepted"] == 0
    save_times("t", [1, 2])
    assert "assumed to be in ms" in run_command("push", "in.csv", "--no-wait").stderr
    with Consumer(address) as consumer:
        assert consumer.receive(10).time_unit == "ms"
