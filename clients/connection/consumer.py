"""A consumer's connection to one service."""

import contextlib
from typing import override

from persist.array_types import Array
from persist.clients.block import Block
from persist.clients.connection.base import Connection, wait_for_any
from persist.clients.selection import get_min_bank_size
from persist.clients.session.consumer import ConsumerSession
from persist.clients.session.gap_tracker import raise_first_gap
from persist.clients.session.replies import decode_reply
from persist.clients.transports.shm import DescriptorReader, ShmMapping, ShmReader
from persist.clients.transports.zeromq import ZmqTransport, wait_for_frame
from persist.clients.waiting import MAX_WAIT_SECONDS, Steps
from persist.errors import Error
from persist.protocol import messages

LEAVE_TIMEOUT_SECONDS = 2.0
UNRESPONSIVE_SECONDS = 2.0  # of silence, after which a timeout is attributed to the service
ENTRIES_PER_MESSAGE_POLL = 4096  # a consumer that never waits on shared memory must still read its messages


class ConsumerConnection(Connection[ConsumerSession, DescriptorReader]):
    def __init__(self, session: ConsumerSession, transport: ZmqTransport) -> None:
        super().__init__(session, transport)
        self._selection = session.subscription.selection
        self._min_bank_size = get_min_bank_size(self._selection)
        self._is_viewer = session.subscription.is_viewer

    @property
    @override
    def seen_count(self) -> int:
        return self.session.entry_index

    def poll_block(self, copy: bool, limit: int | None) -> Block | None:
        """Acknowledges the previous block, and returns the next if it has arrived. Raises `Gap` or `Closed`."""
        session = self.session
        while True:
            if session.sequence != session.acknowledged_sequence:
                self.acknowledge()
            if session.tracker.gaps:
                raise_first_gap(session.tracker.gaps)
            reader = self.shm
            prepare = None
            if reader is None:
                entry = session.pending_entry
            else:
                entry = reader.peek_entry(session.entry_index)
                if copy or self._is_viewer:
                    prepare = self._copy_block
                elif self._selection is not None:
                    prepare = self._select_block
            if entry is not None:
                sequence, item = entry
                block = session.deliver_entry(sequence, item, limit, prepare)
                if block is not None:
                    return block
                self.close_stale_shm()
            elif session.is_draining or session.shutdown_message is not None:
                self._close_shm()
                session.finish_draining()
            else:
                return None

    def acknowledge(self) -> None:
        """Reports everything before `session.sequence` as taken."""
        session = self.session
        sequence = session.sequence
        if self.shm is not None:
            self.shm.acknowledge(sequence)
            session.acknowledged_sequence = sequence
            if session.entry_index % ENTRIES_PER_MESSAGE_POLL == 0:
                self.drain_messages()
            return
        if session.is_established:
            self.transport.send(session.encode_acknowledgement(sequence))
        session.acknowledged_sequence = sequence

    def wait_blocking(self, now: float, deadline: float) -> bool:
        """Blocks briefly, with less latency than `wait`. Returns whether anything arrived."""
        if now >= self.session.keepalive_at and self.poll_keepalive():
            return True
        if self.shm is not None:
            return self.shm.spin(self.session.entry_index, deadline)
        if deadline - now < MAX_WAIT_SECONDS or self._shm_handshake is not None:
            return False
        frame = self.transport.receive_blocking()
        if frame is None:
            return False
        self._handle_frame(frame)
        return True

    def wait(self, deadline: float) -> Steps[bool]:
        """Call after `poll_block` has returned None. Returns whether anything arrived."""
        return wait_for_any([self], deadline, may_spin=False)

    def select_columns(self, projections: Array) -> Array:
        """Applies the selection to rows in shared memory. Shorter rows hold only the selection already."""
        selection = self._selection
        if selection is None or projections.shape[1] < self._min_bank_size:
            return projections
        if isinstance(selection, slice):
            return projections[:, selection]
        return projections.take(selection, axis=1)

    def describe_timeout(self) -> str:
        """Returns why no block has arrived, or an empty string if there simply is none."""
        if not self.is_established or self.silence > UNRESPONSIVE_SECONDS:
            return f"the service at {self.transport.address} does not answer"
        if other_id := self.session.blocking_consumer_id:
            return f"consumers advance together, and {other_id} has not taken its blocks"
        return ""

    def leave(self, *, acknowledge_last_block: bool) -> Steps[None]:
        """Unsubscribes. If that fails, at worst the next consumer receives the last block as well."""
        if self.session.shutdown_message is not None:
            return
        deadline = self.clock() + LEAVE_TIMEOUT_SECONDS
        if self.transport.send(self.session.encode_leave(acknowledge_last_block=acknowledge_last_block)):
            with contextlib.suppress(Error):
                yield from self.discard_messages_until((messages.Done, messages.Shutdown), deadline)

    def discard_messages_until(
        self, kinds: tuple[type, ...], deadline: float
    ) -> Steps[messages.Message | None]:
        """Returns the first message of one of these kinds, or None at the deadline."""
        while self.clock() < deadline:
            frame = yield from wait_for_frame(self.transport, deadline)
            if frame is not None:
                message, _ = decode_reply(frame)
                if isinstance(message, kinds):
                    return message
        return None

    @override
    def _create_shm_channel(self, mapping: ShmMapping) -> DescriptorReader:
        return ShmReader(mapping, self.session.service_info.dtype)

    def _select_block(self, block: Block) -> bool:
        block.projections = self.select_columns(block.projections)
        return True

    def _copy_block(self, block: Block) -> bool:
        """Copies a block out of shared memory. Returns False if a viewer's rows were overwritten meanwhile."""
        projections = self.select_columns(block.projections)
        block.projections = projections if projections.flags.owndata else projections.copy()
        if block.polarity is not None:
            block.polarity = block.polarity.copy()
        if self._is_viewer and isinstance(self.shm, ShmReader):
            return self.shm.is_entry_intact(self.session.entry_index)
        return True
