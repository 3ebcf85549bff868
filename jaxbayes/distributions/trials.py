"""Families that count the outcomes of yes-or-no trials."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import special, supports
from jaxbayes.arrays import Numbers, Shape, as_real
from jaxbayes.distributions.base import Distribution
from jaxbayes.special import Tails
from jaxbayes.supports import Support
from jaxbayes.variates import counts, standard

# The beta-binomial distribution function is a sum over all counts. It is NaN for more than this.
MOST_SUMMED_TRIALS = 10**7


class Trials(Distribution):
    """Trials whose chance of success is given as a probability or as a logit."""

    probs: Numbers
    logits: Numbers

    _domains: ClassVar[dict[str, Support]] = {
        "probs": supports.unit_interval,
        "logits": supports.extended_real,
    }
    _self_checking: ClassVar[tuple[str, ...]] = ("logits",)
    _optional: ClassVar[tuple[str, ...]] = ("probs", "logits")

    def _chances(self) -> tuple[Numbers, Numbers]:
        """The chances of success and of failure."""
        if self.logits is None:
            return self.probs, 1 - self.probs
        return special.logistic(self.logits), special.logistic_rest(self.logits)

    def _log_chances(self) -> tuple[Numbers, Numbers]:
        if self.logits is None:
            return special.log0(self.probs), special.log1m(self.probs)
        return special.log_chances(self.logits)


class Bernoulli(Trials):
    """One trial: 1 with probability `probs`, or 1 / (1 + exp(−logits)), and otherwise 0."""

    _is_finite_outside: ClassVar[bool] = True

    def __init__(self, probs: Numbers = None, *, logits: Numbers = None) -> None:
        self._exactly_one(probs=probs, logits=logits)
        self._set(probs=probs, logits=logits)

    @property
    def support(self) -> Support:
        return supports.boolean

    def _log_prob(self, x: Numbers) -> Numbers:
        if self.logits is not None:
            return _log_bernoulli(x, self.logits)
        log_p, log_q = self._log_chances()
        return jnp.where(x == 1, log_p, log_q)

    def _log_tails(self, x: Numbers) -> Tails:
        log_p, log_q = self._log_chances()
        return log_q + 0 * x, log_p + 0 * x

    def _quantile(self, log_p: Numbers, log_q: Numbers) -> Numbers:
        lower, upper = self._log_tails(0.0)
        return as_real(jnp.where(log_p < log_q, log_p > lower, log_q < upper))

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        return standard.uniform(key, shape) < self._mean()

    def _mean(self) -> Numbers:
        return self._chances()[0]

    def _variance(self) -> Numbers:
        p, q = self._chances()
        return p * q


class Binomial(Trials):
    """The successes in `trials` Bernoulli trials: C(trials, x) pˣ (1 − p)^(trials − x)."""

    trials: Numbers

    _domains: ClassVar[dict[str, Support]] = {
        "trials": supports.nonnegative_integer,
        **Trials._domains,
    }

    def __init__(self, trials: Numbers, probs: Numbers = None, *, logits: Numbers = None) -> None:
        self._exactly_one(probs=probs, logits=logits)
        self._set(trials=trials, probs=probs, logits=logits)

    @property
    def support(self) -> Support:
        return supports.integer_interval(0, self.trials)

    def _log_prob(self, x: Numbers) -> Numbers:
        return special.log_binomial(x, self.trials, *self._chances(), *self._log_chances())

    def _log_tails(self, x: Numbers) -> Tails:
        failures = jnp.maximum(self.trials - x, 1.0)
        chances = *self._log_chances(), *self._chances()
        upper, lower = special.beta_log_tails(x + 1, failures, *chances)
        return lower, upper

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        return counts.binomial(key, self.trials, *self._chances(), shape)

    def _log_prob_positive(self) -> Numbers:
        return special.log1mexp(special.times_log(self.trials, self._log_chances()[1]))

    def _sample_positive(self, key: jax.Array, shape: Shape) -> Numbers:
        """The first success, and the count of those in the trials after it."""
        index_key, count_key = standard.streams(key)
        log_q = self._log_chances()[1]
        hazard = standard.truncated_exponential(index_key, -self.trials * log_q, shape)
        remaining = jnp.maximum(self.trials - 1 - jnp.floor(hazard / -log_q), 0.0)
        return 1 + counts.binomial(count_key, remaining, *self._chances(), shape, self.trials)

    def _mean(self) -> Numbers:
        return self.trials * self._chances()[0]

    def _variance(self) -> Numbers:
        return self._mean() * self._chances()[1]


class BetaBinomial(Distribution):
    """A binomial count whose chance of success is drawn from Beta(alpha, beta)."""

    trials: Numbers
    alpha: Numbers
    beta: Numbers

    _domains: ClassVar[dict[str, Support]] = {
        "trials": supports.nonnegative_integer,
        "alpha": supports.positive,
        "beta": supports.positive,
    }

    def __init__(self, trials: Numbers, alpha: Numbers, beta: Numbers) -> None:
        self._set(trials=trials, alpha=alpha, beta=beta)

    @property
    def support(self) -> Support:
        return supports.integer_interval(0, self.trials)

    def _log_prob(self, x: Numbers) -> Numbers:
        return _log_beta_binomial(x, self.trials, self.alpha, self.beta)

    def _log_tails(self, x: Numbers) -> Tails:
        arguments = jnp.broadcast_arrays(x, self.trials, self.alpha, self.beta)
        return special.from_smaller_tail(*_sum_beta_binomial(*arguments))

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        beta_key, count_key = standard.streams(key)
        logits = standard.beta_logit(beta_key, self.alpha, self.beta, shape)
        return Binomial(self.trials, logits=logits)._sample(count_key, shape)

    def _mean(self) -> Numbers:
        return self.trials * self.alpha / (self.alpha + self.beta)

    def _variance(self) -> Numbers:
        total = self.alpha + self.beta
        return self._mean() * (self.beta / total) * (total + self.trials) / (total + 1)


class Geometric(Distribution):
    """The number of failures before the first success: probs (1 − probs)ˣ, for x = 0, 1, ..."""

    probs: Numbers

    _domains: ClassVar[dict[str, Support]] = {"probs": supports.Interval(0.0, 1.0, is_open=True)}
    _is_finite_outside: ClassVar[bool] = True

    def __init__(self, probs: Numbers) -> None:
        self._set(probs=probs)

    @property
    def support(self) -> Support:
        return supports.nonnegative_integer

    def _log_prob(self, x: Numbers) -> Numbers:
        return special.log(self.probs) + special.times_log(x, special.log1m(self.probs))

    def _log_tails(self, x: Numbers) -> Tails:
        upper = special.times_log(x + 1, special.log1m(self.probs))
        return special.log1mexp(upper), upper

    def _quantile(self, log_p: Numbers, log_q: Numbers) -> Numbers:
        return jnp.maximum(jnp.ceil(log_q / special.log1m(self.probs)) - 1, 0.0)

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        return jnp.floor(standard.exponential(key, shape) * (-1 / special.log1m(self.probs)))

    def _sample_positive(self, key: jax.Array, shape: Shape) -> Numbers:
        return 1 + self._sample(key, shape)

    def _mean(self) -> Numbers:
        return (1 - self.probs) / self.probs

    def _variance(self) -> Numbers:
        return self._mean() / self.probs


def _bernoulli_score(x: Numbers, logits: Numbers) -> Numbers:
    return jnp.where(x == 1, special.logistic_rest(logits), -special.logistic(logits))


@special.with_slopes(None, _bernoulli_score)
def _log_bernoulli(x: Numbers, logits: Numbers) -> Numbers:
    return jnp.where(x == 1, *special.log_chances(logits))


def _log_beta_binomial(k: Numbers, n: Numbers, a: Numbers, b: Numbers) -> Numbers:
    ways = special.log_multichoose(a, k) + special.log_multichoose(b, n - k)
    return ways - special.log_multichoose(a + b, n)


@special.forward_mode
def _sum_beta_binomial(k: Numbers, n: Numbers, a: Numbers, b: Numbers) -> Numbers:
    """The logs of the masses up to k and beyond it, stacked."""
    last = jnp.max(jnp.where(n <= MOST_SUMMED_TRIALS, n, 0.0))

    def add_mass(state: tuple[Numbers, Numbers]) -> tuple[Numbers, Numbers]:
        j, sums = state
        term = _log_beta_binomial(jnp.minimum(j, n), n, a, b)
        belongs = jnp.stack([j <= k, (k < j) & (j <= n)])
        return j + 1, jnp.where(belongs, jnp.logaddexp(sums, term), sums)

    start = (as_real(0.0), jnp.full((2, *k.shape), -np.inf))
    sums = jax.lax.while_loop(lambda state: state[0] <= last, add_mass, start)[1]
    return jnp.where(n <= MOST_SUMMED_TRIALS, sums, np.nan)
