"""EVT2 and EVT3, against the encoded events and against the faery and evt3 readers."""

import tempfile

import numpy as np
import pytest

from persist import InputError
from persist.files import open_particles
from persist.files.decoding import fixed_records
from tests.support.event_files import (
    EVT2_HEADER,
    EVT3_HEADER,
    encode_evt2,
    encode_evt3,
    make_events,
    read_rows,
)

pytest.importorskip("eventcv")

ENCODERS = {"2.0": encode_evt2, "3.0": encode_evt3}
TIME_LOW_BITS = {"2.0": 6, "3.0": 12}


def encode_words(words):
    return EVT3_HEADER + np.array(words, "<u2").tobytes()


def read_with_faery(path):
    decoder = pytest.importorskip("faery.extension").evt.Decoder(path, (2048, 2048), None)
    events = np.concatenate([packet["events"] for packet in decoder if "events" in packet])
    return events[["x", "y", "t", "on"]].tolist()


def read_with_evt3(path):
    events = pytest.importorskip("evt3").decode_file(str(path))
    return list(zip(*(values.tolist() for values in (events.x, events.y, events.t, events.p)), strict=True))


@pytest.mark.parametrize("version", ENCODERS)
@pytest.mark.parametrize("last_line", ["", "% end\n"])
def test_every_first_data_byte(write_file, version, last_line):
    for first_byte in range(256):
        events = make_events(20, start_time=first_byte << TIME_LOW_BITS[version])
        data = ENCODERS[version](events)
        assert data[0] == first_byte
        path = write_file("a.raw", f"% evt {version}\n{last_line}".encode() + data)
        assert read_rows(path)[1] == events.tolist()


@pytest.mark.parametrize("last_line", [b"", b"% end\n"])
@pytest.mark.parametrize("first_bytes", [b"% \n", b"%\n\0", b"% A", b"%AB"])
def test_data_that_resembles_header_line(write_file, first_bytes, last_line):
    events = make_events(start_time=int.from_bytes(first_bytes, "little") << 6)
    events["y"][0] = ord("\n")
    data = encode_evt2(events)
    assert data.startswith(first_bytes)
    assert read_rows(write_file("a.raw", b"% evt 2.0\n" + last_line + data))[1] == events.tolist()


def test_text_after_end_line_is_data(write_file):
    data = b"% ab\n\0" + np.array([0x8001, 7, 0x2005], "<u2").tobytes()
    assert read_rows(write_file("a.raw", EVT3_HEADER + data))[1] == [(5, 7, 4096, 0)]


@pytest.mark.parametrize(
    ("version", "start_time", "max_step"),
    [("2.0", 2**34 - 3000, 50), ("2.0", 0, 2**31), ("3.0", 2**24 - 3000, 50), ("3.0", 0, 2**21)],
)
def test_time_wraps(write_file, block_size, version, start_time, max_step):
    events = make_events(start_time=start_time, max_step=max_step)
    path = write_file("a.raw", f"% evt {version}\n".encode() + ENCODERS[version](events))
    assert read_rows(path)[1] == events.tolist()


@pytest.mark.parametrize(("version", "start_time"), [("2.0", 2**34 - 30_000), ("3.0", 2**24 - 30_000)])
def test_agrees_with_faery(write_file, version, start_time):
    events = make_events(3000, start_time)
    path = write_file("a.raw", f"% evt {version}\n".encode() + ENCODERS[version](events))
    assert read_rows(path)[1] == read_with_faery(path) == events.tolist()


@pytest.mark.parametrize("block_bytes", [2, 6, 58, 1 << 18])
def test_vector_words_across_blocks_agree_with_evt3(write_file, monkeypatch, rng, block_bytes):
    monkeypatch.setattr(fixed_records, "BLOCK_BYTES", block_bytes)
    words = [0x8000, 0x0001, 0x3000]
    for time_high in range(1, 30):
        words.append(0x8000 | time_high)
        for word_type in rng.choice([0x0, 0x2, 0x3, 0x4, 0x4, 0x5, 0x6, 0xA], 25).tolist():
            is_address = word_type <= 0x3
            payload = rng.integers(500) | rng.integers(2) << 11 if is_address else rng.integers(4096)
            words.append(word_type << 12 | int(payload))
    path = write_file("a.raw", b"% evt 3.0\n% end\n" + np.array(words, "<u2").tobytes())
    rows = read_rows(path)[1]
    assert len(rows) > 1000
    assert rows == read_with_evt3(path)


@pytest.mark.parametrize("block_bytes", [2, 1 << 18])
@pytest.mark.parametrize(
    ("words", "times"),
    [
        pytest.param([0x8001, 0x6123, 7, 0x2005, 0x8001, 0x2005], [4387, 4387], id="repeated time-high"),
        pytest.param([0x8001, 0x6123, 7, 0x2005, 0x8002, 0x2005], [4387, 8192], id="new time-high"),
        pytest.param([0x8001, 0x6123, 7, 0x2005, 0x6120, 0x2005], [4387, 4384], id="time-low decreases"),
        pytest.param([0x8002, 0x6001, 7, 0x2005, 0x8001, 0x2005], [8193, 4096], id="time-high decreases"),
        pytest.param([0x8FF0, 7, 0x2005, 0x8005, 0x2005], [0xFF0000, 0x1005000], id="jump across wrap"),
        pytest.param([7, 0x6001, 0x2009, 0x8001, 0x2005], [4096], id="event before first time-high"),
    ],
)
def test_evt3_time_rules(write_file, monkeypatch, block_bytes, words, times):
    monkeypatch.setattr(fixed_records, "BLOCK_BYTES", block_bytes)
    assert read_rows(write_file("a.raw", encode_words(words)))[1] == [(5, 7, time, 0) for time in times]


def test_evt2_keeps_disorder_and_ignores_repeated_time_high(write_file, block_size):
    events = make_events(max_step=10)
    events["t"][50] -= 100
    path = write_file("a.raw", EVT2_HEADER + encode_evt2(events, repeat_time_high=True))
    assert read_rows(path)[1] == events.tolist()


@pytest.mark.parametrize(
    ("header", "version", "sensor"),
    [
        ("% evt 2.0\n", "2.0", None),
        ("% evt 2.0\n% geometry 640x480\n% end\n", "2.0", (640, 480)),
        ("% format EVT2;height=720;width=1280\n", "2.0", (1280, 720)),
        ("% format EVT3;width=320;height=240\r\n% end\r\n", "3.0", (320, 240)),
        ("% evt 3.0\n%\n% comment été\n% Width 304\n% Height 240\n", "3.0", (304, 240)),
        ("% system_ID 21\n", "2.0", (640, 480)),
        ("% integrator_name Prophesee\n% system_ID 48\n", "3.0", (1280, 720)),
        ("% system_ID 48\n% evt 2.0\n", "2.0", (1280, 720)),
        ("% system_ID 48\n% geometry 64x64\n", "3.0", (64, 64)),
        ("% integrator_name Other\n% system_ID 48\n% evt 3.0\n", "3.0", None),
    ],
)
@pytest.mark.parametrize("name", ["a.RAW", "a.bin"])
def test_header_gives_encoding_and_sensor_and_drops_no_event(write_file, name, header, version, sensor):
    events = make_events(sensor=(2048, 2048))
    file, rows = read_rows(write_file(name, header.encode() + ENCODERS[version](events)))
    assert (file.sensor, file.time_unit, file.time_unit_assumed) == (sensor, "us", False)
    assert rows == events.tolist()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"% evt 2.1\n" + bytes(8), "EVT2.1, not a format we read"),
        (b"% format EVT21;height=320;width=320\n" + bytes(8), "EVT2.1, not a format we read"),
        (b"% Date 2020\n" + bytes(8), "no encoding and no known system_ID"),
        (b"% evt 3.0\n% geom", "cut short inside its header, at byte 16"),
        (encode_words([7, 0x2005]), "no time-high word among its 2 words"),
    ],
)
def test_invalid_file_is_rejected(write_file, content, message):
    with pytest.raises(InputError, match=message):
        read_rows(write_file("a.raw", content))


def test_recording_without_events_is_empty(write_file):
    file, rows = read_rows(write_file("a.raw", encode_words([0x8001, 0x6001, 0x8002])))
    assert (rows, file.count) == ([], 0)


def test_close_removes_temporary_directory(write_file, tmp_path, monkeypatch):
    path = write_file("a.raw", EVT3_HEADER + encode_evt3(make_events()))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with open_particles(path):
        assert len(list(tmp_path.iterdir())) == 2
    assert list(tmp_path.iterdir()) == [path]


def test_real_recordings_agree_with_other_readers(recordings):
    assert read_rows(recordings / "street_evt3.raw")[1] == read_with_evt3(recordings / "street_evt3.raw")
    assert read_rows(recordings / "spinner_evt2.raw")[1] == read_with_faery(recordings / "spinner_evt2.raw")
