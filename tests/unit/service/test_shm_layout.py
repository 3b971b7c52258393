"""The shared-memory layout is versioned, and its descriptors state their output."""

import contextlib
import hashlib
import mmap
import os
import socket
import struct

import numpy as np
import pytest
import zmq

from persist import limits
from persist.clients import Producer
from persist.protocol import messages, shm_layout
from tests.support.oracle import make_particles
from tests.support.raw_peers import encode_message, receive_until
from tests.support.services import wait_until

# Add an entry for each new LAYOUT_VERSION. Never change an existing one.
LAYOUT_DIGESTS = {(1 << 32) + 1: "fecd6113f118d387", (1 << 32) + 2: "44efd6c89d1c4b58"}


def compute_layout_digest():
    constants = {
        name: value.format if isinstance(value, struct.Struct) else value
        for name, value in vars(shm_layout).items()
        if name.isupper() and name not in ("LAYOUT_VERSION", "IS_SUPPORTED")
    }
    constants["BUFFER_SLOTS"] = limits.BUFFER_SLOTS
    return hashlib.sha256(repr(sorted(constants.items())).encode()).hexdigest()[:16]


def test_layout_change_requires_new_version():
    assert LAYOUT_DIGESTS.get(shm_layout.LAYOUT_VERSION) == compute_layout_digest()


def test_version_cannot_equal_a_crc32():
    assert shm_layout.LAYOUT_VERSION >= 1 << 32


@pytest.mark.skipif(not shm_layout.IS_SUPPORTED, reason="shared memory needs x86-64")
@pytest.mark.parametrize(
    ("transforms", "output_type", "matrix_count"),
    [(None, shm_layout.OUTPUT_PROJECTIONS, 50), ((3, 9, 2), shm_layout.OUTPUT_SELECTION, 3)],
)
def test_descriptor_has_output_type_and_length(
    start_service, connect_socket, transforms, output_type, matrix_count
):
    address = start_service().address
    client = connect_socket(zmq.DEALER, address)
    client.send(encode_message(messages.Consume("c", 1, "", 0, False, transforms, True)))
    welcome, _ = receive_until(client, messages.Welcome)
    with socket.socket(socket.AF_UNIX) as connection, contextlib.ExitStack() as stack:
        connection.connect(f"\0{welcome.lane}")
        connection.sendall(welcome.token.encode())
        _, fds, _, _ = socket.recv_fds(connection, shm_layout.GEOMETRY.size, 4)
        for fd in fds:
            stack.callback(os.close, fd)
        words = np.frombuffer(mmap.mmap(fds[1], 0, prot=mmap.PROT_READ), np.int64)
        with Producer(address) as producer:
            producer.push(make_particles(0, 5))
        wait_until(lambda: words[shm_layout.NOTIFY_COUNT])
    descriptor = words[shm_layout.HEADER_BYTES // 8 :]
    assert descriptor[shm_layout.OUTPUT_TYPE] == output_type
    assert descriptor[shm_layout.MATRICES] == matrix_count
    assert descriptor[shm_layout.PAYLOAD_BYTES] == 5 * matrix_count * 24
