"""The gamma distribution and its relatives."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import special, supports
from jaxbayes.arrays import Numbers, Shape
from jaxbayes.distributions import quantiles
from jaxbayes.distributions.base import Distribution
from jaxbayes.special import Tails
from jaxbayes.supports import Support
from jaxbayes.variates import standard


class GammaForm(Distribution):
    """What `Gamma` and `ChiSquared` share."""

    _is_finite_outside: ClassVar[bool] = True

    @property
    def support(self) -> Support:
        return supports.positive

    def _shape_and_rate(self) -> tuple[Numbers, Numbers]:
        raise NotImplementedError

    def _formula_domain(self) -> Support:
        # At zero the density is its limit, which for shape 1 is the rate.
        return supports.nonnegative

    def _log_prob(self, x: Numbers) -> Numbers:
        return self._log_prob_at(special.log0(x), x)

    def _log_prob_at(self, u: Numbers, x: Numbers) -> Numbers:
        shape, rate = self._shape_and_rate()
        constant = shape * special.log(rate) - special.log_gamma(shape)
        textbook = constant + special.times_log(shape - 1, u) - rate * x
        return special.near_gamma_mode(textbook, shape, rate * x, x)

    def _log_tails(self, x: Numbers) -> Tails:
        shape, rate = self._shape_and_rate()
        return special.gamma_log_tails(shape, rate * x, special.log(rate) + special.log(x))

    def _rough_quantile(self, z: Numbers, log_p: Numbers, log_q: Numbers) -> Numbers:
        shape, rate = self._shape_and_rate()
        wilson_hilferty = shape * (1 - 1 / (9 * shape) + z / (3 * jnp.sqrt(shape))) ** 3
        near_zero = jnp.exp((log_p + special.log_gamma(shape + 1)) / shape)
        return jnp.maximum(wilson_hilferty, near_zero) / rate

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        a, rate = self._shape_and_rate()
        return standard.gamma(key, a, shape, rate)

    def _mean(self) -> Numbers:
        shape, rate = self._shape_and_rate()
        return shape / rate

    def _variance(self) -> Numbers:
        shape, rate = self._shape_and_rate()
        return shape / rate / rate


class Gamma(GammaForm):
    """The gamma distribution: rate^shape x^(shape − 1) exp(−rate · x) / Γ(shape)."""

    shape: Numbers
    rate: Numbers

    _domains: ClassVar[dict[str, Support]] = dict.fromkeys(("shape", "rate"), supports.positive)
    _self_checking: ClassVar[tuple[str, ...]] = ("rate",)

    def __init__(self, shape: Numbers, rate: Numbers = 1.0) -> None:
        self._set(shape=shape, rate=rate)

    def _shape_and_rate(self) -> tuple[Numbers, Numbers]:
        return self.shape, self.rate


class ChiSquared(GammaForm):
    """The χ² distribution, which is Gamma(df/2, 1/2)."""

    df: Numbers

    _domains: ClassVar[dict[str, Support]] = {"df": supports.positive}

    def __init__(self, df: Numbers) -> None:
        self._set(df=df)

    def _shape_and_rate(self) -> tuple[Numbers, Numbers]:
        return self.df / 2, 0.5


class InverseGamma(Distribution):
    """The inverse gamma distribution: scale^shape x^(−shape − 1) exp(−scale/x) / Γ(shape)."""

    shape: Numbers
    scale: Numbers

    _domains: ClassVar[dict[str, Support]] = dict.fromkeys(("shape", "scale"), supports.positive)
    _self_checking: ClassVar[tuple[str, ...]] = ("scale",)

    def __init__(self, shape: Numbers, scale: Numbers = 1.0) -> None:
        self._set(shape=shape, scale=scale)

    @property
    def support(self) -> Support:
        return supports.positive

    def _log_prob(self, x: Numbers) -> Numbers:
        return self._formula(x, special.log(x), special.divide(self.scale, x))

    def _log_prob_at(self, u: Numbers, x: Numbers) -> Numbers:
        return self._formula(x, u, self.scale * jnp.exp(-u))

    def _formula(self, x: Numbers, log_x: Numbers, ratio: Numbers) -> Numbers:
        constant = self.shape * special.log(self.scale) - special.log_gamma(self.shape)
        textbook = constant - (self.shape + 1) * log_x - ratio
        return special.near_gamma_mode(textbook, self.shape, ratio, x)

    def _log_tails(self, x: Numbers) -> Tails:
        log_ratio = special.log(self.scale) - special.log(x)
        lower, upper = special.gamma_log_tails(self.shape, special.divide(self.scale, x), log_ratio)
        return upper, lower

    def _quantile(self, log_p: Numbers, log_q: Numbers) -> Numbers:
        return special.divide(self.scale, quantiles.continuous(Gamma(self.shape), log_q, log_p))

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        return standard.positive(1 / standard.gamma(key, self.shape, shape, self.scale))

    def _mean(self) -> Numbers:
        return jnp.where(self.shape > 1, self.scale / (self.shape - 1), np.inf)

    def _variance(self) -> Numbers:
        return jnp.where(self.shape > 2, self._mean() ** 2 / (self.shape - 2), np.inf)
