import contextlib

import pytest

import persist
from persist.clients import Consumer, set_bank, status
from tests.support.oracle import make_scaling_bank
from tests.support.raw_peers import open_zmq_context
from tests.support.services import ServiceManager


@pytest.fixture(scope="package")
def shared_service():
    """A service with 4 matrices, a store of 1 MiB and a grace period of 0.5 s. Use it through `client_args`."""
    with ServiceManager() as services:
        yield services.start(4, store=1, grace=0.5)


@pytest.fixture
def client_args(shared_service, transport):
    """The arguments of a client of `shared_service`, whose store and bank are reset after the test."""
    address = shared_service.address
    yield {"address": address, "transport": transport}
    with Consumer(address) as consumer:
        while (report := status(address))["waiting_for"] or report["producers"]:
            with contextlib.suppress(TimeoutError, persist.Gap):
                consumer.receive(0.05)
    set_bank(address, make_scaling_bank(4))


@pytest.fixture
def zmq_context():
    with open_zmq_context() as context:
        yield context
