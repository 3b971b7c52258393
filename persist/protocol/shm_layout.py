"""The memory that the service shares with a client on the same host, and who may write what.

Each region is a sealed memory file that the service creates. A client can write only its own region. A region begins
with HEADER_BYTES of 64-bit words.

| Region  | Word or area            | Only writer | Meaning                                                         |
|---------|-------------------------|-------------|-----------------------------------------------------------------|
| client  | POSITION                | client      | producer: the position after the particles in its ring;         |
|         |                         |             | consumer: the sequence number that it has acknowledged          |
|         | HAS_POLARITY            | producer    | nonzero once it writes the polarity ring                        |
|         | READ_COUNT              | consumer    | with a reduction: the descriptors whose results it has copied   |
|         | WAKE_AT_COUNT           | client      | send it a byte on the socket when NOTIFY_COUNT reaches this     |
|         | from HEADER_BYTES       | producer    | particles at `position % slots`; then an int8 polarity for each |
| service | NOTIFY_COUNT            | service     | producer: changes of its positions; consumer: ready descriptors |
|         | WRITTEN_COUNT           | service     | descriptors that can be read, though their rows may be pending  |
|         | ACCEPTED to DISCARDED   | service     | the positions of an Ack                                         |
|         | from HEADER_BYTES       | service     | a consumer's descriptors, at `number % DESCRIPTOR_SLOTS`        |
| status  | SERVICE_SLEEPING        | service     | a client that moves POSITION must also send a byte              |
|         | VIEWER_CLAIMED_BYTES    | service     | bytes of the viewers' buffer ever claimed, over all laps        |
|         | from HEADER_BYTES       | service     | an int8 polarity for each slot of the output                    |
| output  | all, with no header     | the backend | the output buffers of `persist.compute.layout`                  |
| results | all, with no header     | service     | in place of the output, for one consumer with a reduction       |

Data is written before the word that announces it. The service uses releases and acquires. Clients load no
compiler, so they use plain aligned accesses, whose order only x86-64 keeps; elsewhere they stay on ZeroMQ.
"""

import os
import platform
import socket
import struct

# Two releases may meet across a restart, so increment this with any change to an offset, a size or a meaning here,
# or to `limits.BUFFER_SLOTS`. Release 0.1.0 sent a CRC-32 in its place, so versions start above that range.
LAYOUT_VERSION = (1 << 32) + 2

HEADER_BYTES = 4096

# Words of the client region.
POSITION = 0
HAS_POLARITY = 1
READ_COUNT = 2
WAKE_AT_COUNT = 16

# Words of the service region.
NOTIFY_COUNT = 0
WRITTEN_COUNT = 1
ACCEPTED = 2
DELIVERED = 3
LIMIT = 4
DISCARDED = 5

# Words of the status region.
SERVICE_SLEEPING = 0
VIEWER_CLAIMED_BYTES = 16

# Words of a descriptor, which describes a block or the end of a stream. An end has only the first five.
SEQUENCE = 0
KIND = 1
SERIAL = 2  # identifies the stream's description
FIRST = 3
COUNT = 4
SLOT = 5  # the first row of the payload: `buffer * BUFFER_SLOTS + row`
BANK = 6  # the bank's version, as a signed big-endian integer
MATRICES = 7  # fewer than the bank has if the output is OUTPUT_SELECTION
RELEASE_MARK = 8  # viewer: VIEWER_CLAIMED_BYTES at the block's start; otherwise private to the service
READY_POSITION = 9  # private to the service
OUTPUT_TYPE = 10
PAYLOAD_BYTES = 11  # without polarity

DESCRIPTOR = struct.Struct("<8q")  # the words that a client needs for every block: one cache line
DESCRIPTOR_BYTES = 256
DESCRIPTION_BYTES = 128  # a descriptor's second half: a length byte, and the stream's description in msgpack
DESCRIPTOR_SLOTS = 256
VIEWER_DESCRIPTOR_SLOTS = 4  # the most that a viewer has unacknowledged

# Values of KIND.
WITHOUT_POLARITY = 0
WITH_POLARITY = 1
FINISHED = 2  # this and the next are ends of streams
BROKEN = 3

# Values of OUTPUT_TYPE.
OUTPUT_PROJECTIONS = 0
OUTPUT_SELECTION = 1  # every consumer selects the same matrices, and only those were projected
OUTPUT_PARTICLES = 2
OUTPUT_RESULT = 3  # of a reduction

# For OUTPUT_RESULT, SLOT holds the offset and the size in bytes of a message's payload, polarity included. Until
# NOTIFY_COUNT has passed such a descriptor, it is a prediction. If that was wrong, the final one has IS_REWRITTEN.
RESULT_OFFSET_MASK = (1 << 31) - 1
IS_REWRITTEN = 1 << 31
RESULT_SIZE_SHIFT = 32

# Output buffers. 0 and 1, also called A and B, are for blocking consumers.
COPY_BUFFER = 2  # for payloads that are copied into messages
VIEWER_BUFFER = 3
BUFFER_COUNT = 4

GEOMETRY = struct.Struct("<2q")  # sent with the files: LAYOUT_VERSION, and the slots of a producer's ring
TOKEN_BYTES = 32

IS_SUPPORTED = platform.machine() == "x86_64"


def is_same_user(connection: socket.socket) -> bool:
    credentials = struct.Struct("3i")
    _, user_id, _ = credentials.unpack(
        connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    )
    return bool(user_id == os.geteuid())
