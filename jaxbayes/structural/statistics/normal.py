"""The univariate and bivariate standard normal distributions, in NumPy."""

import functools
import math

import numpy as np

MIN_SCIPY_SIZE = 200_000
"""Importing scipy.special takes as long as `math.erfc` does for some ten arrays of this size."""
MIN_EXPONENT = -60.0
"""Smaller terms are negligible, and their underflow would put `np.exp` on a slow path."""


def compute_normal_pdf(x: np.ndarray) -> np.ndarray:
    return np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def compute_normal_cdf(x: np.ndarray) -> np.ndarray:
    if x.size >= MIN_SCIPY_SIZE:
        from scipy.special import ndtr

        return ndtr(x)
    arguments = (x * -math.sqrt(0.5)).ravel().tolist()
    return np.fromiter(map(math.erfc, arguments), float, x.size).reshape(x.shape) / 2


def compute_interval_probability(limits: np.ndarray) -> np.ndarray:
    """P(limits[1] < Z < limits[0]), evaluated in the tail where the difference is accurate."""
    upper, lower = compute_normal_cdf(np.where(limits.sum(0) > 0, -limits, limits))
    return np.abs(upper - lower)


def integrate_bivariate_density(
    h: np.ndarray, k: np.ndarray, correlations: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Φ₂(h, k; ρ) − Φ(h) Φ(k), and the density φ₂(h, k; ρ). Each row of `h` and `k` has one ρ.

    The first is the integral of the second from 0 to ρ (Plackett 1954). With ρ = tanh t the
    integrand stays smooth up to |ρ| = 0.999, and the error is below 1e-13.
    """
    ends = np.arctanh(correlations)[:, None]
    nodes, weights = _get_legendre_rule(8 + 2 * math.ceil(6 * np.abs(ends).max()))
    t = ends * np.append(nodes, 1.0)
    cosh = np.cosh(t)
    terms = np.stack([-(h * h + k * k) / 2, h * k], 2) @ np.stack([cosh**2, np.sinh(t) * cosh], 1)
    np.exp(np.maximum(terms, MIN_EXPONENT, out=terms), out=terms)
    integral = terms @ (ends * np.append(weights, 0.0) / cosh)[:, :, None]
    return integral[:, :, 0] / (2 * math.pi), terms[:, :, -1] * cosh[:, -1:] / (2 * math.pi)


@functools.cache
def _get_legendre_rule(node_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre nodes and weights on [0, 1], by Golub and Welsch's method."""
    orders = np.arange(1, node_count)
    nodes, vectors = np.linalg.eigh(np.diag(orders / np.sqrt(4.0 * orders**2 - 1), -1))
    return (nodes + 1) / 2, vectors[0] ** 2
