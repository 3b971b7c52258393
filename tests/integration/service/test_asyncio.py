"""`AsyncProducer` and `AsyncConsumer` against a service."""

import asyncio
import inspect

import numpy as np
import pytest

import persist
from persist.clients import AsyncConsumer, AsyncProducer, Consumer, Producer, status
from persist.reductions import Nearest
from tests.support.cancellation import (
    check_cancelled_consumers,
    check_cancelled_producers,
    retry_cancelled_call,
    stream_with_cancelled_calls,
)
from tests.support.oracle import make_particles, make_scaling_bank
from tests.support.scripts import run_script
from tests.support.services import assert_sequential_blocks, count_particles, suspend_process


@pytest.mark.parametrize(
    ("blocking_class", "async_class"), [(Producer, AsyncProducer), (Consumer, AsyncConsumer)]
)
def test_arguments_and_methods_equal_those_of_blocking_class(blocking_class, async_class):
    assert inspect.signature(async_class) == inspect.signature(blocking_class)
    for name, method in inspect.getmembers(blocking_class, inspect.isfunction):
        if not name.startswith("_"):
            assert inspect.iscoroutinefunction(getattr(async_class, name))
            assert inspect.signature(getattr(async_class, name)) == inspect.signature(method)


@pytest.mark.parametrize("spin_seconds", [0.0, 0.001])
def test_cancelled_calls_lose_and_repeat_nothing(client_args, monkeypatch, spin_seconds):
    monkeypatch.setattr("persist.system.cpu.get_socket_spin_seconds", lambda: spin_seconds)
    particles = make_particles(0, 150_000)  # three times the store, so the push has to wait
    blocks = asyncio.run(stream_with_cancelled_calls(client_args, particles))
    assert_sequential_blocks(blocks)
    assert count_particles(blocks) == len(particles)


def test_cancelled_calls_lose_no_result_of_reduction(client_args):
    particles = make_particles(1, 150_000)
    blocks = asyncio.run(stream_with_cancelled_calls(client_args, particles, reduction=Nearest()))
    with persist.Engine(make_scaling_bank(4), "cpu", reduction=Nearest()) as engine:
        expected = engine.reduce(particles).squared_distances
    assert np.array_equal(np.concatenate([block.result.squared_distances for block in blocks]), expected)
    assert f"count={len(blocks[0])}, result=NearestResult" in repr(blocks[0])


def test_cancelled_producer_loses_nothing(client_args):
    asyncio.run(check_cancelled_producers(client_args))


def test_cancelled_consumer_loses_nothing(client_args):
    asyncio.run(check_cancelled_consumers(client_args))


def test_cancelled_set_bank_can_be_repeated(client_args):
    async def swap_bank():
        async with AsyncConsumer(**client_args) as consumer, AsyncProducer(**client_args) as producer:
            await producer.push(make_particles(0, 1))
            assert await retry_cancelled_call(lambda: producer.set_bank(make_scaling_bank(2))) > 0
            await producer.push(make_particles(1, 1))
            return [await consumer.receive(10), await consumer.receive(10)]

    blocks = asyncio.run(swap_bank())
    assert [block.projections.shape for block in blocks] == [(1, 4, 3), (1, 2, 3)]
    assert_sequential_blocks(blocks)


def test_receive_times_out_without_losing_block(client_args):
    async def receive_after_timeouts():
        consumer = await AsyncConsumer(**client_args)
        producer = AsyncProducer(**client_args)  # its first call connects it
        assert repr(producer).endswith("not connected>")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(consumer.receive(), 0.01)
        with pytest.raises(persist.Timeout, match=r"no block within 0\.01 s"):
            await consumer.receive(0.01)
        await producer.push(make_particles(0, 3))
        await producer.close()
        block = await consumer.receive(10)
        await consumer.close()
        return block

    assert_sequential_blocks([asyncio.run(receive_after_timeouts())])


def test_overlapping_call_is_refused_and_close_interrupts_iteration(client_args):
    async def interrupt_consumer():
        consumer = await AsyncConsumer(**client_args)
        waiting = asyncio.ensure_future(anext(consumer))
        while hasattr(consumer._guard, "is_idle"):
            await asyncio.sleep(0)
        with pytest.raises(persist.Refused, match="in the middle of another call"):
            await consumer.receive(0)
        await consumer.close()
        with pytest.raises(persist.Closed, match="the consumer is closed"):
            await waiting

    asyncio.run(interrupt_consumer())
    assert status(client_args["address"])["consumers"] == []


def test_calls_that_never_wait_let_other_tasks_run(client_args):
    async def push_until_other_task_runs():
        async with AsyncProducer(**client_args) as producer:
            other_task = asyncio.create_task(asyncio.sleep(0))
            while not other_task.done():
                await producer.push(np.empty((0, 3)))
                await producer.flush()
            return producer.position

    assert asyncio.run(push_until_other_task_runs()) == 0


def test_missing_service_raises_unreachable(tmp_path):
    async def connect():
        await AsyncConsumer(f"ipc://{tmp_path}/none", connect_timeout=0.05)

    with pytest.raises(persist.Unreachable, match="persist serve"):
        asyncio.run(connect())


def test_cancelled_close_of_unresponsive_service_can_be_repeated(shared_service, client_args, monkeypatch):
    monkeypatch.setattr("persist.clients.aio.CLOSE_GRACE_SECONDS", 0.05)

    async def close_twice():
        async with AsyncConsumer(**client_args) as consumer, AsyncProducer(**client_args) as producer:
            await producer.push(make_particles(0, 3))
            with suspend_process(shared_service.process.pid), pytest.raises(TimeoutError):
                await asyncio.wait_for(producer.close(None), 0.01)
            await producer.close()
            return await consumer.receive(10)

    assert_sequential_blocks([asyncio.run(close_twice())])


def test_exit_with_event_loop_in_daemon_thread_is_clean(client_args):
    source = f"""
        import asyncio, threading
        from persist.clients import AsyncConsumer

        async def receive_forever():
            async with AsyncConsumer(**{client_args}) as consumer:
                started.set()
                await consumer.receive()

        started = threading.Event()
        threading.Thread(target=asyncio.run, args=[receive_forever()], daemon=True).start()
        assert started.wait(30)
    """
    assert run_script(source) == ""
    assert status(client_args["address"])["consumers"] == []


@pytest.mark.slow
def test_iteration_continues_across_restart_and_ends_at_shutdown(serve, transport):
    service = serve(grace=1)

    async def collect_blocks(consumer):
        return [block async for block in consumer]

    async def stream():
        client_args = {"address": service.address, "transport": transport}
        async with AsyncConsumer(**client_args) as consumer:
            blocks = asyncio.create_task(collect_blocks(consumer))
            async with AsyncProducer(**client_args) as producer:
                await producer.push(make_particles(0, 100))
                await asyncio.to_thread(service.restart)
                await producer.push(make_particles(100, 100))
                await producer.flush(delivered=True)
            await asyncio.to_thread(service.stop)
            return await blocks

    blocks = asyncio.run(stream())
    assert_sequential_blocks(blocks)
    assert count_particles(blocks) == 200
