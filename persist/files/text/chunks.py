"""Splits a text stream into chunks of complete lines."""

from io import BufferedIOBase, IncrementalNewlineDecoder
from typing import NamedTuple

from persist.files.input_file import InputFile

CHUNK_BYTES = 1 << 20
MAX_LINE_BYTES = 1 << 20
TAIL_BYTES = 1 << 14

_ENCODING_MESSAGE = (
    "is not UTF-8 text, so not a format we read; save it as UTF-8 (CSV UTF-8 in Excel) or as .npy"
)


class Chunk(NamedTuple):
    first_line_number: int
    text: str  # each line ends with a line feed

    def split_lines(self) -> list[str]:
        return self.text.split("\n")[:-1]

    def skip_lines(self, line_count: int) -> "Chunk":
        return Chunk(self.first_line_number + line_count, self.text.split("\n", line_count)[-1])


class DecompressedText(NamedTuple):
    stream: BufferedIOBase
    tail: bytes  # the last TAIL_BYTES


class ChunkReader:
    """Reads the text of `file`, or of `decompressed` if the file is compressed."""

    def __init__(self, file: InputFile, decompressed: DecompressedText | None = None) -> None:
        self._file = file
        self._decompressed = decompressed
        self._stream = decompressed.stream if decompressed else file.stream
        self._line_number = 1
        self._partial_line = b""
        self._is_at_end = False

    @property
    def fraction(self) -> float:
        size = self._file.size
        return min(self._file.stream.tell() / size, 1.0) if size else 0.0

    def read_chunk(self) -> Chunk | None:
        """Returns the next chunk, or None after the last. An empty file has one chunk."""
        if self._is_at_end:
            return None
        new_data = self._stream.read(CHUNK_BYTES)
        data = self._partial_line + new_data
        self._is_at_end = len(new_data) < CHUNK_BYTES
        if self._is_at_end:
            return self._decode(data, self._line_number)
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1  # a final CR may be half of a CRLF
        chunk = self._decode(data[:end], self._line_number)
        self._partial_line = data[end:]
        self._line_number += chunk.text.count("\n")
        if len(self._partial_line) >= MAX_LINE_BYTES:
            raise self._file.make_error("the line is over 1 MiB long; save one row a line", self._line_number)
        return chunk

    def read_tail(self) -> Chunk | None:
        """Returns the last lines, numbered from 1, if they are unread and the file is not a pipe."""
        size = self._file.size
        if size is None or self._is_at_end:
            return None
        if self._decompressed:
            data = self._decompressed.tail
        else:
            data = self._file.read_at(max(size - TAIL_BYTES, 0), TAIL_BYTES)
        return self._decode(b"\n".join(data.splitlines()[1:]), 1)

    def _decode(self, data: bytes, first_line_number: int) -> Chunk:
        invalid_offset = data.find(0)  # UTF-16 without a byte-order mark is valid UTF-8 with NUL characters
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            invalid_offset = error.start
        if invalid_offset >= 0:
            line_number = first_line_number + data.count(b"\n", 0, invalid_offset)
            raise self._file.make_error(_ENCODING_MESSAGE, line_number)
        text = IncrementalNewlineDecoder(None, translate=True).decode(text, final=True)
        if text and not text.endswith("\n"):
            text += "\n"
        return Chunk(first_line_number, text)
