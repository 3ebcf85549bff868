"""Families on a finite set of categories, which are numbered from zero."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import special, supports
from jaxbayes.arrays import Numbers, Shape, as_real, get_namespace, is_traced
from jaxbayes.distributions.base import Distribution
from jaxbayes.errors import InputError
from jaxbayes.special import Tails
from jaxbayes.supports import Support
from jaxbayes.variates import counts, standard


class Categories(Distribution):
    """What follows from a table of the categories' probabilities, along its last axis."""

    def _log_probs(self) -> Numbers:
        raise NotImplementedError

    def _probs(self) -> Numbers:
        return jnp.exp(self._log_probs())

    def _mean(self) -> Numbers:
        probs = self._probs()
        return (probs * np.arange(probs.shape[-1])).sum(-1)

    def _variance(self) -> Numbers:
        probs = self._probs()
        return (probs * (np.arange(probs.shape[-1]) - self._mean()[..., None]) ** 2).sum(-1)


class Categorical(Categories):
    """Category k with probability `probs[..., k]`, or in proportion to `exp(logits[..., k])`."""

    probs: Numbers
    logits: Numbers

    _domains: ClassVar[dict[str, Support]] = {
        "probs": supports.simplex,
        "logits": supports.Elementwise(supports.extended_real),
    }
    _self_checking: ClassVar[tuple[str, ...]] = ("logits",)
    _optional: ClassVar[tuple[str, ...]] = ("probs", "logits")

    def __init__(self, probs: Numbers = None, *, logits: Numbers = None) -> None:
        self._exactly_one(probs=probs, logits=logits)
        self._set(probs=probs, logits=logits)
        if not is_traced(self) and logits is not None and not (self.logits > -np.inf).any(-1).all():
            raise InputError("Categorical: logits must leave at least one category possible.")

    @property
    def support(self) -> Support:
        (table,) = self.parameters.values()
        return supports.integer_interval(0, table.shape[-1] - 1)

    def _log_prob(self, x: Numbers) -> Numbers:
        return special.pick(self._log_probs(), x)

    def _log_tails(self, x: Numbers) -> Tails:
        table = self._log_probs()
        is_below = np.arange(table.shape[-1]) <= x[..., None]
        parts = jnp.where(is_below, table, -np.inf), jnp.where(is_below, -np.inf, table)
        return special.from_smaller_tail(*map(special.log_sum_exp, parts))

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        return counts.categorical(key, self._probs(), shape)

    def _probs(self) -> Numbers:
        return self.probs if self.logits is None else super()._probs()

    def _log_probs(self) -> Numbers:
        return special.log0(self.probs) if self.logits is None else special.log_softmax(self.logits)


class OrderedLogistic(Categories):
    """The number of cutpoints below a Logistic(eta, 1) draw.

    So P(X ≤ k) = 1 / (1 + exp(eta − cutpoints[k])), and K − 1 cutpoints make K categories.
    """

    eta: Numbers
    cutpoints: Numbers

    _domains: ClassVar[dict[str, Support]] = {
        "eta": supports.extended_real,
        "cutpoints": supports.ordered,
    }
    _self_checking: ClassVar[tuple[str, ...]] = ("eta",)

    def __init__(self, eta: Numbers, cutpoints: Numbers) -> None:
        self._set(eta=eta, cutpoints=cutpoints)

    @property
    def support(self) -> Support:
        return supports.integer_interval(0, self.cutpoints.shape[-1])

    def _log_prob(self, x: Numbers) -> Numbers:
        if self.eta.ndim == 0 and self.cutpoints.ndim == 1 and x.size > self.cutpoints.size:
            return special.pick(self._log_probs(), x)
        return self._formula(x)

    def _formula(self, x: Numbers) -> Numbers:
        # σ(a) − σ(b) = σ(a) σ(−b) (1 − exp(b − a)), which has nothing to cancel.
        cuts, xp = self.cutpoints, get_namespace(self.cutpoints)
        blank = xp.zeros_like(cuts[..., :1])
        gaps = special.log1mexp(cuts[..., :-1] - cuts[..., 1:])
        log_width = special.pick(xp.concatenate([blank, gaps, blank], -1), x)
        over = self.eta - special.pick(xp.concatenate([cuts, blank], -1), x)
        under = special.pick(xp.concatenate([blank, cuts], -1), x) - self.eta
        over, under = jnp.where(x < cuts.shape[-1], over, -np.inf), jnp.where(x > 0, under, -np.inf)
        return log_width - special.softplus(over) - special.softplus(under)

    def _log_tails(self, x: Numbers) -> Tails:
        return special.log_chances(special.pick(self.cutpoints, x) - self.eta)

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        latent = self.eta + standard.logistic(key, shape)
        return special.count_below(self.cutpoints, latent)

    def _log_probs(self) -> Numbers:
        categories = as_real(np.arange(self.cutpoints.shape[-1] + 1))
        return jax.vmap(self._formula, out_axes=-1)(categories)
