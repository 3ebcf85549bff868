"""Slice sampling, with stepping out and shrinkage (Neal 2003, figures 3 and 5)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbayes.arrays import Numbers
from jaxbayes.kernels.base import Info, Kernel, LogDensityFunction
from jaxbayes.kernels.metrics import DiagonalMetric, Metric
from jaxbayes.kernels.point import Point
from jaxbayes.pytree import static
from jaxbayes.variates.standard import uniform

type LineDensity = Callable[[Array], Array]
"""The log density at a signed distance from the current position."""


class Slice(Kernel[Point]):
    """Along each whitened axis in turn, draw uniformly from where the density is above a level.

    The position is a vector. It may also be a batch of independent vectors, if the log density
    gives one value for each: they are then updated in parallel.

    Attributes:
        step_size: The width of the first interval, and of each step outwards. Too small a width
            costs steps in proportion, and too large a one only its logarithm.
        metric: The map that whitens the position.
        max_steps: The maximum number of steps outwards, on both sides together.
        max_shrinks: The maximum number of shrinkage steps. After that the chain stays where it is.
    """

    step_size: Numbers = 4.0
    metric: Metric = DiagonalMetric()
    max_steps: int = static(default=64)
    max_shrinks: int = static(default=128)

    def init(self, log_density: LogDensityFunction, position: Array) -> Point:
        return Point.at(log_density, position)

    def step(self, key: Array, log_density: LogDensityFunction, state: Point) -> tuple[Point, Info]:
        dimension = state.position.shape[-1]

        def update_axis(axis: Any, carry: tuple[Point, Array]) -> tuple[Point, Array]:
            (x, log_p), evaluations = carry
            direction = self.metric.colour(self.step_size * (jnp.arange(dimension) == axis))
            distance, log_p, count = self.along(
                jax.random.fold_in(key, axis),
                lambda t: log_density(x + t[..., None] * direction),
                log_p,
            )
            return Point(x + distance[..., None] * direction, log_p), evaluations + count

        state, evaluations = lax.fori_loop(0, dimension, update_axis, (state, jnp.zeros((), int)))
        return state, {"n_steps": evaluations}

    def along(self, key: Array, line: LineDensity, log_p: Array) -> tuple[Array, Array, Array]:
        """One update on a line: the distance in widths, the log density there, and the cost."""
        interval_key, shrink_key = jax.random.split(key)
        u, offset, share = uniform(interval_key, (3, *log_p.shape))
        level = log_p + jnp.log1p(-u)
        # Sharing the steps at random between the sides is what keeps a bounded search reversible.
        max_left_steps = jnp.floor(self.max_steps * share)
        left, left_count = _step_out(line, level, -offset, -1, max_left_steps)
        right, right_count = _step_out(
            line, level, 1 - offset, 1, self.max_steps - 1 - max_left_steps
        )

        def shrink(carry: Any) -> Any:
            trial_count, left, right, is_found, distance, log_p = carry
            u = uniform(jax.random.fold_in(shrink_key, trial_count), level.shape)
            trial = left + u * (right - left)
            trial_log_p = line(trial)
            is_new = ~is_found & (trial_log_p >= level)
            return (
                trial_count + 1,
                jnp.where(trial < 0, trial, left),
                jnp.where(trial < 0, right, trial),
                is_found | is_new,
                jnp.where(is_new, trial, distance),
                jnp.where(is_new, trial_log_p, log_p),
            )

        trial_count, *_, distance, log_p = lax.while_loop(
            lambda carry: (carry[0] < self.max_shrinks) & ~jnp.all(carry[3]),
            shrink,
            (0, left, right, jnp.zeros(level.shape, bool), jnp.zeros_like(level), log_p),
        )
        return distance, log_p, left_count + right_count + trial_count


def _step_out(
    line: LineDensity, level: Array, end: Array, step: int, max_steps: Array
) -> tuple[Array, Array]:
    """Move an end of the interval until it is outside the slice, or has taken its steps."""

    def extend_interval(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        steps, end, is_inside = carry
        is_inside &= (steps < max_steps) & (line(end) >= level)
        return steps + 1, end + step * is_inside, is_inside

    start = jnp.zeros((), int), end, jnp.ones(end.shape, bool)
    steps, end, _ = lax.while_loop(lambda carry: jnp.any(carry[2]), extend_interval, start)
    return end, steps
