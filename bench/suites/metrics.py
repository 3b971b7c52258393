"""The cost of `serve --metrics` to the data path: off, on, and on while it is scraped continuously."""

import contextlib
import http.client
import statistics
from collections import defaultdict
from collections.abc import Iterator
from multiprocessing.connection import Connection

from bench.harness import timing, traffic
from bench.harness.config import DEFAULT_CASE, RunConfig
from bench.harness.processes import wait_until_idle
from bench.harness.rows import Recorder, Row
from bench.harness.service_fixture import ServiceFixture
from bench.harness.traffic import Transport

MODES = ("off", "on", "scraped")


def run(recorder: Recorder, config: RunConfig) -> None:
    samples: defaultdict[tuple[Transport, str], list[Row]] = defaultdict(list)
    with (
        ServiceFixture(config.backend) as plain,
        ServiceFixture(config.backend, flags=("--metrics", "0")) as monitored,
    ):
        plain.client_pool.get_workers(2)  # they import while the services start
        monitored.client_pool.get_workers(3)
        for round_index in range(config.round_count):
            for mode in MODES if round_index % 2 else reversed(MODES):
                active, inactive = (plain, monitored) if mode == "off" else (monitored, plain)
                inactive.wait_until_parked()
                with active.use_bank():
                    wait_until_idle()
                    with _run_scraper(active) if mode == "scraped" else contextlib.nullcontext():
                        for transport in traffic.TRANSPORTS:
                            sample = _measure_transport(active, transport, 5 * config.base_seconds)
                            samples[transport, mode].append(sample)
    for (transport, mode), rows in samples.items():
        with recorder.record_row("metrics", transport, DEFAULT_CASE, metrics=mode) as row:
            for name in "p50_us", "gb_per_s":
                row[name] = round(statistics.median(sample[name] for sample in rows), 3)


def _measure_transport(service: ServiceFixture, transport: Transport, seconds: float) -> Row:
    with traffic.open_round_trip(service.address, transport) as project:
        timing.check_subject(project, DEFAULT_CASE)
        latency = timing.measure_back_to_back(project, DEFAULT_CASE, seconds)
    return latency | traffic.measure_bulk(service, transport, DEFAULT_CASE, seconds)


@contextlib.contextmanager
def _run_scraper(service: ServiceFixture) -> Iterator[None]:
    scraper = service.client_pool.get_workers(3)[-1]
    scraper.start_task(
        _scrape_until_stopped, service.ready_line.partition("metrics http://")[2].partition(",")[0]
    )
    scraper.receive()
    yield
    scraper.send("stop")
    scraper.receive()


def _scrape_until_stopped(connection: Connection, endpoint: str) -> None:
    """Each scrape waits for the service's next tick, so this makes ten per second."""
    _scrape_metrics(endpoint)
    connection.send("started")
    while not connection.poll():
        _scrape_metrics(endpoint)
    connection.recv()


def _scrape_metrics(endpoint: str) -> None:
    with contextlib.closing(http.client.HTTPConnection(endpoint, timeout=traffic.TIMEOUT_SECONDS)) as client:
        client.request("GET", "/metrics")
        if b"persist_delivery_latency_seconds_count" not in client.getresponse().read():
            raise RuntimeError(f"the response from {endpoint} lacks persist_delivery_latency_seconds_count")
