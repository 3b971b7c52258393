"""Particles from .npy files."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.lib.recfunctions import repack_fields

from persist import InputError
from persist.files import open_particles
from persist.files.decoding import array_table


@pytest.fixture
def save_file(tmp_path, monkeypatch):
    monkeypatch.setattr(array_table, "BATCH_BYTES", 200)

    def save_file(array):
        np.save(tmp_path / "events.npy", array)
        return tmp_path / "events.npy"

    return save_file


def read_particles(path, **options):
    with open_particles(path, **options) as file:
        return [row for batch in file for row in batch.tolist()]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f8", ">f4", ">i8", "<u2"])
def test_plain_array_keeps_its_type_and_values(save_file, order, dtype):
    array = np.arange(303).reshape(101, 3).astype(dtype, order=order)
    with open_particles(save_file(array)) as file:
        assert (file.count, file.fraction) == (101, 0)
        batches = list(file)
        assert file.fraction == 1
    assert len(batches) > 1
    assert batches[0]["t"].dtype == np.dtype(dtype).newbyteorder("=")
    assert np.concatenate(batches).tolist() == [tuple(row) for row in array.tolist()]


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@pytest.mark.parametrize("time", ["timestamp_us", "T [\N{GREEK SMALL LETTER MU}s]"])
def test_structured_array_is_read_by_name(save_file, time):
    dtype = np.dtype([("on", "?"), (time, ">u8"), ("note", "S3"), ("Y", "i2"), ("X", "f4")], align=True)
    with open_particles(save_file(np.array([(True, 2**64 - 1, b"a", 2, 1.5)], dtype))) as file:
        batch = next(file)
        assert (file.time_unit, file.time_unit_assumed) == ("us", False)
    assert batch.tolist() == [(1.5, 2, 2**64 - 1, True)]
    assert repack_fields(batch.dtype) == [("x", "f4"), ("y", "i2"), ("t", "u8"), ("p", "?")]


def test_single_particle_and_empty_arrays(save_file):
    assert read_particles(save_file(np.array([1, 2, 3]))) == [(1, 2, 3)]
    for shape in [(0,), (0, 3), (0, 4)]:
        assert read_particles(save_file(np.empty(shape))) == []


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([[1, 2, None]]), "pickled"),
        (np.zeros((3, 100)), "transpose"),
        (np.zeros((5, 2)), "only 2 of the columns x, y and t; save all three$"),
        (np.zeros((5, 3, 3)), r"shape \(5, 3, 3\)"),
        (np.float64(1), r"shape \(\)"),
        (np.zeros((5, 3), complex), "complex128"),
        (np.zeros(5, [("x", "f4"), ("y", "f4"), ("t", "M8[us]")]), "datetime64"),
        (np.array([[5, 6, n, 1 + n // 90] for n in range(2, 99)]), "2 at index 88 is not a polarity"),
    ],
)
def test_invalid_array_is_rejected(save_file, array, message):
    with pytest.raises(InputError, match=message):
        read_particles(save_file(array), columns="x,y,t,p" if "polarity" in message else None)


def test_truncated_file_is_rejected_on_open(save_file):
    path = save_file(np.ones((4, 3)))
    data = path.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(InputError, match="truncated" if length >= 6 else "does not start like"):
            open_particles(path)


def test_files_do_not_share_dtype_objects(save_file):
    for count in 2, 3:
        with open_particles(save_file(np.ones(count, [("x", "f8"), ("y", "f8"), ("t", "f8")]))) as file:
            batch = next(file)
        assert (len(batch), batch.dtype.names) == (count, ("x", "y", "t"))
        batch.dtype.names = "y", "x", "t"


def test_trailing_array_is_rejected(save_file):
    path = save_file(np.ones((4, 3)))
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(InputError, match="after its array"):
        open_particles(path)


MEMORY_PROGRAM = """
import sys, psutil
from persist.files import open_particles
process = psutil.Process()
before = process.memory_info().rss
with open_particles(sys.argv[1]) as file:
    print(max(process.memory_info().rss for batch in file) - before)
assert not {"numba", "zmq"} & set(sys.modules)
"""


def test_memory_is_bounded_and_numba_is_not_imported(tmp_path):
    np.lib.format.open_memmap(tmp_path / "large.npy", "w+", "f8", (10_000_000, 3))
    growth = subprocess.check_output([sys.executable, "-c", MEMORY_PROGRAM, tmp_path / "large.npy"])
    assert int(growth) < 40e6  # the file has 240 MB
