"""The negative Hessian of the integrand in the effects: sparse, with a dense border.

No term reads two effects of one color. So the second derivative of the vector of terms along two
colors holds one entry of the Hessian for each term, and crossed factors need one color each.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbayes.marginal.cholesky import (
    SparseFactor,
    factorize_sparse,
    invert_from_cholesky,
    solve_lower,
)
from jaxbayes.marginal.integrand import Context, Integrand
from jaxbayes.marginal.structure import HessianStructure
from jaxbayes.pytree import Pytree


class Hessian(Pytree):
    """A symmetric matrix [[A, B], [Bᵀ, C]], with the effects in their own order.

    Attributes:
        entries: Those of A, at the rows and columns of the structure.
        border: The columns of the dense effects, which hold B and C.
    """

    entries: Array
    border: Array

    def get_diagonal(self, structure: HessianStructure) -> Array:
        dense = structure.dense_indices
        return self.entries[: structure.size].at[dense].set(self.border[dense].diagonal())

    def add_diagonal(self, structure: HessianStructure, diagonal: Array) -> "Hessian":
        dense = structure.dense_indices
        border = self.border.at[dense, np.arange(len(dense))].add(diagonal[dense])
        return Hessian(self.entries.at[: structure.size].add(diagonal), border)


class Factor(Pytree):
    """The factorization of a `Hessian`.

    Attributes:
        sparse: That of A.
        coupling: A⁻¹ B.
        schur: The lower Cholesky factor of C − Bᵀ A⁻¹ B.
    """

    sparse: SparseFactor
    coupling: Array
    schur: Array

    def compute_log_determinant(self, structure: HessianStructure) -> Array:
        """It is not finite unless the matrix is positive definite."""
        dense = 2 * jnp.log(self.schur.diagonal()).sum()
        return self.sparse.compute_log_determinant(structure.elimination) + dense

    def solve(self, structure: HessianStructure, rhs: Array) -> Array:
        """H⁻¹ rhs, for a vector or for columns."""
        columns = rhs.reshape(len(rhs), -1)
        x = self.sparse.solve(structure.elimination, columns)
        if len(dense := structure.dense_indices):
            reduced = solve_lower(self.schur, columns[dense] - self.coupling.T @ columns)
            x = self._substitute_border(structure, x, reduced)
        return x.reshape(rhs.shape)

    def scale_noise(self, structure: HessianStructure, noise: Array) -> Array:
        """R noise, for columns of noise, where R Rᵀ = H⁻¹."""
        x, dense = self.sparse.scale_noise(structure.elimination, noise), structure.dense_indices
        return self._substitute_border(structure, x, noise[dense]) if len(dense) else x

    def differentiate_log_determinant(self, structure: HessianStructure) -> Hessian:
        """The gradient of log det H: the inverse, doubled where an entry stands for two."""
        entries = self.sparse.differentiate_log_determinant(structure.elimination)
        if not len(dense := structure.dense_indices):
            return Hessian(entries, self.coupling)
        inverse = invert_from_cholesky(self.schur)
        product = self.coupling @ inverse
        correction = jnp.sum(product[structure.rows] * self.coupling[structure.columns], 1)
        entries += jnp.where(structure.rows == structure.columns, 1, 2) * correction
        return Hessian(entries.at[dense].set(0), (-2 * product).at[dense].set(inverse))

    def _substitute_border(self, structure: HessianStructure, x: Array, reduced: Array) -> Array:
        part = solve_lower(self.schur, reduced, transpose=True)
        return (x - self.coupling @ part).at[structure.dense_indices].set(part)


def factorize_hessian(structure: HessianStructure, hessian: Hessian) -> Factor:
    dense, plan = structure.dense_indices, structure.elimination
    if not len(dense):
        return Factor(factorize_sparse(plan, hessian.entries), hessian.border, jnp.zeros((0, 0)))
    sparse = factorize_sparse(plan, hessian.entries.at[dense].set(1))
    border = hessian.border.at[dense].set(0)
    coupling = sparse.solve(plan, border)
    schur = hessian.border[dense] - border.T @ coupling
    return Factor(sparse, coupling, lax.linalg.cholesky(schur))


def compute_gradient(integrand: Integrand, context: Context, point: Array) -> tuple[Array, Array]:
    """The value of the integrand and its gradient in the effects."""
    return jax.value_and_grad(
        lambda x: integrand.compute_total(context, integrand.split_effects(x))
    )(point)


def compute_hessian(
    integrand: Integrand, structure: HessianStructure, context: Context, point: Array
) -> Hessian:
    effects = integrand.split_effects(point)
    entries, border = jnp.zeros(len(structure.rows)), jnp.zeros((integrand.size, 0))

    def select(vector: Array, is_dense: bool) -> dict[str, Array]:
        parts = integrand.split_effects(vector).items()
        return {name: x for name, x in parts if (name in structure.dense_names) == is_dense}

    def differentiate_terms(sparse: dict[str, Array], direction: Array) -> Array:
        return jax.jvp(
            lambda x: integrand.compute_terms(context, effects | x),
            (sparse,),
            (select(direction, False),),
        )[1]

    def differentiate_twice(first: Array, second: Array) -> Array:
        return jax.jvp(
            lambda x: differentiate_terms(x, first),
            (select(point, False),),
            (select(second, False),),
        )[1]

    def multiply(direction: Array) -> Array:
        def compute_slopes(dense: dict[str, Array]) -> Array:
            gradient = jax.grad(lambda x: integrand.compute_total(context, x))(effects | dense)
            return integrand.join_effects(gradient)

        return -jax.jvp(compute_slopes, (select(point, True),), (select(direction, True),))[1]

    if count := structure.color_count:
        directions = (structure.colors == np.arange(count)[:, None]).astype(point.dtype)
        second = jax.vmap(jax.vmap(differentiate_twice, (None, 0)), (0, None))(*[directions] * 2)
        pairs = jnp.concatenate([second[k, : k + 1] for k in range(count)])
        entries = entries.at[structure.term_entries].add(
            -pairs, mode="drop", wrap_negative_indices=False
        )
    if len(dense := structure.dense_indices):
        border = jax.vmap(multiply, 0, 1)(jax.nn.one_hot(dense, integrand.size, dtype=point.dtype))
    return Hessian(entries, border)
