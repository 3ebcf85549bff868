"""Families on an interval."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxbayes import special, supports
from jaxbayes.arrays import Numbers, Shape, get_epsilon, get_min_normal_float
from jaxbayes.distributions.base import Distribution
from jaxbayes.special import Tails
from jaxbayes.supports import Support
from jaxbayes.variates import standard


class Uniform(Distribution):
    """The uniform distribution: 1 / (high − low), between `low` and `high`."""

    low: Numbers
    high: Numbers

    _domains: ClassVar[dict[str, Support]] = dict.fromkeys(("low", "high"), supports.real)
    _self_checking: ClassVar[tuple[str, ...]] = ("low", "high")

    def __init__(self, low: Numbers = 0.0, high: Numbers = 1.0) -> None:
        self._set(low=low, high=high)

    @property
    def support(self) -> Support:
        return supports.interval(self.low, self.high)

    @property
    def parameter_supports(self) -> dict[str, Support]:
        return {"low": supports.real, "high": supports.above(self.low)}

    def _log_prob(self, x: Numbers) -> Numbers:
        width = self.high - self.low
        return -special.log(special.where(width > 0, width, jnp.nan))

    def _log_tails(self, x: Numbers) -> Tails:
        width = self.high - self.low
        shares = (x - self.low) / width, (self.high - x) / width
        return special.from_smaller_tail(*map(special.log0, shares))

    def _quantile(self, log_p: Numbers, log_q: Numbers) -> Numbers:
        width = self.high - self.low
        from_low, from_high = self.low + width * jnp.exp(log_p), self.high - width * jnp.exp(log_q)
        return jnp.where(log_p < log_q, from_low, from_high)

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        return self.low + (self.high - self.low) * standard.uniform(key, shape)

    def _mean(self) -> Numbers:
        return (self.low + self.high) / 2

    def _variance(self) -> Numbers:
        return (self.high - self.low) ** 2 / 12


class Beta(Distribution):
    """The beta distribution: x^(alpha − 1) (1 − x)^(beta − 1) / B(alpha, beta)."""

    alpha: Numbers
    beta: Numbers

    _domains: ClassVar[dict[str, Support]] = dict.fromkeys(("alpha", "beta"), supports.positive)
    _is_finite_outside: ClassVar[bool] = True

    def __init__(self, alpha: Numbers, beta: Numbers) -> None:
        self._set(alpha=alpha, beta=beta)

    @property
    def support(self) -> Support:
        return supports.unit_interval

    def _log_prob(self, x: Numbers) -> Numbers:
        return special.log_beta_density(x, self.alpha, self.beta, special.log0(x), special.log1m(x))

    def _log_prob_at(self, u: Numbers, x: Numbers) -> Numbers:
        return special.log_beta_density(x, self.alpha, self.beta, *special.log_chances(u))

    def _log_tails(self, x: Numbers) -> Tails:
        logs = special.log(x), special.log1m(x)
        return special.beta_log_tails(self.alpha, self.beta, *logs, x, 1 - x)

    def _rough_quantile(self, z: Numbers, log_p: Numbers, log_q: Numbers) -> Numbers:
        a, b = self.alpha, self.beta
        logit = jnp.log(a / b) + z * jnp.sqrt(1 / a + 1 / b)
        return _inside_unit_interval(special.logistic(logit))

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        logits = standard.beta_logit(key, self.alpha, self.beta, shape)
        return _inside_unit_interval(special.logistic(logits))

    def _mean(self) -> Numbers:
        return self.alpha / (self.alpha + self.beta)

    def _variance(self) -> Numbers:
        total = self.alpha + self.beta
        return (self.alpha / total) * (self.beta / total) / (total + 1)


def _inside_unit_interval(x: Numbers) -> Numbers:
    return jnp.clip(x, get_min_normal_float(), 1 - get_epsilon() / 2)
