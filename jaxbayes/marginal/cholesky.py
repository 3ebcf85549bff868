"""The numerical side of a sparse factorization A = L D Lᵀ, with a dense core."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbayes.marginal.elimination import Elimination
from jaxbayes.pytree import Pytree

MIN_PANELED_SIZE, PANEL_COUNT = 500, 4
"""Inverting a large core in this many panels of columns takes 47% of the operations."""


class SparseFactor(Pytree):
    """A factorization. It holds NaN or a negative pivot if the matrix is not positive definite.

    Attributes:
        slots: The diagonal D, with 1 for the core, and then the sparse columns of L D.
        core: The lower Cholesky factor of the core's Schur complement.
    """

    slots: Array
    core: Array

    def compute_log_determinant(self, plan: Elimination) -> Array:
        return jnp.log(self.slots[: plan.size]).sum() + 2 * jnp.log(self.core.diagonal()).sum()

    def solve(self, plan: Elimination, rhs: Array) -> Array:
        """A⁻¹ rhs, for `rhs` of shape (size, columns)."""

        def substitute(x: Array, chunk: Array) -> Array:
            change = self._get_multipliers(chunk) * _take(x, chunk[2])
            return _add(x, chunk[1], -change)

        x = _run_chunks(substitute, rhs, plan.columns) / self.slots[: plan.size, None]
        return self._substitute_backward(plan, x, lambda part: solve_lower(self.core, part))

    def scale_noise(self, plan: Elimination, noise: Array) -> Array:
        """R noise, where R Rᵀ = A⁻¹."""
        x = noise * lax.rsqrt(self.slots[: plan.size, None])
        return self._substitute_backward(plan, x, lambda part: part)

    def differentiate_log_determinant(self, plan: Elimination) -> Array:
        """The gradient of log det A in its entries: A⁻¹ there, doubled off the diagonal.

        It is the adjoint of the factorization, which is the recurrence of Takahashi et al. (1973).
        """
        inverse = _invert_lower_triangle(self.core)
        inverse *= 2 - jnp.eye(len(inverse))  # No slot refers to the upper triangle.
        zeros = jnp.zeros(plan.core_slots.start - plan.size)
        initial = [1 / self.slots[: plan.size], zeros, inverse.ravel(), jnp.zeros(1)]
        target_count = plan.tile_width**2

        def pull_back(adjoint: Array, chunk: Array) -> Array:
            left, right, pivot = _read_operands(plan, self.slots, chunk)
            weights = _take(adjoint, chunk[:target_count]).reshape(len(left), len(right), -1)
            weights = lax.optimization_barrier(weights / -pivot)
            by_left, by_right = (weights * right).sum(1), (weights * left[:, None]).sum(0)
            by_pivot = (by_left * left).sum(0, keepdims=True) / -pivot
            changes = jnp.concatenate([by_left, by_right, by_pivot])
            return _add(adjoint, chunk[target_count:], changes)

        adjoint = _run_chunks(pull_back, jnp.concatenate(initial), plan.updates, reverse=True)
        return _take(adjoint, plan.entry_slots)

    def _substitute_backward(
        self, plan: Elimination, x: Array, prepare_core: Callable[[Array], Array]
    ) -> Array:
        if len(plan.core):
            part = solve_lower(self.core, prepare_core(_take(x, plan.core)), transpose=True)
            x = x.at[plan.core].set(part, unique_indices=True, wrap_negative_indices=False)

        def substitute(x: Array, chunk: Array) -> Array:
            return _add(x, chunk[2], -self._get_multipliers(chunk) * _take(x, chunk[1]))

        return _run_chunks(substitute, x, plan.columns, reverse=True)

    def _get_multipliers(self, chunk: Array) -> Array:
        return (_take(self.slots, chunk[0]) / _take(self.slots, chunk[2]))[:, None]


def factorize_sparse(plan: Elimination, entries: Array) -> SparseFactor:
    def update(slots: Array, chunk: Array) -> Array:
        left, right, pivot = _read_operands(plan, slots, chunk)
        changes = ((left / -pivot)[:, None] * right).reshape(plan.tile_width**2, -1)
        return _add(slots, chunk[: len(changes)], changes)

    slots, core_size = _add(jnp.zeros(plan.slot_count), plan.entry_slots, entries), len(plan.core)
    if not core_size:
        return SparseFactor(_run_chunks(update, slots, plan.updates), jnp.zeros((0, 0)))
    slots = _run_chunks(update, _add(slots, plan.core, 1.0), plan.updates)
    lower = slots[plan.core_slots].reshape(core_size, core_size)
    core = lax.linalg.cholesky(_symmetrize_tangent(lower), symmetrize_input=False)
    # An index past the end, which pads a chunk, is clipped to the final zero.
    return SparseFactor(jnp.append(slots[: plan.core_slots.start], 0.0), core)


def solve_lower(lower: Array, rhs: Array, transpose: bool = False) -> Array:
    """L⁻¹ rhs, or L⁻ᵀ rhs."""
    return lax.linalg.triangular_solve(
        lower, rhs, left_side=True, lower=True, transpose_a=transpose
    )


def invert_from_cholesky(lower: Array) -> Array:
    """(L Lᵀ)⁻¹."""
    if not len(lower):
        return lower
    return solve_lower(lower, solve_lower(lower, jnp.eye(len(lower))), transpose=True)


def _invert_lower_triangle(lower: Array) -> Array:
    """The same below the diagonal. A trailing block of the inverse needs only that block of L."""
    if (size := len(lower)) < MIN_PANELED_SIZE:
        return invert_from_cholesky(lower)
    panels, width = [], -(-size // PANEL_COUNT)
    for start in range(0, size, width):
        block, identity = lower[start:, start:], jnp.eye(size - start, min(width, size - start))
        panel = solve_lower(block, solve_lower(block, identity), transpose=True)
        panels.append(jnp.pad(panel, ((start, 0), (0, 0))))
    return jnp.concatenate(panels, 1)


@jax.custom_jvp
def _symmetrize_tangent(lower: Array) -> Array:
    """LAPACK reads only the lower triangle, but JAX's derivative of its result reads both."""
    return lower


_symmetrize_tangent.defjvps(lambda tangent, *_: tangent + jnp.tril(tangent, -1).T)


def _read_operands(plan: Elimination, slots: Array, chunk: Array) -> tuple[Array, Array, Array]:
    """The left and right tiles and the pivots. Without a barrier, XLA gathers them for each use."""
    width = plan.tile_width
    operands = lax.optimization_barrier(_take(slots, chunk[width**2 :]))
    return operands[:width], operands[width:-1], operands[-1]


def _run_chunks(
    step: Callable[[Array, Array], Array], state: Array, chunks: Any, reverse: bool = False
) -> Array:
    if len(chunks) <= 1:
        return step(state, chunks[0]) if len(chunks) else state
    return lax.scan(lambda x, chunk: (step(x, chunk), None), state, chunks, reverse=reverse)[0]


def _take(array: Array, indices: Any) -> Array:
    return array.at[indices].get(mode="clip", wrap_negative_indices=False)


def _add(array: Array, indices: Any, changes: Any) -> Array:
    return array.at[indices].add(changes, mode="drop", wrap_negative_indices=False)
