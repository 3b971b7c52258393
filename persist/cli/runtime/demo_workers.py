"""The three processes of `persist demo`.

Each transport carries three passes over the scene: a bulk pass that is verified, a bulk pass that is timed,
and single particles that are both timed and verified.
"""

import signal
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from persist import scene
from persist.cli.options.common import TransportName
from persist.clients import Consumer, Producer
from persist.errors import Error
from persist.protocol import shm_layout

BULK_PARTICLE_COUNT = 20_000
SINGLE_PARTICLE_COUNT = 500
_TIMEOUT_SECONDS = 60

TRANSPORT_LABELS: dict[TransportName, str] = {"zmq": "ZeroMQ"}
if shm_layout.IS_SUPPORTED:
    TRANSPORT_LABELS["shm"] = "shared memory"

type SendResult = Callable[[Any], None]


class PassTimes(NamedTuple):
    """When the timed particles were pushed or received, on the monotonic clock that all processes share."""

    bulk: float
    single_particles: list[float]


class _ReceivedBlock(NamedTuple):
    scene_index: int  # of the block's first particle
    projections: NDArray[Any]  # borrowed until the next receive
    receive_time: float


def run_service(send_result: SendResult, address: str, backend: str, dtype: str) -> None:
    from persist.options import Options
    from persist.service import Service, Settings

    with Service(scene.velocity_bank(), Settings(address, drain=0.0), dtype, Options(backend)) as service:
        signal.signal(signal.SIGTERM, lambda signal_number, frame: service.stop())
        send_result(service.stats())
        service.run()


def run_producer(send_result: SendResult, address: str) -> None:
    send_result({transport: _push_passes(address, transport) for transport in TRANSPORT_LABELS})


def run_consumer(send_result: SendResult, address: str) -> None:
    send_result({transport: _receive_passes(address, transport) for transport in TRANSPORT_LABELS})


def verify_projections(
    projections: NDArray[Any], bank: NDArray[np.float64], particles: NDArray[np.float64]
) -> None:
    """Raise unless `projections` equals NumPy's float64 result within the rounding error of its dtype."""
    bank_rows = bank.reshape(-1, 3)
    max_error = np.abs(projections.reshape(len(particles), -1) - particles @ bank_rows.T).max()
    max_magnitude = (np.abs(bank_rows) @ np.abs(particles).max(axis=0)).max()
    if not max_error <= 4 * np.finfo(projections.dtype).eps * max_magnitude:  # also catches NaN
        raise Error(
            f"its projections differ from NumPy's by {max_error:g}: report this, and try --backend cpu"
        )


def _push_passes(address: str, transport: TransportName) -> PassTimes:
    with Producer(address, sensor=scene.SENSOR, time_unit="s", transport=transport) as producer:
        particles = scene.moving_circle(BULK_PARTICLE_COUNT).astype(producer.dtype)

        def push_and_flush(batch: NDArray[Any]) -> float:
            push_time = time.monotonic()
            producer.push(batch, timeout=_TIMEOUT_SECONDS)
            producer.flush(delivered=True, timeout=_TIMEOUT_SECONDS)  # the next push finds an empty queue
            return push_time

        push_and_flush(particles)
        bulk_time = push_and_flush(particles)
        single_times = [push_and_flush(particle) for particle in particles[:SINGLE_PARTICLE_COUNT]]
    return PassTimes(bulk_time, single_times)


def _receive_passes(address: str, transport: TransportName) -> PassTimes:
    particles = scene.moving_circle(BULK_PARTICLE_COUNT)
    bank = scene.velocity_bank()
    with Consumer(address, transport=transport) as consumer:
        for block in _receive_pass(consumer, 0, BULK_PARTICLE_COUNT):
            block_particles = particles[block.scene_index : block.scene_index + len(block.projections)]
            verify_projections(block.projections, bank, block_particles)

        timed_blocks = _receive_pass(consumer, BULK_PARTICLE_COUNT, BULK_PARTICLE_COUNT)
        bulk_time = max(block.receive_time for block in timed_blocks)

        # These are verified after the pass, because the service would sleep during a pause between
        # particles. `ones` touches every page beforehand.
        single_projections = np.ones((SINGLE_PARTICLE_COUNT, len(bank), 3), consumer.dtype)
        single_times = []
        for block in _receive_pass(consumer, 2 * BULK_PARTICLE_COUNT, SINGLE_PARTICLE_COUNT):
            single_projections[block.scene_index] = block.projections[0]
            single_times.append(block.receive_time)
    verify_projections(single_projections, bank, particles[:SINGLE_PARTICLE_COUNT])
    return PassTimes(bulk_time, single_times)


def _receive_pass(consumer: Consumer, start_position: int, particle_count: int) -> Iterator[_ReceivedBlock]:
    scene_index = 0
    while scene_index < particle_count:
        block = consumer.receive(_TIMEOUT_SECONDS, copy=False)
        receive_time = time.monotonic()
        expected_position = start_position + scene_index
        if block.first != expected_position:
            raise Error(f"received position {block.first}, but expected {expected_position}: report this")
        yield _ReceivedBlock(scene_index, block.projections, receive_time)
        scene_index += len(block.projections)
