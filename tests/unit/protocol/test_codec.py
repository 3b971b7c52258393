"""Encoding and decoding frames."""

import msgpack
import pytest

import persist
from persist.protocol import codec, messages


def make_frame(*header_fields):
    header = msgpack.packb(header_fields)
    return len(header).to_bytes(4, "little") + header + bytes(-(4 + len(header)) % 8)


@pytest.mark.parametrize("result_length", range(8))
def test_payload_is_aligned_for_every_header_length(result_length):
    message = messages.Done("x" * result_length)
    frame = codec.Encoder().encode(message, b"first", b"second")
    decoded, payload = codec.decode_message(frame, 100)
    assert (type(decoded), decoded, payload) == (messages.Done, message, b"firstsecond")
    assert frame.index(b"first") % 8 == 0


def test_unknown_trailing_fields_are_ignored():
    assert codec.decode_message(make_frame(1, "finish", 7, "future"), 100)[0] == messages.Finish(7)


@pytest.mark.parametrize(
    ("frame", "error_text"),
    [
        (b"\x01", "not a persist message"),
        (make_frame(1, "unknown"), "not a persist message"),
        (make_frame(2, "sync"), "protocol version 1"),
        (make_frame(1, "finish"), "takes the fields position"),
        (make_frame(1, "finish", 7.0), "takes the fields position"),
        (make_frame(1, "done", "x" * 100), "at most 100 bytes, not 109"),
    ],
)
def test_invalid_frame_raises_protocol_error(frame, error_text):
    with pytest.raises(persist.ProtocolError, match=error_text):
        codec.decode_message(frame, 100)
