"""One rule decides the time unit of files and of arrays; banks and float32 respect it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import persist
from persist import scene
from persist.banks import VelocityGrid, speeds
from persist.data.matrices import attach_time_unit, get_bank_time_unit
from persist.data.particles import ParticleConverter, as_batch
from persist.data.time_units import resolve_time_unit
from persist.files import open_particles
from persist.motion import Scorer
from persist.motion.search import Candidates

GRID = VelocityGrid(speeds(-400, 400, 50), speeds(-400, 400, 50))
X, Y, SECONDS = scene.moving_circle(2000).T
MICROSECONDS = np.rint(SECONDS * 1e6).astype(np.int64)
EPOCH_SECONDS = 1_700_000_000
INFERRED_CASES = {
    "seconds": (SECONDS, "s"),
    "epoch seconds": (SECONDS + EPOCH_SECONDS, "s"),
    "microseconds": (MICROSECONDS, "us"),
    "float microseconds": (MICROSECONDS.astype(float), "us"),
    "epoch microseconds": (MICROSECONDS + EPOCH_SECONDS * 10**6, "us"),
    "fractional epoch microseconds": ((SECONDS + EPOCH_SECONDS) * 1e6, "us"),
    "epoch nanoseconds": (MICROSECONDS * 1000 + EPOCH_SECONDS * 10**9, "ns"),
    "float epoch nanoseconds": ((SECONDS + EPOCH_SECONDS) * 1e9, "ns"),
}
UNCERTAIN_CASES = {
    "fractional nanoseconds": (SECONDS * 1e9, "ns", "years"),
    "fractional microseconds": (SECONDS * 1e6, "us", "hours"),
    "epoch milliseconds": (MICROSECONDS // 1000 + EPOCH_SECONDS * 1000, "ms", "ms since 1970"),
}


def save_events(path, times):
    events = np.rec.fromarrays([X, Y, times], names="x,y,t")
    np.save(path, events)
    return events


def find_velocity(events, **options):
    with Scorer(GRID.bank(), scene.SENSOR, "cpu", **options) as scorer:
        return GRID.velocity(scorer.score(events).winner)


@pytest.mark.parametrize("case", INFERRED_CASES)
def test_file_and_scorer_infer_the_same_unit(case, tmp_path):
    times, unit = INFERRED_CASES[case]
    events = save_events(tmp_path / "in.npy", times)
    with open_particles(tmp_path / "in.npy") as file:
        assert file.require_time_unit() == file.time_unit == unit
        assert file.time_unit_assumed
    assert find_velocity(events) == scene.VELOCITY_PX_S


@pytest.mark.parametrize("case", UNCERTAIN_CASES)
def test_file_and_scorer_ask_for_uncertain_unit(case, tmp_path):
    times, unit, cause = UNCERTAIN_CASES[case]
    events = save_events(tmp_path / "in.npy", times)
    with open_particles(tmp_path / "in.npy") as file:
        assert not file.is_time_unit_reliable
        with pytest.raises(persist.InputError, match=f"in.npy.*{cause}.*--time-unit"):
            file.require_time_unit()
        assert_array_equal(next(file)["t"], times)
    with open_particles(tmp_path / "in.npy", time_unit=unit) as file:
        assert file.require_time_unit() == unit
    with pytest.raises(persist.InputError, match=f"{cause}.*time_unit"):
        find_velocity(events)
    assert find_velocity(events, time_unit=unit) == scene.VELOCITY_PX_S


def test_unsupported_column_unit_is_not_guessed():
    with pytest.raises(persist.InputError, match="'ps' is not supported"):
        find_velocity({"x": X, "y": Y, "t [ps]": MICROSECONDS})


def test_pauses_and_outliers_do_not_change_the_unit():
    times = np.r_[np.nan, 1e18, SECONDS[:1000], SECONDS[1000:] + 86_400]
    assert resolve_time_unit(times).require_unit() == "s"


def test_fractions_between_sampled_times_are_seen():
    times = np.arange(2000.0) // 100
    times[1] = 0.5
    assert resolve_time_unit(times).require_unit() == "s"


def test_scorer_takes_small_integer_valued_floats_as_seconds():
    events = np.array([[10 + 50 * time, 10, time] for time in (0.0, 1.0, 2.0)])
    assert find_velocity(events) == (50, 0)


@pytest.mark.parametrize(
    ("case", "bank_unit", "cause"),
    [
        ("microseconds", "s", "would span"),
        ("seconds", "ns", "would span only"),
        ("epoch seconds", "us", "s since 1970"),
        ("epoch microseconds", "ns", "us since 1970"),
        ("epoch nanoseconds", "us", "ns since 1970"),
    ],
)
def test_bank_unit_is_not_assumed_against_evidence(case, bank_unit, cause):
    times, unit = INFERRED_CASES[case]
    with pytest.raises(persist.InputError, match=f"{cause}.*bank make --time-unit {unit}"):
        resolve_time_unit(times, None, bank_unit).require_unit()
    assert resolve_time_unit(times, bank_unit, bank_unit).require_unit() == bank_unit


@pytest.mark.parametrize(
    ("times", "bank_unit"),
    [(np.arange(5), "s"), (SECONDS * 1e3, "ms"), *(case[:2] for case in UNCERTAIN_CASES.values())],
)
def test_bank_unit_is_assumed_where_plausible(times, bank_unit):
    assert resolve_time_unit(times, None, bank_unit).require_unit() == bank_unit


def test_engine_refuses_stream_in_other_unit(execution_path, tmp_path):
    bank = attach_time_unit(np.eye(3), "s")
    hint = "bank make --time-unit us"
    table = {"x": [1], "y": [2], "t [us]": [3]}
    (tmp_path / "in.csv").write_text("x,y,t [us]\n1,2,3\n")
    with pytest.raises(persist.InputError, match=hint):
        persist.Engine(bank, execution_path, time_unit="us")
    with persist.Engine(np.eye(3), execution_path, time_unit="us") as engine:
        with pytest.raises(persist.InputError, match=hint):
            engine.set_bank(bank)
        assert engine.project(table).tolist() == [[[1, 2, 3]]]
    with persist.Engine(np.eye(3), execution_path) as engine:
        records, _ = as_batch(table)
        engine.project(records)  # caches the dtype, which the swap must invalidate
        engine.set_bank(bank)
        for particles in (records, table):
            with pytest.raises(persist.InputError, match=hint):
                engine.project(particles)
            with pytest.raises(persist.InputError, match=hint):
                list(engine.stream([particles]))
        with open_particles(tmp_path / "in.csv") as file, pytest.raises(persist.InputError, match=hint):
            engine.stream(file)
        assert engine.project([1, 2, 3]).tolist() == [[1, 2, 3]]


def test_scoring_refuses_bank_that_is_not_in_seconds():
    bank = attach_time_unit(GRID.bank(1e-6), "us")
    with pytest.raises(persist.InputError, match="--time-unit s"):
        Scorer(bank, scene.SENSOR, "cpu")
    with pytest.raises(persist.InputError, match="--time-unit s"):
        Candidates(bank=bank)


def test_rescaled_bank_has_no_unit():
    bank = attach_time_unit(GRID.bank(), "s")
    assert type(bank * 2) is np.ndarray
    assert type(bank.sum()) is np.float64
    assert get_bank_time_unit(bank) == "s"
    bank *= 2
    assert get_bank_time_unit(bank) is None
    assert_array_equal(bank, 2 * GRID.bank())


@pytest.mark.parametrize(
    ("times", "time_unit"),
    [
        (EPOCH_SECONDS + np.arange(1000) / 1000, None),
        (EPOCH_SECONDS * 1e6 + np.arange(1000), None),
        (EPOCH_SECONDS * 1e3 + np.arange(1000), None),
        (100_000 + np.arange(1000) / 1000, None),
        (EPOCH_SECONDS + np.arange(1000.0), "s"),
    ],
)
def test_float32_refuses_to_merge_float_times(execution_path, times, time_unit):
    rows = np.c_[np.ones((1000, 2)), times]
    for particles in (rows, np.asfortranarray(rows), np.rec.fromarrays(rows.T, names="x,y,t")):
        with persist.Engine(np.eye(3), execution_path, "float32", time_unit=time_unit) as engine:
            engine.project(np.zeros_like(particles))
            with pytest.raises(persist.InputError, match=r"float32 would round.*t0.*float64"):
                engine.project(particles)
        with persist.Engine(np.eye(3), execution_path, "float32", t0="first", time_unit=time_unit) as engine:
            assert_array_equal(engine.project(particles)[:, 0, 2], (times - times[0]).astype(np.float32))


@pytest.mark.parametrize(
    ("time", "time_unit"),
    [(30_000.001, None), (1e9 + 1, None), (100_000.123, "ms"), (1e12 + 0.5, "ns"), (np.inf, None)],
)
def test_float32_accepts_rounding_within_a_millisecond(time, time_unit):
    with persist.Engine(np.eye(3)[[2, 2, 2]], "cpu", "float32", time_unit=time_unit) as engine:
        assert engine.project(np.array([1, 2, time]))[0, 2] == np.float32(time)


LARGE_TIMES = st.builds(
    lambda magnitude, offset: magnitude + offset,
    st.sampled_from([0, 2.0**15, -(2.0**16), 2.0**25, 1.7e9, 2.0**35, 1.7e12, 2.0**45, 1.7e15, 1.7e18]),
    st.integers(-3000, 3000) | st.floats(-2, 2),
)


@settings(deadline=None, max_examples=60)
@given(
    st.lists(LARGE_TIMES, min_size=1, max_size=20),
    st.sampled_from([None, "s", "ms", "us", "ns"]),
    st.sampled_from([None, 0.25, 1.7e9, 1.7e12]),
    st.sampled_from(["f4", "f8"]),
)
def test_compiled_conversion_refuses_the_same_times(times, time_unit, t0, input_dtype):
    converter = ParticleConverter("float32", t0, time_unit)
    with persist.Engine(np.eye(3), "cpu", "float32", t0=t0, time_unit=time_unit) as engine:
        for time in times:
            rows = np.array([[1e6 + 0.1, 2, time]], input_dtype)
            try:
                expected = converter.convert_batch(rows)
            except persist.InputError:
                with pytest.raises(persist.InputError, match="would round"):
                    engine.project(rows)
            else:
                assert_array_equal(engine.project(rows)[:, 0], expected)
