"""Families of probability vectors, and of the counts that they give."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import special, supports
from jaxbayes.arrays import Numbers, Shape, get_min_normal_float, get_namespace
from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.bounded import Beta
from jaxbayes.distributions.multivariate import Indices, split_indices
from jaxbayes.distributions.trials import Binomial
from jaxbayes.supports import Support
from jaxbayes.variates import counts, standard


class Dirichlet(Distribution):
    """The Dirichlet distribution: Γ(Σ a) Π xₖ^(aₖ − 1) / Γ(aₖ), where a is the concentration."""

    concentration: Numbers

    _domains: ClassVar[dict[str, Support]] = {
        "concentration": supports.Elementwise(supports.positive)
    }
    _is_finite_outside: ClassVar[bool] = True

    def __init__(self, concentration: Numbers) -> None:
        self._set(concentration=concentration)

    @property
    def support(self) -> Support:
        return supports.simplex

    @property
    def event_shape(self) -> Shape:
        return self.concentration.shape[-1:]

    def marginal(self, indices: Indices) -> Distribution:
        """The Beta of one element, or the Dirichlet of several followed by the sum of the rest."""
        merged = _merge_rest(self.concentration, indices)
        law = Dirichlet(merged) if np.ndim(indices) else Beta(merged[..., 0], merged[..., -1])
        return law.replace(expanded=self.expanded)

    def _log_prob(self, x: Numbers) -> Numbers:
        return self._formula(x, special.log0(x))

    def _log_prob_at(self, u: Numbers, x: Numbers) -> Numbers:
        return self._formula(x, supports.simplex.log_value(u))

    def _formula(self, x: Numbers, log_x: Numbers) -> Numbers:
        a = self.concentration
        total = a.sum(-1)
        constant = special.log_gamma(total) - special.log_gamma(a).sum(-1)
        textbook = constant + special.times_log(a - 1, log_x).sum(-1)
        return special.restored(textbook, (total,), _large_dirichlet, a, x, log_x)

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        logs = standard.log_gamma(key, self.concentration, shape + self.event_shape)
        return jnp.maximum(jax.nn.softmax(logs), get_min_normal_float())

    def _mean(self) -> Numbers:
        return self.concentration / self.concentration.sum(-1, keepdims=True)

    def _variance(self) -> Numbers:
        mean = self._mean()
        return mean * (1 - mean) / (self.concentration.sum(-1, keepdims=True) + 1)


class Multinomial(Distribution):
    """The counts in each category after `trials` categorical draws: trials! Π probsₖ^xₖ / xₖ!."""

    trials: Numbers
    probs: Numbers

    _domains: ClassVar[dict[str, Support]] = {
        "trials": supports.nonnegative_integer,
        "probs": supports.simplex,
    }

    def __init__(self, trials: Numbers, probs: Numbers) -> None:
        self._set(trials=trials, probs=probs)

    @property
    def support(self) -> Support:
        return supports.Counts(self.trials)

    @property
    def event_shape(self) -> Shape:
        return self.probs.shape[-1:]

    def marginal(self, indices: Indices) -> Distribution:
        """The Binomial of one count, or the Multinomial of several followed by the rest in one."""
        merged = _merge_rest(self.probs, indices)
        n = self.trials
        law = Multinomial(n, merged) if np.ndim(indices) else Binomial(n, merged[..., 0])
        return law.replace(expanded=self.expanded)

    def _log_prob(self, x: Numbers) -> Numbers:
        n, log_probs = self.trials, special.log0(self.probs)
        ways = special.log_gamma(n + 1) - special.log_gamma(x + 1).sum(-1)
        textbook = ways + special.times_log(x, log_probs).sum(-1)
        return special.restored(textbook, (n,), _large_multinomial, x, self.probs, log_probs)

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        """Each count in turn is binomial among the trials that are left."""
        probs = jnp.moveaxis(self.probs, -1, 0)
        from_here = jnp.cumsum(probs[::-1], 0)[::-1]
        keys = jax.random.split(standard.cheap(key), len(probs) - 1)

        def draw(left: Numbers, step: tuple[Numbers, ...]) -> tuple[Numbers, Numbers]:
            key, here, later = step
            total = jnp.maximum(here + later, get_min_normal_float())
            count = counts.binomial(key, left, here / total, later / total, shape, self.trials)
            return left - count, count

        start = jnp.broadcast_to(self.trials, shape)
        last, others = jax.lax.scan(draw, start, (keys, probs[:-1], from_here[1:]))
        return jnp.concatenate([jnp.moveaxis(others, 0, -1), last[..., None]], -1)

    def _mean(self) -> Numbers:
        return self.trials[..., None] * self.probs

    def _variance(self) -> Numbers:
        return self._mean() * (1 - self.probs)


def _merge_rest(weights: Numbers, indices: Indices) -> Numbers:
    """The chosen weights, followed by the sum of the others if there are any."""
    chosen, rest = split_indices(indices, weights.shape[-1])
    others = [weights[..., rest].sum(-1, keepdims=True)] if rest.size else []
    return get_namespace(weights).concatenate([weights[..., chosen], *others], -1)


def _large_multinomial(
    textbook: Numbers, x: Numbers, p: Numbers, log_p: Numbers, log_factor: Numbers = 0.0
) -> Numbers:
    """Huge counts cancel, so take their multinomial mass as Poisson masses given their total."""
    n = x.sum(-1, keepdims=True)
    log_n = special.log(n)
    each = special.log_poisson(x, n * p, log_n + log_p).sum(-1)
    value = each - special.log_poisson(n, n, log_n)[..., 0] + log_factor
    return jnp.where((n[..., 0] >= special.large_count()) & jnp.isfinite(value), value, textbook)


def _large_dirichlet(textbook: Numbers, a: Numbers, x: Numbers, log_x: Numbers) -> Numbers:
    """The density is a multinomial mass at counts a, times Π (a / x) / Σ a."""
    log_factor = (special.log(a) - log_x).sum(-1) - special.log(a.sum(-1))
    return _large_multinomial(textbook, a, x, log_x, log_factor)
