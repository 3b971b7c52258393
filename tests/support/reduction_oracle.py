"""The reductions in plain NumPy. Use inputs that are exact in the dtype, or pass the product's own projections."""

import numpy as np

from persist.reductions import Gate, Histogram, Nearest


def make_integer_case(rng, particle_count, matrix_count, dtype="float64"):
    """Return a bank, particles and offsets of small integers, whose results are exact and often tie."""
    bank = rng.integers(-3, 4, (matrix_count, 3, 3)).astype(dtype)
    particles = rng.integers(-9, 10, (particle_count, 3)).astype(dtype)
    return bank, particles, rng.integers(-20, 21, (matrix_count, 3)).astype(dtype)


def compute_q(reduction, bank, particles):
    with np.errstate(invalid="ignore"):
        q = (np.asarray(bank)[None] * np.asarray(particles)[:, None, None, :]).sum(axis=3)
    return q if reduction.offsets is None else q + reduction.offsets.astype(q.dtype)


def find_nearest(reduction: Nearest, q):
    """Return the indices and the squared distances."""
    with np.errstate(invalid="ignore"):
        distances = (np.array(reduction.axis_weights, q.dtype) * q**2).sum(axis=2)
    distances[~np.isfinite(distances)] = np.inf
    distances = np.pad(distances, [(0, 0), (0, reduction.k)], constant_values=np.inf)
    indices = np.argsort(distances, axis=1, kind="stable")[:, : reduction.k]
    distances = np.take_along_axis(distances, indices, axis=1)
    return np.where(np.isfinite(distances), indices, -1), distances


def find_hits(reduction: Gate, q):
    """Return the particle indices, the matrix indices and the projections."""
    is_hit = (np.isfinite(q) & (q >= np.array(reduction.lower)) & (q < np.array(reduction.upper))).all(axis=2)
    return *np.nonzero(is_hit), q[is_hit]


def count_votes(reduction: Histogram, q, weights=None):
    """Return the (M, *bins) counts."""
    weights = np.ones(len(q), int) if weights is None else np.asarray(weights)
    counts = np.zeros((q.shape[1], *reduction.bins), np.int64)
    is_inside = np.ones(q.shape[:2], bool)
    bin_indices = []
    for axis, bin_count, bounds in zip(reduction.axes, reduction.bins, reduction.range, strict=True):
        indices = np.searchsorted(np.linspace(*bounds, bin_count + 1), q[..., axis], "right") - 1
        is_inside &= (indices >= 0) & (indices < bin_count)
        bin_indices.append(indices)
    particle_indices, matrix_indices = np.nonzero(is_inside)
    np.add.at(
        counts, (matrix_indices, *(indices[is_inside] for indices in bin_indices)), weights[particle_indices]
    )
    return counts


def compute_scores(reduction: Histogram, counts):
    flat = counts.reshape(len(counts), -1)
    return flat.max(axis=1) if reduction.score == "peak" else (flat**2).sum(axis=1)


def assert_window(reduction: Histogram, window, start_position, q, weights=None, is_complete=True):
    counts = count_votes(reduction, q, weights)
    scores = compute_scores(reduction, counts)
    assert (window.start_position, window.particle_count) == (start_position, len(q))
    assert window.is_complete is is_complete
    np.testing.assert_array_equal(window.scores, scores)
    assert window.best_index == scores.argmax()
    if reduction.return_counts:
        np.testing.assert_array_equal(window.counts, counts)
    else:
        assert window.counts is None
    if reduction.score == "peak":
        peak_cells = counts.reshape(len(counts), -1).argmax(axis=1)
        np.testing.assert_array_equal(window.peak_bins.T, np.unravel_index(peak_cells, reduction.bins))
    else:
        assert window.peak_bins is None
