"""Uploads a new bank to a service."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from persist.array_types import Array
from persist.clients.connection.requests import wait_for_reply
from persist.clients.session.replies import ClusterRedirect
from persist.clients.transports.curve import CurveKeys
from persist.clients.transports.zeromq import PROBE_FRAME, ZmqTransport
from persist.clients.waiting import Steps
from persist.data.matrices import as_matrices, get_bank_time_unit, validate_matrices
from persist.errors import Refused
from persist.limits import MATRIX_BYTES, MAX_PAYLOAD_BYTES
from persist.protocol import codec, messages

CONNECT_TIMEOUT_SECONDS = 3.0
MAX_IDLE_SECONDS = (
    1.0  # after that, only a new connection shows promptly whether the service is still running
)


class BankUploader:
    """Reuses its connection for the next upload, unless one fails: a late reply would be taken for a new one."""

    def __init__(self, address: str, keys: CurveKeys | None) -> None:
        self._address = address
        self._keys = keys
        self._transport: ZmqTransport | None = None

    def upload(
        self, bank: ArrayLike, timeout: float, on_sent: Callable[[], Steps[None]] | None = None
    ) -> Steps[str]:
        """Returns the bank's version. `on_sent` runs while the service prepares the bank."""
        # The service converts to its own dtype, so nothing is rounded here.
        is_float32 = getattr(bank, "dtype", None) == np.float32
        matrices = as_matrices(bank, np.dtype("<f4" if is_float32 else "<f8"))
        try:
            transport = yield from self._connect(timeout)
            _send_matrices(transport, matrices, get_bank_time_unit(bank))
            if on_sent is not None:
                yield from on_sent()
            reply = yield from wait_for_reply(transport, messages.Done, timeout)
            return reply.result
        except BaseException as error:
            self.close()
            if isinstance(error, ClusterRedirect):
                raise Refused(messages.CLUSTER_SWAP_ERROR) from None
            if isinstance(error, Refused):
                # The service checks every number, so this check runs only to raise `InputError` instead.
                validate_matrices(matrices, matrices.dtype)
            raise

    def close(self) -> None:
        transport = self._transport
        self._transport = None
        if transport is not None:
            transport.close()

    def _connect(self, timeout: float) -> Steps[ZmqTransport]:
        if self._transport is not None and self._transport.silence <= MAX_IDLE_SECONDS:
            return self._transport
        self.close()
        transport = ZmqTransport(self._address, self._keys)
        self._transport = transport
        yield from transport.open(PROBE_FRAME, CONNECT_TIMEOUT_SECONDS)
        yield from wait_for_reply(transport, messages.Reset, timeout)
        return transport


def _send_matrices(transport: ZmqTransport, matrices: Array, time_unit: str | None) -> None:
    encoder = codec.Encoder()
    dtype = matrices.dtype.name
    part_size = MAX_PAYLOAD_BYTES // MATRIX_BYTES[dtype]
    for first in range(0, len(matrices), part_size):
        header = messages.BankPart(len(matrices), first, dtype, time_unit)
        transport.send(encoder.encode(header, matrices[first : first + part_size]))
