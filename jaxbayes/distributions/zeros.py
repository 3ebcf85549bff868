"""Distributions with a separate probability of zero."""

from typing import ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import special, supports
from jaxbayes.arrays import Numbers, Shape, as_real, is_statically_true
from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.trials import Bernoulli, Trials
from jaxbayes.distributions.truncated import Truncated
from jaxbayes.distributions.wrappers import Wrapper, reject_observation_wrapper
from jaxbayes.errors import InputError
from jaxbayes.special import Tails
from jaxbayes.supports import Support
from jaxbayes.variates import standard


class ZeroMixture(Wrapper):
    """Zero with probability `probs`, and otherwise a value from `get_remainder()`.

    With a continuous base, `log_prob` is a log probability at zero and a log density elsewhere.
    """

    probs: Numbers
    logits: Numbers

    _domains: ClassVar[dict[str, Support]] = Trials._domains
    _self_checking: ClassVar[tuple[str, ...]] = ("logits",)
    _optional: ClassVar[tuple[str, ...]] = ("probs", "logits")

    def _initialize(self, base: Distribution, probs: Numbers, logits: Numbers) -> None:
        self._set_base(base, scalar=True)
        reject_observation_wrapper(self._name, "base", base)
        if isinstance(base.support, supports.ZeroAtomInterval):
            raise InputError(f"{self._name}: base, a {base._name}, already has an atom at zero.")
        self._exactly_one(probs=probs, logits=logits)
        self._set(probs=probs, logits=logits)

    @property
    def support(self) -> Support:
        return cast(supports.Bounded, self.get_remainder().support).include_zero()

    def get_remainder(self) -> Distribution:
        """The distribution of the values that are not structural zeros."""
        raise NotImplementedError

    def get_zero_indicator(self) -> Bernoulli:
        """The distribution of the indicator of a structural zero."""
        return Bernoulli(self.probs, logits=self.logits)

    def admits(self, x: Numbers) -> Numbers:
        return self.get_remainder().admits(x) | (as_real(x) == 0)

    def _log_prob(self, x: Numbers) -> Numbers:
        remainder, is_zero = self.get_remainder(), x == 0
        log_p, log_q = self.get_zero_indicator()._log_chances()
        if not remainder.support.is_discrete:
            x = remainder._stand_in(x, ~is_zero)
            return jnp.where(is_zero, log_p, log_q + remainder.log_prob(x))
        log_remainder = log_q + remainder.log_prob(x)
        if is_statically_true(remainder.support.low > 0):
            return jnp.where(is_zero, log_p, log_remainder)
        return jnp.where(is_zero, special.log_add_exp(log_p, log_remainder), log_remainder)

    def _log_tails(self, x: Numbers) -> Tails:
        log_p, log_q = self.get_zero_indicator()._log_chances()
        lower, upper = self.get_remainder().log_tails(x)
        return special.from_smaller_tail(
            special.log_add_exp(jnp.where(x >= 0, log_p, -np.inf), log_q + lower),
            special.log_add_exp(jnp.where(x >= 0, -np.inf, log_p), log_q + upper),
        )

    def _quantile(self, log_p: Numbers, log_q: Numbers) -> Numbers:
        remainder, log_weight = self.get_remainder(), self.get_zero_indicator()._log_chances()[1]
        below = remainder.log_cdf(-1.0 if remainder.support.is_discrete else 0.0)
        is_negative = log_p - log_weight <= below
        is_positive = ~is_negative & (log_q - log_weight < remainder.log_sf(0.0))
        is_nonzero = is_negative | is_positive
        tail = jnp.where(is_nonzero, jnp.where(is_negative, log_p, log_q) - log_weight, -1.0)
        complement = special.log1mexp(tail)
        x = remainder._quantile(
            jnp.where(is_negative, tail, complement), jnp.where(is_negative, complement, tail)
        )
        return jnp.where(is_nonzero, x, 0.0)

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        zero_key, value_key = standard.streams(key)
        is_zero = self.get_zero_indicator()._sample(zero_key, shape)
        return jnp.where(is_zero, 0, self.get_remainder().expand(shape).sample(value_key))

    def _mean(self) -> Numbers:
        remainder, q = self.get_remainder(), self.get_zero_indicator()._chances()[1]
        if isinstance(remainder.support, supports.Circle):  # Its moments are not linear ones.
            return Distribution._mean(self)
        return jnp.where(q == 0, 0.0, q * remainder.mean())

    def _variance(self) -> Numbers:
        remainder, (p, q) = self.get_remainder(), self.get_zero_indicator()._chances()
        if isinstance(remainder.support, supports.Circle):
            return Distribution._variance(self)
        between = jnp.where(p == 0, 0.0, p * remainder.mean() ** 2)
        return jnp.where(q == 0, 0.0, q * (remainder.variance() + between))


class ZeroInflated(ZeroMixture):
    """`base` with extra zeros: P(0) = probs + (1 − probs) f(0), and otherwise (1 − probs) f(x).

    Args:
        base: A distribution of scalars.
        probs: The probability of an extra zero.
        logits: Its logit, in place of `probs`.
    """

    def __init__(
        self, base: Distribution, probs: Numbers = None, *, logits: Numbers = None
    ) -> None:
        self._initialize(base, probs, logits)

    def get_remainder(self) -> Distribution:
        return self.base


class Hurdle(ZeroMixture):
    """Zero with probability `probs`, and otherwise `base` conditional on being positive.

    Args:
        base: A distribution of scalars.
        probs: The probability of zero.
        logits: Its logit, in place of `probs`.
    """

    def __init__(
        self, base: Distribution, probs: Numbers = None, *, logits: Numbers = None
    ) -> None:
        self._initialize(base, probs, logits)
        self.get_remainder()  # Raises if `base` has no positive values.

    def get_remainder(self) -> Distribution:
        support = self.base.support
        low = 1 if support.is_discrete else 0
        return self.base if is_statically_true(support.low >= low) else Truncated(self.base, low)
