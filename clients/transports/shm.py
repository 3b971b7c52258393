"""A client's end of a shared-memory channel. `persist.protocol.shm_layout` defines the memory."""

import contextlib
import mmap
import os
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, override

import msgpack
import numpy as np

from persist.array_types import Array
from persist.clients.block import Block, Entry
from persist.data.stream_description import StreamDescription
from persist.limits import BUFFER_SHIFT, BUFFER_SLOTS
from persist.protocol import messages, shm_layout
from persist.protocol.codec import Buffer
from persist.protocol.shm_layout import (
    DESCRIPTOR,
    DESCRIPTOR_BYTES,
    DESCRIPTOR_SLOTS,
    FINISHED,
    HEADER_BYTES,
    NOTIFY_COUNT,
    POSITION,
    SERVICE_SLEEPING,
    WAKE_AT_COUNT,
    WITH_POLARITY,
    WRITTEN_COUNT,
)
from persist.system import cpu

SPIN_SECONDS = 0.001
POLLS_BEFORE_YIELD = 400  # about 15 microseconds
MAX_CACHE_ENTRIES = 4096  # a full cache is cleared

_ROW_MASK = BUFFER_SLOTS - 1
_unpack_descriptor = DESCRIPTOR.unpack_from


class ShmMapping(NamedTuple):
    socket: socket.socket  # wakes either end, and reports the other's exit
    ring_slots: int
    client_region: mmap.mmap
    service_region: mmap.mmap
    status_region: mmap.mmap
    output_region: mmap.mmap | None = None  # consumers only


class ShmHandshake:
    """Exchanges a welcome's token for memory. Raises OSError if the service is remote or another user's."""

    def __init__(self, socket_name: str, token: str) -> None:
        if not socket_name:
            raise OSError("one end is not on x86-64")
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            self.socket.setblocking(False)
            self.socket.connect(f"\0{socket_name}")
            if not shm_layout.is_same_user(self.socket):
                raise PermissionError("the service belongs to another user")
            self.socket.sendall(token.encode())
        except BaseException:
            self.socket.close()
            raise

    def receive_mapping(self) -> ShmMapping | None:
        """Returns None until the service has replied."""
        try:
            geometry, descriptors, _, _ = socket.recv_fds(
                self.socket, shm_layout.GEOMETRY.size, 4, socket.MSG_CMSG_CLOEXEC
            )
        except BlockingIOError:
            return None
        try:
            if len(descriptors) < 3:
                raise ConnectionError("the service sent no memory")
            if geometry[:8] != shm_layout.GEOMETRY.pack(shm_layout.LAYOUT_VERSION, 0)[:8]:
                raise ConnectionError("the service is another release")
            _, ring_slots = shm_layout.GEOMETRY.unpack(geometry)
            populated = mmap.MAP_SHARED | mmap.MAP_POPULATE  # a page fault takes longer than a block
            return ShmMapping(
                self.socket,
                ring_slots,
                mmap.mmap(descriptors[0], 0, populated),
                mmap.mmap(descriptors[1], 0, populated, mmap.PROT_READ),
                *(mmap.mmap(descriptor, 0, prot=mmap.PROT_READ) for descriptor in descriptors[2:]),
            )
        finally:
            for descriptor in descriptors:
                os.close(descriptor)


class ShmChannel:
    """The service counts its notifications. Waiting means waiting for that count to differ from `seen_count`."""

    def __init__(self, mapping: ShmMapping) -> None:
        self.socket = mapping.socket
        self._client_header = memoryview(mapping.client_region)[:HEADER_BYTES].cast("q")
        self._service_header = memoryview(mapping.service_region)[:HEADER_BYTES].cast("q")
        self._status_header = memoryview(mapping.status_region)[:HEADER_BYTES].cast("q")
        self._spin_seconds = cpu.get_shm_spin_seconds(SPIN_SECONDS)
        self._polls = range(POLLS_BEFORE_YIELD if cpu.has_spare_cores() else 2)

    @property
    def notify_count(self) -> int:
        return self._service_header[NOTIFY_COUNT]

    def spin(self, seen_count: int, deadline: float) -> bool:
        """Busy-waits briefly. Returns whether there is something new to read."""
        header = self._service_header
        word = self._select_spin_word(seen_count)
        spin_deadline = None
        while True:
            for _ in self._polls:
                if header[word] != seen_count:
                    return True
            now = time.monotonic()
            if spin_deadline is None:
                spin_deadline = min(now + self._spin_seconds, deadline)
            if now >= spin_deadline:
                return False
            os.sched_yield()

    def request_wakeup(self, seen_count: int) -> bool:
        """Has the next notification make `socket` readable. Returns True if it has come already."""
        self._client_header[WAKE_AT_COUNT] = seen_count + 1
        os.sched_yield()  # long enough for that store to become visible before the load below
        return self.notify_count != seen_count

    def is_connected(self) -> bool:
        """Also reads any wake-up bytes, since the end of the stream lies behind them."""
        try:
            while self.socket.recv(4096):
                pass
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def close(self) -> None:
        """The memory stays mapped for as long as any borrowed block refers to it."""
        self.socket.close()

    def _select_spin_word(self, seen_count: int) -> int:
        return NOTIFY_COUNT

    def _wake_service(self) -> None:
        with contextlib.suppress(OSError):  # a full socket wakes it too; a closed one is noticed when read
            self.socket.send(b"\0", socket.MSG_NOSIGNAL)


class ShmWriter(ShmChannel):
    """A producer's end: a ring of particles. Credit never exceeds the ring, so no unread slot is overwritten."""

    def __init__(self, mapping: ShmMapping, particle_bytes: int) -> None:
        super().__init__(mapping)
        self._ring = mapping.client_region
        self._ring_slots = mapping.ring_slots
        self._particle_bytes = particle_bytes
        self._polarity_offset = HEADER_BYTES + mapping.ring_slots * particle_bytes
        self._has_polarity = False

    def get_contiguous_count(self, position: int) -> int:
        """Returns how many particles fit before the ring wraps."""
        return self._ring_slots - position % self._ring_slots

    def write(self, first: int, count: int, particles: Buffer, polarity: Buffer | None) -> bool:
        """Returns True, as a transport does that has taken the particles."""
        slot = first % self._ring_slots
        start = HEADER_BYTES + slot * self._particle_bytes
        self._ring[start : start + count * self._particle_bytes] = particles
        if polarity is not None or self._has_polarity:
            start = self._polarity_offset + slot
            self._ring[start : start + count] = polarity or bytes(count)
            self._has_polarity = True
            self._client_header[shm_layout.HAS_POLARITY] = 1
        self._client_header[POSITION] = first + count  # last: it publishes the stores above
        if self._status_header[SERVICE_SLEEPING]:
            self._wake_service()
        return True

    def report_positions(self, update_positions: Callable[[int, int, int, int], None]) -> None:
        """Calls `update_positions` with the accepted, delivered, limit and discarded positions."""
        header = self._service_header
        delivered = header[shm_layout.DELIVERED]  # first: the service writes the other positions before it
        update_positions(
            header[shm_layout.ACCEPTED], delivered, header[shm_layout.LIMIT], header[shm_layout.DISCARDED]
        )


class DescriptorReader(ShmChannel, ABC):
    """A consumer's end: a ring of descriptors, each of a block or of a stream's end."""

    def __init__(self, mapping: ShmMapping) -> None:
        super().__init__(mapping)
        if mapping.output_region is None:
            raise ConnectionError("the service sent no output buffers")
        self._output_region = mapping.output_region
        self._descriptors = mapping.service_region
        self._descriptions: dict[int, StreamDescription] = {}  # by the stream's serial number

    @abstractmethod
    def peek_entry(self, index: int) -> Entry | None:
        """Returns the entry with this index, if it is ready or about to be."""

    def acknowledge(self, sequence: int) -> None:
        self._client_header[POSITION] = sequence
        if self._status_header[SERVICE_SLEEPING]:
            self._wake_service()

    @override
    def _select_spin_word(self, seen_count: int) -> int:
        return WRITTEN_COUNT if self._service_header[WRITTEN_COUNT] == seen_count else NOTIFY_COUNT

    def _read_description(self, serial: int, descriptor_offset: int) -> StreamDescription:
        if len(self._descriptions) >= MAX_CACHE_ENTRIES:
            self._descriptions.clear()
        length_offset = descriptor_offset + DESCRIPTOR_BYTES - shm_layout.DESCRIPTION_BYTES
        start = length_offset + 1
        encoded = self._descriptors[start : start + self._descriptors[length_offset]]
        description = StreamDescription(*msgpack.unpackb(encoded, use_list=False))
        self._descriptions[serial] = description
        return description


class ShmReader(DescriptorReader):
    """Its descriptors refer to the output buffers, from which a block's arrays are borrowed."""

    def __init__(self, mapping: ShmMapping, dtype: str) -> None:
        super().__init__(mapping)
        self._polarity = np.frombuffer(mapping.status_region, np.int8, offset=HEADER_BYTES)
        self._output = np.frombuffer(self._output_region, dtype).reshape(shm_layout.BUFFER_COUNT, -1)
        # The output buffers as arrays of rows, for the bank and matrix count of the latest descriptor.
        self._bank: int | None = None
        self._bank_version = ""
        self._matrix_count = 0
        self._buffers: list[Array] = []

    @override
    def peek_entry(self, index: int) -> Entry | None:
        header = self._service_header
        if header[WRITTEN_COUNT] == index:
            return None
        # A descriptor is written before its projections, so decoding it overlaps their computation.
        offset = HEADER_BYTES + index % DESCRIPTOR_SLOTS * DESCRIPTOR_BYTES
        sequence, kind, serial, first, count, slot, bank, matrix_count = _unpack_descriptor(
            self._descriptors, offset
        )
        stream = self._descriptions.get(serial) or self._read_description(serial, offset)
        item: Block | messages.Ended
        if kind >= FINISHED:
            item = messages.Ended(sequence, stream.producer, first, kind == FINISHED)
        else:
            if bank != self._bank or matrix_count != self._matrix_count:
                self._select_bank(bank, matrix_count)
            row = slot & _ROW_MASK
            item = Block(
                self._buffers[slot >> BUFFER_SHIFT][row : row + count],
                first,
                self._bank_version,
                self._polarity[slot : slot + count] if kind == WITH_POLARITY else None,
                stream.producer,
                stream.t0,
                stream.sensor,
                stream.time_unit,
                0,
            )
        if header[NOTIFY_COUNT] != index:
            return sequence, item
        for _ in self._polls:
            if header[NOTIFY_COUNT] != index:
                return sequence, item
        return None

    def is_entry_intact(self, index: int) -> bool:
        """Returns whether the service has not yet begun to reuse the rows of a viewer's entry."""
        offset = HEADER_BYTES + index % DESCRIPTOR_SLOTS * DESCRIPTOR_BYTES + 8 * shm_layout.RELEASE_MARK
        release_mark = int.from_bytes(self._descriptors[offset : offset + 8], "little")
        claimed_bytes = self._status_header[shm_layout.VIEWER_CLAIMED_BYTES]
        return bool(claimed_bytes <= release_mark + self._output[0].nbytes)

    def _select_bank(self, bank: int, matrix_count: int) -> None:
        version = format_bank_version(bank)
        if matrix_count != self._matrix_count:
            row_length = 3 * matrix_count
            used_length = self._output.shape[1] // row_length * row_length
            self._buffers = [buffer[:used_length].reshape(-1, matrix_count, 3) for buffer in self._output]
        self._matrix_count = matrix_count
        self._bank_version = version
        self._bank = bank


def format_bank_version(bank: int) -> str:
    """Returns the version that a descriptor's BANK word stands for."""
    return bank.to_bytes(8, "big", signed=True).hex()
