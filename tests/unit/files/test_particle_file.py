"""What holds for every format: values, truncation, options, missing libraries and real recordings."""

import os
import sys
import threading

import numpy as np
import pytest

from persist import Closed, InputError
from persist.files import open_particles
from persist.files.decoding import fixed_records
from tests.support.event_files import WRITERS, get_columns, make_events, read_rows

EVENTS = make_events(60)
NANOSECOND_FILES = ("dvs.bag", "hits.tpx3", "hits.t3pa")


@pytest.fixture
def write_events(tmp_path):
    def write_events(name, events=EVENTS):
        module_names, write = WRITERS[name]
        for module_name in module_names:
            pytest.importorskip(module_name)
        write(tmp_path / name, events)
        return tmp_path / name

    return write_events


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_yields_same_events(write_events, name):
    file, rows = read_rows(write_events(name))
    scale = 1000 if name in NANOSECOND_FILES else 1
    assert [row[:3] for row in rows] == [(x, y, t * scale) for x, y, t, _ in EVENTS.tolist()]
    assert (file.time_unit, file.fraction) == ("ns" if name in NANOSECOND_FILES else "us", 1)
    assert file.count == (None if ".csv" in name else len(EVENTS))
    assert "cut" not in file.reading


@pytest.mark.parametrize("name", [name for name in WRITERS if name not in ("events.csv", "hits.t3pa")])
def test_truncation_is_rejected_or_reported(write_events, name):
    path = write_events(name)
    content = path.read_bytes()
    all_rows = read_rows(path)[1]
    # These formats have no end marker, so a cut between two records leaves a valid file.
    record_size = {"evt2.raw": 4, "evt3.raw": 2, "events.dat": 8, "events.aedat": 8, "nmnist.bin": 5}.get(
        name
    )
    sizes = {*range(100), *range(100, len(content), len(content) // 40 | 1), *range(len(content))[-9:]}
    for size in sorted(sizes):
        path.write_bytes(content[:size])
        try:
            file, rows = read_rows(path)
        except InputError as error:
            assert str(error).startswith(str(path)) and "\n" not in str(error)
            continue
        assert rows == all_rows[: len(rows)], size
        is_record_boundary = record_size and rows and (len(content) - size) % record_size == 0
        is_before_first_event = (
            name.endswith(".raw") and not rows and (len(content) - size) % record_size == 0
        )
        assert "at byte" in file.reading or is_record_boundary or is_before_first_event, size


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "events.csv"] + ["a.db3", "a.hdf5"])
def test_empty_file_is_rejected(write_file, name):
    with pytest.raises(InputError, match=r"is empty|does not start like"):
        open_particles(write_file(name, b""))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (bytes(range(256)), "a binary file of an unknown kind"),
        (bytes(100), "a binary file of an unknown kind"),
        (b"Event Stream\x02\x00\x00\x01", r"an Event Stream \(.es\) recording"),
        (b"MATLAB 7.3 MAT-file\0", "a MATLAB file"),
        (b"ARROW1\0\0", "an Arrow or Feather file"),
        (b"%PDF-1.7\n\0", "a PDF document"),
        (b"\x28\xb5\x2f\xfd\0", "Zstandard"),
    ],
)
def test_unsupported_binary_file_is_named(write_file, content, message):
    with pytest.raises(InputError, match=f"{message}.*, not a format we read") as caught:
        open_particles(write_file("recording", content))
    assert "UTF-8" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "module_name", "extra"),
    [
        ("evt2.raw", "eventcv", "cameras"),
        ("events.aedat4", "cramjam", "cameras"),
        ("dsec.h5", "h5py", "hdf5"),
        ("events.parquet", "pyarrow.parquet", "parquet"),
        ("dvs.bag", "rosbags.rosbag1", "ros"),
    ],
)
def test_missing_library_names_its_extra(write_events, monkeypatch, name, module_name, extra):
    path = write_events(name)
    monkeypatch.setitem(sys.modules, module_name, None)
    with pytest.raises(InputError, match=rf"pip install '\.\[{extra}\]'"):
        open_particles(path)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("events.dat", {"columns": "t,x,y,p"}, "drop --columns"),
        ("events.dat", {"time_unit": "s"}, "drop --time-unit"),
        ("events.csv", {"stream": "left"}, "drop --stream"),
        ("events.npz", {"stream": 0}, "stream must be a name, not 0"),
    ],
)
def test_inapplicable_option_is_rejected(write_events, name, options, message):
    with pytest.raises(InputError, match=message):
        open_particles(write_events(name), **options)


@pytest.mark.parametrize("name", ["events.dat", "events.csv.gz", "events.npz"])
def test_pipe_is_rejected_for_random_access_format(write_events, tmp_path, name):
    content = write_events(name).read_bytes()
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=(content,), daemon=True)
    writer.start()
    with pytest.raises(InputError, match="cannot be read from a pipe"):
        open_particles(pipe)
    writer.join()


def test_error_is_not_followed_by_normal_end(write_events, monkeypatch):
    path = write_events("events.dat", make_events(100_000))
    with open_particles(path) as file:
        os.truncate(path, 300_000)
        for _ in range(2):
            with pytest.raises(InputError, match="truncated while being read"):
                list(file)

    def interrupt(reader):
        raise KeyboardInterrupt

    monkeypatch.setattr(fixed_records.FixedRecordReader, "_read_records", interrupt)
    with open_particles(path) as file:
        with pytest.raises(KeyboardInterrupt):
            next(file)
        with pytest.raises(Closed, match="interrupted"):
            next(file)


@pytest.fixture(params=["npy", "txt"])
def write_table(request, tmp_path):
    def write_table(*columns):
        path = tmp_path / f"events.{request.param}"
        if request.param == "npy":
            np.save(path, np.column_stack(columns))
        else:
            np.savetxt(path, np.column_stack(columns), "%d")
        return path

    return write_table


@pytest.mark.parametrize(("off_value", "on_value"), [(1, 2), (0, 255), (255, 1)])
@pytest.mark.parametrize("columns", [None, "t,x,y,p"])
def test_other_polarity_encodings_are_converted(write_table, off_value, on_value, columns):
    x, y, t, p = get_columns(EVENTS)
    file, rows = read_rows(write_table(t, x, y, np.where(p, on_value, off_value)), columns=columns)
    assert rows == EVENTS.tolist()
    assert f"polarity {off_value} is off and {on_value} is on" in file.reading


def test_unused_polarity_is_not_validated(write_table, write_file):
    x, y, t, _ = get_columns(EVENTS)
    path = write_table(x, y, t, x)
    assert read_rows(path, columns="x,y,t,p", polarity=False)[1] == EVENTS[["x", "y", "t"]].tolist()
    with pytest.raises(InputError, match="is not a polarity"):
        read_rows(path, columns="x,y,t,p")
    assert read_rows(write_file("a.csv", "x,y,t,p\n1,2,3,ON\n4,5,6,\n"), polarity=False)[1] == [
        (1, 2, 3),
        (4, 5, 6),
    ]


@pytest.mark.parametrize("index", [0, 1, 30, -1])
@pytest.mark.parametrize("error_us", [-1_000_000, 1_000_000])
def test_one_stray_time_does_not_hide_time_column(write_table, index, error_us):
    events = make_events(start_time=5_000_000)
    events["t"][index] += error_us
    x, y, t, p = get_columns(events)
    assert read_rows(write_table(t, x, y, p))[1] == events.tolist()
    with pytest.raises(InputError, match="column 1 rises like time"):
        read_rows(write_table(t, x, y))


@pytest.mark.parametrize(
    ("name", "module_name", "sensor", "time_unit", "count", "first", "last"),
    [
        (
            "hot_pixels.aedat4",
            "cramjam",
            (320, 240),
            "us",
            111_954,
            (154, 204, 1605537493718345, 0),
            (88, 237, 1605537494308262, 1),
        ),
        (
            "spinner_evt2.raw",
            "eventcv",
            (640, 480),
            "us",
            539_481,
            (237, 121, 1317888, 1),
            (210, 142, 1367888, 1),
        ),
        (
            "street_evt3.raw",
            "eventcv",
            (1280, 720),
            "us",
            219_596,
            (874, 200, 11718656, 0),
            (1218, 572, 11727457, 1),
        ),
        ("ncars.dat", "numpy", None, "us", 2009, (25, 8, 0, 0), (75, 28, 99952, 1)),
        ("evt3_ros1.bag", "rosbags", (640, 480), "us", 343_474, (479, 441, 7139845), (39, 374, 9218023)),
        (
            "hits.tpx3",
            "numpy",
            (256, 256),
            "ns",
            12,
            (238, 149, 1112733972 * 1.5625),
            (240, 147, 1112733970 * 1.5625),
        ),
        ("nmnist.bin", "numpy", None, "us", 4325, (7, 15, 654), (21, 14, 311175)),
    ],
)
def test_real_recording(recordings, name, module_name, sensor, time_unit, count, first, last):
    pytest.importorskip(module_name)
    with open_particles(recordings / name) as file:
        events = np.concatenate(list(file))
    assert (events[0].item()[: len(first)], events[-1].item()[: len(last)]) == (first, last)
    assert (len(events), file.count, file.sensor) == (count, count, sensor)
    assert (file.time_unit, file.time_unit_assumed) == (time_unit, False)
    assert "cut" not in file.reading


@pytest.mark.parametrize("name", ["hot_pixels.aedat4", "spinner_evt2.raw", "street_evt3.raw", "ncars.dat"])
def test_truncated_real_recording_is_read_up_to_cut(recordings, write_file, name):
    pytest.importorskip("eventcv")
    content = (recordings / name).read_bytes()
    file, rows = read_rows(write_file(name, content[: -(len(content) // 16 * 8 + 1)]))
    assert "cut short" in file.reading
    assert rows and rows == read_rows(recordings / name)[1][: len(rows)]
