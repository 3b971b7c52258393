"""Clients under overlapping calls, a close from elsewhere, forks and interpreter exit."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import persist
from persist.clients import Consumer, Producer, status
from tests.support.client_scripts import DAEMON_THREADS_SCRIPT, FORK_SCRIPT
from tests.support.oracle import make_particles
from tests.support.scripts import run_script
from tests.support.services import (
    acknowledge_last_block,
    assert_sequential_blocks,
    receive_blocks,
    wait_until_in_call,
)

OVERFLOW_COUNT = 100_000  # more particles than the shared service can store


@pytest.fixture
def executor():
    with ThreadPoolExecutor(2) as executor:
        yield executor


@pytest.fixture(params=["thread", "signal handler"])
def interrupt_call(request, executor):
    """Returns a function that runs `action`, concurrently, once this thread is inside a call of `client`."""
    previous_handler = signal.getsignal(signal.SIGUSR1)
    futures = []

    def run_action(client, action):
        wait_until_in_call(client)
        if request.param == "thread":
            action()
        else:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    def interrupt_call(client, action):
        signal.signal(signal.SIGUSR1, lambda *_: action())
        futures.append(executor.submit(run_action, client, action))

    yield interrupt_call
    for future in futures:
        future.result(10)
    signal.signal(signal.SIGUSR1, previous_handler)


def test_overlapping_receive_is_refused(client_args, interrupt_call):
    with Consumer(**client_args) as consumer, Producer(**client_args) as producer:

        def receive_again():
            with pytest.raises(persist.Refused, match="consumer is in the middle of another call"):
                consumer.receive(0)
            producer.push(make_particles(0, 1))

        interrupt_call(consumer, receive_again)
        assert_sequential_blocks(receive_blocks(consumer, 1))


def test_overlapping_producer_calls_are_refused(client_args, executor):
    with Consumer(**client_args) as consumer, Producer(**client_args) as producer:
        producer.push(make_particles(0, 1))
        flush = executor.submit(producer.flush, delivered=True)
        wait_until_in_call(producer)
        for call in lambda: producer.push([1, 2, 3]), producer.flush, lambda: producer.set_bank(np.eye(3)):
            with pytest.raises(persist.Refused, match="producer is in the middle of another call"):
                call()
        assert_sequential_blocks(receive_blocks(consumer, 1))
        acknowledge_last_block(consumer)
        flush.result(10)
        assert producer.position == 1


def test_threads_that_share_producer_lose_nothing(client_args, executor):
    def push_values(values):
        pushed_values = []
        for value in values:
            try:
                producer.push(np.full(3, value, np.float64))
            except persist.Refused:
                continue
            pushed_values.append(value)
        return pushed_values

    with Consumer(**client_args) as consumer, Producer(**client_args) as producer:
        first, second = executor.map(push_values, [range(10_000), range(10_000, 20_000)])
        producer.flush()
        blocks = receive_blocks(consumer, len(first + second))
    received = np.concatenate([block.projections[:, 0, 0] for block in blocks])
    assert sorted(received) == first + second


@pytest.mark.parametrize("receive", [Consumer.receive, next])
def test_close_interrupts_waiting_consumer(client_args, interrupt_call, receive):
    with Consumer(**client_args) as consumer, Producer(**client_args) as producer:
        producer.push(make_particles(0, 1))
        receive_blocks(consumer, 1)
        interrupt_call(consumer, consumer.close)
        with pytest.raises(persist.Closed, match="the consumer is closed"):
            receive(consumer)
    report = status(client_args["address"])
    assert (report["consumers"], report["undelivered"]) == ([], 0)


def test_close_interrupts_waiting_producer_and_ends_stream(client_args, interrupt_call):
    with Consumer(**client_args) as consumer:
        with (
            pytest.raises(persist.Closed, match="the producer is closed"),
            Producer(**client_args) as producer,
        ):
            interrupt_call(producer, producer.close)
            producer.push(make_particles(0, OVERFLOW_COUNT), timeout=None)
        assert 0 < producer.position < OVERFLOW_COUNT
        assert status(client_args["address"])["producers"] == []
        assert_sequential_blocks(receive_blocks(consumer, producer.position))
        with pytest.raises(TimeoutError):  # a truncated stream would raise Gap
            consumer.receive(0.05)


def test_forked_child_gets_closed_and_parent_continues(client_args):
    assert run_script(FORK_SCRIPT, repr(client_args)) == "ok\n"


def test_exit_with_clients_in_daemon_threads_is_clean(client_args):
    assert run_script(DAEMON_THREADS_SCRIPT, repr(client_args)) == ""
    report = status(client_args["address"])
    assert report["producers"] == report["consumers"] == []


def test_status_names_each_process(client_args):
    source = f"""
        from persist.clients import Consumer, Producer, status
        sys.argv[0] = "/scripts/caf\\udce9\\x1b.py"
        with Consumer(**{client_args}), Producer(**{client_args}):
            report = status({client_args["address"]!r})
        for row in report["producers"] + report["consumers"]:
            print(row["pid"] == os.getpid(), row["host"], row["program"])
    """
    assert run_script(source) == f"True {os.uname().nodename} caf??.py\n" * 2


def test_reprs_show_address_and_state(client_args):
    address = client_args["address"]
    connection = f"at {address}, over {client_args['transport']}, matrices=4, float64"
    with Consumer(**client_args) as consumer, Producer(**client_args) as producer:
        producer.push(make_particles(0, 2))
        producer.flush()
        assert repr(producer) == f"<Producer {producer.id} {connection}, position=2, accepted=2, delivered=0>"
        assert repr(consumer) == f"<Consumer {consumer.id} {connection}, on_lag='block'>"
        assert repr(consumer.receive(10)) == (
            f"<Block producer='{producer.id}', first=0, projections=float64[2, 4, 3], "
            f"bank_version='{producer.bank_version}'>"
        )
    assert repr(consumer) == f"<Consumer {consumer.id} at {address}, closed>"
