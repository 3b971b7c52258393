"""Metrics and probes are accurate, and no HTTP client can harm the service."""

import contextlib
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import zmq

from persist import BackendError, Gap, InputError
from persist.clients import Consumer, Producer
from persist.compute import backends
from persist.protocol import codec, messages
from persist.service import Service, Settings
from persist.service.monitoring import health, http_server, metrics
from persist.service.settings import parse_metrics_address
from tests.support.faults import break_kernel
from tests.support.metrics import http_get, read_probes, scrape_metrics, wait_for_metrics
from tests.support.oracle import make_particles
from tests.support.services import (
    acknowledge_last_block,
    assert_sequential_blocks,
    receive_blocks,
    wait_until,
)
from tests.support.threaded_service import run_service_in_thread

LATENCY = "persist_delivery_latency_seconds"


def get_metrics_url(served):
    return re.search(r"metrics (http://127\.0\.0\.1:\d+),", served.ready_line)[1]


@pytest.fixture
def make_settings(tmp_path_factory):
    return lambda **options: Settings(f"ipc://{tmp_path_factory.mktemp('m')}/s", **({"metrics": 0} | options))


def test_metrics_follow_the_stream(serve, transport):
    served = serve(metrics=0)
    url = get_metrics_url(served)
    address = served.address
    with (
        Consumer(address, transport=transport) as consumer,
        Producer(address, transport=transport) as producer,
    ):
        started_at = time.monotonic()
        producer.push(make_particles(0, 100))
        producer.flush()
        flushed_at = time.monotonic()
        assert_sequential_blocks(receive_blocks(consumer, 100))
        before_ack = scrape_metrics(url)
        [lag_name] = [name for name in before_ack if name.startswith("persist_consumer_lag_particles")]
        assert lag_name.endswith(" block")
        assert before_ack[lag_name] == before_ack["persist_particles_accepted_total"] == 100
        assert before_ack["persist_particles_delivered_total"] == before_ack[f"{LATENCY}_count"] == 0
        assert before_ack["persist_store_used_bytes"] == 2400
        assert 0 < before_ack["persist_ring_used_particles"] <= 100 or transport == "zmq"
        assert (
            before_ack[f"persist_producers {transport}"] == before_ack[f"persist_consumers {transport}"] == 1
        )

        held_seconds = time.monotonic() - flushed_at
        acknowledge_last_block(consumer)
        producer.flush(delivered=True)
        elapsed_seconds = time.monotonic() - started_at
        after_ack = scrape_metrics(url)
        assert (
            after_ack[lag_name]
            == after_ack["persist_undelivered_particles"]
            == after_ack["persist_ring_used_particles"]
            == 0
        )
        assert after_ack["persist_particles_delivered_total"] == after_ack[f"{LATENCY}_bucket 100.0"] == 100
        assert after_ack["persist_particles_projected_total"] == 100
        # The service reads the same clock between the test's readings, so these bounds hold under any load.
        assert held_seconds < after_ack[f"{LATENCY}_sum"] / 100 < elapsed_seconds
        bounds = {bound: after_ack[f"{LATENCY}_bucket {bound}"] for bound in metrics.BUCKETS}
        assert {count for bound, count in bounds.items() if float(bound) < held_seconds} == {0}
        assert {count for bound, count in bounds.items() if float(bound) > elapsed_seconds} == {100}
    assert lag_name not in scrape_metrics(url)


def test_gaps_and_discards_are_counted(make_settings, tmp_path_factory):
    pull = f"ipc://{tmp_path_factory.mktemp('m')}/pull"
    with run_service_in_thread(make_settings(lossy=True, grace=0, pull=pull)) as (service, _):
        with Producer(service.address) as producer:
            producer.push(make_particles(0, 7))
        wait_for_metrics(service.metrics, particles_discarded_total=7, delivery_latency_seconds_count=0)

        with (
            Consumer(service.address) as consumer,
            zmq.Context() as context,
            context.socket(zmq.PUSH) as sender,
        ):
            sender.connect(pull)
            for first in 0, 1, 5:
                sender.send(codec.Encoder().encode(messages.Particles("plain", first, "float64")) + bytes(24))
            with pytest.raises(Gap):
                receive_blocks(consumer, 3)
            script = f"""import os; from persist.clients import *
c, p = Consumer({service.address!r}), Producer({service.address!r}); p.push([1, 2, 3]); p.flush(); os._exit(0)"""
            subprocess.run([sys.executable, "-c", script], check=True, timeout=30)
            causes = "producer_lost", "consumer_lost", "positions_skipped"
            wait_for_metrics(service.metrics, **{f"gaps_total {cause}": 1 for cause in causes})


def test_probes_from_start_to_drain(make_settings, monkeypatch):
    servers = []
    seen = []
    start_backend = backends.start_backend
    init_server = http_server.MetricsServer.__init__

    def record_server(server, *arguments):
        servers.append(server)
        init_server(server, *arguments)

    def probe_and_start_backend(*arguments, **options):
        seen.append((read_probes(servers[0].url), scrape_metrics(servers[0].url)["persist_ready"]))
        return start_backend(*arguments, **options)

    monkeypatch.setattr(http_server.MetricsServer, "__init__", record_server)
    monkeypatch.setattr(backends, "start_backend", probe_and_start_backend)
    monkeypatch.setattr(health, "STUCK_SECONDS", 0)  # a running loop is live, however late its last tick
    with run_service_in_thread(make_settings(drain=60)) as (service, result):
        assert seen == [(("starting", 200, 503), 0)]
        assert read_probes(service.metrics) == ("serving", 200, 200)
        with Consumer(service.address) as consumer:
            with Producer(service.address) as producer:
                producer.push(make_particles(0, 3))
            service.stop()
            wait_until(lambda: read_probes(service.metrics) == ("draining", 200, 503))
            wait_for_metrics(service.metrics, undelivered_particles=3, ready=0)
            assert_sequential_blocks(list(consumer))
        assert result.result(10) == 0
    with pytest.raises(ConnectionRefusedError):
        http_get(service.metrics, "/live")


def test_stuck_loop_or_dead_backend_is_not_live(make_settings, monkeypatch):
    monkeypatch.setattr(health, "STUCK_SECONDS", 0.2)
    with run_service_in_thread(make_settings()) as (service, result):
        unblocked = threading.Event()
        service._projector.backend.check_health = lambda: unblocked.wait(30)
        wait_until(lambda: http_get(service.metrics, "/live") == (503, "stuck\n"))
        samples = scrape_metrics(service.metrics)
        unblocked.set()
        assert samples["persist_live"] == samples["persist_ready"] == 0
        assert "persist_particles_accepted_total" not in samples
        wait_until(lambda: read_probes(service.metrics) == ("serving", 200, 200))

        break_kernel(service._projector, "dead")
        assert isinstance(result.exception(10), BackendError)
        assert read_probes(service.metrics) == ("stopped", 503, 503)


def test_idle_and_malformed_http_clients_do_not_affect_service(serve):
    served = serve(metrics=0)
    url = get_metrics_url(served)
    host_and_port = parse_metrics_address(url)
    for request in b"\xff\0\r\n\r\n", b"GET /metrics HTTP/1.0\r\n\r\n", b"POST /live HTTP/1.0\r\n\r\n":
        with socket.create_connection(host_and_port, 10) as connection:
            connection.sendall(request)
    with contextlib.ExitStack() as stack:
        count = http_server.MAX_CONNECTIONS + 8
        idle_connections = [
            stack.enter_context(socket.create_connection(host_and_port, 5)) for _ in range(count)
        ]
        idle_connections[-1].sendall(b"GET /metr")
        assert read_probes(url) == ("serving", 200, 200) and http_get(url, "/")[0] == 404
        assert idle_connections[0].recv(1) == b""
        with Consumer(served.address) as consumer, Producer(served.address) as producer:
            producer.push(make_particles(0, 10))
            assert_sequential_blocks(receive_blocks(consumer, 10))
        assert served.stop(signal.SIGTERM, timeout=http_server.IDLE_TIMEOUT_SECONDS / 2) == 0


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_metrics_pass_promtool_check(make_settings):
    with run_service_in_thread(make_settings()) as (service, _), Consumer(service.address):
        text = http_get(service.metrics, "/metrics")[1]
    result = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    assert LATENCY in text and (result.returncode, result.stdout + result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("address", "host_and_port"),
    [
        (9464, ("127.0.0.1", 9464)),
        ("0", ("127.0.0.1", 0)),
        ("0.0.0.0:80", ("0.0.0.0", 80)),
        ("tcp://localhost:1", ("localhost", 1)),
        ("[::1]:65535", ("::1", 65535)),
    ],
)
def test_parse_metrics_address(address, host_and_port):
    assert parse_metrics_address(address) == host_and_port


@pytest.mark.parametrize(
    "address", ["", ":9464", "host", "65536", -1, True, "ipc://x", "a..b:1", "::1:80", "1\n"]
)
def test_invalid_metrics_address_is_refused(address):
    with pytest.raises(InputError, match="HOST:PORT"):
        Settings(metrics=address)


def test_error_names_port_in_use_or_missing_extra(make_settings, monkeypatch):
    with (
        socket.create_server(("127.0.0.1", 0)) as occupant,
        pytest.raises(InputError, match="already in use"),
    ):
        Service(np.eye(3), make_settings(metrics=occupant.getsockname()[1]))
    monkeypatch.delitem(sys.modules, http_server.__name__)
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(InputError, match="metrics extra"):
        Service(np.eye(3), make_settings())
