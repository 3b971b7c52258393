"""The projecting device functions' own source runs on arrays that reject any index outside a job."""

import ast
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from persist.compute import layout
from tests.support.oracle import compute_expected_projections, make_particles, make_scaling_bank

pytest.importorskip("numba.cuda")
# Imported before any test patches the device functions that it imports by name.
bulk = pytest.importorskip("persist.compute.kernels.bulk")

THREADS, SLOT = 96, 5  # a small block, so that a job needs several rounds of staging


class CheckedArray:
    """Numbers at the indices from `first` on. Each may be written once."""

    def __init__(self, first, numbers):
        self.numbers = dict(enumerate(numbers, first))

    def __getitem__(self, index):
        return self.numbers[int(index)]

    def __setitem__(self, index, value):
        assert self[index] is None
        self.numbers[int(index)] = value


class Cuda(threading.local):
    barrier = None

    def syncthreads(self):
        Cuda.barrier.wait(10)


@pytest.fixture
def device(monkeypatch):
    from persist.compute.kernels import gpu_projection

    def store_if(condition, output, index, value):
        if condition:
            output[index] = value

    replacements = {
        name: function.py_func
        for name, function in vars(gpu_projection).items()
        if hasattr(function, "py_func")
    }
    replacements |= {"cuda": Cuda(), "load_slot": CheckedArray.__getitem__, "store_if": store_if}
    replacements |= {
        "fma": lambda a, b, c: a * b + c,
        "BLOCK_THREADS": THREADS,
        "STAGED_PARTICLES": 32,
        "STAGED_COORDINATES": THREADS,
    }
    for name, value in replacements.items():
        monkeypatch.setattr(gpu_projection, name, value)
    # A thread with nothing to load stages a variable that it has not assigned, which numba allows.
    source = ast.parse(inspect.getsource(gpu_projection.project_partition))
    source.body[0].decorator_list = []
    source.body[0].body.insert(0, ast.parse("coordinate = np.nan").body[0])
    exec(compile(source, "project_partition", "exec"), vars(gpu_projection))
    return gpu_projection


def check_job(device, matrices, count, start, blocks, run_thread):
    elements, particles = 3 * matrices, make_particles(1, count)
    bank = CheckedArray(0, [])
    for k, column in enumerate(make_scaling_bank(matrices).reshape(-1, 3).T):
        bank.numbers |= dict(enumerate(column, k * layout.compute_column_pitch(elements)))
    output = CheckedArray(start, [None] * count * elements)
    operands = device.Operands(CheckedArray(3 * SLOT, particles.ravel()), bank, output, elements)

    def run(thread, block, staged):
        device.cuda.threadIdx = SimpleNamespace(x=thread)
        run_thread(operands, device.Batch(SLOT, count, start), device.BlockGroup(block, blocks), staged)

    with ThreadPoolExecutor(THREADS) as pool:
        for block in range(blocks):
            Cuda.barrier, staged = threading.Barrier(THREADS), np.full(THREADS, np.nan)
            for future in [pool.submit(run, thread, block, staged) for thread in range(THREADS)]:
                future.result()
    assert list(output.numbers.values()) == compute_expected_projections(particles, matrices).ravel().tolist()


@pytest.mark.parametrize(
    ("matrices", "count", "start", "blocks"),
    [(1, 1, 31, 3), (1, 150, 7, 1), (3, 97, 0, 1), (3, 200, 33, 3), (11, 64, 63, 1), (130, 5, 1, 4)],
)
def test_partitions_write_each_element_once_and_read_only_their_batch(device, matrices, count, start, blocks):
    def run_thread(*job):
        device.project_partition(*job, np.zeros((device.PREFETCH_ELEMENTS, 3)))

    check_job(device, matrices, count, start, blocks, run_thread)


@pytest.mark.parametrize(("matrices", "count"), [(1, 8), (33, 1), (191, 7), (192, 2)])
def test_small_batch_writes_each_element_once_and_reads_only_its_batch(device, matrices, count):
    def run_thread(operands, batch, group, staged):
        registers = np.zeros(device.BANK_REGISTERS_SHAPE)
        register_range = device.load_bank_registers(operands.bank, operands.element_count, group, registers)
        device.project_small_batch(operands, batch, register_range, registers, staged)

    check_job(device, matrices, count, 9, 1, run_thread)


@pytest.mark.parametrize(
    ("matrices", "count"), [(1, 1), (1, 500), (11, 70), (96, 9), (97, 9), (193, 11), (601, 2)]
)
def test_bulk_tiles_write_each_element_once_and_read_only_their_batch(device, monkeypatch, matrices, count):
    from persist.compute import bulk_projector

    monkeypatch.setattr(bulk_projector, "MAX_TILE_ELEMENTS", THREADS * bulk.BULK_THREAD_ELEMENTS)
    monkeypatch.setattr(bulk_projector, "MIN_BLOCKS_PER_SM", 2)
    tiling = bulk_projector.compute_tiling(3 * matrices, count, 1)
    for name in ("cuda", "compute_element", "divide_uint32", "load_coefficients", "store_if"):
        monkeypatch.setattr(bulk, name, getattr(device, name))
    for name in ("load_particle", "project_element"):
        monkeypatch.setattr(bulk, name, getattr(bulk, name).py_func)
    monkeypatch.setattr(bulk, "make_global_pointer", lambda array, _: array)
    monkeypatch.setattr(bulk, "BULK_BLOCK_THREADS", THREADS)
    kernel = bulk.create_kernel("float64")
    staged_by_block = {}

    def run_thread(operands, _, group, __):
        staged = staged_by_block.setdefault(group.rank, np.full(bulk.STAGED_COORDINATES, np.nan))
        device.cuda.blockIdx = SimpleNamespace(x=group.rank)
        device.cuda.shared = SimpleNamespace(array=lambda *_: staged)
        device.cuda.local = SimpleNamespace(array=np.zeros)
        particles = CheckedArray(0, operands.slots.numbers.values())
        kernel(particles, operands.bank, operands.output, operands.element_count, count, *tiling)

    check_job(device, matrices, count, 0, tiling.tile_count * -(-count // tiling.block_rows), run_thread)
