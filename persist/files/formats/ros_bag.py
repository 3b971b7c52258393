"""ROS 1 bags and ROS 2 bags (MCAP or SQLite) of `dvs_msgs` arrays or EVT3 `event_camera_msgs` packets."""

import struct
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple, override

import numpy as np

from persist.array_types import Array
from persist.files.decoding.evt import Evt3Decoder
from persist.files.decoding.fixed_records import BLOCK_BYTES
from persist.files.decoding.reader import ParticleReader, ReadOptions, make_records, parse_sensor_size
from persist.files.decoding.streams import format_names, select_stream
from persist.files.input_file import InputFile

ROS1_MAGIC = b"#ROSBAG V"
MCAP_MAGIC = b"\x89MCAP"
ROS2_METADATA_NAME = "metadata.yaml"

# These three have the same definition, as have the two packet types.
_ARRAY_TYPES = (
    "dvs_msgs/msg/EventArray",
    "dv_ros_msgs/msg/EventArray",
    "prophesee_event_msgs/msg/EventArray",
)
_PACKET_TYPES = ("event_camera_msgs/msg/EventPacket", "event_array_msgs/msg/EventArray")
# Bags from before ROS 2 Iron do not contain their message definitions.
_PACKET_DEFINITION = """
std_msgs/Header header
uint32 height
uint32 width
uint64 seq
uint64 time_base
string encoding
bool is_bigendian
uint8[] events
"""
_ROS1_EVENT_DTYPE = np.dtype([("x", "<u2"), ("y", "<u2"), ("sec", "<u4"), ("nanosec", "<u4"), ("p", "i1")])
# In CDR an event starts two bytes after a multiple of four, except the first, which has its padding after y.
_CDR_EVENT_DTYPE = np.dtype(
    {
        "names": ["x", "y", "sec", "nanosec", "p"],
        "formats": ["<u2", "<u2", "<i4", "<u4", "i1"],
        "offsets": [0, 2, 6, 10, 14],
        "itemsize": 16,
    }
)
_CDR_LITTLE_ENDIAN = b"\x00\x01"


class _Message(NamedTuple):
    sensor: tuple[int, int] | None
    payload: bytes | memoryview  # EVT3 words, or records of one of the event dtypes


def is_ros2_bag(file: InputFile) -> bool:
    if file.suffix == ".db3":
        return file.prefix.startswith(b"SQLite format 3")
    return file.path.name == ROS2_METADATA_NAME and b"rosbag2_bagfile_information" in file.prefix


class RosBagReader(ParticleReader):
    has_streams = True
    decoder_errors = (Exception,)  # rosbags passes on those of its decompressors, of SQLite and of struct

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        super().__init__(file, options)
        file.require_size("a ROS bag")
        self._is_ros1 = file.prefix.startswith(ROS1_MAGIC)
        library = self._import_library("rosbags.rosbag1" if self._is_ros1 else "rosbags.rosbag2", "ros")
        path = file.path.parent if file.path.name == ROS2_METADATA_NAME else file.path
        bag = file.resources.enter_context(library.Reader(path))
        connections = [item for item in bag.connections if item.msgtype in _ARRAY_TYPES + _PACKET_TYPES]
        if not connections:
            types = format_names(sorted({item.msgtype for item in bag.connections})) or "no topics"
            raise file.make_error(f"has no topic of dvs_msgs or event_camera_msgs events; it has {types}")
        self._topic = select_stream(file, sorted({item.topic for item in connections}), options.stream)
        connections = [item for item in connections if item.topic == self._topic]
        self._has_packets = connections[0].msgtype in _PACKET_TYPES
        if self._has_packets:
            self._decoder = Evt3Decoder(self._import_library("eventcv", "ros"), file.resources)
            self._deserialize_packet = self._create_packet_deserializer()
        self.time_unit = "us" if self._has_packets else "ns"
        self.description = f"ROS bag, topic {self._topic!r}: x, y, t in {self.time_unit}, and polarity"
        messages = self._read_messages(bag, connections)
        first_message = next(messages, _Message(None, b""))
        self.sensor = first_message.sensor
        self._messages = chain([first_message], messages)

    @override
    def read_batches(self) -> Iterator[Array]:
        has_data = False
        for block in self._read_blocks():
            has_data = has_data or bool(block)
            if self._has_packets:
                yield from self._decoder.decode(np.frombuffer(block, "<u2"))
            else:
                events = np.frombuffer(block, _ROS1_EVENT_DTYPE if self._is_ros1 else _CDR_EVENT_DTYPE)
                times = events["sec"].astype(np.int64) * 1_000_000_000 + events["nanosec"]
                yield make_records({"x": events["x"], "y": events["y"], "t": times, "p": events["p"]})
        if self._has_packets and has_data and not self._decoder.has_time_base:
            raise self.file.make_error(
                f"topic {self._topic!r} has no time-high word, so it is damaged or not EVT3"
            )

    def _read_blocks(self) -> Iterator[bytearray]:
        """Joins the payloads of small messages."""
        block = bytearray()
        for message in self._messages:
            block += message.payload
            if len(block) >= BLOCK_BYTES:
                yield block
                block = bytearray()
        yield block

    def _read_messages(self, bag: Any, connections: list[Any]) -> Iterator[_Message]:
        expected_count = sum(connection.msgcount for connection in connections)
        count = 0
        for _, _, data in bag.messages(connections):
            count += 1
            self.fraction = count / max(expected_count, count)
            yield self._parse_packet(data) if self._has_packets else self._parse_event_array(data)
        if count < expected_count:
            raise self.file.make_error(
                f"only {count:,} of the {expected_count:,} messages of topic {self._topic!r} are in its index; "
                "reindex the bag"
            )

    def _create_packet_deserializer(self) -> Any:
        typesys = self._import_library("rosbags.typesys", "ros")
        store = typesys.get_typestore(typesys.Stores.ROS1_NOETIC if self._is_ros1 else typesys.Stores.LATEST)
        store.register(typesys.get_types_from_msg(_PACKET_DEFINITION, _PACKET_TYPES[0]))
        return store.deserialize_ros1 if self._is_ros1 else store.deserialize_cdr

    def _parse_packet(self, data: bytes) -> _Message:
        packet = self._deserialize_packet(data, _PACKET_TYPES[0])
        if packet.encoding != "evt3" or packet.is_bigendian or len(packet.events) % 2:
            raise self.file.make_error(
                f"topic {self._topic!r} has a packet of {len(packet.events)} bytes with encoding={packet.encoding!r} "
                f"and is_bigendian={packet.is_bigendian}; only whole words of little-endian evt3 are supported"
            )
        return _Message(parse_sensor_size(packet.width, packet.height), packet.events.data)

    def _parse_event_array(self, data: bytes) -> _Message:
        """Locates the events in the message. rosbags would build two Python objects for each of them."""
        if not self._is_ros1 and data[:2] != _CDR_LITTLE_ENDIAN:
            raise self.file.make_error(f"topic {self._topic!r} has a message that is not little-endian CDR")
        # Twelve bytes precede frame_id: the time stamp, after ROS 1's sequence number or CDR's encapsulation.
        offset = 16 + struct.unpack_from("<I", data, 12)[0]
        if not self._is_ros1:
            offset += -offset % 4
        height, width, event_count = struct.unpack_from("<III", data, offset)
        payload = bytes(data[offset + 12 :])
        itemsize = (_ROS1_EVENT_DTYPE if self._is_ros1 else _CDR_EVENT_DTYPE).itemsize
        if not self._is_ros1 and event_count and 13 <= len(payload) - 16 * (event_count - 1) <= 16:
            payload = b"".join([payload[:4], bytes(2), payload[4 : 16 * event_count - 3], bytes(1)])
        if len(payload) != event_count * itemsize:
            raise self.file.make_error(
                f"topic {self._topic!r} has a damaged message: {len(payload):,} bytes for {event_count:,} events"
            )
        return _Message(parse_sensor_size(width, height), payload)
