"""Quantiles that have no closed form, found from the distribution function."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import special
from jaxbayes.arrays import Numbers, get_max_float, get_min_normal_float


def normal(log_p: Numbers, log_q: Numbers) -> Numbers:
    """The standard normal quantile that has these two tails."""
    is_lower = log_p < log_q
    z = special.normal_tail_quantile(jnp.where(is_lower, log_p, log_q))
    return jnp.where(is_lower, -z, z)


def continuous(distribution: Any, log_p: Numbers, log_q: Numbers) -> Numbers:
    """Newton's method on the smaller tail, with derivatives by the implicit function theorem."""
    shape = np.broadcast_shapes(np.shape(log_p), np.shape(log_q), distribution.batch_shape)
    is_lower = log_p < log_q

    def miss(x: Numbers) -> Numbers:
        lower, upper = distribution.log_tails(x)
        return jnp.where(is_lower, lower - log_p, log_q - upper)

    def solve(_: Any, start: Numbers) -> Numbers:
        return _search(*jax.lax.stop_gradient((distribution, log_p, log_q, start)))

    rough = distribution._rough_quantile(normal(log_p, log_q), log_p, log_q)
    start = jax.lax.stop_gradient(jnp.broadcast_to(jnp.asarray(rough, float), shape))
    return jax.lax.custom_root(miss, start, solve, lambda slope, y: y / slope(jnp.ones_like(y)))


def discrete(distribution: Any, log_p: Numbers, log_q: Numbers) -> Numbers:
    """Bisection on the smaller tail."""
    distribution, log_p, log_q = jax.lax.stop_gradient((distribution, log_p, log_q))
    shape = np.broadcast_shapes(np.shape(log_p), np.shape(log_q), distribution.batch_shape)

    def has_reached(k: Numbers) -> Numbers:
        lower, upper = distribution.log_tails(k)
        return jnp.where(log_p < log_q, lower >= log_p, upper <= log_q)

    support = distribution.support
    ends = (support.low, jnp.minimum(support.high, math.sqrt(get_max_float())))
    return special.first_integer(has_reached, *(jnp.full(shape, end, float) for end in ends))


def _search(distribution: Any, log_p: Numbers, log_q: Numbers, start: Numbers) -> Numbers:
    support, is_lower = distribution.support, log_p < log_q

    def miss_and_slope(u: Numbers) -> tuple[Numbers, Numbers]:
        x = support.spread(u)
        lower, upper = distribution.log_tails(x)
        log_density = distribution.log_prob(x) + support.log_spread_slope(x)
        slope = jnp.exp(log_density - jnp.where(is_lower, lower, upper))
        return jnp.where(is_lower, lower - log_p, log_q - upper), slope

    u = jnp.nan_to_num(support.unspread(start))
    return support.spread(
        special.newton_in_bracket(miss_and_slope, u, -math.log(get_min_normal_float()))
    )
