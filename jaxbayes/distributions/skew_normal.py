"""The skew-normal distribution (Azzalini 1985)."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxbayes import special, supports
from jaxbayes.arrays import Numbers, Shape
from jaxbayes.distributions import quantiles
from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.real import LOG_2, LocationScale, Normal
from jaxbayes.special import Tails
from jaxbayes.special.quadrature import LOG_DECAY, compute_log_average
from jaxbayes.supports import Support
from jaxbayes.variates import standard


class SkewNormal(Distribution):
    """The skew-normal distribution: 2 φ(z) Φ(shape · z) / scale, with z = (x − loc) / scale."""

    loc: Numbers
    scale: Numbers
    shape: Numbers

    _domains: ClassVar[dict[str, Support]] = {**LocationScale._domains, "shape": supports.real}
    _self_checking: ClassVar[tuple[str, ...]] = ("loc", "scale")

    def __init__(self, loc: Numbers = 0.0, scale: Numbers = 1.0, shape: Numbers = 0.0) -> None:
        self._set(loc=loc, scale=scale, shape=shape)

    def _log_prob(self, x: Numbers) -> Numbers:
        z = special.standardise(x, self.loc, self.scale)
        skew = Normal()._log_tails(jnp.where(jnp.isinf(z), 0.0, z) * self.shape)[0]
        return Normal()._log_prob(z) + skew + (LOG_2 - special.log(self.scale))

    def _log_tails(self, x: Numbers) -> Tails:
        """For shape ≥ 0, both tails follow without cancellation from G = P(Z < −|z|)."""
        is_mirrored = self.shape < 0
        sign = jnp.where(is_mirrored, -1.0, 1.0)
        z = sign * special.standardise(x, self.loc, self.scale)
        is_left = z <= 0
        distance = jnp.where(is_left, -z, z)
        log_light = _compute_light_tail(distance, sign * self.shape)
        log_both = special.normal_log_tail(distance) + LOG_2
        log_central = special.log0(jax.lax.erf(distance * math.sqrt(0.5)))
        lower = special.log_add_exp(jnp.where(is_left, -jnp.inf, log_central), log_light)
        # G is at most half of P(|Z| > |z|), even where both logarithms are too large to subtract.
        gap = jnp.where(log_light - log_both < 0, log_light - log_both, -LOG_2)
        upper = jnp.where(is_left, 0.0, log_both + special.log1mexp(gap))
        lower, upper = special.from_smaller_tail(lower, upper)
        return jnp.where(is_mirrored, upper, lower), jnp.where(is_mirrored, lower, upper)

    def _quantile(self, log_p: Numbers, log_q: Numbers) -> Numbers:
        standard_form = SkewNormal(shape=self.shape)
        return self.loc + self.scale * quantiles.continuous(standard_form, log_p, log_q)

    def _rough_quantile(self, z: Numbers, log_p: Numbers, log_q: Numbers) -> Numbers:
        return self._mean() + jnp.sqrt(self._variance()) * z

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        folded, plain = standard.normal(key, (2, *shape))
        return self.loc + self.scale * (self.shape * abs(folded) + plain) / jnp.hypot(1, self.shape)

    def _mean(self) -> Numbers:
        return self.loc + self.scale * self._compute_standard_mean()

    def _variance(self) -> Numbers:
        return self.scale**2 * (1 - self._compute_standard_mean() ** 2)

    def _compute_standard_mean(self) -> Numbers:
        return math.sqrt(2 / math.pi) * self.shape / jnp.hypot(1, self.shape)


def _compute_light_tail(distance: Numbers, shape: Numbers) -> Numbers:
    """log ∫ 2 φ(t) Φ(−shape · t) dt from `distance` to infinity, for non-negative arguments.

    The integrand's logarithm falls at least as a parabola of curvature 1 + (2/π) shape² does.
    """
    h, a = jax.lax.stop_gradient((distance, shape))
    slope = h + a * jnp.maximum(a * h, math.sqrt(2 / math.pi))
    spread = jnp.sqrt(2 * LOG_DECAY * (1 + 2 / math.pi * a * a))
    width = 2 * LOG_DECAY / (slope + jnp.hypot(slope, spread))

    def compute_log_density(offsets: Numbers) -> Numbers:
        t = distance[..., None] + offsets
        return special.normal_log_tail(shape[..., None] * t) - special.half_square(t)

    log_average = compute_log_average(compute_log_density, width)
    return log_average + jnp.log(width) + (LOG_2 - special.HALF_LOG_2PI)
