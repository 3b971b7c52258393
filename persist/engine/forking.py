"""Keeps borrowed results readable in a forked child. They are views of the ring's output buffers.

Where a GPU writes those buffers, copy-on-write would leave it and the parent with different pages. So the child
gets zeroed pages, and fills them from a snapshot that the parent takes just before the fork.
"""

import mmap
import os
import threading
import weakref
from typing import Any

from persist.array_types import Array
from persist.system.memory import MADV_WIPEONFORK

# By id. An entry outlives its engine for as long as a borrowed result does.
_device_outputs: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
_forking_thread = threading.local()


def inherit_output_on_fork(output: Array, *, is_device_written: bool) -> None:
    """`output` must come from `allocate_aligned_array`."""
    flat_output: Any = output.base  # the base of every view
    mapping = flat_output.base.obj
    if is_device_written:
        mapping.madvise(MADV_WIPEONFORK)
        _device_outputs[id(flat_output)] = flat_output
    mapping.madvise(mmap.MADV_DOFORK)


def _take_snapshots() -> None:
    outputs = [reference() for reference in _device_outputs.valuerefs()]
    _forking_thread.snapshots = [(output, output.copy()) for output in outputs if output is not None]


def _drop_snapshots() -> None:
    _forking_thread.snapshots = []


def _restore_snapshots() -> None:
    for output, snapshot in getattr(_forking_thread, "snapshots", ()):
        output[:] = snapshot
    _drop_snapshots()


os.register_at_fork(
    before=_take_snapshots, after_in_parent=_drop_snapshots, after_in_child=_restore_snapshots
)
