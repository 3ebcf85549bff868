"""The information of a scalar family with no closed form: the covariance of its score, summed.

A continuous family is integrated over its quantiles, and a discrete one is summed over all but
10⁻¹⁵ of its mass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import special
from jaxbayes.arrays import Numbers, get_epsilon
from jaxbayes.distributions import Distribution, Truncated
from jaxbayes.distributions.moments import tanh_sinh

MAX_TERM_COUNT = 10**6


def integrate_quadratic_form(distribution: Distribution, tangent: Any) -> Numbers:
    """δᵀ I δ, where `tangent` is δ for the parameters of the untruncated distribution."""
    leaves, structure = jax.tree.flatten(distribution)
    leaves = [jnp.broadcast_to(x, distribution.batch_shape) for x in leaves]
    tangents = jnp.stack(
        [jnp.broadcast_to(x, distribution.batch_shape) for x in jax.tree.leaves(tangent)]
    )
    covariance = special.forward_mode(partial(_compute_score_covariance, structure))(*leaves)
    return jnp.sum(tangents[:, None] * covariance * tangents, (0, 1))


def _compute_score_covariance(structure: Any, *leaves: Numbers) -> Numbers:
    distribution = jax.tree.unflatten(structure, leaves)
    # Truncation shifts the score by a constant, which leaves its covariance as it is.
    base = distribution.base if isinstance(distribution, Truncated) else distribution
    count, get_node = _build_nodes(distribution)

    def add_node(k: Numbers, sums: Any) -> Any:
        x, weight = get_node(k)
        score = jnp.stack(jax.tree.leaves(jax.grad(lambda base: base.log_prob(x).sum())(base)))
        score = jnp.where((weight > 0) & jnp.isfinite(score), score, 0.0)
        return sums[0] + weight * score, sums[1] + weight * score[:, None] * score

    zeros = jnp.zeros_like(jnp.stack(jax.tree.leaves(base)))
    start = zeros, zeros[:, None] * zeros
    mean, second_moment = jax.lax.fori_loop(0, jnp.minimum(count, MAX_TERM_COUNT), add_node, start)
    return jnp.where(count > MAX_TERM_COUNT, np.nan, second_moment - mean[:, None] * mean)


def _build_nodes(distribution: Any) -> tuple[Numbers, Callable[[Numbers], tuple[Numbers, Numbers]]]:
    """The number of nodes, and a function that gives the k-th with its weight."""
    if not distribution.support.is_discrete:
        rule = tanh_sinh(3.125 if get_epsilon() < 1e-10 else 2.25)
        log_p, log_q, log_weights = map(jnp.asarray, rule)
        return len(log_p), lambda k: (
            distribution._quantile(log_p[k], log_q[k]),
            jnp.exp(log_weights[k]),
        )
    low, high = distribution.support.low, distribution.support.high
    if distribution.support.upper is None:
        high = jax.lax.stop_gradient(distribution).quantile(1 - 4 * get_epsilon())

    def get_discrete_node(k: Numbers) -> tuple[Numbers, Numbers]:
        x = jnp.minimum(low + k, high)
        return x, jnp.exp(distribution.log_prob(x)) * (low + k <= high)

    return jnp.minimum(jnp.max(high - low), MAX_TERM_COUNT).astype(int) + 1, get_discrete_node
