"""Maximization under equality and inequality constraints, by SciPy's SLSQP.

Each run works in coordinates that whiten the information at its start, so that its tolerances are
in standard errors. Runs are repeated until one no longer moves.
"""

import functools
from collections.abc import Callable

import numpy as np

from jaxbayes.errors import InputError
from jaxbayes.optimize import OptimizationResult, Status
from jaxbayes.optimize.newton import compute_inverse_root
from jaxbayes.structural.estimation.point import ACTIVE_TOLERANCE, Point
from jaxbayes.structural.ram.constraints import RANK_TOLERANCE, format_constraints

MAX_RUN_COUNT, MAX_RUN_ITERATIONS = 20, 50
MAX_DECREMENT = 1e-8
"""The squared distance to the maximum, in standard errors, at which a run has converged."""
INADMISSIBLE_LOSS = 1e12
"""SLSQP's line search needs a finite value where the objective is undefined."""


def maximize_constrained(
    build_point: Callable[[np.ndarray], Point], start: np.ndarray
) -> OptimizationResult:
    """Raises `InputError` if no point is found that satisfies the constraints."""
    position, point = start, build_point(start)
    for _ in range(MAX_RUN_COUNT):
        if is_converged := _is_stationary(point):
            break
        position = _run_slsqp(build_point, position, point)
        # A bound of zero is then met exactly, and not at −1e-17.
        position = np.where(np.abs(position) < 1e-9 * point.scales, 0.0, position)
        point = build_point(position)
    is_violated = ~(point.scaled_constraints.violations < ACTIVE_TOLERANCE)
    if is_violated.any():
        raise InputError(
            f"No estimate was found that satisfies {format_constraints(point.table, is_violated)}. "
            f"Check that the constraints agree with each other and with the fixed values."
        )
    status, message = Status.CONVERGED if is_converged else Status.NOT_CONVERGED, ""
    if is_converged and (is_bound := point.is_active & ~point.constraints.is_equality).any():
        status = Status.BOUNDARY
        message = (
            f"The estimate is on the boundary of {format_constraints(point.table, is_bound)}. "
            f"Standard errors treat that as an equality, and the chi-square test is approximate."
        )
    return OptimizationResult(position, point.objective, np.zeros((0, 0)), status, message)


def _is_stationary(point: Point) -> bool:
    """The Karush-Kuhn-Tucker conditions."""
    constraints, is_active = point.scaled_constraints, point.is_active
    if not (constraints.violations < ACTIVE_TOLERANCE / 100).all():
        return False
    from scipy.optimize import lsq_linear

    # The score must be minus a combination of the gradients, with no negative weight on an
    # inequality.
    root = _compute_whitening(point)
    residual = point.score @ root
    if is_active.any():
        gradients = point.constraints.normalize(root).jacobian[is_active].T
        bounds = np.where(constraints.is_equality[is_active], -np.inf, 0.0), np.inf
        residual = lsq_linear(gradients, -residual, bounds, method="bvls").fun
    return bool(residual @ residual < MAX_DECREMENT)


def _compute_whitening(point: Point) -> np.ndarray:
    """The equalities are added to the information, since they may be what identifies the model."""
    _, jacobian, is_equality = point.scaled_constraints
    gradients = jacobian[is_equality] / point.scales
    return compute_inverse_root(point.get_information("pooled") + gradients.T @ gradients, 1e-8)[0]


def _run_slsqp(
    build_point: Callable[[np.ndarray], Point], start: np.ndarray, origin: Point
) -> np.ndarray:
    from scipy.optimize import minimize

    root, is_equality = _compute_whitening(origin), origin.constraints.is_equality
    lengths = np.linalg.norm(origin.constraints.jacobian @ root, axis=1)
    weights = np.diag(np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0))
    # SLSQP needs independent equalities, so it is given an orthogonal basis of them.
    left, sizes, _ = np.linalg.svd(weights[is_equality] @ origin.constraints.jacobian @ root, False)
    selections = {"eq": left.T[sizes > RANK_TOLERANCE] @ weights[is_equality]}
    selections["ineq"] = weights[~is_equality & (lengths > 0)]

    @functools.lru_cache(maxsize=1)
    def get_point(step: bytes) -> Point:
        return build_point(start + root @ np.frombuffer(step))

    def compute_loss(step: np.ndarray) -> tuple[float, np.ndarray]:
        try:
            point = get_point(step.tobytes())
            if np.isfinite(point.objective):
                return origin.objective - point.objective, -point.score @ root
        except np.linalg.LinAlgError:
            pass
        return INADMISSIBLE_LOSS, np.zeros(len(step))

    constraints = [
        {
            "type": kind,
            "fun": lambda x, rows=rows: rows @ get_point(x.tobytes()).constraints.values,
            "jac": lambda x, rows=rows: rows @ get_point(x.tobytes()).constraints.jacobian @ root,
        }
        for kind, rows in selections.items()
        if len(rows)
    ]
    options = {"maxiter": MAX_RUN_ITERATIONS, "ftol": MAX_DECREMENT / 1000}
    with np.errstate(all="ignore"):
        step = minimize(
            compute_loss,
            np.zeros(len(start)),
            jac=True,
            method="SLSQP",
            constraints=constraints,
            options=options,
        ).x
        return start + root @ step if compute_loss(step)[0] < INADMISSIBLE_LOSS else start
