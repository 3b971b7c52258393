"""A backend writes large owned results in place, to memory that is reused. Neither may be observable."""

import os
import subprocess
import sys

import numpy as np
import pytest

import persist
from persist.engine import result_pool
from persist.engine.result_pool import PinnedResultPool
from persist.errors import BackendError
from tests.support.oracle import compute_expected_projections, make_particles, make_scaling_bank

PAGE = 4096


def create_pool(register_memory=lambda memory: memory.ctypes.data):
    return PinnedResultPool(register_memory, np.dtype("u1"))


def test_live_results_never_overlap_and_dropped_ones_are_reused(rng):
    pool, live, highest = create_pool(), {}, 0
    first = pool.allocate((1,)).offset
    for step in range(2000):
        size = int(rng.integers(1, 40 * PAGE))
        allocation = pool.allocate((size,))
        result = allocation.array
        offset = allocation.offset
        assert offset == result.ctypes.data
        result[:] = step % 251
        live[step], highest = result[1:], max(highest, offset + size)
        while len(live) > 20:
            dropped = rng.choice(list(live))
            assert (live.pop(dropped) == dropped % 251).all()
    assert highest - first < 40 * 40 * PAGE


def test_result_lies_within_one_pinned_segment(rng):
    """CUDA refuses to copy a range that spans two."""
    segments, live = [], []
    pool = create_pool(lambda memory: segments.append(memory) or memory.ctypes.data)
    for size in rng.integers(1, np.geomspace(PAGE, 20 << 20, 300)).tolist():
        live = [*live[-3:], pool.allocate((size,)).array]
        assert sum(np.shares_memory(live[-1], segment) for segment in segments) == 1
    assert len(segments) > 2


def test_pinned_bytes_and_result_count_are_limited():
    pool = create_pool()
    assert pool.allocate((result_pool.MAX_PINNED_BYTES + 1,)) is None
    live_results = [pool.allocate((1,)) for _ in range(result_pool.MAX_PINNED_RESULTS + 1)]
    assert all(live_results[:-1]) and live_results[-1] is None


def test_rejected_or_discontiguous_segments_are_not_used():
    def refuse(memory):
        raise BackendError("cuMemHostRegister failed")

    assert create_pool(refuse).allocate((1,)) is None
    scattered = create_pool(lambda memory: 2 * memory.ctypes.data)
    assert scattered.allocate((PAGE,)) is not None
    assert scattered.allocate((8 << 20,)) is None


@pytest.mark.parametrize("matrices", [3, 777, 5000, 100_003])
def test_live_results_survive_other_calls(execution_path, dtype, matrices, rng, monkeypatch):
    monkeypatch.setattr(result_pool, "MAX_PINNED_BYTES", 8 << 20)
    max_count, live_results = (3 << 20) // (12 * matrices), []
    bank = rng.normal(size=(matrices, 3, 3))
    with persist.Engine(bank, execution_path, dtype) as engine, persist.Engine(bank, "cpu", dtype) as cpu:
        for _ in range(40):
            batches = [
                rng.normal(size=(round(max_count ** rng.random()), 3)) for _ in range(rng.integers(1, 5))
            ]
            results = list(map(engine.project, batches) if rng.random() < 0.5 else engine.stream(batches))
            assert np.array_equal(engine.project(batches[0][0], False), results[0][0])
            live_results = [
                pair for pair in [*live_results, *zip(batches, results, strict=True)] if rng.random() < 0.5
            ]
            assert all(np.array_equal(result, cpu.project(batch)) for batch, result in live_results)
        results = [(result, result.copy()) for _, result in live_results]
    assert all(np.array_equal(*pair) for pair in results)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("closed", [False, True])
def test_forked_child_has_own_copy_of_result(execution_path, closed):
    first, second = make_particles(0, 50), make_particles(50, 50)
    with persist.Engine(make_scaling_bank(100), execution_path) as engine:
        result, expected = engine.project(first), compute_expected_projections(first, 100)
        if closed:
            engine.close()
        read_fd, write_fd = os.pipe()
        if (child := os.fork()) == 0:
            os.read(read_fd, 1)
            os._exit(int(not np.array_equal(result, expected)))
        try:
            result[:] = 0
            del result
            assert closed or np.array_equal(engine.project(second), compute_expected_projections(second, 100))
        finally:
            os.write(write_fd, b".")
            status = os.waitpid(child, 0)[1]
            os.close(read_fd), os.close(write_fd)
        assert status == 0


def test_concurrent_fork_does_not_break_close():
    pool = create_pool()
    results = [pool.allocate((PAGE,)).array for _ in range(3)]
    for result in results:
        result[:] = 1

    class Raced(dict):
        def clear(self):
            """Simulate another thread that has just preserved the last result."""
            self[2 * PAGE, 3 * PAGE] = results[2]

    pool._preserved_arrays = Raced()
    pool.close()
    assert np.all(results)


ALLOCATE_DURING_FORK = """
import os
outs = []
os.register_at_fork(before=lambda: outs.append(engine.project([[1, 1, 1]] * 50)))  # as a thread could
import numpy as np, persist, persist.compute.backends.cpu as cpu
cpu.EMULATED_BACKEND = "gpu"
engine = persist.Engine(np.ones((100, 3, 3)), "cpu")
if os.fork() == 0:
    os._exit(int((outs[0] != 3).any()))
assert os.wait()[1] == 0
assert not engine.project([[1, 1, 1]] * 50).flags.owndata  # pinned again
"""


def test_result_allocated_during_fork_is_inherited():
    subprocess.run([sys.executable, "-c", ALLOCATE_DURING_FORK], check=True, timeout=120)
