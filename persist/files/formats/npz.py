"""NumPy .npz archives: arrays named x, y and t, or one array of rows."""

import zipfile
import zlib
from functools import partial
from io import BufferedIOBase
from typing import cast

from persist.data.column_names import get_role
from persist.errors import InputError
from persist.files.decoding.array_reader import ArrayReader
from persist.files.decoding.reader import ReadOptions, parse_sensor_size
from persist.files.input_file import InputFile
from persist.files.npy_array import NpyArray

ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")


def is_npz(file: InputFile) -> bool:
    if not file.prefix.startswith(ZIP_MAGICS):
        return False
    first_name_length = int.from_bytes(file.prefix[26:28], "little")
    return file.suffix == ".npz" or file.prefix[30 : 30 + first_name_length].endswith(b".npy")


class NpzReader(ArrayReader):
    has_streams = True
    decoder_errors = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError)

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        super().__init__(file, options)
        file.require_size("a .npz")
        self._archive = file.resources.enter_context(zipfile.ZipFile(file.stream))
        # A member's checksum covers all its rows, so it is verified before the first row is passed on.
        if (damaged_name := self._archive.testzip()) is not None:
            raise file.make_error(f"its member {damaged_name} is damaged; copy or save the file again")
        arrays = self._open_arrays()
        path, table = self._select_table(arrays)
        self._open_table(table)
        if path != "/":
            self.description = f"array {path!r}: {self.description}"
        lengths = [arrays[name] for name in ("width", "height") if name in arrays and not arrays[name].shape]
        if len(lengths) == 2:
            self.sensor = parse_sensor_size(*(length.read_scalar() for length in lengths))

    def _open_arrays(self) -> dict[str, NpyArray]:
        arrays = {}
        for member in self._archive.infolist():
            name = member.filename.removesuffix(".npy")
            open_stream = partial(self._open_member, member)
            try:
                arrays[name] = NpyArray(self.file.path, open_stream(), member.file_size, open_stream)
            except InputError:
                # Other members, such as pickled metadata, are not needed.
                if get_role(name) or len(self._archive.infolist()) == 1:
                    raise
        return arrays

    def _open_member(self, member: zipfile.ZipInfo) -> BufferedIOBase:
        return cast(BufferedIOBase, self.file.resources.enter_context(self._archive.open(member)))
