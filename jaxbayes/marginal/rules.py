"""The integration rules: Laplace's method, adaptive Gauss-Hermite quadrature and enumeration."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbayes.arrays import Numbers, get_real_dtype
from jaxbayes.marginal.integrand import Context, Integrand
from jaxbayes.marginal.laplace import Solution, attach_factor, expand_integrand
from jaxbayes.marginal.structure import Blocks, HessianStructure
from jaxbayes.pytree import Pytree, static

MAX_VECTORIZED_TERMS = 2**21
"""More terms than this, over all nodes, are computed in batches and again for the gradient."""


class ContinuousRule(Pytree):
    """Laplace's method, corrected by adaptive quadrature in each block if `node_count` exceeds 1.

    Attributes:
        node_count: The number of nodes for each effect.
    """

    structure: HessianStructure
    blocks: Blocks | None
    node_count: int = static()

    def describe(self, integrand: Integrand) -> str:
        if integrand.is_quadratic:
            return "exact normal integration"
        if self.blocks is None:
            return "Laplace approximation"
        return f"adaptive Gauss-Hermite quadrature with {self.node_count} nodes"

    def integrate(
        self, integrand: Integrand, context: Context, previous: Solution | None = None
    ) -> tuple[Array, Solution | None]:
        """The log integral, and what may be passed as `previous` at nearby parameters."""
        expansion = expand_integrand(integrand, self.structure, context, previous)
        if (blocks := self.blocks) is None:
            return expansion.log_integral, expansion.solution
        nodes, log_weights = build_hermite_rule(self.node_count)
        grid = _build_grid([self.node_count] * blocks.max_size)
        # A smaller block ignores the later axes of the grid, whose weights sum to one.
        noise = jnp.asarray(nodes[grid.T])[blocks.effect_ranks]
        offsets = attach_factor(self.structure, expansion).scale_noise(self.structure, noise)
        center = integrand.compute_terms(context, integrand.split_effects(expansion.mode))

        def compute_log_ratios(offset: Array, noise: Array) -> Array:
            effects = integrand.split_effects(expansion.mode + offset)
            change = integrand.compute_terms(context, effects) - center
            squares = sum_segments(noise**2, blocks.effect_blocks, blocks.count)
            return sum_segments(change, blocks.term_blocks, blocks.count) + squares / 2

        ratios = map_nodes(compute_log_ratios, len(center), offsets.T, noise.T)
        correction = jax.nn.logsumexp(ratios + log_weights[grid].sum(1)[:, None], 0)
        return expansion.log_integral + correction.sum(), expansion.solution


class DiscreteRule(Pytree):
    """A sum over the joint states of each block.

    Attributes:
        lower: The least value of each effect.
        state_counts: The number of its values.
        radices: For each rank within a block, the largest such number.
    """

    blocks: Blocks
    lower: Numbers
    state_counts: Numbers
    radices: tuple[int, ...] = static()

    def describe(self, integrand: Integrand) -> str:
        return "exact enumeration"

    def integrate(
        self, integrand: Integrand, context: Context, previous: None = None
    ) -> tuple[Array, None]:
        log_weights = self.compute_log_weights(integrand, context)
        total = jax.nn.logsumexp(log_weights[:, :-1], 0).sum() + log_weights[0, -1]
        return total + integrand.compute_offset(context), None

    def compute_log_weights(self, integrand: Integrand, context: Context) -> Array:
        """Shape (states, blocks + 1). The last column is the terms that read no effect."""
        blocks = self.blocks
        sizes = sum_segments(jnp.ones(integrand.size, int), blocks.effect_blocks, blocks.count + 1)

        def evaluate(digits: Array) -> Array:
            offsets = digits[blocks.effect_ranks]
            values = self.lower + jnp.minimum(offsets, self.state_counts - 1)
            terms = integrand.compute_terms(context, integrand.split_effects(values))
            # A state must be valid for each effect, and have zeros at the ranks that a block lacks.
            valid_digits = jnp.where(offsets < self.state_counts, offsets, 0)
            is_valid = sum_segments(valid_digits, blocks.effect_blocks, len(sizes)) == digits.sum()
            return jnp.where(is_valid, sum_segments(terms, blocks.term_blocks, len(sizes)), -np.inf)

        return map_nodes(evaluate, len(blocks.term_blocks), _build_grid(self.radices))

    def decode_states(self, states: Array) -> Array:
        """The value of each effect, from the index of a joint state for each block."""
        grid, blocks = jnp.asarray(_build_grid(self.radices)), self.blocks
        return self.lower + grid[states[blocks.effect_blocks], blocks.effect_ranks]


def build_hermite_rule(node_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes and log weights of Gauss-Hermite quadrature for a standard normal expectation."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(node_count)
    log_weights = np.log(weights / math.sqrt(2 * math.pi))
    return nodes.astype(get_real_dtype()), log_weights.astype(get_real_dtype())


def sum_segments(values: Array, segments: Numbers, count: int) -> Array:
    """Values whose segment is `count` or more are dropped."""
    zeros = jnp.zeros(count, values.dtype)
    return zeros.at[segments].add(values, mode="drop", wrap_negative_indices=False)


def map_nodes(function: Callable[..., Array], term_count: int, *arrays: Any) -> Array:
    """`vmap`, in bounded memory."""
    if len(arrays[0]) * term_count <= MAX_VECTORIZED_TERMS:
        return jax.vmap(function)(*arrays)
    return lax.map(lambda row: jax.checkpoint(function, prevent_cse=False)(*row), arrays)


def _build_grid(radices: Any) -> np.ndarray:
    return np.array(list(itertools.product(*map(range, radices))))
