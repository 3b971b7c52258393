"""The end of a shared-memory channel of a consumer with a reduction."""

from typing import override

from persist.clients.block import Entry
from persist.clients.reduced_block import NO_PROJECTIONS, ReducedBlock, ResultDecoder
from persist.clients.transports.shm import DescriptorReader, ShmMapping, format_bank_version
from persist.protocol import messages
from persist.protocol.shm_layout import (
    DESCRIPTOR,
    DESCRIPTOR_BYTES,
    DESCRIPTOR_SLOTS,
    FINISHED,
    HEADER_BYTES,
    IS_REWRITTEN,
    NOTIFY_COUNT,
    READ_COUNT,
    RESULT_OFFSET_MASK,
    RESULT_SIZE_SHIFT,
    SERVICE_SLEEPING,
    SLOT,
    WITH_POLARITY,
    WRITTEN_COUNT,
)

_unpack_descriptor = DESCRIPTOR.unpack_from


class ShmResultReader(DescriptorReader):
    """Its descriptors refer to a ring of results of its own. Each result is copied out, since most are small."""

    def __init__(self, mapping: ShmMapping, decoder: ResultDecoder) -> None:
        super().__init__(mapping)
        self._results = memoryview(self._output_region)
        self._descriptor_words = memoryview(self._descriptors).cast("q")
        self._decode = decoder.decode
        self._row_bytes = decoder.row_bytes
        self._read_count = 0
        self._bank: int | None = None
        self._bank_version = ""
        self._cached_index = -1  # an entry is examined again for each slice of it
        self._cached_entry: Entry | None = None

    @override
    def peek_entry(self, index: int) -> Entry | None:
        if index == self._cached_index:
            return self._cached_entry
        if index != self._read_count:
            self._client_header[READ_COUNT] = index
            self._read_count = index
            if self._status_header[SERVICE_SLEEPING]:
                self._wake_service()
        header = self._service_header
        if header[WRITTEN_COUNT] == index:
            return None
        # The descriptor of a small job is written before its result, so decoding it overlaps the computation.
        is_ready = header[NOTIFY_COUNT] != index
        offset = HEADER_BYTES + index % DESCRIPTOR_SLOTS * DESCRIPTOR_BYTES
        sequence, kind, serial, first, count, slot, bank, matrix_count = _unpack_descriptor(
            self._descriptors, offset
        )
        stream = self._descriptions.get(serial)
        if stream is None or kind >= FINISHED:
            if not is_ready:  # the descriptor may be torn
                return None
            stream = self._read_description(serial, offset)
            if kind >= FINISHED:
                return sequence, messages.Ended(sequence, stream.producer, first, kind == FINISHED)
        if bank != self._bank:
            self._bank_version = format_bank_version(bank)
            self._bank = bank
        producer, t0, sensor, time_unit = stream
        block = ReducedBlock(
            NO_PROJECTIONS,
            first,
            self._bank_version,
            None,
            producer,
            t0,
            sensor,
            time_unit,
            0,
            None,
            count,
            matrix_count,
        )
        entry = sequence, block
        has_polarity = kind == WITH_POLARITY
        payload = None
        if not is_ready:
            if self._row_bytes:
                payload = bytearray(count * (self._row_bytes + 1 if has_polarity else self._row_bytes))
                self._decode(block, payload, has_polarity)
            for _ in self._polls:
                if header[NOTIFY_COUNT] != index:
                    break
            else:
                return None
            slot = self._descriptor_words[offset // 8 + SLOT]
            if slot & IS_REWRITTEN:
                return self.peek_entry(index)
        start = slot & RESULT_OFFSET_MASK
        source = self._results[start : start + (slot >> RESULT_SIZE_SHIFT)]
        if payload is None:
            self._decode(block, bytearray(source), has_polarity)
        else:
            payload[:] = source
        self._cached_entry = entry
        self._cached_index = index
        return entry
