"""The golden messages, and a codec and peers for them that follow docs/protocol.md and use no product code."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from threading import Event
from unittest.mock import ANY

import msgpack
import numpy as np
import zmq

from .support import DATA_DIRECTORY, TIMEOUT_SECONDS


@dataclass(frozen=True)
class Message:
    kind: str
    fields: dict
    payload: bytes

    def replace_fields(self, **fields):
        assert fields.keys() <= self.fields.keys()
        return replace(self, fields=self.fields | fields)

    def encode_frame(self):
        header = msgpack.packb([1, self.kind, *self.fields.values()])
        prefix = len(header).to_bytes(4, "little") + header
        return prefix + bytes(-len(prefix) % 8) + self.payload


def parse_entry(entry):
    payload = b"".join(np.array(part["values"], part["dtype"]).tobytes() for part in entry["payload"])
    return Message(entry["kind"], entry["fields"], payload)


ENTRIES = json.loads((DATA_DIRECTORY / "messages.json").read_text())
GOLDEN = {name: parse_entry(entry) for name, entry in ENTRIES.items()}


def decode_frame(frame):
    """Check the framing, and name the fields of version 1. Any later fields are dropped."""
    header_end = 4 + int.from_bytes(frame[:4], "little")
    padding = bytes(-header_end % 8)
    payload_start = header_end + len(padding)
    assert frame[header_end:payload_start] == padding
    version, kind, *values = msgpack.unpackb(frame[4:header_end])
    assert version == 1
    return Message(kind, dict(zip(GOLDEN[kind].fields, values, strict=False)), frame[payload_start:])


def assert_message_matches(actual, expected):
    """A field whose expected value is ANY must still have the type of the golden value."""
    assert actual == expected
    for name, value in expected.fields.items():
        reference = GOLDEN[expected.kind].fields[name] if value is ANY else value
        assert type(actual.fields[name]) is type(reference), name


def receive_frames(socket):
    assert socket.poll(TIMEOUT_SECONDS * 1000), f"no message within {TIMEOUT_SECONDS} s"
    return socket.recv_multipart()


class RawClient:
    """Exchanges golden messages with a service, substituting the service's epoch once it is known."""

    def __init__(self, workspace, address=None, socket_type=zmq.DEALER, **socket_options):
        context = workspace.enter_context(zmq.Context())
        self.socket = workspace.enter_context(context.socket(socket_type))
        self.socket.linger = 0
        self.socket.sndtimeo = TIMEOUT_SECONDS * 1000
        for name, value in socket_options.items():
            setattr(self.socket, name, value)
        self.socket.connect(address or workspace.address)
        self.epoch = None

    def send_message(self, name, **fields):
        message = GOLDEN[name]
        if self.epoch and message.fields.get("epoch"):
            message = message.replace_fields(epoch=self.epoch)
        self.socket.send(message.replace_fields(**fields).encode_frame())

    def receive_message(self, kind):
        """Return the next message of `kind`, skipping those that a service may send at any time."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            (frame,) = receive_frames(self.socket)
            message = decode_frame(frame)
            if message.kind == kind:
                return message
            assert message.kind in ("ack", "beat", "opened"), message
            assert time.monotonic() < deadline, f"no {kind} within {TIMEOUT_SECONDS} s"

    def expect_message(self, name, **fields):
        expected = GOLDEN[name].replace_fields(**fields)
        actual = self.receive_message(expected.kind)
        if expected.kind == "welcome":
            self.epoch = actual.fields["epoch"]
            expected = expected.replace_fields(epoch=ANY)
        assert_message_matches(actual, expected)
        return actual


class MockService:
    """Plays a script of (request, replies) steps. Each message is a Message, or the name of a golden one."""

    def __init__(self, socket, sync_reply):
        self.socket = socket
        self.sync_reply = resolve_message(sync_reply)
        self.received = []
        self.stop_event = Event()

    def play_script(self, script):
        for request, replies in script:
            expected = resolve_message(request)
            if "id" in expected.fields:
                expected = expected.replace_fields(id=ANY)
            routing_id = self._wait_for_request(expected)
            for reply in map(resolve_message, replies):
                if reply.kind in ("ack", "reset"):
                    self.sync_reply = reply
                self.socket.send_multipart([routing_id, reply.encode_frame()])
        while not self.stop_event.is_set():
            if self.socket.poll(20):
                self._receive_request()

    def _receive_request(self):
        routing_id, frame = receive_frames(self.socket)
        message = decode_frame(frame)
        if message.kind == "sync":
            self.socket.send_multipart([routing_id, self.sync_reply.encode_frame()])
        return routing_id, message

    def _wait_for_request(self, expected):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            routing_id, message = self._receive_request()
            is_repeat = message.kind in ("sync", "taken") or message in self.received
            if message == expected or not is_repeat:
                assert_message_matches(message, expected)
                self.received.append(message)
                return routing_id
            assert time.monotonic() < deadline, f"no {expected} within {TIMEOUT_SECONDS} s"


def resolve_message(message):
    return GOLDEN[message] if isinstance(message, str) else message


@contextmanager
def run_mock_service(address, script, sync_reply="reset"):
    """`sync_reply` answers each `sync`, until the script sends an `ack` or a `reset`, which replaces it."""
    with zmq.Context() as context, context.socket(zmq.ROUTER) as socket, ThreadPoolExecutor(1) as executor:
        socket.linger = 0
        socket.bind(address)
        service = MockService(socket, sync_reply)
        future = executor.submit(service.play_script, script)
        try:
            yield service
        finally:
            service.stop_event.set()
            future.result()
