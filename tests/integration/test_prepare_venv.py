"""The decisions of scripts/prepare-venv, with stub interpreters and installers on a private PATH."""

import os
import shutil
import subprocess

import pytest

from tests.support.commands import CAPTURE_OUTPUT
from tests.support.paths import REPOSITORY_ROOT

PINNED_VERSION = "3.14"
UTILITIES = ("dirname", "ls", "mktemp", "realpath", "rm", "sort", "touch")

# Stubs append their arguments to $CALL_LOG. Every download fails, as on a machine without a network.
PYTHON_STUB = r"""#!/bin/sh
PATH=/usr/bin:/bin
case "$1 $2" in
    "-c "*executable*) echo "$0" ;;
    "-c "*version_info*) echo VERSION ;;
    "-m pip") echo "pip $*" >> "$CALL_LOG" ;;
    "-m venv")
        for directory; do :; done
        [ "$3" != --clear ] || rm -rf "$directory"
        mkdir -p "$directory/bin"
        echo VERSION > "$directory/pyvenv.cfg"
        cp "$0" "$directory/bin/python"
        printf '#!/bin/sh\necho "no network" >&2\nexit 1\n' > "$directory/bin/pip"
        chmod +x "$directory/bin/pip" ;;
    *) exit 2 ;;
esac
"""
OFFLINE_UV_STUB = """#!/bin/sh
echo "uv $*" >> "$CALL_LOG"
echo "no network" >&2
exit 1
"""
DOWNLOADING_UV_STUB = """#!/bin/sh
echo "uv $*" >> "$CALL_LOG"
case "$2" in
    install) touch "$CALL_LOG.downloaded" ;;
    find) [ -e "$CALL_LOG.downloaded" ] && echo "EXECUTABLE" ;;
esac
"""


class StubMachine:
    """A clone that has only the script and its inputs, and a PATH that has only stubs and `UTILITIES`."""

    def __init__(self, root):
        self.clone = root / "clone"
        self.venv = self.clone / ".venv"
        self._bin_directory = root / "bin"
        self._call_log = root / "calls"
        self._bin_directory.mkdir()
        self._call_log.touch()
        (self.clone / "scripts").mkdir(parents=True)
        shutil.copy(REPOSITORY_ROOT / "scripts/prepare-venv", self.clone / "scripts")
        (self.clone / ".python-version").write_text(f"{PINNED_VERSION}\n")
        (self.clone / "pyproject.toml").touch()
        os.utime(self.clone / "pyproject.toml", (0, 0))
        for name in UTILITIES:
            (self._bin_directory / name).symlink_to(shutil.which(name))

    def install_stub(self, name, script):
        path = self._bin_directory / name
        path.write_text(script)
        path.chmod(0o755)
        return path

    def install_python(self, name, version):
        return self.install_stub(name, PYTHON_STUB.replace("VERSION", version))

    def run_script(self, mode, **variables):
        environment = {"PATH": self._bin_directory, "CALL_LOG": self._call_log, "VENV": ".venv", **variables}
        command = [shutil.which("bash"), self.clone / "scripts/prepare-venv", mode]
        return subprocess.run(command, env=environment, timeout=30, **CAPTURE_OUTPUT)

    def get_venv_version(self):
        return (self.venv / "pyvenv.cfg").read_text().strip()

    def list_calls(self, program):
        return [line for line in self._call_log.read_text().splitlines() if line.startswith(f"{program} ")]

    def list_installed_requirements(self):
        return [call.split()[-1] for call in self.list_calls("pip")]


@pytest.fixture
def machine(tmp_path):
    return StubMachine(tmp_path)


@pytest.fixture(params=["uv cannot download", "uv cannot be installed"])
def offline_machine(machine, request):
    """Has only a newer Python than the pinned one, and no way to obtain that."""
    machine.install_python("python3", "3.15")
    if request.param == "uv cannot download":
        machine.install_stub("uv", OFFLINE_UV_STUB)
    return machine


@pytest.mark.parametrize("command", [f"python{PINNED_VERSION}", "python3"])
@pytest.mark.parametrize(
    ("mode", "cuda", "expected_requirement"),
    [
        ("run", "", "."),
        ("run", "cu13", ".[cu13]"),
        ("dev", "", ".[dev,plots,cameras,parquet,metrics,cu12,cluster,hdf5,ros]"),
    ],
)
def test_pinned_python_gets_requested_extras_once(machine, command, mode, cuda, expected_requirement):
    machine.install_python(command, PINNED_VERSION)
    assert machine.run_script(mode, CUDA=cuda).returncode == 0
    second_result = machine.run_script(mode, CUDA=cuda)
    assert (second_result.returncode, second_result.stderr) == (0, "")
    assert machine.get_venv_version() == PINNED_VERSION
    assert machine.list_installed_requirements() == [expected_requirement]


def test_missing_pinned_python_is_downloaded(machine):
    executable = machine.install_python("downloaded-python", PINNED_VERSION)
    machine.install_stub("uv", DOWNLOADING_UV_STUB.replace("EXECUTABLE", str(executable)))
    assert machine.run_script("run", CUDA="cu12").returncode == 0
    assert f"uv python install --no-bin {PINNED_VERSION}" in machine.list_calls("uv")
    assert machine.get_venv_version() == PINNED_VERSION
    assert machine.list_installed_requirements() == [".[cu12]"]


def test_run_mode_falls_back_to_cpu_and_prints_reason(offline_machine):
    result = offline_machine.run_script("run", CUDA="cu13")
    assert result.returncode == 0
    assert result.stderr.startswith(
        f"Python {PINNED_VERSION} is not installed and uv could not download it, "
        "so this runs on the CPU with Python 3.15."
    )
    assert offline_machine.get_venv_version() == "3.15"
    assert offline_machine.list_installed_requirements() == ["."]


def test_dev_mode_fails_with_one_line(offline_machine):
    result = offline_machine.run_script("dev")
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert line.startswith(f"Python {PINNED_VERSION} is not installed")
    assert "PYTHON=" in line
    assert not offline_machine.venv.exists()


@pytest.mark.parametrize(
    ("python", "expected_text"),
    [("", "is not installed"), ("python3", "is Python 3.11, but 3.12"), ("missing", "does not run")],
)
def test_unusable_python_fails_with_one_line(machine, python, expected_text):
    machine.install_python("python3", "3.11")
    result = machine.run_script("run", PYTHON=python)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert expected_text in line
    assert not machine.venv.exists()


def test_venv_of_another_python_is_rebuilt(machine):
    machine.install_python("python3.13", "3.13")
    assert machine.run_script("run", PYTHON="python3.13").returncode == 0
    assert machine.get_venv_version() == "3.13"
    (machine.venv / "stale").touch()
    machine.install_python(f"python{PINNED_VERSION}", PINNED_VERSION)
    result = machine.run_script("run")
    assert result.returncode == 0
    assert f"Rebuilding .venv with Python {PINNED_VERSION}" in result.stderr
    assert machine.get_venv_version() == PINNED_VERSION
    assert not (machine.venv / "stale").exists()
    assert machine.list_installed_requirements() == [".", "."]


@pytest.mark.parametrize("file_name", ["data.npy", ".hidden"])
def test_non_empty_directory_is_never_cleared(machine, file_name):
    machine.install_python(f"python{PINNED_VERSION}", PINNED_VERSION)
    machine.venv.mkdir()
    (machine.venv / file_name).write_text("original")
    result = machine.run_script("dev")
    assert result.returncode == 1
    assert (
        result.stderr
        == "VENV=.venv is not a virtual environment and is not empty: choose another directory\n"
    )
    assert {path.name: path.read_text() for path in machine.venv.iterdir()} == {file_name: "original"}


def test_venv_that_contains_clone_is_never_cleared(machine):
    machine.install_python(f"python{PINNED_VERSION}", PINNED_VERSION)
    (machine.clone / "pyvenv.cfg").touch()  # as after `python -m venv .`
    result = machine.run_script("run", VENV=machine.clone)
    assert result.returncode == 1
    assert "contains this clone" in result.stderr
    assert (machine.clone / "pyproject.toml").exists()
