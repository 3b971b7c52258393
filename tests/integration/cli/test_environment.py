"""Option values from PERSIST_* variables, and the log."""

import os
import re
import subprocess
import sys

import pytest

from persist.clients import Consumer, status
from tests.support.commands import get_error_line, run_command


def test_flag_overrides_variable_and_empty_variable_is_unset(serve, monkeypatch):
    variables = {"DTYPE": "float32", "STORE": "invalid", "LOSSY": "1", "GRACE": "", "LOG_LEVEL": "WARNING"}
    for name, value in variables.items():
        monkeypatch.setenv(f"PERSIST_{name}", value)
    service = serve(store=3, no_lossy=True)
    report = status(service.address)
    assert (report["dtype"], report["store_bytes"]) == ("float32", 3 << 20)
    Consumer(service.address).close()
    assert service.stop() == 0
    assert " INFO " not in service.log


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("PERSIST_DTYPE", "half"),
        ("PERSIST_INSECURE", "perhaps"),
        ("PERSIST_STORE", "0.01"),
        ("PERSIST_METRICS", "invalid"),
        ("PERSIST_TRANSFORMS", "./missing.npy"),
        ("PERSIST_KEY", "missing.key_secret"),
        ("PERSIST_ADDRESS", "5555"),
    ],
)
def test_error_names_variable_with_invalid_value(working_directory, variable, value):
    variables = {"PERSIST_TRANSFORMS": "bank.npy", "PERSIST_BACKEND": "cpu", variable: value}
    line = get_error_line(run_command("serve", env=os.environ | variables))
    assert re.findall(r"PERSIST_\w+", line) == [variable]


def test_error_in_explicit_flag_names_no_variable(working_directory):
    line = get_error_line(run_command("serve", "--dtype=half", env=os.environ | {"PERSIST_DTYPE": "float32"}))
    assert "--dtype" in line
    assert "PERSIST" not in line


def test_serve_logs_info_with_timestamp(serve):
    service = serve()
    Consumer(service.address).close()
    assert re.search(r"(?m)^[\d-]+ [\d:]+ INFO consumer \w+ joined$", service.log)


def test_library_logs_nothing_until_logging_is_configured():
    script = "import logging, persist; logging.getLogger('persist.service').warning('message')"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=30).stderr == b""
