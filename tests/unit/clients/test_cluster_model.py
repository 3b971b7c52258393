"""The real logic of a cluster's clients and shards, joined by queues that the test interrupts at random."""

import contextlib
import random
from dataclasses import dataclass, field

import numpy as np
import pytest

import persist
from persist.clients.cluster.consumer import SHARD_BLOCK_TIMEOUT_SECONDS, ClusterConsumer
from persist.clients.cluster.rpc import MAX_RETRY_SECONDS
from persist.clients.operations.connect import generate_client_id
from persist.clients.operations.consumer import parse_subscription
from persist.clients.operations.producer import CONTROL_POLL_SECONDS
from persist.clients.session.base import KEEPALIVE_SECONDS
from persist.protocol import codec, messages
from tests.support.in_process_clients import (
    InProcessDirectory,
    ManualClock,
    create_stream,
    receive_available_block,
)
from tests.support.in_process_service import InProcessService
from tests.support.oracle import compute_expected_projections, make_particles

GRACE_SECONDS = 10
SHARD_COUNT = 3


def make_shard(index):
    return InProcessService(1, first_matrix=index, grace=GRACE_SECONDS, shard=True)


@dataclass
class ConsumerState:
    source: ClusterConsumer
    clock: ManualClock
    selection: list[int]
    positions: dict[str, int] = field(default_factory=dict)
    truncations: set[tuple[str, int]] = field(default_factory=set)

    @property
    def connections(self):
        return [shard.connection for shard in self.source.shards]


class ClusterModel:
    """Only the `faulty_shards` are restarted or disconnected. While any other shard is left, nothing is lost."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.is_flowing = True
        self.shards = [make_shard(index) for index in range(SHARD_COUNT)]
        self.faulty_shards = self.rng.sample(self.shards, self.rng.choice([1, 2, 3, 3]))
        self.is_loss_allowed = len(self.faulty_shards) == SHARD_COUNT
        self.crashed_producers = set()
        self.consumers = [self.connect_consumer(self.rng.choice([[0, 1, 2], [0], [2, 1]])) for _ in range(2)]
        self.producers = []
        self.pushed_counts = {}
        self.replace_producers()

    def create_directory(self):
        return InProcessDirectory(self.shards, lambda: self.is_flowing)

    def connect_consumer(self, selection):
        directory = self.create_directory()
        subscription = parse_subscription("block", selection, "zmq")
        source = ClusterConsumer(directory, generate_client_id(), subscription, "zmq")
        directory.clock.run(source.connect(1))
        return ConsumerState(source, directory.clock, selection)

    def connect_producer(self):
        directory = self.create_directory()
        stream = create_stream()
        sink = stream.create_cluster_sink(directory)
        directory.clock.run(sink.connect(1))
        stream.attach(sink, sink.shards[0].transport)
        return stream

    def interrupt_connection(self, connection):
        connection.interrupt(self.rng.choice([0, 1, 100]), self.rng.choice([0, 1, 100]))

    def restart_shard(self, shard):
        for connection in shard.connections:
            self.interrupt_connection(connection)
        shard.restart()

    def send_keepalives(self, connections):
        connections[0].clock.advance(KEEPALIVE_SECONDS)
        for connection in connections:
            connection.send_keepalive()

    def push(self, producer, count):
        clock = producer.sink.shards[0].clock
        clock.advance(CONTROL_POLL_SECONDS)
        with contextlib.suppress(persist.Timeout):
            clock.run(producer.start_push(make_particles(producer.buffer.position, count), 0, None))
        self.pushed_counts[producer.description.producer] = producer.buffer.position

    def receive_and_check(self, consumer, limit=None, retry_seconds=MAX_RETRY_SECONDS):
        """Returns whether there was a block or a gap."""
        for _ in range(3):  # a call may only have sent requests
            consumer.clock.advance(retry_seconds)
            try:
                block = receive_available_block(consumer.source, consumer.clock, limit)
            except persist.Gap as gap:
                assert gap.first == consumer.positions.get(gap.producer, 0)
                assert self.is_loss_allowed or gap.producer in self.crashed_producers
                consumer.positions[gap.producer] = gap.first + (gap.count or 0)
                if gap.count is None:
                    consumer.truncations.add((gap.producer, gap.first))
                return True
            if block is not None:
                count = len(block.projections)
                expected = compute_expected_projections(make_particles(block.first, count), SHARD_COUNT)
                assert block.first == consumer.positions.get(block.producer, 0)
                assert np.array_equal(block.projections, expected[:, consumer.selection])
                consumer.positions[block.producer] = block.first + count
                return True
        return False

    def replace_producers(self):
        self.is_flowing = True
        for producer in list(self.producers):
            choice = self.rng.random()
            if choice < 0.5:
                for _ in range(3):
                    self.send_keepalives(producer.sink.shards)
                    self.push(producer, 0)
                if choice < 0.1 or not producer.sink.shards[0].clock.run(producer.sink.finish_stream(0)):
                    self.crashed_producers.add(producer.description.producer)
                producer.disconnect()
                self.producers.remove(producer)
        if len(self.producers) < 3:
            self.producers.append(self.connect_producer())

    def reconnect_and_drain(self, consumers):
        """The producers and these consumers reconnect, and do all that they can."""
        self.is_flowing = True
        for _ in range(3):
            for producer in self.producers:
                self.send_keepalives(producer.sink.shards)
                self.push(producer, 0)
            for consumer in consumers:
                self.send_keepalives(consumer.connections)
                while self.receive_and_check(consumer):
                    pass

    def run_random_step(self):
        rng = self.rng
        self.is_flowing = rng.random() < 0.7
        choice = rng.random()
        if choice < 0.3:
            self.push(rng.choice(self.producers), rng.choice([0, 1, 2, 50, 400]))
        elif choice < 0.5:
            limit = rng.choice([None, 1, 30])
            self.receive_and_check(rng.choice(self.consumers), limit, SHARD_BLOCK_TIMEOUT_SECONDS)
        elif choice < 0.6:
            clients = [producer.sink.shards for producer in self.producers]
            clients += [consumer.connections for consumer in self.consumers]
            self.send_keepalives(rng.choice(clients))
        elif choice < 0.67:
            self.interrupt_connection(rng.choice(rng.choice(self.faulty_shards).connections))
        elif choice < 0.72:
            self.restart_shard(rng.choice(self.faulty_shards))
        elif choice < 0.84:
            rng.choice(self.shards).advance_time(rng.choice([1, GRACE_SECONDS]))
        elif choice < 0.88:
            self.replace_producers()
        else:
            self.reconnect_and_drain(rng.sample(self.consumers, rng.choice([0, 1, 1, 2])))

    def deliver_everything(self):
        for _ in range(4):
            self.reconnect_and_drain(self.consumers)
            for shard in self.shards:
                shard.advance_time(GRACE_SECONDS)
        self.reconnect_and_drain(self.consumers)
        assert all(producer.buffer.delivered == producer.buffer.position for producer in self.producers)

    def shut_down(self):
        for producer in self.producers:
            self.push(producer, 50)
        self.reconnect_and_drain([])
        self.receive_and_check(self.consumers[0], 30)
        self.is_loss_allowed = True
        for shard in self.shards:
            shard.shut_down()
        for consumer in self.consumers:
            with pytest.raises(persist.Closed):
                while self.receive_and_check(consumer):
                    pass

    def check_positions(self):
        """A consumer cannot know of a stream that began and ended, on all shards, while it was disconnected."""
        known_producers = set(self.pushed_counts)
        if len(self.faulty_shards) == SHARD_COUNT:
            known_producers = {producer.description.producer for producer in self.producers}
        for consumer in self.consumers:
            for producer in known_producers | set(consumer.positions):
                position = consumer.positions.get(producer, 0)
                assert (
                    position == self.pushed_counts.get(producer, 0)
                    or (producer, position) in consumer.truncations
                )


@pytest.mark.parametrize("seed", range(20))
def test_each_particle_is_received_once_in_order_or_reported_in_gap(seed):
    model = ClusterModel(seed)
    for _ in range(150):
        model.run_random_step()
    model.deliver_everything()
    model.check_positions()
    model.shut_down()
    model.check_positions()


def exchange_messages(connection, *requests):
    """Returns all that the shard has sent since the last call, once it has had these messages and a tick."""
    connection.to_service.extend(map(codec.Encoder().encode, requests))
    connection.deliver()
    connection.service.advance_time(0)
    replies = [codec.decode_message(frame, 1 << 20)[0] for frame in connection.to_client]
    connection.to_client.clear()
    return replies


def make_produce(producer, attempt, delivered):
    return messages.Produce(producer, attempt, "", "", delivered, (), None, None, None, False)


def make_consume(consumer):
    return messages.Consume(consumer, 1, "", 0, False, None, False)


def test_position_jump_without_block_is_announced_to_consumers():
    """A producer repeats its handshake with a restarted shard, once another has reported more as delivered."""
    shard = make_shard(0)
    consumer = shard.connect()
    producer = shard.connect()
    epoch = exchange_messages(consumer, make_consume("c"))[0].epoch
    exchange_messages(producer, make_produce("p", 1, 3), make_produce("p", 2, 5))
    assert exchange_messages(consumer)[-1] == messages.Opened("p", 5)
    exchange_messages(producer, make_produce("p", 3, 7), messages.Finish(7))
    exchange_messages(consumer, messages.Taken(epoch, 1))
    assert exchange_messages(shard.connect(), make_consume("d"))[0].streams == (("p", 7, "finished"),)


def test_welcome_lists_stream_as_finished_if_its_end_will_not_be_sent():
    shard = make_shard(0)
    waiting = shard.connect()
    exchange_messages(waiting, make_produce("waiting", 1, 0))
    waiting.to_service.append(codec.Encoder().encode(messages.Push(0, 1, False), make_particles(0, 1)))
    exchange_messages(waiting)
    exchange_messages(shard.connect(), make_produce("p", 1, 3), messages.Finish(3))
    welcome = exchange_messages(shard.connect(), make_consume("c"))[0]
    assert welcome.streams == (("waiting", 0, "open"), ("p", 3, "finished"))
