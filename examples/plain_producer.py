"""Sends 1,000 particles to `persist serve --pull ADDRESS`. Usage: python plain_producer.py ADDRESS"""

import struct
import sys

import msgpack
import zmq

with zmq.Context() as context, context.socket(zmq.PUSH) as socket:
    socket.linger = 5000  # milliseconds to keep sending at exit, since nothing is acknowledged
    socket.connect(sys.argv[1])
    for first in range(0, 1000, 100):
        header = msgpack.packb([1, "particles", "example", first, "float64"])
        prefix = struct.pack("<I", len(header)) + header
        payload = b"".join(struct.pack("<3d", n % 640, n % 480, n) for n in range(first, first + 100))
        socket.send(prefix + bytes(-len(prefix) % 8) + payload)
