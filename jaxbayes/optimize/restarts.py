"""Newton's method, restarted from perturbed points if it fails to converge."""

from collections.abc import Callable, Iterator

import numpy as np

from jaxbayes.arrays import get_epsilon
from jaxbayes.optimize.diagnosis import diagnose_optimum
from jaxbayes.optimize.flat_objective import FlatObjective
from jaxbayes.optimize.result import OptimizationResult, Status

type GradientMethod = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""`gradient_method(start, scale)` gives a point nearer the maximum, by gradients alone."""

# With more coordinates than this, one Hessian costs more than a whole run of L-BFGS.
MAX_NEWTON_FIRST_DIMENSION = 500


def maximize_with_restarts(
    objective: FlatObjective,
    start: np.ndarray,
    is_free: np.ndarray | None = None,
    gradient_method: GradientMethod | None = None,
) -> OptimizationResult | None:
    """The best result from a start, or `None` if the objective is not finite there.

    It raises nothing; see `OptimizationResult.require_maximum`.

    Args:
        objective: The objective.
        start: The first point.
        is_free: The coordinates that may move. By default, all.
        gradient_method: A method to run ahead of Newton's, on large problems and on a second try.
    """
    basis = np.eye(len(start), dtype=start.dtype)
    basis = basis if is_free is None else basis[:, is_free]

    def maximize_from(point: np.ndarray) -> OptimizationResult | None:
        newton_result = objective.maximize(point, basis)
        return (
            diagnose_optimum(objective, point, basis, newton_result)
            if newton_result.value > -np.inf
            else None
        )

    is_large = basis.shape[1] > MAX_NEWTON_FIRST_DIMENSION
    best = maximize_from(
        gradient_method(start, basis.sum(1)) if gradient_method and is_large else start
    )
    if best is None or not _needs_restart(best):
        return best
    for point in _generate_restarts(objective, start, basis, best, gradient_method):
        if (other := maximize_from(point)) and _is_preferable(other, best):
            best = other
        if not _needs_restart(best):
            break
    return best


def _generate_restarts(
    objective: FlatObjective,
    start: np.ndarray,
    basis: np.ndarray,
    first: OptimizationResult,
    gradient_method: GradientMethod | None,
) -> Iterator[np.ndarray]:
    """A symmetric start, such as equal components of a mixture, leads to a saddle or a ridge."""

    def compute_scale(position: np.ndarray) -> np.ndarray:
        size = abs(objective.compute_derivatives(position, basis)[2].diagonal())
        return basis @ (size + (size == 0)) ** -0.5

    rng = np.random.default_rng(0)
    for center, size in [(start, 1), (start, 30), (first.position, 1)]:
        shift = size * compute_scale(center) * rng.normal(size=len(start))
        yield (center + np.where(objective.is_constrained, np.tanh(shift), shift)).astype(
            start.dtype
        )
    if gradient_method and first.status == Status.NOT_CONVERGED:
        yield gradient_method(
            start, np.minimum(compute_scale(start), np.where(objective.is_constrained, 1, np.inf))
        )


def _needs_restart(result: OptimizationResult) -> bool:
    return result.status in (Status.NOT_CONVERGED, Status.NOT_IDENTIFIED)


def _is_preferable(new: OptimizationResult, old: OptimizationResult) -> bool:
    if abs(new.value - old.value) > 1e-3:
        return new.value > old.value
    if new.status == Status.BOUNDARY and new.value > old.value + get_epsilon() ** 0.5:
        return True
    return old.status == Status.NOT_CONVERGED and (
        new.status != old.status or new.value > old.value
    )
