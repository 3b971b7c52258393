"""NumPy .npy files: (N, 3), (N, 4) or N records."""

from numpy.lib.format import MAGIC_PREFIX

from persist.files.decoding.array_reader import ArrayReader
from persist.files.decoding.array_table import RowTable
from persist.files.decoding.reader import ReadOptions
from persist.files.input_file import InputFile
from persist.files.npy_array import NpyArray
from persist.files.npy_writer import UNFINISHED_MAGIC


def is_npy(file: InputFile) -> bool:
    return file.prefix.startswith((MAGIC_PREFIX, UNFINISHED_MAGIC)) or file.suffix == ".npy"


def open_npy_array(file: InputFile) -> NpyArray:
    if file.prefix.startswith(UNFINISHED_MAGIC):
        raise file.make_error("is the output of an unfinished run; persist.files.recover() rescues its rows")
    if not file.prefix.startswith(MAGIC_PREFIX):
        raise file.make_error("does not start like a .npy file; save it again with numpy.save")
    return NpyArray(file.path, file.stream, file.require_size("a .npy"))


class NpyReader(ArrayReader):
    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        super().__init__(file, options)
        array = open_npy_array(file)
        if not array.dtype.names and array.shape in ((3,), (0,)):
            array.shape = (array.shape[0] // 3, 3)
        self._open_table(RowTable(file, array))
