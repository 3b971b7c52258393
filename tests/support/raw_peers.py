"""Bare ZeroMQ sockets, for messages that the clients never send."""

import contextlib

import zmq
import zmq.auth

from persist.protocol import codec, messages

_MAX_HEADER_BYTES = 1 << 20


@contextlib.contextmanager
def open_zmq_context():
    """Its sockets time out instead of hanging, and are closed on exit."""
    context = zmq.Context()
    context.linger = 0
    context.rcvtimeo = 10_000
    context.sndtimeo = 10_000
    try:
        yield context
    finally:
        context.destroy(0)


def create_socket(context, socket_type, key=None, service_key=None):
    """`key` and `service_key` are the paths that a client takes."""
    peer = context.socket(socket_type)
    if key:
        peer.curve_publickey, peer.curve_secretkey = zmq.auth.load_certificate(key)
        peer.curve_serverkey, _ = zmq.auth.load_certificate(service_key)
    return peer


def connect_socket(context, socket_type, address, **keys):
    peer = create_socket(context, socket_type, **keys)
    peer.connect(address)
    return peer


def encode_message(message, *payloads):
    return codec.Encoder().encode(message, *payloads)


def receive_message(peer):
    """Returns the header of the next message."""
    return codec.decode_message(peer.recv(), _MAX_HEADER_BYTES)[0]


def encode_produce(name, attempt=1):
    return encode_message(messages.Produce(name, attempt, "", "", 0, (), None, None, None, False))


def encode_consume(name, attempt=1, epoch="", taken=0, viewer=False, transforms=None):
    return encode_message(messages.Consume(name, attempt, epoch, taken, viewer, transforms, False))


def receive_until(peer, *message_classes):
    """Returns the next message of one of these classes, and its payload."""
    while True:
        message, payload = codec.decode_message(peer.recv(), _MAX_HEADER_BYTES)
        if type(message) in message_classes:
            return message, payload
