"""A cluster's directory, which lists the shards, and transports that follow a shard to a new address."""

import socket
from typing import NamedTuple, override

from persist.clients.session.base import ServiceInfo
from persist.clients.session.replies import ClusterRedirect, decode_reply
from persist.clients.transports.curve import read_curve_keys
from persist.clients.transports.zeromq import CONNECT_POLL_SECONDS, PROBE_FRAME, ZmqTransport
from persist.clients.waiting import Steps, Wait
from persist.errors import ProtocolError, Refused, Unreachable
from persist.protocol import address as addresses
from persist.protocol import codec, messages

REFRESH_INTERVAL_SECONDS = 0.1
SHARD_SILENCE_SECONDS = 0.7  # before a shard's address is looked up; it sends a message twice a second
WILDCARD_HOSTS = ("tcp://0.0.0.0", "tcp://[::]")

_RESET_FRAME = memoryview(codec.Encoder().encode(messages.Reset()))


class ShardEndpoint(NamedTuple):
    address: str  # empty while unknown
    host_name: str


class Directory:
    """Particles never pass through it, so clients need it only to connect, and to find a restarted shard."""

    def __init__(self, transport: ZmqTransport, listing: messages.Shards) -> None:
        self.address = transport.address
        self.keys = transport.keys
        self.clock = transport.clock
        self.matrix_ranges, self.endpoints = self._parse_listing(listing)
        self.service_info = ServiceInfo(listing.dtype, self.matrix_ranges[-1].stop, listing.bank)
        self._transport = transport
        self._refresh_at = self.clock() + REFRESH_INTERVAL_SECONDS
        if listing.key and addresses.get_ipc_path(self.address):  # only its own user can open an ipc socket
            self.keys = read_curve_keys(listing.key, listing.service_key)

    def create_transport(self, index: int, *, owns_directory: bool = False) -> "ShardTransport":
        return ShardTransport(self, index, owns_directory=owns_directory)

    def refresh_endpoints(self) -> None:
        """Requests a new listing, unless that was just done, and applies the latest that has arrived."""
        if self.clock() >= self._refresh_at:
            self._transport.send(PROBE_FRAME)
            self._refresh_at = self.clock() + REFRESH_INTERVAL_SECONDS
        listing = None
        while (frame := self._transport.receive()) is not None:
            try:
                decode_reply(frame)
            except ClusterRedirect as redirect:
                listing = redirect.shards
        if listing is None:
            return
        matrix_ranges, endpoints = self._parse_listing(listing)
        if listing.bank != self.service_info.bank_version or matrix_ranges != self.matrix_ranges:
            raise Refused(
                f"the cluster at {self.address} now has another bank or number of shards; "
                "start it as it was, or make a new client"
            )
        self.endpoints = endpoints

    def close(self) -> None:
        self._transport.close()

    def _parse_listing(self, listing: messages.Shards) -> tuple[list[range], list[ShardEndpoint]]:
        matrix_ranges = []
        endpoints = []
        previous_stop = 0
        for shard in listing.shards or [None]:
            match shard:
                case (int(start), int(stop), str(address), str(host_name)) if previous_stop == start < stop:
                    host, _, port = address.rpartition(":")
                    if host in WILDCARD_HOSTS:
                        address = f"{self.address.rpartition(':')[0]}:{port}"
                    matrix_ranges.append(range(start, stop))
                    endpoints.append(
                        ShardEndpoint(address and addresses.validate_address(address), host_name)
                    )
                    previous_stop = stop
                case _:
                    raise ProtocolError(
                        f"entry {len(endpoints)} of the shard list from {self.address} is invalid"
                    )
        return matrix_ranges, endpoints


class ShardTransport(ZmqTransport):
    """When its shard has moved, it connects to the new address, and its reader receives a reset."""

    def __init__(self, directory: Directory, index: int, *, owns_directory: bool) -> None:
        super().__init__(directory.endpoints[index].address, directory.keys, directory.clock)
        self._directory = directory
        self._index = index
        self._owns_directory = owns_directory

    @property
    @override
    def is_local(self) -> bool:
        return super().is_local or self._directory.endpoints[self._index].host_name == socket.gethostname()

    @override
    def open(self, first_frame: bytes, timeout: float) -> Steps[None]:
        deadline = self.clock() + max(timeout, CONNECT_POLL_SECONDS)
        while True:
            if self._attempt is None and self.address:
                self._start_attempt(first_frame)
            attempt = self._attempt
            if attempt is not None and attempt.has_reply():
                self._adopt_attempt(attempt)
                return
            if self.clock() > deadline:
                location = f" at {self.address}" if self.address else ""
                raise Unreachable(
                    f"{describe_unresponsive_shard(self._directory, self._index)}{location}; "
                    "Ray may be restarting it, so try again, or see `persist status`"
                )
            yield Wait(CONNECT_POLL_SECONDS, [] if attempt is None else [attempt.fileno()])
            self._update_address()

    def open_without_waiting(self) -> bool:
        """Creates the socket unless it exists. Returns False while the shard's address is unknown."""
        if self._socket is None and (self.address or self._update_address()):
            self._reconnect()
        return self._socket is not None

    def follow_shard(self) -> bool:
        """Connects to the new address of a silent shard. Returns whether it had moved."""
        if self.silence < SHARD_SILENCE_SECONDS or not self._update_address():
            return False
        self._reconnect()
        return True

    @override
    def close(self) -> None:
        super().close()
        if self._owns_directory:
            self._directory.close()

    def _update_address(self) -> bool:
        """Returns whether the directory lists a new address."""
        self._directory.refresh_endpoints()
        address = self._directory.endpoints[self._index].address
        if address in ("", self.address):
            return False
        self.address = address
        self._cancel_attempt()
        return True

    def _reconnect(self) -> None:
        self._adopt_attempt(self._start_attempt(PROBE_FRAME))

    @override
    def _handle_silence(self) -> memoryview | None:
        return _RESET_FRAME if self.follow_shard() else super()._handle_silence()


def describe_unresponsive_shard(directory: Directory, index: int) -> str:
    return f"shard {index} of the cluster at {directory.address} does not answer"
