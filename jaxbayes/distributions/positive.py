"""Families on the positive numbers whose tails have closed forms."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import special, supports
from jaxbayes.arrays import Numbers, Shape, get_epsilon
from jaxbayes.distributions import quantiles
from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.real import (
    LOG_2,
    POSITIVE_OR_INFINITE,
    Cauchy,
    LocationScale,
    Normal,
    StudentT,
    finite,
)
from jaxbayes.special import Tails
from jaxbayes.supports import Support
from jaxbayes.variates import standard


class Folded(Distribution):
    """X = |Y|, where Y is symmetric about zero."""

    scale: Numbers

    _domains: ClassVar[dict[str, Support]] = {"scale": supports.positive}
    _self_checking: ClassVar[tuple[str, ...]] = ("scale",)
    _is_finite_outside: ClassVar[bool] = True

    @property
    def support(self) -> Support:
        return supports.nonnegative

    def _log_prob(self, x: Numbers) -> Numbers:
        return self._unfolded()._log_prob(x) + LOG_2

    def _log_tails(self, x: Numbers) -> Tails:
        z = special.divide(x, self.scale)
        is_near = z < 0.5
        cdf = self._standard_cdf(jnp.where(is_near, z, 0.5))
        upper = self._unfolded()._standard_log_tail(jnp.where(is_near, 0.5, z)) + LOG_2
        lower = jnp.where(is_near, jnp.log(cdf), special.log1mexp(upper))
        return lower, jnp.where(is_near, jnp.log1p(-cdf), upper)

    def _quantile(self, log_p: Numbers, log_q: Numbers) -> Numbers:
        is_near = log_p < log_q
        near = self._standard_quantile(jnp.where(is_near, jnp.exp(log_p), 0.5))
        far = self._unfolded()._standard_tail_quantile(jnp.where(is_near, -1.0, log_q) - LOG_2)
        return self.scale * jnp.where(is_near, near, far)

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        return self.scale * abs(self._unfolded()._standard_sample(key, shape))

    def _unfolded(self) -> LocationScale:
        raise NotImplementedError

    def _standard_cdf(self, z: Numbers) -> Numbers:
        """P(|Y| ≤ z) at scale 1, for the small z at which 1 − 2 P(Y > z) would cancel."""
        raise NotImplementedError

    def _standard_quantile(self, p: Numbers) -> Numbers:
        raise NotImplementedError


class HalfNormal(Folded):
    """The half-normal distribution: √(2/π) exp(−(x/scale)²/2) / scale, for x ≥ 0."""

    def __init__(self, scale: Numbers = 1.0) -> None:
        self._set(scale=scale)

    def _unfolded(self) -> LocationScale:
        return Normal(0.0, self.scale)

    def _standard_cdf(self, z: Numbers) -> Numbers:
        return jax.lax.erf(z * math.sqrt(0.5))

    def _standard_quantile(self, p: Numbers) -> Numbers:
        return math.sqrt(2) * jax.lax.erf_inv(p)

    def _mean(self) -> Numbers:
        return self.scale * math.sqrt(2 / math.pi)

    def _variance(self) -> Numbers:
        return self.scale**2 * (1 - 2 / math.pi)


class HalfCauchy(Folded):
    """The half-Cauchy distribution: 2 / (π scale (1 + (x/scale)²)), for x ≥ 0."""

    def __init__(self, scale: Numbers = 1.0) -> None:
        self._set(scale=scale)

    def _unfolded(self) -> LocationScale:
        return Cauchy(0.0, self.scale)

    def _standard_cdf(self, z: Numbers) -> Numbers:
        return 2 / math.pi * jnp.arctan(z)

    def _standard_quantile(self, p: Numbers) -> Numbers:
        return jnp.tan(math.pi / 2 * p)

    def _mean(self) -> Numbers:
        return np.inf

    def _variance(self) -> Numbers:
        return np.inf


class HalfStudentT(Folded):
    """The half-t distribution: twice the density of StudentT(df, 0, scale), for x ≥ 0."""

    df: Numbers

    _domains: ClassVar[dict[str, Support]] = {"df": POSITIVE_OR_INFINITE, **Folded._domains}

    def __init__(self, df: Numbers, scale: Numbers = 1.0) -> None:
        self._set(df=df, scale=scale)

    def _unfolded(self) -> LocationScale:
        return StudentT(self.df, 0.0, self.scale)

    def _log_tails(self, x: Numbers) -> Tails:
        """With t = x / (scale √df), t² / (1 + t²) is Beta(1/2, df/2)."""
        df = finite(self.df)
        t = special.divide(x, self.scale) * jax.lax.rsqrt(df)
        log_x, log_y = -special.log1p_square(1 / t), -special.log1p_square(t)
        return special.beta_log_tails(0.5, df / 2, log_x, log_y, jnp.exp(log_x), jnp.exp(log_y))

    def _quantile(self, log_p: Numbers, log_q: Numbers) -> Numbers:
        return self.scale * quantiles.continuous(HalfStudentT(self.df), log_p, log_q)

    def _mean(self) -> Numbers:
        return jnp.where(self.df > 1, self.scale * self._compute_standard_mean(), np.inf)

    def _variance(self) -> Numbers:
        square = StudentT(self.df).variance() - self._compute_standard_mean() ** 2
        return jnp.where(self.df > 2, self.scale**2 * square, np.inf)

    def _compute_standard_mean(self) -> Numbers:
        """2 f(0) df / (df − 1), where `df` exceeds 1."""
        df = jnp.where(self.df > 1, self.df, 2.0)
        return 2 * jnp.exp(StudentT(df).log_prob(0.0)) / (1 - 1 / df)


class LogNormal(Distribution):
    """The distribution of exp(Y), where Y ~ Normal(loc, scale)."""

    loc: Numbers
    scale: Numbers

    _domains: ClassVar[dict[str, Support]] = LocationScale._domains
    _self_checking: ClassVar[tuple[str, ...]] = ("loc", "scale")

    def __init__(self, loc: Numbers = 0.0, scale: Numbers = 1.0) -> None:
        self._set(loc=loc, scale=scale)

    @property
    def support(self) -> Support:
        return supports.positive

    def _log_prob(self, x: Numbers) -> Numbers:
        return self._log_prob_at(special.log(x), x)

    def _log_prob_at(self, u: Numbers, x: Numbers) -> Numbers:
        return self._of_log()._log_prob(u) - u

    def _log_tails(self, x: Numbers) -> Tails:
        return self._of_log()._log_tails(special.log(x))

    def _quantile(self, log_p: Numbers, log_q: Numbers) -> Numbers:
        return jnp.exp(self._of_log()._quantile(log_p, log_q))

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        return standard.positive(jnp.exp(self._of_log()._sample(key, shape)))

    def _mean(self) -> Numbers:
        return jnp.exp(self.loc + self.scale**2 / 2)

    def _variance(self) -> Numbers:
        return jnp.expm1(self.scale**2) * self._mean() ** 2

    def _of_log(self) -> Normal:
        return Normal(self.loc, self.scale)


class Exponential(Distribution):
    """The exponential distribution: rate · exp(−rate · x), for x ≥ 0."""

    rate: Numbers

    _domains: ClassVar[dict[str, Support]] = {"rate": supports.positive}
    _self_checking: ClassVar[tuple[str, ...]] = ("rate",)
    _is_finite_outside: ClassVar[bool] = True

    def __init__(self, rate: Numbers = 1.0) -> None:
        self._set(rate=rate)

    @property
    def support(self) -> Support:
        return supports.nonnegative

    def _log_prob(self, x: Numbers) -> Numbers:
        return special.log(self.rate) - self.rate * x

    def _log_tails(self, x: Numbers) -> Tails:
        return special.log1mexp_of_log(special.log(self.rate) + special.log(x)), -self.rate * x

    def _quantile(self, log_p: Numbers, log_q: Numbers) -> Numbers:
        return -log_q / self.rate

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        return special.divide(standard.exponential(key, shape), self.rate)

    def _mean(self) -> Numbers:
        return 1 / self.rate

    def _variance(self) -> Numbers:
        return self.rate**-2


class Weibull(Distribution):
    """The Weibull distribution, for which P(X > x) = exp(−(x/scale)^shape), for x ≥ 0."""

    shape: Numbers
    scale: Numbers

    _domains: ClassVar[dict[str, Support]] = dict.fromkeys(("shape", "scale"), supports.positive)
    _self_checking: ClassVar[tuple[str, ...]] = ("shape", "scale")

    def __init__(self, shape: Numbers, scale: Numbers = 1.0) -> None:
        self._set(shape=shape, scale=scale)

    @property
    def support(self) -> Support:
        return supports.nonnegative

    def _log_prob(self, x: Numbers) -> Numbers:
        return self._log_prob_at(special.log0(x), x)

    def _log_prob_at(self, u: Numbers, x: Numbers) -> Numbers:
        log_scale = special.log(self.scale)
        log_z = u - log_scale
        hazard = jnp.exp(special.times_log(self.shape, log_z))
        power = special.times_log(self.shape - 1, log_z)
        return special.log(self.shape) - log_scale + power - hazard

    def _log_tails(self, x: Numbers) -> Tails:
        log_hazard = self.shape * (special.log(x) - special.log(self.scale))
        return special.log1mexp_of_log(log_hazard), -jnp.exp(log_hazard)

    def _quantile(self, log_p: Numbers, log_q: Numbers) -> Numbers:
        is_small = log_p < math.log(get_epsilon())
        log_hazard = jnp.where(is_small, log_p, jnp.log(jnp.where(is_small, 1.0, -log_q)))
        return self.scale * jnp.exp(log_hazard / self.shape)

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        log_hazard = jnp.log(standard.exponential(key, shape))
        return standard.positive(self.scale * jnp.exp(special.divide(log_hazard, self.shape)))

    def _mean(self) -> Numbers:
        return self.scale * jnp.exp(special.log_rising(1.0, 1 / self.shape))

    def _variance(self) -> Numbers:
        step = 1 / self.shape
        log_ratio = special.log_rising(1 + step, step) - special.log_rising(1.0, step)
        return self._mean() ** 2 * jnp.expm1(log_ratio)
