"""optax's L-BFGS as an iterator on the host, for an objective that is not one compiled function."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxbayes._jaxpr.compilation import jit_for_device
from jaxbayes.arrays import get_epsilon, get_real_dtype

SUFFICIENT_INCREASE, CURVATURE_FRACTION = 1e-4, 0.9
"""c₁ and c₂ of the Wolfe conditions (Nocedal and Wright 2006, section 3.1)."""
STEP_RATIO = 4.0
MAX_LINE_SEARCH_STEPS = 30
"""With `STEP_RATIO`, this spans step sizes from 1e-18 to 1e18."""
MIN_HISTORY_SIZE, MAX_HISTORY_SIZE, HISTORY_ELEMENTS = 5, 40, 2**17
"""A long history resolves more correlations. It is used while it fits in a CPU's cache."""

type Evaluate = Callable[[np.ndarray], tuple[float, np.ndarray]]


class Iterate(NamedTuple):
    """A point, its objective, and the increase that the quadratic model predicts from there."""

    point: np.ndarray
    value: float
    predicted_gain: float


def get_history_size(parameter_count: int) -> int:
    return int(np.clip(HISTORY_ELEMENTS // parameter_count, MIN_HISTORY_SIZE, MAX_HISTORY_SIZE))


def iterate_lbfgs(
    evaluate: Evaluate, value: float, gradient: np.ndarray, max_iterations: int
) -> Iterator[Iterate]:
    """Maximize from the origin, until the line search fails or `max_iterations` is reached.

    Args:
        evaluate: The objective and its gradient, in coordinates where the Hessian is about −I.
        value: The objective at the origin.
        gradient: Its gradient there.
        max_iterations: The bound on the accepted steps.
    """
    point, dtype = np.zeros_like(gradient), get_real_dtype()
    yield Iterate(point, value, float(np.vdot(gradient, gradient)) / 2)
    initialize, update = _compile_updates(get_history_size(point.size))
    state = update(-gradient.astype(dtype), initialize(point.astype(dtype)), point.astype(dtype))[1]
    direction = gradient / max(abs(gradient).max(), 1)
    for _ in range(max_iterations):
        if not (accepted := _search_line(evaluate, point, value, gradient, direction)):
            return
        point, value, gradient = accepted
        descent, state = update(-gradient.astype(dtype), state, point.astype(dtype))
        direction = -np.asarray(descent, float)
        yield Iterate(point, value, abs(float(np.vdot(gradient, direction))) / 2)


@functools.cache
def _compile_updates(history_size: int) -> tuple[Callable[..., object], Callable[..., tuple]]:
    import optax

    solver = optax.scale_by_lbfgs(history_size)
    return jit_for_device(solver.init), jit_for_device(solver.update, donate_argnums=1)


def _search_line(
    evaluate: Evaluate, point: np.ndarray, value: float, gradient: np.ndarray, direction: np.ndarray
) -> tuple[np.ndarray, float, np.ndarray] | None:
    """A step that meets the weak Wolfe conditions, by bracketing (Lewis and Overton 2013).

    It does not interpolate, so it allows kinks and infinite values.
    """
    slope, low, high, size, best = np.vdot(gradient, direction), 0.0, math.inf, 1.0, None
    for _ in range(MAX_LINE_SEARCH_STEPS if slope > 0 else 0):
        trial = point + size * direction
        trial_value, trial_gradient = evaluate(trial)
        if trial_value > value + SUFFICIENT_INCREASE * size * slope:
            low, best = size, (trial, trial_value, trial_gradient)
            if np.vdot(trial_gradient, direction) < CURVATURE_FRACTION * slope:
                break
        else:
            high = size
            if size * slope < get_epsilon() * abs(value):  # The increase is lost in rounding.
                break
        size = min(STEP_RATIO * low, (low + high) / 2) if low else high / STEP_RATIO
    return best
