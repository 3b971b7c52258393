"""Evaluates the estimator's objective on the GPU, from the sorted window that is already there."""

from typing import Any

import numpy as np

from persist.array_types import Array
from persist.gpu.driver import Gpu
from persist.motion.backends.contrast import (
    CONTRAST_SCALE,
    GRADIENT_MOMENT_SCALE,
    MOMENT_COUNT,
    Canvas,
    ContrastOptions,
    PixelCounts,
    get_pixel_image_shape,
)
from persist.motion.backends.gpu_compiler import compile_contrast_ptx, load_kernel
from persist.motion.backends.gpu_layout import (
    CONTRAST_PHASE_COUNT,
    CONTRAST_TASK,
    CONTRAST_THREADS,
    GRADIENT_TASK,
    PIXEL_TASK,
    ContrastArguments,
)
from persist.motion.warps.models import MAX_PARAMETERS
from persist.system.memory import allocate_aligned_array

MAX_BLOCKS = 512  # in a launch, and so also the most candidates
MAX_LAUNCH_CELLS = 1 << 23  # so that the canvases of a launch fit a large L2 cache
_PREPARED_EVENT_BYTES = 4 * 4


class GpuContrastBackend:
    """`scoring_arguments` are those of the scoring kernel, which say where the sorted window is."""

    def __init__(
        self, gpu: Gpu, options: ContrastOptions, scoring_arguments: Any, has_polarity: bool
    ) -> None:
        self._gpu = gpu
        self._scoring_arguments = scoring_arguments
        self._launcher, self._arguments = load_kernel(gpu, compile_contrast_ptx, ContrastArguments)
        self._parameters = allocate_aligned_array((MAX_BLOCKS, MAX_PARAMETERS), np.float32, for_device=True)
        self._block_sums = allocate_aligned_array((MAX_BLOCKS * MOMENT_COUNT,), np.float64, for_device=True)
        self._capacities = {"prepared_columns": 0, "cells": 0}  # in bytes
        self._pixel_image_shape = get_pixel_image_shape(options.width, options.height)
        arguments = self._arguments
        arguments.model_code = options.model_code
        arguments.has_polarity = has_polarity
        arguments.host_parameters = gpu.register_host_memory(self._parameters)
        arguments.parameters = gpu.allocate(self._parameters.nbytes)
        arguments.block_sums = gpu.register_host_memory(self._block_sums)
        arguments.ray_table = arguments.parameters  # not read without a table
        if options.ray_table is not None:
            arguments.ray_table = gpu.allocate(options.ray_table.nbytes)
            arguments.table_width = options.ray_table.shape[1]
            gpu.upload(arguments.ray_table, options.ray_table)

    def load_window(self, event_count: int, span: float) -> None:
        arguments = self._arguments
        arguments.event_count = event_count
        arguments.inverse_span = 1 / span if span else 0
        arguments.sorted_columns = self._scoring_arguments.sorted_columns
        arguments.column_stride = self._scoring_arguments.column_stride
        arguments.needs_preparation = True
        self._reserve_buffer("prepared_columns", _PREPARED_EVENT_BYTES * arguments.column_stride)

    def count_pixels(self) -> PixelCounts:
        self._arguments.height, self._arguments.width = self._pixel_image_shape
        self._arguments.parameter_count = 0
        return PixelCounts(*self._run_kernel(PIXEL_TASK, 1, len(PixelCounts._fields))[0].tolist())

    def compute_contrasts(self, candidates: Array, canvas: Canvas, threshold: int) -> Array:
        launch_size = min(max(MAX_LAUNCH_CELLS // (canvas.width * canvas.height), 1), MAX_BLOCKS)
        contrasts = np.empty((len(candidates), 1))
        for start in range(0, len(candidates), launch_size):
            part = candidates[start : start + launch_size]
            self._set_candidates(part, canvas, threshold)
            contrasts[start : start + launch_size] = self._run_kernel(CONTRAST_TASK, len(part), 1)
        return contrasts[:, 0] * CONTRAST_SCALE

    def compute_gradient_moments(
        self, candidates: Array, canvas: Canvas, threshold: int, gradient_threshold: int
    ) -> Array:
        self._set_candidates(candidates, canvas, threshold)
        self._arguments.gradient_threshold = gradient_threshold
        moments: Array = self._run_kernel(GRADIENT_TASK, 1, MOMENT_COUNT)[0]
        return moments * GRADIENT_MOMENT_SCALE

    def _set_candidates(self, candidates: Array, canvas: Canvas, threshold: int) -> None:
        self._parameters[: len(candidates)] = candidates
        arguments = self._arguments
        arguments.parameter_count = candidates.size
        arguments.threshold = threshold
        arguments.u_scale = canvas.u_scale
        arguments.v_scale = canvas.v_scale
        arguments.u_offset = canvas.u_offset
        arguments.v_offset = canvas.v_offset
        arguments.width = canvas.width
        arguments.height = canvas.height

    def _run_kernel(self, task: int, image_count: int, sum_count: int) -> Array:
        """Returns (image_count, sum_count): the totals of what each image's blocks stored."""
        arguments = self._arguments
        cell_count = arguments.width * arguments.height
        self._reserve_buffer("cells", 4 * cell_count * image_count)
        item_count = max(arguments.event_count, cell_count // 4)
        blocks_per_image = min(item_count // CONTRAST_THREADS + 1, MAX_BLOCKS // image_count)
        arguments.task = task
        arguments.blocks_per_candidate = blocks_per_image
        block_count = blocks_per_image * image_count
        self._launcher.enqueue_phases(block_count, CONTRAST_THREADS, 0, CONTRAST_PHASE_COUNT)
        arguments.needs_preparation = False
        self._gpu.synchronize()
        block_sums = self._block_sums[: block_count * sum_count].reshape(image_count, -1, sum_count)
        totals: Array = np.add.reduce(block_sums, axis=1)
        return totals

    def _reserve_buffer(self, name: str, size_bytes: int) -> None:
        """Old buffers stay until the GPU is closed, since a free waits for every kernel. Doubling bounds them."""
        if size_bytes > self._capacities[name]:
            capacity = 1 << (size_bytes - 1).bit_length()
            setattr(self._arguments, name, self._gpu.allocate(capacity))
            self._capacities[name] = capacity
