"""`persist serve`, with `status` and `keygen`."""

import json
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support.commands import (
    get_error_line,
    make_sensor_events,
    project_with_test_bank,
    run_command,
    wait_for_exit,
)

pytestmark = pytest.mark.slow


def test_serve_lifecycle_with_status(start_service, start_command, address):
    service = start_service(drain=0.1)
    assert service.ready_line.startswith(f"ready at {address}, backend cpu (as asked)")
    assert address in get_error_line(run_command("serve", "--transforms", "bank.npy", "--backend", "cpu"))
    assert "5,000 particles accepted" in run_command("push", "in.npy", "--no-wait").stdout
    assert re.search(r"(?m)^bank +8 matrices, float64", run_command("status").stdout)
    watch = start_command("status", "--json", "--watch")
    assert json.loads(watch.stdout.readline())["matrices"] == 8
    watch.send_signal(signal.SIGINT)
    _, stderr = wait_for_exit(watch)
    assert stderr == ""
    assert service.stop(signal.SIGINT) == 0
    assert "5,000 particles undelivered" in service.log


def test_keys_admit_only_allowed_client(start_service):
    for name in ("service", "allowed", "unknown"):
        assert run_command("keygen", name).returncode == 0
    secret_key = Path("allowed.key_secret").read_bytes()
    assert "allowed.key" in get_error_line(run_command("keygen", "allowed"))
    assert Path("allowed.key_secret").read_bytes() == secret_key

    start_service(key="service.key_secret", allow="allowed.key")
    allowed_flags = ("--service-key", "service.key", "--key", "allowed.key_secret")
    unknown_flags = ("--service-key", "service.key", "--key", "unknown.key_secret")
    assert "key" in get_error_line(run_command("push", "in.npy", "--no-wait", *unknown_flags))
    assert run_command("push", "in.npy", "--no-wait", *allowed_flags).returncode == 0
    assert run_command("bank", "set", "bank.npy", *allowed_flags).returncode == 0
    assert run_command("subscribe", *allowed_flags, "-o", "out.npy", "--count", 5000).returncode == 0
    assert_array_equal(np.load("out.npy"), project_with_test_bank(make_sensor_events(5000)))
