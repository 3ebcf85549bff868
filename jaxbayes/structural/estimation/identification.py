"""Whether a table's parameters are identified, and if not, why."""

from collections.abc import Collection, Iterator

import numpy as np

from jaxbayes.errors import NotIdentifiedError, format_names
from jaxbayes.optimize.newton import compute_inverse_root, equilibrate_matrix
from jaxbayes.structural.estimation import derivatives
from jaxbayes.structural.estimation.least_squares import ImpliedStatistics
from jaxbayes.structural.ram.constraints import linearize_constraints
from jaxbayes.structural.ram.moments import compute_implied, compute_rescaling
from jaxbayes.structural.ram.ordinal import resolve_derived_rows
from jaxbayes.structural.ram.table import Row, Table
from jaxbayes.structural.syntax.parser import (
    COVARIANCE,
    INTERCEPT,
    LOADING,
    REGRESSION,
    SCALE,
    THRESHOLD,
)

NULL_EIGENVALUE = 1e-12
"""An eigenvalue of the equilibrated information below this is zero."""
PROJECTION_STEP_COUNT = 5
"""Newton steps onto the equality constraints. One suffices if they are linear."""


def validate_identification(table: Table, known: Collection[int] = ()) -> None:
    """Raise `NotIdentifiedError` if some change of the parameters leaves the moments unchanged.

    The rank of the moments' Jacobian is the same at almost every point (Rothenberg 1971), so one
    random point decides it, whatever the data. The free parameters in `known` count as fixed.
    """
    values, equalities = _project_on_equalities(table, generate_generic_values(table))
    information = _compute_information(table, values) + equalities.T @ equalities
    is_known = np.isin(np.arange(len(information)), list(known))
    information = information + np.diag(is_known * (1 + information.diagonal()))
    null_space = _find_null_space(information)
    if nullity := null_space.shape[1]:
        involved = np.flatnonzero(np.linalg.norm(null_space, axis=1) > 1e-4)
        names = format_names((table.free_names[k] for k in involved), max_count=12)
        causes = " ".join(_describe_causes(table, values, information, involved, nullity))
        raise NotIdentifiedError(
            f"The model is not identified: no data can tell apart values of {names}. Fix or "
            f"equate {nullity} of them. {causes}"
        )


def generate_generic_values(table: Table) -> np.ndarray:
    """Values of order one with no special relation among them."""
    rng, size = np.random.default_rng(0), len(table.variables)
    values = rng.uniform(0.4, 0.9, len(table.rows)) * rng.choice([-1, 1], len(table.rows))
    for k, row in enumerate(table.rows):
        if row.op == COVARIANCE:
            values[k] = 1 + abs(values[k]) if row.is_variance else values[k] / np.sqrt(size)
        elif row.op == SCALE:
            values[k] = abs(values[k])
        if row.value is not None and row.role != "exogenous":
            values[k] = row.value
    tied = table.row_jacobian @ values[table.first_rows]
    return np.where(table.parameter_index < 0, values, tied)


def _project_on_equalities(table: Table, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A nearby point that satisfies the equality constraints, and their Jacobian there."""
    jacobian = np.zeros((0, len(table.first_rows)))
    for _ in range(PROJECTION_STEP_COUNT if table.constraints else 0):
        constraints = linearize_constraints(table, values, table.row_jacobian)
        residuals, jacobian = (np.nan_to_num(x[constraints.is_equality]) for x in constraints[:2])
        values = values - table.row_jacobian @ np.linalg.lstsq(jacobian, residuals)[0]
    return values, jacobian


def _compute_information(table: Table, values: np.ndarray) -> np.ndarray:
    """Δᵀ W Δ for some positive definite W."""
    size, information = len(table.observed), np.zeros((len(table.first_rows),) * 2)
    resolved = resolve_derived_rows(table, values)
    for group, index in enumerate(table.matrix_indices):
        if table.ordinal_indices:
            jacobian = ImpliedStatistics(table, resolved, group).jacobian
            jacobian = np.where(np.abs(jacobian) < 1e-13, 0.0, jacobian)
            information += jacobian.T @ jacobian
            continue
        model, jacobian = compute_implied(table, values, group), table.row_jacobian[index.rows]
        root, _ = compute_inverse_root(model.moments.covariance[:size, :size], 1e-6)
        directions = derivatives.compute_directions(index, model).select(size)
        by_row = derivatives.compute_complete_information(directions, root @ root.T)
        information += jacobian.T @ by_row @ jacobian
    return information


def _find_null_space(information: np.ndarray) -> np.ndarray:
    eigenvalues, vectors = np.linalg.eigh(equilibrate_matrix(information)[0])
    return vectors[:, eigenvalues < NULL_EIGENVALUE]


def _describe_causes(
    table: Table, values: np.ndarray, information: np.ndarray, involved: np.ndarray, nullity: int
) -> Iterator[str]:
    """A sentence for each cause. Scales and means are tested; the rest is read from the rows."""
    rows = [table.rows[k] for k in table.first_rows]
    counts = {name: _count_free_scales(table, values, information, name) for name in table.latent}
    if unscaled := [name for name, count in counts.items() if count]:
        yield (
            f"Nothing sets the scale of {format_names(unscaled)}: a latent variable needs a fixed "
            f"loading or a fixed variance."
        )
    locations = [k for k, row in enumerate(rows) if row.op in (INTERCEPT, THRESHOLD)]
    null_means = _find_null_space(information[np.ix_(locations, locations)])
    if null_means.shape[1]:
        yield _describe_means([rows[locations[k]] for k in np.flatnonzero(_is_used(null_means))])
    if nullity > sum(counts.values()) + null_means.shape[1]:
        causes = list(_describe_covariance_structure(table, [rows[k] for k in involved]))
        yield from causes or ["They outnumber the variances and covariances that depend on them."]


def _is_used(null_space: np.ndarray) -> np.ndarray:
    return np.linalg.norm(null_space, axis=1) > 1e-4


def _count_free_scales(table: Table, values: np.ndarray, information: np.ndarray, name: str) -> int:
    """The number of independent ways to rescale a latent variable without changing the model."""
    group_count, directions = len(table.matrix_indices), []
    for group in range(group_count):
        scales = np.ones((group_count, len(table.variables)))
        scales[group, table.variables[name]] = np.e
        directions.append(values * np.log(compute_rescaling(table, scales)))

    def is_free(direction: np.ndarray) -> bool:
        step = direction[table.first_rows]
        is_flat = step @ information @ step < NULL_EIGENVALUE * step**2 @ information.diagonal()
        return bool(is_flat and np.allclose(table.row_jacobian @ step, direction))

    return sum(map(is_free, directions)) or int(is_free(np.sum(directions, 0)))


def _describe_means(rows: list[Row]) -> str:
    if any(row.op == THRESHOLD for row in rows):
        return (
            "The thresholds of an item absorb any change of its mean: fix the intercepts at 0, or "
            "constrain thresholds to be equal across groups or occasions."
        )
    return (
        "There are more free intercepts than observed means for them to determine: fix the latent "
        "intercepts at 0, or those of the indicators, as growth=True does."
    )


def _describe_covariance_structure(table: Table, rows: list[Row]) -> Iterator[str]:
    involved = {name for row in rows if row.op != INTERCEPT for name in (row.left, row.right)}
    variances = {row.left for row in rows if row.is_variance}
    for name in table.latent:
        indicators = {
            row.right for row in table.rows if row[:2] == (name, LOADING) and row.value != 0
        }
        if name in involved and 0 < len(indicators) < 3 and indicators & variances:
            yield (
                f"{name} has only {len(indicators)} indicator{'s' * (len(indicators) > 1)}: it "
                f"takes three, or two and a link to another variable, or one with a fixed residual "
                f"variance."
            )
    items = {table.observed[k] for index in table.ordinal_indices[:1] for k in index.variables}
    if scaled := items & (variances | {row.left for row in rows if row.op == SCALE}):
        yield (
            f"The scale of the items {format_names(sorted(scaled))} is free, which takes two of "
            f"their thresholds, or their loadings, to be fixed or equal to others."
        )
    paths = {frozenset((row.left, row.right)): row for row in rows if row.op == REGRESSION}
    for row in rows:
        if row.op == COVARIANCE and (path := paths.get(frozenset((row.left, row.right)))):
            yield (
                f"{path.name} and {row.name} explain the same covariance: that takes an "
                f"instrument, a variable that affects {path.right} but not {path.left}."
            )
    if paths and table.max_path_length is None:
        yield "Each variable in a feedback loop needs an instrument that the others lack."
