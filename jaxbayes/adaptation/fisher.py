"""Mass matrices fitted to draws and gradients (Seyboldt, Carlson and Carpenter 2026).

Each estimator minimizes the Fisher divergence from the whitened posterior to a standard normal, the
mean of ‖z + ∇log p(z)‖². For a normal posterior it is exact from any d + 1 points. The draws `x`
and gradients `g` are rows from which their means have been subtracted.
"""

import numpy as np

from jaxbayes.adaptation.control_flow import cond
from jaxbayes.arrays import Numbers, get_epsilon, get_min_normal_float, get_namespace
from jaxbayes.kernels.metrics import DenseMetric, DiagonalMetric, LowRankMetric, Metric

RELATIVE_RIDGE = 1e-9
"""Keeps a direction that no chain has explored at the scale of the diagonal."""
MIN_EIGENVALUE_RATIO = 1e-15
"""Smaller eigenvalues, relative to the largest, are rounding errors in float64."""
SUBSPACE_ITERATION_COUNT = 4
"""Enough for the eigenvalues that matter, which are several times the others."""


def compute_deviations(positions: Numbers, gradients: Numbers) -> tuple[Numbers, Numbers]:
    """Subtract each chain's mean from arrays of shape (chain, draw, d).

    A constant gradient has no information on the scale, so that of a normal replaces it.
    """
    xp = get_namespace(positions, gradients)
    is_constant = (gradients == gradients[:, :1]).all(axis=1, keepdims=True)
    x, g = (array - array.mean(axis=1, keepdims=True) for array in (positions, gradients))

    def substitute_gradients() -> Numbers:
        return xp.where(is_constant, xp.nan_to_num(-x / x.var(axis=1, keepdims=True)), g)

    return x, cond(is_constant.any(), substitute_gradients, lambda: g)


def estimate_diagonal_scale(x: Numbers, g: Numbers, default: Numbers) -> Numbers:
    """Return (Var x / Var g)^¼ over the second-last axis, or `default` where it is 0 or NaN."""
    xp = get_namespace(x, g, default)
    x_squares, g_squares = (xp.einsum("...nd,...nd->...d", rows, rows) for rows in (x, g))
    scale = xp.sqrt(xp.sqrt(x_squares / g_squares))
    return xp.where((scale > 0) & (scale < np.inf), scale, default)


def estimate_low_rank_factor(
    x: Numbers, g: Numbers, rank: int, cross_validate: bool
) -> tuple[Numbers, Numbers]:
    """Return `rank` orthonormal directions as rows and the stretch along each, for scaled rows.

    An estimate from few rows overfits. With `cross_validate`, stretch k is measured on one half of
    the rows along direction k of the other half, where pure noise gives 1.
    """
    directions, stretch = _solve_riccati(x, g, rank)
    if cross_validate:
        half = len(x) // 2
        axes = _solve_riccati(x[:half], g[:half], rank)[0].T
        stretch = estimate_diagonal_scale(x[half:] @ axes, g[half:] @ axes, np.ones(1))
    return directions, stretch


def build_metric(scale: Numbers, directions: Numbers, stretch: Numbers) -> Metric:
    """Return the cheapest metric for these factors. Its type depends only on their shapes."""
    rank, dimension = directions.shape
    if rank == 0:
        return DiagonalMetric(scale)
    if rank < dimension:
        return LowRankMetric(scale, directions, stretch)
    # The symmetric root keeps each whitened coordinate closest to its own parameter.
    root, inverse = ((directions.T * factor) @ directions for factor in (stretch, 1 / stretch))
    return DenseMetric(scale[:, None] * root, inverse / scale)


def build_diagonal_metric(scale: Numbers, rank: int) -> Metric:
    """Return diag(`scale`) in the type of a metric of `rank`, so that they share compiled code."""
    xp = get_namespace(scale)
    if rank == len(scale):
        return DenseMetric(xp.diag(scale), xp.diag(1 / scale))
    return build_metric(scale, np.eye(rank, len(scale)), np.ones(rank))


def _solve_riccati(x: Numbers, g: Numbers, rank: int) -> tuple[Numbers, Numbers]:
    """Return the eigenvectors and root eigenvalues of the S with S Cov(g) S = Cov(x)."""
    xp = get_namespace(x, g)
    if rank < x.shape[1]:
        basis = _find_subspace(x, g, rank)
        directions, stretch = _solve_riccati(x @ basis, g @ basis, rank)
        return directions @ basis.T, stretch
    cov_x, cov_g = x.T @ x, g.T @ g
    ridge = max(RELATIVE_RIDGE, get_epsilon()) * (xp.trace(cov_x) * xp.trace(cov_g)) ** 0.5 / rank
    ridge += get_min_normal_float()
    cov_x, cov_g = (cov + ridge * np.eye(rank) for cov in (cov_x, cov_g))
    # With Cov(g) = C Cᵀ, S = C⁻ᵀ (Cᵀ Cov(x) C)^½ C⁻¹.
    values, vectors = xp.linalg.eigh(cov_g)
    root = xp.sqrt(xp.maximum(values, ridge))
    values, inner = xp.linalg.eigh((vectors * root).T @ cov_x @ (vectors * root))
    factor = (vectors / root) @ inner * xp.maximum(values, ridge**2) ** 0.25
    values, vectors = xp.linalg.eigh(factor @ factor.T)
    return vectors.T, xp.sqrt(xp.maximum(values, values[-1] * MIN_EIGENVALUE_RATIO))


def _find_subspace(x: Numbers, g: Numbers, rank: int) -> Numbers:
    """Return columns that span the directions furthest from unit scale, by subspace iteration.

    For a normal with eigenvalues λ, Cov(x) − Cov(g) has eigenvalues λ − 1/λ, and the sampling
    errors of the two estimates cancel where λ is near 1.
    """
    xp = get_namespace(x, g)
    basis = (x + g)[np.linspace(0, len(x) - 1, rank).astype(int)].T
    for _ in range(SUBSPACE_ITERATION_COUNT):
        basis = xp.linalg.qr(x.T @ (x @ basis) - g.T @ (g @ basis))[0]
    return basis
