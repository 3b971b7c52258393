"""A producer and a reducing consumer in worker processes, with every result checked against the engine's."""

import itertools
import time
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np

from bench.harness import timing
from bench.harness.reduction_cases import Inputs
from bench.harness.rows import Row, WrongResult
from bench.harness.traffic import Transport
from bench.harness.workers import WorkerPool
from persist import Engine
from persist.array_types import Array
from persist.clients import Block, Consumer, Producer
from persist.reductions import Gate, Histogram, Nearest

TIMEOUT_SECONDS = 60
WARM_UP_FRACTION = 0.1
INTERVAL_SECONDS = 1.0  # of the slowest rate


class Load(NamedTuple):
    """The producer repeats `inputs.particles` for `seconds`. A histogram's window is one repetition."""

    inputs: Inputs
    push_size: int
    seconds: float
    max_backlog: int = 1 << 62  # particles that are pushed and not delivered


def compute_expected(inputs: Inputs) -> Array:
    """Returns each particle's nearest matrices or its running count of hits, or the window's scores."""
    with Engine(inputs.bank, "cpu", inputs.bank.dtype, reduction=inputs.reduction) as engine:
        result = engine.reduce(inputs.particles)
    if isinstance(inputs.reduction, Gate):
        return np.searchsorted(result.particle_indices, np.arange(len(inputs.particles) + 1))
    expected: Array = result.indices if isinstance(inputs.reduction, Nearest) else result.windows[0].scores
    return expected


def measure_throughput(
    pool: WorkerPool, address: str, transport: Transport, load: Load, expected: Array
) -> Row:
    consumer, producer = pool.get_workers(2)
    consumer.start_task(_consume, address, transport, load.inputs, expected)
    consumer.receive()
    producer.start_task(_produce, address, transport, load)
    pushed_count = producer.receive(load.seconds + 3 * TIMEOUT_SECONDS)
    consumer.send("finished")
    times, positions = consumer.receive()
    if positions[-1] != pushed_count:
        raise WrongResult(f"pushed {pushed_count:,} particles, but received the results of {positions[-1]:,}")
    start_time = times[0] + WARM_UP_FRACTION * (times[-1] - times[0])
    rate = (pushed_count - np.interp(start_time, times, positions)) / (times[-1] - start_time)
    interval_counts = np.diff(np.interp(np.arange(times[0], times[-1], INTERVAL_SECONDS), times, positions))
    return {
        "particles": pushed_count,
        "particles_per_s": round(rate),
        "slowest_particles_per_s": round(interval_counts.min() / INTERVAL_SECONDS)
        if len(interval_counts)
        else None,
    }


def _produce(connection: Connection, address: str, transport: Transport, load: Load) -> int:
    particles = load.inputs.particles
    batches = [
        particles[first : first + load.push_size] for first in range(0, len(particles), load.push_size)
    ]
    with Producer(address, transport=transport) as producer, timing.disable_gc():
        push = producer.push
        deadline = time.monotonic() + load.seconds
        for repetition in itertools.count():
            if repetition > 1 and time.monotonic() > deadline:
                break
            for batch in batches:
                push(batch, TIMEOUT_SECONDS)
            if producer.position - producer.delivered > load.max_backlog:
                producer.flush(delivered=True, timeout=TIMEOUT_SECONDS)
        producer.flush(delivered=True, timeout=3 * TIMEOUT_SECONDS)
        return producer.position


def _consume(
    connection: Connection, address: str, transport: Transport, inputs: Inputs, expected: Array
) -> tuple[Array, Array]:
    """Returns the time and the end position of each block."""
    times = []
    positions = [0]
    with Consumer(address, transport=transport, reduction=inputs.reduction) as consumer, timing.disable_gc():
        connection.send("connected")
        while True:
            try:
                block = consumer.receive(0.2)
            except TimeoutError:
                if connection.poll():
                    break
                continue
            if block.first != positions[-1] or not _is_block_correct(block, inputs, expected):
                raise WrongResult(
                    f"the block at first={block.first} is wrong; expected first={positions[-1]}"
                )
            times.append(time.monotonic())
            positions.append(block.first + len(block))
    connection.recv()
    return np.array(times), np.array(positions[1:])


def _is_block_correct(block: Block, inputs: Inputs, expected: Array) -> bool:
    period = len(inputs.particles)
    end = block.first + len(block)
    if isinstance(inputs.reduction, Histogram):
        windows = block.result.windows
        return len(windows) == end // period - block.first // period and all(
            window.is_complete and np.array_equal(window.scores, expected) for window in windows
        )
    if isinstance(inputs.reduction, Gate):
        hit_counts = [p // period * expected[-1] + expected[p % period] for p in (block.first, end)]
        return bool(len(block.result.matrix_indices) == hit_counts[1] - hit_counts[0])
    position = block.first
    while position < end:
        part = expected[position % period :][: end - position]
        if not np.array_equal(block.result.indices[position - block.first :][: len(part)], part):
            return False
        position += len(part)
    return True
