"""Replacements for small library calls inside a hot loop on a CPU.

XLA turns a whole `while` loop into one native function, with no dispatch between its operations,
unless the loop calls a library. For small arrays an explicit loop beats the library anyway.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxbayes._jaxpr.compilation import is_cpu_backend
from jaxbayes._jaxpr.flat import Operation, Rules

MAX_LOOPED_SIZE = 24
"""LAPACK is faster for matrices larger than this."""
MAX_LOOPED_ELEMENTS = 50_000
"""Likewise for right-hand sides with more elements than this, which exceed the cache."""


def get_cpu_rules() -> Rules:
    """Rules for `FlatJaxpr.evaluate` that replace small library calls by loops."""
    rules: Rules = {
        "cholesky": _compute_cholesky,
        "triangular_solve": _solve_triangular,
        "dot_general": _multiply_matrices,
    }
    return rules if is_cpu_backend() else {}


def _multiply_matrices(operation: Operation, a: Array, b: Array) -> Array:
    """A product of two small matrices as a sum of outer products."""
    (left, right), (batch, _) = operation.params["dimension_numbers"]
    is_plain = a.ndim == b.ndim == 2 and len(left) == 1 and not batch
    if not is_plain or max(*a.shape, *b.shape) > MAX_LOOPED_SIZE or min(*a.shape, *b.shape) == 1:
        return operation.apply(a, b)
    a, b = (
        x.astype(operation.outputs[0].dtype)
        for x in (a.T if left[0] else a, b.T if right[0] else b)
    )
    return jnp.sum(a[:, :, None] * b[:, None, :], axis=0)


def _get_slice(array: Array, j: Array, axis: int) -> Array:
    return lax.dynamic_index_in_dim(array, j, axis % array.ndim, allow_negative_indices=False)


def _set_slice(array: Array, part: Array, j: Array, axis: int) -> Array:
    return lax.dynamic_update_index_in_dim(
        array, part, j, axis % array.ndim, allow_negative_indices=False
    )


def _compute_cholesky(operation: Operation, matrix: Array) -> Array:
    """Row j of the upper factor is row j of the matrix, less what earlier rows account for."""
    n = matrix.shape[-1]
    if n > MAX_LOOPED_SIZE or jnp.iscomplexobj(matrix):
        return operation.apply(matrix)

    def add_row(j: Array, upper: Array) -> Array:
        rest = _get_slice(matrix.mT, j, -2) - _get_slice(upper, j, -1).mT @ upper
        row = jnp.where(jnp.arange(n) >= j, rest * lax.rsqrt(_get_slice(rest, j, -1)), 0)
        return _set_slice(upper, row, j, -2)

    upper = lax.fori_loop(0, n, add_row, jnp.zeros_like(matrix))
    return (upper + 0 * upper[..., -1:, -1:]).mT  # A failure makes every element NaN, as in JAX.


def _solve_triangular(operation: Operation, a: Array, b: Array) -> Array:
    """Substitution, after turning every case into T X = B."""
    n, params = a.shape[-1], operation.params
    if n > MAX_LOOPED_SIZE or jnp.iscomplexobj(a) or math.prod(b.shape[-2:]) > MAX_LOOPED_ELEMENTS:
        return operation.apply(a, b)
    is_flipped = params["transpose_a"] == params["left_side"]
    is_lower = params["lower"] != is_flipped
    t, b = a.mT if is_flipped else a, b if params["left_side"] else b.mT
    strict = jnp.tril(t, -1) if is_lower else jnp.triu(t, 1)

    def add_row(k: Array, x: Array) -> Array:
        j = k if is_lower else n - 1 - k
        row = _get_slice(b, j, -2) - _get_slice(strict, j, -2) @ x
        return _set_slice(
            x,
            row if params["unit_diagonal"] else row / _get_slice(_get_slice(t, j, -2), j, -1),
            j,
            -2,
        )

    x = lax.fori_loop(0, n, add_row, jnp.zeros_like(b))
    return x if params["left_side"] else x.mT
