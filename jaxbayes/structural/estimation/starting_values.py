"""Starting values, from a proxy for each latent variable: a weighted sum of observed ones."""

import numpy as np

from jaxbayes.optimize.newton import equilibrate_matrix
from jaxbayes.structural.ram.moments import Moments, compute_implied
from jaxbayes.structural.ram.table import Table
from jaxbayes.structural.statistics.samples import Sample
from jaxbayes.structural.syntax.parser import LOADING, REGRESSION

SHRINKAGE = 0.8
"""Of the estimates from the proxies, which share errors with their indicators."""
PHANTOM_PATH = 0.5
"""The standardized starting value of a path to or from a phantom variable."""


def compute_starting_values(table: Table, fixed: np.ndarray, samples: list[Sample]) -> np.ndarray:
    """Values of the free parameters. Those that the syntax gives are kept."""
    values, moments = fixed.copy(), [get_model_scale_moments(table, x) for x in samples]
    for group, (_, covariance) in enumerate(moments):
        _initialize_covariance_structure(table, values, group, covariance)
    for items in table.ordinal_indices:
        values[items.scales] = 1.0
    values = _average_tied_rows(table, values, fixed)
    for group, (mean, _) in enumerate(moments):
        _initialize_intercepts(table, values, group, mean)
    for items, sample in zip(table.ordinal_indices, samples, strict=False):
        assert sample.ordinal is not None
        thresholds = [x.locations for x in sample.ordinal.margins if x.codes is not None]
        values[np.concatenate(items.thresholds)] = np.concatenate(thresholds) * _get_item_sd(table)
    return _average_tied_rows(table, values, fixed)[table.first_rows]


def get_model_scale_moments(table: Table, sample: Sample) -> Moments:
    """The sample moments, with each item's latent response on about the scale of the model."""
    mean, covariance = sample.moments
    scales = np.ones(len(mean))
    for items in table.ordinal_indices[:1]:
        scales[items.variables] = _get_item_sd(table)
    return Moments(mean * scales, covariance * np.outer(scales, scales))


def _get_item_sd(table: Table) -> float:
    """In the theta parameterization, the unit residual variance is typically half of the total."""
    return 1.0 if table.is_delta else 2**0.5


def _average_tied_rows(table: Table, values: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    """Rows that are one parameter take their average."""
    theta = values @ table.row_jacobian / table.row_jacobian.sum(0)
    for row, parameter in zip(table.rows, table.parameter_index, strict=True):
        if row.start is not None and parameter >= 0:
            theta[parameter] = row.start
    return fixed + table.row_jacobian @ theta


def _initialize_covariance_structure(
    table: Table, values: np.ndarray, group: int, sample: np.ndarray
) -> None:
    paths, covariances, _ = table.matrix_indices[group]
    is_free = table.parameter_index >= 0
    ops = np.array([table.rows[k].op for k in paths.rows], str)
    weights, variances = _initialize_loadings(table, values, group, sample)
    covariance = weights @ sample @ weights.T
    np.fill_diagonal(covariance, np.maximum(covariance.diagonal(), variances))

    regressions = (ops == REGRESSION) & is_free[paths.rows]
    for i in np.unique(paths.i[regressions]):
        rows, _, causes = (part[regressions & (paths.i == i)] for part in paths)
        among = covariance[causes][:, causes]
        among = among + np.diag(among.diagonal()) * (1 / SHRINKAGE - 1)
        values[rows] = _solve_equilibrated(among, covariance[causes, i])
    # Zero would be a saddle point for the paths of a phantom variable, which has no proxy.
    sds, is_phantom = np.sqrt(covariance.diagonal()), ~weights.any(1)
    sds = np.where(sds > 0, sds, 1.0)
    rows, i, j = (
        x[is_free[paths.rows] & (is_phantom[paths.i] | is_phantom[paths.j])] for x in paths
    )
    values[rows] = PHANTOM_PATH * sds[i] / sds[j]

    direct = np.zeros_like(covariance)
    np.add.at(direct, (paths.i, paths.j), values[paths.rows])
    explained = ((direct @ covariance) * direct).sum(1)
    residual = np.maximum(covariance.diagonal() - explained, covariance.diagonal() / 4)
    has_no_cause = ~np.isin(np.arange(len(covariance)), paths.i)
    initial = SHRINKAGE * covariance * np.outer(has_no_cause, has_no_cause)
    np.fill_diagonal(initial, residual)
    rows, i, j = (part[is_free[covariances.rows]] for part in covariances)
    values[rows] = initial[i, j]


def _solve_equilibrated(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """A least squares solution, since a phantom variable may have no variance."""
    scaled, scales = equilibrate_matrix(matrix)
    return scales * np.linalg.lstsq(scaled, scales * vector)[0]


def _initialize_loadings(
    table: Table, values: np.ndarray, group: int, sample: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Set the loadings. Returns the weights of each proxy, and each factor's variance."""
    paths, covariances, _ = table.matrix_indices[group]
    size, is_free = len(table.variables), table.parameter_index >= 0
    weights, variances = np.eye(size, len(sample)), np.zeros(size)
    is_set = (covariances.i == covariances.j) & ~is_free[covariances.rows]
    variances[covariances.i[is_set]] = values[covariances.rows[is_set]]
    is_loading = np.array([table.rows[k].op == LOADING for k in paths.rows], bool)
    pending, is_known = list(range(len(sample), size)), np.arange(size) < len(sample)
    explained = np.zeros((size, size))
    while pending:
        # Factors come before those that they indicate, and a general one before the narrow ones.
        own = {f: is_known[paths.i[is_loading & (paths.j == f)]] for f in pending}
        pending.remove(
            factor := max(pending, key=lambda f: (own[f].sum() / max(len(own[f]), 1), len(own[f])))
        )
        is_own = is_loading & (paths.j == factor) & is_known[paths.i]
        rows, indicators = paths.rows[is_own], paths.i[is_own]
        if not len(rows):
            variances[factor] = variances[factor] if factor in covariances.i[is_set] else 1.0
            continue
        among, proxies = np.ix_(indicators, indicators), weights[indicators]
        loadings, component = _compute_first_component(
            proxies @ sample @ proxies.T - explained[among]
        )
        explained[among] += SHRINKAGE * np.outer(loadings, loadings)
        markers = np.flatnonzero(~is_free[rows] & (values[rows] != 0))
        if len(markers):
            sd = loadings[markers[0]] / values[rows[markers[0]]]
        else:
            sd = np.copysign(np.sqrt(variances[factor]) or 1.0, loadings[0])
        values[rows] = np.where(is_free[rows], loadings / sd, values[rows])
        weights[factor], variances[factor] = sd * component @ proxies, sd**2
        is_known[factor] = True
    return weights, variances


def _compute_first_component(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Loadings on one factor of unit variance, and the weights of the first principal component."""
    scales, count = np.sqrt(covariance.diagonal()), len(covariance)
    roots, vectors = np.linalg.eigh(covariance / np.outer(scales, scales))
    root, vector = roots[-1], vectors[:, -1]
    # This is exact when the correlations are all equal.
    loadings = vector * np.sqrt(max(root - 1, 0) * count / (count - 1)) if count > 1 else vector
    loadings = np.copysign(np.clip(np.abs(loadings), 0.1, 0.95), loadings)
    return loadings * scales, vector / scales / np.sqrt(root)


def _initialize_intercepts(table: Table, values: np.ndarray, group: int, mean: np.ndarray) -> None:
    """The means are linear in the intercepts, so least squares finds those."""
    intercepts = table.matrix_indices[group].intercepts
    rows, i, _ = (part[table.parameter_index[intercepts.rows] >= 0] for part in intercepts)
    if len(rows):
        model = compute_implied(table, values, group)
        residual = mean - model.moments.mean[: len(mean)]
        # Factors take only what the intercepts of the observed variables cannot.
        share = np.where(i < len(mean), 1.0, 1e-3)
        values[rows] += share * np.linalg.lstsq(model.effects[: len(mean), i] * share, residual)[0]
