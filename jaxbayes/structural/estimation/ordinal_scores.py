"""Factor scores with ordinal items: posterior modes, which are lavaan's `"EBM"`."""

import numpy as np

from jaxbayes.errors import InputError, format_names
from jaxbayes.structural.ram.moments import compute_implied, compute_matrix_root
from jaxbayes.structural.ram.table import Table
from jaxbayes.structural.statistics.margins import INFINITE_LIMIT, get_category_limits
from jaxbayes.structural.statistics.normal import compute_interval_probability, compute_normal_pdf
from jaxbayes.structural.statistics.patterns import group_by_pattern

MAX_ITERATIONS = 200
MODE_TOLERANCE = 1e-9
"""In prior standard deviations."""


def compute_posterior_modes(
    table: Table, values: np.ndarray, group: int, rows: np.ndarray
) -> np.ndarray:
    """The mode of the latent variables given each row, with the items' residuals integrated out."""
    model, items = compute_implied(table, values, group), table.ordinal_indices[group]
    size, item_variables = len(table.observed), items.variables
    residuals = model.disturbances[item_variables]
    variances = values[items.variances]
    is_dependent = (np.count_nonzero(residuals, 1) > 1) | model.paths[:, item_variables].any(0)
    if (is_invalid := is_dependent | (variances <= 0)).any():
        raise InputError(
            f"Scores need items with a positive residual variance that predict nothing and have no "
            f"residual covariance, unlike "
            f"{format_names(table.observed[k] for k in item_variables[is_invalid])}."
        )
    mean, covariance = model.moments.mean, model.moments.covariance.copy()
    covariance[item_variables, item_variables] -= variances
    limits = np.empty((2, len(rows), len(item_variables)))
    for k, (codes, thresholds) in enumerate(
        zip(rows.T[item_variables], items.thresholds, strict=True)
    ):
        limits[:, :, k] = get_category_limits(values[thresholds])[
            :, np.nan_to_num(codes).astype(int)
        ]
        limits[:, np.isnan(codes), k] = [[np.inf], [-np.inf]]
    is_given = ~np.isnan(rows) & ~np.isin(np.arange(size), item_variables)
    targets = np.append(item_variables, np.arange(size, len(mean)))
    scores, count, sds = np.empty((len(rows), len(mean) - size)), len(variances), variances**0.5
    for matching in group_by_pattern(is_given):
        given = np.flatnonzero(is_given[matching[0]])
        cross = covariance[np.ix_(given, targets)]
        slopes = np.linalg.solve(covariance[np.ix_(given, given)], cross)
        centers = mean[targets] + (rows[np.ix_(matching, given)] - mean[given]) @ slopes
        root = compute_matrix_root(covariance[np.ix_(targets, targets)] - cross.T @ slopes)
        root = root[:, -(len(mean) - count - len(given)) :]  # Its rank is no higher.
        z = _find_modes(
            (limits[:, matching] - centers[:, :count]) / sds, root[:count] / sds[:, None]
        )
        scores[matching] = centers[:, count:] + z @ root[count:].T
    return scores


def _find_modes(limits: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """For z ~ N(0, I) and loadings @ z + N(0, I) within `limits`, by Newton's method."""
    z = np.zeros((limits.shape[1], loadings.shape[1]))
    outer = (loadings[:, :, None] * loadings[:, None, :]).reshape(len(loadings), -1)
    for _ in range(MAX_ITERATIONS):
        shifted = (limits - z @ loadings.T).clip(-INFINITE_LIMIT, INFINITE_LIMIT)
        ratios = compute_normal_pdf(shifted) / compute_interval_probability(shifted).clip(
            min=1e-300
        )
        gradient = ratios[1] - ratios[0]
        curvature = (gradient**2 + shifted[0] * ratios[0] - shifted[1] * ratios[1]).clip(0, 1)
        information = (curvature @ outer).reshape(*z.shape, -1) + np.eye(z.shape[1])
        step = np.linalg.solve(information, (gradient @ loadings - z)[:, :, None])[:, :, 0]
        z += step / np.linalg.norm(step, axis=1, keepdims=True).clip(min=1)
        if np.abs(step).max() < MODE_TOLERANCE:
            break
    return z
