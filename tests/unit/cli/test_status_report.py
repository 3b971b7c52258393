"""The text of `persist status`."""

import re

import pytest

from persist.cli.output.status_report import format_status

REPORT = {
    "backend": "hybrid",
    "reason": "as asked",
    "device": "H100",
    "cpu_particles": 6,
    "launches": 1200,
    "parked": True,
    "matrices": 1024,
    "dtype": "float32",
    "bank_version": "ab12",
    "accepted": 5000,
    "undelivered": 3000,
    "discarded": 500,
    "refused_messages": 1,
    "streams": 2,
    "stored_bytes": 2**20,
    "store_bytes": 2**20,
    "store_full": True,
    "waiting_for": "no\nconsumer",
    "producers": [{"id": "[b]\x1b", "connected": True, "accepted": 1200}],
    "consumers": [],
}


def test_format_status_lists_all_fields_and_escapes_peer_text():
    assert format_status(REPORT).splitlines() == [
        "backend    hybrid (as asked), on H100; batches of up to 6 particles go to the CPU",
        "kernel     parked, 1,200 launches",
        "bank       1,024 matrices, float32, version ab12",
        "particles  5,000 accepted: 1,500 delivered, 3,000 undelivered, 500 discarded",
        "store      1.0 of 1.0 MiB, 2 streams; full, so producers are blocked",
        "waiting    no\\nconsumer",
        "refused    1 message",
        "",
        "producer  connected  accepted",
        "[b]\\x1b   yes        1,200",
        "",
        "no consumers",
    ]


@pytest.mark.parametrize(
    ("backend", "expected"),
    [("gpu", ["resident, 1,200 launches"]), ("launch", ["1,200 launches"]), ("cpu", [])],
)
def test_kernel_line_depends_on_backend(backend, expected):
    text = format_status(REPORT | {"backend": backend, "parked": False})
    assert re.findall(r"(?m)^kernel +(.*)", text) == expected


def test_format_status_of_error():
    assert format_status({"error": "no service"}) == "error  no service"


def test_pid_has_no_thousands_separator():
    consumers = [{"id": "a", "lag": 1200, "pid": 48211}, {"id": "b", "lag": 0, "pid": None}]
    lines = format_status(REPORT | {"consumers": consumers}).splitlines()
    assert lines[-2:] == ["a         1,200  48211", "b         0      -"]
