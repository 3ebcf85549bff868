"""Normal conditionals: every term is normal, with a residual that is affine in x."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes import distributions as dist
from jaxbayes import special
from jaxbayes._jaxpr.compilation import use_full_precision
from jaxbayes.conjugacy.base import (
    Conditional,
    Slots,
    Use,
    compute_precision,
    compute_residual,
    find_uses,
    mask_missing,
)
from jaxbayes.conjugacy.blocks import IndependentBlocks, find_independent_blocks
from jaxbayes.conjugacy.graph import FactorGraph
from jaxbayes.model.trace import Values
from jaxbayes.variates import standard


@dataclass(frozen=True, eq=False)
class NormalConditional(Conditional):
    """Terms −½ rᵀ W r with r = r₀ + J x give the precision Σ JᵀW J and the shift −Σ JᵀW r₀.

    The variables are stored as the rows of a matrix: a row for each independent part of one
    variable, or a single row with all the elements of several.
    """

    blocks: IndependentBlocks | None

    @property
    def row_count(self) -> int:
        return self.blocks.row_count if self.blocks else 1

    @property
    def column_count(self) -> int:
        return (
            sum(math.prod(self.graph.parameters[name].shape) for name in self.names)
            // self.row_count
        )

    @property
    def family(self) -> str:
        return "normal" if self.column_count == 1 else "multivariate normal"

    def compute_distribution(self, values: Values, data: Any) -> dist.Distribution:
        precision, shift = self.compute_natural_parameters(values, data)
        if self.column_count == 1:
            return dist.Normal(shift / precision[..., 0], jax.lax.rsqrt(precision[..., 0]))
        factor = jnp.linalg.cholesky(precision)
        mean = special.solve_lower(factor, special.solve_lower(factor, shift), transpose=True)
        return dist.MultivariateNormal(mean, precision=precision)

    def sample(self, key: Array, values: Values, data: Any) -> dict[str, Array]:
        """With the precision L Lᵀ, a draw is L⁻ᵀ (L⁻¹ shift + z), from one factorisation."""
        if self.column_count == 1:
            return super().sample(key, values, data)
        precision, shift = self.compute_natural_parameters(values, data)
        factor = jax.lax.linalg.cholesky(precision, symmetrize_input=False)
        whitened = special.solve_lower(factor, shift) + standard.normal(key, shift.shape)
        return self.unpack_values(special.solve_lower(factor, whitened, transpose=True))

    def unpack_values(self, draw: Array) -> dict[str, Array]:
        if self.blocks:
            return {self.names[0]: self.blocks.from_rows(draw)}
        shapes = {name: self.graph.parameters[name].shape for name in self.names}
        parts = jnp.split(draw.ravel(), np.cumsum([math.prod(s) for s in shapes.values()])[:-1])
        return {name: x.reshape(shapes[name]) for name, x in zip(shapes, parts, strict=True)}

    def compute_natural_parameters(self, values: Values, data: Any) -> tuple[Array, Array]:
        """The precision matrix of each row, and that matrix times the row's mean."""
        shift = jnp.zeros((self.row_count, self.column_count))
        precision = jnp.zeros((*shift.shape, self.column_count))
        for use in self.uses:
            term_precision, term_shift = self._compute_contribution(use, values, data)
            precision, shift = precision + term_precision, shift + term_shift
        return precision, shift

    def _compute_contribution(self, use: Use, values: Values, data: Any) -> tuple[Array, Array]:
        compute_slots = self.graph.build_function(use.term.slots, self.names, values, data)
        origin = jnp.zeros((self.row_count, self.column_count))
        offset, apply_jacobian = jax.linearize(
            lambda x: compute_residual(use.term, compute_slots(self.unpack_values(x))), origin
        )
        transpose = jax.linear_transpose(apply_jacobian, origin)
        common, apply_weights = _factor_weights(compute_slots(self.unpack_values(origin)))

        # No term depends on two rows, so one direction gives a column of every row's matrix.
        def compute_column(direction: Array) -> Array:
            return transpose(apply_weights(apply_jacobian(origin + direction)))[0]

        with use_full_precision():
            precision = jax.vmap(compute_column, out_axes=-1)(jnp.eye(self.column_count))
            return common * precision, -common * transpose(apply_weights(offset))[0]


def _factor_weights(slots: Slots) -> tuple[Any, Callable[[Array], Array]]:
    """W as a number times a linear map. With one scale for all, JᵀJ depends on the data alone."""
    if "scale" not in slots:
        matrix = compute_precision(slots)
        return 1.0, lambda r: special.apply(matrix, r)
    weight = 1 / jnp.square(slots["scale"])
    if weight.size == 1:
        return weight.reshape(()), lambda r: r
    return 1.0, lambda r: mask_missing(slots, weight) * r


def prove_normal(graph: FactorGraph, names: tuple[str, ...]) -> NormalConditional:
    """The joint conditional of parameters on the real line."""
    uses = find_uses(graph, names)
    for use in uses:
        is_normal = use.term.family in (dist.Normal, dist.MultivariateNormal)
        is_location = is_normal and use.forms.keys() <= {"value", "loc"}
        if not is_location and (use.term.family, use.slot) != (dist.LogNormal, "loc"):
            raise use.build_mismatch_error()
        use.require(all(form.is_affine for form in use.forms.values()), "linear in it")
    blocks = find_independent_blocks(graph, names[0]) if len(names) == 1 else None
    return NormalConditional(graph, names, uses, blocks)
