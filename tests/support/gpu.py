"""Detects whether the GPU tests can run."""

import functools

import numpy as np

import persist


@functools.cache
def get_gpu_skip_reason():
    with persist.Engine(np.eye(3)) as engine:
        stats = engine.stats()
    return None if stats["backend"] == "gpu" else stats["reason"]
