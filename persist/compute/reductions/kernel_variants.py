"""The reduction kernels as the host names them. Importing this module does not load numba-cuda."""

from collections.abc import Callable
from typing import Any

from persist.compute.kernels.build import RESIDENT_ARGUMENT_COUNT, Kernel
from persist.compute.reductions.layout import BULK_THREADS, RESIDENT_THREADS
from persist.gpu.compiler import import_numba_cuda

MAX_HISTOGRAM_THREADS = 1024


def _get_real_type(dtype: str) -> Any:
    return getattr(import_numba_cuda().types, dtype)


def _create_resident_function(dtype: str) -> Callable[..., None]:
    from persist.compute.kernels import resident_reduction

    return resident_reduction.create_kernel(_get_real_type(dtype))


RESIDENT_REDUCTION_KERNEL = Kernel(
    "resident-reduction", _create_resident_function, RESIDENT_ARGUMENT_COUNT, RESIDENT_THREADS
)


def select_nearest_kernel(is_single: bool, has_offsets: bool, is_weighted: bool) -> Kernel:
    def create_function(dtype: str) -> Callable[..., None]:
        from persist.compute.kernels import gpu_nearest

        return gpu_nearest.create_kernel(_get_real_type(dtype), is_single, has_offsets, is_weighted)

    return Kernel(
        f"nearest-{is_single:d}{has_offsets:d}{is_weighted:d}",
        create_function,
        8,
        BULK_THREADS,
        takes_slots=False,
    )


def select_gate_kernel(has_offsets: bool) -> Kernel:
    def create_function(dtype: str) -> Callable[..., None]:
        from persist.compute.kernels import gpu_gate

        return gpu_gate.create_kernel(_get_real_type(dtype), has_offsets)

    return Kernel(f"gate-{has_offsets:d}", create_function, 12, BULK_THREADS, takes_slots=False)


def select_histogram_kernel(axis_count: int, has_exact_widths: bool, is_peak: bool) -> Kernel:
    def create_function(dtype: str) -> Callable[..., None]:
        from persist.compute.kernels import gpu_histogram

        return gpu_histogram.create_kernel(_get_real_type(dtype), axis_count, has_exact_widths, is_peak)

    name = f"histogram-{axis_count}{has_exact_widths:d}{is_peak:d}"
    return Kernel(name, create_function, 8, MAX_HISTOGRAM_THREADS, takes_slots=False)
