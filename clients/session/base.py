"""The handshake and keepalives, which are the same for producers and consumers.

| State       | Input                            | Next state                                    |
|-------------|----------------------------------|-----------------------------------------------|
| any         | a welcome of the current attempt | WELCOMED                                      |
| WELCOMED    | `accept_welcome`                 | ESTABLISHED, unless shared memory must open   |
| WELCOMED    | `confirm_shm`                    | ESTABLISHED                                   |
| WELCOMED    | `reject_shm`                     | HANDSHAKING                                   |
| ESTABLISHED | a reset, or `handle_disconnect`  | HANDSHAKING; a consumer drains its data first |
| any         | `restart_handshake`              | HANDSHAKING, with the next attempt number     |
"""

import enum
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from persist.errors import Refused
from persist.protocol import codec, messages

type TransportName = Literal["auto", "zmq", "shm"]

KEEPALIVE_SECONDS = 0.25  # a restarted service learns of a client only from its messages
HANDSHAKES_PER_ATTEMPT = 20


class State(enum.Enum):
    HANDSHAKING = enum.auto()
    WELCOMED = enum.auto()
    ESTABLISHED = enum.auto()


class Event(enum.Enum):
    """What the session's owner must do. Either event invalidates its shared-memory channel."""

    WELCOMED = enum.auto()  # close the channel, and call `accept_welcome`
    DISCONNECTED = enum.auto()  # close the channel


@dataclass(slots=True)
class ServiceInfo:
    dtype: str = ""
    matrices: int = 0
    bank_version: str = ""


class Session(ABC):
    def __init__(self, client_id: str, requested_transport: TransportName) -> None:
        self.client_id = client_id
        self.state = State.HANDSHAKING
        self.attempt = 1
        self.epoch = ""
        self.service_info = ServiceInfo()
        self.is_shut_down = False
        self.uses_shm = False
        self.keepalive_at = -math.inf
        self.preparing_count = 0  # replies that say that a welcome will follow
        self._requested_transport = requested_transport
        self._handshake_count = 0  # sent in this attempt, without a welcome
        self._shm_failure_epoch: str | None = None
        self._encode = codec.Encoder().encode

    @property
    def is_established(self) -> bool:
        return self.state is State.ESTABLISHED

    @abstractmethod
    def encode_handshake(self) -> bytes: ...

    @abstractmethod
    def encode_keepalive(self) -> bytes: ...

    @abstractmethod
    def _apply_welcome(self, welcome: messages.Welcome) -> None: ...

    @abstractmethod
    def _handle_message(self, message: messages.Message, payload: memoryview) -> None:
        """Handles any message but a welcome or a reset."""

    def select_transport(self, *, is_local: bool, is_shm_supported: bool) -> None:
        """Decides what the next handshake requests, and makes that handshake due."""
        requested = self._requested_transport
        self.uses_shm = is_shm_supported and (requested == "shm" or (requested == "auto" and is_local))
        self.keepalive_at = -math.inf

    def receive_message(self, message: messages.Message, payload: memoryview) -> Event | None:
        attempt = self.attempt
        kind = type(message)
        if kind is messages.Welcome:
            if message.attempt != attempt:
                return None
            self.state = State.WELCOMED
            return Event.WELCOMED
        if kind is not messages.Reset:
            self._handle_message(message, payload)
        elif self.is_established:
            self.handle_disconnect()
        return None if self.attempt == attempt else Event.DISCONNECTED

    def poll_keepalive(self, now: float) -> bytes | None:
        """Returns the handshake or keepalive that is due, if any."""
        if now < self.keepalive_at:
            return None
        self.postpone_keepalive(now)
        if self.is_established:
            return self.encode_keepalive()
        self._handshake_count += 1
        if self._handshake_count > HANDSHAKES_PER_ATTEMPT:  # an interrupted call may have dropped the welcome
            self.attempt += 1
            self._handshake_count = 1
        return self.encode_handshake()

    def record_preparing(self) -> None:
        self.preparing_count += 1
        self._handshake_count = 0

    def postpone_keepalive(self, now: float) -> None:
        self.keepalive_at = now + KEEPALIVE_SECONDS

    def accept_welcome(self, welcome: messages.Welcome, now: float) -> None:
        """If the state is still WELCOMED afterwards, the owner must open the shared-memory channel."""
        self.is_shut_down = False
        self.service_info = ServiceInfo(welcome.dtype, welcome.matrices, welcome.bank)
        self._apply_welcome(welcome)
        self.epoch = welcome.epoch
        self._handshake_count = 0
        self.postpone_keepalive(now)
        if not self.uses_shm and self._requested_transport != "shm":
            self.state = State.ESTABLISHED

    def confirm_shm(self) -> None:
        self._shm_failure_epoch = None
        self.state = State.ESTABLISHED

    def reject_shm(self, reason: str) -> None:
        """One failure may mean that the service has just exited. A second in the same epoch is permanent."""
        self.restart_handshake()
        if self._shm_failure_epoch == self.epoch:
            if self._requested_transport == "shm":
                raise Refused(
                    f"transport shm needs the service on this machine, run by this user ({reason})"
                ) from None
            self.uses_shm = False
        self._shm_failure_epoch = self.epoch

    def handle_disconnect(self) -> None:
        """The service no longer knows this connection."""
        self.restart_handshake()

    def restart_handshake(self) -> None:
        self.state = State.HANDSHAKING
        self.attempt += 1
        self.keepalive_at = -math.inf
