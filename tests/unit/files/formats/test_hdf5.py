"""The HDF5 layouts of public data sets, written with h5py."""

import numpy as np
import pytest

from persist import InputError
from persist.files import open_particles
from persist.files.decoding import array_table
from tests.support.event_files import make_events, read_rows, write_dsec

h5py = pytest.importorskip("h5py")
hdf5plugin = pytest.importorskip("hdf5plugin")

EVENTS = make_events()


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(array_table, "BATCH_BYTES", 1000)
    return tmp_path / "a.h5"


def write_datasets(path, datasets, attributes=()):
    with h5py.File(path, "w") as root:
        root.update(datasets)
        for node, name, value in attributes:
            root[node].attrs[name] = value


def split_columns(group, events):
    return {f"{group}/{name}": events[name] for name in "xytp"}


@pytest.mark.parametrize(
    "options",
    [{}, {"compression": "gzip"}, {"compression": "lzf"}, hdf5plugin.Blosc(cname="zstd"), hdf5plugin.Zstd()],
    ids=["none", "gzip", "lzf", "blosc", "zstd"],
)
def test_dsec_adds_time_offset(path, options):
    events = make_events(start_time=49_599_300_523)
    write_dsec(path, events, 49_599_300_000, chunks=(32,), **options)
    file, rows = read_rows(path)
    assert (rows, file.count) == (events.tolist(), len(events))
    assert (file.time_unit, file.time_unit_assumed) == ("us", False)


@pytest.mark.parametrize("dtype", ["u2", "u8", "i4"])
def test_time_offset_is_added_exactly(path, dtype):
    write_datasets(path, {"x": [1], "y": [2], "t": np.array([3], dtype), "t_offset": 2**60})
    assert read_rows(path)[1] == [(1, 2, 2**60 + 3)]


def test_group_agrees_with_eventcv(path):
    write_datasets(path, split_columns("events", EVENTS))
    reference = pytest.importorskip("eventcv").load(str(path), time_unit="us").numpy()
    assert read_rows(path)[1] == list(map(tuple, reference.tolist())) == EVENTS.tolist()


def test_mvsec_has_two_streams_in_seconds(path):
    left = np.column_stack([EVENTS["x"], EVENTS["y"], 1.5e9 + EVENTS["t"] / 1e6, EVENTS["p"] * 2 - 1])
    right = left[:1]
    write_datasets(path, {"davis/left/events": left, "davis/right/events": right, "poses": np.ones((9, 4))})
    with pytest.raises(InputError, match="2 event streams: 'davis/left/events', 'davis/right/events'"):
        open_particles(path)
    for stream, expected in (("left", left), ("/davis/right/events", right)):
        file, rows = read_rows(path, stream=stream)
        assert rows == list(map(tuple, expected.tolist()))
        assert (file.time_unit, file.time_unit_assumed) == ("s", False)


def test_m3ed_states_sensor(path):
    other = {
        "prophesee/right/calib/resolution": [1280, 720],
        "prophesee/right/ms_map_idx": [0],
        "ovc/ts": [1],
    }
    write_datasets(
        path, split_columns("prophesee/left", EVENTS[:5]) | split_columns("prophesee/right", EVENTS) | other
    )
    file, rows = read_rows(path, stream="right")
    assert (rows, file.sensor) == (EVENTS.tolist(), (1280, 720))
    assert (file.time_unit, file.time_unit_assumed) == ("us", False)


def test_prophesee_records_state_sensor(path):
    records = np.empty(
        len(EVENTS), np.dtype([("x", "u2"), ("y", "u2"), ("p", "i2"), ("t", "i8")], align=True)
    )
    records[["x", "y", "t", "p"]] = EVENTS
    triggers = np.zeros(3, [("p", "i2"), ("t", "i8"), ("id", "i2")])
    write_datasets(
        path, {"CD/events": records, "EXT_TRIGGER/events": triggers}, [("/", "geometry", "640x480")]
    )
    file, rows = read_rows(path)
    assert (rows, file.sensor) == (EVENTS.tolist(), (640, 480))
    assert (file.time_unit, file.time_unit_assumed) == ("us", False)


def test_missing_ecf_codec_is_named(path):
    with h5py.File(path, "w") as root:
        root.create_dataset("CD/events", (9,), EVENTS.dtype, compression=0x8ECF, allow_unknown_filter=True)
    with pytest.raises(InputError, match=r"ECF codec, which is not installed; set HDF5_PLUGIN_PATH"):
        open_particles(path)


@pytest.mark.parametrize("group", ["", "/run/7"])
def test_any_group_with_stated_unit_and_sensor(path, group):
    datasets = {f"{group}/{name}": EVENTS[name[0]].astype(">i4") for name in ("xs", "ys", "ts")}
    attributes = [
        (f"{group}/ts", "units", np.bytes_(b"nanoseconds")),
        ("/", "width", 240),
        ("/", "height", 180),
    ]
    write_datasets(path, datasets | {"notes": "text"}, attributes)
    file, rows = read_rows(path)
    assert (rows, file.sensor) == (EVENTS[["x", "y", "t"]].tolist(), (240, 180))
    assert (file.time_unit, file.time_unit_assumed) == ("ns", False)


@pytest.mark.parametrize(
    ("datasets", "message"),
    [
        ({"images": np.ones((2, 5, 5))}, "no arrays named x, y and t.*it holds 'images'"),
        (split_columns("g", EVENTS) | {"g/p": EVENTS["p"][:5]}, r"equal length, but are p \(5,\)"),
        (split_columns("events", EVENTS) | {"t_offset": 0.5}, "t_offset must be one integer"),
    ],
)
def test_invalid_layout_is_rejected(path, datasets, message):
    write_datasets(path, datasets)
    with pytest.raises(InputError, match=message):
        open_particles(path)


@pytest.mark.parametrize("options", [{"fletcher32": True}, {"compression": "gzip"}], ids=str)
def test_damaged_chunk_is_rejected(path, options):
    write_dsec(path, EVENTS, chunks=(50,), **options)
    with h5py.File(path) as root:
        chunk = root["events/x"].id.get_chunk_info(3)
    content = bytearray(path.read_bytes())
    content[chunk.byte_offset + chunk.size // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="HDF5 file that cannot be decoded"):
        read_rows(path)
