"""Finite mixtures."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import special, supports
from jaxbayes.arrays import Numbers, Shape, as_real
from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.stacked import stack_components
from jaxbayes.distributions.truncated import Truncated
from jaxbayes.distributions.wrappers import Wrapper
from jaxbayes.errors import InputError
from jaxbayes.special import Tails
from jaxbayes.supports import Support
from jaxbayes.variates import counts, standard

# For many values, a few components are taken one at a time, which spares a large table in memory.
FEW_COMPONENTS, MANY_VALUES = 4, 2**14


class Mixture(Distribution):
    """A value from component k with probability `weights[..., k]`: Σ weightsₖ fₖ(x).

    Args:
        weights: Probabilities that sum to 1 along their last axis.
        components: A list of distributions on one kind of support, or one distribution whose last
            batch axis runs over the components.
    """

    weights: Numbers
    components: Distribution

    _domains: ClassVar[dict[str, Support]] = {"weights": supports.simplex}

    def __init__(self, weights: Numbers, components: Distribution | Sequence[Distribution]) -> None:
        components = stack_components("Mixture", "components", components)
        self._assign(components=components)
        self._set(weights=weights)
        if components.batch_shape[-1:] != self.weights.shape[-1:]:
            raise InputError(
                f"Mixture: weights has shape {self.weights.shape} and components has batch shape "
                f"{components.batch_shape}. Their last axes must be of the same length."
            )

    @property
    def support(self) -> Support:
        return self.components.support.hull()

    @property
    def event_shape(self) -> Shape:
        return self.components.event_shape

    @property
    def is_proper(self) -> bool:
        return self.components.is_proper

    def admits(self, x: Numbers) -> Numbers:
        return self.components.admits(self._for_each(as_real(x))).any(-1)

    def get_frequencies(self) -> Numbers:
        frequencies = self.components.get_frequencies()
        if frequencies is None or self.components.observation_shape:
            return None
        return jnp.atleast_1d(frequencies).max(-1)

    def _arguments(self) -> dict[str, Any]:
        return {**self.parameters, "components": self.components}

    def _batch_shapes(self) -> dict[str, Shape]:
        return {"components": self.components.batch_shape[:-1], **super()._batch_shapes()}

    def _formula_domain(self) -> None:
        return None

    def _for_each(self, x: Numbers) -> Numbers:
        """Values with an axis to broadcast against the components."""
        return x.reshape(*x.shape[: x.ndim - len(self.event_shape)], 1, *self.event_shape)

    def _log_prob(self, x: Numbers) -> Numbers:
        size, parts = self.weights.shape[-1], self.components
        is_plain = parts.parameters and not isinstance(parts, Wrapper | Mixture)
        if not (is_plain and size <= FEW_COMPONENTS and x.size >= MANY_VALUES):
            return special.log_sum_exp(parts.log_prob(self._for_each(x)), self.weights)
        each = [parts._last_batch_element(k).log_prob(x) for k in range(size)]
        return special.log_sum_exp_of_each(each, [self.weights[..., k] for k in range(size)])

    def _log_tails(self, x: Numbers) -> Tails:
        tails = self.components.log_tails(self._for_each(x))
        return special.from_smaller_tail(*(special.log_sum_exp(t, self.weights) for t in tails))

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        choice_key, draw_key = standard.streams(key)
        chosen = counts.categorical(choice_key, self.weights, shape)
        draws = self.components.expand(shape + self.weights.shape[-1:]).sample(draw_key)
        return select_components(draws, chosen.reshape(shape))

    def _mean(self) -> Numbers:
        if isinstance(self.support, supports.Circle):
            return self._pool_moments()[0]
        return pool_moments(self.weights, self.components.mean(), 0.0, len(self.event_shape))[0]

    def _variance(self) -> Numbers:
        return self._pool_moments()[1]

    def _pool_moments(self) -> tuple[Numbers, Numbers]:
        moments = self.components.mean(), self.components.variance()
        if isinstance(self.support, supports.Circle):
            return pool_circular_moments(self.weights, *moments)
        return pool_moments(self.weights, *moments, len(self.event_shape))

    def _moments_between(self, low: Numbers, high: Numbers) -> tuple[Numbers, Numbers]:
        # A component may have no mass in the interval, which the constructor would refuse.
        ends = {"low": low, "high": high}
        ends = {name: None if end is None else end[..., None] for name, end in ends.items()}
        parts = Truncated(self.components).replace(**ends)
        shares = jax.nn.softmax(special.log0(self.weights) + parts.log_mass())
        return pool_moments(shares, *parts._moments())


def select_components(draws: Numbers, indices: Numbers) -> jax.Array:
    """The indexed component of `draws`, whose component axis follows the axes of `indices`."""
    expanded = indices.reshape(indices.shape + (1,) * (draws.ndim - indices.ndim))
    return jnp.take_along_axis(draws, expanded, indices.ndim).squeeze(indices.ndim)


def pool_moments(
    weights: Numbers, means: Numbers, variances: Numbers, event_ndim: int = 0
) -> tuple[Numbers, Numbers]:
    """The laws of total expectation and total variance."""
    axis = -1 - event_ndim
    weights = weights.reshape(weights.shape + (1,) * event_ndim)
    means = jnp.where(weights > 0, means, 0.0)
    mean = jnp.sum(weights * means, axis, keepdims=True)
    spreads = jnp.where(variances == np.inf, np.inf, variances + (means - mean) ** 2)
    spreads = jnp.where(jnp.isinf(mean), np.inf, spreads)
    return mean.squeeze(axis), jnp.sum(weights * jnp.where(weights > 0, spreads, 0.0), axis)


def pool_circular_moments(
    weights: Numbers, directions: Numbers, variances: Numbers
) -> tuple[Numbers, Numbers]:
    """The mean direction and circular variance of a mixture along the last axis."""
    lengths = weights * (1 - variances)
    sine, cosine = ((lengths * f(directions)).sum(-1, keepdims=True) for f in (jnp.sin, jnp.cos))
    direction = jnp.arctan2(sine, cosine)
    between = 2 * lengths * jnp.sin((directions - direction) / 2) ** 2
    return direction[..., 0], jnp.sum(weights * variances + between, -1)
