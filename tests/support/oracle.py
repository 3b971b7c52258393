"""Reference implementations of what the product must compute."""

from fractions import Fraction

import numpy as np


def project_with_einsum(bank, particles):
    return np.einsum("mij,nj->nmi", np.asarray(bank, float), np.asarray(particles, float))


def round_fraction(value, dtype):
    """A Fraction, rounded once to nearest even."""
    if value == 0:
        return value
    exponent = np.frexp(float(value))[1]
    exponent -= abs(value) < Fraction(2) ** int(exponent - 1)
    unit = Fraction(2) ** int(exponent - np.finfo(dtype).nmant - 1)
    return round(value / unit) * unit


def project_with_exact_fma(bank, particles, dtype):
    """fma(c, t, fma(b, y, a * x)) in exact arithmetic, for finite numbers of ordinary size."""
    out = np.empty((len(particles), len(bank), 3), dtype)
    for n, m, r in np.ndindex(out.shape):
        total = Fraction(0)
        for k in range(3):
            total = round_fraction(
                total + Fraction(float(bank[m, r, k])) * Fraction(float(particles[n, k])), dtype
            )
        out[n, m, r] = float(total)
    return out


def make_scaling_bank(matrices):
    """Matrix m multiplies by m % 7 + 1, so small integers give exact results in either type."""
    return (np.arange(matrices) % 7 + 1)[:, None, None] * np.eye(3)


def make_particles(first, count, dtype="float64"):
    """Return particles that encode their own positions, exactly in either dtype."""
    positions = np.arange(first, first + count)
    return np.stack([positions & 0xFFFF, positions >> 16 & 0xFFFF, positions >> 32], axis=1).astype(dtype)


def compute_expected_projections(particles, matrices):
    """Return the projections of `particles` by `make_scaling_bank(matrices)`."""
    return particles[:, None, :] * (np.arange(matrices) % 7 + 1).astype(particles.dtype)[None, :, None]
