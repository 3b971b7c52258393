import contextlib
import hashlib
import struct
import tracemalloc

import msgpack
import numpy as np
import pytest
import zmq

from persist.compute.projector import Projector
from persist.data.matrices import compute_bank_version
from persist.limits import MIN_STORE_BYTES
from persist.options import Options
from persist.protocol import messages
from persist.service.control.bank_upload import BankUploader
from persist.service.dispatch.dispatcher import Dispatcher
from persist.service.store.store import Store
from tests.support.oracle import make_scaling_bank
from tests.support.raw_peers import encode_message, receive_until
from tests.support.services import wait_until


def test_upload_retains_only_its_matrices(start_service, connect_socket):
    """Fields after the known ones are allowed, so a part's header may be larger than its payload."""
    bank = make_scaling_bank(1200)
    extra_field = bytes(60_000)
    client = connect_socket(zmq.DEALER, start_service().address)
    tracemalloc.start()
    try:
        for first in range(200):
            header = msgpack.packb([messages.VERSION, "bankpart", len(bank), first, "float64", extra_field])
            padding = bytes(-(4 + len(header)) % 8)
            client.send(struct.pack("<I", len(header)) + header + padding + bank[first].tobytes())
        client.send(encode_message(messages.Status()))
        receive_until(client, messages.Report)
        assert tracemalloc.get_traced_memory()[0] < 1 << 20
    finally:
        tracemalloc.stop()
    for first, end in (200, 1150), (1150, 1151), (1151, 1200):
        client.send(encode_message(messages.BankPart(len(bank), first, "float64"), bank[first:end]))
    assert receive_until(client, messages.Done)[0].result == compute_bank_version(bank)


@pytest.mark.parametrize("streaming_flags", ["000", "111", "010", "100", "001"])
@pytest.mark.parametrize(("sent_dtype", "dtype"), [("float64", "float32"), ("float32", "float64")])
def test_version_is_independent_of_which_parts_arrive_while_streaming(
    rng, streaming_flags, sent_dtype, dtype
):
    matrices = rng.normal(size=(30, 3, 3)).astype(sent_dtype)
    with contextlib.closing(Projector(np.eye(3), dtype, Options("cpu"))) as projector:
        dispatcher = Dispatcher(projector, Store(projector.bank, MIN_STORE_BYTES, is_lossy=False))
        with contextlib.closing(BankUploader(dispatcher, lambda: None)) as uploader:
            for first, flag in zip((0, 10, 20), streaming_flags, strict=True):
                payload = memoryview(matrices[first : first + 10].tobytes())
                uploader.handle_part(
                    b"route", messages.BankPart(30, first, sent_dtype), payload, 0, flag == "1"
                )
            bank = wait_until(uploader.pop_completed).result
    expected = matrices.astype(dtype)
    assert bank.version == hashlib.sha256(dtype.encode() + expected.tobytes()).hexdigest()[:16]
    assert np.array_equal(bank.get_matrices(np.uint32([29, 0, 11, 11])), expected[[29, 0, 11, 11]])
