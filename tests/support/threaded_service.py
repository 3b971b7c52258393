"""A real service on a thread of the test's process, so that a test can observe or patch its internals."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from persist.options import Options
from persist.service import Service
from tests.support.oracle import make_scaling_bank


@contextlib.contextmanager
def run_service_in_thread(settings, matrix_count=4, backend="cpu", dtype="float64"):
    """Yields the service, and the future of its `run`."""
    with (
        Service(make_scaling_bank(matrix_count), settings, dtype, Options(backend)) as service,
        ThreadPoolExecutor(1) as pool,
    ):
        result = pool.submit(service.run)
        try:
            yield service, result
        finally:
            service.stop()
            service.stop()  # without draining
