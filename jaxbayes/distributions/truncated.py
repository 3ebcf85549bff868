"""A distribution restricted to an interval."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import special, supports
from jaxbayes.arrays import (
    Numbers,
    Shape,
    as_real,
    get_epsilon,
    get_namespace,
    is_statically_true,
    is_traced,
)
from jaxbayes.distributions import moments
from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.wrappers import ObservationWrapper, Wrapper
from jaxbayes.errors import InputError
from jaxbayes.pytree import static
from jaxbayes.special import Tails
from jaxbayes.supports import Support
from jaxbayes.supports.scalars import as_end
from jaxbayes.variates import standard


class Truncated(Wrapper):
    """`base`, given that its value lies from `low` to `high`, both included.

    Truncation applies to the values and not to how they are observed, so a `Censored`, `Masked`
    or `Weighted` base gives that same wrapper around the truncated values.
    """

    low: Numbers
    high: Numbers
    is_zero_truncated: bool = static()
    """Whether this is a count without its zero, for which some families have closed forms."""

    _domains: ClassVar[dict[str, Support]] = dict.fromkeys(("low", "high"), supports.extended_real)
    _optional: ClassVar[tuple[str, ...]] = ("low", "high")

    def __new__(cls, base: Any = None, low: Numbers = None, high: Numbers = None) -> Any:
        if isinstance(base, ObservationWrapper):
            return base.replace(base=Truncated(base.base, low, high))
        return super().__new__(cls)

    def __init__(self, base: Distribution, low: Numbers = None, high: Numbers = None) -> None:
        self._set_base(base, scalar=True)
        self._set(low=as_end(low, -math.inf), high=as_end(high, math.inf))
        is_count = base.support.is_discrete and is_statically_true(base.support.low == 0)
        is_above_zero = self.low is not None and is_statically_true(
            (self.low > 0) & (self.low <= 1)
        )
        self._assign(is_zero_truncated=is_count and is_above_zero and self.high is None)
        start, end = self.support.low, self.support.high
        is_empty = start > end if self.support.is_discrete else start >= end
        if not is_traced(is_empty) and np.any(is_empty):
            raise InputError(
                f"Truncated: nothing is left between low = {low} and high = {high}, as a value of "
                f"{base._name} is {base.support}."
            )

    @property
    def support(self) -> Support:
        return self.base.support.within(self.low, self.high)

    def log_mass(self) -> Numbers:
        """The log of the chance that a value of `base` lies in the interval."""
        if self.is_zero_truncated:
            return self.base._log_prob_positive()
        return compute_log_mass(self.base, *self._cuts())

    def _cuts(self) -> tuple[Numbers, Numbers]:
        """The ends of the interval as (a, b], which is what distribution functions measure."""
        return None if self.low is None else self.base.support.get_cdf_cut(self.low), self.high

    def _formula_domain(self) -> Support:
        return self.support

    def _log_prob(self, x: Numbers) -> Numbers:
        return self.base.log_prob(x) - (self.log_mass() if self.base.is_proper else 0.0)

    def _log_tails(self, x: Numbers) -> Tails:
        (a, b), total = self._cuts(), self.log_mass()
        lower, upper = compute_log_mass(self.base, a, x), compute_log_mass(self.base, x, b)
        return special.from_smaller_tail(lower - total, upper - total)

    def _quantile(self, log_p: Numbers, log_q: Numbers) -> Numbers:
        (a, b), total = self._cuts(), self.log_mass()
        lower, upper = log_p + total, log_q + total
        if a is not None:
            lower = special.log_add_exp(self.base.log_cdf(a), lower)
        if b is not None:
            upper = special.log_add_exp(self.base.log_sf(b), upper)
        x = self.base._quantile(*special.from_smaller_tail(lower, upper))
        return jnp.clip(x, self.support.low, self.support.high)

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        """Inversion. A uniform draw and its complement are both exact, which saves logarithms."""
        if self.is_zero_truncated and (draws := self.base._sample_positive(key, shape)) is not None:
            return draws
        (a, b), total, u = self._cuts(), self.log_mass(), standard.uniform(key, shape)
        below_b = 0.0 if b is None else self.base.log_cdf(b)
        above_a = 0.0 if a is None else self.base.log_sf(a)
        lower = below_b + jnp.log1p((u - 1) * jnp.exp(jnp.minimum(total - below_b, 0.0)))
        upper = above_a + jnp.log1p(-u * jnp.exp(jnp.minimum(total - above_a, 0.0)))
        return jnp.clip(self.base._quantile(lower, upper), self.support.low, self.support.high)

    def _mean(self) -> Numbers:
        if self.is_zero_truncated:
            return self.base.mean() * jnp.exp(-self.log_mass())
        return self._moments()[0]

    def _variance(self) -> Numbers:
        return self._moments()[1]

    def _moments(self) -> tuple[Numbers, Numbers]:
        known = self.base._moments_between(self.low, self.high)
        if known is not None:
            return known
        if self.support.is_discrete:
            return moments.by_summation(self)
        mean, variance = moments.by_quadrature(self, self.base.quantile(0.5))
        # A tail that was not cut off is as heavy as it was.
        falls, rises = jnp.isinf(self.support.low), jnp.isinf(self.support.high)
        has_no_mean = (falls | rises) & ~jnp.isfinite(self.base.mean())
        has_no_variance = (falls | rises) & ~jnp.isfinite(self.base.variance())
        diverged = jnp.where(falls, -np.inf, 0.0) + jnp.where(rises, np.inf, 0.0)
        return jnp.where(has_no_mean, diverged, mean), jnp.where(has_no_variance, np.inf, variance)


def compute_log_mass(base: Distribution, a: Numbers, b: Numbers) -> Numbers:
    """log P(a < X ≤ b), as a difference within whichever tail is smaller."""
    if a is None:
        return 0.0 if b is None else base.log_cdf(b)
    if b is None:
        return base.log_sf(a)
    (below_a, above_a), (below_b, above_b) = _tails_at_both(base, a, b)
    is_lower = below_b < above_a
    outer, inner = jnp.where(is_lower, below_b, above_a), jnp.where(is_lower, below_a, above_b)
    gap = jnp.where(inner == -np.inf, -np.inf, inner - outer)
    difference = outer + special.log1mexp(jnp.where(gap > 0, 0.0, gap))
    if base.support.is_discrete:
        return difference

    # In a narrow window the difference has lost its digits. Gauss's two-point rule is taken there,
    # provided that it agrees with those that are left.
    is_narrow = gap > -(get_epsilon() ** 0.3)
    point = jax.lax.stop_gradient(base.support.interior_point())
    start, width = jnp.where(is_narrow, a, point), jnp.where(is_narrow, b - a, get_epsilon())
    nodes = as_real([0.5 - 12**-0.5, 0.5 + 12**-0.5]).reshape(2, *[1] * gap.ndim)
    heights = list(base.log_prob(start + nodes * width))
    rule = special.log_sum_exp_of_each(heights, [0.5, 0.5]) + special.log0(width)
    agrees = abs(jnp.exp(rule - outer) + jnp.expm1(gap)) < 100 * get_epsilon() * (1 - outer)
    return jnp.where(is_narrow & agrees, rule, difference)


def _tails_at_both(base: Distribution, a: Numbers, b: Numbers) -> tuple[Tails, Tails]:
    """One call serves both ends, so the distribution function is compiled once."""
    shape = np.broadcast_shapes(np.shape(a), np.shape(b), (1,) * len(base.batch_shape))
    xp = get_namespace(a, b)
    lower, upper = base.log_tails(xp.stack([xp.broadcast_to(end, shape) for end in (a, b)]))
    return (lower[0], upper[0]), (lower[1], upper[1])
