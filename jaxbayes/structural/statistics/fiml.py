"""The normal likelihood of rows with missing values, and the EM algorithm that maximizes it.

With K = Σ⁻¹, the missing part m of a row of errors e is normal given the rest, with the mean
−K[m, m]⁻¹ K[m, o] e[o] and the covariance K[m, m]⁻¹. So only K[m, m] is inverted.
The same code runs in NumPy and under JAX.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from jaxbayes import special
from jaxbayes.arrays import Numbers, get_namespace, is_traced
from jaxbayes.errors import warn
from jaxbayes.structural.ram.moments import Moments
from jaxbayes.structural.statistics.patterns import Block, Patterns

MAX_EM_ITERATIONS = 5000


class ImputedBlock(NamedTuple):
    """A block of rows, given what is observed in each."""

    block: Block
    errors: Numbers
    """With each missing one at its conditional mean."""
    roots: Numbers
    """For each pattern, R such that Rᵀ R is the conditional covariance of a row."""
    log_det: Numbers
    """Of the conditional covariances of the missing values, summed over the observations."""


class ExpectedStatistics(NamedTuple):
    """The log-likelihood, and the expected sufficient statistics of the complete data.

    By Fisher's identity, the log-likelihood changes by gᵀ dμ + tr(G dΣ) / 2.
    """

    log_likelihood: Numbers
    n: Numbers
    precision: Numbers
    total: Numbers
    """Σ E(y − μ)."""
    squares: Numbers
    """Σ E(y − μ)(y − μ)ᵀ."""
    missing_covariance: Numbers
    """Σ Cov(y), the part of `squares` that is due to the missing values."""
    parts: list[ImputedBlock]

    @property
    def gradient(self) -> Moments:
        """g and G."""
        K = self.precision
        return Moments(K @ self.total, K @ self.squares @ K - self.n * K)


def run_e_step(blocks: Iterable[Block], moments: Moments) -> ExpectedStatistics:
    """The E step. Unless the covariance is positive definite, NumPy raises `LinAlgError`."""
    root, log_det = _compute_inverse_root(moments.covariance)
    precision, size = root.T @ root, len(root)
    parts = [impute_block(b, b.rows - b.ones[:, None] * moments.mean, precision) for b in blocks]
    n, cells, total, products, missing_covariance = 0.0, 0.0, 0.0, 0.0, np.zeros((size, size))
    for (_, ones, _, counts, selectors), errors, roots, _ in parts:
        n, cells = n + counts.sum(), cells + counts @ (size - selectors.sum((1, 2)))
        total, products = total + ones @ errors, products + errors.T @ errors
        if roots.size:
            weighted = counts[:, None, None] * roots
            missing_covariance = missing_covariance + weighted.reshape(-1, size).T @ roots.reshape(
                -1, size
            )
    log_dets = n * log_det - sum(part.log_det for part in parts)
    deviance = cells * math.log(2 * math.pi) + log_dets + (precision * products).sum()
    return ExpectedStatistics(
        -deviance / 2, n, precision, total, products + missing_covariance, missing_covariance, parts
    )


def impute_block(block: Block, errors: Numbers, precision: Numbers) -> ImputedBlock:
    """Regress a block's missing errors, ignoring their values, on those that are observed."""
    selectors, pattern = block.selectors, block.pattern
    if not selectors.size:
        return ImputedBlock(block, errors, selectors, 0.0)
    xp = get_namespace(errors, precision)
    padding = np.eye(selectors.shape[1]) * (1 - selectors.sum(2, keepdims=True))
    root, log_det = _compute_inverse_root(selectors @ precision @ selectors.mT + padding)
    roots, errors = root @ selectors, errors * (1 - selectors.sum(1))[pattern]
    by_row = roots[pattern]
    weights = xp.einsum("rmp,rp->rm", by_row, errors @ precision)
    errors = errors - xp.einsum("rmp,rm->rp", by_row, weights)
    return ImputedBlock(block, errors, roots, -block.counts @ log_det)


def solve_observed(patterns: Patterns, centers: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Σ[o, o]⁻¹ (y − its center)[o] for the observed part o of each row, and zero for the rest."""
    precision, errors = np.linalg.inv(covariance), np.nan_to_num(patterns.rows - centers)
    for which, block in zip(patterns.block_indices, patterns.blocks, strict=True):
        errors[which] = impute_block(block, errors[which], precision).errors
    return errors @ precision


def run_em(
    patterns: Patterns, start: Moments, run_m_step: Callable[[Moments], Moments] = lambda same: same
) -> Moments:
    """The EM algorithm, where `run_m_step` fits a model to the moments of complete data."""
    moments, variances = start, start.covariance.diagonal()
    tolerance = 1e-9 * np.sqrt(np.outer(variances, variances))
    for _ in range(MAX_EM_ITERATIONS):
        statistics, (mean, before) = run_e_step(patterns.blocks, moments), moments
        shift, squares = (
            statistics.total / statistics.n,
            (statistics.squares + statistics.squares.T) / (2 * statistics.n),
        )
        moments = run_m_step(Moments(mean + shift, squares - np.outer(shift, shift)))
        if (np.abs(moments.covariance - before) < tolerance).all():
            return moments
    warn(
        f"The moments did not converge in {MAX_EM_ITERATIONS} EM steps, as too many values are "
        f"missing. The chi-square and the fit indices are approximate."
    )
    return moments


def _compute_inverse_root(matrix: Numbers) -> tuple[Numbers, Numbers]:
    """L⁻¹ and log det A, for A = L Lᵀ."""
    if is_traced(matrix):
        factor = special.cholesky(matrix)
        return special.invert_lower(factor), 2 * special.log_det_factor(factor)
    factor = np.linalg.cholesky(matrix)
    return np.linalg.inv(factor), 2 * np.log(factor.diagonal(0, -2, -1)).sum(-1)
