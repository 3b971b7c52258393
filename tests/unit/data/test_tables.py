"""Tables are read by their column names, exactly as records are."""

from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import persist
from persist import scene
from persist.data.particles import as_batch, extract_polarity
from persist.data.tables import get_column_time_unit
from persist.motion import Scorer
from persist.motion.windows import Windows
from tests.support.scripts import run_script

EPOCH_NS = 1_700_000_000_000_000_001
COLUMNS = {"t": [EPOCH_NS, EPOCH_NS + 2], "x": [10.5, 11.5], "y": [20, 21]}
RELATIVE_ROWS = [[10.5, 20, 0], [11.5, 21, 2]]


def make_records(columns):
    return np.rec.fromarrays(list(columns.values()), names=list(columns)).view(np.ndarray)


def make_chunked_table(columns):
    pyarrow = pytest.importorskip("pyarrow")
    table = pyarrow.table(columns)
    return pyarrow.concat_tables([table[:1], table[1:]])


TABLE_FACTORIES = {
    "dict": dict,
    "pandas": lambda columns: pytest.importorskip("pandas").DataFrame(columns),
    "polars": lambda columns: pytest.importorskip("polars").DataFrame(columns),
    "arrow": make_chunked_table,
    "arrow batch": lambda columns: pytest.importorskip("pyarrow").record_batch(columns),
    "records": make_records,
}


@pytest.fixture(params=TABLE_FACTORIES)
def make_table(request):
    return TABLE_FACTORIES[request.param]


@pytest.mark.parametrize("names", ["t,x,y", "toa,col,row", "Timestamp,X,Y", "t [ns],x_pos,y_pos"])
def test_engine_reads_table_by_name(make_table, names):
    table = make_table(dict(zip(names.split(","), COLUMNS.values(), strict=True)) | {"note": ["a", "b"]})
    with persist.Engine(np.eye(3), "cpu", t0="first") as engine:
        for _ in range(2):  # the second call is converted in compiled code
            assert engine.project(table)[:, 0].tolist() == RELATIVE_ROWS
        assert engine.t0 == EPOCH_NS
        assert [block[:, 0].tolist() for block in engine.stream(table)] == [RELATIVE_ROWS]
        assert [block[:, 0].tolist() for block in engine.stream([table] * 2)] == [RELATIVE_ROWS] * 2


def test_nanoseconds_are_refused_rather_than_rounded(make_table):
    with persist.Engine(np.eye(3), "cpu") as engine, pytest.raises(persist.InputError, match="t0"):
        engine.project(make_table(COLUMNS))


def test_polarity_and_numeric_attributes_are_kept(make_table):
    batch, is_single = as_batch(make_table({"tot": [7, 8], "polarity": [True, False], **COLUMNS}))
    assert not is_single
    assert batch["tot"].tolist() == [7, 8]
    assert extract_polarity(batch, None).tolist() == [1, -1]


def test_scorer_and_windows_read_table_by_name(make_table):
    x, y, seconds = scene.moving_circle(2000).T
    table = make_table({"time_ms": 1000 * seconds, "y": y, "x": x})
    with Scorer(scene.velocity_bank(16), scene.SENSOR, "cpu") as scorer:
        expected_winner = scorer.score(np.c_[x, y, seconds]).winner
        assert scorer.score(table).winner == expected_winner
        (window,) = Windows("ms", count=2000).add(table)
        assert window.span_s == pytest.approx(np.ptp(seconds))
        assert scorer.score(window.events).winner == expected_winner
    with pytest.raises(persist.InputError, match="time column is in ms"):
        Windows("us", count=2000).add(table)


@pytest.mark.parametrize("library", ["pandas", "polars", "arrow"])
@pytest.mark.parametrize("column", ["t", "x", "p"])
def test_nulls_are_refused(library, column):
    columns = {"t": [1, 2], "x": [3, 4], "y": [5, 6], "p": [1, 0]} | {column: [1, None]}
    table = TABLE_FACTORIES[library](columns)
    if library == "pandas":
        table = table.convert_dtypes()
    if column == "p":
        batch, _ = as_batch(table)  # an engine does not use polarity
        with pytest.raises(persist.InputError, match="polarity"):
            extract_polarity(batch, None)
    else:
        with pytest.raises(persist.InputError, match=f"'{column}' has nulls"):
            as_batch(table)


def test_nan_is_a_value(make_table):
    batch, _ = as_batch(make_table(COLUMNS | {"x": [np.nan, 1.0]}))
    assert_array_equal(batch["x"], [np.nan, 1.0])


@pytest.mark.parametrize("time_dtype", ["M8[ns]", "m8[ns]"])
@pytest.mark.parametrize("library", ["dict", "pandas", "polars", "arrow"])
def test_datetime_column_states_its_unit(library, time_dtype):
    make_table = TABLE_FACTORIES[library]
    times = np.array(COLUMNS["t"], time_dtype)
    batch, _ = as_batch(make_table(COLUMNS | {"t": times}))
    assert batch["t"].tolist() == COLUMNS["t"]
    assert get_column_time_unit(batch.dtype) == "ns"
    with pytest.raises(persist.InputError, match="nulls"):
        as_batch(make_table(COLUMNS | {"t": np.array(["NaT", "NaT"], time_dtype)}))


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({}, "have none"),
        ({"a": [1], "b": [2], "c": [3]}, "have a, b, c"),
        ({"x": [1], "y": [2], "z": [3]}, "have x, y, z"),
        ({"x": [1], "y": [2], "toa": [3], "timestamp": [4]}, "once each"),
        (COLUMNS | {"x": [1]}, "of one length"),
        (COLUMNS | {"x": 1}, "of one length"),
        (COLUMNS | {"x": ["1", "2"]}, "real numbers"),
        (COLUMNS | {"x": [1, None]}, "real numbers"),
        (COLUMNS | {"t": [EPOCH_NS, 0.5]}, "would be rounded"),
        (COLUMNS | {"x": np.ma.masked_equal([1, 2], 2)}, "masked"),
    ],
)
def test_invalid_columns_are_refused(columns, cause):
    with pytest.raises(persist.InputError, match=cause):
        as_batch(columns)


def test_exact_name_takes_precedence(make_table):
    batch, _ = as_batch(make_table({"timestamp": [0, 0], **COLUMNS}))
    assert batch["t"].tolist() == COLUMNS["t"]


def test_named_rows_are_read_by_name():
    row = namedtuple("Row", "t x y")(3, 1, 2)
    with persist.Engine(np.eye(3), "cpu") as engine:
        assert engine.project(row).tolist() == [[1, 2, 3]]
        assert engine.project(row._asdict()).tolist() == [[1, 2, 3]]
        assert engine.project([row, row]).tolist() == [[[1, 2, 3]]] * 2
        assert engine.project(pytest.importorskip("pandas").Series(row._asdict())).tolist() == [[1, 2, 3]]


def test_unnamed_data_frame_is_read_by_position():
    pandas = pytest.importorskip("pandas")
    batch, _ = as_batch(pandas.DataFrame([[0.5, 1.5, EPOCH_NS]]))
    assert batch.tolist() == [(0.5, 1.5, EPOCH_NS)]
    with pytest.raises(persist.InputError, match="distinct names"):
        as_batch(pandas.DataFrame([[1, 2, 3, 4]], columns=list("xytt")))


def test_lazy_frame_is_refused():
    with pytest.raises(persist.InputError, match="collect"):
        as_batch(pytest.importorskip("polars").LazyFrame(COLUMNS))


def test_reading_a_table_imports_no_table_library():
    run_script(
        "import sys\n"
        "from persist.data.particles import as_batch\n"
        "as_batch({'t': [1], 'x': [2], 'y': [3]})\n"
        "assert not {'pandas', 'polars', 'pyarrow'} & sys.modules.keys()\n"
    )
