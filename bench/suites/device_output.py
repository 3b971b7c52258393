"""`project(out=...)` into a CUDA tensor, beside `torch.mm`. Every call returns when its result is complete."""

import itertools
from collections.abc import Callable
from typing import Any

from bench.harness import timing, workload
from bench.harness.config import ARRIVAL_RATE, Case, RunConfig
from bench.harness.rows import Recorder, Row, get_figure, select_rows
from bench.harness.tables import Section, format_table
from bench.harness.workload import Array
from bench.suites.engine import open_engine

BULK_BYTES = 3_000_000_000
MATRIX_COUNTS = (100, 1_001, 1_024, 16_384)
CHECKED_ROWS = 8
# Where the particles are, and the target for the speedup over `torch.mm` in float32.
SINGLE, BULK_FROM_HOST, BULK_ON_DEVICE = "one particle", "bulk from NumPy", "bulk on the device"
TARGETS = {SINGLE: 4, BULK_FROM_HOST: 1.3, BULK_ON_DEVICE: 1.3}

type Call = Callable[[Any], object]


def run(recorder: Recorder, config: RunConfig) -> None:
    import torch

    for dtype, matrix_count in itertools.product(config.dtypes, MATRIX_COUNTS):
        bank = Case(dtype, matrix_count)
        pool = workload.make_particle_pool(dtype)
        bulk = pool.take(range(BULK_BYTES // bank.bytes_per_particle), axis=0, mode="wrap")
        out = torch.empty((len(bulk), matrix_count, 3), dtype=getattr(torch, dtype), device="cuda")
        inputs = {
            SINGLE: workload.make_inputs(bank),
            BULK_FROM_HOST: [bulk],
            BULK_ON_DEVICE: [torch.from_numpy(bulk).cuda()],
        }
        outputs = {SINGLE: out[0], BULK_FROM_HOST: out, BULK_ON_DEVICE: out}
        for task in TARGETS:  # while no resident kernel takes multiprocessors
            call = _create_torch_call(bank, outputs[task], is_from_host=task != BULK_ON_DEVICE)
            _record_call(recorder, config, "torch.mm", bank, task, call, inputs[task], outputs[task])
        with open_engine("auto", bank) as engine:
            for task in TARGETS:
                call = _create_engine_call(engine.project, outputs[task])
                _record_call(recorder, config, "persist", bank, task, call, inputs[task], outputs[task])


def _create_engine_call(project: Callable[..., object], out: Any) -> Call:
    return lambda particles: project(particles, out=out)


def _create_torch_call(bank: Case, out: Any, is_from_host: bool) -> Call:
    """Host particles go through preallocated pinned memory."""
    import torch

    columns = torch.from_numpy(workload.make_bank_columns(bank.dtype, bank.matrix_count)).cuda()
    rows = out.view(-1, 3 * bank.matrix_count)
    pinned_input = torch.empty((len(rows), 3), dtype=out.dtype, pin_memory=True)
    host_input = pinned_input.numpy()
    device_input = pinned_input.cuda()
    synchronize = torch.cuda.current_stream().synchronize

    def multiply_on_device(particles: Any) -> None:
        torch.mm(particles, columns, out=rows)
        synchronize()

    def multiply_from_host(particles: Array) -> None:
        host_input[:] = particles
        device_input.copy_(pinned_input, non_blocking=True)
        torch.mm(device_input, columns, out=rows)
        synchronize()

    return multiply_from_host if is_from_host else multiply_on_device


def _record_call(
    recorder: Recorder,
    config: RunConfig,
    subject: str,
    bank: Case,
    task: str,
    call: Call,
    inputs: list[Any],
    out: Any,
) -> None:
    with recorder.record_row("device", subject, bank, batch=None, task=task) as row:
        out.zero_()
        call(inputs[0])
        particles = inputs[0].reshape(-1, 3)[-CHECKED_ROWS:]
        last_rows = out.view(-1, bank.matrix_count, 3)[-CHECKED_ROWS:].cpu().numpy()
        workload.check_projections(
            last_rows, bank, particles.cpu().numpy() if task == BULK_ON_DEVICE else particles
        )
        gap_seconds = 1 / ARRIVAL_RATE if task == SINGLE else 0
        row |= timing.measure_with_gaps(call, inputs, gap_seconds, 2 * config.base_seconds)
        row["gb_per_s"] = round(out.nbytes / row["p50_us"] / 1e3, 3)


def summarize(rows: list[Row]) -> list[Section]:
    headings = ["", "dtype", "M", "persist, µs", "torch.mm, µs", "persist, GB/s", "Speedup", "Target"]
    lines = []
    for task, target in TARGETS.items():
        for row in select_rows(rows, "device", subject="persist", task=task):
            bank = Case(row["dtype"], row["matrices"])
            torch_us = get_figure(rows, "p50_us", "device", "torch.mm", bank, task=task)
            figures = [row["p50_us"], torch_us, row["gb_per_s"], torch_us and torch_us / row["p50_us"]]
            lines.append([task, bank.dtype, bank.matrix_count, *figures, target if bank == Case() else None])
    return [Section("Into a CUDA tensor", format_table(headings, lines))]
