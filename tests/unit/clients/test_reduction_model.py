"""The real logic of reducing consumers and of one or three services, which the test interrupts at random."""

import contextlib
import random
from dataclasses import dataclass

import pytest

import persist
from persist.clients.cluster.reducer import ClusterReducer
from persist.clients.cluster.rpc import MAX_RETRY_SECONDS
from persist.clients.operations.connect import generate_client_id
from persist.clients.operations.consumer import BlockSource, parse_subscription
from persist.reductions import Histogram
from tests.support.in_process_clients import (
    InProcessDirectory,
    InProcessTransport,
    ManualClock,
    connect_source,
    connect_stream,
    create_stream,
    receive_available_block,
)
from tests.support.in_process_service import InProcessService
from tests.support.reduced_streams import BANK, PARTICLES, POLARITY, REDUCTIONS, ResultChecker, slice_bank

GRACE_SECONDS = 10
SHARD_RANGES = range(2), range(2, 20), range(20, len(BANK))


@dataclass
class ConsumerState:
    source: BlockSource
    clock: ManualClock
    checker: ResultChecker
    is_viewer: bool

    @property
    def connections(self):
        if not isinstance(self.source, ClusterReducer):
            return [self.source]
        return [shard.connection for shard in self.source.shards + getattr(self.source.source, "shards", [])]


class ReductionModel:
    def __init__(self, seed, is_cluster, has_faults):
        self.rng = random.Random(seed)
        self.is_flowing = True
        self.has_faults = has_faults
        self.is_cluster = is_cluster
        self.services = [
            InProcessService(
                len(part),
                first_matrix=part.start,
                grace=GRACE_SECONDS,
                shard=is_cluster,
                make_bank=slice_bank,
            )
            for part in (SHARD_RANGES if is_cluster else [range(len(BANK))])
        ]
        self.consumers = [self.connect_consumer(name, "block") for name in REDUCTIONS]
        if not is_cluster:
            self.consumers.append(self.connect_consumer("histogram", "drop"))
        self.producers = [self.connect_producer() for _ in range(2)]
        self.pushed_counts = {}

    def connect_consumer(self, name, on_lag):
        if self.is_cluster:
            directory = InProcessDirectory(self.services, lambda: self.is_flowing)
            subscription = parse_subscription(on_lag, None, "zmq", REDUCTIONS[name])
            source = ClusterReducer(directory, generate_client_id(), subscription, "zmq")
            clock = directory.clock
            clock.run(source.connect(1))
        else:
            clock = ManualClock()
            transport = InProcessTransport(self.services[0], clock, lambda: self.is_flowing)
            source = connect_source(transport, REDUCTIONS[name], on_lag)
        return ConsumerState(source, clock, ResultChecker(REDUCTIONS[name]), on_lag == "drop")

    def connect_producer(self):
        if not self.is_cluster:
            return connect_stream(
                InProcessTransport(self.services[0], ManualClock(), lambda: self.is_flowing)
            )
        directory = InProcessDirectory(self.services, lambda: self.is_flowing)
        stream = create_stream()
        sink = stream.create_cluster_sink(directory)
        directory.clock.run(sink.connect(1))
        stream.attach(sink, sink.shards[0].transport)
        return stream

    def list_connections(self, producer):
        return producer.sink.shards if self.is_cluster else [producer.sink]

    def send_keepalives(self, connections):
        connections[0].clock.advance(MAX_RETRY_SECONDS)
        for connection in connections:
            connection.send_keepalive()

    def push(self, producer, count):
        connections = self.list_connections(producer)
        self.send_keepalives(connections)
        rows = slice(producer.buffer.position, producer.buffer.position + count)
        with contextlib.suppress(persist.Timeout):
            connections[0].clock.run(producer.start_push(PARTICLES[rows], 0, POLARITY[rows]))
        self.pushed_counts[producer.description.producer] = producer.buffer.position

    def receive_and_check(self, consumer, limit=None):
        """Returns whether there was a block or a gap."""
        for _ in range(4):  # a call may only have sent a handshake or requests
            self.send_keepalives(consumer.connections)
            try:
                block = receive_available_block(consumer.source, consumer.clock, limit)
            except persist.Gap as gap:
                assert self.has_faults
                consumer.checker.record_gap(gap)
                return True
            if block is not None:
                consumer.checker.check_block(block)
                return True
        return False

    def drain(self, consumers):
        self.is_flowing = True
        for _ in range(3):
            for producer in self.producers:
                self.push(producer, 0)
            for consumer in consumers:
                while self.receive_and_check(consumer):
                    pass

    def finish_producer(self, producer):
        self.drain([])
        is_finished = self.list_connections(producer)[0].clock.run(producer.sink.finish_stream(0))
        if is_finished or self.has_faults:
            producer.disconnect()
            self.producers.remove(producer)

    def interrupt_connection(self, connection):
        connection.interrupt(self.rng.choice([0, 1, 100]), self.rng.choice([0, 1, 100]))

    def run_random_step(self):
        rng = self.rng
        self.is_flowing = rng.random() < 0.7
        service = rng.choice(self.services)
        choice = rng.random()
        if choice < 0.3:
            self.push(rng.choice(self.producers), rng.choice([1, 2, 50, 300]))
        elif choice < 0.65:
            self.receive_and_check(rng.choice(self.consumers), rng.choice([None, None, 1, 30]))
        elif choice < 0.72:
            self.drain(rng.sample(self.consumers, rng.randint(0, len(self.consumers))))
        elif choice < 0.75:
            self.finish_producer(rng.choice(self.producers))
            self.producers += [self.connect_producer() for _ in range(2 - len(self.producers))]
        elif not self.has_faults:
            return
        elif choice < 0.9:
            self.interrupt_connection(rng.choice(service.connections))
        elif choice < 0.94:
            for connection in service.connections:
                self.interrupt_connection(connection)
            service.restart()
        else:
            service.advance_time(rng.choice([1, GRACE_SECONDS]))

    def deliver_everything(self):
        for _ in range(3):
            self.drain(self.consumers)
            for service in self.services:
                service.advance_time(GRACE_SECONDS)
        self.drain(self.consumers)

    def shut_down(self):
        for service in self.services:
            service.shut_down()
        for consumer in self.consumers:
            with pytest.raises(persist.Closed):
                while self.receive_and_check(consumer):
                    pass


@pytest.mark.parametrize("is_cluster", [False, True], ids=["service", "cluster"])
@pytest.mark.parametrize("seed", range(8))
def test_each_result_and_window_is_received_once_despite_faults(seed, is_cluster):
    model = ReductionModel(seed, is_cluster, has_faults=True)
    for _ in range(120):
        model.run_random_step()
    model.deliver_everything()
    for consumer in model.consumers:
        for producer in [] if consumer.is_viewer else model.producers:
            assert (
                consumer.checker.positions.get(producer.description.producer, 0) == producer.buffer.position
            )
    model.shut_down()
    assert all(consumer.checker.count_open_particles() == 0 for consumer in model.consumers)


@pytest.mark.parametrize("is_cluster", [False, True], ids=["service", "cluster"])
@pytest.mark.parametrize("seed", range(2))
def test_windows_equal_those_of_engine_without_faults(seed, is_cluster):
    model = ReductionModel(seed, is_cluster, has_faults=False)
    for _ in range(80):
        model.run_random_step()
    model.deliver_everything()
    for producer in list(model.producers):
        model.finish_producer(producer)
    model.deliver_everything()
    for consumer in model.consumers:
        checker = consumer.checker
        if consumer.is_viewer or not isinstance(checker.reduction, Histogram):
            continue
        with persist.Engine(BANK, backend="cpu", reduction=checker.reduction) as engine:
            for producer, count in model.pushed_counts.items():
                windows = [
                    *engine.reduce(
                        PARTICLES[:count],
                        weights=None if not checker.reduction.weight_field else POLARITY[:count],
                    ).windows,
                    engine.close_window(),
                ]
                expected = [(window.particle_count, True) for window in windows if window]
                assert [span[1:] for span in checker.list_spans(producer)] == expected
