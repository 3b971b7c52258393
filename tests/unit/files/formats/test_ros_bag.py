"""ROS bags, which rosbags serializes and writes."""

import zlib

import pytest

from persist import InputError
from persist.files import open_particles
from persist.files.formats import ros_bag
from tests.support.event_files import SENSOR, encode_evt3, make_events, read_rows, split_evenly, write_ros_bag

pytest.importorskip("rosbags")

EVENTS = make_events(start_time=1_700_000_000_999_000)
ROWS_IN_NS = [(x, y, t * 1000, p) for x, y, t, p in EVENTS.tolist()]
STORAGES = [
    ("bag", None),
    ("bag", "BZ2"),
    ("bag", "LZ4"),
    ("sqlite3", None),
    ("sqlite3", "MESSAGE"),
    ("sqlite3", "FILE"),
    ("mcap", None),
    ("mcap", "STORAGE"),
]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(ros_bag, "BLOCK_BYTES", 100)


@pytest.mark.parametrize(("storage", "compression"), STORAGES)
def test_event_arrays_and_evt3_packets(tmp_path, storage, compression):
    packet_events = make_events(start_time=2**24 - 3000)
    topics = {
        "/left/events": [EVENTS[:0], EVENTS[:1], EVENTS[1:3], EVENTS[3:]],
        "/right/events": split_evenly(encode_evt3(packet_events), 46),
    }
    path = write_ros_bag(tmp_path / "recording", topics, storage, compression)
    file, rows = read_rows(path, stream="/left/events")
    assert (rows, file.sensor, file.time_unit, file.time_unit_assumed) == (ROWS_IN_NS, SENSOR, "ns", False)
    file, rows = read_rows(path, stream="right")
    assert (rows, file.sensor, file.time_unit) == (packet_events.tolist(), SENSOR, "us")
    with pytest.raises(InputError, match="2 event streams: '/left/events', '/right/events'"):
        open_particles(path)


@pytest.mark.parametrize("storage", ["bag", "mcap"])
@pytest.mark.parametrize("frame_id", ["", "a", "ab", "abc"])
def test_every_alignment_after_frame_id(tmp_path, storage, frame_id):
    path = write_ros_bag(tmp_path / "recording", {"/events": [EVENTS]}, storage, frame_id=frame_id)
    assert read_rows(path)[1] == ROWS_IN_NS


@pytest.mark.parametrize(("storage", "pattern"), [("mcap", "*.mcap"), ("sqlite3", "*.db3")])
def test_storage_file_without_its_directory(tmp_path, storage, pattern):
    (path,) = write_ros_bag(tmp_path / "recording", {"/events": [EVENTS]}, storage).glob(pattern)
    assert read_rows(path.rename(tmp_path / path.name))[1] == ROWS_IN_NS


def test_other_packet_encoding_is_rejected(tmp_path):
    path = write_ros_bag(tmp_path / "a.bag", {"/events": [bytes(8)]}, encoding="libcaer")
    with pytest.raises(InputError, match="encoding='libcaer'"):
        open_particles(path)


def test_bag_without_event_topic_lists_its_types(tmp_path):
    path = write_ros_bag(tmp_path / "a.bag", {"/events": [EVENTS]})
    path.write_bytes(path.read_bytes().replace(b"dvs_msgs/EventArray", b"new_msgs/OtherArray"))
    with pytest.raises(InputError, match=r"no topic of dvs_msgs.*'new_msgs/msg/OtherArray'"):
        open_particles(path)


def test_packets_without_time_base_are_rejected(tmp_path):
    with pytest.raises(InputError, match="no time-high word"):
        read_rows(write_ros_bag(tmp_path / "a.bag", {"/events": [b"\x05\x20"]}))


def test_damaged_bz2_chunk_is_rejected(tmp_path):
    path = write_ros_bag(tmp_path / "a.bag", {"/events": [EVENTS]}, compression="BZ2")
    content = bytearray(path.read_bytes())
    content[content.index(b"BZh") + 900] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="cannot be decoded"):
        read_rows(path)


def test_mcap_chunk_checksum_is_verified(tmp_path):
    (path,) = write_ros_bag(tmp_path / "recording", {"/events": [EVENTS]}, "mcap").glob("*.mcap")
    content = bytearray(path.read_bytes())
    offset = 8
    while content[offset] != 0x06:  # a chunk record
        offset += 9 + int.from_bytes(content[offset + 1 : offset + 9], "little")
    size = int.from_bytes(content[offset + 25 : offset + 33], "little")
    content[offset + 33 : offset + 37] = zlib.crc32(content[offset + 49 : offset + 49 + size]).to_bytes(
        4, "little"
    )
    path.write_bytes(content)
    assert read_rows(path)[1] == ROWS_IN_NS
    content[offset + size] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="checksum mismatch"):
        read_rows(path)
