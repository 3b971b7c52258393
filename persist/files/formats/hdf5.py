"""HDF5 files in the DSEC, MVSEC, M3ED and Prophesee layouts, or with any group or records of x, y and t."""

import re
from typing import Any

import numpy as np

from persist.array_types import Array
from persist.data.column_names import get_role, parse_unit
from persist.files.decoding.array_reader import ArrayReader
from persist.files.decoding.prophesee_header import parse_geometry
from persist.files.decoding.reader import ReadOptions, parse_sensor_size
from persist.files.input_file import InputFile

MAGIC = b"\x89HDF\r\n\x1a\n"

_PROPHESEE_ECF_FILTER = 0x8ECF
_MVSEC_PATH = re.compile(r"davis/(left|right)/events")


class _Dataset:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.shape: tuple[int, ...] = dataset.shape or ()
        self.dtype: np.dtype[Any] = dataset.dtype
        self.chunk_row_count: int = dataset.chunks[0] if dataset.chunks else 1

    def read_rows(self, start: int, stop: int) -> Array:
        rows: Array = self._dataset[start:stop]
        return rows


class Hdf5Reader(ArrayReader):
    has_streams = True
    decoder_errors = (OSError, RuntimeError, KeyError, ValueError, TypeError)

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        super().__init__(file, options)
        file.require_size("HDF5")
        self._h5py = self._import_library("h5py", "hdf5")
        self._import_library("hdf5plugin", "hdf5")  # registers Blosc and other compression filters
        # Blocks are read in order and in whole chunks, so a chunk cache would only add memory.
        root = file.resources.enter_context(self._h5py.File(file.path, "r", rdcc_nbytes=0))
        paths: list[str] = []
        root.visit(paths.append)
        path, table = self._select_table(
            {path: _Dataset(item) for path in paths if isinstance(item := root[path], self._h5py.Dataset)}
        )
        node = root[path]
        is_group = isinstance(node, self._h5py.Group)
        columns = {get_role(name): node[name] for name in table.names or []} if is_group else {"t": node}
        for dataset in columns.values():
            self._require_filters(dataset)
        if _MVSEC_PATH.fullmatch(path) and table.names is None and table.column_count == 4:
            table.names = ["x", "y", "t [s]", "p"]
        self._open_table(table)
        self.description = f"HDF5 {'group' if is_group else 'dataset'} {path!r}: {self.description}"
        scopes = [node, node.parent, root]
        self._apply_time_offset(scopes[:2])
        self.time_unit = self.time_unit or _find_time_unit(path, columns["t"], scopes)
        self.sensor = self.sensor or _find_sensor(scopes)

    def _require_filters(self, dataset: Any) -> None:
        properties = dataset.id.get_create_plist()
        for filter_id, *_ in map(properties.get_filter, range(properties.get_nfilters())):
            if not self._h5py.h5z.filter_avail(filter_id):
                name = (
                    "Prophesee's ECF codec" if filter_id == _PROPHESEE_ECF_FILTER else f"filter {filter_id}"
                )
                raise self.file.make_error(
                    f"{dataset.name} is compressed with {name}, which is not installed; "
                    "set HDF5_PLUGIN_PATH to the directory of that HDF5 plugin"
                )

    def _apply_time_offset(self, scopes: list[Any]) -> None:
        """DSEC stores times relative to the scalar `t_offset`."""
        if (dataset := _find_member(scopes, "t_offset")) is None:
            return
        offset = np.asarray(dataset[()])
        if offset.size != 1 or offset.dtype.kind not in "iuf" or offset.item() % 1:
            raise self.file.make_error(f"{dataset.name} must be one integer, but is {offset!r:.60}")
        self._time_offset = int(offset.item())
        self.description += f"; t_offset={self._time_offset} is added to the times"


def _find_member(scopes: list[Any], name: str) -> Any:
    """Returns the member of the first group in `scopes` that has it, or None."""
    return next((scope[name] for scope in scopes if hasattr(scope, "keys") and name in scope), None)


def _get_attribute(node: Any, name: str) -> str:
    """Returns a scalar attribute as text, which is empty if there is none."""
    values = np.ravel(node.attrs.get(name, "")).tolist()
    if len(values) != 1:
        return ""
    return values[0].decode(errors="replace") if isinstance(values[0], bytes) else str(values[0])


def _find_time_unit(path: str, time_dataset: Any, scopes: list[Any]) -> str | None:
    attributes = [_get_attribute(scope, "time_unit") for scope in (time_dataset, *scopes)]
    if time_dataset.ndim == 1 and not time_dataset.dtype.names:
        attributes += [_get_attribute(time_dataset, name) for name in ("units", "unit")]
    if stated := next(filter(None, attributes), None):
        return parse_unit(stated) or stated
    is_dsec = _find_member(scopes, "t_offset") is not None or _find_member(scopes, "ms_to_idx") is not None
    is_m3ed = path.startswith("prophesee/")
    is_prophesee = path == "CD/events"
    return "us" if (is_dsec or is_m3ed or is_prophesee) and time_dataset.dtype.kind != "f" else None


def _find_sensor(scopes: list[Any]) -> tuple[int, int] | None:
    resolution = _find_member(scopes[:1], "calib/resolution")  # M3ED
    if resolution is not None and resolution.shape == (2,):
        return parse_sensor_size(*(f"{length:g}" for length in resolution[()]))
    for scope in scopes:
        sensor = parse_sensor_size(_get_attribute(scope, "width"), _get_attribute(scope, "height"))
        if sensor := sensor or parse_geometry(_get_attribute(scope, "geometry")):
            return sensor
    return None
