"""Encodes and decodes messages.

A message is one frame: the header's length as a little-endian uint32, the header, zeros up to a multiple of
8 bytes, and the payload. The header is a msgpack array: the version, the kind, and the kind's fields in order.
"""

import itertools
import struct
import typing
from collections.abc import Sequence
from typing import Any

import msgpack

from persist.errors import ProtocolError
from persist.protocol.messages import VERSION, WIRE_NAMES, Message

Buffer = bytes | bytearray | memoryview

_LENGTH = struct.Struct("<I")
_PADDING = [bytes(-(_LENGTH.size + remainder) % 8) for remainder in range(8)]


def _get_allowed_types(annotation: Any) -> list[type]:
    members = typing.get_args(annotation) if isinstance(annotation, type(int | None)) else [annotation]
    return [typing.get_origin(member) or member for member in members]


def _get_type_signatures(kind: Any) -> set[tuple[type, ...]]:
    """Returns every sequence of types that the fields may have. A field's reader checks its nested values."""
    return set(itertools.product(*map(_get_allowed_types, kind.__annotations__.values())))


_PREFIXES = {kind: (VERSION, name) for kind, name in WIRE_NAMES.items()}
_SCHEMAS = {
    name: (kind, len(kind._fields) + 2, _get_type_signatures(kind)) for kind, (_, name) in _PREFIXES.items()
}
_KINDS_WITH_OPTIONAL_FIELDS = frozenset(kind for kind in WIRE_NAMES if kind._field_defaults)


def _omit_default_fields(message: Message) -> tuple[Any, ...]:
    defaults = message._field_defaults
    field_count = len(message)
    for name in reversed(defaults):
        if message[field_count - 1] != defaults[name]:
            break
        field_count -= 1
    return tuple(message[:field_count])


def _restore_default_fields(kind: Any, fields: tuple[Any, ...]) -> tuple[Any, ...]:
    """Sets each optional field to its default if it is absent or has another type.

    Version 1 has always allowed any value after the required fields.
    """
    required_count = len(kind._fields) - len(kind._field_defaults)
    restored = list(fields[:required_count])
    for index, (name, default) in enumerate(kind._field_defaults.items(), required_count):
        is_valid = index < len(fields) and type(fields[index]) in _get_allowed_types(
            kind.__annotations__[name]
        )
        restored.append(fields[index] if is_valid else default)
    return tuple(restored)


class Encoder:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._pack = msgpack.Packer().pack

    def encode(self, message: Message, payload: Any = b"", second_payload: Any = b"") -> bytes:
        """The payloads are C-contiguous buffers. They are copied."""
        kind = type(message)
        if kind in _KINDS_WITH_OPTIONAL_FIELDS:
            message = _omit_default_fields(message)
        header = self._pack(_PREFIXES[kind] + message)
        size = len(header)
        return b"".join((_LENGTH.pack(size), header, _PADDING[size & 7], payload, second_payload))


def split_header(message: Message, variable_fields: Sequence[str]) -> list[bytes]:
    """Returns a header's bytes before, between and after its `variable_fields`."""
    packer = msgpack.Packer()
    segments = [
        packer.pack_array_header(2 + len(message)) + b"".join(map(packer.pack, _PREFIXES[type(message)]))
    ]
    for name, value in zip(message._fields, message, strict=True):
        if name in variable_fields:
            segments.append(b"")
        else:
            segments[-1] += packer.pack(value)
    return segments


def decode_message(frame: Buffer, max_header_bytes: int) -> tuple[Message, memoryview]:
    """Returns the header, and a view of the payload. Fields after the known ones are ignored."""
    view = memoryview(frame)
    try:
        (size,) = _LENGTH.unpack_from(view)
        if size > max_header_bytes:
            raise ProtocolError(f"a header may take at most {max_header_bytes:,} bytes, not {size:,}")
        # msgpack bounds every length inside by the size of its input.
        header = msgpack.unpackb(view[4 : 4 + size], use_list=False)
        if header[0] != VERSION:
            raise ProtocolError(f"this end speaks protocol version {VERSION}, and the other does not")
        kind, end, type_signatures = _SCHEMAS[header[1]]
        fields = header[2:end]
    except (struct.error, ValueError, TypeError, LookupError, msgpack.UnpackException):
        raise ProtocolError("not a persist message") from None
    if tuple(map(type, fields)) not in type_signatures:
        fields = _restore_default_fields(kind, fields)
        if tuple(map(type, fields)) not in type_signatures:
            raise ProtocolError(f"a {header[1]} message takes the fields {', '.join(kind._fields)}")
    return tuple.__new__(kind, fields), view[size + 11 & -8 :]  # 4 + size, rounded up to a multiple of 8
