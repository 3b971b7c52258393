"""CuPy with pinned memory, preallocated arrays and one synchronization."""

import contextlib
from collections.abc import Iterator

import cupy
import cupyx

from bench.baselines.variants import Variants, record_baseline
from bench.harness.config import Case, RunConfig
from bench.harness.rows import Recorder
from bench.harness.workload import Array, make_bank_columns


def run(recorder: Recorder, config: RunConfig) -> None:
    with cupy.cuda.Stream(non_blocking=True):
        record_baseline(recorder, config, "cupy", open_variants)


@contextlib.contextmanager
def open_variants(case: Case) -> Iterator[Variants]:
    stream = cupy.cuda.get_current_stream()
    dot = cupy.dot
    columns = cupy.asarray(make_bank_columns(case.dtype, case.matrix_count))
    host_input: Array = cupyx.empty_pinned((case.batch_size, 3), case.dtype)
    host_output: Array = cupyx.empty_pinned((case.batch_size, 3 * case.matrix_count), case.dtype)
    device_input = cupy.empty(host_input.shape, case.dtype)
    device_output = cupy.empty(host_output.shape, case.dtype)
    input_address = host_input.ctypes.data
    output_address = host_output.ctypes.data

    def project_with_arrays(particles: Array, copy: bool) -> Array:
        host_input[:] = particles
        device_input.set(host_input, stream=stream)
        dot(device_input, columns, out=device_output)
        device_output.get(stream=stream, out=host_output)  # this synchronizes
        return host_output

    def project_with_pointers(particles: Array, copy: bool) -> Array:
        host_input[:] = particles
        device_input.data.copy_from_host_async(input_address, host_input.nbytes, stream)
        dot(device_input, columns, out=device_output)
        device_output.data.copy_to_host_async(output_address, host_output.nbytes, stream)
        stream.synchronize()
        return host_output

    yield {"set and get": lambda: project_with_arrays, "raw copies": lambda: project_with_pointers}
