"""A default service's CPU use while it is idle with clients connected, and its memory with a full store."""

import time
from multiprocessing.connection import Connection

from bench.harness import traffic, workload
from bench.harness.config import DEFAULT_CASE, MIB, RunConfig
from bench.harness.rows import Recorder, Row
from bench.harness.service_fixture import PARK_DELAY_SECONDS, ServiceFixture
from persist import Timeout
from persist.clients import Consumer, Producer

PRODUCER_COUNT = 2  # one producer's replay buffer could fill before the store does
MAX_PUSHED_BYTES = 1024 * MIB


def run(recorder: Recorder, config: RunConfig) -> None:
    with ServiceFixture(config.backend) as service:
        service.client_pool.get_workers(PRODUCER_COUNT)  # they import while the service starts
        with recorder.record_row("idle", "service") as row, service.use_bank():
            row |= _measure_idle_cpu(service, max(50 * config.base_seconds, 0.5))
        with recorder.record_row("memory", "service") as row, service.use_bank():
            for transport in traffic.TRANSPORTS:  # touches the pages of every buffer
                traffic.measure_bulk(service, transport, DEFAULT_CASE, 5 * config.base_seconds)
            workers = service.client_pool.get_workers(PRODUCER_COUNT)
            for worker in workers:
                worker.start_task(_fill_store, service.address)
            row["pushed_mib"] = round(sum(worker.receive() for worker in workers) / MIB, 1)
            row["peak_mib"] = service.read_peak_memory_mib()


def _measure_idle_cpu(service: ServiceFixture, seconds: float) -> Row:
    with Consumer(service.address) as consumer, Producer(service.address) as producer:
        producer.push(workload.make_particle_pool(DEFAULT_CASE.dtype)[0])
        consumer.receive(timeout=traffic.TIMEOUT_SECONDS)
        time.sleep(PARK_DELAY_SECONDS)
        return {
            "cpu_percent": service.get_process().cpu_percent(seconds),
            "parked": service.get_status()["parked"],
        }


def _fill_store(connection: Connection, address: str) -> None:
    """Pushes without a consumer until `push` times out, and stays connected until the worker is closed."""
    pool = workload.make_particle_pool(DEFAULT_CASE.dtype)
    producer = Producer(address, transport="zmq")
    for pushed_bytes in range(0, MAX_PUSHED_BYTES, pool.nbytes):
        try:
            producer.push(pool, timeout=0.5)
        except Timeout as timeout:
            connection.send(pushed_bytes + timeout.accepted * pool[0].nbytes)
            connection.recv()
    raise RuntimeError(f"the store was not full after {MAX_PUSHED_BYTES // MIB} MiB")
