"""Cancels the asyncio clients at each of their awaits, on a service or a cluster."""

import asyncio
import itertools

import numpy as np

import persist
from persist.clients import AsyncConsumer, AsyncProducer


class CancelAtAwait:
    """Awaits `awaitable`, and cancels the current task at its suspension number `index`, counted from 0."""

    def __init__(self, awaitable, index):
        self._iterator = awaitable.__await__()
        self._remaining_count = index

    def __await__(self):
        return self

    def __next__(self):
        future = next(self._iterator)
        if self._remaining_count == 0:
            asyncio.current_task().cancel()
        self._remaining_count -= 1
        return future

    def throw(self, error):
        return self._iterator.throw(error)


async def is_cancelled_at(awaitable, index):
    """Returns False if `awaitable` completes with at most `index` suspensions."""
    try:
        await CancelAtAwait(awaitable, index)
    except asyncio.CancelledError:
        asyncio.current_task().uncancel()
        return True
    assert not asyncio.current_task().cancelling(), "the cancellation was swallowed"
    return False


async def retry_cancelled_call(start_call):
    """Cancels a call at its first await, repeats it to cancel it at its second, and so on until it completes."""
    for index in itertools.count():
        if not await is_cancelled_at(start_call(), index):
            return index


async def stream_with_cancelled_calls(client_args, particles, reduction=None):
    """Returns the blocks of a stream whose every push, flush and receive is retried after cancellations."""
    blocks = []

    async def receive_block(consumer):
        blocks.append(await consumer.receive(30, limit=len(particles) // 20))

    async def consume(consumer):
        cancellation_count = 0
        while sum(map(len, blocks)) < len(particles):
            cancellation_count += await retry_cancelled_call(lambda: receive_block(consumer))
        await consumer.close()
        return cancellation_count

    async def produce(producer):
        cancellation_count = await retry_cancelled_call(lambda: producer.push(particles[producer.position :]))
        return cancellation_count + await retry_cancelled_call(lambda: producer.flush(delivered=True))

    consumer = AsyncConsumer(**client_args, reduction=reduction)
    async with consumer, AsyncProducer(**client_args) as producer:
        cancellation_counts = await asyncio.gather(consume(consumer), produce(producer))
    assert all(cancellation_counts)
    return blocks


async def check_cancelled_producers(client_args):
    """Cancels a producer's whole life at each await in turn. What it pushed must arrive, with no gap in its middle."""

    async def produce(producer):
        async with producer:
            await producer.push(np.ones((5, 3)))
            await producer.flush()
            await producer.push(np.ones((5, 3)))

    async with AsyncConsumer(**client_args) as consumer:
        for index in itertools.count():
            producer = AsyncProducer(**client_args)
            was_cancelled = await is_cancelled_at(produce(producer), index)
            position = 0
            while position < producer.position:
                try:
                    block = await consumer.receive(30)
                except persist.Gap as gap:  # an earlier producer was cancelled in its `async with` block
                    assert gap.producer != producer.id and gap.count is None and gap.first in (0, 5, 10)
                    continue
                assert (block.producer, block.first) == (producer.id, position)
                position += len(block.projections)
            if not was_cancelled:
                assert index > 2
                return


async def check_cancelled_consumers(client_args):
    """Cancels a consumer's whole life at each await in turn. The next consumer must skip no particle."""
    positions = []

    async def consume():
        async with AsyncConsumer(**client_args) as consumer:
            for _ in range(2):
                positions.append((await consumer.receive(30, limit=1)).first)

    async with AsyncProducer(**client_args) as producer:
        await producer.push(np.ones((1000, 3)))
        assert await retry_cancelled_call(consume) > 2
        async with AsyncConsumer(**client_args) as consumer:
            while positions[-1] < 999:
                block = await consumer.receive(30)
                positions += range(block.first, block.first + len(block.projections))
        await producer.flush(delivered=True)
    assert sorted(set(positions)) == list(range(1000))
