"""`persist demo`."""

import os
import re
import signal
import tempfile

import psutil
import pytest

from tests.support.commands import run_command, wait_for_exit
from tests.support.services import has_exited, wait_until

pytestmark = pytest.mark.slow


def test_demo_verifies_measures_and_cleans_up():
    with tempfile.TemporaryDirectory() as directory:  # tmp_path can be too long for a socket
        result = run_command("demo", "--dtype", "float32", env=os.environ | {"TMPDIR": directory})
        assert os.listdir(directory) == []
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(r"backend .*float32\ncheck ok: 20,992,000 ", result.stdout)
    for label in ("ZeroMQ", "shared memory"):
        assert re.search(rf"\n{label} +[\d,]+ .* million +\d\S* us +\d\S* us\n", result.stdout)


def test_sigint_to_process_group_ends_all_demo_processes(start_command):
    demo = start_command("demo", process_group=0)
    assert any(line.startswith("backend ") for line in demo.stdout)
    # The three workers, and multiprocessing's resource tracker.
    wait_until(lambda: len(psutil.Process(demo.pid).children()) == 4)
    children = psutil.Process(demo.pid).children()
    os.killpg(demo.pid, signal.SIGINT)
    _, stderr = wait_for_exit(demo, 130)
    assert stderr == "interrupted by SIGINT\n"
    wait_until(lambda: all(map(has_exited, children)))
