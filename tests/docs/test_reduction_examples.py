"""The reductions' programs in examples/ find what they planted."""

import subprocess
import sys

from tests.support.paths import REPOSITORY_ROOT


def run_example(name):
    command = [sys.executable, REPOSITORY_ROOT / "examples" / name]
    return subprocess.run(command, capture_output=True, text=True, timeout=110, check=True).stdout


def test_classify():
    assert float(run_example("classify.py").partition("%")[0]) > 99.5


def test_shift_and_stack():
    assert run_example("shift_and_stack.py").startswith("velocity (24.0, -16.0), from pixel [30, 90], 4")
