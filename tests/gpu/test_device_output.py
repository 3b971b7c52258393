"""The kernels that write to CUDA arrays, and their ordering with other libraries' streams."""

import time

import numpy as np
import pytest

import persist
from tests.support.oracle import make_scaling_bank

SLEEP_CYCLES = 20_000_000  # about 10 ms
BUSY_WAIT_SOURCE = f"for (long long end = clock64() + {SLEEP_CYCLES}; clock64() < end;) {{}} y = x"


@pytest.fixture
def torch(gpu):
    return pytest.importorskip("torch")


@pytest.mark.parametrize("backend", ["gpu", "launch", "hybrid"])
def test_results_have_the_bits_of_the_cpu(torch, backend, dtype, rng):
    with (
        persist.Engine(np.eye(3), backend, dtype) as engine,
        persist.Engine(np.eye(3), "cpu", dtype) as reference,
    ):
        for matrix_count in (1, 2, 100, 513, 1024, 1025, 5000, 40_001):
            bank = rng.normal(size=(matrix_count, 3, 3))
            engine.set_bank(bank)
            reference.set_bank(bank)
            for count in (1, 1, 2, 9, 1 + 800_000 // matrix_count):
                particles = rng.normal(size=(count, 3)).astype(dtype)
                expected = reference.project(particles)
                for source in particles, torch.from_numpy(particles).cuda():
                    memory = torch.from_numpy(np.full(expected.size + 2, 7, dtype)).cuda()
                    engine.project(source, out=memory[1:-1].view(expected.shape))  # not aligned to a line
                    actual = memory.cpu().numpy()
                    assert actual[1:-1].tobytes() == expected.tobytes(), (matrix_count, count)
                    assert actual[0] == actual[-1] == 7
                assert engine.project(particles[0]).tobytes() == expected[0].tobytes()


def test_output_larger_than_32_bit_indices(torch):
    count = 2**32 // 3072 + 1000
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of device memory")
    particles = torch.arange(3.0 * count, device="cuda").view(count, 3)
    out = torch.empty((count, 1024, 3), device="cuda")
    with persist.Engine(np.tile(np.eye(3), (1024, 1, 1)), "launch", "float32") as engine:
        engine.project(particles, out=out)
    assert torch.equal(out[:, 0], particles) and torch.equal(out[:, -1], particles)


def test_pytorch_streams_are_awaited(torch):
    with persist.Engine(make_scaling_bank(64), "gpu", "float32") as engine:
        for stream in torch.cuda.default_stream(), torch.cuda.Stream():
            with torch.cuda.stream(stream):
                for count in (1, 1, 10_000):
                    out = torch.empty((count, 64, 3), device="cuda")
                    torch.cuda._sleep(SLEEP_CYCLES)
                    out.fill_(-1)
                    engine.project(np.ones((count, 3), "f4"), out=out)
                    assert (out.cpu()[:, 1] == 2).all()
                    particles = torch.zeros((count, 3), device="cuda")
                    torch.cuda._sleep(SLEEP_CYCLES)
                    particles.fill_(3)
                    assert (engine.project(particles)[:, 1] == 6).all()


def test_cupy_stream_is_awaited(gpu):
    cupy = pytest.importorskip("cupy")
    copy_slowly = cupy.ElementwiseKernel("float64 x", "float64 y", BUSY_WAIT_SOURCE)
    with cupy.cuda.Stream(non_blocking=True):
        particles = cupy.zeros(3)
        out = cupy.zeros((64, 3))
        copy_slowly(0.0, particles)  # compiles
        with persist.Engine(make_scaling_bank(64), "gpu") as engine:
            for value in 3.0, 4.0:
                copy_slowly(value, particles)
                engine.project(particles, out=out)
                assert (out.get()[1] == 2 * value).all()
                copy_slowly(-1.0, out)
                engine.project(np.ones(3), out=out)
                assert (out.get()[1] == 2).all()


def test_single_particles_need_no_launch_and_no_python_export(torch, monkeypatch):
    out = torch.zeros((2000, 64, 3), device="cuda")
    particles = np.arange(6000, dtype="f4").reshape(-1, 3)
    with persist.Engine(make_scaling_bank(64), "gpu", "float32") as engine:
        if hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
            monkeypatch.setattr(torch.Tensor, "__dlpack__", None)
        start_time = time.monotonic()
        for particle, row in zip(particles, out, strict=True):
            engine.project(particle, out=row)
        assert engine.stats()["launches"] <= (time.monotonic() - start_time) / 0.05 + 6
        assert np.array_equal(out.cpu().numpy(), engine.project(particles))
        with pytest.raises(persist.InputError, match="not Tensor on device cpu"):
            engine.project(particles[0], out=torch.zeros((64, 3)))
        with pytest.raises(persist.InputError, match="requires_grad"):
            engine.project(particles[0], out=torch.zeros((64, 3), device="cuda", requires_grad=True))
