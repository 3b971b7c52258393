"""The codec encodes and decodes the golden messages of protocol version 1."""

import pytest

from persist.protocol import codec, messages
from tests.released.protocol import ENTRIES, GOLDEN, decode_frame

MAX_HEADER_BYTES = 1 << 16
MESSAGE_TYPES = {
    "produce": messages.Produce,
    "push": messages.Push,
    "sync": messages.Sync,
    "finish": messages.Finish,
    "consume": messages.Consume,
    "taken": messages.Taken,
    "leave": messages.Leave,
    "status": messages.Status,
    "bankpart": messages.BankPart,
    "fetch": messages.Fetch,
    "project": messages.Project,
    "particles": messages.Particles,
    "welcome": messages.Welcome,
    "ack": messages.Ack,
    "block": messages.Block,
    "opened": messages.Opened,
    "ended": messages.Ended,
    "beat": messages.Beat,
    "reset": messages.Reset,
    "done": messages.Done,
    "report": messages.Report,
    "refusal": messages.Refusal,
    "fault": messages.Fault,
    "shutdown": messages.Shutdown,
    "rows": messages.Rows,
    "shards": messages.Shards,
}
# The attributes whose names differ from those in docs/protocol.md.
ATTRIBUTE_NAMES = {
    ("produce", "id"): "producer",
    ("consume", "id"): "consumer",
    ("leave", "id"): "consumer",
    ("particles", "name"): "producer",
}


def convert_lists_to_tuples(value):
    if isinstance(value, list):
        return tuple(map(convert_lists_to_tuples, value))
    if isinstance(value, dict):
        return {key: convert_lists_to_tuples(item) for key, item in value.items()}
    return value


def build_message(golden):
    """Fields are passed by name, so that reordering two attributes of one type fails the tests."""
    fields = convert_lists_to_tuples(golden.fields)
    arguments = {ATTRIBUTE_NAMES.get((golden.kind, name), name): value for name, value in fields.items()}
    return MESSAGE_TYPES[golden.kind](**arguments)


@pytest.mark.parametrize("name", GOLDEN)
def test_encode_golden_message(name):
    frame = codec.Encoder().encode(build_message(GOLDEN[name]), GOLDEN[name].payload)
    assert frame == bytes.fromhex(ENTRIES[name]["hex"])


@pytest.mark.parametrize("name", GOLDEN)
def test_decode_golden_message(name):
    expected = build_message(GOLDEN[name])
    message, payload = codec.decode_message(bytes.fromhex(ENTRIES[name]["hex"]), MAX_HEADER_BYTES)
    assert type(message) is type(expected)
    assert message == expected
    assert payload == GOLDEN[name].payload


def test_optional_field_follows_fields_of_version_1():
    golden = GOLDEN["bankpart"]
    message = build_message(golden)._replace(time_unit="us")
    frame = codec.Encoder().encode(message, golden.payload)
    assert decode_frame(frame) == golden
    assert codec.decode_message(frame, MAX_HEADER_BYTES)[0] == message
