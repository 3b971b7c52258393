"""Resource cleanup, Ctrl-C, forks, and every way for a process to end."""

import gc
import signal

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import persist
from tests.support.oracle import compute_expected_projections, make_particles, make_scaling_bank
from tests.support.scripts import run_script, start_script, wait_for_output
from tests.support.services import wait_until

RELEASE_FUNCTIONS = {
    "cuMemAlloc": "cuMemFree",
    "cuMemHostRegister": "cuMemHostUnregister",
    "cuModuleLoadData": "cuModuleUnload",
    "cuStreamCreate": "cuStreamDestroy",
}


def track_driver_resources(monkeypatch):
    """Track whether each driver resource is still held. The GPU's free memory would include other processes."""
    from persist.gpu.driver import cu

    held = {}

    def wrap_function(name, kind, is_acquisition):
        original = getattr(cu, name)

        def wrapper(first, *others):
            status, *outputs = result = original(first, *others)
            if status == cu.CUresult.CUDA_SUCCESS:
                held[kind, int(outputs[0] if outputs else first)] = is_acquisition
            return result

        monkeypatch.setattr(cu, name, wrapper)

    for acquire_name, release_name in RELEASE_FUNCTIONS.items():
        wrap_function(acquire_name, acquire_name, True)
        wrap_function(release_name, acquire_name, False)
    return held


@pytest.mark.slow
def test_repeated_start_and_stop_leaks_no_resources(backend, monkeypatch):
    def run_cycles(times):
        for n in range(times):
            engine = persist.Engine(make_scaling_bank(1000), backend, buffer_bytes=4 << 20)
            assert_array_equal(
                engine.project(make_particles(n, 100)),
                compute_expected_projections(make_particles(n, 100), 1000),
            )
            if n % 2:
                engine.close()
            del engine
        gc.collect()
        wait_until(lambda: psutil.Process().num_threads() <= thread_count)
        process = psutil.Process()
        return np.array([process.memory_info().rss, process.num_fds(), process.num_threads()])

    persist.Engine(np.eye(3), backend).close()  # the driver starts its own threads on first use
    thread_count = psutil.Process().num_threads()
    held = {} if backend == "cpu" else track_driver_resources(monkeypatch)
    before = run_cycles(4)
    assert (run_cycles(100) - before <= [32 << 20, 0, 0]).all()
    assert backend == "cpu" or {kind for kind, _ in held} == set(RELEASE_FUNCTIONS)
    assert [resource for resource, is_held in held.items() if is_held] == []


@pytest.mark.parametrize(
    "ending", ["", "raise SystemExit", "cycle = [engine]; cycle.append(cycle); del engine"]
)
def test_exit_without_close(backend, ending):
    code = f"""
        engine = persist.Engine(np.eye(3), sys.argv[1], idle="spin")
        view = engine.project([1, 2, 3], copy=False)
        print(view.sum())
        {ending}
        """
    assert run_script(code, backend) == "6.0\n"


def test_ctrl_c_interrupts_stream_and_engine_stays_usable(backend):
    code = """
        import itertools
        with persist.Engine(np.ones((5000, 3, 3)), sys.argv[1]) as engine:
            try:
                blocks = engine.stream(itertools.repeat(np.ones((200, 3))), copy=False, ahead=True)
                for index, block in enumerate(blocks):
                    if index == 10:
                        print("busy", flush=True)
            except KeyboardInterrupt:
                print(np.unique(engine.project([[1, 2, 4]] * 300)))
        """
    process = start_script(code, backend)
    assert process.stdout.readline() == "busy\n"
    process.send_signal(signal.SIGINT)
    assert wait_for_output(process, 10) == "[7.]\n"


def test_ctrl_c_during_bank_swap_leaves_consistent_bank(backend):
    code = """
        import random, signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        sys.unraisablehook = lambda _: None  # an interrupt may land in a finaliser
        random.seed(1)
        banks, interrupted = {m: np.full((m, 3, 3), m) for m in (5, 2000)}, 0
        with persist.Engine(banks[5], sys.argv[1]) as engine:
            for n in range(1500):
                try:
                    signal.setitimer(signal.ITIMER_REAL, 10 ** random.uniform(-6, -3.3))
                    engine.set_bank(banks[5 if n % 2 else 2000])
                    signal.setitimer(signal.ITIMER_REAL, 0)
                except KeyboardInterrupt:
                    interrupted += 1
                for particles in np.ones(3), np.ones((4, 3)):
                    out = engine.project(particles, copy=False)
                    assert (out == 3 * engine.matrices).all() and out.shape[-2] == engine.matrices
        print(interrupted > 20)
        """
    assert run_script(code, backend) == "True\n"


def test_forked_child_is_rejected_and_parent_is_unaffected(backend):
    code = """
        import warnings; warnings.simplefilter("ignore", DeprecationWarning)
        engine = persist.Engine(np.eye(3), sys.argv[1])
        engine.project([1, 1, 1])
        engine.project(particle := np.ones(3))
        if os.fork() == 0:
            for call in lambda: engine.project(particle), lambda: next(engine.stream(particle[None])), engine.stats:
                try:
                    call()
                    os._exit(1)
                except persist.Closed as error:
                    assert "forked" in str(error)
            engine.close()
            os._exit(0)
        print(os.wait()[1], engine.project([[1, 2, 3]] * 5).sum())
        """
    assert run_script(code, backend) == "0 30.0\n"
