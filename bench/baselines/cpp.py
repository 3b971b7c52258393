"""The rows of a separately built C++ program that works in float32 and prints lines such as

    C++ graph replay + sync          M   1024 p50    7.20 p99    8.10 us (no error)

The last part is CUDA's error string, and M is 0 for a row without a bank. Its results are not checked.
"""

import re
import subprocess

from bench.harness.config import Case, RunConfig
from bench.harness.rows import Recorder

LINE_PATTERN = re.compile(r"^(C\+\+ .*?) +M +(\d+) p50 +([\d.]+) p99 +([\d.]+) us \((.*)\)$", re.MULTILINE)


def run(recorder: Recorder, config: RunConfig) -> None:
    assert config.cpp is not None
    lines = LINE_PATTERN.findall(subprocess.check_output([config.cpp], text=True))
    if not lines:
        raise RuntimeError(f"--cpp={config.cpp} printed no rows")
    for subject, matrix_count, p50_us, p99_us, status in lines:
        case = Case("float32", int(matrix_count)) if int(matrix_count) else None
        with recorder.record_row("call" if case else "ping-pong", subject, case) as row:
            if status != "no error":
                raise RuntimeError(status)
            row |= {"p50_us": float(p50_us), "p99_us": float(p99_us)}
