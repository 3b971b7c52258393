"""The fast path reads array headers and reuses memory. Neither may be observable."""

import inspect
import itertools
import sys
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import persist
from persist.data.particles import ParticleConverter, as_batch
from persist.engine.result_pool import ResultPool
from tests.support.oracle import compute_expected_projections, make_particles, make_scaling_bank
from tests.support.scripts import run_script

DTYPE_NAMES = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "q", "f2", "f4", "f8", "g"]
EDGE_VALUES = [
    0,
    -0.0,
    0.1,
    -1,
    255,
    2**24,
    2**24 + 1,
    -(2**24) - 1,
    2**53,
    2**53 + 1,
    2**63,
    1e39,
    np.nan,
    -np.inf,
]


@pytest.fixture(params=[False, True], ids=["fast path", "python path"])
def python_path_switch(request, monkeypatch):
    monkeypatch.setattr("persist.engine.fast_path.FORCE_PYTHON_PATH", request.param)


class Subclass(np.ndarray):
    pass


def test_compiled_method_follows_python_calling_conventions(execution_path):
    class Counting(persist.Engine):
        calls = 0

        def project(self, *arguments, **options):
            self.calls += 1
            return super().project(*arguments, **options)

    assert list(inspect.signature(persist.Engine.project).parameters) == ["self", "particles", "copy", "out"]
    assert "borrowed" in persist.Engine.project.__doc__
    source = make_particles(1, 2)
    with Counting(make_scaling_bank(3), execution_path) as engine:
        for arguments, options, owned in 2 * [
            ((source,), {}, True),
            ((source, 0), {}, False),
            ((source, np.True_), {}, True),
            ((source,), {"copy": False}, False),
            ((source,), {"".join(["co", "py"]): "yes"}, True),
            ((), {"particles": source}, True),
            ((), {"copy": None, "particles": source}, False),
        ]:
            result = engine.project(*arguments, **options)
            assert (
                np.array_equal(result, compute_expected_projections(source, 3))
                and result.flags.owndata == owned
            )
        assert engine.calls == 14
        for arguments, options in [
            ((), {}),
            ((), {"copy": True}),
            ((source, True, 1), {}),
            ((source, True), {"copy": True}),
            ((source,), {"unknown": True}),
        ]:
            with pytest.raises(TypeError, match="project"):
                engine.project(*arguments, **options)
        with pytest.raises(ValueError, match="ambiguous"):
            engine.project(source, source)
    with pytest.raises(TypeError):
        object.__new__(persist.Engine).project(source)


def test_calls_leak_no_references(execution_path):
    with persist.Engine(make_scaling_bank(3), execution_path) as engine:
        source = make_particles(1, 2)
        watched = engine, source, engine.project(source, False).base, source.dtype
        before = [sys.getrefcount(item) for item in watched]
        for copy in (False, True) * 200:
            engine.project(source, copy), engine.project(source.tolist(), copy)
        after = [sys.getrefcount(item) for item in watched]
    assert np.abs(np.subtract(after, before)).max() < 10


def choose(rng, choices):
    return choices[rng.integers(len(choices))]


def make_random_column(rng, kind, count):
    column = rng.integers(0, 100, count).astype(kind)
    if rng.random() < 0.2:
        with np.errstate(all="ignore"):
            column[rng.integers(count)] = np.array(choose(rng, EDGE_VALUES)).astype(kind)
    return column


def make_random_particles(rng):
    def make_random_dtype():
        return np.dtype(choose(rng, DTYPE_NAMES)).newbyteorder(choose(rng, "=====>"))

    count = choose(rng, [1, 2, 3, 5, 40, 600])
    if rng.random() < 0.5:
        kind, shape = make_random_dtype(), (2 * count, 6)
    else:
        fields = [
            ("x", make_random_dtype()),
            (("row", "y"), make_random_dtype()),
            ("t", make_random_dtype()),
            ("p", "?"),
            ("rgb", "u1", 3),
        ]
        kind = np.dtype([fields[k] for k in rng.permutation(5)], align=bool(rng.integers(2)))
        shape = (2 * count,)
    offset = choose(rng, [0, 0, 1])
    buffer = np.zeros(np.prod(shape) * kind.itemsize + offset, np.uint8)
    if kind.names or rng.random() < 0.6:
        particles = np.ndarray((2 * count, 3)[: len(shape)], kind, buffer, offset, order=choose(rng, "CCF"))
    else:
        particles = np.ndarray(shape, kind, buffer, offset)[:, :: choose(rng, [2, -2, 1])][:, :3]
    particles = particles[:: choose(rng, [1, 1, -1, 2, -2])][:count]
    for column in (particles[name] for name in "xyt") if kind.names else particles.T:
        column[:] = make_random_column(rng, column.dtype, count)
    wrappers = [
        *[np.asarray] * 4,
        lambda array: array[0],
        lambda array: array[0, ...],
        lambda array: np.broadcast_to(array[0, ...], array.shape),
        lambda array: array.view(Subclass),
        lambda array: array.view(np.recarray) if kind.names else np.ma.array(array),
    ]
    return choose(rng, wrappers)(particles)


@pytest.mark.parametrize("t0", [None, "first", 7, -2.0, 0.25, 2**53 + 1])
@pytest.mark.usefixtures("python_path_switch")
def test_random_arrays_match_particle_converter(execution_path, dtype, t0, rng):
    bank, converter = rng.normal(size=(5, 3, 3)), ParticleConverter(dtype, t0)
    with (
        persist.Engine(bank, execution_path, dtype, t0=t0, buffer_bytes=1 << 17) as engine,
        persist.Engine(bank, "cpu", dtype) as reference_engine,
    ):
        calls = [
            engine.project,
            lambda particles: engine.project(particles, copy=False),
            lambda particles: next(engine.stream([particles])),
            lambda particles: next(engine.stream([particles], copy=False)),
        ]
        for _ in range(150):
            particles = make_random_particles(rng)
            try:
                expected = reference_engine.project(converter.convert_batch(as_batch(particles)[0]).copy())
            except persist.InputError:
                expected = None
            for call in (choose(rng, calls) for _ in range(3)):  # the first call caches the dtype
                if expected is None:
                    with pytest.raises(persist.InputError):
                        call(particles)
                else:
                    result, numbers = call(particles).reshape(expected.shape), ~np.isnan(expected)
                    assert np.isnan(result[~numbers]).all()
                    assert result[numbers].tobytes() == expected[numbers].tobytes()
                assert engine.t0 == converter.t0


@pytest.mark.filterwarnings("ignore:Setting the:DeprecationWarning")
def test_mutating_result_header_does_not_affect_later_results(execution_path):
    particles = make_particles(1, 2)
    with persist.Engine(make_scaling_bank(3), execution_path) as engine:
        for source, copy in itertools.product((particles, particles[0]), (False, True) * 3):
            expected = compute_expected_projections(source.reshape(-1, 3), 3).reshape(
                *source.shape[:-1], 3, 3
            )
            result = engine.project(source, copy)
            assert_array_equal(result, expected, strict=True)
            assert result.flags.writeable
            result.shape, result.dtype, result.flags.writeable = -1, np.int64, False


@pytest.mark.parametrize("count", [1, 30, 20_000])
def test_borrowed_result_is_valid_input(execution_path, count):
    first = make_particles(1, count)
    second = compute_expected_projections(first, 4).reshape(-1, 3)
    expected = compute_expected_projections(second, 4)
    with persist.Engine(make_scaling_bank(4), execution_path) as engine:
        for copy, _ in itertools.product((False, True), range(2)):  # from either buffer
            for get_borrowed in (
                lambda: engine.project(first, False),
                lambda: next(engine.stream([first], False)),
            ):
                assert np.array_equal(engine.project(get_borrowed().reshape(-1, 3), copy), expected)
                assert np.array_equal(next(engine.stream([get_borrowed().reshape(-1, 3)], copy)), expected)
            engine.project(first[0])


@pytest.mark.usefixtures("python_path_switch")
def test_borrowed_result_is_valid_multi_block_input(execution_path):
    first = make_particles(1, 50)
    expected = compute_expected_projections(compute_expected_projections(first, 9).reshape(-1, 3), 9)
    with persist.Engine(make_scaling_bank(9), execution_path, buffer_bytes=50 * 9 * 24) as engine:
        for get_borrowed in (
            lambda: engine.project(first, False),
            lambda: next(engine.stream([first], False)),
        ):
            assert_array_equal(engine.project(get_borrowed().reshape(-1, 3)), expected)
            blocks = [block.copy() for block in engine.stream(get_borrowed().reshape(-1, 3), copy=False)]
            assert_array_equal(np.concatenate(blocks), expected)


@pytest.mark.parametrize(
    "make_reference",
    [memoryview, np.ravel, lambda result: result.view(Subclass), np.from_dlpack, np.ctypeslib.as_ctypes],
)
def test_any_reference_prevents_result_reuse(make_reference):
    with persist.Engine(make_scaling_bank(1000), "cpu") as engine:
        reference = make_reference(engine.project(make_particles(0, 400)))
        engine.project(make_particles(400, 400))
    assert np.array_equal(
        np.asarray(reference).ravel(), compute_expected_projections(make_particles(0, 400), 1000).ravel()
    )


def test_unequal_blocks_reuse_pooled_memory():
    results, shapes = ResultPool(), [(30 << 20,), (9 << 20,)]
    for order in (shapes, shapes, shapes[::-1], shapes[::-1]):
        blocks = [results.allocate(shape, np.dtype("u1")) for shape in order]
        marks = [block[0] for block in blocks]
        for block in blocks:
            block[0] = 1
        del blocks, block
    assert marks == [1, 1]


@pytest.mark.parametrize("matrices", [21, 22, 100, 777])
def test_row_is_independent_of_position_in_batch(dtype, matrices, rng):
    particles = rng.normal(size=(151, 3)).astype(dtype)
    with persist.Engine(rng.normal(size=(matrices, 3, 3)), "cpu", dtype) as engine:
        expected = np.stack([engine.project(particle) for particle in particles])
        for count, copy in itertools.product((7, 32, 64, 151), (True, False)):
            assert engine.project(particles[:count], copy).tobytes() == expected[:count].tobytes()


def test_owned_result_is_contiguous_with_one_reference(execution_path):
    with persist.Engine(make_scaling_bank(3), execution_path) as engine:
        for source in [make_particles(1, 2), make_particles(1, 2)[0]] * 2:
            result = engine.project(source)
            assert result.flags.c_contiguous
            dropped = weakref.ref(result)
            del result
            assert dropped() is None


def test_stream_raises_closed_after_close(execution_path):
    for copy in (True, False):
        with persist.Engine(make_scaling_bank(3), execution_path) as engine:
            stream = engine.stream(itertools.repeat(make_particles(1, 2)), copy)
            next(stream), next(stream)
        with pytest.raises(persist.Closed):
            next(stream)


@pytest.mark.usefixtures("python_path_switch")
def test_streams_calls_and_bank_swaps_in_random_order(execution_path, rng):
    def batches(first):
        while True:
            count = choose(rng, [1, 2, 9, 70])
            batch = make_particles(first, count, choose(rng, ["f8", "i4", ">f8"]))
            yield batch
            first += count

    with persist.Engine(make_scaling_bank(3), execution_path, buffer_bytes=4000) as engine:
        streams = [
            engine.stream(batches(0), copy, ahead) for copy in (False, True) for ahead in (False, True)
        ]
        received_counts, calls = [0] * 4, batches(0)
        for step in rng.choice(7, 1500, p=[0.3, 0.3, 0.1, 0.1, 0.1, 0.07, 0.03]):
            if step < 4:
                block = next(streams[step])
                assert np.array_equal(
                    block,
                    compute_expected_projections(
                        make_particles(received_counts[step], len(block)), block.shape[1]
                    ),
                )
                received_counts[step] += len(block)
            elif step < 6:
                batch = next(calls)[: None if step == 4 else engine.buffer_particles]
                assert np.array_equal(
                    engine.project(batch, step == 4), compute_expected_projections(batch, engine.matrices)
                )
            else:
                engine.set_bank(make_scaling_bank(choose(rng, [1, 3, 20])))


def test_unsupported_layout_selects_python_method():
    source = """
        import inspect
        from persist.jit import numpy_abi
        numpy_abi.IS_LAYOUT_SUPPORTED = False
        with persist.Engine(2 * np.eye(3), "cpu", buffer_bytes=48) as engine:
            print(inspect.isfunction(persist.Engine.project), engine.project([1, 2, 3], copy=False).tolist())
            print(engine.project(np.ones((5, 3), int)).sum(), engine.project([]).shape)
        """
    assert run_script(source) == "True [[2.0, 4.0, 6.0]]\n30.0 (0, 1, 3)\n"
