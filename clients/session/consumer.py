"""A consumer's session with one service: sequence numbers, acknowledgements and duplicate removal."""

from collections.abc import Callable
from typing import Any, NamedTuple, override

import numpy as np

from persist.clients.block import Block, Entry
from persist.clients.reduced_block import ReducedBlock
from persist.clients.selection import Selection, encode_selection
from persist.clients.session.base import Session, TransportName
from persist.clients.session.gap_tracker import GapTracker
from persist.errors import Closed, ProtocolError
from persist.protocol import messages
from persist.protocol.process import get_current_process
from persist.reductions import Reduction


class Subscription(NamedTuple):
    """What a consumer asks the service for."""

    selection: Selection = None
    is_viewer: bool = False
    is_particles_only: bool = False  # the particles themselves, with nothing projected
    reduction: Reduction | None = None


class ConsumerSession(Session):
    """An entry from ZeroMQ waits in `pending_entry`; one in shared memory stays there, at `entry_index`.

    The owner passes either to `deliver_entry`. It must not pass in another message while an entry is pending.
    """

    def __init__(
        self,
        client_id: str,
        subscription: Subscription,
        requested_transport: TransportName,
        tracker: GapTracker | None = None,
    ) -> None:
        super().__init__(client_id, requested_transport)
        self.subscription = subscription
        self.tracker = tracker or GapTracker(is_viewer=subscription.is_viewer)
        self.sequence = 0  # everything before it has been returned to the user, or skipped
        self.acknowledged_sequence = 0  # everything before it has been reported as taken
        self.entry_index = 0  # how many entries have been consumed since the welcome
        self.pending_entry: Entry | None = None
        self.is_draining = False  # disconnected, but the entries already received are valid
        self.shutdown_message: messages.Shutdown | None = None
        self.blocking_consumer_id = ""  # of another consumer, which the service is waiting for

    @override
    def encode_handshake(self) -> bytes:
        selection = encode_selection(self.subscription.selection)
        transforms = "particles" if self.subscription.is_particles_only else selection.transforms
        return self._encode(self._create_handshake(transforms), selection.payload)

    def _create_handshake(self, transforms: Any) -> messages.Consume:
        return messages.Consume(
            consumer=self.client_id,
            attempt=self.attempt,
            epoch=self.epoch,
            taken=self.sequence,
            viewer=self.subscription.is_viewer,
            transforms=transforms,
            lane=self.uses_shm,
            process=get_current_process(),
        )

    @override
    def encode_keepalive(self) -> bytes:
        return self.encode_acknowledgement(self.acknowledged_sequence)

    def encode_acknowledgement(self, sequence: int) -> bytes:
        # NamedTuple's own constructor would add a Python call to every block.
        return self._encode(tuple.__new__(messages.Taken, (self.epoch, sequence)))

    def encode_leave(self, *, acknowledge_last_block: bool) -> bytes:
        sequence = self.sequence if acknowledge_last_block else self.acknowledged_sequence
        return self._encode(messages.Leave(self.client_id, self.epoch, sequence))

    def deliver_entry(
        self,
        sequence: int,
        item: Block | messages.Ended,
        limit: int | None = None,
        prepare: Callable[[Block], bool] | None = None,
    ) -> Block | None:
        """Returns the entry's next unseen particles, at most `limit`, or None if the state changed instead.

        `prepare` may replace the block's arrays by copies; if it returns False, the entry is skipped. The caller
        must return the block to the user with no call in between, at which Ctrl-C could lose it.
        """
        block: Block | None
        if type(item) is Block and sequence <= self.sequence:
            block = item
            count = len(block.projections)  # `len(block)` would add a Python call
        elif type(item) is ReducedBlock and sequence <= self.sequence:
            block = item
            count = item.count
        else:
            block = self.filter_entry(sequence, item)
            if block is None:
                return None
            count = len(block)
        tracker = self.tracker
        first = block.first
        stop = count
        if limit is not None or tracker.expected.get(block.producer) != first:
            seen_count = 0
            if tracker.expected.get(block.producer) != first:
                seen_count = tracker.admit_block(block.producer, first)
            if seen_count >= count:
                self.skip_entry(sequence + count)
                return None
            if tracker.gaps:
                return None
            start = max(seen_count, 0)
            stop = min(count, start + (limit or count))
            block = block.slice_particles(start, stop)
            block.missed = start - seen_count
        if prepare is not None and not prepare(block):
            self.skip_entry(sequence + count)  # the next block's `missed` counts it
            return None
        # No calls from here on, so Ctrl-C leaves the block either wholly delivered or not at all.
        tracker.expected[block.producer] = first + stop
        self.sequence = sequence + stop
        if stop == count:
            self.pending_entry = None
            self.entry_index += 1
        return block

    def filter_entry(self, sequence: int, item: Block | messages.Ended) -> Block | None:
        """Returns the entry if it is a block in sequence. Handles any other entry, and returns None."""
        if sequence > self.sequence and not self.subscription.is_viewer:
            self.restart_handshake()  # an interrupted call dropped a message, which the service still has
            return None
        if isinstance(item, Block):
            return item
        self.tracker.end_stream(item.producer, item.position, is_clean=item.clean)
        self.skip_entry(sequence + 1)
        return None

    def skip_entry(self, end_sequence: int) -> None:
        self.sequence = max(self.sequence, end_sequence)
        self.pending_entry = None
        self.entry_index += 1

    def finish_draining(self) -> None:
        """Call when no entry is left after a disconnect or shutdown. Raises `Closed` once no gap is left either."""
        self.restart_handshake()
        if self.shutdown_message is None:
            return
        if not self.is_shut_down:
            self.tracker.handle_shutdown(self.shutdown_message.streams)
            self.is_shut_down = True
        if not self.tracker.gaps:
            raise Closed("the service has shut down")

    @override
    def handle_disconnect(self) -> None:
        self.is_draining = True

    @override
    def restart_handshake(self) -> None:
        self.pending_entry = None
        self.is_draining = False
        super().restart_handshake()

    @override
    def _apply_welcome(self, welcome: messages.Welcome) -> None:
        self.tracker.handle_welcome(welcome)
        self.sequence = welcome.sequence
        self.acknowledged_sequence = welcome.sequence
        self.entry_index = 0
        self.pending_entry = None
        self.is_draining = False

    @override
    def _handle_message(self, message: messages.Message, payload: memoryview) -> None:
        kind = type(message)
        if kind is messages.Shutdown:
            self.shutdown_message = message
        elif not self.is_established:
            return
        elif kind is messages.Block:
            self.pending_entry = message.sequence, self._decode_block(message, payload)
        elif kind is messages.Ended:
            self.pending_entry = message.sequence, message
        elif kind is messages.Opened:
            self.tracker.open_stream(message.producer, message.position)
        elif kind is messages.Beat and not self.subscription.is_viewer:
            self.blocking_consumer_id = message.held_by
            if not self.uses_shm and message.sequence > self.sequence:
                self.restart_handshake()  # a message was lost
            elif message.settled:
                self.tracker.end_missing_streams()

    def _decode_block(self, header: messages.Block, payload: memoryview) -> Block:
        _, producer, first, count, matrix_count, dtype, bank, has_polarity, t0, sensor, time_unit = header
        try:
            projections = np.ndarray((count, matrix_count, 3), dtype, payload)
            polarity = np.ndarray(count, np.int8, payload, projections.nbytes) if has_polarity else None
        except (TypeError, ValueError):
            raise ProtocolError(
                f"a block's payload of {len(payload):,} bytes does not match its header "
                f"(count={count}, matrices={matrix_count})"
            ) from None
        if not projections.flags.aligned:  # small messages share one receive buffer
            projections = projections.copy()
        return Block(projections, first, bank, polarity, producer, t0, sensor, time_unit)
