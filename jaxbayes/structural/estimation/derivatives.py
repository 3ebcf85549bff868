"""The score and information of a linear model, in closed form.

Every element of A, S and m moves the moments by a term of rank one or two,

    dμ = c u,    dΣ = u vᵀ + v uᵀ,

so each sum over elements of Σ is a product of small matrices, and nothing is compiled. Missing
values take away the variance of the complete data's score given what is observed (Louis 1982).
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxbayes.structural.ram.moments import ImpliedModel
from jaxbayes.structural.ram.table import MatrixIndex
from jaxbayes.structural.statistics.fiml import ExpectedStatistics, ImputedBlock


class Directions(NamedTuple):
    """u and v in columns, and c, for each row of a `MatrixIndex`."""

    u: np.ndarray
    v: np.ndarray
    c: np.ndarray

    def select(self, size: int) -> "Directions":
        """Their effect on the first variables alone."""
        return Directions(self.u[:size], self.v[:size], self.c)


def compute_directions(matrix_index: MatrixIndex, model: ImpliedModel) -> Directions:
    paths, covariances, intercepts = matrix_index
    effects, (mean, covariance) = model.effects, model.moments
    u = effects[:, np.concatenate([paths.i, covariances.i, intercepts.i])]
    v = [covariance[:, paths.j], effects[:, covariances.j] * _get_symmetry_weights(matrix_index)]
    v.append(np.zeros((len(mean), len(intercepts.i))))
    c = [mean[paths.j], np.zeros(len(covariances.i)), np.ones(len(intercepts.i))]
    return Directions(u, np.concatenate(v, 1), np.concatenate(c))


def compute_score(directions: Directions, statistics: ExpectedStatistics) -> np.ndarray:
    """uᵀ G v + c uᵀ g."""
    (u, v, c), (g, G) = directions, statistics.gradient
    return (u * (G @ v)).sum(0) + c * (g @ u)


def generate_row_scores(
    directions: Directions, statistics: ExpectedStatistics
) -> Iterator[np.ndarray]:
    """The score of each row, block by block. The rows must be the raw observations."""
    constant = (directions.u * (statistics.precision @ directions.v)).sum(0)
    for part, (eu, ev), (ru, rv) in _project_blocks(directions, statistics, statistics.parts):
        yield eu * ev + (ru * rv).sum(1)[part.block.pattern] - constant


def compute_moment_scores(
    directions: Directions, statistics: ExpectedStatistics, errors: np.ndarray, fitted: np.ndarray
) -> np.ndarray:
    """Δᵀ W times each row's influence on the sample moments, given its deviations from them.

    The part of the deviations that is `fitted` by the fixed predictors has no influence.
    """
    Ku, Kv = statistics.precision @ directions.u, statistics.precision @ directions.v
    scores = errors @ Ku * (errors @ Kv + directions.c) - fitted @ Ku * (fitted @ Kv + directions.c)
    return scores - scores.mean(0)


def compute_complete_information(directions: Directions, precision: np.ndarray) -> np.ndarray:
    """The expected information of one complete row: tr(K dΣ K dΣ) / 2 + dμᵀ K dμ."""
    uKu, uKv, vKv = _compute_bilinear_forms(directions, precision)
    return uKu * (vKv + np.outer(directions.c, directions.c)) + uKv * uKv.T


def compute_pooled_information(
    directions: Directions, statistics: ExpectedStatistics
) -> np.ndarray:
    """The expected information if each row had the average of the rows' precision matrices."""
    K = statistics.precision
    return statistics.n * compute_complete_information(
        directions, K - K @ statistics.missing_covariance @ K / statistics.n
    )


def compute_expected_information(
    directions: Directions, statistics: ExpectedStatistics
) -> np.ndarray:
    """The pooled information, and the spread of the rows' precisions about their average."""
    total, K = compute_pooled_information(directions, statistics), statistics.precision
    if incomplete := [part for part in statistics.parts if part.roots.size]:
        uDu, uDv, vDv = _compute_bilinear_forms(directions, K @ statistics.missing_covariance @ K)
        total -= (uDu * vDv + uDv * uDv.T) / statistics.n
    for part, _, (ru, rv) in _project_blocks(directions, statistics, incomplete):
        total += _sum_quadratic_variances(part.block.counts, ru, rv)
    return total


def compute_observed_information(
    matrix_index: MatrixIndex,
    model: ImpliedModel,
    directions: Directions,
    statistics: ExpectedStatistics,
) -> np.ndarray:
    """Minus the Hessian of the log-likelihood."""
    (u, v, c), (g, G) = directions, statistics.gradient
    uKu, uKv, vKv = _compute_bilinear_forms(directions, statistics.precision)
    uQu, uQv, vQv = _compute_bilinear_forms(directions, G + statistics.n * statistics.precision / 2)
    half = (
        (uKu * vQv + vKv * uQu) / 2
        + uKv * uQv.T
        - _compute_second_order_term(matrix_index, model, g, G)
    )
    half += c[:, None] * (uKu * (g @ v + statistics.n * c / 2) + uKv * (g @ u))
    total = half + half.T
    # A row's score is quadratic in its missing values. These are the variances of its two terms.
    incomplete = [part for part in statistics.parts if part.roots.size]
    for part, (eu, ev), (ru, rv) in _project_blocks(directions, statistics, incomplete):
        pattern = part.block.pattern
        total -= _sum_outer_products(ru[pattern] * ev[:, None] + rv[pattern] * eu[:, None])
        total -= _sum_quadratic_variances(part.block.counts, ru, rv)
    return total


def _project_blocks(
    directions: Directions, statistics: ExpectedStatistics, parts: list[ImputedBlock]
) -> Iterator[tuple[ImputedBlock, tuple[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]]:
    """Each part with eᵀ K u and eᵀ K v + c for its errors e, and R K u and R K v for its roots."""
    Ku, Kv = statistics.precision @ directions.u, statistics.precision @ directions.v
    for part in parts:
        errors, roots = part.errors, part.roots
        shifts = np.outer(part.block.ones, directions.c)
        yield part, (errors @ Ku, errors @ Kv + shifts), (roots @ Ku, roots @ Kv)


def _sum_quadratic_variances(counts: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Σ count × Cov((aᵀ z)(bᵀ z)) for a standard normal z, which runs along the second axis."""
    a = a * np.sqrt(counts)[:, None, None]
    total = 2 * _sum_outer_products(a * b)
    for j in range(1, a.shape[1]):
        total += _sum_outer_products(a[:, :j] * b[:, j, None] + b[:, :j] * a[:, j, None])
    return total


def _sum_outer_products(terms: np.ndarray) -> np.ndarray:
    rows = terms.reshape(-1, terms.shape[-1])
    return rows.T @ rows


def _compute_second_order_term(
    matrix_index: MatrixIndex, model: ImpliedModel, g: np.ndarray, G: np.ndarray
) -> np.ndarray:
    """B, where B + Bᵀ = gᵀ d²μ + tr(G d²Σ) / 2. The moments are linear in all but the paths."""
    (_, i, j), (_, a, b), (_, m, _) = matrix_index
    T, (mean, C) = model.effects, model.moments
    observed_effects = T[: len(g)]
    K, h = (observed_effects.T @ G @ observed_effects)[i], (g @ observed_effects)[i, None]
    E = K @ model.disturbances @ T.T + h * mean
    with_paths = E[:, j] * T[j][:, i] + K[:, i] * C[j][:, j] / 2
    with_covariances = (K[:, a] * T[j][:, b] + K[:, b] * T[j][:, a]) * _get_symmetry_weights(
        matrix_index
    )
    path_rows = np.concatenate([with_paths, with_covariances, h * T[j][:, m]], 1)
    return np.concatenate([path_rows, np.zeros((len(a) + len(m), path_rows.shape[1]))])


def _get_symmetry_weights(matrix_index: MatrixIndex) -> np.ndarray:
    """A variance is one element of S, and a covariance is two."""
    return np.where(matrix_index.covariances.i == matrix_index.covariances.j, 0.5, 1.0)


def _compute_bilinear_forms(
    directions: Directions, matrix: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """uᵀ M u, uᵀ M v and vᵀ M v."""
    u, v, _ = directions
    left = u.T @ matrix
    return left @ u, left @ v, v.T @ matrix @ v
