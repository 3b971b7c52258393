"""Connects to an address that may be a service's or a cluster's."""

import secrets
from collections.abc import Callable
from typing import Protocol

from persist.clients.cluster.directory import Directory
from persist.clients.session.base import ServiceInfo
from persist.clients.session.replies import ClusterRedirect
from persist.clients.transports.zeromq import ZmqTransport
from persist.clients.waiting import Steps
from persist.system.memory import reuse_large_blocks

TRANSPORT_NAMES = ("auto", "zmq", "shm")


class Peer(Protocol):
    """A client's connection to a service, or its connections to a cluster's shards."""

    @property
    def service_info(self) -> ServiceInfo: ...

    @property
    def transport_name(self) -> str: ...

    @property
    def silence(self) -> float: ...

    def connect(self, timeout: float) -> Steps[None]: ...

    def close(self) -> None: ...


def generate_client_id() -> str:
    return secrets.token_hex(8)


def connect_peer[PeerT: Peer](
    transport: ZmqTransport,
    timeout: float,
    create_service_peer: Callable[[ZmqTransport], PeerT],
    create_cluster_peer: Callable[[Directory], PeerT],
) -> Steps[PeerT]:
    """Returns the connected peer, which owns `transport`. On failure, everything is closed."""
    reuse_large_blocks()
    peer = create_service_peer(transport)
    try:
        try:
            yield from peer.connect(timeout)
            return peer
        except ClusterRedirect as redirect:
            listing = redirect.shards
        directory = Directory(transport, listing)
        if len(directory.matrix_ranges) > 1:
            peer = create_cluster_peer(directory)
        else:  # a single shard is an ordinary service
            peer = create_service_peer(directory.create_transport(0, owns_directory=True))
        yield from peer.connect(timeout)
        return peer
    except BaseException:
        peer.close()
        raise
