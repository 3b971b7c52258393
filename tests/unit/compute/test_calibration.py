import os
from unittest.mock import Mock

import pytest

from persist.compute import calibration
from persist.compute.calibration import choose_threshold, load_or_measure


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "persist"


@pytest.mark.parametrize(
    ("cpu_seconds", "expected"),
    [([1, 2, 8, 16], 10), ([5, 6, 7, 8], 0), ([1, 1, 1, 1], 1000), ([1, 4.4, 2, 16], 100)],
    ids=["crossing", "gpu always faster", "cpu always faster", "outlier"],
)
def test_threshold_minimizes_worst_slowdown(cpu_seconds, expected):
    assert choose_threshold([1, 10, 100, 1000], cpu_seconds, [4, 4, 4, 4]) == expected


def test_value_is_measured_once_for_each_key():
    measure = Mock(side_effect=[0, 2, 3])
    for _ in range(2):
        assert load_or_measure("rows", measure, device="A", threads=2) == 0
        assert load_or_measure("rows", measure, device="A", threads=4) == 2
        assert load_or_measure("pairs", measure, threads=2, device="A") == 3


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda _: b"\xff\0", lambda text: text[:2], lambda text: b"9" + text[1:]]
)
def test_damaged_file_is_replaced(cache_directory, damage):
    load_or_measure("rows", lambda: 123)
    (path,) = cache_directory.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert load_or_measure("rows", lambda: 7) == 7
    assert load_or_measure("rows", lambda: 8) == 7


def test_expired_value_is_measured_again(cache_directory):
    load_or_measure("rows", lambda: 1)
    (path,) = cache_directory.iterdir()
    os.utime(path, (0, path.stat().st_mtime - calibration.MAX_AGE_SECONDS - 1))
    assert load_or_measure("rows", lambda: 2) == 2


def test_unwritable_cache_measures_every_time(cache_directory):
    cache_directory.write_text("not a directory")
    assert load_or_measure("rows", lambda: 1) == 1
    assert load_or_measure("rows", lambda: 2) == 2


@pytest.mark.parametrize(
    ("cpu_seconds", "gpu_sizes"),
    [
        ([1, 1, 1, 1], []),
        ([4, 4, 4, 4], []),
        ([9, 9, 9, 9], [10, 100, 1000, 10_000, 10**9]),
        ([1, 2, 9, 9], [1000, 10_000, 10**9]),
        ([1, 9, 9, 1], [100, 1000]),
    ],
)
def test_gpu_range_covers_the_sizes_at_which_the_gpu_is_faster(cpu_seconds, gpu_sizes):
    start, end = calibration.choose_gpu_range([10, 100, 1000, 10_000], cpu_seconds, [4, 4, 4, 4])
    assert [size for size in (1, 10, 100, 1000, 10_000, 10**9) if start < size <= end] == gpu_sizes
