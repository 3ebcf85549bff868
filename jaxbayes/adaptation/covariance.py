"""Covariance adaptation from draws alone, for gradient-free kernels."""

from typing import NamedTuple

import numpy as np

from jaxbayes.adaptation.fisher import build_diagonal_metric
from jaxbayes.arrays import Numbers, get_namespace
from jaxbayes.kernels.metrics import DenseMetric, DiagonalMetric, Metric
from jaxbayes.pytree import Pytree, static

MAX_DENSE_DIMENSION = 64
"""A random walk needs about d² transitions to estimate a dense covariance."""
MAX_CONVERGED_LOG_RATIO = 0.4
"""A proposal scale that is off by e^0.4 ≈ 1.5 loses about a fifth of the efficiency."""
CONVERGED_QUANTILE = 0.99
"""Among hundreds of coordinates, the most extreme estimate is noise."""
MIN_RELATIVE_SCALE = 1e-6
"""A coordinate whose draws spread less than this share of `default_scale` has not moved."""


class CovarianceState(NamedTuple):
    """The state of a `CovarianceAdapter`.

    Attributes:
        metric: L, where L Lᵀ estimates the posterior covariance.
        has_converged: Whether the last update left it nearly unchanged.
    """

    metric: Metric
    has_converged: Numbers = False


class CovarianceAdapter(Pytree):
    """Estimates the posterior covariance from draws (Haario, Saksman and Tamminen 2001).

    Attributes:
        default_scale: The factor applied to the scale of a coordinate that never moved.
        is_dense: Whether to estimate correlations, which is done for up to 64 coordinates.
    """

    default_scale: Numbers = 1e-6
    is_dense: bool = static(default=True)

    def init_state(self, dimension: int) -> CovarianceState:
        """Return the state with the identity matrix."""
        rank = dimension if self.is_dense and 1 < dimension <= MAX_DENSE_DIMENSION else 0
        return CovarianceState(build_diagonal_metric(np.ones(dimension), rank))

    def update_state(self, state: CovarianceState, positions: Numbers) -> CovarianceState:
        """Compose the metric with the map that whitens `positions`, of shape (chain, draw, ...)."""
        xp, metric = get_namespace(state, positions), state.metric
        z = metric.whiten(pool_deviations(positions))
        scale = xp.sqrt((z * z).mean(0))
        has_moved = (scale > MIN_RELATIVE_SCALE * self.default_scale) & xp.isfinite(scale**3)
        scale, z = xp.where(has_moved, scale, self.default_scale), xp.where(has_moved, z / scale, 0)
        if isinstance(metric, DiagonalMetric):
            return CovarianceState(DiagonalMetric(metric.scale * scale), is_near_identity(scale))
        assert isinstance(metric, DenseMetric)
        # Correlations are shrunk more, the fewer distinct points there are for each coordinate.
        distinct_count = (z[1:] != z[:-1]).any(1).sum()
        correlation = z.T @ z / len(z) * distinct_count / (distinct_count + len(scale))
        root = scale[:, None] * xp.linalg.cholesky(xp.where(np.eye(len(scale)), 1, correlation))
        metric = DenseMetric(metric.factor @ root, xp.linalg.solve(root, metric.inverse))
        return CovarianceState(metric, is_near_identity(xp.linalg.svdvals(root)))


def pool_deviations(draws: Numbers) -> Numbers:
    """Drop the first quarter of each chain, subtract its mean, and concatenate the chains."""
    draws = draws[:, draws.shape[1] // 4 :].astype(float)
    return (draws - draws.mean(1, keepdims=True)).reshape(-1, *draws.shape[2:])


def is_near_identity(singular_values: Numbers) -> Numbers:
    """Return whether a map with these singular values changes a metric little."""
    xp = get_namespace(singular_values)
    return xp.quantile(abs(xp.log(singular_values)), CONVERGED_QUANTILE) < MAX_CONVERGED_LOG_RATIO
