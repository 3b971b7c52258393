"""Compiled code reads and writes exactly the headers that the codec does."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from persist.protocol import codec, messages
from persist.service.transports.zeromq.framing import BLOCK_FIELDS, ENDED_FIELDS
from persist.service.transports.zeromq.header_templates import (
    MAX_FIELDS,
    TEMPLATE_WORDS,
    build_template,
    read_header,
    write_header,
)
from persist.service.transports.zeromq.ingress import PUSH_FIELDS
from tests.support.raw_peers import encode_message

uints = st.integers(0, 2**63 - 1) | st.sampled_from([2**n - d for n in (7, 8, 16, 32) for d in (0, 1)])


def to_array(data):
    return np.frombuffer(bytearray(data), np.uint8)


def write_from_template(message, field_names, values):
    template = to_array(build_template(message, field_names))
    assert len(template) <= 8 * TEMPLATE_WORDS
    fields = np.array(values, np.int64)
    frame = np.full(8 * TEMPLATE_WORDS, 9, np.uint8)
    payload_offset = write_header(template.ctypes.data, fields.ctypes.data, frame.ctypes.data)
    return frame[:payload_offset].tobytes()


def read_push(frame):
    template = to_array(build_template(messages.Push(0, 0, False), PUSH_FIELDS))
    fields = np.zeros(MAX_FIELDS, np.int64)
    payload_offset = read_header(template.ctypes.data, frame.ctypes.data, len(frame), fields.ctypes.data)
    return messages.Push(*fields[:3].tolist()), payload_offset


@given(uints, uints, uints, uints, st.binary(min_size=8, max_size=8), st.booleans(), st.integers(1, 64))
def test_written_block_header_matches_encoder(
    sequence, first, count, matrices, version, polarity, name_length
):
    description = -1.5, (2**31 - 1, 2**31 - 1), "us"
    block = messages.Block(
        sequence, "p" * name_length, first, count, matrices, "float64", version.hex(), polarity, *description
    )
    values = [sequence, first, count, matrices, int.from_bytes(version, signed=True), polarity]
    assert write_from_template(block, BLOCK_FIELDS, values) == encode_message(block)


@given(uints, uints, st.booleans())
def test_written_ended_header_matches_encoder(sequence, position, clean):
    ended = messages.Ended(sequence, "p", position, clean)
    assert write_from_template(ended, ENDED_FIELDS, [sequence, position, clean]) == encode_message(ended)


@given(uints, uints, st.booleans(), st.integers(0, 40), st.none() | st.integers(0, 255), st.integers(0, 60))
def test_read_header_accepts_only_what_decoder_does(
    first, count, polarity, corrupt_index, corrupt_byte, length
):
    push = messages.Push(first, count, polarity)
    frame = to_array(encode_message(push, bytes(24)))
    assert read_push(frame) == (push, len(frame) - 24)
    if corrupt_byte is not None:
        frame[corrupt_index % len(frame)] = corrupt_byte
    frame = frame[:length]
    push, payload_offset = read_push(frame)
    if payload_offset:
        assert codec.decode_message(frame.data, 256) == (push, frame[payload_offset:].data)
