"""Wishart conditionals: each child is normal, with c · X as its precision or covariance."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxbayes import distributions as dist
from jaxbayes import special
from jaxbayes.conjugacy.axes import Index, find_index_dependence
from jaxbayes.conjugacy.base import (
    Conditional,
    NotConjugateError,
    Use,
    compute_residual,
    find_uses,
    invert_matrix,
    mask_missing,
)
from jaxbayes.conjugacy.graph import FactorGraph
from jaxbayes.model.trace import Values

SLOTS: dict[type | None, str] = {dist.Wishart: "precision", dist.InverseWishart: "cov"}


@dataclass(frozen=True, eq=False)
class WishartConditional(Conditional):
    """Each child adds one degree of freedom, and its r rᵀ to the scale matrix or to its inverse."""

    is_inverse: bool

    @property
    def family(self) -> str:
        return "inverse Wishart" if self.is_inverse else "Wishart"

    def compute_distribution(self, values: Values, data: Any) -> dist.Distribution:
        prior = self.graph.terms[self.names[0]].slots
        df, scale = self.graph.evaluate((prior["df"], prior["scale"]), values, data)
        df, scatter = (
            df + jnp.zeros(self.shape[:-2]),
            scale if self.is_inverse else invert_matrix(scale),
        )
        for use in self.uses:
            if use.slot != "value":
                count, term_scatter = self._compute_statistics(use, values, data)
                df, scatter = df + count, scatter + term_scatter
        if self.is_inverse:
            return dist.InverseWishart(df, scatter)
        return dist.Wishart(df, invert_matrix(scatter))

    def _compute_statistics(self, use: Use, values: Values, data: Any) -> tuple[Array, Array]:
        """The children of each matrix, counted, and the sum of their r rᵀ over their multiple c."""
        compute_slots = self.graph.build_function(use.term.slots, self.names, values, data)
        ones = jnp.ones(self.shape)
        slots = compute_slots({self.names[0]: ones})
        r, c = compute_residual(use.term, slots), slots[use.slot].ravel()[0]

        def sum_outer_products(vectors: Array) -> Array:
            """Σ c v vᵀ, as the gradient of Σ vᵀ (c X) v."""

            def compute_quadratic_form(x: Array) -> Array:
                matrix = compute_slots({self.names[0]: x})[use.slot]
                return jnp.sum(vectors * special.apply(matrix, vectors))

            return jax.grad(compute_quadratic_form)(ones)

        count = sum_outer_products(mask_missing(slots, jnp.ones(r.shape), 1))[..., 0, 0] / c
        return count, sum_outer_products(r) / (c**2 if self.is_inverse else 1)


def prove_wishart(graph: FactorGraph, name: str) -> WishartConditional:
    """The conditional of a positive definite parameter."""
    uses, variable, prior = (
        find_uses(graph, [name]),
        graph.parameters[name],
        graph.terms[name].family,
    )
    if prior not in SLOTS:
        raise NotConjugateError("its prior is neither Wishart nor inverse Wishart")
    indices = find_index_dependence(graph.jaxpr, variable)
    for use in uses:
        if use.term.name == name:
            continue
        if (use.term.family, use.slot) != (dist.MultivariateNormal, SLOTS[prior]):
            raise use.build_mismatch_error()
        # The last two axes must be those of X, and no others may vary along them.
        matrix = use.term.slots[use.slot]
        ndim, rank = len(variable.shape), len(matrix.shape)
        matrix_indices = [indices[matrix].get(axis) for axis in range(ndim)]
        is_whole = matrix_indices[-2:] == [Index((rank - 2,)), Index((rank - 1,))] and all(
            n == 1 or (index is not None and all(axis < rank - 2 for axis in index.axes))
            for n, index in zip(variable.shape[:-2], matrix_indices, strict=False)
        )
        use.require(is_whole and use.form.is_uniform and use.form.power == 1, "a multiple of it")
    return WishartConditional(graph, (name,), uses, prior is dist.InverseWishart)
