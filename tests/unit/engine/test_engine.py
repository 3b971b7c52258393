"""The results that every backend must return."""

import itertools
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import persist
from persist.data.particles import ParticleConverter, as_batch
from tests.support.oracle import (
    compute_expected_projections,
    make_particles,
    make_scaling_bank,
    project_with_einsum,
    project_with_exact_fma,
)


@pytest.fixture
def backend(execution_path):
    return execution_path


def test_results_match_exact_fma(backend, dtype, rng):
    bank, particles = rng.normal(size=(37, 3, 3)).astype(dtype), (rng.normal(size=(9, 3)) * 1e3).astype(dtype)
    expected = project_with_exact_fma(bank, particles, dtype)
    with persist.Engine(bank, backend, dtype) as engine:
        assert_array_equal(engine.project(particles), expected, strict=True)
        for particle, row in zip(particles, expected, strict=True):
            assert_array_equal(engine.project(particle, copy=False), row, strict=True)


@pytest.mark.parametrize("matrices", [1, 2, 11, 171, 777, 1024, 1025, 5000, 32_769, 100_003, 2**20])
def test_odd_sizes(backend, dtype, matrices, rng):
    bank = rng.normal(size=(matrices, 3, 3)).astype(dtype)
    with persist.Engine(bank, backend, dtype) as engine, persist.Engine(bank, "cpu", dtype) as cpu:
        for count in (0, 1, 2, 3, 7, 64, 161, 1000, 5121):
            if count * matrices > 3 * 2**20:
                break
            particles = rng.normal(size=(count, 3)).astype(dtype)
            result = engine.project(particles)
            assert_array_equal(result, cpu.project(particles), strict=True)
            sample = slice(None, None, matrices // 50 + 1)
            assert_allclose(
                result[:, sample],
                project_with_einsum(bank[sample], particles),
                atol=100 * np.finfo(dtype).eps,
            )
            if 0 < count <= engine.buffer_particles:
                assert_array_equal(engine.project(particles, copy=False), result)


def test_nan_infinity_denormals_and_signed_zero_are_preserved(backend, dtype):
    tiny = np.finfo(dtype).smallest_subnormal
    particles = np.array([[np.nan, 1, 2], [np.inf, 1, 2], [tiny, 0, 0], [-0.0, -0.0, -0.0]], dtype)
    with persist.Engine(np.ones((3, 3)), backend, dtype) as engine:
        for result in (
            engine.project(particles),
            np.array([engine.project(particle) for particle in particles]),
        ):
            assert_array_equal(result[:, 0, 0], np.array([np.nan, np.inf, tiny, 0], dtype))
            assert np.signbit(result[3]).all()


@pytest.mark.parametrize("position", [0, 2**31 - 500, 2**32 - 500, 10**11 + 3])
@pytest.mark.parametrize("matrices", [5, 2100])
def test_ring_wraps_from_any_position(backend, position, matrices, rng):
    edges = np.cumsum([0, *rng.choice([1, 1, 1, 2, 5, 17, 40], 400)])
    particles = make_particles(position, edges[-1])
    expected = compute_expected_projections(particles, matrices)
    options = {"buffer_bytes": 23 * 24 * matrices, "position": position}
    with persist.Engine(make_scaling_bank(matrices), backend, **options) as engine:
        received_count = 0
        for block in engine.stream(np.split(particles, edges[1:-1]), copy=False):
            assert_array_equal(block, expected[received_count : received_count + len(block)])
            received_count += len(block)
        assert received_count == len(particles) == engine.stats()["particles"]
    with persist.Engine(make_scaling_bank(matrices), backend, **options) as engine:
        for n in range(1000):
            assert (engine.project(particles[n], copy=False) == expected[n]).all()


@pytest.mark.slow
def test_hundred_million_particles_are_not_torn_stale_or_missing(backend, rng):
    total, period = 10**8, 1 << 20
    low = make_particles(0, 2 * period, "float32")
    sizes = itertools.cycle(int(size) for size in 2 ** rng.uniform(0, 19, 997))

    def particles(first, count):
        rows = low[first % period : first % period + count].copy()
        rows[:, 2] = first // period
        return rows

    def batches():
        first = 0
        while first < total:
            count = min(next(sizes), total - first, period - first % period)
            yield particles(first, count)
            first += count

    received_count = 0
    with persist.Engine(make_scaling_bank(1), backend, "float32") as engine:
        for block in engine.stream(batches(), copy=False, ahead=True):
            assert np.array_equal(block[:, 0], particles(received_count, len(block)))
            received_count += len(block)
    assert received_count == total


def test_borrowed_block_is_not_overwritten(backend):
    particles = make_particles(0, 4000)
    with persist.Engine(make_scaling_bank(300), backend, buffer_bytes=64 * 24 * 300) as engine:
        for n, block in enumerate(engine.stream(np.split(particles, 100), copy=False)):
            expected = compute_expected_projections(particles[40 * n : 40 * n + 40], 300)
            for _ in range(5):  # long enough for the kernel to fill both buffers many times
                assert_array_equal(block, expected)
        assert n == 99


def test_owned_results_survive_later_calls(backend):
    with persist.Engine(make_scaling_bank(4), backend) as engine:
        results = [engine.project(p) for p in make_particles(0, 5)] + [
            b[0] for b in engine.stream(list(make_particles(5, 5)))
        ]
        borrowed = engine.project(make_particles(3, 2), copy=False)
    assert_array_equal(results, compute_expected_projections(make_particles(0, 10), 4))
    assert_array_equal(
        borrowed, compute_expected_projections(make_particles(3, 2), 4)
    )  # readable after close


def test_stream_yields_block_before_reading_iterator(backend):
    blocks = []

    def replies():
        for n in range(20):
            assert len(blocks) == n
            yield make_particles(n, 1)

    with persist.Engine(make_scaling_bank(3), backend) as engine:
        for block in engine.stream(replies()):
            blocks.append(block)
    assert_array_equal(np.concatenate(blocks), compute_expected_projections(make_particles(0, 20), 3))


def test_stream_yields_all_blocks_before_invalid_batch(backend):
    blocks = []
    with (
        persist.Engine(make_scaling_bank(3), backend) as engine,
        pytest.raises(persist.InputError, match="shape"),
    ):
        for block in engine.stream(
            [make_particles(0, 5), make_particles(5, 5), np.zeros((2, 4))], copy=False
        ):
            blocks.append(block.copy())
    assert_array_equal(np.concatenate(blocks), compute_expected_projections(make_particles(0, 10), 3))


def test_calls_can_interleave_with_stream_blocks(backend):
    a, b = make_particles(0, 3000), make_particles(10**6, 3000)
    with persist.Engine(make_scaling_bank(1000), backend, buffer_bytes=250 * 24_000) as engine:
        streams = engine.stream(np.split(a, 30)), engine.stream(np.split(b, 30))
        for n, (from_a, from_b) in enumerate(zip(*streams, strict=True)):
            assert_array_equal(engine.project(a[n]), compute_expected_projections(a[n : n + 1], 1000)[0])
            assert_array_equal(from_a, compute_expected_projections(a[100 * n : 100 * n + 100], 1000))
            assert_array_equal(from_b, compute_expected_projections(b[100 * n : 100 * n + 100], 1000))
        assert n == 29


def test_stream_memory_is_bounded(backend):
    particles = np.broadcast_to(np.int32([1, 2, 3]), (20_000_000, 3))
    with persist.Engine(make_scaling_bank(2), backend) as engine:
        tracemalloc.start()
        count = sum(len(block) for block in engine.stream(particles, copy=False))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert count == len(particles)
    assert peak < 32 << 20


def test_bank_swaps(backend):
    particles = make_particles(100, 9)
    with persist.Engine(make_scaling_bank(3), backend) as engine:
        versions = {}
        for matrices in (1024, 3, 20_000, 1024, 7, 3):
            engine.set_bank(make_scaling_bank(matrices))
            version = engine.bank_version
            assert versions.setdefault(matrices, version) == version == engine.stats()["bank_version"]
            for _ in range(2):
                assert_array_equal(
                    engine.project(particles[0]), compute_expected_projections(particles, matrices)[0]
                )
                assert_array_equal(
                    engine.project(particles), compute_expected_projections(particles, matrices)
                )
        assert len(set(versions.values())) == 4
        with pytest.raises(persist.InputError, match="not finite"):
            engine.set_bank(np.full((3, 3), np.nan))
        assert_array_equal(engine.project(particles), compute_expected_projections(particles, 3))


def test_particle_uses_latest_of_consecutive_banks(backend, rng):
    with persist.Engine(make_scaling_bank(3), backend, lease=0.001) as engine:
        for _ in range(1500):
            for _ in range(rng.integers(1, 5)):
                bank = rng.integers(-9, 9, (rng.choice([5, 6, 1500, 1501]), 3, 3))
                engine.set_bank(bank)
            particles = rng.integers(0, 99, (rng.choice([1, 1, 3, 12]), 3))
            assert np.array_equal(engine.project(particles, copy=False), project_with_einsum(bank, particles))


@pytest.mark.parametrize("copy", [True, False])
def test_bank_swap_during_stream_applies_between_blocks(backend, copy):
    particles, received_count, sizes = make_particles(0, 4000), 0, []
    with persist.Engine(make_scaling_bank(2), backend, buffer_bytes=48_000) as engine:
        for block in engine.stream([particles], copy=copy):
            assert_array_equal(
                block,
                compute_expected_projections(
                    particles[received_count : received_count + len(block)], block.shape[1]
                ),
            )
            if not received_count:
                engine.set_bank(make_scaling_bank(50))
            received_count += len(block)
            sizes.append(block.shape[1])
    assert received_count == 4000
    assert sizes == sorted(sizes) and (sizes[0], sizes[-1]) == (2, 50)


@pytest.mark.parametrize("max_sms", [1, 2, 5])
def test_small_max_sms(backend, max_sms):
    particles = make_particles(0, 700)
    with persist.Engine(make_scaling_bank(3001), backend, max_sms=max_sms) as engine:
        assert_array_equal(engine.project(particles), compute_expected_projections(particles, 3001))
        assert_array_equal(
            engine.project(particles[9]), compute_expected_projections(particles[9:10], 3001)[0]
        )


def test_recording_matches_cpu_bitwise(backend, recordings, rng):
    particles = np.loadtxt(recordings / "shapes_translation.txt", usecols=(1, 2, 0))
    bank = rng.normal(size=(1024, 3, 3))
    with persist.Engine(bank, backend) as engine, persist.Engine(bank, "cpu") as cpu:
        received_count = 0
        for block in engine.stream(particles, copy=False):
            expected = cpu.project(particles[received_count : received_count + len(block)])
            assert np.array_equal(block.view(np.int64), expected.view(np.int64))
            received_count += len(block)
        assert engine.stats()["particles"] == received_count == 30_000


def test_simd_vector_and_group_remainders(dtype, rng):
    with persist.Engine(np.eye(3), "cpu", dtype) as engine:
        for matrices in (*range(1, 24), 342, 700):
            bank, particles = (
                rng.normal(size=(matrices, 3, 3)).astype(dtype),
                rng.normal(size=(9, 3)).astype(dtype),
            )
            engine.set_bank(bank)
            expected = np.array([engine.project(particle) for particle in particles])
            assert_array_equal(expected[:1, -3:], project_with_exact_fma(bank[-3:], particles[:1], dtype))
            assert_allclose(expected, project_with_einsum(bank, particles), atol=100 * np.finfo(dtype).eps)
            for count in range(1, 10):
                assert_array_equal(engine.project(particles[:count]), expected[:count])


@pytest.mark.parametrize("t0", [None, 100, -3, 0.5, 2**24, 2**63])
def test_compiled_conversion_matches_particle_converter(backend, dtype, t0):
    edges = [
        0,
        1,
        -1,
        127,
        255,
        -32768,
        65535,
        2**24,
        2**24 + 1,
        -(2**24) - 1,
        2**32 - 1,
        2**53 + 1,
        2**64 - 1,
    ]
    with persist.Engine(np.eye(3), backend, dtype, t0=t0) as engine:
        for input_dtype in map(np.dtype, ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8")):
            limits = np.finfo(input_dtype) if input_dtype.kind == "f" else np.iinfo(input_dtype)
            values = [limits.min, limits.max, *(v for v in edges if int(limits.min) <= v <= int(limits.max))]
            record = np.dtype([("p", "i1"), ("t", input_dtype), ("y", "u2"), ("x", input_dtype)])
            for value, column in itertools.product(values, (0, 2)):
                unstructured = np.ones((2, 3), input_dtype)
                unstructured[1, column] = value
                records = np.array([(0, t, y, x) for x, y, t in unstructured], record)
                for particles in (
                    unstructured,
                    unstructured[::-1],
                    unstructured[1],
                    records,
                    records[1:].reshape(()),
                ):
                    try:
                        expected = ParticleConverter(dtype, t0).convert_batch(as_batch(particles)[0])
                    except persist.InputError:
                        with pytest.raises(persist.InputError):
                            engine.project(particles)
                    else:
                        assert engine.project(particles).reshape(-1, 3).tolist() == expected.tolist()


def test_renamed_fields_are_detected(backend):
    records = np.array([(1, 2, 3)], [("x", "f8"), ("y", "f8"), ("t", "f8")])
    with persist.Engine(np.eye(3), backend) as engine:
        assert engine.project(records).tolist() == [[[1, 2, 3]]]
        records.dtype.names = "t", "y", "x"
        assert engine.project(records).tolist() == [[[3, 2, 1]]]


def test_batch_rejected_in_last_chunk_has_no_effect(backend):
    particles = np.zeros((600_000, 3), np.int64)
    particles[:, 2] = np.arange(len(particles)) + 7
    particles[-1, 0] = 2**24 + 1
    with persist.Engine(np.eye(3), backend, "float32", t0="first") as engine:
        with pytest.raises(persist.InputError, match="cannot hold exactly"):
            engine.project(particles)
        assert (engine.t0, engine.stats()["particles"]) == (None, 0)
        particles[-1, 0] = 2**25  # outside the fast path's range, but exact
        assert_array_equal(engine.project(particles[3:])[:, 0], particles[3:] - [0, 0, 10])


def test_large_result_is_reused_only_when_unreferenced(backend):
    with persist.Engine(make_scaling_bank(1000), backend) as engine:
        part = engine.project(make_particles(0, 400))[399].T
        address = engine.project(make_particles(400, 400)).ctypes.data
        third = engine.project(make_particles(800, 399))
        assert third.ctypes.data == address
        engine.project(make_particles(1200, 400))
    assert_array_equal(part.T, compute_expected_projections(make_particles(399, 1), 1000)[0])
    assert_array_equal(third, compute_expected_projections(make_particles(800, 399), 1000))


def test_borrowed_cpu_block_survives_owned_call():
    with persist.Engine(make_scaling_bank(3), "cpu") as engine:
        for n, block in enumerate(engine.stream(np.split(make_particles(0, 12), 6), copy=False)):
            engine.project(make_particles(50, 2))
            assert_array_equal(block, compute_expected_projections(make_particles(2 * n, 2), 3))


def test_sixteen_threads_run_every_job_type(backend, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16))
    with persist.Engine(make_scaling_bank(1), backend) as engine:
        for matrices, count in ((3, 50_001), (5003, 1), (5003, 7), (301, 999)):
            engine.set_bank(make_scaling_bank(matrices))
            particles = make_particles(0, count)
            for source in (particles, particles.astype("i4")) * 2:
                assert_array_equal(engine.project(source), compute_expected_projections(particles, matrices))
                assert_array_equal(
                    engine.project(source, copy=False), compute_expected_projections(particles, matrices)
                )


@pytest.mark.parametrize(("matrices", "count"), [(1, 90_001), (5, 20_003), (343, 701), (2731, 7), (9001, 67)])
def test_nontemporal_stores_give_identical_results(dtype, rng, monkeypatch, matrices, count):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(5))
    particles = rng.normal(size=(count, 3))
    with persist.Engine(rng.normal(size=(matrices, 3, 3)), "cpu", dtype) as engine:
        expected = engine.project(particles)
        monkeypatch.setattr("persist.engine.engine.MAX_CACHED_RESULT_BYTES", 0)
        monkeypatch.setattr("persist.engine.engine.MIN_NONTEMPORAL_ROW_BYTES", 0)
        assert_array_equal(engine._project_on_cpu(particles, np.empty_like(expected)), expected)
