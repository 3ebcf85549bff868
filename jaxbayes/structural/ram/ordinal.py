"""The latent response variables behind ordinal items (Muthén 1984).

An item is in category k when its latent response y* lies between the thresholds k and k + 1. The
scale factor δ is 1 / sd(y*), conditional on the exogenous predictors. In the delta
parameterization δ is a parameter and the residual variance of y* is derived from it; in the theta
parameterization it is the other way around. The same code runs in NumPy and under JAX.
"""

import numpy as np

from jaxbayes.arrays import Numbers, get_namespace
from jaxbayes.structural.ram.moments import ImpliedModel, compute_implied, scatter_values
from jaxbayes.structural.ram.table import Table


def compute_conditional(table: Table, values: Numbers, group: int) -> ImpliedModel:
    """The implied model with every exogenous predictor fixed at zero."""
    return compute_implied(table, values * ~table.is_exogenous_row, group)


def resolve_derived_rows(table: Table, values: Numbers) -> Numbers:
    """`values`, with the derived residual variances or scale factors computed from the rest."""
    for group, index in enumerate(table.ordinal_indices):
        model = compute_conditional(table, values, group)
        variances = model.moments.covariance.diagonal()[index.variables]
        if table.is_delta:
            rows, change = index.variances, values[index.scales] ** -2 - variances
            change = solve_residual_variances(table, model, change)
        else:
            rows, change = index.scales, variances**-0.5 - values[index.scales]
        values = values + scatter_values(change, rows, 0, (len(values), 1))[:, 0]
    return values


def solve_residual_variances(table: Table, model: ImpliedModel, change: Numbers) -> Numbers:
    """The change of the items' residual variances that changes their total variances by `change`.

    The two differ only where one item has an effect on another.
    """
    items = table.ordinal_indices[0].variables
    if not table.has_ordinal_cause:
        return change
    return get_namespace(change).linalg.solve(model.effects[np.ix_(items, items)] ** 2, change)
