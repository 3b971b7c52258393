"""Replies to requests that need no session."""

from persist.clients.session.replies import decode_reply
from persist.clients.transports.zeromq import ZmqTransport, wait_for_frame
from persist.clients.waiting import Steps
from persist.errors import ProtocolError, Unreachable


def wait_for_reply[T](transport: ZmqTransport, kind: type[T], timeout: float) -> Steps[T]:
    """Returns the reply to a request, on a transport that is used for nothing else."""
    transport.reset_silence()
    frame = yield from wait_for_frame(transport, transport.clock() + timeout)
    if frame is None:
        raise Unreachable(f"the service at {transport.address} did not answer within {timeout:g} s")
    message, _ = decode_reply(frame)
    if not isinstance(message, kind):
        raise ProtocolError(f"the service at {transport.address} disconnected before it answered; try again")
    return message
