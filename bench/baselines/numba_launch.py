"""A numba launch and a synchronization for every call, with the signature and configuration fixed in advance.

"numba" passes arrays, as is usual. "numba-pointers" passes raw addresses, which numba marshals faster.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import cuda

from bench.baselines import kernels
from bench.baselines.variants import Variants, record_baseline
from bench.harness.config import Case, RunConfig
from bench.harness.rows import Recorder
from bench.harness.timing import Project
from bench.harness.workload import Array, make_bank_columns
from persist.gpu.compiler import import_numba_cuda


def run(recorder: Recorder, config: RunConfig) -> None:
    import_numba_cuda().config.CUDA_LOW_OCCUPANCY_WARNINGS = 0
    record_baseline(recorder, config, "numba", functools.partial(open_variants, use_pointers=False))
    record_baseline(recorder, config, "numba-pointers", functools.partial(open_variants, use_pointers=True))


@functools.cache
def _compile_dispatcher(is_inline: bool, dtype: str, use_pointers: bool) -> Any:
    kernel = kernels.select_kernel(is_inline, dtype, use_pointers)
    return cuda.jit(cuda.types.void(*kernel.signature))(kernel.function)


@contextlib.contextmanager
def open_variants(case: Case, use_pointers: bool) -> Iterator[Variants]:
    row_size = 3 * case.matrix_count
    output_size = row_size * case.batch_size
    stream = cuda.stream()
    columns = cuda.to_device(make_bank_columns(case.dtype, case.matrix_count).reshape(-1))
    device_input = cuda.device_array(3 * case.batch_size, case.dtype)
    device_output = cuda.device_array(output_size, case.dtype)
    inputs = {"mapped": cuda.mapped_array(3 * case.batch_size, case.dtype), "copied": device_input}
    outputs = {"mapped": cuda.mapped_array(output_size, case.dtype), "copied": device_output}
    host_input = np.asarray(inputs["mapped"])
    host_output = np.asarray(outputs["mapped"])
    host_input_rows = host_input.reshape(-1, 3)
    synchronize = stream.synchronize
    cuda.synchronize()

    def to_argument(array: Any) -> Any:
        return array.device_ctypes_pointer.value if use_pointers else array

    def build_variant(input_mode: str, output_mode: str) -> Project:
        is_inline = input_mode == "inline"
        copies_input = input_mode == "copied"
        copies_output = output_mode == "copied"
        dispatcher = _compile_dispatcher(is_inline, case.dtype, use_pointers)
        launch = dispatcher[kernels.count_blocks(case), kernels.BLOCK_THREADS, stream]
        bank = to_argument(columns)
        output = to_argument(outputs[output_mode])
        batch = None if is_inline else to_argument(inputs[input_mode])

        def project(particles: Array, copy: bool) -> Array:
            if is_inline:
                launch(bank, output, row_size, *particles.tolist())
            else:
                host_input_rows[:] = particles
                if copies_input:
                    device_input.copy_to_device(host_input, stream=stream)
                launch(bank, output, row_size, output_size, batch)
            if copies_output:
                device_output.copy_to_host(host_output, stream=stream)
            synchronize()
            return host_output

        return project

    yield kernels.list_transfer_variants(case, build_variant)
