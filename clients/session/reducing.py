"""The sessions of consumers with a reduction."""

import enum
import math
from collections import deque
from collections.abc import Callable
from typing import override

import numpy as np

from persist.clients.block import Block
from persist.clients.reduced_block import NO_PROJECTIONS, ReducedBlock, ResultDecoder
from persist.clients.session.base import TransportName
from persist.clients.session.consumer import ConsumerSession, Subscription
from persist.clients.session.gap_tracker import GapTracker
from persist.limits import MAX_OPEN_WINDOWS, MAX_PAYLOAD_BYTES
from persist.protocol import messages
from persist.protocol.reductions import OFFSET_DTYPE, encode_parameters
from persist.reductions import Histogram

MAX_OFFSET_ROWS = MAX_PAYLOAD_BYTES // (3 * OFFSET_DTYPE.itemsize)  # in one handshake


class ReducingSession(ConsumerSession):
    """With `is_on_request`, the service sends no stream, and answers each Reduce message with a block."""

    def __init__(
        self,
        client_id: str,
        subscription: Subscription,
        requested_transport: TransportName,
        tracker: GapTracker | None = None,
        *,
        is_on_request: bool = False,
    ) -> None:
        super().__init__(client_id, subscription, requested_transport, tracker)
        assert subscription.reduction is not None
        self.reduction = subscription.reduction
        self._is_on_request = is_on_request
        self._offset_first = 0  # the rows of offsets that the service has

    @override
    def encode_handshake(self) -> bytes:
        offsets = self.reduction.offsets
        offset_rows = 0
        if offsets is not None and offsets.ndim == 2:
            offset_rows = len(offsets)
            offsets = offsets[self._offset_first :][:MAX_OFFSET_ROWS]
        handshake = self._create_handshake(encode_parameters(self.reduction))._replace(
            offset_rows=offset_rows,
            offset_first=self._offset_first,
            windows=self._list_windows(),
            on_request=self._is_on_request,
        )
        return self._encode(handshake, b"" if offsets is None else offsets.tobytes())

    def _list_windows(self) -> messages.WindowPositions:
        return ()

    @override
    def _apply_welcome(self, welcome: messages.Welcome) -> None:
        self.decoder = ResultDecoder(self.reduction, welcome.dtype)
        self._offset_first = 0
        super()._apply_welcome(welcome)

    @override
    def _handle_message(self, message: messages.Message, payload: memoryview) -> None:
        if type(message) is not messages.Preparing:
            super()._handle_message(message, payload)
        elif not self.is_established:
            self.record_preparing()
            if message.offset_rows != self._offset_first:
                self._offset_first = message.offset_rows
                self.keepalive_at = -math.inf

    @override
    def _decode_block(self, header: messages.Block, payload: memoryview) -> Block:
        _, producer, first, count, matrix_count, _, bank, has_polarity, t0, sensor, time_unit = header
        block = ReducedBlock(
            NO_PROJECTIONS, first, bank, None, producer, t0, sensor, time_unit, 0, None, count, matrix_count
        )
        # Small messages share one receive buffer.
        is_aligned = np.ndarray(len(payload) // 8, np.int64, payload).flags.aligned
        self.decoder.decode(block, payload if is_aligned else bytearray(payload), has_polarity)
        return block


class _Mismatch(enum.Enum):
    LOST_WINDOW = enum.auto()
    COUNTED_REPLAY = enum.auto()


class _ClosingGapTracker(GapTracker):
    def __init__(self, *, is_viewer: bool) -> None:
        super().__init__(is_viewer=is_viewer)
        self.closed_streams: deque[str] = deque()

    @override
    def _close_stream(self, producer: str, *, is_clean: bool) -> None:
        self.closed_streams.append(producer)
        super()._close_stream(producer, is_clean=is_clean)


class HistogramSession(ReducingSession):
    """Delivers each window once, whatever is lost or replayed.

    Each block says where its windows start, so the latest block of a stream describes the window that must come
    next. A handshake lists those for the service to continue. If the service begins a later window instead, or
    the stream ends, the open one is delivered without counts. If it begins an earlier one, it has counted replays,
    and another handshake corrects it.
    """

    def __init__(
        self, client_id: str, subscription: Subscription, requested_transport: TransportName
    ) -> None:
        tracker = _ClosingGapTracker(is_viewer=subscription.is_viewer)
        super().__init__(client_id, subscription, requested_transport, tracker)
        assert isinstance(self.reduction, Histogram)
        self._histogram = self.reduction
        self._closed_streams = tracker.closed_streams
        self._latest_blocks: dict[str, ReducedBlock] = {}

    @override
    def deliver_entry(
        self,
        sequence: int,
        item: Block | messages.Ended,
        limit: int | None = None,
        prepare: Callable[[Block], bool] | None = None,
    ) -> Block | None:
        if self._closed_streams:
            return self.pop_lost_window()
        if type(item) is not ReducedBlock or (sequence > self.sequence and not self.subscription.is_viewer):
            return super().deliver_entry(sequence, item, limit)
        producer = item.producer
        latest = self._latest_blocks.get(producer)
        if not item.count:
            return self._deliver_closed_window(item, latest)
        if (
            latest is None
            or latest.window_start != item.window_start
            or latest.first + latest.count != item.first
        ):
            if latest is None and len(self._latest_blocks) >= MAX_OPEN_WINDOWS:  # a viewer is told of no end
                return self._abandon_window(next(iter(self._latest_blocks)))
            match self._check_windows(item, latest):
                case _Mismatch.LOST_WINDOW:
                    return self._abandon_window(producer)
                case _Mismatch.COUNTED_REPLAY:
                    self.restart_handshake()
                    return None
        block = ConsumerSession.deliver_entry(self, sequence, item, limit)
        if block is not None:
            self._latest_blocks[producer] = block  # type: ignore[assignment]
        return block

    def _check_windows(self, block: ReducedBlock, latest: ReducedBlock | None) -> _Mismatch | None:
        """Compares the first window of the block's unseen particles with the one that must come next."""
        position = self.tracker.get_position(block.producer, block.first)
        if position >= block.end:
            return None
        seen_count = max(position - block.first, 0)
        start_position = _get_first_window_start(block.slice_particles(seen_count, block.count))
        if latest is not None and latest.has_open_window:
            if start_position == latest.window_start:
                return None
            is_lost = start_position >= position or latest.end != position
            return _Mismatch.LOST_WINDOW if is_lost else _Mismatch.COUNTED_REPLAY
        if start_position >= position:
            return None
        self._latest_blocks[block.producer] = block.create_empty_block(position)  # for the handshake to list
        return _Mismatch.COUNTED_REPLAY

    def pop_lost_window(self) -> Block | None:
        """Returns a block for the open window of a stream that has ended, if there is one."""
        if self.is_shut_down and not self._closed_streams:
            self._closed_streams.extend(self._latest_blocks)
        while self._closed_streams:
            block = self._abandon_window(self._closed_streams[0])
            del self._closed_streams[0]  # not `popleft`: Ctrl-C is handled after a call
            if block is not None:
                return block
        return None

    def _abandon_window(self, producer: str) -> Block | None:
        latest = self._latest_blocks.get(producer)
        if latest is None:
            return None
        block = latest.create_lost_window(self._histogram) if latest.has_open_window else None
        del self._latest_blocks[producer]
        return block

    def _deliver_closed_window(self, block: ReducedBlock, latest: ReducedBlock | None) -> Block | None:
        """A block without particles takes no sequence number. It is a replay unless it closes the open window."""
        is_new = (
            latest is not None
            and latest.has_open_window
            and latest.window_start == _get_first_window_start(block)
        )
        # No calls from here on, so Ctrl-C leaves the block either wholly delivered or not at all.
        self.pending_entry = None
        self.entry_index += 1
        if not is_new:
            return None
        del self._latest_blocks[block.producer]
        return block

    @override
    def _list_windows(self) -> messages.WindowPositions:
        return tuple(
            (producer, block.bank_version, *block.open_window)
            for producer, block in self._latest_blocks.items()
        )


def _get_first_window_start(block: ReducedBlock) -> int:
    windows = block.result.windows
    return int(windows[0].start_position) if windows else block.window_start
