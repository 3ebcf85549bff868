"""Maximum likelihood factors, R = Λ Λᵀ + Ψ, with the loadings concentrated out (Jöreskog 1967).

Given Ψ, let γ and w be the eigenvalues and vectors of Ψ^½ R⁻¹ Ψ^½. The smallest give the loadings,
Ψ^½ w √(1/γ − 1), and the others leave the discrepancy F = Σ (log γ + 1/γ − 1).
"""

from typing import NamedTuple

import numpy as np

from jaxbayes.optimize import FlatObjective, OptimizationResult, maximize_with_restarts, run_newton
from jaxbayes.structural.ram.moments import Moments
from jaxbayes.structural.statistics.fiml import run_em
from jaxbayes.structural.statistics.samples import Sample

MIN_UNIQUENESS = 1e-7
"""A uniqueness below this is zero."""
RESTART_COUNT = 5


class Extraction(NamedTuple):
    """Unrotated loadings and residual variances, in the units of the data."""

    loadings: np.ndarray
    variances: np.ndarray
    mean: np.ndarray
    maximum: OptimizationResult

    @property
    def moments(self) -> Moments:
        return Moments(self.mean, self.loadings @ self.loadings.T + np.diag(self.variances))


def extract_factors(sample: Sample, factors: int, labels: list[str]) -> Extraction:
    """The best maximum from a few starts. Missing values are handled by the EM algorithm."""
    inverse = np.linalg.inv(_compute_correlation(sample.moments))
    start = np.log((1 - factors / len(inverse) / 2) / inverse.diagonal())
    best = _maximize_from(sample.moments, sample.n, factors, labels, start)
    # Local maxima are common when there are more factors than the data have, and so is a boundary.
    if best.maximum.status != "converged" or not _has_eigenvalue_gap(
        inverse, best.maximum.position, factors
    ):
        objective = _build_objective(sample.moments, sample.n, factors, labels)
        for shares in np.random.default_rng(0).uniform(0.1, 1, (RESTART_COUNT, len(start))):
            other = np.log(shares / inverse.diagonal())
            trial = run_newton(
                objective.compute_derivatives, other, is_constrained=np.True_, max_evaluations=25
            )
            if trial.value > best.maximum.value + 1e-4:
                best = _maximize_from(sample.moments, sample.n, factors, labels, trial.position)
    if not sample.is_complete:

        def refit(moments: Moments) -> Moments:
            nonlocal best
            best = _maximize_from(
                moments, sample.n, factors, labels, best.maximum.position.clip(min=-9)
            )
            return best.moments

        run_em(sample.patterns, best.moments, refit)
    return best


def _has_eigenvalue_gap(inverse: np.ndarray, logs: np.ndarray, factors: int) -> bool:
    """Whether the last factor's eigenvalue is well separated from the next."""
    excess = 1 / _decompose_scaled(inverse, logs)[0] - 1
    return bool(excess[factors - 1] > 4 * excess[factors])


def _maximize_from(
    moments: Moments, n: int, factors: int, labels: list[str], start: np.ndarray
) -> Extraction:
    result = maximize_with_restarts(_build_objective(moments, n, factors, labels), start)
    assert result is not None, "F is finite for any positive uniquenesses"
    uniquenesses, scales = np.exp(result.position), np.sqrt(moments.covariance.diagonal())
    if result.boundary_direction is not None:
        uniquenesses[result.boundary_direction < 0] = 0.0
    floored = np.maximum(uniquenesses, MIN_UNIQUENESS / 10)
    roots, vectors = _decompose_scaled(
        np.linalg.inv(_compute_correlation(moments)), np.log(floored)
    )
    loadings = vectors[:, :factors] * np.sqrt(np.maximum(1 / roots[:factors] - 1, 0))
    variances = np.where(uniquenesses < MIN_UNIQUENESS, 0.0, uniquenesses) * scales**2
    loadings *= (scales * np.sqrt(floored))[:, None]
    return Extraction(loadings, variances, moments.mean, result)


def _build_objective(moments: Moments, n: int, factors: int, labels: list[str]) -> FlatObjective:
    """−n F / 2 over the logs of the uniquenesses."""
    inverse = np.linalg.inv(_compute_correlation(moments))

    def compute_derivatives(
        logs: np.ndarray, basis: np.ndarray
    ) -> tuple[np.float64, np.ndarray, np.ndarray]:
        roots, vectors = _decompose_scaled(inverse, logs.clip(-200, 20))
        kept = int((roots[:factors] < 1).sum())
        rest, w = roots[kept:], vectors[:, kept:]
        value, gradient = (np.log(rest) + 1 / rest - 1).sum(), w**2 @ (1 - 1 / rest)
        curvature = np.diag((w**2).sum(1) - gradient)
        for root, vector in zip(roots[:kept], vectors.T, strict=False):
            weights = (rest + root - 2) / np.maximum(rest - root, 1e-12)
            curvature += (w * weights) @ w.T * np.outer(vector, vector)
        return -n / 2 * value, -n / 2 * gradient @ basis, n / 2 * basis.T @ curvature @ basis

    return FlatObjective(compute_derivatives, labels, np.ones(len(inverse), bool))


def _decompose_scaled(inverse: np.ndarray, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sds = np.exp(logs / 2)
    return np.linalg.eigh(inverse * np.outer(sds, sds))


def _compute_correlation(moments: Moments) -> np.ndarray:
    scales = np.sqrt(moments.covariance.diagonal())
    return moments.covariance / np.outer(scales, scales)
