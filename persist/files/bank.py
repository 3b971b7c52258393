"""Reads and writes a bank of 3x3 matrices."""

import re
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from persist.data.matrices import attach_time_unit
from persist.data.time_units import TIME_UNITS
from persist.files.errors import make_file_error
from persist.files.npy_array import REAL_KINDS, NpyArray
from persist.files.npy_writer import NpyWriter
from persist.files.table_file import open_table
from persist.files.text.table import TextTable
from persist.limits import MAX_MATRICES

_TOO_MANY_MESSAGE = f"holds more than the limit of {MAX_MATRICES:,} matrices; split the bank"
_NOT_FINITE_MESSAGE = "holds NaN or infinity, and a bank must be finite; correct or remove that matrix"
_ELEMENT_NAME = re.compile(r"\D*(\d)\D*(\d)\D*")  # as in m01 or a_1_2
_TIME_UNIT_COMMENT = re.compile(rb"# time_unit: (\S*)\s*$")  # at the end of a .npy header


def read_bank(path: Path) -> NDArray[np.float64]:
    """Returns the (M, 3, 3) bank in a .npy file, or in text with nine numbers a row or one 3x3 table.

    If the file states the unit of the times that the bank is for, the array has it as `time_unit`.
    """
    with open_table(path) as table:
        bank = _read_npy_bank(table) if isinstance(table, NpyArray) else _read_text_bank(table)
    if not len(bank):
        raise make_file_error(path, "holds no matrices; a bank needs at least one, as nine numbers in a row")
    return bank


def write_bank(path: Path, bank: NDArray[np.float64], time_unit: str) -> None:
    """Writes a .npy file that `np.load` opens, and from which `read_bank` also reads `time_unit`."""
    with NpyWriter(path, (3, 3), np.float64, comment=f"time_unit: {time_unit}") as writer:
        writer.write(bank)


def _read_time_unit(array: NpyArray) -> str | None:
    match = _TIME_UNIT_COMMENT.search(array.read_header_bytes())
    unit = match[1].decode("latin-1") if match else None
    if unit is not None and unit not in TIME_UNITS:
        raise make_file_error(array.path, f"states the unknown time unit {unit!r}; make the bank again")
    return unit


def _read_npy_bank(array: NpyArray) -> NDArray[np.float64]:
    shape = array.shape
    if shape not in ((3, 3), (9,)) and shape[1:] not in ((3, 3), (9,)):
        raise make_file_error(array.path, f"has shape {shape}; save a bank as (M, 3, 3), (3, 3) or (M, 9)")
    if array.dtype.kind not in REAL_KINDS:
        raise make_file_error(array.path, f"holds {array.dtype}; save a bank as plain integers or floats")
    if shape[0] > MAX_MATRICES:
        raise make_file_error(array.path, _TOO_MANY_MESSAGE)
    bank = np.ascontiguousarray(array.read_all(), np.float64).reshape(-1, 3, 3)
    if (index := _find_non_finite_matrix(bank)) is not None:
        raise make_file_error(array.path, f"matrix {index} {_NOT_FINITE_MESSAGE}")
    return attach_time_unit(bank, _read_time_unit(array))


def _read_text_bank(table: TextTable) -> NDArray[np.float64]:
    if not table.column_count:
        return np.empty((0, 3, 3))
    if table.column_count == 3 and not table.names and (bank := _read_single_matrix(table)) is not None:
        return bank
    column_indices = _find_element_columns(table)
    parts = []
    matrix_count = 0
    for chunk in table.read_chunks():
        columns = table.parse_floats(chunk, column_indices)
        matrices = np.column_stack(list(columns.values())).reshape(-1, 3, 3)
        matrix_count += len(matrices)
        if matrix_count > MAX_MATRICES:
            raise make_file_error(table.path, _TOO_MANY_MESSAGE)
        if (index := _find_non_finite_matrix(matrices)) is not None:
            raise table.make_row_error(chunk, index, _NOT_FINITE_MESSAGE)
        parts.append(matrices)
    return np.concatenate(parts)


def _read_single_matrix(table: TextTable) -> NDArray[np.float64] | None:
    """Returns a bank of one matrix if the table has exactly three rows. More rows could be a particle file."""
    matrix = np.column_stack(list(table.parse_floats(table.first_chunk, range(3)).values()))
    if len(matrix) != 3 or len(list(islice(table.read_chunks(), 2))) > 1:
        return None
    if not np.isfinite(matrix).all():
        raise make_file_error(table.path, _NOT_FINITE_MESSAGE)
    return matrix[np.newaxis]


def _find_element_columns(table: TextTable) -> list[int]:
    """Returns the nine column indices in row-major order, from the element names if the header has them."""
    elements = sorted(
        ((int(match[1]), int(match[2])), column_index)
        for column_index, name in enumerate(table.names or [])
        if (match := _ELEMENT_NAME.fullmatch(name))
    )
    for base in (0, 1):
        expected_subscripts = [(base + row, base + column) for row in range(3) for column in range(3)]
        if [subscript for subscript, _ in elements] == expected_subscripts:
            return [column_index for _, column_index in elements]
    if table.column_count != 9:
        raise make_file_error(
            table.path,
            f"has {table.column_count} columns; write each matrix as one row of nine numbers, row-major",
            table.first_chunk.first_line_number,
        )
    return list(range(9))


def _find_non_finite_matrix(bank: NDArray[np.float64]) -> int | None:
    is_finite = np.isfinite(bank)
    return None if is_finite.all() else int(is_finite.argmin()) // 9
