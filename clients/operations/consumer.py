"""Connects a consumer, and defines what it receives from."""

import math
from typing import Protocol

from persist.clients.block import Block
from persist.clients.cluster.consumer import ClusterConsumer
from persist.clients.cluster.directory import Directory
from persist.clients.cluster.reducer import ClusterReducer
from persist.clients.cluster.viewer import ClusterViewer
from persist.clients.connection.consumer import ConsumerConnection
from persist.clients.connection.reducing import create_reducing_connection
from persist.clients.operations.connect import TRANSPORT_NAMES, Peer, connect_peer
from persist.clients.selection import parse_selection
from persist.clients.session.base import TransportName
from persist.clients.session.consumer import ConsumerSession, Subscription
from persist.clients.transports.zeromq import ZmqTransport
from persist.clients.waiting import Steps, parse_timeout
from persist.errors import InputError, Timeout
from persist.protocol.reductions import require_streamable
from persist.reductions import Reduction
from persist.validation import require_between, require_one_of


class BlockSource(Peer, Protocol):
    """A driver alternates `poll_block` and `wait`. No block is consumed in a wait, so cancelling one loses none."""

    def poll_block(self, copy: bool, limit: int | None) -> Block | None:
        """Acknowledges the previous block, and returns the next if it has arrived. Raises `Gap` or `Closed`."""

    def wait(self, deadline: float) -> Steps[bool]:
        """Waits once, after `poll_block` has returned None. Returns whether anything arrived."""

    def wait_blocking(self, now: float, deadline: float) -> bool:
        """An optional, quicker first attempt at `wait`, for a driver that may block."""

    def describe_timeout(self) -> str:
        """Returns why no block has arrived, or an empty string."""

    def leave(self, *, acknowledge_last_block: bool) -> Steps[None]: ...


def parse_subscription(
    on_lag: str, transforms: object, transport: TransportName, reduction: Reduction | None = None
) -> Subscription:
    require_one_of("on_lag", on_lag, ("block", "drop"))
    require_one_of("transport", transport, TRANSPORT_NAMES)
    is_viewer = on_lag == "drop"
    if reduction is not None:
        require_streamable(reduction)
        if transforms is not None:
            raise InputError("a reduction uses every matrix; pass transforms or reduction, not both")
        return Subscription(is_viewer=is_viewer, reduction=reduction)
    if isinstance(transforms, str) and transforms == "particles":
        if transport == "shm":
            raise InputError("the particles themselves come over ZeroMQ only; use transport auto or zmq")
        return Subscription(is_viewer=is_viewer, is_particles_only=True)
    return Subscription(parse_selection(transforms), is_viewer=is_viewer)


def connect_consumer(
    transport: ZmqTransport,
    client_id: str,
    subscription: Subscription,
    requested_transport: TransportName,
    timeout: float,
) -> Steps[BlockSource]:
    if subscription.is_particles_only:
        requested_transport = "zmq"

    def create_service_source(transport: ZmqTransport) -> BlockSource:
        if subscription.reduction is not None:
            return create_reducing_connection(transport, client_id, subscription, requested_transport)
        return ConsumerConnection(ConsumerSession(client_id, subscription, requested_transport), transport)

    def create_cluster_source(directory: Directory) -> BlockSource:
        if subscription.reduction is not None:
            return ClusterReducer(directory, client_id, subscription, requested_transport)
        source_type = ClusterViewer if subscription.is_viewer else ClusterConsumer
        return source_type(directory, client_id, subscription, requested_transport)

    return connect_peer(transport, timeout, create_service_source, create_cluster_source)


def validate_receive_arguments(timeout: object, limit: object) -> float:
    """Returns the timeout in seconds."""
    if limit is not None:
        require_between("limit", limit, 1, math.inf, int)
    return parse_timeout(timeout)


def create_receive_timeout(source: BlockSource, timeout: float) -> Timeout:
    message = f"no block within {timeout:g} s"
    reason = source.describe_timeout()
    return Timeout(f"{message}; {reason}" if reason else message)
