"""CUDA arrays as `particles` and `out`: of real libraries on a GPU, and of fake ones everywhere."""

import sys
from functools import partial

import numpy as np
import pytest

import persist
from persist.compute.backends.cpu import CpuBackend
from persist.compute.cuda_arrays import LEGACY_STREAM
from persist.engine import fast_path
from persist.reductions import Nearest
from tests.support.cuda_libraries import (
    FAKE_ARRAY_TYPES,
    FAKE_STREAM,
    REAL_LIBRARIES,
    CapsuleArray,
    ExchangeArray,
    InterfaceArray,
    install_fake_gpu,
    load_library,
)
from tests.support.oracle import compute_expected_projections, make_particles, make_scaling_bank

MATRIX_COUNT = 5
BANK = make_scaling_bank(MATRIX_COUNT)


@pytest.fixture(params=[*FAKE_ARRAY_TYPES, *REAL_LIBRARIES])
def library_name(request):
    request.getfixturevalue("gpu" if request.param in REAL_LIBRARIES else "fake_memory")
    return request.param


@pytest.fixture(autouse=True)
def launch_for_small_batches(monkeypatch):
    monkeypatch.setattr("persist.engine.engine.MAX_RING_DEVICE_BYTES", 1 << 20)


@pytest.fixture
def library(library_name):
    return load_library(library_name)


@pytest.fixture
def open_engine(library_name):
    return partial(persist.Engine, BANK, "gpu" if library_name in REAL_LIBRARIES else "cpu")


@pytest.fixture
def fake_memory(monkeypatch):
    return install_fake_gpu(monkeypatch)


@pytest.mark.parametrize(
    "options", [{}, {"max_sms": 3, "buffer_bytes": 1 << 20}], ids=["whole gpu", "max_sms"]
)
def test_every_combination_of_host_and_device(library, open_engine, dtype, options):
    with open_engine(dtype, **options) as engine:
        counts = [1, 1, 1, 0, 7, 30_001]
        for first, count in enumerate(counts):
            particles = make_particles(first, count, dtype)
            expected = compute_expected_projections(particles, MATRIX_COUNT)
            for source in particles, library.upload(particles):
                memory = library.upload(np.full((count + 2, MATRIX_COUNT, 3), -1, dtype))
                out = memory[1 : count + 1]
                assert engine.project(source, out=out) is out
                assert np.array_equal(library.download(memory)[1:-1], expected)
                assert (library.download(memory)[[0, -1]] == -1).all()
                assert np.array_equal(engine.project(source), expected)
                assert np.array_equal(engine.project(source, out=np.empty_like(expected)), expected)
        assert engine.stats()["particles"] == 6 * sum(counts)


def test_batch_longer_than_the_slots_is_converted_in_chunks(library, open_engine):
    particles = make_particles(0, 700_000, "int32")
    with open_engine("float32") as engine:
        engine.set_bank(np.eye(3))
        out = engine.project(particles, out=library.upload(np.zeros((len(particles), 1, 3), "f4")))
        assert np.array_equal(library.download(out)[:, 0], particles)
        particles[-1] = 2**24 + 1
        with pytest.raises(persist.InputError, match="cannot hold exactly"):
            engine.project(particles, out=out)
        assert engine.stats()["particles"] == len(particles)


@pytest.mark.parametrize("has_fast_path", [True, False])
def test_single_particle_and_t0(library, open_engine, has_fast_path, monkeypatch):
    monkeypatch.setattr(fast_path, "FORCE_PYTHON_PATH", not has_fast_path)
    out = library.upload(np.zeros((MATRIX_COUNT, 3)))
    with open_engine(t0="first") as engine:
        engine.project(library.upload(np.array([1.0, 2, 100])), out=out)
        assert library.download(out)[1].tolist() == [2, 4, 0]
        engine.project([3, 4, 105], out=out)
        assert library.download(out)[1].tolist() == [6, 8, 10]
        assert engine.project(library.upload(np.array([1.0, 2, 101])))[1].tolist() == [2, 4, 2]


def test_reduce_takes_cuda_particles(monkeypatch):
    with persist.Engine(BANK, "cpu", reduction=Nearest(offsets=[-3, -3, -3])) as engine:
        install_fake_gpu(monkeypatch)  # only now, so that the reduction stays on the CPU
        result = engine.reduce(InterfaceArray(np.array([[1.0, 1, 1], [3, 3, 3]])))
    assert result.indices.tolist() == [[2], [0]]


def test_invalid_arrays_are_refused(library, open_engine):
    def upload_zeros(*shape, dtype="f8"):
        return library.upload(np.zeros(shape, dtype))

    particles = make_particles(1, 2)
    with open_engine() as engine:
        valid_out = engine.project(particles, out=upload_zeros(2, 5, 3))  # also enables the fast path
        for out, message in [
            (upload_zeros(3, 5, 3), r"shape \(2, 5, 3\), not \(3, 5, 3\)"),
            (upload_zeros(2, 15), "shape"),
            (upload_zeros(2, 5, 3, dtype="f4"), "dtype float64, not float32"),
            (upload_zeros(2, 5, 3, dtype="i8"), "dtype float64, not int64"),
            (upload_zeros(2, 10, 3)[:, ::2], "strides"),
        ]:
            with pytest.raises(persist.InputError, match=f"^out .*{message}"):
                engine.project(particles, out=out)
        for source, message in [
            (upload_zeros(2, 4), r"shape .* not \(2, 4\)"),
            (upload_zeros(2, 3, dtype="f4"), "dtype float64, not float32"),
            (upload_zeros(4, 3)[::2], "strides"),
        ]:
            with pytest.raises(persist.InputError, match=f"^particles .*{message}"):
                engine.project(source, out=valid_out)
        with pytest.raises(persist.InputError, match="out overlaps particles"):
            engine.project(valid_out.reshape(10, 3)[8:], out=valid_out)
        assert engine.stats()["particles"] == 2
    with pytest.raises(persist.Closed):
        engine.project(particles, out=valid_out)


@pytest.mark.parametrize("array_type", FAKE_ARRAY_TYPES.values())
def test_cpu_backend_refuses_cuda_arrays(array_type):
    with persist.Engine(BANK, "cpu") as engine:
        with pytest.raises(persist.InputError, match="particles is a CUDA array, but the backend is cpu"):
            engine.project(array_type(np.zeros(3)))
        with pytest.raises(persist.InputError, match="out is a CUDA array, but the backend is cpu"):
            engine.project(np.zeros(3), out=array_type(np.zeros((5, 3))))


@pytest.mark.parametrize(
    ("array_type", "stream"), [(InterfaceArray, FAKE_STREAM), (CapsuleArray, LEGACY_STREAM)]
)
def test_exporters_stream_is_awaited_and_read_only_flag_is_respected(fake_memory, array_type, stream):
    out = array_type(np.zeros((5, 3)))
    with persist.Engine(BANK, "cpu") as engine:
        engine.project(array_type(np.ones(3)), out=out)
        assert fake_memory.awaited_streams == [stream, stream]
        assert getattr(out, "requested_stream", stream) == stream
        out.values.flags.writeable = False
        with pytest.raises(persist.InputError, match="out is read-only"):
            engine.project(np.ones(3), out=out)


def test_exchange_api_takes_fast_path_only_for_idle_stream_and_known_memory(fake_memory):
    out = ExchangeArray(np.zeros((5, 3)))

    def count_python_calls(value):
        fake_memory.awaited_streams.clear()
        engine.project(np.full(3, float(value)), out=out)
        assert out.values[1, 0] == 2 * value
        return len(fake_memory.awaited_streams)

    with persist.Engine(BANK, "cpu") as engine:
        assert count_python_calls(1) == 1
        reference_count = sys.getrefcount(out)
        assert count_python_calls(2) == 0
        assert fake_memory.queried_streams == [FAKE_STREAM]
        fake_memory.buffer_id += 1
        assert [count_python_calls(3), count_python_calls(4)] == [1, 0]
        fake_memory.is_stream_idle = False
        assert count_python_calls(5) == 1
        assert sys.getrefcount(out) == reference_count


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [("requires_grad", True, "requires_grad"), ("device_type", 1, "CUDA array")],
)
def test_fast_path_declines_autograd_and_host_tensors(fake_memory, attribute, value, message):
    out = ExchangeArray(np.zeros((5, 3)))
    with persist.Engine(BANK, "cpu") as engine:
        engine.project(np.zeros(3), out=out)
        setattr(out, attribute, value)
        with pytest.raises(persist.InputError, match=message):
            engine.project(np.ones(3), out=out)
        assert not out.values.any()


def test_interrupted_call_leaves_no_pending_write(fake_memory, monkeypatch):
    def interrupt_once(backend):
        monkeypatch.setattr(CpuBackend, "process_pending", process_pending)
        raise KeyboardInterrupt

    process_pending = CpuBackend.process_pending
    out = ExchangeArray(np.zeros((5, 3)))
    with persist.Engine(BANK, "cpu") as engine:
        monkeypatch.setattr(CpuBackend, "process_pending", interrupt_once)
        with pytest.raises(KeyboardInterrupt):
            engine.project(np.ones(3), out=out)
        out.values[:] = -1
        engine.project(np.ones(3))
        assert (out.values == -1).all()
