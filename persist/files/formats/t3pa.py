"""Timepix3 .t3pa text from Advacam's PIXet."""

import re
from collections.abc import Iterator
from typing import override

import numpy as np

from persist.files.decoding.reader import ReadOptions
from persist.files.decoding.timepix import Hits, TimepixReader
from persist.files.input_file import InputFile
from persist.files.text.table import TextTable

_DTYPE_BY_NAME = {"Matrix Index": "u4", "ToA": "i8", "ToT": "u2", "FToA": "u1", "Overflow": "u1"}
_HEADER = b"Index\tMatrix Index\tToA\tToT\tFToA\tOverflow"
# Rows that are not hits: the start and end of lost data, in the matrix index, and a trigger's time stamp.
_DATA_LOSS_OVERFLOW = 1
_DATA_LOSS_INDICES = (0x74, 0x75)
_TRIGGER_OVERFLOW = 10


def is_t3pa(file: InputFile) -> bool:
    has_text = bool(file.prefix.strip()) and not file.is_binary
    return file.prefix.startswith(_HEADER) or (file.suffix == ".t3pa" and has_text)


class T3paReader(TimepixReader):
    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        super().__init__(file, options)
        self.description = "Timepix3 text: chip-local x and y, t in ns, and tot in ticks of 25 ns"
        if file.prefix.strip() == _HEADER:
            self._table = None
            self.description += "; the file ends after its header"
            return
        self._table = TextTable(file)
        names = [_normalize_name(name) for name in self._table.names or []]
        if missing := [name for name in _DTYPE_BY_NAME if names.count(_normalize_name(name)) != 1]:
            raise file.make_error(
                f"its header must name these columns of a .t3pa file once: {', '.join(missing)}"
            )
        self._dtypes = {names.index(_normalize_name(name)): dtype for name, dtype in _DTYPE_BY_NAME.items()}

    @override
    def _read_hits(self) -> Iterator[Hits]:
        if (table := self._table) is None:
            return
        for chunk in table.read_chunks():
            columns = table.parse_columns(chunk, [self._dtypes])
            matrix_index, toa, tot, fine_toa, overflow = columns.values()
            chip = matrix_index >> 16
            hits = Hits(matrix_index & 0xFF, matrix_index >> 8 & 0xFF, toa, fine_toa, tot, chip)
            is_hit = overflow == chip  # a device with several chips repeats the chip's index there
            if not is_hit.all():
                is_data_loss = (overflow == _DATA_LOSS_OVERFLOW) & np.isin(matrix_index, _DATA_LOSS_INDICES)
                is_known = is_hit | is_data_loss | (overflow == _TRIGGER_OVERFLOW)
                if not is_known.all():
                    index = int(is_known.argmin())
                    message = f"Overflow={overflow[index]} is unknown for Matrix Index={matrix_index[index]}"
                    raise table.make_row_error(
                        chunk, index, f"{message}; correct the line, or put # before it"
                    )
                hits = Hits(*(values[is_hit] for values in hits))
            self.fraction = table.fraction
            yield hits


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
