"""Reads a table by its column names: pandas, Polars, Arrow, a mapping of columns, or records.

Those libraries are recognized by their attributes, and never imported.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from persist.array_types import Array
from persist.data.arrays import as_array, require_exact_integers
from persist.data.column_names import get_role, parse_column_name
from persist.errors import InputError

FIELDS = ("x", "y", "t")
_TIME_UNIT_KEY = "time_unit"  # in the metadata of a batch's dtype, which slices and copies keep


class _Table(NamedTuple):
    labels: Sequence[Any]
    get_column: Callable[[Any], Any]  # takes a label


class _ColumnRoles(NamedTuple):
    indices: dict[str, int]  # by role
    time_unit: str | None


def is_table(value: object) -> bool:
    """Returns whether `value` is a data frame or a mapping of columns, and so not a sequence of batches."""
    return not isinstance(value, list | tuple) and _open_table(value) is not None


def read_table(value: object) -> tuple[Array, bool] | None:
    """Returns the records of a table and whether it was one particle, or None if `value` is no table.

    The records have the fields x, y and t, then p if there is polarity, then the other numeric columns.
    """
    table = _open_table(value)
    return None if table is None else _build_records(table)


def rename_fields(records: Array) -> tuple[Array, bool]:
    """Like `read_table`, for a structured array whose fields have other names than x, y and t."""
    names = records.dtype.names or ()
    _require_named_role(names)
    return _build_records(_Table(names, records.__getitem__))


def get_column_time_unit(dtype: np.dtype[Any]) -> str | None:
    """Returns the unit that a batch's time column stated by its name or type. It may be an unsupported one."""
    return None if dtype.metadata is None else dtype.metadata.get(_TIME_UNIT_KEY)


@lru_cache
def find_polarity_field(names: tuple[str, ...]) -> str | None:
    """Returns "p" if it is among `names`, else the first name that stands for polarity."""
    return "p" if "p" in names else next((name for name in names if get_role(name) == "p"), None)


def _open_table(value: Any) -> _Table | None:
    kind = type(value)
    if kind is list or kind is tuple:
        if value and _has_named_fields(value[0]) and len(set(map(type, value))) == 1:
            return _Table(value[0]._fields, lambda name: [getattr(row, name) for row in value])
        return None
    if isinstance(value, Mapping):
        _require_named_role(list(map(str, value)))
        return _Table(list(value), value.__getitem__)
    if _has_named_fields(value):
        return _Table(value._fields, partial(getattr, value))
    # Attributes are looked up on the type, because pandas also exposes columns as attributes.
    if hasattr(kind, "column_names"):  # Arrow
        return _Table(value.column_names, value.__getitem__)
    if hasattr(kind, "collect_schema") and not hasattr(kind, "__len__"):
        raise InputError(f"a {kind.__name__} holds no particles yet; call collect() on it")
    if hasattr(kind, "columns"):  # pandas and Polars
        return _Table(list(value.columns), value.__getitem__)
    if hasattr(kind, "iloc") and any(get_role(str(label)) for label in value.index):  # a row of pandas
        return _Table(list(value.index), value.__getitem__)
    return None


def _has_named_fields(value: Any) -> bool:
    """Returns whether `value` is a named tuple, such as a row of `DataFrame.itertuples`, that names a role."""
    return isinstance(value, tuple) and any(map(get_role, getattr(value, "_fields", ())))


def _require_named_role(names: Sequence[str]) -> None:
    """Only a data frame has labels that its author may not have chosen, and so may be read by position."""
    if not any(map(get_role, names)):
        raise _make_names_error(names)


def _make_names_error(names: Sequence[str]) -> InputError:
    return InputError(
        "particles with named columns need distinct names, with the fields x, y and t once each, but have "
        f"{', '.join(names) or 'none':.200}; rename them, or pass an (N, 3) array"
    )


@lru_cache
def _assign_roles(names: tuple[str, ...]) -> _ColumnRoles:
    """As in a file, three columns of which none names a role are x, y and t. An exact name takes precedence."""
    roles = [get_role(name) for name in names]
    if len(set(names)) < len(names):
        raise _make_names_error(names)
    if len(names) == len(FIELDS) and not any(roles):
        roles = list(FIELDS)
    indices = {}
    for role in FIELDS:
        matches = [index for index, column_role in enumerate(roles) if column_role == role]
        if role in names:
            matches = [names.index(role)]
        if len(matches) != 1:
            raise _make_names_error(names)
        indices[role] = matches[0]
    if (polarity_name := find_polarity_field(names)) is not None:
        indices["p"] = names.index(polarity_name)
    return _ColumnRoles(indices, parse_column_name(names[indices["t"]]).unit)


def _build_records(table: _Table) -> tuple[Array, bool]:
    names = tuple(map(str, table.labels))
    indices, time_unit = _assign_roles(names)
    fields = {}
    for role in FIELDS:
        fields[role] = _read_column(table.get_column(table.labels[indices[role]]), names[indices[role]])
    if fields["t"].dtype.kind in "mM":
        fields["t"], time_unit = _convert_to_ticks(fields["t"], names[indices["t"]])
    shape = fields["t"].shape
    for role, values in fields.items():
        name = names[indices[role]]
        if values.dtype.kind not in "iuf":
            raise InputError(f"column {name!r} must hold real numbers of at most 64 bits, not {values.dtype}")
        if values.shape != shape or values.ndim > 1:
            raise InputError(
                f"columns must be one-dimensional and of one length, but {name!r} has shape {values.shape} "
                f"and {names[indices['t']]!r} has shape {shape}"
            )
    if "p" in indices:
        polarity = _read_optional_column(table, indices["p"], shape)
        # NaN makes an unreadable polarity an error only for callers that use it.
        fields["p"] = np.full(shape, np.nan) if polarity is None else polarity
    for index, name in enumerate(names):
        if name and index not in indices.values():
            attribute = _read_optional_column(table, index, shape)
            if attribute is not None:
                fields[name] = attribute
    layout = [(name, values.dtype) for name, values in fields.items()]
    dtype = np.dtype(layout, align=True)
    if time_unit is not None:
        dtype = np.dtype(layout, align=True, metadata={_TIME_UNIT_KEY: time_unit})
    records = np.empty(fields["t"].size, dtype)
    for name, values in fields.items():
        records[name] = values
    return records, not shape


def _read_column(column: Any, name: str) -> Array:
    """Nulls are refused first: the libraries would convert them to NaN, and round the column's integers."""
    if null_count := _count_nulls(column):
        raise InputError(f"column {name!r} has nulls, in {null_count:,} of its rows; fill or drop them first")
    values = as_array(column, f"column {name!r} must hold one number a particle")
    if isinstance(column, list | tuple) and values.dtype.kind == "f" and values.ndim == 1:
        require_exact_integers(column, values)
    return values


def _read_optional_column(table: _Table, index: int, shape: tuple[int, ...]) -> Array | None:
    """Returns None unless the column has one real number for each particle."""
    label = table.labels[index]
    try:
        values = _read_column(table.get_column(label), str(label))
    except InputError:
        return None
    return values if values.shape == shape and values.dtype.kind in "biuf" else None


def _count_nulls(column: Any) -> int:
    """NaN in a column of NumPy floats is a value, as it is in an array."""
    kind = type(column)
    if hasattr(kind, "null_count"):  # a property in Arrow, and a method in Polars
        return int(column.null_count() if callable(column.null_count) else column.null_count)
    if hasattr(kind, "isna") and not isinstance(column.dtype, np.dtype):  # a nullable column of pandas
        return int(column.isna().sum())
    return 0


def _convert_to_ticks(times: Array, name: str) -> tuple[Array, str]:
    """Returns the integers of datetime64 or timedelta64 values, and their unit."""
    if np.isnat(times).any():
        raise InputError(f"column {name!r} has nulls (NaT); fill or drop them first")
    unit, multiple = np.datetime_data(times.dtype)
    return times.astype(np.int64), unit if multiple == 1 else f"{multiple}{unit}"
