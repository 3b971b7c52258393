"""Message headers that compiled code reads and writes, without knowing any message's fields.

A template is an encoded header with some fields left out. It is a list of segments: a length byte, that many
constant bytes, and a byte with the type of the field that follows them. The last segment's type is END.
"""

from collections.abc import Sequence

import numpy as np

from persist.jit.compiler import compiled
from persist.jit.intrinsics import copy_bytes, pointer
from persist.protocol import codec, messages

TEMPLATE_WORDS = 32  # 256 bytes: more than any template, or any header that is written from one
MAX_FIELDS = 6

# Field types. A UINT is from 0 to 2**63 - 1. A BANK_VERSION is 16 hex digits, and can only be written.
END, UINT, BOOL, BANK_VERSION = range(4)
_FIELD_TYPES = {int: UINT, bool: BOOL, str: BANK_VERSION}

LENGTH_BYTES = 4
MAX_FIXINT = 0x7F
TAG_FALSE = 0xC2  # msgpack's tags; that of true follows
TAG_UINT8 = 0xCC  # those of 16, 32 and 64 bits follow
TAG_STR16_BYTES = 0xB0
DIGIT_ZERO = ord("0")
LETTER_A = ord("a")


def build_template(message: messages.Message, field_names: Sequence[str]) -> bytes:
    """Leave out the named fields, which are in the message's order. Their values give only their types."""
    field_types = [_FIELD_TYPES[type(getattr(message, name))] for name in field_names]
    segments = zip(codec.split_header(message, field_names), [*field_types, END], strict=True)
    return b"".join(bytes([len(constant), *constant, field_type]) for constant, field_type in segments)


@compiled(inline=True)
def load_byte(address: int, offset: int) -> int:
    return np.int64(pointer(address, np.uint8(0))[offset])  # type: ignore[return-value]


@compiled(inline=True)
def get_payload_offset(header_end: int) -> int:
    return (header_end + 7) & -8


@compiled()
def read_header(template_address: int, frame_address: int, frame_bytes: int, fields_address: int) -> int:
    """Store a frame's fields as words. Returns its payload's offset, or 0 if it does not match the template."""
    if frame_bytes < 8 or load_byte(frame_address, 1) | load_byte(frame_address, 2) | load_byte(
        frame_address, 3
    ):
        return 0
    header_end = LENGTH_BYTES + load_byte(frame_address, 0)
    if get_payload_offset(header_end) > frame_bytes:
        return 0
    fields = pointer(fields_address, np.int64(0))
    segment_address = template_address
    offset = LENGTH_BYTES
    for field_index in range(MAX_FIELDS + 1):
        length = load_byte(segment_address, 0)
        if offset + length > header_end:
            return 0
        for index in range(length):
            if load_byte(segment_address, 1 + index) != load_byte(frame_address, offset + index):
                return 0
        offset += length
        field_type = load_byte(segment_address, 1 + length)
        segment_address += length + 2
        if field_type == END:
            break
        if offset == header_end:
            return 0
        tag = load_byte(frame_address, offset)
        offset += 1
        if field_type == BOOL and TAG_FALSE <= tag <= TAG_FALSE + 1:
            fields[field_index] = tag - TAG_FALSE
        elif field_type == UINT and tag <= MAX_FIXINT:
            fields[field_index] = tag
        elif field_type == UINT and TAG_UINT8 <= tag < TAG_UINT8 + 4:
            width = 1 << (tag - TAG_UINT8)
            if offset + width > header_end:
                return 0
            value = 0
            for index in range(width):
                value = value << 8 | load_byte(frame_address, offset + index)
            if value < 0:
                return 0
            fields[field_index] = value
            offset += width
        else:
            return 0
    return get_payload_offset(header_end) if offset == header_end else 0


@compiled(inline=True)
def write_field(field_type: int, value: int, target_address: int) -> int:
    """Returns the number of bytes written."""
    target = pointer(target_address, np.uint8(0))
    if field_type == BOOL:
        target[0] = TAG_FALSE + value
        return 1
    if field_type == BANK_VERSION:
        target[0] = TAG_STR16_BYTES
        for index in range(16):
            digit = (value >> (60 - 4 * index)) & 0xF
            target[1 + index] = DIGIT_ZERO + digit if digit < 10 else LETTER_A + digit - 10
        return 17
    if value <= MAX_FIXINT:
        target[0] = value
        return 1
    width = 1
    target[0] = TAG_UINT8
    while width < 8 and value >> (8 * width):
        width *= 2
        target[0] += 1
    for index in range(width):
        target[width - index] = (value >> (8 * index)) & 0xFF
    return 1 + width


@compiled()
def write_header(template_address: int, fields_address: int, frame_address: int) -> int:
    """Write the bytes that `codec.Encoder` would, padding included. Returns the payload's offset."""
    fields = pointer(fields_address, np.int64(0))
    segment_address = template_address
    offset = LENGTH_BYTES
    for field_index in range(MAX_FIELDS + 1):
        length = load_byte(segment_address, 0)
        copy_bytes(frame_address + offset, segment_address + 1, length)
        offset += length
        field_type = load_byte(segment_address, 1 + length)
        segment_address += length + 2
        if field_type == END:
            break
        offset += write_field(field_type, fields[field_index], frame_address + offset)
    pointer(frame_address, np.uint32(0))[0] = offset - LENGTH_BYTES
    for index in range(offset, get_payload_offset(offset)):
        pointer(frame_address, np.uint8(0))[index] = 0
    return get_payload_offset(offset)
