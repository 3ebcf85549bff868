"""Choosing which screened candidates to optimize, so that they lie in different basins."""

import functools

import numpy as np

from jaxbayes.optimize.bfgs import Endpoints

MAX_POOL_SIZE = 256
"""The best candidates among which isolated ones are sought. That takes quadratic time."""
MAX_EXPLAINING_MAXIMA = 64
MIN_OUTLIER_RATIO, MIN_OUTLIER_RESIDUAL = 10.0, 0.05
"""A candidate is an outlier if its residual exceeds this multiple of the median, and this value."""


def rank_candidates(candidates: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the indices of candidates with finite values, in the order in which to optimize them.

    Every other one is taken as drawn, whatever its value, since a narrow mode has a low density in
    most of its basin. The rest are farthest from any better candidate, so they tend to lie in
    different basins (nearest-better clustering, Preuss 2010).
    """
    finite = np.flatnonzero(values > -np.inf)
    if not len(finite):
        return finite
    pool = finite[np.argsort(-values[finite], kind="stable")[:MAX_POOL_SIZE]]
    # Ranks make distances comparable between candidates of very different spreads.
    ranks = np.empty((len(pool), candidates.shape[1]), np.float32)
    order = np.argsort(candidates[pool], axis=0)
    np.put_along_axis(ranks, order, np.arange(len(pool))[:, None], axis=0)
    isolated = pool[np.argsort(-compute_distances_to_earlier(ranks).min(1), kind="stable")]
    return interleave_rows(isolated, finite)


def rank_by_residual(screened: Endpoints, maxima: Endpoints) -> tuple[np.ndarray, int]:
    """Return the candidates that the known maxima explain least, and the count of clear outliers.

    Around a normal mode m of any covariance, f(m) − f(x) = ∇f(x)ᵀ (m − x) / 2. The relative error
    of that identity picks out the one candidate in thousands that lies in a small, new basin.
    """
    rows = np.flatnonzero(screened.value > -np.inf)
    position, gradient, value = (
        screened.position[rows],
        screened.gradient[rows],
        screened.value[rows],
    )
    centers, heights = maxima.position[:MAX_EXPLAINING_MAXIMA], maxima.value[:MAX_EXPLAINING_MAXIMA]
    predicted = (gradient @ centers.T - (gradient * position).sum(1, keepdims=True)) / 2
    actual = heights - value[:, None]
    residuals = np.fmin.reduce(abs(actual - predicted) / (1 + abs(actual) + abs(predicted)), axis=1)
    order = np.argsort(-residuals, kind="stable")
    threshold = max(MIN_OUTLIER_RATIO * residuals[order[len(order) // 2]], MIN_OUTLIER_RESIDUAL)
    return rows[order], int((residuals > threshold).sum())


def interleave_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Alternate between two rankings, without repeats, for as long as the shorter lasts."""
    count = min(len(first), len(second))
    rows = np.column_stack([first[:count], second[:count]]).ravel()
    return rows[np.sort(np.unique(rows, return_index=True)[1])]


def compute_distances_to_earlier(points: np.ndarray) -> np.ndarray:
    """Return the squared distances between rows, with inf on and above the diagonal."""
    norms = (points * points).sum(1)
    distances = points @ (-2 * points.T)
    distances += norms
    distances += norms[:, None]
    distances += _build_upper_mask(len(points))
    return distances


@functools.lru_cache(maxsize=8)
def _build_upper_mask(size: int) -> np.ndarray:
    return np.triu(np.full((size, size), np.inf, np.float32))
