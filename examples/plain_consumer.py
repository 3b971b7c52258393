"""Prints the projections from `persist serve --pub ADDRESS`. Usage: python plain_consumer.py ADDRESS"""

import struct
import sys

import msgpack
import zmq

with zmq.Context() as context, context.socket(zmq.SUB) as socket:
    socket.subscribe(b"")
    socket.connect(sys.argv[1])
    while frame := socket.recv():
        header_end = 4 + int.from_bytes(frame[:4], "little")
        _, _, _, producer, first, count, matrices, dtype, *_ = msgpack.unpackb(frame[4:header_end])
        type_code = {"float64": "d", "float32": "f"}[dtype]
        numbers = struct.unpack_from(
            f"<{count * matrices * 3}{type_code}", frame, header_end + -header_end % 8
        )
        for n in range(count * matrices):  # a jump in the position shows what this viewer skipped
            print(producer, first + n // matrices, n % matrices, *numbers[3 * n : 3 * n + 3], flush=True)
