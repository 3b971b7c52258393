"""What is accepted as particles and as a bank, and that no value changes silently."""

from collections import deque

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import persist
from persist.data.particles import ParticleConverter, as_batch, extract_polarity
from tests.support.gpu import get_gpu_skip_reason

ROWS = np.array([[1.0, 2, 3], [4, 5, 6]])
EPOCH_US = 1_605_537_493_718_345


def create_identity_engine(**options):
    return persist.Engine(np.eye(3), "cpu", **options)


def make_events(times, kind):
    batch = np.zeros(len(times), [("t", kind), ("p", "?"), ("y", "u2"), ("x", "u2")])
    batch["t"] = times
    return batch


def make_unaligned(rows):
    return np.frombuffer(b"\0" + rows.tobytes(), rows.dtype, offset=1).reshape(rows.shape)


@pytest.mark.parametrize(
    "particles",
    [
        ROWS.tolist(),
        ROWS.astype(">f8"),
        ROWS.astype(">i2"),
        ROWS.astype("f2"),
        ROWS.astype(np.longdouble),
        np.asfortranarray(ROWS),
        ROWS[::-1, ::-1].copy()[::-1, ::-1],
        np.repeat(ROWS, 2, axis=1)[:, ::2],
        make_unaligned(ROWS),
        np.ma.array(np.rec.fromarrays(ROWS.T, names="x,y,t").view(np.ndarray)),
        np.array([(3, 1, 2, 1), (6, 0, 5, 4)], [("t", ">i8"), ("p", "i1"), ("y", "f4"), ("x", "u2")]),
    ],
)
def test_any_real_layout_is_accepted(particles):
    with create_identity_engine() as engine:
        for copy in (True, False, True):  # later calls take the short way
            assert_array_equal(engine.project(particles, copy)[:, 0], ROWS, strict=True)
            assert_array_equal(engine.project(particles[1], copy)[0], ROWS[1], strict=True)


@pytest.mark.parametrize(
    ("particles", "cause"),
    [
        (np.zeros((2, 4)), "shape"),
        (np.zeros((2, 3, 3)), "shape"),
        (np.zeros(4), "shape"),
        (5, "shape"),
        ([[1, 2, 3], [1, 2]], "shape"),
        (np.zeros((2, 3), complex), "real"),
        (["a", "b", "c"], "real"),
        ([1, 2, 2**70], "64 bits"),
        (np.zeros(2, [("x", "f8"), ("y", "f8")]), "fields x, y and t"),
        (np.ma.masked_equal(ROWS, 2), "masked"),
        (list(np.ma.masked_equal(ROWS, 2)), "masked"),
        (deque([(0.5, 0.5, 2**53 + 1)]), "t0"),
        ([0.5, 0.5, 2**53 + 1], "t0"),
        ([[0, 0, 2**53 + 1], [0, 0, 0.5]], "rounded"),
        ([2**53 + 1, 0.5, 0.5], "cannot hold exactly"),
        (np.array([0, 0, 2**64 - 1], "u8"), "cannot hold exactly"),
    ],
)
def test_invalid_particles_are_rejected_and_engine_stays_usable(particles, cause):
    with create_identity_engine() as engine:
        engine.project(ROWS)
        with pytest.raises(persist.InputError, match=cause):
            engine.project(particles)
        assert_array_equal(engine.project(ROWS)[:, 0], ROWS)


@pytest.mark.parametrize(
    ("bank", "cause"),
    [
        (np.zeros((0, 3, 3)), "1 to"),
        (np.broadcast_to(np.eye(3), (2**20 + 1, 3, 3)), "1 to"),
        (np.zeros((4, 9)), "shape"),
        (np.stack([np.eye(3), np.full((3, 3), np.inf)]), "matrix 1 .* not finite"),
        (np.full((3, 3), 1e300), "not finite as float32"),
        (np.eye(3, dtype=complex), "real"),
        (np.ma.masked_equal(np.eye(3), 0), "masked"),
    ],
)
def test_invalid_bank_is_rejected(bank, cause):
    with pytest.raises(persist.InputError, match=cause):
        persist.Engine(bank, "cpu", "float32")


@pytest.mark.parametrize(
    "option",
    [{"backend": "tpu"}, {"dtype": "int32"}, {"t0": "last"}, {"t0": np.nan}, {"idle": "nap"}, {"lease": 9}],
)
def test_invalid_option_is_named_in_error(option):
    with pytest.raises(persist.InputError, match=next(iter(option))):
        persist.Engine(np.eye(3), **option)


def test_epoch_times():
    batch = make_events([EPOCH_US, EPOCH_US + 1], "i8")
    with create_identity_engine() as engine:
        assert engine.project(batch)[:, 0, 2].tolist() == [EPOCH_US, EPOCH_US + 1]
    with (
        create_identity_engine(dtype="float32") as engine,
        pytest.raises(persist.InputError, match=r"dtype float32.*t0"),
    ):
        engine.project(batch)
    for t0 in ("first", EPOCH_US):
        with create_identity_engine(dtype="float32", t0=t0) as engine:
            assert engine.project(batch)[:, 0, 2].tolist() == [0, 1]
            assert engine.project([0.5, 0.5, EPOCH_US + 9])[0, 2] == 9
            assert engine.t0 == engine.stats()["t0"] == EPOCH_US


def test_first_t0_is_first_finite_time_of_accepted_batch():
    with create_identity_engine(dtype="float32", t0="first") as engine:
        with pytest.raises(persist.InputError):
            engine.project([[0, 0, 5], [0, 0, 2**40 + 1]])
        engine.project([0, 0, np.nan])
        assert engine.t0 is None
        assert engine.project([[0, 0, np.inf], [0, 0, 2.5], [0, 0, 4]])[1:, 0, 2].tolist() == [0, 1.5]


def test_float32_overflow_is_rejected():
    with (
        create_identity_engine(dtype="float32") as engine,
        pytest.raises(persist.InputError, match="too large"),
    ):
        engine.project([1e300, 0, 0])


@given(st.data(), st.sampled_from(["i1", "u1", "i4", "u4", "i8", "u8", ">i8"]), st.sampled_from(["f4", "f8"]))
def test_integer_times_are_exact_or_rejected(data, kind, dtype):
    whole = st.integers(np.iinfo(kind).min, np.iinfo(kind).max)
    times, t0 = data.draw(st.lists(whole, min_size=1, max_size=4)), data.draw(st.none() | whole)
    expected = [time - (t0 or 0) for time in times]
    holdable = all(int(np.dtype(dtype).type(value)) == value for value in expected)
    fits = not t0 or all(-(2**63) <= value < 2**63 for value in expected)
    try:
        rows = ParticleConverter(dtype, t0).convert_batch(as_batch(make_events(times, kind))[0])
    except persist.InputError:
        assert not (holdable and fits)
    else:
        assert [int(value) for value in rows[:, 2]] == expected


def test_polarity_encodings_are_equivalent():
    for given_as in ([True, False], [1, 0], [1, -1], [1.0, 0.0]):
        assert extract_polarity(ROWS, given_as).tolist() == [1, -1]
    for bad in ([1, 2], [1], [[1], [1, 0]], [np.nan, 1]):
        with pytest.raises(persist.InputError, match="polarity"):
            extract_polarity(ROWS, bad)


def test_oversized_allocation_is_rejected():
    with persist.Engine(np.ones((2**18, 3, 3)), "cpu") as engine:
        with pytest.raises(persist.InputError, match=r"available; use stream"):
            engine.project(np.zeros((10**6, 3)))
        with pytest.raises(persist.InputError, match="one output buffer"):
            engine.project(np.zeros((engine.buffer_particles + 1, 3)), copy=False)


def test_closed_engine_raises_closed():
    with create_identity_engine() as engine:
        engine.project(ROWS[0])
    engine.close()
    for call in (lambda: engine.project(ROWS[0]), lambda: list(engine.stream([ROWS]))):
        with pytest.raises(persist.Closed):
            call()


@pytest.mark.parametrize("name", ["gpu", "launch", "hybrid"])
def test_missing_gpu_raises_backend_error(name):
    if not get_gpu_skip_reason():
        pytest.skip("there is a GPU")
    with pytest.raises(persist.BackendError, match="needs a usable GPU"):
        persist.Engine(np.eye(3), name)
