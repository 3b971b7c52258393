"""Host memory, private or shared, that lives as long as any view of it."""

import contextlib
import ctypes
import errno
import fcntl
import io
import math
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from persist.array_types import Array
from persist.errors import Error, InputError
from persist.limits import MIB

HUGE_PAGE_BYTES = 2 << 20

# From Linux's headers. A Python built against old ones, as conda's is, has neither these nor os.memfd_create.
MADV_FREE = 8
MADV_WIPEONFORK = 18
MADV_KEEPONFORK = 19
MFD_CLOEXEC = 1
MFD_ALLOW_SEALING = 2
ADD_SEALS = 1033
SEAL_SEAL = 0x1
SEAL_SHRINK = 0x2
SEAL_GROW = 0x4
SEAL_FUTURE_WRITE = 0x10

PROCFS = Path("/proc")
MAX_UNCHECKED_BYTES = 32 * MIB


class _CgroupVersion(NamedTuple):
    limit_file: str
    # Selects the lines of memory.stat that cannot be reclaimed. The page cache counts too, but is evicted.
    usage_pattern: str


_CGROUP_V2 = _CgroupVersion("memory.max", r"(?m)^(?:anon|shmem) (\d+)")
_CGROUP_V1 = _CgroupVersion("memory.limit_in_bytes", r"(?m)^total_(?:rss|shmem) (\d+)")


def allocate_aligned_array(shape: tuple[int, ...], dtype: DTypeLike, *, for_device: bool = False) -> Array:
    """Return zeros on dedicated pages, which use no memory until they are touched.

    Huge pages avoid most TLB misses on the CPU and the GPU. Forked children do not inherit memory that is
    `for_device`: copy-on-write would leave the GPU and the parent with different pages.
    """
    pages = allocate_private_pages(math.prod(shape) * np.dtype(dtype).itemsize)
    if for_device:
        pages.obj.madvise(mmap.MADV_DONTFORK)  # type: ignore[attr-defined]
    return np.frombuffer(pages, dtype, math.prod(shape)).reshape(shape)


def allocate_private_pages(size_bytes: int) -> memoryview:
    alignment = HUGE_PAGE_BYTES if size_bytes >= HUGE_PAGE_BYTES else mmap.PAGESIZE
    pages = mmap.mmap(-1, size_bytes + 2 * alignment, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel built without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    offset = -np.frombuffer(pages, np.uint8).ctypes.data % alignment
    return memoryview(pages)[offset : offset + size_bytes]


def create_memory_file() -> io.FileIO:
    """Return an empty, anonymous file in memory that can be sealed."""
    fd = ctypes.CDLL(None, use_errno=True).memfd_create(b"persist", MFD_CLOEXEC | MFD_ALLOW_SEALING)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return io.FileIO(fd, "r+")


def allocate_shared_array(
    shape: tuple[int, ...], dtype: DTypeLike, *, peer_writes: bool = False
) -> tuple[Array, io.FileIO]:
    """Return zeros in a memory file that another process can map: read-only, unless `peer_writes`.

    The seals keep that process from resizing it, which would kill us with SIGBUS.
    """
    file = create_memory_file()
    size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    file.truncate(size_bytes)
    pages = mmap.mmap(file.fileno(), size_bytes)
    seals = SEAL_SHRINK | SEAL_GROW | SEAL_SEAL
    try:
        fcntl.fcntl(file, ADD_SEALS, seals if peer_writes else seals | SEAL_FUTURE_WRITE)
    except OSError as error:
        file.close()
        if error.errno == errno.EINVAL and not peer_writes:  # the kernel does not know that seal
            raise Error(
                "the service needs Linux 5.1 or newer to share memory read-only (F_SEAL_FUTURE_WRITE), "
                f"but this is Linux {os.uname().release}"
            ) from error
        raise
    return np.frombuffer(pages, dtype).reshape(shape), file


def reuse_large_blocks() -> None:
    """Make the allocator retain the memory of freed messages, which is otherwise faulted in for each one.

    glibc raises its mmap threshold to the size of the largest block ever freed, up to 32 MiB.
    """
    np.empty(30 << 20, np.uint8)


def _find_memory_cgroups() -> Iterator[tuple[Path, _CgroupVersion]]:
    """Yield the directories of this process's memory cgroup and of its visible ancestors."""
    try:
        memberships = (PROCFS / "self/cgroup").read_text()
        mounts = (PROCFS / "self/mountinfo").read_text()
    except OSError:
        return
    for membership in memberships.splitlines():
        _, controllers, cgroup_path = membership.split(":", 2)
        if not controllers:
            version = _CGROUP_V2
            filesystem_pattern = r"cgroup2 "
        elif "memory" in controllers.split(","):
            version = _CGROUP_V1
            filesystem_pattern = r"cgroup \S+ \S*\bmemory\b"
        else:
            continue
        mount_pattern = rf"(?m)^\S+ \S+ \S+ (\S+) (\S+) .* - {filesystem_pattern}"
        for mount_root, mount_point in re.findall(mount_pattern, mounts):
            # A container may have only its own subtree mounted.
            is_visible = Path(cgroup_path).is_relative_to(mount_root)
            relative_path = Path(cgroup_path).relative_to(mount_root) if is_visible else Path()
            for ancestor in (relative_path, *relative_path.parents):
                yield mount_point / ancestor, version


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate, within the limits of all its cgroups."""
    free_kib = re.findall(r"Mem(?:Available|Free):\s*(\d+)", (PROCFS / "meminfo").read_text())
    available_bytes = max(map(int, free_kib)) * 1024
    for directory, version in _find_memory_cgroups():
        try:
            limit = (directory / version.limit_file).read_text().strip()
        except OSError:  # the memory controller is not enabled at this level
            continue
        if limit != "max":
            used_bytes = 0
            with contextlib.suppress(OSError):  # some sandboxes provide only the limit
                usage = re.findall(version.usage_pattern, (directory / "memory.stat").read_text())
                used_bytes = sum(map(int, usage))
            available_bytes = min(available_bytes, max(int(limit) - used_bytes, 0))
    return available_bytes


def require_memory(size_bytes: int, description: str, hint: str) -> None:
    """Raise InputError if `size_bytes` do not fit. Linux would grant the allocation, and kill the process later."""
    if size_bytes > MAX_UNCHECKED_BYTES and size_bytes > (available_bytes := get_available_memory()):
        raise InputError(
            f"{description} would take {size_bytes // MIB:,} MiB, but only {available_bytes // MIB:,} MiB "
            f"of memory is available; {hint}"
        )
