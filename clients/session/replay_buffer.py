"""The particles that a producer retains until they are delivered."""

import bisect
from operator import attrgetter
from typing import NamedTuple

from persist.protocol.codec import Buffer

CHUNK_BYTES = (
    256 * 1024
)  # a long push is split, so that the service works on one chunk while the next is copied
MAX_APPEND_BYTES = (
    32 * 1024
)  # more than this becomes its own chunk, since a growing bytearray is copied again


class Batch(NamedTuple):
    """Consecutive particles, either all with polarity or all without."""

    first: int
    particle_count: int
    particles: Buffer
    polarity: bytearray | None


class Chunk(NamedTuple):
    end: int  # the position after its last particle
    data: memoryview


_get_end = attrgetter("end")


class ReplayBuffer:
    """Holds the particles from position `delivered` to `position`, as bytes of the service's dtype.

    The newest are in `tail`, to which short pushes are appended; older ones are in immutable `chunks`. A position
    and its bytes change in statements with no call between them. Python runs signal handlers only at calls and
    loops, so Ctrl-C cannot leave them inconsistent.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self.particle_bytes = 24  # until the first welcome names the dtype
        self.position = 0
        self.delivered = 0
        self.chunks: list[Chunk] = []
        self.tail = bytearray()
        self.polarity: bytearray | None = None  # kept from the first push that has any; 0 means none
        self._capacity_bytes = capacity_bytes

    @property
    def free_count(self) -> int:
        """How many more particles fit."""
        capacity = self._capacity_bytes // self.particle_bytes or 1
        return self.delivered + capacity - self.position

    def append(self, particles: bytes, polarity: bytes | None) -> None:
        count = len(particles) // self.particle_bytes
        new_chunks = []
        tail = self.tail
        if len(particles) > MAX_APPEND_BYTES:
            if tail:
                new_chunks = self._split_tail()
            new_chunks.append(Chunk(self.position + count, memoryview(particles)))
            tail = bytearray()
            particles = b""
        if polarity is not None and self.polarity is None:
            self.polarity = bytearray(self.position - self.delivered)
        if self.polarity is not None:
            self.polarity += polarity or bytes(count)
        self.chunks += new_chunks
        self.tail = tail
        self.tail += particles
        self.position += count

    def read_batch(self, first: int, max_count: int) -> Batch:
        """Returns at least one particle, from position `first`, which must be in the buffer."""
        index = bisect.bisect(self.chunks, first, key=_get_end)
        end, data = self.chunks[index] if index < len(self.chunks) else (self.position, self.tail)
        count = min(max_count, end - first)
        polarity = None
        if self.polarity is not None:
            offset = first - self.delivered
            signs = self.polarity[offset : offset + count]
            if signs[0]:
                polarity = signs.partition(b"\0")[0]
                count = len(polarity)
            else:
                count -= len(signs.lstrip(b"\0"))
        start = len(data) - (end - first) * self.particle_bytes
        particles = data[start : start + count * self.particle_bytes]
        return tuple.__new__(Batch, (first, count, particles, polarity))  # saves a Python call for each batch

    def release(self, delivered: int) -> None:
        """Frees the particles before position `delivered`."""
        if delivered <= self.delivered:
            return
        retained_bytes = (self.position - delivered) * self.particle_bytes
        freed_tail_bytes = max(len(self.tail) - retained_bytes, 0)
        freed_chunk_count = bisect.bisect(self.chunks, delivered, key=_get_end)
        if self.polarity is not None:
            del self.polarity[: delivered - self.delivered]
        del self.tail[:freed_tail_bytes]
        del self.chunks[:freed_chunk_count]
        self.delivered = delivered

    def _split_tail(self) -> list[Chunk]:
        """Copies the tail into several chunks, since a chunk is freed only once all of it is delivered."""
        chunks = []
        step = CHUNK_BYTES // self.particle_bytes * self.particle_bytes
        end = self.position - len(self.tail) // self.particle_bytes
        for start in range(0, len(self.tail), step):
            data = memoryview(self.tail[start : start + step])
            end += len(data) // self.particle_bytes
            chunks.append(Chunk(end, data))
        return chunks
