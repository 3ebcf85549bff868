"""Logarithms and exponentials that survive zeros, infinities and cancellation."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.arrays import (
    Numbers,
    as_real,
    get_epsilon,
    get_max_float,
    get_namespace,
    is_statically_true,
    is_traced,
)
from jaxbayes.special.derivatives import with_slopes

# Within this distance of zero, `log1pmx_series` is exact to rounding.
SERIES_RADIUS = 0.03


def where(condition: Numbers, if_true: Numbers, if_false: Numbers) -> Numbers:
    """`jnp.where`, done while tracing if everything is concrete."""
    return get_namespace(condition, if_true, if_false).where(condition, if_true, if_false)


def polynomial(x: Numbers, coefficients: Sequence[Numbers]) -> Numbers:
    """Horner's rule, with the highest power's coefficient first."""
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def log(x: Numbers) -> Numbers:
    """The logarithm, taken while tracing if `x` is concrete."""
    return get_namespace(x).log(x)


@with_slopes(lambda x: 1 / where(x <= 0, np.inf, x))
def log0(x: Numbers) -> Numbers:
    """log x, continued as −inf with slope zero from zero down, so that 0 · log 0 has a gradient."""
    return log(get_namespace(x).maximum(x, 0.0))


@with_slopes(lambda x: -1 / where(x >= 1, np.inf, 1 - x))
def log1m(x: Numbers) -> Numbers:
    """log(1 − x), continued as −inf with slope zero from one up."""
    xp = get_namespace(x)
    return xp.log1p(-xp.minimum(x, 1.0))


@with_slopes(lambda count, log_x: where(log_x == -np.inf, 0.0, log_x), lambda count, log_x: count)
def times_log(count: Numbers, log_x: Numbers) -> Numbers:
    """count · log x, with 0 · log 0 = 0."""
    return where(count == 0, 0.0, count * log_x)


@with_slopes(
    lambda x, loc, scale: 1 / scale,
    lambda x, loc, scale: -1 / scale,
    lambda x, loc, scale: (_standardise(x, loc, scale), -1 / scale),
)
def _standardise(x: Numbers, loc: Numbers, scale: Numbers) -> Numbers:
    return (x - loc) * (1 / scale)


def standardise(x: Numbers, loc: Numbers, scale: Numbers) -> Numbers:
    """(x − loc) / scale, with one division for a common scale, and no scale² to overflow."""
    if is_traced(scale):
        return _standardise(x, loc, scale)
    shifted = x if np.ndim(loc) == 0 and is_statically_true(loc == 0) else x - loc
    return shifted if np.ndim(scale) == 0 and scale == 1 else shifted * (1 / as_real(scale))


def divide(x: Numbers, y: Numbers) -> Numbers:
    """x / y, with the virtues of `standardise`."""
    return standardise(x, 0.0, y)


@with_slopes(lambda z: z)
def half_square(z: Numbers) -> Numbers:
    """z² / 2."""
    return 0.5 * (z * z)


# The next four functions all go through exp(−|x|), so that the compiler takes it only once.


@with_slopes(lambda x: logistic(x) * logistic_rest(x))
def logistic(x: Numbers) -> Numbers:
    """1 / (1 + e⁻ˣ)."""
    odds = get_namespace(x).exp(-abs(x))
    return where(x > 0, 1.0, odds) * (1 / (1 + odds))


@with_slopes(lambda x: -logistic(x) * logistic_rest(x))
def logistic_rest(x: Numbers) -> Numbers:
    """1 − logistic(x)."""
    odds = get_namespace(x).exp(-abs(x))
    return where(x > 0, odds, 1.0) * (1 / (1 + odds))


@with_slopes(logistic)
def softplus(x: Numbers) -> Numbers:
    """log(1 + eˣ). Its derivative takes no logarithm."""
    xp = get_namespace(x)
    return xp.maximum(x, 0.0) + xp.log1p(xp.exp(-abs(x)))


@with_slopes(logistic_rest)
def log_logistic(x: Numbers) -> Numbers:
    """log logistic(x)."""
    xp = get_namespace(x)
    return xp.minimum(x, 0.0) - xp.log1p(xp.exp(-abs(x)))


def log_chances(logits: Numbers) -> tuple[Numbers, Numbers]:
    """log p and log(1 − p) from logit p."""
    return log_logistic(logits), -softplus(logits)


def from_smaller_tail(lower: Numbers, upper: Numbers) -> tuple[Numbers, Numbers]:
    """The logs of two chances that sum to one, with the greater redone from the smaller."""
    is_lower = lower < upper
    rest = jnp.log1p(-jnp.exp(jnp.where(is_lower, lower, upper)))
    return jnp.where(is_lower, lower, rest), jnp.where(is_lower, rest, upper)


def _log1mexp_slope(x: Numbers) -> Numbers:
    xp = get_namespace(x)
    return xp.exp(x) / where(x == 0, np.inf, xp.expm1(x))


@with_slopes(_log1mexp_slope)
def log1mexp(x: Numbers) -> Numbers:
    """log(1 − eˣ) for x ≤ 0, by whichever of two forms keeps its digits (Mächler 2012)."""
    xp = get_namespace(x)
    return xp.where(x > -math.log(2), xp.log(-xp.expm1(x)), xp.log1p(-xp.exp(x)))


def log1mexp_of_log(log_h: Numbers) -> Numbers:
    """log(1 − exp(−h)) from log h, which is its limit where h underflows."""
    is_small = log_h < math.log(get_epsilon())
    safe = jnp.where(is_small, 0.0, jnp.minimum(log_h, 10.0))
    return jnp.where(is_small, log_h, log1mexp(-jnp.exp(safe)))


def sinh(x: Numbers) -> Numbers:
    """The hyperbolic sine, for one exponential: several times quicker than XLA's."""
    xp = get_namespace(x)
    half = xp.exp(abs(x) - math.log(2))
    series = polynomial(x * x, [1 / math.factorial(n) for n in range(13, 0, -2)])
    return xp.where(abs(x) < 0.4, x * series, xp.sign(x) * (half - 0.25 / half))


def log1pmx_series(x: Numbers) -> Numbers:
    """Taylor's series for log(1 + x) − x."""
    return x * x * polynomial(x, [(-1) ** (n + 1) / n for n in range(10, 1, -1)])


@with_slopes(lambda x, one_plus_x: -x / one_plus_x, None)
def log1pmx(x: Numbers, one_plus_x: Numbers) -> Numbers:
    """log(1 + x) − x. It takes 1 + x as well, which the caller can form without cancellation."""
    return where(abs(x) < SERIES_RADIUS, log1pmx_series(x), log(one_plus_x) - x)


def log1p_square_slope(x: Numbers) -> Numbers:
    """2x / (1 + x²), even where x² overflows."""
    is_big = abs(x) > get_max_float() ** 0.4
    return where(is_big, 2.0, 2 * x) / where(is_big, x, 1 + x * x)


@with_slopes(log1p_square_slope)
def log1p_square(x: Numbers) -> Numbers:
    """log(1 + x²), even where x² overflows."""
    is_big = abs(x) > get_max_float() ** 0.4
    value = get_namespace(x).log1p(where(is_big, abs(x), x * x))
    return where(is_big, 2 * value, value)


def log_add_exp(x: Numbers, y: Numbers) -> Numbers:
    """log(eˣ + eʸ), with finite derivatives of every order where either is −inf."""
    is_first = x > y
    greater, lesser = where(is_first, x, y), where(is_first, y, x)
    return greater + softplus(lesser - where(greater == -np.inf, 0.0, greater))


def log_sum_exp(x: Numbers, weights: Numbers = None) -> Numbers:
    """log Σ w eˣ over the last axis.

    The gradient reuses the exponentials, and is right where a weight is zero.
    """
    top = _finite_or_zero(_counted(x, weights).max(-1))
    return top + log0(_weighted_exp(x - top[..., None], weights).sum(-1))


def log_sum_exp_of_each(terms: Sequence[Numbers], weights: Sequence[Numbers]) -> Numbers:
    """`log_sum_exp` over a few separate arrays, which spares stacking them."""
    top = _finite_or_zero(functools.reduce(jnp.maximum, map(_counted, terms, weights)))
    scaled = map(_weighted_exp, [x - top for x in terms], weights)
    return top + log0(functools.reduce(jnp.add, scaled))


def _counted(x: Numbers, weights: Numbers) -> Numbers:
    return jax.lax.stop_gradient(x if _all_count(weights) else where(weights > 0, x, -np.inf))


def _finite_or_zero(x: Numbers) -> Numbers:
    return jnp.where(jnp.isfinite(x), x, 0.0)


def _all_count(weights: Numbers) -> bool:
    return weights is None or is_statically_true(weights > 0)


def _weighted_exp(x: Numbers, weights: Numbers) -> Numbers:
    term = jnp.exp(x) if _all_count(weights) else _capped_exp(x)
    return term if weights is None else weights * term


@with_slopes(lambda x: _capped_exp(x))
def _capped_exp(x: Numbers) -> Numbers:
    """eˣ, kept finite so that a weight of zero can cancel it."""
    return jnp.exp(jnp.minimum(x, math.log(get_max_float()) / 2))


def log_softmax(logits: Numbers) -> Numbers:
    """Log probabilities along the last axis, exact even for one that is nearly certain."""
    index = np.arange(logits.shape[-1], dtype=logits.dtype)
    fixed = jax.lax.stop_gradient(logits)
    is_greatest = fixed == jnp.max(fixed, -1, keepdims=True)
    is_top = index == jnp.max(jnp.where(is_greatest, index, 0.0), -1, keepdims=True)
    top = jnp.sum(jnp.where(is_top, logits, 0.0), -1, keepdims=True)
    shifted = jnp.where(is_top | (fixed == np.inf), 0.0, logits - top)
    others = jnp.sum(jnp.where(is_top, 0.0, jnp.exp(shifted)), -1, keepdims=True)
    return jnp.where(top == -np.inf, np.nan, shifted - jnp.log1p(others))
