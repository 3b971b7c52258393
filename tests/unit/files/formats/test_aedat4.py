"""AEDAT 4, against the encoded events, files from dv-processing and the aedat reader."""

import numpy as np
import pytest

from persist import InputError
from persist.files import open_particles
from tests.support.event_files import SENSOR, encode_aedat4, make_events, read_rows

cramjam = pytest.importorskip("cramjam")

EPOCH_US = 1_700_000_000_000_010
EVENTS = make_events(start_time=EPOCH_US)


def compress_lz4(data):
    """The frame has a content checksum."""
    return bytes(cramjam.lz4.compress(data))


def compress_zstd(data):
    zstd = pytest.importorskip("compression.zstd")
    return zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1})


def read_with_aedat(path, stream_id=0):
    packets = pytest.importorskip("aedat").Decoder(str(path))
    events = np.concatenate([packet["events"] for packet in packets if packet["stream_id"] == stream_id])
    return events[["x", "y", "t", "on"]].tolist()


@pytest.mark.parametrize("compression", ["NONE", "LZ4", "LZ4_HIGH", "ZSTD", "ZSTD_HIGH"])
def test_file_from_dv_processing(tmp_path, compression):
    dv = pytest.importorskip("dv_processing")
    config = dv.io.MonoCameraWriter.Config("camera", getattr(dv.CompressionType, compression))
    config.addTriggerStream()
    config.addEventStream(SENSOR)
    writer = dv.io.MonoCameraWriter(str(tmp_path / "a.aedat4"), config)
    writer.setPackagingCount(64)
    store = dv.EventStore()
    for x, y, t, p in EVENTS.tolist():
        store.push_back(t, x, y, bool(p))
    writer.writeTrigger(dv.Trigger(EPOCH_US, dv.TriggerType.EXTERNAL_SIGNAL_PULSE))
    writer.writeEvents(store)
    del writer  # closes the file
    file, rows = read_rows(tmp_path / "a.aedat4")
    assert (rows, file.sensor, file.count) == (EVENTS.tolist(), SENSOR, len(EVENTS))
    assert "cut" not in file.reading


@pytest.mark.parametrize("camera_count", [1, 2, 3])
@pytest.mark.parametrize(("compress", "compression"), [(bytes, 0), (compress_lz4, 1), (compress_zstd, 3)])
def test_each_stream_agrees_with_aedat_without_table_counts(write_file, camera_count, compress, compression):
    cameras = {f"camera{index}": make_events(200 - 60 * index, seed=index) for index in range(camera_count)}
    path = write_file("a.aedat4", encode_aedat4(cameras, compress, compression))
    rows = [read_rows(path, stream=name)[1] for name in cameras]
    assert rows == [events.tolist() for events in cameras.values()]
    assert rows == [read_with_aedat(path, index) for index in range(camera_count)]


def test_several_cameras_are_listed(write_file):
    path = write_file("a.aedat4", encode_aedat4({"left": EVENTS, "right": EVENTS}))
    with pytest.raises(InputError, match="2 event streams: 'left', 'right'; choose one with --stream"):
        open_particles(path)
    with pytest.raises(InputError, match="no event stream 'top'; give --stream one of 'left', 'right'"):
        open_particles(path, stream="top")


def test_streams_of_one_camera_are_not_merged(write_file):
    content = encode_aedat4({"one": EVENTS, "two": EVENTS[:9]}).replace(b">two<", b">one<")
    assert read_rows(write_file("a.aedat4", content), stream="one/1")[1] == EVENTS[:9].tolist()


@pytest.mark.parametrize(("compress", "compression"), [(compress_lz4, 1), (compress_zstd, 3)])
def test_damaged_packet_is_never_returned(write_file, compress, compression):
    content = encode_aedat4({"camera": EVENTS}, compress, compression)
    error_count = 0
    for offset in range(content.index(b"</dv>") + 6, len(content), 7):
        damaged = bytearray(content)
        damaged[offset] ^= 0x10
        try:
            assert read_rows(write_file("a.aedat4", bytes(damaged)))[1] == EVENTS.tolist()
        except InputError as error:
            assert "is damaged" in str(error)
            error_count += 1
    assert error_count > 150


def test_unclosed_file_is_read_up_to_last_complete_packet(write_file):
    content = encode_aedat4({"camera": EVENTS}, is_closed=False)
    file, rows = read_rows(write_file("a.aedat4", content[:-5]))
    assert rows == EVENTS[:150].tolist()
    assert f"cut at byte {len(content) - (8 + 32 + 50 * 16):,}" in file.reading


def test_file_without_event_stream_is_rejected(write_file):
    with pytest.raises(InputError, match="no event stream"):
        read_rows(write_file("a.aedat4", encode_aedat4({"camera": EVENTS}).replace(b"EVTS", b"IMUS")))


def test_real_recording_agrees_with_aedat(recordings):
    assert read_rows(recordings / "hot_pixels.aedat4")[1] == read_with_aedat(recordings / "hot_pixels.aedat4")
