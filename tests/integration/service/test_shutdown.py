"""Closing a producer, and shutting down the service."""

import signal
import subprocess
import sys

import pytest

import persist
from persist.clients import Consumer, Producer, status
from tests.support.oracle import make_particles
from tests.support.services import (
    ENDLESS_SECONDS,
    assert_sequential_blocks,
    count_particles,
    receive_blocks,
    suspend_process,
    wait_until,
)


def test_push_is_refused_after_close_timed_out(client_args, shared_service):
    with Consumer(**client_args) as consumer, Producer(**client_args) as producer:
        producer.push(make_particles(0, 5))
        with (
            suspend_process(shared_service.process.pid),
            pytest.raises(persist.Timeout, match="does not answer"),
        ):
            producer.close(0.05)
        assert_sequential_blocks(receive_blocks(consumer, 5))  # the service is running again
        with pytest.raises(persist.Closed, match="closing"):
            producer.push(make_particles(5, 5))
        producer.close()
        with pytest.raises(TimeoutError):  # no Gap follows, even after the grace period
            consumer.receive(1.2)


def test_unclosed_producer_flushes_at_exit_and_loads_no_compiler(client_args):
    script = f"""
import sys, numpy, persist.clients
producer = persist.clients.Producer(**{client_args!r})
producer.push(numpy.ones((20_000, 3)))
assert not {{"numba", "llvmlite", "cuda.bindings"}} & set(sys.modules)
"""
    with Consumer(**client_args) as consumer:
        result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
        assert (result.returncode, result.stderr) == (0, b"")
        receive_blocks(consumer, 20_000)
        with pytest.raises(TimeoutError):  # no Gap follows, even after the grace period
            consumer.receive(1.3)


@pytest.mark.parametrize(("transport", "signal_number"), [("zmq", signal.SIGINT), ("shm", signal.SIGTERM)])
def test_shutdown_drains_and_ends_iteration(serve, transport, signal_number):
    service = serve(drain=ENDLESS_SECONDS)
    client_args = {"address": service.address, "transport": transport}
    with (
        Consumer(**client_args) as consumer,
        Consumer(**client_args, on_lag="drop") as viewer,
        Producer(**client_args) as producer,
    ):
        producer.push(make_particles(0, 400_000))
        producer.flush()
        service.process.send_signal(signal_number)
        blocks = list(consumer)
        assert len(list(viewer)) > 0
        with pytest.raises(persist.Closed):
            consumer.receive(1)
        assert service.process.wait(10) == 0
        producer.flush(delivered=True)
        with pytest.raises(persist.Timeout, match=r"0 of 1 .*shut down"):
            producer.push(make_particles(0, 1), timeout=0.1)
    assert_sequential_blocks(blocks)
    assert count_particles(blocks) == 400_000
    assert "none undelivered" in service.log


@pytest.mark.parametrize(
    ("transport", "drain_end"), [("zmq", "timeout"), ("shm", "timeout"), ("shm", "second signal")]
)
def test_shutdown_reports_undelivered_particles(serve, transport, drain_end):
    service = serve(5000, drain=0.3 if drain_end == "timeout" else ENDLESS_SECONDS)
    consumer = Consumer(service.address, transport=transport)
    producer = Producer(service.address, transport=transport)
    producer.push(make_particles(0, 9000))
    producer.flush()
    if drain_end == "second signal":
        service.process.terminate()
        wait_until(lambda: "shutting down" in status(service.address)["waiting_for"])
    assert service.stop() == 0
    assert "9,000 particles undelivered" in service.log
    with pytest.raises(persist.Closed, match="9,000 particles undelivered"), producer:
        pass
    blocks = []
    with consumer:
        with pytest.raises(persist.Gap) as caught:
            blocks.extend(consumer)
        assert list(consumer) == []
    assert_sequential_blocks(blocks)
    received_count = count_particles(blocks)
    gap = caught.value
    assert (gap.producer, gap.first, gap.count) == (producer.id, received_count, 9000 - received_count)
