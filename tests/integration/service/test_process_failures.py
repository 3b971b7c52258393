"""Clients and services that are killed or suspended, and kernels that fail."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import persist
from persist.clients import Consumer, Producer, status
from tests.support import faulty_service
from tests.support.commands import CAPTURE_OUTPUT, wait_for_exit
from tests.support.oracle import make_particles
from tests.support.paths import REPOSITORY_ROOT
from tests.support.services import (
    ENDLESS_SECONDS,
    acknowledge_last_block,
    assert_sequential_blocks,
    receive_blocks,
    receive_gap,
    suspend_process,
    wait_until,
)

PUSH_SEVEN_PARTICLES = "producer = Producer(**client_args); producer.push(np.ones((7, 3))); producer.flush()"
RECEIVE_ONE_BLOCK = "consumer = Consumer(**client_args); consumer.receive(5)"


@pytest.fixture
def start_client_process():
    """Runs statements in a child process, and returns once they are done. The child stays connected."""
    processes = []

    def start_client_process(client_args, *statements):
        lines = [
            "import sys, numpy as np",
            "from persist.clients import Consumer, Producer",
            f"client_args = {client_args!r}",
            *statements,
            "print('ready', flush=True)",
            "sys.stdin.read()",
        ]
        command = [sys.executable, "-c", "\n".join(lines)]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        processes.append(process)
        assert process.stdout.readline() == b"ready\n"
        return process

    yield start_client_process
    for process in processes:
        process.kill()
        process.communicate()


def test_suspended_clients_block_delivery_and_killed_clients_expire(client_args, start_client_process):
    with Consumer(**client_args) as consumer, Producer(**client_args) as producer:
        producer.push(make_particles(0, 10))
        child = start_client_process(client_args, RECEIVE_ONE_BLOCK, PUSH_SEVEN_PARTICLES)
        blocks = receive_blocks(consumer, 17)
        acknowledge_last_block(consumer)
        child.send_signal(signal.SIGSTOP)
        with pytest.raises(TimeoutError, match="has not taken"):
            producer.flush(delivered=True, timeout=2)  # four grace periods
        child.kill()
        producer.flush(delivered=True)
        assert receive_gap(consumer) == (blocks[-1].producer, 7, None)


def test_killed_consumer_blocks_delivery_during_grace_period(serve, start_client_process, transport):
    service = serve(grace=ENDLESS_SECONDS)
    client_args = {"address": service.address, "transport": transport}
    with Consumer(**client_args) as consumer, Producer(**client_args) as producer:
        producer.push(make_particles(0, 10))
        child = start_client_process(client_args, RECEIVE_ONE_BLOCK)
        receive_blocks(consumer, 10)
        acknowledge_last_block(consumer)
        child.kill()
        wait_until(lambda: "lost its connection" in status(service.address)["waiting_for"])
        with pytest.raises(TimeoutError, match="lost its connection"):
            producer.flush(delivered=True, timeout=1)


def test_shutdown_during_grace_period_of_killed_producer_is_gap(serve, start_client_process, transport):
    service = serve(grace=ENDLESS_SECONDS)
    client_args = {"address": service.address, "transport": transport}
    with Consumer(**client_args) as consumer:
        child = start_client_process(client_args, PUSH_SEVEN_PARTICLES)
        (block,) = receive_blocks(consumer, 7)
        acknowledge_last_block(consumer)
        child.kill()
        child.wait()
        assert service.stop() == 0
        assert receive_gap(consumer) == (block.producer, 7, None)
        assert list(consumer) == []


def test_shm_unread_wakeup_does_not_hide_dead_service(serve):
    service = serve()
    with (
        pytest.raises(TimeoutError, match="does not answer"),
        Producer(service.address, transport="shm") as producer,
    ):
        producer.push(make_particles(0, 5))
        with pytest.raises(TimeoutError):
            producer.flush(delivered=True, timeout=0.05)  # requests a wakeup at the next delivery
        with Consumer(service.address) as consumer:
            consumer.receive(5, limit=1)
        wait_until(lambda: status(service.address)["undelivered"] == 4)
        status(service.address)  # one more iteration of the service's loop, which sends the wakeup
        service.kill()
        producer.flush(timeout=0.2)
        pytest.fail("flush returned although the service was dead")


@pytest.mark.slow
def test_suspended_service_resumes_without_loss(client_args, shared_service):
    with (
        Consumer(**client_args) as consumer,
        Producer(**client_args) as producer,
        ThreadPoolExecutor() as pool,
    ):
        producer.push(make_particles(0, 1))  # waits for the first credit, which follows the handshake
        with suspend_process(shared_service.process.pid):
            producer.push(make_particles(1, 9))
            blocks_future = pool.submit(receive_blocks, consumer, 20)
            with pytest.raises(TimeoutError, match="does not answer"):
                producer.flush(timeout=2.5)
        producer.push(make_particles(10, 10))
        producer.flush()
        assert_sequential_blocks(blocks_future.result())


@pytest.mark.parametrize("fault", ["dead", "stuck"])
def test_kernel_failure_ends_service_and_raises_in_clients(tmp_path, transport, fault):
    client_args = {"address": f"ipc://{tmp_path}/s", "transport": transport}
    command = [sys.executable, "-m", faulty_service.__name__, client_args["address"], fault]
    process = subprocess.Popen(command, cwd=REPOSITORY_ROOT, **CAPTURE_OUTPUT)
    try:
        assert process.stdout.readline() == "ready\n", process.stderr.read()
        with (
            pytest.raises(persist.BackendError),
            Consumer(**client_args) as consumer,
            Producer(**client_args) as producer,
        ):
            for batch_index in range(100_000):
                producer.push([[1, 2, 3]] * 9)
                assert all((block.projections == 6).all() for block in receive_blocks(consumer, 9))
                if batch_index == 10:
                    process.send_signal(signal.SIGUSR1)
        _, stderr = wait_for_exit(process, 1)
        assert "BackendError" in stderr
    finally:
        process.kill()
        process.wait()
