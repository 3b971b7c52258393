"""Assigns the roles x, y, t and p to a table's columns: from `--columns`, else the names, else the values."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from persist.data.column_names import get_role, get_roles
from persist.data.integers import is_integer_valued
from persist.errors import InputError
from persist.files.decoding.polarity import detect_polarity_encoding
from persist.files.errors import make_file_error

type FloatColumn = NDArray[np.float64]
type Roles = tuple[str, ...]  # one for each column: x, y, t, p, or _ for a skipped column

# Eight random numbers are sorted with a probability of 1/40,320, so from this count on order is evidence.
_MIN_ROWS_FOR_ORDER = 8
# Detectors deliver times slightly out of order. A long column may decrease by this fraction of its range.
_MAX_JITTER_FRACTION = 0.1
_MIN_ROWS_FOR_JITTER = 32
# The largest x and y of one sensor differ by less than this factor.
_MAX_COORDINATE_RATIO = 1000


class ColumnLayout(NamedTuple):
    roles: Roles
    reason: str

    @property
    def indices(self) -> dict[str, int]:
        """The column index of each role, in the order x, y, t, p."""
        return {role: self.roles.index(role) for role in "xytp" if role in self.roles}


def parse_columns_option(columns: str) -> Roles:
    roles = tuple("_" if name.strip() == "_" else get_role(name) or "?" for name in columns.split(","))
    if "?" in roles or not _are_roles_complete(roles):
        raise InputError(
            f"--columns {columns!r} must name x, y and t once each, p at most once, "
            "and _ for any column to skip, as in --columns t,x,y,p"
        )
    return roles


def choose_layout(
    path: Path,
    column_count: int,
    requested_roles: Roles | None,
    names: list[str] | None,
    read_sample: Callable[[], list[FloatColumn]],
) -> ColumnLayout:
    """Returns the layout. `read_sample` is called only if the values must decide it."""
    if requested_roles:
        if len(requested_roles) != column_count:
            raise make_file_error(
                path,
                f"has {column_count} columns, but --columns names {len(requested_roles)}; "
                "name each, with _ to skip one",
            )
        return ColumnLayout(requested_roles, "from --columns")
    try:
        if names and get_roles(names):
            return _infer_from_names(names, column_count)
        if column_count == 3:
            return _infer_three_columns(read_sample())
        if column_count == 4:
            return _infer_four_columns(read_sample())
        raise _AmbiguousLayoutError(f"has {column_count} columns, and none is named x, y or t")
    except _AmbiguousLayoutError as error:
        example = "t,x,y" if column_count == 3 else "t,x,y,p" + ",_" * min(column_count - 4, 8)
        raise make_file_error(
            path, f"{error}; say which column is which, as in --columns {example}"
        ) from None


class _AmbiguousLayoutError(Exception):
    pass


def _are_roles_complete(roles: Roles) -> bool:
    return all(roles.count(role) == 1 for role in "xyt") and roles.count("p") <= 1


def _infer_from_names(names: list[str], column_count: int) -> ColumnLayout:
    if len(names) != column_count:
        raise _AmbiguousLayoutError(
            f"its header names {len(names)} columns, but its rows have {column_count}"
        )
    roles = tuple(get_role(name) or "_" for name in names)
    if not _are_roles_complete(roles):
        raise _AmbiguousLayoutError(f"the names {', '.join(names)!r:.200} do not give x, y and t once each")
    return ColumnLayout(roles, "from the names in the file")


def _infer_three_columns(columns: list[FloatColumn]) -> ColumnLayout:
    x, y, t = columns
    is_t_ordered = _is_nondecreasing(t)
    for column_number, candidate, other in ((1, x, y), (2, y, x)):
        if not _is_increasing(candidate):
            continue
        has_enough_rows = np.isfinite(candidate).sum() >= _MIN_ROWS_FOR_ORDER
        others_are_pixels = (
            is_integer_valued(t)
            and _is_coordinate_pair(other, t)
            and not _is_coordinate_pair(other, candidate)
        )
        if is_t_ordered:
            is_candidate_time = (
                has_enough_rows
                and others_are_pixels
                and not _is_increasing(t)
                and not _is_nondecreasing(other)
            )
        else:
            is_candidate_time = has_enough_rows or (others_are_pixels and len(t) >= 3)
        if is_candidate_time:
            raise _AmbiguousLayoutError(
                f"may not be x,y,t: column {column_number} rises like time and column 3 does not"
            )
    if not is_t_ordered and len(t) >= _MIN_ROWS_FOR_ORDER and _is_polarity(t):
        raise _AmbiguousLayoutError("may not be x,y,t: column 3 looks like polarity, not time")
    return ColumnLayout(("x", "y", "t"), "the default for three unnamed columns")


def _infer_four_columns(columns: list[FloatColumn]) -> ColumnLayout:
    if not len(columns[0]):
        return ColumnLayout(("x", "y", "t", "p"), "the file has no particles")
    polarity_indices = [index for index, column in enumerate(columns) if _is_polarity(column)]
    if not polarity_indices:
        polarity_indices = [index for index, column in enumerate(columns) if _is_other_polarity(column)]
    time_indices = [index for index, column in enumerate(columns) if _is_nondecreasing(column)]
    pairs = [(t, p) for t in time_indices for p in polarity_indices if t != p]
    if not polarity_indices:
        raise _AmbiguousLayoutError("none of its four unnamed columns looks like polarity (0/1 or -1/+1)")
    if not pairs:
        raise _AmbiguousLayoutError("none of its four unnamed columns rises like time")
    if len(pairs) > 1:
        raise _AmbiguousLayoutError("more than one of its four unnamed columns could be time or polarity")
    t, p = pairs[0]
    x, y = (index for index in range(4) if index not in (t, p))
    if y != x + 1 or not _is_coordinate_pair(columns[x], columns[y]):
        raise _AmbiguousLayoutError(
            f"column {t + 1} rises, but columns {x + 1} and {y + 1} do not look like x and y"
        )
    role_by_index = {x: "x", y: "y", t: "t", p: "p"}
    return ColumnLayout(
        tuple(role_by_index[index] for index in range(4)),
        f"from the values: column {t + 1} rises like time and column {p + 1} looks like polarity",
    )


def _is_polarity(column: FloatColumn) -> bool:
    others = column[column != 1]
    return not len(others) or bool(others[0] in (0, -1) and (others == others[0]).all())


def _is_other_polarity(column: FloatColumn) -> bool:
    """Returns True for two values such as 1/2 or 0/255."""
    return len(np.unique(column)) == 2 and detect_polarity_encoding(column) is not None


def _is_nondecreasing(column: FloatColumn) -> bool:
    """Returns True if the finite values are sorted, apart from jitter and isolated outliers."""
    values = column[np.isfinite(column)] / 2  # halved, so that differences cannot overflow
    if _is_sorted_within_jitter(values):
        return True
    if len(values) < _MIN_ROWS_FOR_JITTER:
        return False
    # The median of three neighbours removes an isolated outlier.
    lower = np.minimum(values[:-2], values[2:])
    upper = np.maximum(values[:-2], values[2:])
    medians = np.clip(values[1:-1], lower, upper)
    return bool(medians[-1] > medians[0]) and _is_sorted_within_jitter(medians)


def _is_sorted_within_jitter(values: FloatColumn) -> bool:
    max_decrease = (np.maximum.accumulate(values) - values).max(initial=0)
    if max_decrease == 0:
        return True
    if len(values) < _MIN_ROWS_FOR_JITTER:
        return False
    # With the full range, one very large last value would make any disorder count as jitter.
    low, high = np.quantile(values, (0.05, 0.95))
    return bool(max_decrease <= _MAX_JITTER_FRACTION * (high - low))


def _is_increasing(column: FloatColumn) -> bool:
    values = column[np.isfinite(column)]
    # In a long column the first or last value may be an outlier.
    inner = values[1:-1] if len(values) >= _MIN_ROWS_FOR_JITTER else values
    return bool(len(values) and (values[-1] > values[0] or inner[-1] > inner[0])) and _is_nondecreasing(
        values
    )


def _is_coordinate_pair(first: FloatColumn, second: FloatColumn) -> bool:
    """Returns True if the two columns could be the coordinates of one sensor."""
    maxima = [float(np.abs(column[np.isfinite(column)]).max(initial=1)) for column in (first, second)]
    has_same_kind = is_integer_valued(first) == is_integer_valued(second)
    return has_same_kind and max(maxima) < min(maxima) * _MAX_COORDINATE_RATIO
