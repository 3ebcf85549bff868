"""BFGS with differenced Hessians, for an objective whose exact Hessian is expensive.

It only ever certifies a regular maximum. Anything else is left to Newton's method.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxbayes.arrays import get_epsilon
from jaxbayes.optimize.newton import NewtonResult, compute_inverse_root, compute_step_fraction

type GradientFunction = Callable[[np.ndarray], tuple[float, np.ndarray]]

STEP_EXPONENT = 0.3
"""A forward difference spans epsilon to this power, 2e-5, in standard errors. Truncation and a
gradient noise of 1e-10 then both give a relative error of about 1e-5."""
TOLERANCE_EXPONENT = 0.45
"""BFGS ends at a decrement of epsilon to this power, 9e-8. A Newton step follows."""
MAX_ITERATION_COUNT, MAX_BACKTRACK_COUNT, MAX_REFINEMENT_COUNT = 200, 30, 4
MIN_REFRESH_INTERVAL = 12
"""The Hessian is differenced again after this many iterations, or one for each coordinate."""
MAX_AXIS_INFLATION = 100
"""With a larger variance inflation factor, differences are taken in whitened directions."""
MIN_CONTRACTION = 1000
"""Near a regular maximum a Newton step divides the decrement by far more than this. Towards a
supremum that is not attained, it divides it by e or e²."""


class _Point(NamedTuple):
    position: np.ndarray
    value: float
    gradient: np.ndarray

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.value + self.gradient.sum()))


def run_quasi_newton(
    evaluate: GradientFunction, start: np.ndarray, is_constrained: np.ndarray
) -> NewtonResult:
    """Maximize from values and gradients. Unless `is_regular`, only the position is meaningful."""
    with np.errstate(all="ignore"):
        point = _Point(start, *evaluate(start))
        if not point.is_finite:
            return NewtonResult.from_start(start, len(start))
        point, information = _run_bfgs(evaluate, point, is_constrained)
        return _refine_maximum(evaluate, point, information, is_constrained)


def _run_bfgs(
    evaluate: GradientFunction, point: _Point, is_constrained: np.ndarray
) -> tuple[_Point, np.ndarray]:
    interval, age = max(MIN_REFRESH_INTERVAL, len(point.position)), 0

    def refresh(point: _Point) -> np.ndarray:
        directions = np.diag(np.maximum(abs(point.position), 1))
        root = _invert(_difference_gradient(evaluate, point, directions))[0]
        return root @ root.T

    covariance = refresh(point)
    for _ in range(MAX_ITERATION_COUNT):
        step = covariance @ point.gradient
        if not step @ point.gradient > get_epsilon() ** TOLERANCE_EXPONENT:
            break
        if (trial := _search_line(evaluate, point, step, is_constrained)) is None:
            if age == 0:
                break
            covariance, age = refresh(point), 0
            continue
        step, change = trial.position - point.position, point.gradient - trial.gradient
        point, age, curvature = trial, age + 1, step @ change
        is_near = point.gradient @ covariance @ point.gradient < 1e-2
        if curvature <= 0 or (age >= interval and not is_near):
            covariance, age = refresh(point), 0
        else:
            projection = np.eye(len(step), dtype=step.dtype) - np.outer(step, change) / curvature
            covariance = projection @ covariance @ projection.T + np.outer(step, step) / curvature
    root = _invert(covariance)[0]
    return point, root @ root.T


def _refine_maximum(
    evaluate: GradientFunction, point: _Point, information: np.ndarray, is_constrained: np.ndarray
) -> NewtonResult:
    """Newton steps with differenced Hessians, until one contracts as at a regular maximum."""
    epsilon, root = get_epsilon(), _invert(information)[0]
    result = NewtonResult.from_start(point.position, len(root))
    for _ in range(MAX_REFINEMENT_COUNT):
        is_whitened, old_root, old = _is_collinear(information, root), root, information
        directions = root if is_whitened else np.diag(old.diagonal() ** -0.5)
        if not np.isfinite(directions).all():
            break
        information = _difference_gradient(evaluate, point, directions)
        root, is_definite = _invert(information)
        step = root @ (point.gradient @ root)
        if not is_definite or compute_step_fraction(step, point.position, is_constrained) < 1:
            break
        trial = _Point(point.position + step, *evaluate(point.position + step))
        if not (trial.is_finite and trial.value > point.value - _get_rounding_error(point)):
            break
        before, after = step @ point.gradient, np.sum((trial.gradient @ root) ** 2)
        if _is_collinear(information, root):  # Along a ridge, the least curvature is not stable.
            ratios = np.linalg.eigvalsh(old_root.T @ information @ old_root)
            is_stable = is_whitened and (abs(ratios - 1) < 0.01).all()
        else:
            is_stable = (abs(np.log(information.diagonal() / old.diagonal())) < 2).all()
        has_contracted, point = after < max(before / MIN_CONTRACTION, epsilon), trial
        result = NewtonResult(
            *(point.position, point.value, point.gradient, information, root, after),
            is_definite=np.True_,
            is_curvature_stable=np.bool(is_stable),
            length=1.0,
            evaluation_count=0,
            is_done=np.bool(has_contracted),
        )
        if result.is_regular:
            break
    return result._replace(position=point.position, value=point.value)


def _search_line(
    evaluate: GradientFunction, point: _Point, step: np.ndarray, is_constrained: np.ndarray
) -> _Point | None:
    """Backtrack to the Armijo condition, by quadratic interpolation."""
    length = compute_step_fraction(step, point.position, is_constrained)
    for _ in range(MAX_BACKTRACK_COUNT):
        position, expected = point.position + length * step, length * (step @ point.gradient)
        trial = _Point(position, *evaluate(position))
        gain = trial.value - point.value if trial.is_finite else -np.inf
        if gain >= 1e-4 * expected - _get_rounding_error(point):
            return trial
        length *= np.clip(0.5 / (1 - gain / expected), 0.1, 0.5).astype(step.dtype)
    return None


def _difference_gradient(
    evaluate: GradientFunction, point: _Point, directions: np.ndarray
) -> np.ndarray:
    """The negative Hessian, from a forward difference along each column of `directions`."""
    positions = point.position + get_epsilon() ** STEP_EXPONENT * directions.T
    changes = np.array([point.gradient - evaluate(x)[1] for x in positions])
    steps = positions - point.position
    try:
        information = np.linalg.solve(steps, changes)
    except np.linalg.LinAlgError:  # A step is below the resolution of the position.
        return np.full_like(changes, np.nan)
    return (information + information.T) / 2


def _invert(matrix: np.ndarray) -> tuple[np.ndarray, bool]:
    if not np.isfinite(matrix).all():
        return np.full_like(matrix, np.nan), False
    root, is_definite = compute_inverse_root(matrix, floor=get_epsilon() ** 0.5)
    return np.asarray(root), bool(is_definite)


def _is_collinear(information: np.ndarray, root: np.ndarray) -> bool:
    return bool(((root**2).sum(1) * information.diagonal() > MAX_AXIS_INFLATION).any())


def _get_rounding_error(point: _Point) -> float:
    """It allows for the tolerance of an inner search."""
    return get_epsilon() ** 0.5 + 1000 * get_epsilon() * abs(point.value)
