"""Exact updates of integers that have few possible values."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbayes.arrays import Numbers
from jaxbayes.kernels.base import Info, Kernel, LogDensityFunction
from jaxbayes.kernels.point import Point
from jaxbayes.pytree import static
from jaxbayes.variates.standard import uniform


class Enumeration(Kernel[Point]):
    """For each element in turn, evaluate the density at all its values, and draw one of them.

    The position is a vector of integers. It may also be a batch of independent vectors, if the log
    density gives one value for each: they are then updated in parallel.

    Attributes:
        low: The minimum value of the elements.
        count: How many values each may take.
        at_once: How many values are evaluated together, which bounds the memory.
    """

    low: Numbers
    count: int = static()
    at_once: int = static(default=256)

    def init(self, log_density: LogDensityFunction, position: Array) -> Point:
        return Point.at(log_density, position)

    def step(self, key: Array, log_density: LogDensityFunction, state: Point) -> tuple[Point, Info]:
        dimension = state.position.shape[-1]

        def update_element(element: Any, state: Point) -> Point:
            def set_element(value: Array) -> Array:
                changed = (self.low + value).astype(state.position.dtype)
                is_changed = dimension == 1 or jnp.arange(dimension) == element
                return jnp.where(is_changed, changed, state.position)

            log_p = lax.map(
                lambda value: log_density(set_element(value)),
                jnp.arange(self.count),
                batch_size=self.at_once,
            )
            chosen = sample_categorical(jax.random.fold_in(key, element), log_p)
            chosen_log_p = jnp.take_along_axis(log_p, chosen[None], 0)[0]
            return Point(set_element(chosen[..., None]), chosen_log_p)

        if dimension == 1:
            return update_element(0, state), {}
        return lax.fori_loop(0, dimension, update_element, state), {}


def sample_categorical(key: Array, log_weights: Array) -> Array:
    """Draw an index along the first axis by inversion. A NaN has the weight zero."""
    log_weights = jnp.where(jnp.isnan(log_weights), -jnp.inf, log_weights)
    weights = jnp.exp(log_weights - log_weights.max(0))
    total, cumulative = lax.scan(lambda sum, w: (sum + w,) * 2, jnp.zeros_like(weights[0]), weights)
    return jnp.sum(cumulative < (1 - uniform(key, total.shape)) * total, 0)
