"""Runs Python source in a fresh interpreter, with `os`, `sys`, `time`, `np` and `persist` imported."""

import subprocess
import sys
import textwrap

from tests.support.paths import REPOSITORY_ROOT

_IMPORTS = "import os, sys, time, numpy as np, persist\n"


def start_script(source, *arguments):
    command = [sys.executable, "-c", _IMPORTS + textwrap.dedent(source), *arguments]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=REPOSITORY_ROOT
    )


def wait_for_output(process, timeout=90):
    """Return the stdout of a script, which must succeed with an empty stderr."""
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert (process.returncode, stderr) == (0, "")
    return stdout


def run_script(source, *arguments):
    return wait_for_output(start_script(source, *arguments))
