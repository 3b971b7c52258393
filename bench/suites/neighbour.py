"""The speed of another process that saturates the GPU with arithmetic, beside a service."""

import contextlib
import time
from typing import Any

import numpy as np
from numba import cuda

from bench.baselines.kernels import BLOCK_THREADS, INT64, compile_cubin
from bench.harness.arrivals import Arrivals
from bench.harness.config import DEFAULT_CASE, RunConfig
from bench.harness.rows import Recorder, Row
from bench.harness.service_fixture import PARK_DELAY_SECONDS, ServiceFixture
from bench.harness.traffic import Traffic
from persist.gpu.driver import Gpu

STEP_COUNT = 50_000
BLOCKS_PER_MULTIPROCESSOR = 4
QUEUED_LAUNCHES = 8
BUSY_RATE = 100_000
WARM_UP_SECONDS = 0.1
SIGNATURE = (cuda.types.CPointer(cuda.types.float32), INT64)


def repeat_multiply_add(output: Any, step_count: int) -> None:
    value = np.float32(cuda.threadIdx.x)
    for _ in range(step_count):
        value = value * np.float32(0.999) + np.float32(0.5)
    output[cuda.grid(1)] = value


class Neighbour:
    """Runs in the suite's process; the service and its clients are other processes."""

    def __init__(self, gpu: Gpu, seconds: float) -> None:
        self._gpu = gpu
        self._seconds = seconds
        self._block_count = BLOCKS_PER_MULTIPROCESSOR * gpu.get_attribute("MULTIPROCESSOR_COUNT")
        output_address = gpu.allocate(4 * BLOCK_THREADS * self._block_count)
        cubin = compile_cubin(repeat_multiply_add, SIGNATURE, gpu.capability)
        self._launcher = gpu.load_cubin(cubin, [output_address, STEP_COUNT])

    def measure_speed(self) -> Row:
        self._run_kernels(WARM_UP_SECONDS)  # an idle GPU lowers its clocks
        return {"kernels_per_s": round(self._run_kernels(self._seconds), 1)}

    def _run_kernels(self, seconds: float) -> float:
        """Returns kernels per second."""
        launch_count = 0
        start_time = time.perf_counter()
        while (elapsed_seconds := time.perf_counter() - start_time) < seconds:
            for _ in range(QUEUED_LAUNCHES):
                self._launcher.enqueue(self._block_count, BLOCK_THREADS)
            self._gpu.synchronize()
            launch_count += QUEUED_LAUNCHES
        return launch_count / elapsed_seconds


def run(recorder: Recorder, config: RunConfig) -> None:
    seconds = 12 * config.base_seconds
    with contextlib.closing(Gpu()) as gpu, gpu.make_current():
        neighbour = Neighbour(gpu, seconds)
        with recorder.record_row("neighbour", "alone") as row:
            row |= neighbour.measure_speed()
        with ServiceFixture("gpu") as service:
            service.client_pool.get_workers(2)  # they import while the service starts
            with recorder.record_row("neighbour", "parked") as row, service.use_bank():
                time.sleep(PARK_DELAY_SECONDS)
                row["parked"] = service.get_status()["parked"]
                row |= neighbour.measure_speed()
            with recorder.record_row("neighbour", "busy") as row, service.use_bank():
                arrivals = Arrivals("poisson", BUSY_RATE, WARM_UP_SECONDS + seconds + 0.05)
                stream = Traffic(service, "shm", DEFAULT_CASE, arrivals)
                row |= neighbour.measure_speed()
                stream.collect_logs()
        with (
            recorder.record_row("neighbour", "idle") as row,
            ServiceFixture("gpu", flags=("--idle", "spin")) as service,
            service.use_bank(),
        ):
            row |= neighbour.measure_speed()
