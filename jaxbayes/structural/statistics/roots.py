"""A bracketed secant method for many scalar equations at once."""

from collections.abc import Callable

import numpy as np

MAX_ITERATIONS = 100
"""Bisection alone would reach the rounding error in about 50."""

type Residuals = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From points and the indices of their equations, the values and approximate derivatives."""


def find_decreasing_roots(
    evaluate: Residuals, start: np.ndarray, low: float, high: float, tolerance: float
) -> np.ndarray:
    """Where each function crosses zero from above, or else the bound that it points to."""
    roots, active = start.copy(), np.arange(len(start))
    lows, highs = np.full(len(start), low), np.full(len(start), high)
    previous = None
    for _ in range(MAX_ITERATIONS):
        x = roots[active]
        values, slopes = evaluate(x, active)
        lows, highs = np.where(values > 0, x, lows), np.where(values < 0, x, highs)
        with np.errstate(all="ignore"):
            slopes = slopes if previous is None else (values - previous[1]) / (x - previous[0])
            trial = x - values / slopes
        is_valid = (slopes < 0) & (trial >= lows) & (trial <= highs)
        roots[active] = np.where(is_valid, trial, (lows + highs) / 2)
        is_active = np.abs(roots[active] - x) > tolerance
        if not is_active.any():
            break
        active, lows, highs = active[is_active], lows[is_active], highs[is_active]
        previous = x[is_active], values[is_active]
    return roots
