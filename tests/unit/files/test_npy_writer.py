"""An interrupted run never leaves an output that looks complete, and never destroys an existing one."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from persist import Closed, Error, InputError
from persist.files import NpyWriter, open_particles, recover

ROWS = np.arange(6000.0).reshape(1000, 2, 3)
PRELUDE = """
import os, resource, signal, sys, numpy as np, persist
from persist.files import NpyWriter
rows = np.arange(6000.0).reshape(1000, 2, 3)
writer = NpyWriter(sys.argv[1], (2, 3), "f8")
"""


@pytest.fixture
def target(tmp_path):
    (path := tmp_path / "out.npy").write_bytes(b"earlier")
    return path


def run_writer_program(script, target):
    return subprocess.run([sys.executable, "-c", PRELUDE + script, target], capture_output=True, text=True)


def test_commit_matches_numpy_save(target):
    with NpyWriter(target, (2, 3), "f8") as writer:
        for rows in (ROWS[:1], ROWS[:0], np.asfortranarray(ROWS[1:500]), ROWS[500:].astype(">f8")):
            writer.write(rows)
        assert (writer.rows, target.read_bytes()) == (1000, b"earlier")
    assert list(target.parent.iterdir()) == [target]
    np.save(reference := target.with_name("reference.npy"), ROWS)
    assert target.read_bytes() == reference.read_bytes()
    assert target.stat().st_mode == reference.stat().st_mode
    with pytest.raises(Closed):
        writer.write(ROWS)


def test_empty_and_structured_arrays(target):
    NpyWriter(target, (2, 3), "f4").commit()
    np.testing.assert_array_equal(np.load(target), np.empty((0, 2, 3), "f4"), strict=True)
    records = np.array([(1, 2.5)], [("first", "u8"), ("t", "f8")])
    with NpyWriter(target, (), records.dtype) as writer:
        writer.write(records)
    np.testing.assert_array_equal(np.load(target), records, strict=True)


def test_exception_preserves_existing_file(target):
    with pytest.raises(KeyboardInterrupt), NpyWriter(target, (2, 3), "f8") as writer:
        writer.write(ROWS)
        raise KeyboardInterrupt
    assert (list(target.parent.iterdir()), target.read_bytes()) == ([target], b"earlier")


def test_partial_results_get_unique_names(target):
    kept = []
    for count in (3, 5):
        with NpyWriter(target, (2, 3), "f8") as writer:
            writer.write(ROWS[:count])
            kept.append(writer.keep_partial())
    assert [np.load(path).tolist() for path in kept] == [ROWS[:3].tolist(), ROWS[:5].tolist()]
    assert all("partial" in path.name for path in kept)
    assert target.read_bytes() == b"earlier"


def test_concurrent_writers_use_separate_files(target):
    with NpyWriter(target, (2, 3), "f8") as last, NpyWriter(target, (2, 3), "f8") as first:
        last.write(ROWS[:2])
        first.write(ROWS[2:])
    np.testing.assert_array_equal(np.load(target), ROWS[:2])


def test_wrong_row_shape_is_rejected(target):
    with NpyWriter(target, (2, 3), "f8") as writer, pytest.raises(InputError, match="shape"):
        writer.write(ROWS[0])


def test_invalid_target_is_rejected_on_open(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    causes = {
        "absent/out.npy": "directory does not exist",
        ".": "is a directory",
        "pipe": "not a regular file",
    }
    for name, cause in causes.items():
        with pytest.raises(Error, match=cause):
            NpyWriter(tmp_path / name, (3,), "f8")
    assert [path.is_fifo() for path in tmp_path.iterdir()] == [True]


def test_null_device_is_never_replaced(monkeypatch):
    # Without renames, a broken writer fails this test and not the machine.
    monkeypatch.delattr(Path, "replace")
    monkeypatch.delattr(Path, "rename")
    with NpyWriter(Path(os.devnull), (2, 3), "f8") as writer:
        writer.write(ROWS)
    assert (writer.rows, writer.temporary) == (1000, None)


def test_symbolic_link_and_long_name(tmp_path):
    (link := tmp_path / "latest.npy").symlink_to(real := tmp_path / ("é" * 125 + ".npy"))
    with NpyWriter(link, (2, 3), "f8") as writer:
        writer.write(ROWS)
    assert link.is_symlink()
    np.testing.assert_array_equal(np.load(real), ROWS)


def test_rows_are_recoverable_after_sigkill(target):
    result = run_writer_program("writer.write(rows[:7]); os.kill(os.getpid(), signal.SIGKILL)", target)
    assert result.returncode == -signal.SIGKILL
    (temporary,) = set(target.parent.iterdir()) - {target}
    assert temporary.suffix == ".tmp"
    with pytest.raises(ValueError):
        np.load(temporary)
    with pytest.raises(InputError, match="unfinished run"):
        open_particles(temporary)
    with temporary.open("ab") as file:
        file.write(b"torn row")
    np.testing.assert_array_equal(np.load(recover(temporary)), ROWS[:7])
    with pytest.raises(InputError, match="not an unfinished result"):
        recover(target)
    assert target.read_bytes() == b"earlier"


def test_file_size_limit_keeps_complete_rows(target):
    script = """
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
try:
    writer.write(rows)
except persist.Error as error:
    print(error, writer.keep_partial(), sep="\\n")
"""
    message, partial = run_writer_program(script, target).stdout.splitlines()
    assert "out.npy: File too large; raise the limit" in message
    np.testing.assert_array_equal(np.load(partial), ROWS[: (10_000 - 128) // 48])
    assert target.read_bytes() == b"earlier"


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=32k", "tmpfs", tmp_path]
    if sys.platform != "linux" or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs is not permitted here")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_full_disk_keeps_complete_rows(small_disk):
    with NpyWriter(small_disk / "out.npy", (2, 3), "f8") as writer:
        with pytest.raises(Error, match="No space left on device; free"):
            writer.write(ROWS)
        with pytest.raises(Error, match="No space left on device; free"):
            NpyWriter(small_disk / "other.npy", (2, 3), "f8")
        partial = writer.keep_partial()
    assert list(small_disk.iterdir()) == [partial]
    assert writer.rows > 0
    np.testing.assert_array_equal(np.load(partial), ROWS[: writer.rows])
