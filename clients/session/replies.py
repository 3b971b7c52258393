"""Decodes a service's frames, and raises those that report an error."""

from persist.errors import BackendError, ProtocolError, Refused
from persist.limits import MIB
from persist.protocol import codec, messages

MAX_REPLY_HEADER_BYTES = 8 * MIB  # a welcome may list every stream


class ClusterRedirect(ProtocolError):
    """The address has replied with a list of shards. Only a client that is still connecting can follow it."""

    def __init__(self, shards: messages.Shards) -> None:
        super().__init__("a cluster has taken the service's address; connect again with a new client")
        self.shards = shards


def decode_reply(frame: codec.Buffer) -> tuple[messages.Message, memoryview]:
    """Returns the message and its payload."""
    message, payload = codec.decode_message(frame, MAX_REPLY_HEADER_BYTES)
    kind = type(message)
    if kind is messages.Refusal:
        raise Refused(message.reason)
    if kind is messages.Fault:
        raise BackendError(f"the service has stopped, because {message.reason}")
    if kind is messages.Shards:
        raise ClusterRedirect(message)
    return message, payload
