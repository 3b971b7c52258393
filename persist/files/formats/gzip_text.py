"""Delimited text, compressed with gzip."""

import gzip
import zlib
from typing import override

from persist.files.formats.text import TextReader
from persist.files.input_file import is_binary_data
from persist.files.text.chunks import CHUNK_BYTES, TAIL_BYTES, DecompressedText
from persist.files.text.table import TextTable

MAGIC = b"\x1f\x8b"


class GzipTextReader(TextReader):
    decoder_errors = (gzip.BadGzipFile, zlib.error, EOFError)

    @override
    def _open_table(self) -> TextTable:
        self.file.require_size("gzip")
        stream = self.file.resources.enter_context(gzip.GzipFile(fileobj=self.file.stream))
        if is_binary_data(stream.peek(TAIL_BYTES)):
            raise self.file.make_error("is a gzip archive of binary data, not of text; unpack it first")
        # The checksum covers the whole text, so it is verified before the first row is passed on.
        tail = b""
        while data := stream.read(CHUNK_BYTES):
            tail = (tail + data[-TAIL_BYTES:])[-TAIL_BYTES:]
        stream.rewind()
        return TextTable(self.file, DecompressedText(stream, tail), may_state_sensor=True)
