"""AEDAT 4 recordings from iniVation cameras: compressed FlatBuffers packets of several streams.

cramjam decompresses each packet and verifies its checksum, and NumPy views its events. On a damaged packet
eventcv drops events without an error and dv-processing does not return; aedat and faery need Python 3.14.
"""

import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, override
from xml.etree import ElementTree

import numpy as np

from persist.array_types import Array
from persist.files.decoding.reader import (
    BATCH_ROW_COUNT,
    ParticleReader,
    ReadOptions,
    make_records,
    parse_sensor_size,
)
from persist.files.decoding.streams import select_stream
from persist.files.input_file import InputFile

MAGIC = b"#!AER-DAT4.0\r\n"

_EVENT_DTYPE = np.dtype(
    {"names": list("xytp"), "formats": ["<u2", "<u2", "<i8", "i1"], "offsets": [8, 10, 0, 12], "itemsize": 16}
)
_PACKET_HEADER = struct.Struct("<iI")  # stream ID, size
_CODEC_BY_COMPRESSION = {1: "lz4", 2: "lz4", 3: "zstd", 4: "zstd"}


class _Header(NamedTuple):
    size: int
    compression: int
    table_offset: int  # where the packets end; -1 if the writer did not close the file
    description: ElementTree.Element


class _EventStream(NamedTuple):
    id: str
    source: str
    output_name: str
    sensor: tuple[int, int] | None


class _Packet(NamedTuple):
    stream_id: int
    start: int  # of its content
    stop: int


class _FlatTable:
    """The root table of a size-prefixed FlatBuffer."""

    def __init__(self, buffer: memoryview, identifier: bytes) -> None:
        if buffer[8:12] != identifier or struct.unpack_from("<I", buffer)[0] + 4 > len(buffer):
            raise ValueError(f"not a complete {identifier.decode()} buffer")
        self._buffer = buffer
        self._offset = 4 + self._unpack("<I", 4)
        self._vtable_offset = self._offset - self._unpack("<i", self._offset)

    def get_scalar(self, field_index: int, struct_format: str, default: int) -> int:
        offset = self._find_field(field_index)
        return default if offset is None else self._unpack(struct_format, offset)

    def get_vector(self, field_index: int, itemsize: int) -> memoryview:
        offset = self._find_field(field_index)
        if offset is None:
            return self._buffer[:0]
        start = offset + self._unpack("<I", offset) + 4
        stop = start + self._unpack("<I", start - 4) * itemsize
        if stop > len(self._buffer):
            raise ValueError(f"a vector ends at byte {stop} of a {len(self._buffer)}-byte buffer")
        return self._buffer[start:stop]

    def _find_field(self, field_index: int) -> int | None:
        entry_offset = 4 + 2 * field_index
        if entry_offset >= self._unpack("<H", self._vtable_offset):
            return None
        field_offset = self._unpack("<H", self._vtable_offset + entry_offset)
        return self._offset + field_offset if field_offset else None

    def _unpack(self, struct_format: str, offset: int) -> int:
        value: int = struct.unpack_from(struct_format, self._buffer, offset)[0]
        return value


class Aedat4Reader(ParticleReader):
    has_streams = True
    time_unit = "us"
    decoder_errors = (ValueError, struct.error, ElementTree.ParseError)

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        super().__init__(file, options)
        self._size = file.require_size("AEDAT 4")
        self._header = header = _read_header(file, self._size)
        cramjam = self._import_library("cramjam", "cameras")
        self._packet_errors = (cramjam.DecompressionError, *self.decoder_errors)
        self._decompress: Callable[[bytes], Any] = bytes
        if header.compression:
            self._decompress = getattr(cramjam, _CODEC_BY_COMPRESSION[header.compression]).decompress
        stream_nodes = header.description.findall("node[@name='outInfo']/node")
        self._stream_ids = {int(node.get("name", "")) for node in stream_nodes}
        streams = _find_event_streams(stream_nodes)
        if not streams:
            raise file.make_error("has no event stream, only frames, IMU samples or triggers")
        name = select_stream(file, streams, options.stream)
        self._stream_id = int(streams[name].id)
        self.sensor = streams[name].sensor
        self.description = f"AEDAT4 camera recording, stream {name!r}: x, y, t in us, and polarity"
        self._is_complete = header.size <= header.table_offset <= self._size
        if not self._is_complete:
            self._report_truncation(
                max((packet.stop for packet in self._locate_packets()), default=header.size)
            )
        elif not self._is_table_complete():
            self._report_truncation(header.table_offset)

    @override
    def read_batches(self) -> Iterator[Array]:
        pending = bytearray()
        for packet in self._locate_packets():
            if packet.stream_id != self._stream_id:
                continue
            try:
                table = self._read_table(packet.start, packet.stop, b"EVTS")
                pending += table.get_vector(0, _EVENT_DTYPE.itemsize)
            except self._packet_errors as error:
                raise self.file.make_error(
                    f"the packet at byte {packet.start:,} is damaged ({error})"
                ) from error
            if len(pending) >= BATCH_ROW_COUNT * _EVENT_DTYPE.itemsize // 4:
                self.fraction = packet.stop / self._size
                yield _build_batch(pending)
                pending = bytearray()
        yield _build_batch(pending)

    def _locate_packets(self) -> Iterator[_Packet]:
        """Yields the complete packets of all streams."""
        end = self._header.table_offset if self._is_complete else self._size
        offset = self._header.size
        while offset + _PACKET_HEADER.size <= end:
            stream_id, size = _PACKET_HEADER.unpack(self.file.read_at(offset, _PACKET_HEADER.size))
            start = offset + _PACKET_HEADER.size
            if stream_id not in self._stream_ids or not size or start + size > end:
                break
            offset = start + size
            yield _Packet(stream_id, start, offset)
        if self._is_complete and offset != end:
            raise self.file.make_error(f"the packet header at byte {offset:,} is damaged")

    def _read_table(self, start: int, stop: int, identifier: bytes) -> _FlatTable:
        return _FlatTable(memoryview(self._decompress(self.file.read_at(start, stop - start))), identifier)

    def _is_table_complete(self) -> bool:
        try:
            self._read_table(self._header.table_offset, self._size, b"FTAB")
        except self._packet_errors:
            return False
        return True


def _build_batch(data: bytearray) -> Array:
    events = np.frombuffer(data, _EVENT_DTYPE)
    return make_records({name: events[name] for name in "xytp"})


def _read_header(file: InputFile, file_size: int) -> _Header:
    size = len(MAGIC) + 4 + int.from_bytes(file.read_at(len(MAGIC), 4), "little")
    if size > file_size:
        raise file.make_error(f"is cut short inside its header, at byte {file_size:,}; copy it again")
    table = _FlatTable(memoryview(file.read_at(len(MAGIC), size - len(MAGIC))), b"IOHE")
    compression = table.get_scalar(0, "<i", default=0)
    if compression and compression not in _CODEC_BY_COMPRESSION:
        raise file.make_error(f"has the unknown compression type {compression}")
    description = ElementTree.fromstring(bytes(table.get_vector(2, 1)))
    return _Header(size, compression, table.get_scalar(1, "<q", default=-1), description)


def _find_event_streams(stream_nodes: list[ElementTree.Element]) -> dict[str, _EventStream]:
    """Returns the event streams by camera name, extended where one camera has several."""
    streams = []
    for node in stream_nodes:
        attributes = {attribute.get("key"): attribute.text or "" for attribute in node.iter("attr")}
        if attributes.get("typeIdentifier") == "EVTS":
            stream_id = node.get("name", "")
            sensor = parse_sensor_size(attributes.get("sizeX"), attributes.get("sizeY"))
            source = attributes.get("source") or stream_id
            streams.append(_EventStream(stream_id, source, attributes.get("originalOutputName", ""), sensor))
    by_name = {stream.source: stream for stream in streams}
    if len(by_name) < len(streams):
        by_name = {f"{stream.source}/{stream.output_name}": stream for stream in streams}
    if len(by_name) < len(streams):
        by_name = {f"{stream.source}/{stream.id}": stream for stream in streams}
    return by_name
