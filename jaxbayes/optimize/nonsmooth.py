"""A maximum at a corner, as Laplace errors or a Laplace prior have, by smoothing with continuation.

Each |z| is replaced by √(z² + ε²), and the maximum is followed as ε decreases.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxbayes.arrays import get_epsilon
from jaxbayes.optimize.objective import Objective
from jaxbayes.optimize.restarts import GradientMethod, maximize_with_restarts
from jaxbayes.optimize.result import OptimizationResult, Status
from jaxbayes.optimize.term_classification import find_nonsmooth_terms


def find_local_maximum(
    objective: Objective,
    start: np.ndarray,
    is_free: np.ndarray,
    gradient_method: GradientMethod | None = None,
) -> OptimizationResult | None:
    """`maximize_with_restarts`, for an objective that may have corners."""
    target, has_priors = objective.target, objective.kind != "likelihood"
    corners = target.inspect_trace(find_nonsmooth_terms)
    is_nonsmooth = any(has_priors or name in target.model.likelihood for name in corners)
    result = _maximize_by_smoothing(objective, start, is_free) if is_nonsmooth else None
    return result or maximize_with_restarts(objective.flat, start, is_free, gradient_method)


def _maximize_by_smoothing(
    objective: Objective, start: np.ndarray, is_free: np.ndarray
) -> OptimizationResult | None:
    """`None` if the continuation fails."""
    smooth = maximize_with_restarts(objective.build_smoothed(1.0), start, is_free)
    if not smooth or smooth.status != Status.CONVERGED:
        # Smoothing changes the objective by a bounded amount, so it adds no ridge or divergence.
        return (
            smooth
            if smooth and smooth.status in (Status.NO_MAXIMUM, Status.NOT_IDENTIFIED)
            else None
        )
    basis = np.eye(len(start), dtype=start.dtype)[:, is_free]
    maximum: Any = smooth
    width = 1.0
    for narrower in np.geomspace(0.1, get_epsilon() ** 0.5, 8):
        trial = objective.build_smoothed(narrower).maximize(maximum.position, basis)
        if not (trial.value > -np.inf and trial.decrement < get_epsilon() ** 0.25):
            break  # Rounding error in z now exceeds the smoothing width.
        maximum, width = trial, narrower
    if width > get_epsilon() ** (1 / 3):
        return None
    position = maximum.position
    # Away from every corner, the width makes no difference to the curvature.
    wider = objective.build_smoothed(10 * width).compute_derivatives(
        position, basis @ maximum.root
    )[2]
    if maximum.is_regular and np.allclose(wider, np.eye(len(wider)), atol=0.01):
        return OptimizationResult(position, float(maximum.value), basis @ maximum.root)
    return replace(
        OptimizationResult(position, float(maximum.value), basis * np.nan, Status.CORNER),
        message=Status.CORNER.build_message(
            f"The {objective.flat.name} is greatest at a corner, where it has no curvature "
            f"to give standard errors."
        ),
        smoothed_root=smooth.root,
    )
