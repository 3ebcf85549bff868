"""Both tails of the beta and gamma distributions, in logs, differentiable in every argument.

The gamma distribution is the limit of the beta as its second shape grows, so one routine serves
both. It finds the tail on the near side of the mean, and the other from that:

- by the continued fraction of Didonato and Morris (1992), whose terms do not cancel however
  unequal the shapes;
- for a shape below 1, by the power series, which keeps the digits of a tail close to 1;
- within two standard deviations of the mean at huge shapes, where the fraction is slow, by
  Edgeworth's expansion.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.arrays import Numbers, as_real, get_epsilon, get_large_finite_value
from jaxbayes.special.derivatives import forward_mode
from jaxbayes.special.elementary import log1mexp, where
from jaxbayes.special.gamma import HALF_LOG_2PI, log_beta, log_gamma, log_rising
from jaxbayes.special.saddle import near_beta_mode, near_gamma_mode

type Tails = tuple[Numbers, Numbers]

# The fraction takes about 10 ∛shape terms at the mean, and Edgeworth takes over long before this.
MOST_TERMS = 20_000


@jax.jit
def gamma_log_tails(shape: Numbers, x: Numbers, log_x: Numbers) -> Tails:
    """log P(X ≤ x) and log P(X > x) for X ~ Gamma(shape, 1). `log_x` outlasts an underflow of x."""
    at_low, at_high = log_x == -np.inf, x == np.inf
    x, log_x = where(at_low | at_high, 1.0, x), where(at_low | at_high, 0.0, log_x)
    log_front = near_gamma_mode(shape * log_x - x - log_gamma(shape), shape, x, 1.0)
    b = get_large_finite_value()
    point = (jnp.minimum(x / b, 1.0), 1.0, log_x - math.log(b), 0.0)
    return at_ends(at_low, at_high, _log_tails(shape, b, *point, shape - x, log_front))


@jax.jit
def beta_log_tails(
    a: Numbers, b: Numbers, log_x: Numbers, log_y: Numbers, x: Numbers, y: Numbers
) -> Tails:
    """log P(X ≤ x) and log P(X > x) for X ~ Beta(a, b).

    It takes x, y = 1 − x and their logs, which a caller can often form better than it could.
    """
    at_low, at_high = log_x == -np.inf, log_y == -np.inf
    x, y = (where(at_low | at_high, 0.5, value) for value in (x, y))
    log_x, log_y = (where(at_low | at_high, math.log(0.5), value) for value in (log_x, log_y))
    log_front = near_beta_mode(a * log_x + b * log_y - log_beta(a, b), a, b, x, y, 1.0)
    tails = _log_tails(a, b, x, y, log_x, log_y, a * y - b * x, log_front)
    return at_ends(at_low, at_high, tails)


def at_ends(at_low: Numbers, at_high: Numbers, tails: Tails) -> Tails:
    """Put in the tails at the ends of the support, where all the mass lies on one side."""
    lower = jnp.where(at_low, -np.inf, jnp.where(at_high, 0.0, tails[0]))
    return lower, jnp.where(at_low, 0.0, jnp.where(at_high, -np.inf, tails[1]))


def _log_tails(
    a: Numbers,
    b: Numbers,
    x: Numbers,
    y: Numbers,
    log_x: Numbers,
    log_y: Numbers,
    gap: Numbers,
    log_front: Numbers,
) -> Tails:
    """Here gap = a − (a + b) x, and the front factor is xᵃ yᵇ / B(a, b)."""
    is_lower = gap > x - y
    a, b = jnp.where(is_lower, a, b), jnp.where(is_lower, b, a)
    x, log_x = jnp.where(is_lower, x, y), jnp.where(is_lower, log_x, log_y)
    gap = jnp.where(is_lower, gap, -gap)

    size = 1 / (1 / a + 1 / b)
    z = gap * jax.lax.rsqrt(size)
    is_central = (size > get_epsilon() ** -0.45) & (z < 2)
    # Central elements are given an easy problem, so that they do not hold up the loop.
    easy = ((a, 2.0), (b, 2.0), (x, 0.125), (gap, 1.5))
    arguments = jnp.broadcast_arrays(*(as_real(where(is_central, e, value)) for value, e in easy))
    total = _series_or_fraction(*arguments)

    is_series = a < 1
    small = jnp.where(is_series, a, 0.5)
    by_series = small * log_x + log_rising(b, small) - log_rising(1.0, small)
    by_series += jnp.log1p(jnp.where(is_series, total, 0.0))
    by_fraction = log_front - jnp.log(jnp.where(is_series, 1.0, total))
    central = _edgeworth(jnp.where(is_central, z, 0.0), a, b, jnp.where(is_central, size, 1e6))
    near = jnp.where(is_central, central, jnp.where(is_series, by_series, by_fraction))
    far = log1mexp(near)
    return jnp.where(is_lower, near, far), jnp.where(is_lower, far, near)


@forward_mode
def _series_or_fraction(a: Numbers, b: Numbers, x: Numbers, gap: Numbers) -> Numbers:
    """For a < 1, Σₙ₌₁ a (1 − b)ₙ xⁿ / (n! (a + n)). Otherwise the front factor over the tail.

    Steed's algorithm makes the fraction a series too: each term is a multiple of the last. Both
    end at term b if b is an integer, but their derivatives do not. So the stopping rule follows a
    bound on the terms in which |b − n| counts as at least 1.
    """
    is_series = a < 1

    def add_term(state: tuple[Numbers, ...]) -> tuple[Numbers, ...]:
        n, total, term, inverse, bound, scale = state
        before, after = 1 / (a + (2 * n - 1)), 1 / (a + (2 * n + 1))
        # The fraction's numerator is (b − n) times `rest`.
        rest = n * x * ((a + (n - 1)) * before) * ((a + b + (n - 1)) * before * x)
        denominator = n + n * (b - n) * x * before + (a + n) * after * (gap + 1 + n * (2 - x))
        new_inverse = 1 / jnp.where(is_series, 1.0, denominator + (b - n) * rest * inverse)
        by_fraction = rest * new_inverse * jnp.where(n == 1, 1.0, -inverse)
        factor = jnp.where(is_series, -x / n * (a + (n - 1)) / (a + n), by_fraction)
        term = term * ((b - n) * factor)
        bound = bound * jax.lax.stop_gradient(jnp.maximum(abs(b - n), 1.0) * abs(factor))
        return n + 1, total + term, term, new_inverse, bound, scale + bound

    def unfinished(state: tuple[Numbers, ...]) -> Numbers:
        n, *_, bound, scale = state
        return (n < MOST_TERMS) & jnp.any(bound > get_epsilon() / 4 * scale) | (n == 1)

    first = jnp.where(is_series, 0.0, (gap + 1) * (a / (a + 1)))
    ones = jnp.ones_like(first)
    start = (as_real(1.0), first, ones, 0 * ones, ones, jax.lax.stop_gradient(abs(first)))
    n, total, *_, bound, scale = jax.lax.while_loop(unfinished, add_term, start)
    return jnp.where((n == MOST_TERMS) & (bound > get_epsilon() * scale), np.nan, total)


def _edgeworth(distance: Numbers, a: Numbers, b: Numbers, size: Numbers) -> Numbers:
    """The log of the lower tail, at `distance` · √(1 + 1/(a + b)) deviations below the mean."""
    z = -distance * jnp.sqrt(1 + 1 / (a + b))
    tilt = (b - a) / (a + b)
    skewness = 2 * tilt * jax.lax.rsqrt(size)
    kurtosis = 6 * (tilt * tilt / size - 1 / (a + b))
    square = z * z
    correction = skewness / 6 * (square - 1) + kurtosis / 24 * z * (square - 3)
    correction += skewness**2 / 72 * z * (square * (square - 10) + 15)
    density = jnp.exp(-square / 2 - HALF_LOG_2PI)
    return jnp.log(0.5 * jax.lax.erfc(-z * math.sqrt(0.5)) - density * correction)
