"""CUDA graph replay through cuda-bindings.

A new particle reaches the graph through pinned memory, or by an update of the kernel node's arguments.
The timed calls ignore the driver's status: a failed call leaves a stale result, which the check detects.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from bench.baselines import kernels
from bench.baselines.variants import Variants, record_baseline
from bench.harness.config import Case, RunConfig
from bench.harness.rows import Recorder
from bench.harness.timing import Project
from bench.harness.workload import Array, make_bank_columns
from persist.gpu.driver import Gpu, call_driver
from persist.system.memory import allocate_aligned_array


def run(recorder: Recorder, config: RunConfig) -> None:
    record_baseline(recorder, config, "graph", open_variants)


@contextlib.contextmanager
def open_variants(case: Case) -> Iterator[Variants]:
    with contextlib.closing(Gpu()) as gpu, gpu.make_current(), contextlib.ExitStack() as graphs:
        stream = gpu.stream
        row_size = 3 * case.matrix_count
        columns = make_bank_columns(case.dtype, case.matrix_count)
        host_input = allocate_aligned_array((case.batch_size, 3), case.dtype, for_device=True)
        host_output = allocate_aligned_array((case.batch_size, row_size), case.dtype, for_device=True)
        inputs = {"mapped": gpu.register_host_memory(host_input), "copied": gpu.allocate(host_input.nbytes)}
        outputs = {
            "mapped": gpu.register_host_memory(host_output),
            "copied": gpu.allocate(host_output.nbytes),
        }
        bank_address = gpu.allocate(columns.nbytes)
        gpu.upload(bank_address, columns)

        def build_variant(input_mode: str, output_mode: str) -> Project:
            is_inline = input_mode == "inline"
            kernel = kernels.select_kernel(is_inline, case.dtype, use_pointers=True)
            input_arguments = [0, 0, 0] if is_inline else [host_output.size, inputs[input_mode]]
            arguments = [bank_address, outputs[output_mode], row_size, *input_arguments]
            launcher = gpu.load_cubin(kernels.compile_cubin(*kernel, gpu.capability), arguments)

            def enqueue_work() -> None:
                if input_mode == "copied":
                    source = host_input.ctypes.data
                    call_driver(cu.cuMemcpyHtoDAsync, inputs["copied"], source, host_input.nbytes, stream)
                launcher.enqueue(kernels.count_blocks(case), kernels.BLOCK_THREADS)
                if output_mode == "copied":
                    target = host_output.ctypes.data
                    call_driver(cu.cuMemcpyDtoHAsync, target, outputs["copied"], host_output.nbytes, stream)

            graph = _capture_graph(stream, enqueue_work)
            graphs.callback(cu.cuGraphDestroy, graph)
            executable = call_driver(cu.cuGraphInstantiate, graph, 0)
            graphs.callback(cu.cuGraphExecDestroy, executable)
            if is_inline:
                return _build_inline_replay(graph, executable, stream, arguments, host_output)
            return _build_memory_replay(executable, stream, host_input, host_output)

        yield kernels.list_transfer_variants(case, build_variant)


def _capture_graph(stream: Any, enqueue_work: Callable[[], None]) -> Any:
    call_driver(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        enqueue_work()
    finally:
        graph = call_driver(cu.cuStreamEndCapture, stream)
    return graph


def _build_memory_replay(executable: Any, stream: Any, host_input: Array, host_output: Array) -> Project:
    replay = cu.cuGraphLaunch
    synchronize = cu.cuStreamSynchronize

    def project(particles: Array, copy: bool) -> Array:
        host_input[:] = particles
        replay(executable, stream)
        synchronize(stream)
        return host_output

    return project


def _build_inline_replay(
    graph: Any, executable: Any, stream: Any, arguments: list[int], host_output: Array
) -> Project:
    update = cu.cuGraphExecKernelNodeSetParams
    replay = cu.cuGraphLaunch
    synchronize = cu.cuStreamSynchronize
    root_nodes, _ = call_driver(cu.cuGraphGetRootNodes, graph, 1)
    node = root_nodes[0]
    # Each argument is at the start of a 64-bit word. The table of their addresses is in the same array, so
    # the `particle` view keeps it alive.
    count = len(arguments)
    words = np.array(arguments + [0] * count, np.int64)
    words[count:] = words.ctypes.data + 8 * np.arange(count)
    particle = words[count - 3 : count].view(host_output.dtype)[:: 8 // host_output.itemsize]
    parameters = call_driver(cu.cuGraphKernelNodeGetParams, node)
    parameters.kernelParams = words[count:].ctypes.data
    call_driver(update, executable, node, parameters)

    def project(particles: Array, copy: bool) -> Array:
        particle[:] = particles
        update(executable, node, parameters)
        replay(executable, stream)
        synchronize(stream)
        return host_output

    return project
