"""The lower bound for a GPU: a bare ping-pong with a resident kernel, plus the bytes at the copy engine's rate."""

import contextlib
import time

import numba
import numpy as np
from cuda.bindings import driver as cu
from numba import types

from bench.baselines.kernels import INT64, compile_cubin
from bench.harness import timing
from bench.harness.config import MIB, Case, RunConfig
from bench.harness.rows import Recorder, Row, WrongResult
from bench.harness.workload import Array
from persist.gpu.driver import Gpu, call_driver
from persist.gpu.intrinsics import acquire_from_host, read_global_timer_ns, store_to_host
from persist.jit.intrinsics import load_acquire, store_release
from persist.system.memory import allocate_aligned_array

PING_INDEX = 0
PONG_INDEX = 128
WORD_COUNT = 256
TRIP_COUNT = 20_000
WARM_UP_TRIP_COUNT = 2_000
TIMEOUT_NS = 2_000_000_000
CLOCK_READ_MASK = 1023  # both sides read their clock once in 1,024 polls
COPY_BYTES = 64 * MIB
QUEUED_COPIES = 4
COPY_TRIALS = 3  # the rate varies by 10% between allocations, so the fastest counts
CLOCK_MONOTONIC = time.CLOCK_MONOTONIC
SIGNATURE = (INT64,)

_clock_gettime = types.ExternalFunction("clock_gettime", types.int32(types.int64, types.uintp))


def answer_pings(words_address: int) -> None:
    deadline_ns = read_global_timer_ns() + TIMEOUT_NS
    poll_count = 0
    for trip in range(1, TRIP_COUNT + 1):
        while acquire_from_host(words_address, PING_INDEX) != trip:
            poll_count += 1
            if poll_count & CLOCK_READ_MASK == 0 and read_global_timer_ns() > deadline_ns:
                return
        store_to_host(words_address, PONG_INDEX, trip)


@numba.njit  # type: ignore[untyped-decorator]
def _read_clock_ns(timespec: Array) -> int:
    _clock_gettime(CLOCK_MONOTONIC, timespec.ctypes.data)
    return int(timespec[0] * 1_000_000_000 + timespec[1])


@numba.njit("boolean(int64, int64[::1])", nogil=True)  # type: ignore[untyped-decorator]
def send_pings(words_address: int, send_times_ns: Array) -> bool:
    """Fills `send_times_ns`. Returns False on a timeout."""
    timespec = np.zeros(2, np.int64)
    deadline_ns = _read_clock_ns(timespec) + TIMEOUT_NS
    poll_count = 0
    for trip in range(1, TRIP_COUNT + 1):
        store_release(words_address, PING_INDEX, trip)
        send_times_ns[trip - 1] = _read_clock_ns(timespec)  # overlaps the ping, so it adds no latency
        while load_acquire(words_address, PONG_INDEX) != trip:
            poll_count += 1
            if poll_count & CLOCK_READ_MASK == 0 and _read_clock_ns(timespec) > deadline_ns:
                return False
    return True


def run(recorder: Recorder, config: RunConfig) -> None:
    with contextlib.closing(Gpu()) as gpu, gpu.make_current():
        gb_per_s = max(_measure_copy_rate(gpu, 6 * config.base_seconds) for _ in range(COPY_TRIALS))
        recorder.send_row({"kind": "bandwidth", "subject": "copy engine", "gb_per_s": gb_per_s})
        round_trip = _measure_ping_pong(gpu)
        recorder.send_row({"kind": "ping-pong", "subject": "numba"} | round_trip)
    for bank in config.list_banks():
        for case in bank.expand_batch_sizes():
            with recorder.record_row("call", "floor", case) as row:
                row |= compute_floor(case, round_trip["p50_us"], gb_per_s)


def compute_floor(case: Case, round_trip_us: float, gb_per_s: float) -> Row:
    floor_us = round_trip_us + case.batch_size * case.bytes_per_particle / gb_per_s / 1e3
    return {"p50_us": round(floor_us, 3)} | timing.compute_throughput(case, case.batch_size, floor_us / 1e6)


def _measure_ping_pong(gpu: Gpu) -> Row:
    words = allocate_aligned_array((WORD_COUNT,), np.int64, for_device=True)
    send_times_ns = np.zeros(TRIP_COUNT, np.int64)
    launcher = gpu.load_cubin(
        compile_cubin(answer_pings, SIGNATURE, gpu.capability), [gpu.register_host_memory(words)]
    )
    launcher.enqueue(1, 1)
    cu.cuStreamQuery(gpu.stream)  # flushes the launch
    is_complete = send_pings(words.ctypes.data, send_times_ns)
    call_driver(cu.cuStreamSynchronize, gpu.stream)
    if not is_complete:
        raise TimeoutError(f"the ping-pong did not finish within {TIMEOUT_NS / 1e9:g} s")
    return timing.compute_percentiles(np.diff(send_times_ns[WARM_UP_TRIP_COUNT:]))


def _measure_copy_rate(gpu: Gpu, seconds: float) -> float:
    """Returns GB/s from the device to pinned memory of the kind that the engine writes to."""
    expected = np.random.default_rng(3).random(COPY_BYTES // 8)
    target = allocate_aligned_array(expected.shape, expected.dtype, for_device=True)
    source_address = gpu.allocate(COPY_BYTES)
    gpu.register_host_memory(target)
    gpu.upload(source_address, expected)

    def copy_to_host() -> None:
        for _ in range(QUEUED_COPIES):
            call_driver(cu.cuMemcpyDtoHAsync, target.ctypes.data, source_address, COPY_BYTES, gpu.stream)
        call_driver(cu.cuStreamSynchronize, gpu.stream)

    median_seconds = timing.measure_median_seconds(copy_to_host, seconds)
    if not np.array_equal(target, expected):
        raise WrongResult("the copy differs from its source")
    return round(QUEUED_COPIES * COPY_BYTES / median_seconds / 1e9, 3)
