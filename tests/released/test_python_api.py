"""The documented import paths, signatures, attributes and exceptions."""

import inspect
import pkgutil
from inspect import Parameter
from unittest.mock import ANY

import numpy as np
import pytest

import persist
from persist import scene
from persist.banks import VelocityGrid, speeds
from persist.clients import Consumer, Producer, set_bank, status
from persist.files import NpyWriter, open_particles
from persist.motion import Scorer
from persist.motion.search import Candidates, Search
from persist.motion.windows import Windows

from .support import (
    BANK,
    PARTICLES,
    TIMEOUT_SECONDS,
    assert_array_identical,
    assert_contains,
    compute_bank_version,
    compute_projections,
)

# Each lambda has the documented signature, without `self`. A name before `/` is undocumented, and may change.
# A default of ANY depends on the machine.
# fmt: off
SIGNATURES = {
    "persist:Engine": lambda bank, backend="auto", dtype="float64", *, t0=None, idle="park", max_sms=ANY,
        lease=ANY, pause=ANY, buffer_bytes=32 << 20, position=0: ...,
    "persist:Engine.project": lambda particles, copy=True: ...,
    "persist:Engine.stream": lambda batches, copy=True, ahead=None: ...,
    "persist:Engine.set_bank": lambda bank: ...,
    "persist:Engine.stats": lambda: ...,
    "persist:Engine.check": lambda: ...,
    "persist:Engine.close": lambda: ...,
    "persist.clients:Producer": lambda address=None, *, transport="auto", key=None, service_key=None,
        connect_timeout=3, t0=None, sensor=None, time_unit=None, replay_bytes=256 << 20: ...,
    "persist.clients:Producer.push": lambda particles, timeout=30, *, polarity=None: ...,
    "persist.clients:Producer.flush": lambda delivered=False, timeout=30: ...,
    "persist.clients:Producer.set_bank": lambda bank, timeout=30: ...,
    "persist.clients:Producer.close": lambda timeout=30: ...,
    "persist.clients:Consumer": lambda address=None, *, transport="auto", key=None, service_key=None,
        connect_timeout=3, on_lag="block", transforms=None: ...,
    "persist.clients:Consumer.receive": lambda timeout=None, *, copy=True, limit=None: ...,
    "persist.clients:Consumer.close": lambda: ...,
    "persist.clients:status": lambda address=None, *, key=None, service_key=None, timeout=3: ...,
    "persist.clients:set_bank": lambda address, bank, *, key=None, service_key=None, timeout=30: ...,
    "persist.files:read_bank": lambda path, /: ...,
    "persist.files:recover": lambda path, /: ...,
    "persist.files:open_particles": lambda path, /, *, columns=None: ...,
    "persist.files:NpyWriter": lambda path, row_shape, dtype, /: ...,
    "persist.files:NpyWriter.write": lambda rows, /: ...,
    "persist.files:NpyWriter.commit": lambda: ...,
    "persist.files:NpyWriter.discard": lambda: ...,
    "persist.files:NpyWriter.keep_partial": lambda: ...,
    "persist.motion:Scorer": lambda bank, sensor, backend="auto", hot_pixels="filter", voting="nearest",
        polarity=False, time_unit=None: ...,
    "persist.motion:Scorer.score": lambda events, polarity=None, *, image=False: ...,
    "persist.motion:Scorer.rescore": lambda bank, image=False: ...,
    "persist.motion.windows:Windows": lambda time_unit, /, *, count=None: ...,
    "persist.motion.windows:Windows.add": lambda events, /: ...,
    "persist.motion.windows:Windows.peek": lambda: ...,
    "persist.motion.windows:Windows.flush": lambda: ...,
    "persist.motion.search:Candidates": lambda: ...,
    "persist.motion.search:Search": lambda candidates, sensor, /: ...,
    "persist.motion.search:Search.find": lambda window, /: ...,
    "persist.banks:speeds": lambda start, stop, step, /: ...,
    "persist.banks:VelocityGrid": lambda vx, vy, /: ...,
    "persist.banks:VelocityGrid.bank": lambda: ...,
    "persist.banks:VelocityGrid.around": lambda index, /: ...,
    "persist.banks:VelocityGrid.velocity": lambda index, /: ...,
    "persist.banks:VelocityGrid.on_edge": lambda index, /: ...,
    "persist.scene:moving_circle": lambda count, /: ...,
    "persist.scene:velocity_bank": lambda: ...,
}
# fmt: on
EXCEPTION_BASES = {
    "Error": Exception,
    "InputError": ValueError,
    "BackendError": RuntimeError,
    "Timeout": TimeoutError,
    "Gap": Exception,
    "Discarded": Exception,
    "Unreachable": ConnectionError,
    "Refused": Exception,
    "Closed": Exception,
    "ProtocolError": Exception,
}
PROJECTIONS = compute_projections(BANK, PARTICLES)
BANK_ATTRIBUTES = {"dtype": "float64", "matrices": 2, "bank_version": compute_bank_version(BANK)}


def assert_attributes(instance, **expected):
    assert {name: getattr(instance, name) for name in expected} == expected


@pytest.mark.parametrize("path", SIGNATURES)
def test_signature(path):
    signature = inspect.signature(pkgutil.resolve_name(path))
    actual = {name: parameter for name, parameter in signature.parameters.items() if name != "self"}
    undocumented = dict(actual)
    for index, expected in enumerate(inspect.signature(SIGNATURES[path]).parameters.values()):
        name = expected.name if expected.kind is Parameter.KEYWORD_ONLY else list(actual)[index]
        parameter = actual[name]
        assert parameter.kind in (expected.kind, Parameter.POSITIONAL_OR_KEYWORD), parameter
        assert parameter.name == expected.name or expected.kind is Parameter.POSITIONAL_ONLY, parameter
        if expected.default is not Parameter.empty:
            assert parameter.default is not Parameter.empty, parameter
            assert parameter.default == expected.default, parameter
        del undocumented[parameter.name]
    for parameter in undocumented.values():
        is_variadic = parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        assert is_variadic or parameter.default is not Parameter.empty, f"{parameter} is a new requirement"


@pytest.mark.parametrize(("name", "base"), EXCEPTION_BASES.items())
def test_exception_bases(name, base):
    assert issubclass(getattr(persist, name), persist.Error)
    assert issubclass(getattr(persist, name), base)


def test_engine_members():
    with persist.Engine(BANK, "cpu", "float64", idle="spin", lease=0.05, pause=0) as engine:
        assert_array_identical(engine.project(PARTICLES), PROJECTIONS)
        assert_array_identical(engine.project(particles=PARTICLES[0], copy=False), PROJECTIONS[0])
        assert_array_identical(np.concatenate(list(engine.stream([PARTICLES]))), PROJECTIONS)
        assert_attributes(engine, t0=None, buffer_particles=ANY, **BANK_ATTRIBUTES)
        expected_stats = {"particles": 5, "launches": 0, "backend": "cpu", "t0": None, **BANK_ATTRIBUTES}
        assert_contains(engine.stats(), expected_stats | dict.fromkeys(["reason", "device", "parked"], ANY))
        engine.set_bank(BANK[1])
        assert_attributes(engine, matrices=1, bank_version=compute_bank_version(BANK[1:]))
        with pytest.raises(persist.InputError):
            engine.project([1, 2])
    with pytest.raises(persist.Closed):
        engine.project(PARTICLES)


def test_engine_subtracts_first_time_from_structured_particles():
    with persist.Engine(BANK, "cpu", t0="first") as engine:
        projections = engine.project(np.rec.fromarrays(PARTICLES.T, names="x,y,t"))
        assert engine.t0 == 0.5
    assert_array_identical(projections, compute_projections(BANK, PARTICLES - [0, 0, 0.5]))


def test_client_members(workspace):
    address = workspace.address
    with pytest.raises(persist.Unreachable):
        Consumer(address, connect_timeout=0)
    workspace.start_service("--store 0.0625")
    description = {"sensor": (240, 180), "time_unit": "s"}
    with (
        Consumer(address, connect_timeout=TIMEOUT_SECONDS) as consumer,
        Producer(address, t0="first", connect_timeout=TIMEOUT_SECONDS, **description) as producer,
    ):
        for client in consumer, producer:
            assert_attributes(client, id=ANY, transport=ANY, silence=ANY, **BANK_ATTRIBUTES)
        producer.push(PARTICLES, polarity=[1, 0])
        producer.flush()
        assert_attributes(producer, position=2, accepted=2, delivered=0)
        block = next(iter(consumer))
        assert_array_identical(block.projections, compute_projections(BANK, PARTICLES - [0, 0, 0.5]))
        assert_array_identical(block.polarity, np.array([1, -1], np.int8))
        assert_attributes(block, producer=producer.id, first=0, t0=0.5, missed=0, **description)
        assert block.bank_version == compute_bank_version(BANK)

        report = status(address, timeout=TIMEOUT_SECONDS)
        for role, client, expected in [
            ("producers", producer, {"accepted": 2, "delivered": 0}),
            ("consumers", consumer, {"on_lag": "block", "lag": 2}),
        ]:
            common = {"id": client.id, "transport": client.transport, "connected": True}
            assert_contains(report[role][0], common | expected)
        assert set_bank(address, BANK[1:]) == compute_bank_version(BANK[1:])
        assert producer.set_bank(BANK) == compute_bank_version(BANK)

    # With no consumer, the store fills and the push times out.
    with (
        pytest.raises(persist.Timeout) as raised,
        Producer(address, connect_timeout=TIMEOUT_SECONDS) as producer,
    ):
        producer.push(np.zeros((100_000, 3)), timeout=0.1)
    assert raised.value.accepted == producer.position


def test_file_members(tmp_path):
    (tmp_path / "events.txt").write_text("0.5 10 20 1\n0.75 11 21 0\n")
    with (
        open_particles(tmp_path / "events.txt", columns="t,x,y,p") as particles,
        persist.Engine(BANK, "cpu") as engine,
        NpyWriter(tmp_path / "out.npy", (2, 3), "float64") as writer,
    ):
        for block in engine.stream(particles):
            writer.write(block)
        assert_attributes(particles, reading=ANY, time_unit="s", time_unit_assumed=True)
        assert_attributes(particles, count=None, sensor=None, fraction=1)
        assert writer.rows == 2
    assert_array_identical(np.load(tmp_path / "out.npy"), PROJECTIONS)


def test_scores_fields():
    bank = [[[1, 0, -vx], [0, 1, 0], [0, 0, 1]] for vx in (0, 100, 200)]
    times = np.arange(0, 100_000, 500)
    events = np.c_[20 + times // 10_000, np.full(len(times), 90), times]
    with Scorer(bank, sensor=(240, 180), backend="cpu") as scorer:
        assert_attributes(scorer, backend="cpu", reason=ANY)
        result = scorer.score(events, image=True)
    assert_attributes(result, winner=1, rest=result.scores[0], events=200, left_out=0, hot_events=0)
    assert result.image.shape == result.raw_image.shape == (180, 240)
    assert result.scores[:2] == pytest.approx([result.raw_image.var(), result.image.var()])


def test_motion_example():
    grid = VelocityGrid(speeds(-400, 400, 50), speeds(-400, 400, 50))
    windows = Windows("s", count=10_000)
    (window,) = windows.add(scene.moving_circle(15_000))
    with Scorer(grid.bank(), sensor=scene.SENSOR, time_unit="s", backend="cpu") as scorer:
        winner = scorer.score(window.events).winner
        finer = grid.around(winner)
        refined_velocity = finer.velocity(scorer.rescore(finer.bank()).winner)
    assert grid.velocity(winner) == (300, -150)
    assert not grid.on_edge(winner)
    assert refined_velocity == pytest.approx((300, -150), abs=25)
    found_velocity = Search(Candidates(), scene.SENSOR, backend="cpu").find(window).velocity
    assert found_velocity == pytest.approx((300, -150), abs=25)
    assert [len(window.events) for window in [*windows.peek(), *windows.flush()]] == [5000, 5000]
    assert scene.SENSOR == (240, 180)
    assert scene.velocity_bank().shape == (1024, 3, 3)
