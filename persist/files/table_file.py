"""Opens a file that holds one small array, such as a bank or a mask, as .npy or as text."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from persist.files.errors import translate_read_errors
from persist.files.formats.npy import open_npy_array
from persist.files.formats.registry import NPY, TEXT, identify_format
from persist.files.input_file import InputFile
from persist.files.npy_array import NpyArray
from persist.files.text.table import TextTable


@contextmanager
def open_table(path: Path) -> Iterator[NpyArray | TextTable]:
    with translate_read_errors(path), InputFile(path) as file:
        file_format = identify_format(file)
        if file_format is NPY:
            yield open_npy_array(file)
        elif file_format is TEXT:
            yield TextTable(file)
        else:
            raise file.make_error(f"is {file_format.name}; save a bank or a mask as .npy or as text")
