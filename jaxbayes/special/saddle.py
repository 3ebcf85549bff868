"""Poisson and binomial terms at huge counts.

Near its mode, a log mass such as k log λ − λ − log k! is the small difference of huge terms. There
its value comes from the saddle-point form of Loader (2000), "Fast and accurate computation of
binomial probabilities". The textbook formula serves everywhere else, and for all derivatives.
"""

import functools
import operator
from collections.abc import Sequence

import jax
import numpy as np

from jaxbayes.arrays import Numbers, get_epsilon, is_statically_true, is_traced
from jaxbayes.special.derivatives import Function, with_value
from jaxbayes.special.elementary import SERIES_RADIUS, log, log1pmx_series, times_log, where
from jaxbayes.special.gamma import HALF_LOG_2PI, log_beta, log_gamma, log_multichoose


def large_count() -> float:
    """Below this, cancellation costs the textbook formulas too few digits to matter."""
    return get_epsilon() ** -0.25


def restored(
    textbook: Numbers, sizes: Sequence[Numbers], careful: Function, *arguments: Numbers
) -> Numbers:
    """`with_value`, for a careful form that changes nothing unless all of `sizes` are large.

    Where the values share their parameters it is cheaper to ask first. Otherwise the careful form
    runs in line, so that its parts which depend on data alone can leave a sampler's loop.
    """
    if any(is_statically_true(size < large_count()) for size in sizes):
        return textbook
    is_large = functools.reduce(operator.and_, [size >= large_count() for size in sizes])
    if np.size(is_large) == np.size(textbook) or not is_traced(is_large):
        return with_value(textbook, careful, *arguments)

    def if_needed(textbook: Numbers, is_needed: Numbers, *arguments: Numbers) -> Numbers:
        return jax.lax.cond(is_needed > 0, careful, lambda same, *_: same, textbook, *arguments)

    return with_value(textbook, if_needed, is_large.any(), *arguments)


def near_gamma_mode(textbook: Numbers, count: Numbers, mean: Numbers, divisor: Numbers) -> Numbers:
    """Restore the digits of log(meanᶜ e^(−mean) / (Γ(c) · divisor)), where c is the count."""
    if is_statically_true(count < large_count()):
        return textbook
    return with_value(textbook, _gamma_form, count, mean, divisor)


def near_beta_mode(
    textbook: Numbers, a: Numbers, b: Numbers, p: Numbers, q: Numbers, divisor: Numbers
) -> Numbers:
    """Restore the digits of log(pᵃ qᵇ / (B(a, b) · divisor)), where q = 1 − p."""
    return restored(textbook, (a, b), _beta_form, a, b, p, q, divisor)


def log_beta_density(x: Numbers, a: Numbers, b: Numbers, log_x: Numbers, log_y: Numbers) -> Numbers:
    """log(xᵃ⁻¹ yᵇ⁻¹ / B(a, b)), where y = 1 − x."""
    textbook = times_log(a - 1, log_x) + times_log(b - 1, log_y) - log_beta(a, b)
    return restored(textbook, (a, b), _density_form, x, a, b)


def _density_form(textbook: Numbers, x: Numbers, a: Numbers, b: Numbers) -> Numbers:
    return _beta_form(textbook, a, b, x, 1 - x, x * (1 - x))


def log_poisson(count: Numbers, mean: Numbers, log_mean: Numbers) -> Numbers:
    """log(meanᶜ e^(−mean) / c!), for any real count c ≥ 0."""
    textbook = times_log(count, log_mean) - mean - log_gamma(count + 1)
    return near_gamma_mode(textbook, count, mean, count)


def log_choose(n: Numbers, k: Numbers) -> Numbers:
    """The log binomial coefficient."""
    if is_statically_true(n < large_count()):
        return _by_factorials(n, k)
    if not is_traced(n, k):
        return _by_ratio(n, k)
    return jax.lax.cond((n < large_count()).all(), _by_factorials, _by_ratio, n, k)


def _by_factorials(n: Numbers, k: Numbers) -> Numbers:
    value = log_gamma(n + 1) - log_gamma(k + 1) - log_gamma(n - k + 1)
    return where((k == 0) | (k == n), 0.0, value)


def _by_ratio(n: Numbers, k: Numbers) -> Numbers:
    return log_multichoose(n - k + 1, k)


def log_binomial(
    k: Numbers, n: Numbers, p: Numbers, q: Numbers, log_p: Numbers, log_q: Numbers
) -> Numbers:
    """log(C(n, k) pᵏ qⁿ⁻ᵏ), where q = 1 − p."""
    textbook = times_log(k, log_p) + times_log(n - k, log_q) + log_choose(n, k)
    return restored(textbook, (n,), _binomial_form, k, n, p, q)


def _binomial_form(textbook: Numbers, k: Numbers, n: Numbers, p: Numbers, q: Numbers) -> Numbers:
    return _beta_form(textbook, k, n - k, p, q, k * (n - k) / n)


def _gamma_form(textbook: Numbers, count: Numbers, mean: Numbers, divisor: Numbers) -> Numbers:
    gap = (mean - count) * (1 / count)
    peak = 0.5 * log(count) - HALF_LOG_2PI - _stirling_error(count) - log(divisor)
    is_near = (count >= large_count()) & (abs(gap) < SERIES_RADIUS)
    return where(is_near, peak + count * log1pmx_series(gap), textbook)


def _beta_form(
    textbook: Numbers, a: Numbers, b: Numbers, p: Numbers, q: Numbers, divisor: Numbers
) -> Numbers:
    excess = b * p - a * q
    gap_a, gap_b = excess * (1 / a), excess * (-1 / b)
    errors = _stirling_error(a + b) - _stirling_error(a) - _stirling_error(b)
    peak = -0.5 * log(1 / a + 1 / b) - HALF_LOG_2PI + errors - log(divisor)
    is_large = (a >= large_count()) & (b >= large_count())
    is_near = is_large & (abs(gap_a) < SERIES_RADIUS) & (abs(gap_b) < SERIES_RADIUS)
    return where(is_near, peak + a * log1pmx_series(gap_a) + b * log1pmx_series(gap_b), textbook)


def _stirling_error(count: Numbers) -> Numbers:
    """The first term of the series. For a large count the second is below rounding."""
    return (1 / 12) / count
