"""The connection of a consumer with a reduction."""

from typing import Any, override

from persist.clients.block import Block
from persist.clients.connection.consumer import ConsumerConnection
from persist.clients.session.base import TransportName
from persist.clients.session.consumer import Subscription
from persist.clients.session.reducing import HistogramSession, ReducingSession
from persist.clients.transports.shm import ShmMapping
from persist.clients.transports.shm_results import ShmResultReader
from persist.clients.transports.zeromq import ZmqTransport
from persist.errors import Closed, Refused
from persist.reductions import Histogram

# How a service without reductions refuses a map in the `transforms` field.
OLD_SERVICE_REFUSAL = "a consume message takes the fields"


class ReducingConnection(ConsumerConnection):
    session: ReducingSession
    _copy_block: Any = None  # the reader has copied the result already

    @override
    def _handle_frame(self, frame: memoryview) -> None:
        try:
            super()._handle_frame(frame)
        except Refused as error:
            if not str(error).startswith(OLD_SERVICE_REFUSAL):
                raise
            raise Refused(
                f"the service at {self.transport.address} is a release without reductions; "
                "upgrade it, or omit the reduction"
            ) from None

    @override
    def _create_shm_channel(self, mapping: ShmMapping) -> ShmResultReader:
        return ShmResultReader(mapping, self.session.decoder)


class HistogramConnection(ReducingConnection):
    session: HistogramSession

    @override
    def poll_block(self, copy: bool, limit: int | None) -> Block | None:
        try:
            block = ConsumerConnection.poll_block(self, copy, limit)
        except Closed:
            block = self.session.pop_lost_window()
            if block is None:
                raise
        return self.session.pop_lost_window() if block is None else block


def create_reducing_connection(
    transport: ZmqTransport, client_id: str, subscription: Subscription, requested_transport: TransportName
) -> ReducingConnection:
    if isinstance(subscription.reduction, Histogram):
        return HistogramConnection(HistogramSession(client_id, subscription, requested_transport), transport)
    return ReducingConnection(ReducingSession(client_id, subscription, requested_transport), transport)
