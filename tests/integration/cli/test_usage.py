"""Help, imports, error lines and exit statuses that all commands have in common."""

import importlib.metadata
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

from persist.cli import app, commands
from persist.cli.app import build_root_command
from persist.cli.options import parsers
from tests.support.commands import (
    CAPTURE_OUTPUT,
    TRACE_IMPORTS,
    get_error_line,
    list_imported_modules,
    run_command,
    wait_for_exit,
)


def test_help_loads_no_numerical_library():
    result = run_command("--help", env=os.environ | TRACE_IMPORTS)
    for command in app.COMMAND_NAMES:
        assert f"\n  {command} " in result.stdout
    modules = list_imported_modules(result.stderr)
    assert "typer" in modules
    assert modules.isdisjoint({"numba", "cuda.bindings", "numpy"})


def test_every_command_module_is_registered():
    module_names = {module.name for module in pkgutil.iter_modules(commands.__path__)}
    assert module_names == set(app.COMMAND_NAMES) == set(build_root_command().commands)


@pytest.mark.parametrize("command", ["keygen pair", "status --key missing"])
def test_keygen_and_status_load_no_numpy(working_directory, command):
    modules = list_imported_modules(run_command(*command.split(), env=os.environ | TRACE_IMPORTS).stderr)
    assert "zmq" in modules
    assert "numpy" not in modules


@pytest.mark.parametrize("group", ["", "bank", "cluster"])
def test_group_without_command_prints_help(group):
    assert "\nCommands:\n" in run_command(*group.split()).stdout


def test_version():
    assert run_command("--version").stdout == f"persist {importlib.metadata.version('persist-gpu')}\n"


@pytest.mark.parametrize(
    ("command", "expected_text"),
    [
        ("projet", "Did you mean 'project'"),
        ("project in.npy -o out.npy", "--transforms"),
        ("project in.npy --transforms bank.npy -o out.npy --t0 nan", "--t0"),
        ("project [red]no\x1b.npy --transforms bank.npy -o out.npy", "[red]no\\x1b.npy"),
        ("project in.npy --transforms bank.npy -o ./in.npy", "is an input"),
        ("project in.npy --transforms bank.npy -o bank.npy", "is an input"),
        ("project in.npy --transforms bank.npy -o no/out.npy", "directory does not exist"),
        ("project in.npy --transforms bank.npy -o out.csv", "is a .npy file"),
        ("subscribe -o -", "is a .npy file"),
        ("bank make --vx 0 --vy 0 -o directory/", "is a .npy file"),
        ("keygen .", "is a directory; add a name"),
        ("push in.npy --speed 0", "--speed"),
        ("push in.npy --sensor 640", "WIDTHxHEIGHT"),
        ("subscribe --count -1", "--count"),
        ("subscribe -o out.npy --select 0-64", "such as 0:64"),
        ("serve --transforms bank.npy --lease 0.05", "--lease"),
        ("serve --transforms bank.npy --store 1e308", "--store"),
        ("bank set in.npy", "save a bank as"),
        pytest.param("keygen " + "k" * 250, "kk.key_secret: File name too long; choose", id="long key name"),
        ("doctor --transforms bank.npy --matrices 4", "not both"),
    ],
)
def test_invalid_arguments_print_one_line_and_write_nothing(working_directory, command, expected_text):
    assert expected_text in get_error_line(run_command(*command.split(" ")))
    assert sorted(os.listdir()) == ["bank.npy", "in.npy"]


@pytest.mark.slow
def test_clients_without_service_print_one_line_and_load_no_compiler(
    working_directory, start_command, address
):
    traced_processes = [
        start_command(*command.split(), env=os.environ | TRACE_IMPORTS)
        for command in ("subscribe", "bank set bank.npy")
    ]
    processes = [
        start_command(*command.split()) for command in ("push in.npy", "subscribe -o o.npy", "status")
    ]
    for process in processes:
        _, stderr = wait_for_exit(process, 1)
        [line] = stderr.splitlines()
        assert address in line
        assert "persist serve" in line
    assert sorted(os.listdir()) == ["bank.npy", "in.npy"]
    for process in traced_processes:
        _, stderr = wait_for_exit(process, 1)
        modules = list_imported_modules(stderr)
        assert "zmq" in modules
        assert modules.isdisjoint({"numba", "cuda.bindings"})


def test_unencodable_name_is_escaped_on_stdout(working_directory):
    result = run_command("keygen", "zoë", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert result.stdout.startswith("zo\\xeb.key: public")
    assert Path("zoë.key").exists()


def test_help_to_full_device_prints_one_line():
    with open("/dev/full", "w") as full_device:
        result = run_command("--help", stdout=full_device, env=os.environ | {"PYTHONUNBUFFERED": ""})
    assert "No space left on device; free" in get_error_line(result)


def test_output_to_full_device_prints_one_line(working_directory):
    with open("/dev/full", "w") as full_device:
        result = run_command("push", "in.npy", stdout=full_device)
    assert get_error_line(result).startswith("error: cannot write to stdout: No space left on device; free")
    assert result.returncode == 1


def test_output_to_closed_pipe_prints_one_line(working_directory):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed_pipe:
        result = run_command("push", "in.npy", stdout=closed_pipe)
    assert get_error_line(result).startswith("error: cannot write to stdout: Broken pipe; let")
    assert result.returncode == 1


def test_sigint_during_command_import_prints_one_line():
    script = f"""
import signal, sys
from persist.cli import main

def interrupt_import(event, arguments):
    if event == "import" and arguments[0] == {parsers.__name__!r}:
        signal.raise_signal(signal.SIGINT)

sys.addaudithook(interrupt_import)
main()
"""
    result = subprocess.run([sys.executable, "-c", script], timeout=30, **CAPTURE_OUTPUT)
    assert (result.returncode, result.stderr) == (130, "interrupted by SIGINT\n")
