"""The log gamma function of positive numbers, and differences of it that do not cancel.

All rest on Stirling's series, log Γ(y) = (y − ½) log y − y + ½ log 2π + S(y), which is exact to
rounding from y = 8 up. Smaller arguments are first raised by Γ(x + 1) = x Γ(x).
"""

import math
from collections.abc import Sequence

from jaxbayes.arrays import Numbers, get_namespace
from jaxbayes.special.derivatives import with_slopes
from jaxbayes.special.elementary import log, log1pmx, polynomial, where

SHIFT = 8
HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
# x (x + 1) ... (x + 7) is the product of x (x + 7) + c over these c.
_PAIRS = (0, 6, 10, 12)
_BERNOULLI = {14: 7 / 6, 12: -691 / 2730, 10: 5 / 66, 8: -1 / 30, 6: 1 / 42, 4: -1 / 30, 2: 1 / 6}
# S(y) is 1/y times the first of these polynomials in 1/y², and S′(y) is the second.
_SERIES = [b / (n * (n - 1)) for n, b in _BERNOULLI.items()]
_SERIES_SLOPE = [-b / n for n, b in _BERNOULLI.items()] + [0.0]


def digamma(x: Numbers) -> Numbers:
    """ψ(x), the derivative of log Γ(x)."""
    is_small, small, y = _raise(x)
    u, inverse = small * (small + 7), 1 / y
    steps = (2 * small + 7) * (1 / u + 1 / (u + 6) + (2 * u + 22) / ((u + 10) * (u + 12)))
    series = polynomial(inverse * inverse, _SERIES_SLOPE)
    return log(y) - 0.5 * inverse + series - where(is_small, steps, 0.0)


@with_slopes(digamma)
def log_gamma(x: Numbers) -> Numbers:
    """log Γ(x). It is quicker than XLA's, which also serves negative numbers."""
    is_small, small, y = _raise(x)
    u, inverse = small * (small + 7), 1 / y
    product = where(is_small, u * (u + 6) * (u + 10) * (u + 12), 1.0)
    series = inverse * polynomial(inverse * inverse, _SERIES)
    value = (y - 0.5) * (log(y) - 1) + (HALF_LOG_2PI - 0.5) + series - log(product)
    return where((x == 1) | (x == 2), 0.0, value)


def digamma_gap(x: Numbers, step: Numbers) -> Numbers:
    """ψ(x + step) − ψ(x) − log(1 + step/x), which is about step / (2x²) for large x."""
    xp = get_namespace(x, step)
    is_small, small, y = _raise(x)
    p, q = 1 / (y + step), 1 / y
    _, slope = _divided_difference(p * p, q * q, _SERIES_SLOPE)
    gap = step * p * q * (0.5 - (p + q) * slope)
    steps = sum(step / ((small + i) * (small + i + step)) for i in range(SHIFT))
    return gap + where(is_small, steps + xp.log1p(step * q) - xp.log1p(step / small), 0.0)


def digamma_difference(x: Numbers, step: Numbers) -> Numbers:
    """ψ(x + step) − ψ(x)."""
    return digamma_gap(x, step) + get_namespace(x, step).log1p(step / x)


@with_slopes(digamma_difference, lambda x, step: digamma(x + step))
def log_rising(x: Numbers, step: Numbers) -> Numbers:
    """log Γ(x + step) − log Γ(x), however large x and however small the step."""
    xp = get_namespace(x, step)
    is_small, small, y = _raise(x)
    p, q = 1 / (y + step), 1 / y
    series, slope = _divided_difference(p * p, q * q, _SERIES)
    series_change = -step * p * q * (series + q * (p + q) * slope)
    raised = (y - 0.5) * xp.log1p(step * q) + step * (xp.log(y + step) - 1) + series_change
    u, growth = small * (small + 7), step * (2 * small + step + 7)
    return raised - where(is_small, sum(xp.log1p(growth / (u + c)) for c in _PAIRS), 0.0)


@with_slopes(
    lambda x, step: digamma_gap(x, step) + log1pmx(step / x, 1 + step / x),
    lambda x, step: digamma(x + step) - log(x),
)
def log_rising_excess(x: Numbers, step: Numbers) -> Numbers:
    """log Γ(x + step) − log Γ(x) − step · log x, which vanishes as x grows."""
    return log_rising(x, step) - step * log(x)


@with_slopes(lambda a, b: -digamma_difference(a, b), lambda a, b: -digamma_difference(b, a))
def log_beta(a: Numbers, b: Numbers) -> Numbers:
    """log B(a, b) = log Γ(a) + log Γ(b) − log Γ(a + b)."""
    xp = get_namespace(a, b)
    less, more = xp.minimum(a, b), xp.maximum(a, b)
    return log_gamma(less) - log_rising(more, less)


@with_slopes(digamma_difference, lambda r, k: digamma(r + k) - digamma(k + 1))
def log_multichoose(r: Numbers, k: Numbers) -> Numbers:
    """log of Γ(r + k) / (Γ(r) k!), the number of ways to draw k of r things with replacement."""
    return where((k == 0) | (r == 1), 0.0, -log_beta(r, k + 1) - log(r + k))


def _raise(x: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """Which arguments are too small for the series, those alone (else 1), and all once raised."""
    is_small = x < SHIFT
    return is_small, where(is_small, x, 1.0), where(is_small, x + SHIFT, x)


def _divided_difference(
    p: Numbers, q: Numbers, coefficients: Sequence[float]
) -> tuple[Numbers, Numbers]:
    """A polynomial f(p), and (f(p) − f(q)) / (p − q) without the subtraction."""
    slope = coefficients[0]
    value = slope * p + coefficients[1]
    for coefficient in coefficients[2:]:
        value, slope = value * p + coefficient, slope * q + value
    return value, slope
