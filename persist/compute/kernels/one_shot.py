"""The kernel of the launch backend. One launch is one job."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from persist.compute.kernels.gpu_projection import (
    PREFETCH_SHAPE,
    STAGED_COORDINATES,
    Batch,
    BlockGroup,
    Operands,
    align_output_pointer,
    compute_row_start,
    project_partition,
    publish_position,
)
from persist.compute.layout import INLINE_PARTICLE
from persist.gpu.intrinsics import make_global_pointer


def create_kernel(dtype: str) -> Callable[..., None]:
    """Return the kernel's Python function for `dtype`. `build` lists the indices of its arguments."""
    float_type = np.dtype(dtype).type
    itemsize = np.dtype(dtype).itemsize

    def run_job(
        slots: Any,
        output_address: int,
        buffer_pitch: int,
        control: int,
        bank_address: int,
        element_count: int,
        first_slot: int,
        particle_count: int,
        end_position: int,
        inline_word_0: int,
        inline_word_1: int,
        inline_word_2: int,
    ) -> None:
        staged = cuda.shared.array(STAGED_COORDINATES, float_type, alignment=16)
        prefetched = cuda.local.array(PREFETCH_SHAPE, float_type)
        group = BlockGroup(cuda.blockIdx.x, cuda.gridDim.x)
        if particle_count == INLINE_PARTICLE and cuda.threadIdx.x == 0:
            staged_words = staged.view(np.int64)
            staged_words[0] = inline_word_0
            staged_words[1] = inline_word_1
            staged_words[2] = inline_word_2
        row_start = compute_row_start(first_slot, element_count, buffer_pitch)
        output, start = align_output_pointer(output_address, row_start, slots, itemsize)
        operands = Operands(slots, make_global_pointer(bank_address, slots), output, element_count)
        project_partition(operands, Batch(first_slot, particle_count, start), group, staged, prefetched)
        if cuda.threadIdx.x == 0:
            # A single block reports on the leader's cache line, and several blocks on the workers' lines.
            publish_position(control, 0 if group.size == 1 else group.rank + 1, end_position)

    return run_job
