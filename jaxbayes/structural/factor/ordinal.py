"""Exploratory factors of ordinal items, by diagonally weighted least squares."""

from dataclasses import replace

import numpy as np

from jaxbayes.structural.estimation.optimization import build_point, maximize_objective
from jaxbayes.structural.factor.extraction import Extraction, extract_factors
from jaxbayes.structural.factor.orientation import Factors, get_locations
from jaxbayes.structural.factor.rotation import compute_principal_axes, triangulate_loadings
from jaxbayes.structural.ram.moments import Moments
from jaxbayes.structural.ram.table import Table
from jaxbayes.structural.statistics.patterns import Patterns
from jaxbayes.structural.statistics.samples import Sample

MIN_START_EIGENVALUE = 0.05
"""Polychoric correlations need not be positive definite, so the starting values add a ridge."""


def approximate_ordinal_factors(table: Table, sample: Sample) -> Extraction:
    """Maximum likelihood factors of the polychoric correlations, as starting values."""
    mean, covariance = sample.moments
    variances = covariance.diagonal()
    smallest = np.linalg.eigvalsh(covariance / np.sqrt(np.outer(variances, variances)))[0]
    ridge = max(MIN_START_EIGENVALUE - smallest, 0.0)
    moments = Moments(mean, (covariance + ridge * np.diag(variances)) / (1 + ridge))
    normal_sample = Sample(Patterns.from_moments(sample.n, moments), moments)
    return extract_factors(normal_sample, len(table.latent), list(table.observed))


def extract_ordinal_factors(table: Table, sample: Sample) -> Extraction:
    """The DWLS estimate, on its principal axes. A uniqueness may be negative, as in lavaan."""
    start, (size, count) = (
        approximate_ordinal_factors(table, sample),
        (len(table.observed), len(table.latent)),
    )
    sds = np.sqrt(sample.moments.covariance.diagonal())[:, None]
    triangle, order = triangulate_loadings(start.loadings / sds)
    loadings = triangle[np.argsort(order)] * sds
    values = Factors(loadings, start.variances, np.eye(count), get_locations(table, sample)).values
    # Zeros above the diagonal of the pivot rows remove the freedom to rotate.
    zeros = {factor * size + order[k] for factor in range(count) for k in range(factor)}
    rows = [row._replace(value=0.0) if k in zeros else row for k, row in enumerate(table.rows)]
    echelon = replace(table, rows=tuple(rows))
    fixed = echelon.get_fixed_values([sample.moments])
    result = maximize_objective(echelon, [sample], fixed, values[echelon.first_rows])
    values = build_point(echelon, [sample], fixed + echelon.row_jacobian @ result.position).values
    loadings, variances, *_ = Factors.from_values(table, values)
    axes = compute_principal_axes(loadings, variances)
    return Extraction(loadings @ axes, variances, sample.moments.mean, result)
