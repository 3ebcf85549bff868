"""The standardized solution, with its Jacobian."""

import numpy as np

from jaxbayes.structural.estimation.derivatives import compute_directions
from jaxbayes.structural.ram.moments import compute_implied
from jaxbayes.structural.ram.table import Table


def standardize_rows(
    table: Table, values: np.ndarray, jacobian: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """lavaan's `std.all` for each row and its Jacobian, from the rows and their Jacobian.

    Each row is multiplied by a product of powers of variances. A covariance of two disturbances
    becomes their correlation.
    """
    logs, gradients = np.zeros(len(values)), np.zeros(jacobian.shape)
    units = [table.variables[table.units.get(name, name)] for name in table.variables]
    for group, index in enumerate(table.matrix_indices):
        model, (paths, covariances, intercepts) = compute_implied(table, values, group), index
        u, v, _ = compute_directions(index, model)
        changes = 2 * (u * v) @ jacobian[index.rows]
        is_variance = covariances.i == covariances.j
        own_changes = np.zeros_like(changes)
        own_changes[covariances.i[is_variance]] = jacobian[covariances.rows[is_variance]]
        totals = _compute_log_sd(model.moments.covariance.diagonal(), changes)
        variances = model.disturbances.diagonal()
        residuals = _compute_log_sd(np.abs(variances), own_changes * np.sign(variances)[:, None])
        for output, total, residual in zip((logs, gradients), totals, residuals, strict=True):
            output[paths.rows] = total[paths.j] - total[units][paths.i]
            output[intercepts.rows] = -total[units][intercepts.i]
            output[covariances.rows] = -residual[covariances.i] - residual[covariances.j]
            output[covariances.rows[is_variance]] = -2 * total[units][covariances.i[is_variance]]
            for items in table.ordinal_indices[group : group + 1]:
                for variable, rows in zip(items.variables, items.thresholds, strict=True):
                    output[rows] = -total[variable]
    for items in table.ordinal_indices:  # A standardized scale factor is 1.
        scales = values[items.scales]
        logs[items.scales] = -np.log(scales)
        gradients[items.scales] = -jacobian[items.scales] / scales[:, None]
    factors = np.exp(logs)
    terms = factors[:, None] * jacobian, (factors * values)[:, None] * gradients
    # A constant, such as the unit variance of a factor, must have no error.
    is_zero = np.abs(terms[0] + terms[1]) < 1e-12 * (np.abs(terms[0]) + np.abs(terms[1]))
    return values * factors, np.where(is_zero, 0.0, terms[0] + terms[1])


def _compute_log_sd(variances: np.ndarray, changes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log of each standard deviation and its gradient, or NaN where there is none."""
    variances = np.where(variances > 0, variances, np.nan)
    return np.log(variances) / 2, changes / variances[:, None] / 2
