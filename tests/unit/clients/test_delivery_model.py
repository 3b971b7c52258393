"""The real client and service logic, joined by queues that the test delays, interrupts and restarts."""

import asyncio
import contextlib

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import persist
from persist.clients.operations.producer import CONTROL_POLL_SECONDS
from persist.clients.session.base import KEEPALIVE_SECONDS
from tests.support.in_process_clients import (
    InProcessTransport,
    ManualClock,
    connect_source,
    connect_stream,
    receive_available_block,
)
from tests.support.in_process_service import InProcessService
from tests.support.oracle import make_particles
from tests.support.services import assert_sequential_blocks

pytestmark = pytest.mark.slow

GRACE_SECONDS = 10
role_indices = st.integers(0, 1)  # of a producer, or of a consumer
client_indices = st.integers(0, 3)  # the consumers come first
particle_counts = st.sampled_from([0, 1, 2, 50, 400, 3000])


class DeliveryModel(RuleBasedStateMachine):
    """With `is_lossless`, no grace period ends while a client is disconnected, so nothing may be lost."""

    @initialize(is_lossless=st.booleans())
    def start(self, is_lossless):
        self.is_lossless = is_lossless
        self.is_flowing = True
        self.service = InProcessService(grace=GRACE_SECONDS)
        self.transports = [
            InProcessTransport(self.service, ManualClock(), lambda: self.is_flowing) for _ in range(4)
        ]
        self.consumers = [connect_source(transport) for transport in self.transports[:2]]
        self.producers = [connect_stream(transport) for transport in self.transports[2:]]
        self.connections = self.consumers + [producer.sink for producer in self.producers]
        self.positions = [{producer.description.producer: 0 for producer in self.producers} for _ in range(2)]
        self.is_flowing = False

    @rule(index=role_indices, count=particle_counts, has_polarity=st.booleans())
    def push(self, index, count, has_polarity):
        producer = self.producers[index]
        clock = producer.sink.clock
        first = producer.buffer.position
        polarity = (first + np.arange(count)) % 2 if has_polarity else None
        clock.advance(CONTROL_POLL_SECONDS)
        try:
            clock.run(producer.start_push(make_particles(first, count), 0, polarity))
        except persist.Timeout as error:
            count = error.accepted
        assert producer.buffer.position == first + count

    @rule(index=role_indices, count=particle_counts)
    def cancel_push_at_first_wait(self, index, count):
        producer = self.producers[index]
        steps = producer.start_push(make_particles(producer.buffer.position, count), None, None)
        if steps is not None and next(steps, None) is not None:
            with contextlib.suppress(asyncio.CancelledError):
                steps.throw(asyncio.CancelledError())

    @rule(index=role_indices, limit=st.sampled_from([None, None, 1, 30]))
    def receive(self, index, limit):
        self.receive_and_check(index, limit)

    def receive_and_check(self, index, limit=None):
        """Returns whether there was a block or a gap."""
        consumer = self.consumers[index]
        positions = self.positions[index]
        try:
            block = receive_available_block(consumer, consumer.clock, limit)
        except persist.Gap as gap:
            assert not self.is_lossless
            assert gap.first == positions[gap.producer]
            positions[gap.producer] += gap.count or 0
            return True
        if block is None:
            return False
        assert_sequential_blocks([block], positions[block.producer])
        positions[block.producer] += len(block.projections)
        if block.polarity is not None:
            assert ((block.polarity > 0) == np.arange(block.first, positions[block.producer]) % 2).all()
        return True

    @rule(index=client_indices, frame_count=st.sampled_from([1, 2, 100]))
    def deliver_to_service(self, index, frame_count):
        self.transports[index].connection.deliver(frame_count)

    @rule(index=client_indices)
    def send_keepalive(self, index):
        self.transports[index].clock.advance(KEEPALIVE_SECONDS)
        assert self.connections[index].send_keepalive()

    @rule(
        index=client_indices,
        lost_to_service=st.integers(0, 3),
        lost_to_client=st.sampled_from([0, 1, 2, 100]),
    )
    def disconnect(self, index, lost_to_service, lost_to_client):
        self.transports[index].connection.interrupt(lost_to_service, lost_to_client)

    @rule(lost_to_service=st.integers(0, 3), lost_to_client=st.sampled_from([0, 1, 100]))
    def restart_service(self, lost_to_service, lost_to_client):
        for connection in self.service.connections:
            connection.interrupt(lost_to_service, lost_to_client)
        self.service.restart()

    @precondition(lambda self: not self.is_lossless)
    @rule(seconds=st.sampled_from([1, GRACE_SECONDS]))
    def advance_service_time(self, seconds):
        self.service.advance_time(seconds)

    @rule(draining_consumers=st.sampled_from([(), (0,), (1,), (0, 1)]))
    def reconnect_all(self, draining_consumers):
        """Every client reconnects, and the grace period passes."""
        self.is_flowing = True
        for _ in range(3):
            for index in range(2):
                self.send_keepalive(index)
                while self.receive_and_check(index):
                    if index not in draining_consumers and self.transports[index].connection.is_attached():
                        break
            for index in range(2):
                self.send_keepalive(2 + index)
                self.push(index, 0, has_polarity=False)
        if all(transport.connection.is_attached() for transport in self.transports):
            self.service.advance_time(GRACE_SECONDS)
        self.is_flowing = False

    @invariant()
    def check_delivered_particles_were_received_by_all(self):
        if self.is_lossless:
            for producer in self.producers:
                received_count = min(positions[producer.description.producer] for positions in self.positions)
                assert producer.buffer.delivered <= received_count

    @invariant()
    def check_store_totals(self):
        self.service.assert_store_invariants()

    def teardown(self):
        if not hasattr(self, "positions"):
            return
        buffers = {producer.description.producer: producer.buffer for producer in self.producers}
        for _ in range(40):
            self.reconnect_all((0, 1))
            if all(buffer.delivered == buffer.position for buffer in buffers.values()):
                break
        self.reconnect_all((0, 1))
        pushed = {producer_id: buffer.position for producer_id, buffer in buffers.items()}
        assert self.positions == [pushed, pushed]
        assert {producer_id: buffer.delivered for producer_id, buffer in buffers.items()} == pushed


TestDeliveryModel = DeliveryModel.TestCase
TestDeliveryModel.settings = settings(max_examples=150, stateful_step_count=60)
