"""The priors of a table with ordinal items.

In the delta parameterization a residual variance is what the other parameters leave, and must be
positive. That boundary would cause divergent transitions. So the priors are placed on the theta
parameterization, which has no boundary, and each draw is rescaled. That is impossible if it would
change a fixed value, an equality or a user's prior: the priors are then truncated at the boundary.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxbayes import supports
from jaxbayes.arrays import Numbers, get_namespace
from jaxbayes.structural.bayes.parameters import Assemble
from jaxbayes.structural.bayes.priors import TableParameters, read_user_priors
from jaxbayes.structural.estimation.identification import generate_generic_values
from jaxbayes.structural.ram.moments import compute_rescaling, scatter_values
from jaxbayes.structural.ram.ordinal import resolve_derived_rows
from jaxbayes.structural.ram.table import DERIVED_PLACEHOLDER, Table
from jaxbayes.structural.statistics.samples import Sample
from jaxbayes.structural.syntax.parser import LOADING


class OrdinalParameters(TableParameters):
    """`TableParameters` whose `assemble` gives the resolved rows of a table with ordinal items."""

    def __init__(
        self, table: Table, samples: list[Sample], user_priors: Mapping[Any, Any] | None
    ) -> None:
        prior_table, sources = table, None
        if table.is_delta:
            prior_table, sources = _convert_to_theta(table), _find_scale_sources(table)
            if not _is_rescalable(table, prior_table, sources, user_priors):
                prior_table, sources = table, None
        super().__init__(prior_table, samples, user_priors)
        self.assemble = partial(_assemble, self.assemble, table, prior_table, sources)
        self.table, self.reported_names = table, table.list_estimated_names()
        if prior_table.is_delta:
            for group, (_, (rows, i, j), _) in enumerate(table.matrix_indices):
                is_used = (i == j) & [table.rows[k].value != 0 for k in rows]
                self.unconstrained_blocks.append((group, i[is_used].tolist()))


def _convert_to_theta(table: Table) -> Table:
    """Each residual variance is fixed or free, as its scale factor was."""
    rows = list(table.rows)
    for items in table.ordinal_indices:
        for variance, scale in zip(items.variances, items.scales, strict=True):
            value = None if rows[scale].value is None else 1.0
            rows[variance] = rows[variance]._replace(value=value, role="parameter")
            rows[scale] = rows[scale]._replace(value=DERIVED_PLACEHOLDER, role="derived")
    return replace(table, rows=tuple(rows))


def _find_scale_sources(table: Table) -> np.ndarray:
    """For each group and variable, the fixed scale factor that sets its scale, or −1.

    An item with a free scale factor follows the first group, and a factor follows its marker.
    """
    sources = np.full((len(table.matrix_indices), len(table.variables)), -1)
    for group, items in enumerate(table.ordinal_indices):
        is_fixed = table.parameter_index[items.scales] < 0
        sources[group, items.variables] = np.where(
            is_fixed, items.scales, sources[0, items.variables]
        )
    markers = [(x.group, *table.get_cell(x)) for x in table.rows if x.op == LOADING and x.value]
    for group, indicator, factor in markers * len(table.latent):
        sources[group, factor] = sources[group, indicator]
    return sources


def _compute_delta_factors(table: Table, sources: np.ndarray, values: Numbers) -> Numbers:
    """The factor that takes each resolved row from the theta to the delta parameterization."""
    targets = np.array([row.value or 1.0 for row in table.rows])
    scales = get_namespace(values).where(sources < 0, 1.0, values[sources] / targets[sources])
    factors = compute_rescaling(table, scales)
    for scale, items in zip(scales, table.ordinal_indices, strict=True):
        change = 1 / scale[items.variables] - 1
        factors = factors + scatter_values(change, items.scales, 0, (len(values), 1))[:, 0]
    return factors


def _is_rescalable(
    table: Table, theta_table: Table, sources: np.ndarray, user_priors: Mapping[Any, Any] | None
) -> bool:
    """Whether a generic point satisfies every restriction of `table` after it is rescaled."""
    values = resolve_derived_rows(theta_table, generate_generic_values(theta_table))
    factors = _compute_delta_factors(table, sources, values)
    rescaled = values * factors
    expected = [row.value or 0.0 for row in table.rows] + table.row_jacobian @ rescaled[
        table.first_rows
    ]
    is_parameter = np.array([row.role == "parameter" for row in table.rows])
    scalars, matrices = read_user_priors(table, user_priors)
    unchanged = [*table.first_rows[list(scalars)], *(k for k, _, limit in table.bounds if limit)]
    return (
        np.allclose(rescaled[is_parameter], expected[is_parameter])
        and np.allclose(factors[unchanged], 1)
        and all(isinstance(prior.support, supports.Correlation) for prior in matrices.values())
    )


def _assemble(
    assemble_rows: Assemble,
    table: Table,
    prior_table: Table,
    sources: np.ndarray | None,
    raw: Numbers,
    constants: Mapping[str, Numbers],
) -> Numbers:
    def convert(values: Numbers) -> Numbers:
        values = resolve_derived_rows(prior_table, values)
        return (
            values if sources is None else values * _compute_delta_factors(table, sources, values)
        )

    values = assemble_rows(raw, constants)
    return convert(values) if values.ndim == 1 else np.apply_along_axis(convert, -1, values)
