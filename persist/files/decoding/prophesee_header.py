"""Parses the `% key value` lines at the start of a Prophesee RAW or DAT file."""

import re
from typing import NamedTuple

from persist.files.decoding.reader import parse_sensor_size
from persist.files.input_file import InputFile

_MAX_HEADER_BYTES = 1 << 16
_TEXT_CHARACTER = rb"[^\x00-\x08\x0a-\x0c\x0e-\x1f]"
_LINE = re.compile(rb"%" + _TEXT_CHARACTER + rb"*\n")
_UNFINISHED_LINE = re.compile(rb"%( [\x20-\x7e]*)?\r?")
_KEY_LINE = re.compile(rb"% ?\w\w[\t\x20-\x7e]*\r?\n")


class PropheseeHeader(NamedTuple):
    size: int  # in bytes
    fields: dict[str, str]  # by lower-case key
    sensor: tuple[int, int] | None


def read_prophesee_header(file: InputFile, data_may_resemble_text: bool) -> PropheseeHeader:
    """Reads up to `% end`. Older headers lack that line, and RAW data may also start with the byte `%`."""
    file.require_size("a Prophesee recording")
    data = file.read_at(0, _MAX_HEADER_BYTES)
    lines: list[bytes] = []
    offset = 0
    while line := _LINE.match(data, offset):
        lines.append(line[0])
        offset = line.end()
        if line[0].split() == [b"%", b"end"]:
            break
    else:
        if _UNFINISHED_LINE.fullmatch(data, offset):
            raise file.make_error(f"is cut short inside its header, at byte {len(data):,}; copy it again")
        while data_may_resemble_text and lines and not _KEY_LINE.fullmatch(lines[-1]):
            lines.pop()
    entries = (line[1:].decode(errors="replace").strip().partition(" ") for line in lines)
    fields = {key.lower(): value.strip() for key, _, value in entries}
    return PropheseeHeader(sum(map(len, lines)), fields, _parse_sensor(fields))


def parse_geometry(geometry: str) -> tuple[int, int] | None:
    """Parses a size such as 1280x720."""
    width, _, height = geometry.partition("x")
    return parse_sensor_size(width, height)


def _parse_sensor(fields: dict[str, str]) -> tuple[int, int] | None:
    format_options = dict(re.findall(r";\s*(\w+)=([^;]*)", fields.get("format", "")))
    return (
        parse_geometry(fields.get("geometry", ""))
        or parse_sensor_size(format_options.get("width"), format_options.get("height"))
        or parse_sensor_size(fields.get("width"), fields.get("height"))
    )
