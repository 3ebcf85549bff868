"""The Hessian of many observations by the chain rule through their family's parameters: Jᵀ W J.

Differentiating a log density along each of p directions repeats its whole formula p times. But one
observation's term depends on only a few numbers η, so its gradient g and Hessian W in η are
computed once, and each direction then costs a product for each of those.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxbayes.distributions import Custom, Distribution, Mixture


def is_elementwise(distribution: Distribution) -> bool:
    """Whether each term of the log density depends on one element of each parameter."""
    if distribution.event_shape or isinstance(distribution, Custom | Mixture):
        return False
    is_scalar = all(support.event_ndim == 0 for support in distribution.parameter_supports.values())
    return is_scalar and (not hasattr(distribution, "base") or is_elementwise(distribution.base))


@jax.custom_jvp
def second_order_log_prob(distribution: Distribution, x: Array) -> Array:
    """`log_prob(x)` of an elementwise distribution, with exact first and second derivatives."""
    return distribution.log_prob(x)


@partial(second_order_log_prob.defjvp, symbolic_zeros=True)
def _compute_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    leaves, structure = jax.tree.flatten(primals)
    constants = jax.lax.stop_gradient(leaves)
    nonzero_tangents = {
        i: t for i, t in enumerate(jax.tree.leaves(tangents)) if not isinstance(t, SymbolicZero)
    }

    def log_prob(leaves: list[Array]) -> Array:
        distribution, x = jax.tree.unflatten(structure, leaves)
        return distribution.log_prob(x)

    def compute_partial(function: Any, i: int, leaves: list[Array]) -> Array:
        def replace_leaf(leaf: Array) -> Array:
            return function([*leaves[:i], leaf, *leaves[i + 1 :]])

        return jax.jvp(replace_leaf, (leaves[i],), (jnp.ones_like(leaves[i]),))[1]

    g = {i: compute_partial(log_prob, i, constants) for i in nonzero_tangents}
    W = {
        (i, j): compute_partial(partial(compute_partial, log_prob, i), j, constants)
        for i in nonzero_tangents
        for j in nonzero_tangents
        if i <= j
    }
    # Without the barrier XLA would fuse these into the loop over directions, and so repeat them.
    g, W = jax.lax.optimization_barrier((g, W))
    # The differences are zero, but their derivatives are not.
    partials = {
        i: g[i]
        + sum(W[min(i, j), max(i, j)] * (leaves[j] - constants[j]) for j in nonzero_tangents)
        for i in nonzero_tangents
    }
    return log_prob(constants), sum(
        partials[i] * tangent for i, tangent in nonzero_tangents.items()
    )  # type: ignore[return-value]
