"""Predictors far from zero, such as timestamps, are centered while a model is fitted.

Their slopes would otherwise be collinear with the intercepts, to working precision.
"""

import numpy as np

from jaxbayes.structural.ram.table import Table
from jaxbayes.structural.statistics.samples import Sample

MAX_STANDARDIZED_MEAN = 100  # standard deviations


def center_predictors(table: Table, samples: list[Sample]) -> tuple[list[Sample], np.ndarray]:
    """The samples to fit, and the matrix that takes their free parameters to those of the data."""
    parameter_index, shares = table.parameter_index, table.row_jacobian.sum(0)
    uncentering, shifted = np.eye(len(shares)), []
    # DWLS is not invariant to the origin, and a constraint may involve an intercept.
    if table.ordinal_indices or table.is_constrained:
        return samples, uncentering
    for (paths, _, intercepts), sample in zip(table.matrix_indices, samples, strict=True):
        mean, covariance = sample.moments
        own = zip(intercepts.i, parameter_index[intercepts.rows], strict=True)
        absorbing = {i: k for i, k in own if k >= 0 and shares[k] == 1}
        origin = np.zeros_like(mean)
        for j in table.exogenous:
            effects, slopes = paths.i[paths.j == j], parameter_index[paths.rows[paths.j == j]]
            is_far = mean[j] ** 2 > MAX_STANDARDIZED_MEAN**2 * covariance[j, j]
            if is_far and absorbing.keys() >= set(effects) and (slopes >= 0).all():
                origin[j] = mean[j]
                uncentering[[absorbing[i] for i in effects], slopes] -= mean[j]
        shifted.append(sample.shift_origin(origin) if origin.any() else sample)
    return shifted, uncentering
