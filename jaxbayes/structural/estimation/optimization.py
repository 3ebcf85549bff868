"""The maximization of a parameter table's objective function."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxbayes import special
from jaxbayes.errors import InputError
from jaxbayes.optimize import FlatObjective, OptimizationResult, maximize_with_restarts
from jaxbayes.structural.estimation.constrained import maximize_constrained
from jaxbayes.structural.estimation.least_squares import LeastSquaresPoint
from jaxbayes.structural.estimation.likelihood import LikelihoodPoint
from jaxbayes.structural.estimation.point import Point
from jaxbayes.structural.ram.moments import compute_rescaling
from jaxbayes.structural.ram.table import Table
from jaxbayes.structural.statistics.samples import Sample
from jaxbayes.structural.syntax.parser import LOADING

NEWTON_GAIN_THRESHOLD = 0.02
"""Newton's method replaces Fisher scoring once the predicted gain for each row is below this."""
MAX_NEWTON_EVALUATIONS = 60
MAX_GAUSS_NEWTON_EVALUATIONS = 300
"""Gauss-Newton converges linearly, and slowly if the model fits poorly."""


def build_point(
    table: Table, samples: list[Sample], values: np.ndarray, rotation_df: int = 0
) -> Point:
    """DWLS if the table has ordinal items, and otherwise the normal likelihood."""
    point_type = LeastSquaresPoint if table.ordinal_indices else LikelihoodPoint
    return point_type(table, samples, values, rotation_df)


def maximize_objective(
    table: Table, samples: list[Sample], fixed: np.ndarray, start: np.ndarray
) -> OptimizationResult:
    """Estimate the free parameters. As in lavaan, variances may become negative."""

    def build_at(theta: np.ndarray) -> Point:
        return build_point(table, samples, fixed + table.row_jacobian @ theta)

    objective = _build_objective(table, samples, fixed)
    limit = MAX_GAUSS_NEWTON_EVALUATIONS if table.ordinal_indices else MAX_NEWTON_EVALUATIONS
    for theta in _generate_fallback_starts(table, start):
        if table.is_constrained or not len(theta):
            if not is_admissible(table, samples, fixed + table.row_jacobian @ theta):
                continue
            if table.is_constrained:
                return maximize_constrained(build_at, theta)
            return OptimizationResult(theta, build_at(theta).objective, np.zeros((0, 0)))
        result = objective.run_newton(theta, np.eye(len(theta)), max_evaluations=limit)
        if result.is_regular:
            return OptimizationResult(result.position, float(result.value), result.root)
        if result.value > -np.inf:
            reflected = _cross_marker_signs(table, samples, fixed + table.row_jacobian @ theta)
            restart = max(result.position, reflected, key=objective.compute_value)
            optimum = maximize_with_restarts(objective, restart)
            assert optimum is not None, "the first point has a finite value"
            return optimum.require_maximum()
    raise InputError(
        "The model implies a covariance matrix that is not positive definite at every start that "
        "was tried. Check the values that it fixes, above all variances fixed at zero."
    )


def is_admissible(table: Table, samples: list[Sample], values: np.ndarray) -> bool:
    """Whether the objective is finite at `values`."""
    try:
        return bool(np.isfinite(build_point(table, samples, values).objective))
    except np.linalg.LinAlgError:
        return False


def _build_objective(
    table: Table, samples: list[Sample], fixed: np.ndarray, damping: float = 0.0
) -> FlatObjective:
    """Its curvature is the expected information, and near a likelihood's maximum the observed."""
    n = sum(sample.n for sample in samples)

    def compute_derivatives(
        theta: np.ndarray, basis: np.ndarray
    ) -> tuple[np.float64, np.ndarray, np.ndarray]:
        try:
            point = build_point(table, samples, fixed + table.row_jacobian @ theta)
            value, score = np.float64(point.objective), point.score
        except np.linalg.LinAlgError:
            return np.float64(-np.inf), basis[0] * np.nan, basis.T @ basis * np.nan
        information = point.get_information("pooled")
        gain = score @ (score / information.diagonal().clip(min=1e-300))
        if gain < NEWTON_GAIN_THRESHOLD * n and not damping and not table.ordinal_indices:
            observed = point.get_information("observed")
            # At a stationary point only the true curvature tells a saddle from a maximum.
            if gain < 1e-8 or np.isfinite(special.cholesky(observed)).all():
                return value, score @ basis, basis.T @ observed @ basis
        # Marquardt's ridge keeps steps short in weakly identified directions.
        ridge = np.diag(information.diagonal()) * (damping + min(gain / n, 1) / 10)
        return value, score @ basis, basis.T @ (information + ridge) @ basis

    name = "DWLS objective" if table.ordinal_indices else "log likelihood"
    is_constrained = np.zeros(len(table.first_rows), bool)
    return FlatObjective(compute_derivatives, table.free_names, is_constrained, name)


def _cross_marker_signs(table: Table, samples: list[Sample], values: np.ndarray) -> np.ndarray:
    """Another starting point, from an optimization in which the markers' loadings are free.

    While it is fixed, a marker cannot change sign against the other indicators unless they pass
    through infinity.
    """
    scaling = [k for k, row in enumerate(table.rows) if row.op == LOADING and row.value]
    factors = [(table.rows[k].group, table.rows[k].left) for k in scaling]
    markers = [k for k, factor in zip(scaling, factors, strict=True) if factors.count(factor) == 1]
    rows = [row._replace(value=None) if k in markers else row for k, row in enumerate(table.rows)]
    relaxed = replace(table, rows=tuple(rows))
    fixed, start = np.where(relaxed.parameter_index < 0, values, 0.0), values[relaxed.first_rows]
    objective = _build_objective(relaxed, samples, fixed, damping=1e-3)
    position = objective.run_newton(start, np.eye(len(start)), max_evaluations=80).position
    optimum = fixed + relaxed.row_jacobian @ position
    scales = np.ones((len(samples), len(table.variables)))
    for k in markers:
        scales[rows[k].group, table.variables[rows[k].left]] = optimum[k] / values[k]
    return (optimum * compute_rescaling(table, scales))[table.first_rows]


def _generate_fallback_starts(table: Table, start: np.ndarray) -> Iterator[np.ndarray]:
    """Larger variances, and smaller other values, make any covariance matrix positive definite."""
    is_variance = np.array([table.rows[k].is_variance for k in table.first_rows], bool)
    for factor in 2.0 ** np.arange(12):
        yield start * np.where(is_variance, factor, 1 / factor)
