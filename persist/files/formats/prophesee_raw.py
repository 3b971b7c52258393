"""Prophesee RAW recordings in the EVT2 or EVT3 encoding."""

import re
from collections.abc import Iterator
from typing import NamedTuple, override

from persist.array_types import Array
from persist.files.decoding.evt import Evt2Decoder, Evt3Decoder, EvtDecoder
from persist.files.decoding.fixed_records import FixedRecordReader
from persist.files.decoding.prophesee_header import read_prophesee_header
from persist.files.decoding.reader import ReadOptions
from persist.files.input_file import InputFile

_DECODERS: dict[str, type[EvtDecoder]] = {"EVT2": Evt2Decoder, "EVT3": Evt3Decoder}
_RAW_HEADER_KEY = re.compile(rb"^% (evt|format|system_ID|plugin_name) ", re.M)


class _System(NamedTuple):
    encoding: str
    sensor: tuple[int, int]


# The defaults of each `% system_ID`, as Prophesee's OpenEB applies them to old headers.
_SYSTEMS = {
    str(system_id): system
    for system, system_ids in {
        _System("EVT2", (640, 480)): (21, 23, 25, 28, 29, 33, 34, 35, 41, 151, 153, 161, 162),
        _System("EVT3", (640, 480)): (40,),
        _System("EVT2", (1280, 720)): (26, 31, 39),
        _System("EVT3", (1280, 720)): (30, 46, 48, 49, 50),
    }.items()
    for system_id in system_ids
}


def is_prophesee_raw(file: InputFile) -> bool:
    if not file.prefix.startswith(b"%"):
        return False
    return file.suffix == ".raw" or (file.is_binary and bool(_RAW_HEADER_KEY.search(file.prefix)))


class PropheseeRawReader(FixedRecordReader):
    time_unit = "us"
    decoder_errors = (ValueError, RuntimeError)

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        super().__init__(file, options)
        header = read_prophesee_header(file, data_may_resemble_text=True)
        # Other makers assign their own system IDs.
        integrator = header.fields.get("integrator_name") or header.fields.get("camera_integrator_name")
        system = (
            _SYSTEMS.get(header.fields.get("system_id", "")) if integrator in (None, "Prophesee") else None
        )
        self._encoding = _parse_encoding(header.fields) or (system.encoding if system else None)
        if self._encoding is None:
            raise file.make_error(
                "cannot be decoded: its header gives no encoding and no known system_ID; "
                "add the line `% evt 2.0` or `% evt 3.0` to the header"
            )
        if self._encoding not in _DECODERS:
            raise file.make_error(
                f"is encoded as {self._encoding}, not a format we read; convert it to EVT2, EVT3 or DAT"
            )
        self.sensor = header.sensor or (system.sensor if system else None)
        self.description = f"{self._encoding} camera recording: x, y, t in us, and polarity"
        self._decoder = _DECODERS[self._encoding](self._import_library("eventcv", "cameras"), file.resources)
        self._word_count = self._locate_records(header.size, self._decoder.word_dtype)

    @override
    def read_batches(self) -> Iterator[Array]:
        for words in self._read_records():
            yield from self._decoder.decode(words)
        if self._word_count and not self._decoder.has_time_base:
            raise self.file.make_error(
                f"has no time-high word among its {self._word_count:,} words, so it is damaged or not {self._encoding}"
            )


def _parse_encoding(fields: dict[str, str]) -> str | None:
    if "format" in fields:
        name = fields["format"].partition(";")[0].strip().upper()
    elif "evt" in fields:
        name = f"EVT{fields['evt']}"
    else:
        return None
    return "EVT2.1" if name == "EVT21" else name.removesuffix(".0")
