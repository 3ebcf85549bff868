"""Distributions that change how the values of another are observed or arranged."""

import math
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import supports
from jaxbayes.arrays import Numbers, Shape, is_statically_true
from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.custom import Custom
from jaxbayes.errors import InputError
from jaxbayes.pytree import static
from jaxbayes.special import Tails
from jaxbayes.supports import Support
from jaxbayes.variates import standard

# `Ordered` draws unlike elements by rejection. A vector still out of order after this is NaN.
MOST_ORDERING_ROUNDS = 100_000


class Wrapper(Distribution):
    """A distribution that is like its `base`, except where a subclass says otherwise."""

    base: Distribution

    @property
    def support(self) -> Support:
        return self.base.support

    @property
    def event_shape(self) -> Shape:
        return self.base.event_shape

    @property
    def is_proper(self) -> bool:
        return self.base.is_proper

    def _set_base(self, base: Distribution, scalar: bool = False) -> None:
        if not isinstance(base, Distribution):
            raise InputError(f"{self._name} needs a distribution as its base, not {base!r}.")
        if scalar and base.event_shape:
            raise InputError(f"{self._name} needs a distribution of scalars, not {base._name}.")
        self._assign(base=base, expanded=())

    def _arguments(self) -> dict[str, Any]:
        return {"base": self.base, **self.parameters}

    def _batch_shapes(self) -> dict[str, Shape]:
        return {"base": self.base.batch_shape, **super()._batch_shapes()}

    def _formula_domain(self) -> Support | None:
        return None

    def _log_tails(self, x: Numbers) -> Tails:
        return self.base.log_tails(x)

    def _quantile(self, log_p: Numbers, log_q: Numbers) -> Numbers:
        return self.base._quantile(log_p, log_q)

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        return self.base.expand(shape).sample(key)

    def _mean(self) -> Numbers:
        return self.base.mean()

    def _variance(self) -> Numbers:
        return self.base.variance()


class ObservationWrapper(Wrapper):
    """A wrapper that changes how values are observed, and not their distribution."""

    @property
    def observation_shape(self) -> Shape:
        return self.base.observation_shape

    def get_frequencies(self) -> Numbers:
        return self.base.get_frequencies()


class Repeated(ObservationWrapper):
    """Each batch element of `base` counts some number of times, which may be zero."""

    def admits(self, x: Numbers) -> Numbers:
        return self.base.admits(x) | (self._get_counts() == 0)

    def get_frequencies(self) -> Numbers:
        counts, inner = self._get_counts(len(self.observation_shape)), self.base.get_frequencies()
        return counts if inner is None else counts * inner

    def compute_pointwise_log_prob(self, x: Numbers) -> jax.Array:
        if not self.observation_shape:
            return self.log_prob(x)
        terms = self.base.compute_pointwise_log_prob(self._stand_in(x, self._get_counts() != 0))
        terms = self._scale_terms(self._get_counts(len(self.observation_shape)), terms)
        return self._over_batch(terms, self.observation_shape)

    def _get_counts(self, trailing_ndim: int = 0) -> Numbers:
        """The count of each batch element, with further axes of length 1."""
        (counts,) = self.parameters.values()
        return counts.reshape(counts.shape + (1,) * trailing_ndim)

    def _scale_terms(self, counts: Numbers, terms: Numbers) -> Numbers:
        return jnp.where(counts != 0, terms, 0.0)

    def _log_prob(self, x: Numbers) -> Numbers:
        counts = self._get_counts()
        return self._scale_terms(counts, self.base.log_prob(self._stand_in(x, counts != 0)))


class Masked(Repeated):
    """Observations of which some are missing. Those may hold anything, NaN too, and count as 0.

    Args:
        base: The distribution of the values.
        observed: True for each element of the batch that was observed.
    """

    observed: Numbers

    _domains: ClassVar[dict[str, Support]] = {"observed": supports.boolean}

    def __init__(self, base: Distribution, observed: Numbers) -> None:
        self._set_base(base)
        self._set(observed=observed)


class Weighted(Repeated):
    """Observations with frequency weights: each counts as `weights` identical ones.

    `log_prob` is `weights` times that of `base`. Draws, moments and quantiles are those of `base`.

    Args:
        base: The distribution of the values.
        weights: A non-negative number for each element of the batch.
    """

    weights: Numbers

    _domains: ClassVar[dict[str, Support]] = {"weights": supports.nonnegative}

    def __init__(self, base: Distribution, weights: Numbers) -> None:
        self._set_base(base)
        self._set(weights=weights)

    def _scale_terms(self, counts: Numbers, terms: Numbers) -> Numbers:
        return counts * super()._scale_terms(counts, terms)


def reject_observation_wrapper(family: str, name: str, distribution: Distribution) -> None:
    """Raise if an argument of `family` is `Censored`, `Masked` or `Weighted`."""
    for part in distribution.iterate_components():
        if isinstance(part, ObservationWrapper):
            raise InputError(
                f"{family}: {name} cannot be {part._name}. Wrap the whole {family} instead, or "
                f"for missing values use impute=."
            )


class Ordered(Wrapper):
    """The last batch axis of `base` as one vector, restricted to increasing values.

    If the K elements have the same distribution, these are its order statistics, with density
    K! Π f(xₖ). Otherwise that formula is right only up to a factor, which depends on the
    parameters, and `is_proper` is false.
    """

    is_exchangeable: bool = static()

    def __init__(self, base: Distribution) -> None:
        self._set_base(base, scalar=True)
        has_atoms = base.support.is_discrete or isinstance(base.support, supports.ZeroAtomInterval)
        if not base.batch_shape or has_atoms:
            raise InputError(
                "Ordered needs a batch of continuous distributions, such as Normal(0, 1).expand(3)."
            )
        self._assign(is_exchangeable=is_statically_true(_are_alike(base)))

    @property
    def support(self) -> Support:
        element = cast(supports.Interval, self.base.support)
        return supports.OrderedVector(element.hull(keepdims=True))

    @property
    def event_shape(self) -> Shape:
        return self.base.batch_shape[-1:]

    @property
    def is_proper(self) -> bool:
        return self.is_exchangeable and self.base.is_proper

    def _batch_shapes(self) -> dict[str, Shape]:
        return {"base": self.base.batch_shape[:-1]}

    def _log_prob(self, x: Numbers) -> Numbers:
        return jnp.where(_is_increasing(x), self._log_prob_at(None, x), -np.inf)

    def _log_prob_at(self, u: Numbers, x: Numbers) -> Numbers:
        return jnp.sum(self.base.log_prob(x), -1) + math.lgamma(x.shape[-1] + 1)

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        base = self.base.expand(shape + self.event_shape)
        if self.is_exchangeable:
            return jnp.sort(base.sample(key))

        def propose(key: jax.Array) -> tuple[Numbers, Numbers]:
            draws = base.sample(key)
            draws = jnp.where(_are_alike(base), jnp.sort(draws), draws)
            return draws, ~_is_increasing(draws)[..., None]

        wanted = jnp.ones(base.batch_shape, bool)
        return standard.until_accepted(propose, key, wanted, MOST_ORDERING_ROUNDS)

    _mean = Distribution._mean
    _variance = Distribution._variance


def _is_increasing(x: Numbers) -> Numbers:
    return (x[..., 1:] >= x[..., :-1]).all(-1)


def _are_alike(law: Distribution) -> Numbers:
    """Whether the parameters are the same all along the last batch axis."""
    alike = np.True_
    for name, value in law.parameters.items():
        event = law.parameter_supports[name].event_ndim
        if value.ndim > event:
            alike &= (value == value.take(np.array([0]), -1 - event)).all()
    if isinstance(law, Wrapper):
        return alike & _are_alike(law.base)
    if isinstance(law, Custom):  # Its functions may close over a batch of parameters.
        return alike & (math.prod(law.drawn_batch[-1:]) == 1)
    return alike & (len(law.components.batch_shape) < 2 if hasattr(law, "components") else True)
