"""`persist bank make`."""

import numpy as np

from persist import scene
from tests.support.commands import get_error_line, run_command


def test_bank_make_writes_velocity_grid(tmp_path):
    path = tmp_path / "bank.npy"
    command = "bank", "make", "--vx=-800:750:50", "-o", path
    assert "1,024 matrices" in run_command(*command, "--vy=-800:750:50").stdout
    assert np.array_equal(np.load(path), scene.velocity_bank())
    run_command(*command, "--vy", 2000, "--time-unit", "ms")
    assert np.load(path)[0].tolist() == [[1, 0, 0.8], [0, 1, -2], [0, 0, 1]]
    assert "START:STOP:STEP" in get_error_line(run_command(*command, "--vy", "1:2"))
