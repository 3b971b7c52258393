"""PyTorch with pinned memory, preallocated tensors and one synchronization: eager, and captured as a graph."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import torch

from bench.baselines.variants import Variants, record_baseline
from bench.harness.config import Case, RunConfig
from bench.harness.rows import Recorder
from bench.harness.timing import Project
from bench.harness.workload import Array, make_bank_columns


def run(recorder: Recorder, config: RunConfig) -> None:
    # The default stream cannot be captured.
    with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()):
        record_baseline(recorder, config, "pytorch", partial(open_variants, use_graph=False))
        record_baseline(recorder, config, "pytorch-graph", partial(open_variants, use_graph=True))


@contextlib.contextmanager
def open_variants(case: Case, use_graph: bool) -> Iterator[Variants]:
    stream = torch.cuda.current_stream()
    columns = torch.from_numpy(make_bank_columns(case.dtype, case.matrix_count)).cuda()
    pinned_input = torch.zeros((case.batch_size, 3), dtype=columns.dtype, pin_memory=True)
    pinned_output = torch.empty(
        (case.batch_size, 3 * case.matrix_count), dtype=columns.dtype, pin_memory=True
    )
    device_input = pinned_input.cuda()
    device_output = pinned_output.cuda()
    host_input: Array = pinned_input.numpy()
    host_output: Array = pinned_output.numpy()
    synchronize = stream.synchronize

    def build_variant(
        multiply: Callable[..., object], left: torch.Tensor, right: torch.Tensor, output: torch.Tensor
    ) -> Project:
        def enqueue_work() -> None:
            device_input.copy_(pinned_input, non_blocking=True)
            multiply(left, right, out=output)
            pinned_output.copy_(device_output, non_blocking=True)

        start_work = _capture_graph(stream, enqueue_work) if use_graph else enqueue_work

        def project(particles: Array, copy: bool) -> Array:
            host_input[:] = particles
            start_work()
            synchronize()
            return host_output

        return project

    variants: Variants = {"mm": partial(build_variant, torch.mm, device_input, columns, device_output)}
    if case.batch_size == 1:
        variants["mv"] = partial(build_variant, torch.mv, columns.T, device_input[0], device_output[0])
    yield variants


def _capture_graph(stream: torch.cuda.Stream, enqueue_work: Callable[[], None]) -> Callable[[], None]:
    enqueue_work()  # cuBLAS cannot initialize during a capture
    stream.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        enqueue_work()
    replay: Callable[[], None] = graph.replay
    return replay
