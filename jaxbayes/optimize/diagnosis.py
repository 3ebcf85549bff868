"""Classifying the end of a Newton run: a maximum, a boundary, a divergence, or a ridge.

A regular maximum costs nothing here. Otherwise the run continues in coordinates in which the
information is the identity, so that bad scaling is not mistaken for a singularity, and the tests
come in this order: convergence, divergence, rank.
"""

from dataclasses import dataclass, replace

import numpy as np

from jaxbayes.arrays import get_epsilon
from jaxbayes.optimize.flat_objective import FlatObjective
from jaxbayes.optimize.newton import NewtonResult, equilibrate_matrix
from jaxbayes.optimize.result import OptimizationResult, Status


def diagnose_optimum(
    objective: FlatObjective, start: np.ndarray, basis: np.ndarray, newton_result: NewtonResult
) -> OptimizationResult:
    """Finish and classify a Newton run from `start` along the coordinates in `basis`."""
    if newton_result.is_regular:
        return OptimizationResult(
            newton_result.position, float(newton_result.value), basis @ newton_result.root
        )
    with np.errstate(all="ignore"):
        if result := _check_unbounded(objective, start, basis, newton_result):
            return result
        newton_result = objective.run_newton(
            newton_result.position,
            _Eigenbasis.from_position(objective, newton_result.position, basis).curved,
        )
        eigenbasis = _Eigenbasis.from_position(objective, newton_result.position, basis)
        failure = OptimizationResult(
            newton_result.position, float(newton_result.value), basis * np.nan, Status.NOT_CONVERGED
        )
        if not newton_result.decrement < get_epsilon() ** 0.25:
            return _build_unconverged_result(
                objective, failure, "the gradient is not zero, as at a corner or an edge"
            )
        if result := _check_zero_curvature(objective, start, basis, eigenbasis, failure):
            return result
        result = _check_divergence(objective, eigenbasis, failure)
        if result and result.status == Status.NO_MAXIMUM:
            return result
        if not result and eigenbasis.is_saddle:
            return _build_unconverged_result(
                objective, failure, "it is at a saddle point or a minimum"
            )
        result = result or replace(failure, root=eigenbasis.curved, status=Status.CONVERGED)
        return _check_rank(objective, eigenbasis, result) or result


@dataclass(frozen=True)
class _Eigenbasis:
    """Directions one standard error long and uncorrelated, and directions with no curvature."""

    curved: np.ndarray
    flat: np.ndarray
    gradient: np.ndarray
    curvature_scale: np.ndarray
    """For each coordinate, the square root of the size of its own curvature."""
    is_saddle: bool

    @staticmethod
    def from_position(
        objective: FlatObjective, position: np.ndarray, basis: np.ndarray
    ) -> "_Eigenbasis":
        # Differentiating again along the eigenvectors finds eigenvalues far below the rounding
        # error of the first Hessian, as a QR factorisation does for least squares.
        _, gradient, information = objective.compute_derivatives(position, basis)
        scaled, scale = equilibrate_matrix(information)
        values, vectors = np.linalg.eigh(np.nan_to_num(scaled))
        initial_basis = (
            (basis * scale) @ vectors / np.sqrt(np.maximum(abs(values), 1000 * get_epsilon()))
        )
        refined, vectors = np.linalg.eigh(
            np.nan_to_num(objective.compute_derivatives(position, initial_basis)[2])
        )
        directions, is_flat = initial_basis @ vectors, abs(refined) < 10 * get_epsilon() ** 0.5
        return _Eigenbasis(
            curved=directions[:, ~is_flat] / np.sqrt(abs(refined[~is_flat])),
            flat=directions[:, is_flat],
            gradient=basis @ gradient,
            curvature_scale=basis @ np.sqrt(abs(information.diagonal())),
            is_saddle=bool((values < -(get_epsilon() ** 0.25)).any()),
        )


def _check_unbounded(
    objective: FlatObjective, start: np.ndarray, basis: np.ndarray, end: NewtonResult
) -> OptimizationResult | None:
    """A run that stopped with a nonzero gradient may be on an unbounded objective."""
    if end.decrement < get_epsilon() ** 0.25:
        return None
    direction = end.position - start
    is_increasing = basis @ end.gradient * direction > 1
    is_diverging = is_increasing & objective.is_constrained & (abs(direction) > 25)
    # On an exact fit a scale decreases to the rounding error of the residuals, where its
    # gradient is noise. A standard error of the mean is then no more than the last digit of it.
    rounding_error = 10 * get_epsilon() * abs(end.position @ basis)
    if not is_diverging.any() and (rounding_error**2 * end.information.diagonal() > 1).any():
        is_diverging = objective.is_constrained & (direction < -5)
    if not is_diverging.any():
        near, far = (objective.compute_value(end.position + t * direction) for t in (1, 1000))
        if not (is_increasing.any() and end.value < near < far):
            return None
        is_diverging = is_increasing
    return OptimizationResult(
        end.position,
        float(end.value),
        basis * np.nan,
        status=Status.NO_MAXIMUM,
        message=Status.NO_MAXIMUM.build_message(
            f"The {objective.name} has no maximum: it grows without bound as "
            f"{objective.format_labels(is_diverging)} goes to an end of its range. A scale does "
            f"this when the model can fit some observations exactly."
        ),
    )


def _check_zero_curvature(
    objective: FlatObjective,
    start: np.ndarray,
    basis: np.ndarray,
    eigenbasis: _Eigenbasis,
    end: OptimizationResult,
) -> OptimizationResult | None:
    """A coordinate with no curvature that still changes the value is at a corner, or diverged."""
    for axis in basis.T[basis.T @ eigenbasis.curvature_scale == 0]:
        direction = axis * max(abs(axis @ end.position), abs(axis @ start), 1)
        decreases = [
            any(
                objective.compute_value(end.position + sign * t * direction) < end.value - 1e-3
                for t in (1, 30)
            )
            for sign in (1, -1)
        ]
        if all(decreases) or axis @ eigenbasis.gradient != 0:
            return _build_unconverged_result(
                objective, end, f"it has no curvature in {objective.format_labels(axis)}"
            )
        if any(decreases):
            boundary_direction = direction if decreases[1] else -direction
            return _build_divergence_result(
                objective, replace(end, root=eigenbasis.curved), boundary_direction, axis[:, None]
            )
    return None


def _check_divergence(
    objective: FlatObjective, eigenbasis: _Eigenbasis, end: OptimizationResult
) -> OptimizationResult | None:
    """Towards a supremum, Newton steps keep their length while the curvature vanishes."""
    continued = objective.run_newton(
        end.position, eigenbasis.curved, max_evaluations=4, tolerance=0.0
    )
    direction = continued.position - end.position
    curvatures, vectors = np.linalg.eigh(continued.information)
    has_vanished = curvatures < 0.5
    if not has_vanished.any():
        return None
    # A probe may round onto a bound that the support excludes, so a nearer one replaces it.
    probes = (objective.compute_value(end.position + t * direction) - end.value for t in (10, 2))
    forward_gain = next((gain for gain in probes if gain > -np.inf), -np.inf)
    backward_gain = objective.compute_value(end.position - 10 * direction) - end.value
    noise = get_epsilon() ** 0.5 + 1000 * get_epsilon() * abs(end.value)
    if forward_gain < -noise or backward_gain > -100 * noise:
        return None
    directions = eigenbasis.curved @ vectors
    root, boundary_root = (
        directions[:, ~has_vanished] / curvatures[~has_vanished] ** 0.5,
        directions[:, has_vanished],
    )
    standardized_step = abs(direction) / np.linalg.norm(directions, axis=1).clip(
        min=np.finfo(direction.dtype).tiny
    )
    diverges = (standardized_step > 1e-4 * standardized_step.max()) & (
        abs(direction) > 1e-3 * abs(end.position)
    )
    boundary_direction = direction * np.where(
        objective.is_constrained, abs(direction) > 0.01, diverges
    )
    if not boundary_direction.any():
        return None
    return _build_divergence_result(
        objective,
        OptimizationResult(continued.position, float(continued.value), root),
        boundary_direction,
        boundary_root,
    )


def _build_divergence_result(
    objective: FlatObjective,
    end: OptimizationResult,
    boundary_direction: np.ndarray,
    boundary_root: np.ndarray,
) -> OptimizationResult:
    if (is_unbounded := (boundary_direction != 0) & ~objective.is_constrained).any():
        return replace(
            end,
            root=end.root * np.nan,
            status=Status.NO_MAXIMUM,
            message=Status.NO_MAXIMUM.build_message(
                f"The {objective.name} has no maximum: it keeps rising as "
                f"{objective.format_labels(is_unbounded)} goes to infinity. In a regression, the "
                f"predictors separate the outcomes, and can be dropped or merged."
            ),
        )
    message = Status.BOUNDARY.build_message(
        f"The {objective.name} is greatest on the boundary of "
        f"{objective.format_labels(boundary_direction)}, "
        f"where standard errors and chi-squared tests do not hold."
    )
    return replace(
        end,
        status=Status.BOUNDARY,
        message=message,
        boundary_direction=boundary_direction,
        boundary_root=boundary_root,
    )


def _check_rank(
    objective: FlatObjective, eigenbasis: _Eigenbasis, maximum: OptimizationResult
) -> OptimizationResult | None:
    """Small curvature is real if it holds nearby, and predicts the decrease of the objective."""
    null = eigenbasis.flat
    if not null.size and maximum.root.size:
        _, lengths, rotation = np.linalg.svd(
            eigenbasis.curvature_scale[:, None] * maximum.root, False
        )
        is_weak = lengths**2 > get_epsilon() ** -0.4
        weak_directions = maximum.root @ rotation[is_weak if is_weak.any() else slice(None)].T
        nearby = maximum.position + get_epsilon() ** 0.25 * weak_directions.sum(1)
        is_curved = (
            abs(objective.compute_derivatives(nearby, weak_directions)[2].diagonal() - 1) < 0.5
        )
        for k in np.flatnonzero(is_curved[: is_weak.sum()]):
            sides = [
                objective.compute_value(maximum.position + sign * weak_directions[:, k])
                for sign in (1, -1)
            ]
            is_curved[k] = min(sides) < maximum.value - 0.1
        for k in np.flatnonzero(~is_curved) if maximum.status == Status.BOUNDARY else ():
            is_curved[k] = _has_curved_profile(objective, maximum, weak_directions[:, k])
        null = weak_directions[:, ~is_curved]
    if not null.size:
        return None
    loadings = (
        abs(null) * np.where(eigenbasis.curvature_scale > 0, eigenbasis.curvature_scale, 1)[:, None]
    )
    names = objective.format_labels((loadings > 1e-3 * loadings.max(0)).any(1))
    return replace(
        maximum,
        root=maximum.root * np.nan,
        status=Status.NOT_IDENTIFIED,
        message=Status.NOT_IDENTIFIED.build_message(
            f"The data do not identify {names}: the {objective.name} is flat in "
            f"{null.shape[1]} direction{'s' * (null.shape[1] > 1)} among them."
        ),
    )


def _has_curved_profile(
    objective: FlatObjective, maximum: OptimizationResult, direction: np.ndarray
) -> bool:
    """Near a singular matrix the profile is curved. Unlike a ridge, it decreases both ways."""
    step, along = get_epsilon() ** 0.25, np.linalg.lstsq(maximum.root, direction)[0]
    others = maximum.root @ np.linalg.svd(along[None])[2][1:].T
    profile = [
        objective.run_newton(maximum.position + t * direction, others).value for t in (step, -step)
    ]
    exceeds_rounding = step**2 > 1000 * get_epsilon() * abs(maximum.value)
    return exceeds_rounding and all(
        0.25 < (maximum.value - value) / step**2 < 1 for value in profile
    )


def _build_unconverged_result(
    objective: FlatObjective, end: OptimizationResult, reason: str
) -> OptimizationResult:
    return replace(
        end,
        message=Status.NOT_CONVERGED.build_message(
            f"The search for the maximum of the {objective.name} did not converge: {reason}."
        ),
    )
