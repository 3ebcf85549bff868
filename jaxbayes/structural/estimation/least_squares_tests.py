"""The mean- and variance-adjusted tests of WLSMV: of a model, its baseline and a nested model.

U is the residual weight matrix W − W Δ (Δᵀ W Δ)⁻¹ Δᵀ W. The traces of U Γ and (U Γ)² are expanded
so that no product of two matrices of the size of Γ is formed.
"""

import numpy as np

from jaxbayes.structural.estimation.chi_square import ChiSquare
from jaxbayes.structural.estimation.least_squares import LeastSquaresPoint
from jaxbayes.structural.estimation.likelihood_tests import TestPair


def compute_least_squares_tests(
    point: LeastSquaresPoint, parameter_count: int
) -> tuple[TestPair, TestPair | None]:
    """The tests; and if they exist, those that the robust fit indices are based on.

    In the baseline all residual covariances are zero.
    """
    count, pair_count, baseline = 0, 0, 0.0
    sums, baseline_traces = np.zeros((2, 2))
    for n, statistics in zip(point.sizes, point.observed, strict=True):
        (sds, scaled), pairs = statistics.sampling_covariance, statistics.pair_slice
        count, pair_count = count + len(sds), pair_count + len(sds[pairs])
        for output, matrix in ((sums, scaled), (baseline_traces, scaled[pairs, pairs])):
            output += np.trace(matrix), np.einsum("ij,ij", matrix, matrix)
        baseline += (n - 1) * ((statistics.values / sds)[pairs] ** 2).sum()
    inverse = point.get_covariance("expected")
    product = inverse @ point.get_information("moments")
    cross = sum((x.T @ x * inverse).sum() for x in point.correlated_jacobians)
    traces = sums[0] - np.trace(product), sums[1] - 2 * cross + (product * product.T).sum()
    df = count - parameter_count
    tests = (
        ChiSquare.from_traces(-2 * point.objective, df, *traces),
        ChiSquare.from_traces(float(baseline), pair_count, *baseline_traces),
    )
    return tests, _compute_categorical_ml_tests(point, df, pair_count)


def compute_difference_test(
    full: LeastSquaresPoint, restricted: LeastSquaresPoint, statistic: float, df: int
) -> ChiSquare:
    """Satorra's (2000) correction of the difference of two unscaled statistics."""
    parts = []
    for own, other, implied in zip(
        full.observed, restricted.observed, restricted.implied, strict=True
    ):
        indices = {key: k for k, key in enumerate(other.keys)}
        parts.append(implied.jacobian[[indices[key] for key in own.keys]])
    full_basis, restricted_basis = (
        np.diag(x.scales) if x.tangent_basis is None else x.tangent_basis
        for x in (full, restricted)
    )
    jacobian = np.concatenate([implied.jacobian for implied in full.implied]) @ full_basis
    # The directions of the full model's parameters in which the restricted model can move.
    embedding = full_basis @ np.linalg.lstsq(jacobian, np.concatenate(parts) @ restricted_basis)[0]
    reduced = embedding.T @ full.get_information("expected") @ embedding
    inverse = embedding @ np.linalg.pinv(reduced, 1e-11, hermitian=True) @ embedding.T
    product = (full.get_covariance("expected") - inverse) @ full.get_information("moments")
    return ChiSquare.from_traces(statistic, df, np.trace(product), (product * product.T).sum())


def _compute_categorical_ml_tests(
    point: LeastSquaresPoint, df: int, baseline_df: int
) -> TestPair | None:
    """The normal likelihood ratio of the polychoric correlations (Savalei 2021).

    It needs only ordinal variables, positive definite correlations and unrestricted thresholds.
    """
    table, items = point.table, point.table.ordinal_indices
    thresholds = np.concatenate([rows for index in items for rows in index.thresholds])
    parameters = set(table.parameter_index[thresholds].tolist()) - {-1}
    if len(items[0].variables) < len(table.observed) or len(parameters) < len(thresholds):
        return None
    inverse, size = point.get_covariance("expected"), len(point.table.observed)
    statistic, baseline, baseline_trace, total, cross = np.zeros(5)
    meat, information = np.zeros((2, *inverse.shape))
    i, j = np.triu_indices(size, 1)
    for k, (observed, implied) in enumerate(zip(point.observed, point.implied, strict=True)):
        eigenvalues, model = (np.linalg.eigvalsh(x.covariance) for x in (observed, implied))
        if min(eigenvalues[0], model[0]) < 1e-8:
            return None
        K, pairs = np.linalg.inv(implied.covariance), observed.pair_slice
        discrepancy = np.log(model / eigenvalues).sum() + (K * observed.covariance).sum() - size
        statistic += point.sizes[k] * discrepancy
        baseline -= point.sizes[k] * np.log(eigenvalues).sum()
        sds, scaled = observed.sampling_covariance
        sds, scaled = sds[pairs], scaled[pairs, pairs]
        # The normal-theory information of the correlations, in units of their sds.
        normal = K[i][:, i] * K[j][:, j]
        normal += K[i][:, j] * K[j][:, i]
        normal *= np.outer(sds, sds)
        delta = point.weighted_jacobians[k][pairs]
        correlated, weighted = scaled @ delta, normal @ delta
        total += np.einsum("ij,ij", normal, scaled)
        cross += (weighted.T @ correlated * inverse).sum()
        meat += delta.T @ correlated
        information += delta.T @ weighted
        baseline_trace += sds**2 @ scaled.diagonal() * point.sizes.sum() / point.sizes[k]
    trace = total - 2 * cross + (inverse @ meat @ inverse * information).sum()
    return (
        ChiSquare.from_traces(float(statistic), df, trace),
        ChiSquare.from_traces(float(baseline), baseline_df, baseline_trace),
    )
