"""Parquet tables, written with pyarrow."""

import numpy as np
import pytest

from persist import InputError
from tests.support.event_files import make_events, read_rows, write_parquet

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

EPOCH_NS = 1_700_000_000_000_000_123


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.parquet"


@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "zstd"])
def test_row_groups_and_compression(path, compression):
    events = make_events(start_time=EPOCH_NS)
    write_parquet(path, events, compression=compression, row_group_size=64)
    file, rows = read_rows(path)
    assert (rows, file.count) == (events.tolist(), len(events))


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
@pytest.mark.parametrize("time_type", [pa.timestamp, pa.duration])
def test_columns_are_read_by_name_and_type_states_unit(path, time_type, unit):
    times = pa.array([1_700_000_000_123], time_type(unit))
    pq.write_table(pa.table({"note": [None], "timestamp": times, "on": [True], "Y": [2], "X": [1.5]}), path)
    file, rows = read_rows(path)
    assert (rows, file.time_unit, file.time_unit_assumed) == (
        [(1.5, 2, 1_700_000_000_123, True)],
        unit,
        False,
    )


def test_fractional_last_time_implies_seconds(path):
    pq.write_table(pa.table({"x": [1] * 9, "y": [2] * 9, "t": [0.0] * 8 + [0.5]}), path, row_group_size=4)
    assert read_rows(path)[0].time_unit == "s"


@pytest.mark.parametrize(
    ("x", "message"), [([1, None], "'x' has nulls"), (["1", "2"], "not one real number")]
)
def test_invalid_column_is_rejected(path, x, message):
    pq.write_table(pa.table({"x": x, "y": [1, 2], "t": [1, 2]}), path)
    with pytest.raises(InputError, match=message):
        read_rows(path)


def test_table_without_rows_is_empty(path):
    write_parquet(path, make_events(0))
    assert read_rows(path)[1] == []


def test_page_checksum_is_verified(path):
    events = make_events()
    write_parquet(path, events, compression="none", use_dictionary=False, write_page_checksum=True)
    content = bytearray(path.read_bytes())
    content[content.index(np.ascontiguousarray(events["t"][100:104]).tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"cannot be decoded.*CRC"):
        read_rows(path)
