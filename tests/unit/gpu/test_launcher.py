"""Launches through the call table, with Python functions in place of the driver's."""

import ctypes

import numpy as np
import pytest

from persist.errors import BackendError, Closed

launcher = pytest.importorskip("persist.gpu.launcher")


def test_phases_launch_in_order_until_one_fails():
    launches = []

    def launch(
        function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, pointers, _
    ):
        phase = ctypes.c_int64.from_address(ctypes.c_int64.from_address(pointers).value).value
        launches.append((phase, grid_x, block_x, shared_bytes))
        return phase == 2  # CUDA_ERROR_INVALID_VALUE

    context_callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64)(lambda _: 0)
    launch_callback = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 11)(launch)
    call_table = np.zeros(launcher.CALL_TABLE_WORDS, np.int64)
    call_table[[launcher.PUSH_CONTEXT, launcher.POP_CONTEXT]] = ctypes.cast(
        context_callback, ctypes.c_void_p
    ).value
    call_table[launcher.LAUNCH_KERNEL] = ctypes.cast(launch_callback, ctypes.c_void_p).value
    kernel = launcher.Launcher(call_table, 0, [9, 9])
    with pytest.raises(BackendError, match="INVALID_VALUE"):
        kernel.enqueue_phases(5, 6, 7, phases=4)
    kernel.close()
    with pytest.raises(Closed):
        kernel.enqueue(5, 6)
    assert launches == [(phase, 5, 6, 7) for phase in range(3)]
