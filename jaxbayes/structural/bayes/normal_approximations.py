"""The normal distribution function and its inverse, as polynomials that XLA vectorizes.

On a CPU, `erfc` and `ndtri` in float64 each take several times as long. Both approximations are
Chebyshev interpolants of the standard library's functions, and are accurate to about 1e-10: the
first relatively, in either tail. They have no derivative rules of their own.
"""

import functools
import math
from collections.abc import Callable
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import Chebyshev, chebyshev

DEGREE = 18
MAX_QUANTILE = 37.0
"""Beyond it the tail probability underflows."""


def compute_lower_tail(magnitude: jax.Array) -> jax.Array:
    """Φ(−x) for x ≥ 0, as t exp(P(t) − x² / 2) with t = 3 / (3 + x)."""
    t = 3 / (3 + jnp.minimum(magnitude, MAX_QUANTILE))
    polynomial = _evaluate_interpolant(_compute_tail_exponent, 3 / (3 + MAX_QUANTILE), 1.0, t)
    return t * jnp.exp(polynomial - magnitude**2 / 2)


def compute_tail_quantile(probability: jax.Array) -> jax.Array:
    """The x ≥ 0 with Φ(−x) = p, as r + P(log r) with r = √(−2 log p)."""
    r = jnp.sqrt(-2 * jnp.log(probability))
    bounds = math.log(2 * math.log(2)) / 2, math.log(MAX_QUANTILE)
    return r + _evaluate_interpolant(_compute_quantile_offset, *bounds, jnp.log(r))


def _compute_tail_exponent(t: float) -> float:
    x = 3 / t - 3
    return math.log(math.erfc(x / math.sqrt(2)) / (2 * t)) + x * x / 2


def _compute_quantile_offset(log_r: float) -> float:
    r = math.exp(log_r)
    return -NormalDist().inv_cdf(math.exp(-r * r / 2)) - r


def _evaluate_interpolant(
    function: Callable[[float], float], low: float, high: float, x: jax.Array
) -> jax.Array:
    scaled, total = (2 * x - low - high) / (high - low), jnp.zeros_like(x)
    for coefficient in _interpolate(function, low, high):
        total = total * scaled + coefficient
    return total


@functools.cache
def _interpolate(function: Callable[[float], float], low: float, high: float) -> list[float]:
    """The coefficients of the powers of a variable on [−1, 1], from the highest."""
    series = Chebyshev.interpolate(np.vectorize(function), DEGREE, (low, high))
    return chebyshev.cheb2poly(series.coef)[::-1].tolist()
