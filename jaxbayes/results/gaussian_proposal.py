"""A normal density fitted to draws, which may be few relative to their dimension."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxbayes.errors import Error
from jaxbayes.kernels.metrics import LowRankMetric

RANK = 32
"""The number of principal directions of the low-rank covariance."""
SUBSPACE_ITERATIONS = 4


class GaussianProposal(NamedTuple):
    """Normal(mean, A Aᵀ).

    Attributes:
        color: The map from z to A z, along the last axis.
        whiten: Its inverse.
        log_det: log det A.
        loss: The mean deviance of the held-out rows, up to a constant.
    """

    mean: np.ndarray
    color: Callable[[np.ndarray], np.ndarray]
    whiten: Callable[[np.ndarray], np.ndarray]
    log_det: float
    loss: float


def fit_gaussian_proposal(rows: np.ndarray) -> GaussianProposal:
    """The dense or the low-rank normal, whichever better predicts the last quarter of `rows`."""
    mean, sd = rows.mean(0), rows.std(0)
    if not sd.all():
        raise Error("Bridge sampling needs chains that move, but a parameter is constant.")
    z, training_count = (rows - mean) / sd, 3 * len(rows) // 4
    estimators = [_fit_dense] if len(sd) <= max(training_count, 2 * RANK) else []
    estimators += [_fit_low_rank] if len(sd) > 2 * RANK else []
    proposals = (fit(mean, sd, z[:training_count], z[training_count:]) for fit in estimators)
    return min(proposals, key=lambda proposal: proposal.loss)


def _fit_dense(
    mean: np.ndarray, sd: np.ndarray, training: np.ndarray, held_out: np.ndarray
) -> GaussianProposal:
    """The correlation matrix, shrunk towards the identity by cross-validation."""
    gram = training.T @ training
    variances, directions = np.linalg.eigh(gram / len(training))
    shrinkage = np.append(1e-12, np.geomspace(1e-4, 1, 25))[:, None]
    shrunk = (1 - shrinkage) * np.maximum(variances, 0) + shrinkage
    loss = (np.log(shrunk) + ((held_out @ directions) ** 2).mean(0) / shrunk).sum(1)
    best = shrinkage[loss.argmin()]
    correlation = (gram + held_out.T @ held_out) / (len(training) + len(held_out))
    factor = sd[:, None] * np.linalg.cholesky((1 - best) * correlation + best * np.eye(len(sd)))
    inverse, log_det = np.linalg.inv(factor), np.log(factor.diagonal()).sum()
    return GaussianProposal(
        mean, lambda z: z @ factor.T, lambda offset: offset @ inverse.T, log_det, loss.min()
    )


def _fit_low_rank(
    mean: np.ndarray, sd: np.ndarray, training: np.ndarray, held_out: np.ndarray
) -> GaussianProposal:
    """`RANK` principal directions and one variance for the rest, which suits a large hierarchy.

    The directions come from subspace iteration, and their variances from the held-out rows.
    """
    directions = training[np.linspace(0, len(training) - 1, RANK).astype(int)].T
    for _ in range(SUBSPACE_ITERATIONS):
        directions = np.linalg.svd(training.T @ (training @ directions), full_matrices=False)[0]
    variances = ((held_out @ directions) ** 2).mean(0)
    residual_variance = max(len(sd) - variances.sum(), 1e-12) / (len(sd) - RANK)
    scale, stretch = sd * np.sqrt(residual_variance), np.sqrt(variances / residual_variance)
    metric = LowRankMetric(scale, directions.T, stretch)
    log_det = np.log(scale).sum() + np.log(stretch).sum()
    loss = len(sd) * (1 + np.log(residual_variance)) + 2 * np.log(stretch).sum()
    return GaussianProposal(mean, metric.colour, metric.whiten, log_det, loss)
