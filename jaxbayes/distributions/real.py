"""Symmetric families on the real line. In each formula, z = (x − loc) / scale."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import special, supports
from jaxbayes.arrays import Numbers, Shape, get_epsilon, get_large_finite_value
from jaxbayes.distributions import quantiles
from jaxbayes.distributions.base import Distribution
from jaxbayes.special import Tails
from jaxbayes.special.elementary import SERIES_RADIUS, log1p_square_slope, log1pmx_series
from jaxbayes.supports import Support
from jaxbayes.variates import standard

LOG_2 = math.log(2)
LOG_PI = math.log(math.pi)
# Degrees of freedom and the like, for which infinity is a limit that may be asked for.
POSITIVE_OR_INFINITE = supports.Interval(0.0, None, is_open=True, admits_infinity=True)


class LocationScale(Distribution):
    """X = loc + scale · Z, where Z is symmetric about zero. A family describes Z."""

    loc: Numbers
    scale: Numbers

    _domains: ClassVar[dict[str, Support]] = {"loc": supports.real, "scale": supports.positive}
    _self_checking: ClassVar[tuple[str, ...]] = ("loc", "scale")

    def _log_prob(self, x: Numbers) -> Numbers:
        return self._standard_log_prob(self._standardise(x)) - special.log(self.scale)

    def _log_tails(self, x: Numbers) -> Tails:
        z = self._standardise(x)
        is_left = z < 0
        near = self._standard_log_tail(jnp.where(is_left, -z, z))
        far = jnp.log1p(-jnp.exp(near))
        return jnp.where(is_left, near, far), jnp.where(is_left, far, near)

    def _quantile(self, log_p: Numbers, log_q: Numbers) -> Numbers:
        is_left = log_p < log_q
        z = self._standard_tail_quantile(jnp.where(is_left, log_p, log_q))
        return self.loc + self.scale * jnp.where(is_left, -z, z)

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        return self.loc + self.scale * self._standard_sample(key, shape)

    def _mean(self) -> Numbers:
        return self.loc

    def _standardise(self, x: Numbers) -> Numbers:
        return special.standardise(x, self.loc, self.scale)

    def _standard_log_prob(self, z: Numbers) -> Numbers:
        raise NotImplementedError

    def _standard_log_tail(self, z: Numbers) -> Numbers:
        """log P(Z > z) for z ≥ 0."""
        raise NotImplementedError

    def _standard_tail_quantile(self, log_tail: Numbers) -> Numbers:
        """The inverse of `_standard_log_tail`."""
        raise NotImplementedError

    def _standard_sample(self, key: jax.Array, shape: Shape) -> Numbers:
        raise NotImplementedError


class Normal(LocationScale):
    """The normal distribution: exp(−z²/2) / (scale √(2π))."""

    def __init__(self, loc: Numbers = 0.0, scale: Numbers = 1.0) -> None:
        self._set(loc=loc, scale=scale)

    def _log_prob(self, x: Numbers) -> Numbers:
        z = self._standardise(x)
        return -(special.log(self.scale) + special.HALF_LOG_2PI) - special.half_square(z)

    def _standard_log_tail(self, z: Numbers) -> Numbers:
        return special.normal_log_tail(z)

    def _standard_tail_quantile(self, log_tail: Numbers) -> Numbers:
        return special.normal_tail_quantile(log_tail)

    def _standard_sample(self, key: jax.Array, shape: Shape) -> Numbers:
        return standard.normal(key, shape)

    def _variance(self) -> Numbers:
        return self.scale**2


class StudentT(LocationScale):
    """Student's t: Γ((df + 1)/2) / (Γ(df/2) √(df π) scale) · (1 + z²/df)^(−(df + 1)/2).

    An infinite `df` gives the normal distribution.
    """

    df: Numbers

    _domains: ClassVar[dict[str, Support]] = {"df": POSITIVE_OR_INFINITE, **LocationScale._domains}

    def __init__(self, df: Numbers, loc: Numbers = 0.0, scale: Numbers = 1.0) -> None:
        self._set(df=df, loc=loc, scale=scale)

    def _standard_log_prob(self, z: Numbers) -> Numbers:
        df = finite(self.df)
        return _t_constant(df, 1) + _t_kernel(z, df)

    def _standard_log_tail(self, z: Numbers) -> Numbers:
        df = finite(self.df)
        # The incomplete beta function takes z², so it cannot give the slope at zero.
        is_central = z < get_epsilon() ** 0.3 * jnp.minimum(jnp.sqrt(df), 1.0)
        small = jnp.where(is_central, z, 0.0)
        central = jnp.exp(self._standard_log_prob(0.0)) * (small - (1 + 1 / df) * small**3 / 6)
        t = jnp.where(is_central, 1.0, z) * jax.lax.rsqrt(df)
        log_x, log_y = -special.log1p_square(t), -special.log1p_square(1 / t)
        both, _ = special.beta_log_tails(df / 2, 0.5, log_x, log_y, jnp.exp(log_x), jnp.exp(log_y))
        return jnp.where(is_central, jnp.log1p(-2 * central), both) - LOG_2

    def _quantile(self, log_p: Numbers, log_q: Numbers) -> Numbers:
        return self.loc + self.scale * quantiles.continuous(StudentT(self.df), log_p, log_q)

    def _rough_quantile(self, z: Numbers, log_p: Numbers, log_q: Numbers) -> Numbers:
        df = finite(self.df)
        return jnp.sign(z) * jnp.sqrt(df * jnp.expm1(z * z / df * (1 + 0.5 / df)))

    def _standard_sample(self, key: jax.Array, shape: Shape) -> Numbers:
        # Bailey (1994): Box and Muller's method, with the radius of a bivariate t.
        radius_key, angle_key = standard.streams(key)
        df = finite(self.df)
        power = standard.exponential(radius_key, shape) / df
        radius = jnp.exp(power) * jnp.sqrt(-df * jnp.expm1(-2 * power))
        return standard.positive(radius) * standard.sine_of_uniform(angle_key, shape)

    def _mean(self) -> Numbers:
        return jnp.where(self.df > 1, self.loc, np.nan)

    def _variance(self) -> Numbers:
        return self.scale**2 * t_variance(self.df)


class Cauchy(LocationScale):
    """The Cauchy distribution: 1 / (π scale (1 + z²))."""

    def __init__(self, loc: Numbers = 0.0, scale: Numbers = 1.0) -> None:
        self._set(loc=loc, scale=scale)

    def _standard_log_prob(self, z: Numbers) -> Numbers:
        return -special.log1p_square(z) - LOG_PI

    def _standard_log_tail(self, z: Numbers) -> Numbers:
        is_far = z > 1 / get_epsilon()
        angle = jnp.arctan2(1.0, jnp.where(is_far, 1.0, z))
        return jnp.where(is_far, -1.0, 1.0) * jnp.log(jnp.where(is_far, z, angle)) - LOG_PI

    def _standard_tail_quantile(self, log_tail: Numbers) -> Numbers:
        angle_from_centre = -math.pi / 2 * jnp.expm1(log_tail + LOG_2)
        return jnp.sin(angle_from_centre) / jnp.sin(math.pi * jnp.exp(log_tail))

    def _standard_sample(self, key: jax.Array, shape: Shape) -> Numbers:
        return standard.cauchy(key, shape)

    def _mean(self) -> Numbers:
        return np.nan

    def _variance(self) -> Numbers:
        return np.nan


class Logistic(LocationScale):
    """The logistic distribution: e⁻ᶻ / (scale (1 + e⁻ᶻ)²)."""

    def __init__(self, loc: Numbers = 0.0, scale: Numbers = 1.0) -> None:
        self._set(loc=loc, scale=scale)

    def _standard_log_prob(self, z: Numbers) -> Numbers:
        return _logistic_log_prob(z)

    def _log_tails(self, x: Numbers) -> Tails:
        z = self._standardise(x)
        return special.log_chances(z)

    def _quantile(self, log_p: Numbers, log_q: Numbers) -> Numbers:
        return self.loc + self.scale * (log_p - log_q)

    def _standard_sample(self, key: jax.Array, shape: Shape) -> Numbers:
        return standard.logistic(key, shape)

    def _variance(self) -> Numbers:
        return (math.pi * self.scale) ** 2 / 3


class Laplace(LocationScale):
    """The Laplace, or double exponential, distribution: exp(−|z|) / (2 scale)."""

    def __init__(self, loc: Numbers = 0.0, scale: Numbers = 1.0) -> None:
        self._set(loc=loc, scale=scale)

    def _standard_log_prob(self, z: Numbers) -> Numbers:
        return -z * jnp.sign(z) - LOG_2

    def _standard_log_tail(self, z: Numbers) -> Numbers:
        return -z - LOG_2

    def _standard_tail_quantile(self, log_tail: Numbers) -> Numbers:
        return -log_tail - LOG_2

    def _standard_sample(self, key: jax.Array, shape: Shape) -> Numbers:
        u = 2 * standard.uniform(key, shape) - 1
        return jnp.sign(u) * jnp.log(abs(u))

    def _variance(self) -> Numbers:
        return 2 * self.scale**2


def finite(parameter: Numbers) -> Numbers:
    """A parameter that may be infinite, as a number so large that the limit is reached."""
    return special.where(parameter > get_large_finite_value(), get_large_finite_value(), parameter)


def spherical_t_log_prob(square: Numbers, df: Numbers, size: int) -> Numbers:
    """The log density of a standard t vector, from its squared length."""
    return _t_constant(df, size) + _spherical_t_kernel(square, df, size)


def t_variance(df: Numbers) -> Numbers:
    """The variance of a standard t."""
    has_variance = df > 2
    value = 1 / (1 - 2 / jnp.where(has_variance, df, 3.0))
    return jnp.where(has_variance, value, jnp.where(df > 1, np.inf, np.nan))


def _t_constant(df: Numbers, size: int) -> Numbers:
    return special.log_rising_excess(df / 2, size / 2) - size * special.HALF_LOG_2PI


def _df_slope(ratio: Numbers, log1p_ratio: Numbers, df: Numbers, size: Numbers) -> Numbers:
    """Of −(df + size)/2 · log(1 + ratio), with ratio ∝ 1/df. It reuses the value's logarithm."""
    share = ratio / (1 + ratio)
    gap = jnp.where(share < SERIES_RADIUS, log1pmx_series(-share), share - log1p_ratio)
    return 0.5 * (gap + size / df * share)


def _t_z_slope(z: Numbers, df: Numbers) -> tuple[Numbers, Numbers]:
    return log1p_square_slope(z * df**-0.5), -0.5 * (df + 1) * df**-0.5


def _t_df_slope(z: Numbers, df: Numbers) -> Numbers:
    t = z * df**-0.5
    return _df_slope(
        jnp.clip(t, -get_large_finite_value(), get_large_finite_value()) ** 2,
        special.log1p_square(t),
        df,
        1,
    )


@special.with_slopes(_t_z_slope, _t_df_slope)
def _t_kernel(z: Numbers, df: Numbers) -> Numbers:
    return -0.5 * (df + 1) * special.log1p_square(z * df**-0.5)


@special.with_slopes(
    lambda square, df, size: -0.5 * (df + size) / (df + square),
    lambda square, df, size: _df_slope(square * (1 / df), jnp.log1p(square * (1 / df)), df, size),
    None,
)
def _spherical_t_kernel(square: Numbers, df: Numbers, size: Numbers) -> Numbers:
    return -0.5 * (df + size) * jnp.log1p(square * (1 / df))


@special.with_slopes(lambda z: _logistic_score(z))
def _logistic_log_prob(z: Numbers) -> Numbers:
    return -abs(z) - 2 * jnp.log1p(jnp.exp(-abs(z)))


@special.with_slopes(lambda z: -2 * special.logistic(z) * special.logistic_rest(z))
def _logistic_score(z: Numbers) -> Numbers:
    return -jnp.tanh(z / 2)
