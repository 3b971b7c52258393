"""Selects and starts a backend. CUDA is loaded only for a backend that needs it."""

from collections.abc import Callable
from typing import Protocol

from persist.compute.backends.base import Backend
from persist.compute.backends.cpu import CpuBackend
from persist.compute.ring import Ring
from persist.compute.thread_pool import ThreadPool
from persist.errors import BackendError, BackendFailure
from persist.options import Options


class _HasDevice(Protocol):
    device: str


def select_backend[T: _HasDevice](
    requested: str, start_on_gpu: Callable[[], T], start_on_cpu: Callable[[], T]
) -> tuple[T, str]:
    """Start the `requested` backend. Returns it and the reason for the choice. Only "auto" falls back to the CPU."""
    if requested == "cpu":
        return start_on_cpu(), "as asked"
    try:
        require_gpu()
        backend = start_on_gpu()
    except BackendError as error:
        if requested == "auto":
            return start_on_cpu(), str(error)
        message = f"backend {requested} needs a usable GPU, but {error}; use backend cpu"
        raise BackendError(message, reason=error.reason) from error
    return backend, f"{backend.device} is usable" if requested == "auto" else "as asked"


def start_backend(ring: Ring, thread_pool: ThreadPool, options: Options) -> tuple[Backend, str]:
    return select_backend(
        options.backend, lambda: _start_cuda_backend(ring, options), lambda: CpuBackend(ring, thread_pool)
    )


def require_gpu() -> None:
    """Load the CUDA driver, or raise a BackendError that says what is missing."""
    try:
        from persist.gpu import driver
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("cuda"):
            raise
        message = "the cu12 or cu13 extra (numba-cuda) is not installed"
        raise BackendError(message, reason=BackendFailure.NO_CUDA_PACKAGES) from None
    driver.initialize_driver()


def describe_gpu() -> str:
    """Return a string that identifies the GPU, or raise a BackendError if there is none."""
    require_gpu()
    from persist.gpu import driver

    return driver.describe_gpu()


def _start_cuda_backend(ring: Ring, options: Options) -> Backend:
    if options.backend == "launch":
        from persist.compute.backends.launch import LaunchBackend

        return LaunchBackend(ring, options)
    from persist.compute.backends.resident import ResidentBackend

    return ResidentBackend(ring, options)
