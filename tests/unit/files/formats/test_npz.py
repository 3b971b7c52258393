"""Particles from .npz archives."""

import numpy as np
import pytest

from persist import InputError
from persist.files import open_particles
from persist.files.decoding import array_table
from tests.support.event_files import get_columns, make_events, read_rows

EVENTS = make_events()
COLUMNS = {name: EVENTS[name] for name in "xytp"}
LAYOUTS = {
    "columns": COLUMNS,
    "with metadata": COLUMNS | {"notes": np.array({"run": 1}), "poses": np.ones((5, 3))},
    "records": {"event_data": EVENTS},
    "rows": {"arr_0": np.column_stack(get_columns(EVENTS))},
    "fortran rows": {"events": np.array(get_columns(EVENTS)).T, "poses": np.ones((5, 3))},
}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(array_table, "BATCH_BYTES", 1600)
    return tmp_path / "a.npz"


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(path, save, layout):
    save(path, **LAYOUTS[layout], width=240, height=180)
    file, rows = read_rows(path)
    assert (rows, file.count, file.sensor) == (EVENTS.tolist(), len(EVENTS), (240, 180))


def test_several_arrays_are_streams(path):
    np.savez(path, left=EVENTS, right=EVENTS[:5])
    assert read_rows(path, stream="right")[1] == EVENTS[:5].tolist()
    with pytest.raises(InputError, match="2 event streams: 'left', 'right'"):
        open_particles(path)


def test_pickled_column_is_rejected(path):
    np.savez(path, **COLUMNS | {"p": EVENTS["p"].astype(object)})
    with pytest.raises(InputError, match="pickled"):
        open_particles(path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_is_rejected_before_first_batch(path, save):
    save(path, events=make_events(20_000))
    content = bytearray(path.read_bytes())
    content[-1000] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        open_particles(path)
