import contextlib

import pytest

from persist.service import Settings
from tests.support.raw_peers import open_zmq_context
from tests.support.threaded_service import run_service_in_thread


@pytest.fixture
def start_service(tmp_path_factory):
    """Runs services of 50 matrices, with --pull and --pub, on threads of this process."""
    results = []
    with contextlib.ExitStack() as stack:

        def start_service(backend="cpu", dtype="float64"):
            directory = tmp_path_factory.mktemp("s")
            settings = Settings(
                f"ipc://{directory}/s", pull=f"ipc://{directory}/i", pub=f"ipc://{directory}/o"
            )
            service, result = stack.enter_context(run_service_in_thread(settings, 50, backend, dtype))
            results.append(result)
            return service

        yield start_service
    for result in results:
        result.result()  # raises what the loop raised


@pytest.fixture
def connect_socket():
    with open_zmq_context() as context:
        sockets = []  # a socket that is garbage collected disconnects

        def connect_socket(socket_type, address, route=None):
            sockets.append(context.socket(socket_type))
            if route:
                sockets[-1].routing_id = route
            sockets[-1].connect(address)
            return sockets[-1]

        yield connect_socket
