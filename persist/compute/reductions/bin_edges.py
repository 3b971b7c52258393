"""Puts a histogram's bins into its plan, so that every value falls in the bin that exact arithmetic gives."""

import math
from typing import Any

import numpy as np

from persist.array_types import Array
from persist.compute.reductions import layout, rules
from persist.compute.reductions.plan import Plan, round_up_to_dtype
from persist.errors import InputError
from persist.jit.compiler import compiled
from persist.reductions import Histogram


@compiled()
def _check_edges(words: Array, parameters: Array, axis_index: int, edges: Array) -> tuple[bool, bool]:
    """Return whether each edge is its own nearest, and whether each can be computed from the width."""
    axis = rules.load_axis(words, parameters, axis_index)
    are_distinct = True
    are_computable = True
    for index in range(len(edges)):
        are_distinct &= rules.find_nearest_edge(edges[index], axis) == index
        are_computable &= rules.compute_edge(axis, index) == edges[index]
    return are_distinct, are_computable


def describe_bins(plan: Plan, histogram: Histogram) -> Array:
    """Return the edges of all axes, which the plan names and the caller must keep."""
    dtype: np.dtype[Any] = plan.dtype
    axis_edges: list[Array] = []
    has_exact_widths = True
    for index, (bin_count, (lower, upper)) in enumerate(zip(histogram.bins, histogram.range, strict=True)):
        edges = round_up_to_dtype(np.linspace(lower, upper, bin_count + 1), dtype)
        with np.errstate(over="ignore"):
            plan.parameters[3 * index : 3 * index + 3] = (
                lower,
                bin_count / (upper - lower),
                (upper - lower) / bin_count,
            )
        plan.words[layout.BIN_COUNTS + index] = bin_count
        plan.words[layout.EDGE_OFFSETS + index] = sum(map(len, axis_edges))
        are_distinct, are_computable = _check_edges(plan.array, plan.parameters, index, edges)
        if not (are_distinct and np.isfinite(edges).all()):
            raise InputError(
                f"dtype {dtype} cannot tell {bin_count:,} bins apart in the range ({lower}, {upper}); "
                "use fewer bins, offsets that bring the range near 0, or dtype float64"
            )
        has_exact_widths &= are_computable
        axis_edges.append(edges)
    all_edges = np.concatenate(axis_edges)
    plan.words[layout.EDGES_ADDRESS] = all_edges.ctypes.data
    plan.words[layout.HAS_EXACT_WIDTHS] = has_exact_widths
    plan.words[layout.AXIS_COUNT] = len(histogram.bins)
    plan.words[layout.CELL_COUNT] = math.prod(histogram.bins)
    return all_edges
