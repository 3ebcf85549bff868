"""Families on the integers."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxbayes import special, supports
from jaxbayes.arrays import Numbers, Shape, get_namespace
from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.real import POSITIVE_OR_INFINITE, finite
from jaxbayes.special import Tails
from jaxbayes.supports import Support
from jaxbayes.variates import counts, standard


class Poisson(Distribution):
    """The Poisson distribution: rateˣ exp(−rate) / x!. Give either `rate` or `log_rate`."""

    rate: Numbers
    log_rate: Numbers

    _domains: ClassVar[dict[str, Support]] = {
        "rate": supports.nonnegative,
        "log_rate": supports.extended_real,
    }
    _self_checking: ClassVar[tuple[str, ...]] = ("log_rate",)
    _optional: ClassVar[tuple[str, ...]] = ("rate", "log_rate")

    def __init__(self, rate: Numbers = None, *, log_rate: Numbers = None) -> None:
        self._exactly_one(rate=rate, log_rate=log_rate)
        self._set(rate=rate, log_rate=log_rate)

    @property
    def support(self) -> Support:
        return supports.nonnegative_integer

    def _log_prob(self, x: Numbers) -> Numbers:
        return special.log_poisson(x, self._mean(), self._log_mean())

    def _log_tails(self, x: Numbers) -> Tails:
        upper, lower = special.gamma_log_tails(x + 1, self._mean(), self._log_mean())
        return lower, upper

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        return counts.poisson(key, self._mean(), shape)

    def _log_prob_positive(self) -> Numbers:
        return special.log1mexp_of_log(self._log_mean())

    def _sample_positive(self, key: jax.Array, shape: Shape) -> Numbers:
        """The first event of a Poisson process on (0, 1), and the count of those after it."""
        time_key, count_key = standard.streams(key)
        elapsed = standard.truncated_exponential(time_key, self._mean(), shape)
        return 1 + counts.poisson(count_key, jnp.maximum(self._mean() - elapsed, 0.0), shape)

    def _mean(self) -> Numbers:
        return get_namespace(self).exp(self.log_rate) if self.rate is None else self.rate

    def _variance(self) -> Numbers:
        return self._mean()

    def _log_mean(self) -> Numbers:
        # The cap leaves an infinite rate with mass zero, not ∞ − ∞.
        return special.log0(self.rate) if self.log_rate is None else _capped(self.log_rate)


class NegativeBinomial(Distribution):
    """A Poisson count whose rate is gamma distributed. Its variance is mean + mean²/dispersion.

    With r = dispersion and p = r / (r + mean), the mass is Γ(r + x) / (Γ(r) x!) · pʳ (1 − p)ˣ.
    An infinite dispersion gives the Poisson distribution.
    """

    mu: Numbers
    dispersion: Numbers

    _domains: ClassVar[dict[str, Support]] = {
        "mean": supports.nonnegative,
        "dispersion": POSITIVE_OR_INFINITE,
    }

    def __init__(self, mean: Numbers, dispersion: Numbers) -> None:
        self._set(mean=mean, dispersion=dispersion)

    @property
    def support(self) -> Support:
        return supports.nonnegative_integer

    def _log_prob(self, x: Numbers) -> Numbers:
        return _log_negative_binomial(x, self.mu, finite(self.dispersion))

    def _log_tails(self, x: Numbers) -> Tails:
        r = finite(self.dispersion)
        log_p, log_q = special.log_chances(special.log(r) - special.log0(self.mu))
        p, q = special.divide(r, r + self.mu), special.divide(self.mu, r + self.mu)
        return special.beta_log_tails(r, x + 1, log_p, log_q, p, q)

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        gamma_key, count_key = standard.streams(key)
        r = finite(self.dispersion)
        return counts.poisson(count_key, self.mu * standard.gamma(gamma_key, r, shape, r), shape)

    def _log_prob_positive(self) -> Numbers:
        return special.log1mexp(-self._compute_total_hazard())

    def _sample_positive(self, key: jax.Array, shape: Shape) -> Numbers:
        """As for `Poisson`. Given the first event, the rate is gamma distributed of shape r + 1."""
        time_key, gamma_key, count_key = standard.streams(key, 3)
        r = finite(self.dispersion)
        elapsed = r * jnp.expm1(
            standard.truncated_exponential(time_key, self._compute_total_hazard(), shape) / r
        )
        rate = standard.gamma(gamma_key, r + 1, shape, r + elapsed)
        return 1 + counts.poisson(count_key, rate * jnp.maximum(self.mu - elapsed, 0.0), shape)

    def _compute_total_hazard(self) -> Numbers:
        """−log P(X = 0)."""
        r = finite(self.dispersion)
        return r * jnp.log1p(self.mu / r)

    def _mean(self) -> Numbers:
        return self.mu

    def _variance(self) -> Numbers:
        return self.mu * (1 + self.mu / self.dispersion)


class DiscreteUniform(Distribution):
    """Equal mass on the integers from `low` to `high`, both included."""

    low: Numbers
    high: Numbers

    _domains: ClassVar[dict[str, Support]] = dict.fromkeys(("low", "high"), supports.integer)

    def __init__(self, low: Numbers, high: Numbers) -> None:
        self._set(low=low, high=high)

    @property
    def support(self) -> Support:
        return supports.integer_interval(self.low, self.high)

    @property
    def parameter_supports(self) -> dict[str, Support]:
        return {"low": supports.integer, "high": supports.integer_interval(self.low)}

    def _log_prob(self, x: Numbers) -> Numbers:
        return -special.log(self._count())

    def _log_tails(self, x: Numbers) -> Tails:
        shares = (x - self.low + 1) / self._count(), (self.high - x) / self._count()
        return special.from_smaller_tail(*map(special.log0, shares))

    def _quantile(self, log_p: Numbers, log_q: Numbers) -> Numbers:
        return self.low + jnp.maximum(jnp.ceil(jnp.exp(log_p) * self._count()) - 1, 0.0)

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        steps = jnp.floor(self._count() * standard.uniform(key, shape))
        return jnp.minimum(self.low + steps, self.high)

    def _mean(self) -> Numbers:
        return (self.low + self.high) / 2

    def _variance(self) -> Numbers:
        return (self._count() ** 2 - 1) / 12

    def _count(self) -> Numbers:
        return self.high - self.low + 1


@special.with_slopes(lambda log_rate: 1.0)
def _capped(log_rate: Numbers) -> Numbers:
    return get_namespace(log_rate).minimum(log_rate, 1000.0)


def _mean_slope(k: Numbers, mean: Numbers, r: Numbers) -> Numbers:
    is_zero = (k == 0) | (mean == 0)
    relative_excess = special.where(is_zero, -1.0, (k - mean) / special.where(is_zero, 1.0, mean))
    return relative_excess * (r / (r + mean))


def _dispersion_slope(k: Numbers, mean: Numbers, r: Numbers) -> Numbers:
    inverse = 1 / (r + mean)
    return special.digamma_gap(r, k) + special.log1pmx((k - mean) * inverse, (r + k) * inverse)


def _count_slope(k: Numbers, mean: Numbers, r: Numbers) -> Numbers:
    return special.digamma(r + k) - special.digamma(k + 1) - jnp.log1p(r / mean)


@special.with_slopes(_count_slope, _mean_slope, _dispersion_slope)
def _log_negative_binomial(k: Numbers, mean: Numbers, r: Numbers) -> Numbers:
    log_p, log_q = -jnp.log1p(mean * (1 / r)), -jnp.log1p(r / mean)
    textbook = special.log_multichoose(r, k) + r * log_p + special.times_log(k, log_q)
    inverse = 1 / (r + mean)
    return special.near_beta_mode(textbook, r, k, r * inverse, mean * inverse, k)
