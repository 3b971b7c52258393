"""Timepix3 .tpx3 files from SPIDR readouts: chunks of 64-bit packets, each chunk from one chip.

NumPy unpacks the packets. rustpix drops the fine time, and all hits of a file without TDC pulses.
"""

from collections.abc import Iterator
from typing import override

import numpy as np

from persist.array_types import Array
from persist.files.decoding.counters import CounterUnwrapper
from persist.files.decoding.fixed_records import FixedRecordReader
from persist.files.decoding.reader import ReadOptions
from persist.files.decoding.timepix import Hits, TimepixReader
from persist.files.input_file import InputFile

MAGIC = b"TPX3"

_MAGIC_BITS = int.from_bytes(MAGIC, "little")
_MAX_CHUNK_BYTES = 8 + 0xFFFF
_PIXEL_PACKET = 0xB  # the top four bits
_COUNTING_PACKET = 0xA
_GLOBAL_TIME_PACKET = 0x44  # the top eight bits
_TOA_BIT_COUNT = 30  # 26.8 s
_MAX_DISORDER_TICKS = 1 << 27  # 3.4 s


class Tpx3Reader(TimepixReader, FixedRecordReader):
    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        super().__init__(file, options)
        self.description = "Timepix3 recording: chip-local x and y, t in ns, and tot in ticks of 25 ns"
        packet_count = self._locate_records(0, "<u8")
        if file.size == 8 * packet_count and not self._is_last_chunk_complete(file.size):
            self._report_truncation(file.size)
        self._packet_index = 0  # of the next block
        self._next_header_index = 0
        self._chip = 0

    @override
    def _read_hits(self) -> Iterator[Hits]:
        unwrapper = CounterUnwrapper(_TOA_BIT_COUNT, _MAX_DISORDER_TICKS)
        for packets in self._read_records():
            chips = self._remove_chunk_headers(packets)
            top_bytes = packets.view(np.uint8)[7::8].copy()
            if (top_bytes >> 4 == _COUNTING_PACKET).any():
                raise self.file.make_error("has packets of the counting mode, which have no time of arrival")
            # Global time packets reveal the wraps during a pause between hits.
            is_hit = top_bytes >> 4 == _PIXEL_PACKET
            has_time = is_hit | (top_bytes == _GLOBAL_TIME_PACKET)
            packets = packets[has_time]
            is_hit = is_hit[has_time]
            toa = _extract_bits(packets, 0, 16) << 14 | _extract_bits(packets, 30, 14)
            toa[~is_hit] = _extract_bits(packets[~is_hit], 16, _TOA_BIT_COUNT)
            packets = packets[is_hit]
            address = _extract_bits(packets, 44, 16)
            yield Hits(
                x=(address >> 9) * 2 + (address >> 2 & 1),
                y=(address >> 3 & 0x3F) * 4 + (address & 3),
                toa=unwrapper.unwrap(toa)[is_hit],
                fine_toa=_extract_bits(packets, 16, 4),
                tot=_extract_bits(packets, 20, 10),
                chip=chips[has_time][is_hit],
            )

    def _remove_chunk_headers(self, packets: Array) -> Array:
        """Zeroes the headers in the next block, and returns each packet's chip.

        The chunk sizes are followed, because the bits of a hit can also spell the magic.
        """
        chips = np.full(len(packets), self._chip, np.uint8)
        while (index := self._next_header_index - self._packet_index) < len(packets):
            header = int(packets[index])
            if header & 0xFFFF_FFFF != _MAGIC_BITS:
                raise self.file.make_error(
                    f"is damaged: no chunk header at byte {8 * self._next_header_index:,}"
                )
            chunk_length = 1 + (header >> 48) // 8
            self._chip = header >> 32 & 0xFF
            chips[index : index + chunk_length] = self._chip
            packets[index] = 0
            self._next_header_index += chunk_length
        self._packet_index += len(packets)
        return chips

    def _is_last_chunk_complete(self, size: int) -> bool:
        tail_size = min(size, (_MAX_CHUNK_BYTES + 7) // 8 * 8)
        packets = np.frombuffer(self.file.read_at(size - tail_size, tail_size), "<u8")
        indices = np.flatnonzero(packets & 0xFFFF_FFFF == _MAGIC_BITS)
        return bool((indices + 1 + (packets[indices] >> 48).astype(np.int64) // 8 == len(packets)).any())


def _extract_bits(packets: Array, shift: int, bit_count: int) -> Array:
    bits: Array = (packets >> shift).astype(np.uint32) & ((1 << bit_count) - 1)
    return bits
