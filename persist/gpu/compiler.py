"""Compiles kernels to PTX and to machine code (cubins), and caches the cubins on disk."""

import contextlib
import functools
import hashlib
import importlib
import importlib.metadata
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from persist.jit.compiler import compute_source_digest
from persist.system.cache_directory import get_cache_directory, store_cache_file

ENTRY_NAME = "persist_kernel"  # replaces numba's mangled name
# Several installations can share the cache, so entries are evicted by age of use rather than by digest.
MAX_CACHED_CUBINS = 64
# NVVM is in the first NVIDIA distribution for CUDA 12, and in the second for CUDA 13.
_COMPILER_DISTRIBUTIONS = ("numba", "numba-cuda", "nvidia-cuda-nvcc-cu12", "nvidia-nvvm")


@functools.cache
def import_numba_cuda() -> Any:
    """Return `numba.cuda`, ready to compile. One of its modules needs `np.row_stack`, which NumPy 2.5 removed."""
    from numba import cuda

    if not hasattr(np, "row_stack"):
        vars(np)["row_stack"] = np.vstack
        try:
            importlib.import_module("numba.cuda.np.arrayobj")
        finally:
            del vars(np)["row_stack"]
    return cuda


def compile_ptx(
    kernel: Callable[..., None],
    argument_types: Iterable[str],
    capability: tuple[int, int],
    *,
    max_block_threads: int | None = None,
) -> str:
    """Compile `kernel` to PTX. Each argument type is a numba type name, with a leading `*` for a pointer."""
    cuda = import_numba_cuda()

    def parse_type(name: str) -> Any:
        if name.startswith("*"):
            return cuda.types.CPointer(parse_type(name[1:]))
        return getattr(cuda.types, name)

    signature = tuple(map(parse_type, argument_types))
    launch_bounds = None if max_block_threads is None else (max_block_threads, 1)
    ptx, _ = cuda.compile_ptx(kernel, signature, cc=capability, launch_bounds=launch_bounds)
    return str(ptx)


def assemble_ptx(ptx: str, capability: tuple[int, int]) -> bytes:
    """Return the cubin for `ptx`. A driver rejects PTX from a newer toolkit, but runs that toolkit's cubins."""
    from cuda.core import Linker, LinkerOptions, ObjectCode

    renamed = re.sub(r"(?<=\.entry )\w+", ENTRY_NAME, ptx)
    options = LinkerOptions(arch="sm_{}{}".format(*capability))
    with contextlib.closing(Linker(ObjectCode.from_ptx(renamed.encode()), options=options)) as linker:
        return bytes(linker.link("cubin").code)


@functools.cache
def get_compiler_versions() -> str:
    """Return the versions of the tools that produce a cubin, without importing numba-cuda."""
    from cuda.bindings import nvjitlink

    versions = [f"nvjitlink {nvjitlink.version()}"]  # also identifies a toolkit that pip did not install
    for name in _COMPILER_DISTRIBUTIONS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    return ", ".join(versions)


def get_cached_cubin(
    module_name: str,
    kernel_name: str,
    generate_ptx: Callable[[], str],
    capability: tuple[int, int],
    driver_version: int,
) -> bytes:
    """Return a kernel's cubin from the cache, or compile and store it.

    `module_name` is any module of the package that defines the kernel; editing that package invalidates the
    entry. `kernel_name` must distinguish the kernel and its variant from every other.
    """
    key = f"{compute_source_digest(module_name)}, {get_compiler_versions()}, driver {driver_version}"
    key_digest = hashlib.sha256(key.encode()).hexdigest()[:16]
    path = get_cache_directory() / "{}-sm{}{}-{}.cubin".format(kernel_name, *capability, key_digest)
    # The cache is optional: an unwritable one only makes the next start slower.
    try:
        cubin = path.read_bytes()
    except OSError:
        cubin = assemble_ptx(generate_ptx(), capability)
        with contextlib.suppress(OSError):
            store_cache_file(path, cubin, MAX_CACHED_CUBINS)
    else:
        with contextlib.suppress(OSError):
            os.utime(path)
    return cubin
