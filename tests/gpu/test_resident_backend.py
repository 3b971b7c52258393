"""Leases, parking, other users of the GPU, and kernel faults."""

import time

import numpy as np
import pytest

import persist
from persist.compute import layout
from tests.support.oracle import compute_expected_projections, make_particles, make_scaling_bank
from tests.support.scripts import run_script
from tests.support.services import wait_until


def assert_particle_is_projected(engine, n):
    assert (
        engine.project(make_particles(n, 1)[0], copy=False)
        == compute_expected_projections(make_particles(n, 1), engine.matrices)[0]
    ).all()


def test_launch_count_is_bounded_by_lease_duration_and_kernel_parks(gpu):
    with persist.Engine(make_scaling_bank(64), "gpu") as engine:
        started = time.monotonic()
        for n in range(20_000):
            assert_particle_is_projected(engine, n)
        assert engine.stats()["launches"] <= (time.monotonic() - started) / 0.05 + 4
        wait_until(lambda: engine.stats()["parked"], 3)
        launches = engine.stats()["launches"]
        time.sleep(0.3)  # several lease periods, in which nothing may be launched
        assert engine.stats()["launches"] == launches
        assert_particle_is_projected(engine, 5)
        assert not engine.stats()["parked"]


def test_idle_spin_never_parks(gpu, monkeypatch):
    monkeypatch.setattr("persist.compute.backends.resident.PARK_SECONDS", 0.01)
    with persist.Engine(np.eye(3), "gpu", idle="spin") as engine:
        wait_until(lambda: engine.stats()["launches"] >= 10)
        assert not engine.stats()["parked"]


@pytest.mark.parametrize("matrices", [64, 5000])
def test_submission_racing_with_parking_is_not_lost(gpu, monkeypatch, rng, matrices):
    monkeypatch.setattr("persist.compute.backends.resident.PARK_SECONDS", 0.0005)
    with persist.Engine(make_scaling_bank(matrices), "gpu", lease=0.001) as engine:
        for n in range(600):
            if n % 10 == 0:  # a wake-up from the parked state
                wait_until(lambda: engine.stats()["parked"])
            else:  # a random point around the moment of parking
                time.sleep(rng.uniform(0, 0.005))
            assert_particle_is_projected(engine, n)


def test_watchdog_selects_short_leases_with_pauses(gpu, monkeypatch):
    from persist.gpu.driver import Gpu

    original = Gpu.get_attribute
    monkeypatch.setattr(
        Gpu, "get_attribute", lambda self, name: name == "KERNEL_EXEC_TIMEOUT" or original(self, name)
    )
    with persist.Engine(make_scaling_bank(2000), "gpu", idle="spin") as engine:
        backend = engine._projector.backend
        assert (backend.lease_seconds, backend.pause_seconds) == (0.008, 0.002)
        for n in range(3000):
            assert_particle_is_projected(engine, n)
        # Without pauses, a lease is always queued under idle="spin", so the kernel would never be parked.
        first_launch_count = backend.launch_count
        states = set()
        deadline = time.monotonic() + 30
        while states != {True, False} or backend.launch_count <= first_launch_count + 25:
            assert time.monotonic() < deadline
            states.add(backend.is_parked)
            time.sleep(0.0005)


def test_two_resident_kernels_run_concurrently(gpu):
    with (
        persist.Engine(make_scaling_bank(3), "gpu") as a,
        persist.Engine(make_scaling_bank(4000), "gpu") as b,
    ):
        for n in range(50):
            assert_particle_is_projected(a, n)
            assert_particle_is_projected(b, n)


def test_pytorch_works_in_same_process(gpu):
    code = """
        import importlib.util
        if not importlib.util.find_spec("torch"):
            print("absent")
            sys.exit()
        with persist.Engine(np.eye(3), "gpu", idle="spin") as engine:
            import torch
            for n in range(3):
                total = (torch.ones(1000, device="cuda") * n).sum().item()
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
                print(total, engine.project([n, 0, 0])[0, 0])
        """
    result = run_script(code)
    if result == "absent\n":
        pytest.skip("PyTorch is not installed")
    assert result.split() == ["0.0", "0.0", "1000.0", "1.0", "2000.0", "2.0"]


@pytest.mark.parametrize("fault", ["dead", "stuck"])
def test_dead_or_stuck_kernel_raises_backend_error(gpu, fault):
    code = """
        from tests.support.faults import break_kernel
        engine = persist.Engine(np.ones((5000, 3, 3)), "gpu")
        break_kernel(engine._projector, sys.argv[1])
        try:
            while True:
                assert (engine.project([[1, 2, 3]] * 9) == 6).all()
        except persist.BackendError as error:
            print(error)
        print(engine._projector.backend._stalled_seconds)
        engine.close()
        """
    message, seconds = run_script(code, fault).splitlines()
    assert ("stuck" if fault == "stuck" else "CUDA_ERROR") in message
    assert float(seconds) < 1  # the backend's own count, which excludes time when the process was suspended


def test_bank_swap_with_reused_memory_needs_no_launch(gpu):
    with persist.Engine(make_scaling_bank(3), "gpu", lease=0.25) as engine:
        for matrices in range(240, 440):
            engine.set_bank(make_scaling_bank(matrices))
            engine.project([1, 2, 3])
        assert engine.stats()["launches"] < 50


def test_new_memory_replaces_older_leases(gpu):
    with persist.Engine(make_scaling_bank(3), "gpu", lease=0.25, idle="spin") as engine:
        for acquire_memory in (
            lambda: engine.set_bank(make_scaling_bank(1000)),
            lambda: engine.project(np.ones((50, 3))),
        ):
            previous_launch_count = engine.stats()["launches"]
            acquire_memory()
            assert engine._ring.read_word(layout.LEASE_ENDED) >= previous_launch_count


def test_cuda_can_copy_result_after_pinned_pool_grows(gpu):
    from persist.gpu.driver import Gpu

    device = Gpu()
    address = device.allocate(8 << 20)
    with persist.Engine(make_scaling_bank(1000), "gpu") as engine:
        for count in (10, 300):
            result = engine.project(make_particles(0, count))
            device.upload(address, result)
            result[:] = 0
            device.download(result, address)
            assert np.array_equal(result, compute_expected_projections(make_particles(0, count), 1000))
    device.close()
