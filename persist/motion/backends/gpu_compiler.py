"""Compiles and loads the kernels. Their modules load numba.cuda, so they are imported on a cache miss."""

import ctypes
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, get_args, get_type_hints

import numpy as np

from persist.gpu.compiler import import_numba_cuda
from persist.motion.backends import gpu_layout
from persist.motion.backends.gpu_layout import ContrastArguments, ScoringArguments, SortingArguments

if TYPE_CHECKING:
    from persist.gpu.driver import Gpu, Launcher


class Kernel(NamedTuple):
    launcher: "Launcher"
    arguments: Any  # a writable view of the launcher's arguments, with the fields of the kernel's record


def compile_scoring_ptx(is_bilinear: bool, has_polarity: bool, capability: tuple[int, int]) -> str:
    from persist.motion.backends.gpu_scoring import create_scoring_kernel

    kernel = create_scoring_kernel(is_bilinear, has_polarity)
    return _compile_ptx(kernel, ScoringArguments, capability, launch_bounds=(gpu_layout.SCORING_THREADS, 1))


def compile_sorting_ptx(detects_hot_pixels: bool, has_polarity: bool, capability: tuple[int, int]) -> str:
    from persist.motion.backends.gpu_sorting import create_sorting_kernel

    return _compile_ptx(create_sorting_kernel(detects_hot_pixels, has_polarity), SortingArguments, capability)


def compile_contrast_ptx(capability: tuple[int, int]) -> str:
    from persist.motion.backends.gpu_contrast_kernel import measure_contrast

    return _compile_ptx(measure_contrast, ContrastArguments, capability)


def load_kernel(gpu: "Gpu", compile_ptx: Callable[..., str], record_type: Any, *variant: bool) -> Kernel:
    """`compile_ptx` takes the flags of `variant`, and then the GPU's capability."""
    cache_name = "-".join([record_type.__name__, *(str(int(flag)) for flag in variant)])
    cubin = gpu.get_cubin(__name__, cache_name, functools.partial(compile_ptx, *variant, gpu.capability))
    launcher = gpu.load_cubin(cubin, [0] * len(record_type._fields))
    return Kernel(launcher, _create_structure_type(record_type).from_buffer(launcher.arguments))


@functools.cache
def _create_structure_type(record_type: type) -> Any:
    """ctypes sets a field several times faster than a NumPy record. With empty `__slots__`, a misspelt field raises."""
    hints = get_type_hints(record_type)
    fields = [(name, ctypes.c_double if hint is float else ctypes.c_int64) for name, hint in hints.items()]
    return type(record_type.__name__, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


def _compile_ptx(
    kernel: Callable[..., None], record_type: type, capability: tuple[int, int], **options: Any
) -> str:
    cuda = import_numba_cuda()

    def get_numba_type(hint: Any) -> Any:
        if element_types := get_args(hint):
            return cuda.types.CPointer(get_numba_type(element_types[0]))
        return getattr(cuda.types, np.dtype(hint).name)

    field_types = [get_numba_type(hint) for hint in get_type_hints(record_type).values()]
    signature = (cuda.types.NamedTuple(field_types, record_type),)
    ptx: str = cuda.compile_ptx(kernel, signature, cc=capability, **options)[0]
    return ptx
