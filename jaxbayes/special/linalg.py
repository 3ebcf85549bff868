"""Operations on batches of small matrices."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.arrays import Numbers, as_real, get_namespace


def diagonal(matrix: Numbers) -> Numbers:
    """The diagonal, as a masked sum or a slice: a gather would scatter its gradient."""
    side = matrix.shape[-1]
    if matrix.ndim > 2:
        return matrix.reshape(*matrix.shape[:-2], side * side)[..., :: side + 1]
    return get_namespace(matrix).where(np.eye(side, dtype=bool), matrix, 0.0).sum(-1)


def outer_square(factor: Numbers) -> Numbers:
    """L Lᵀ."""
    return jnp.matmul(factor, factor.mT, precision="highest")


def log_det_factor(factor: Numbers) -> Numbers:
    """The log determinant of a triangular matrix."""
    return jnp.sum(jnp.log(diagonal(factor)), -1)


def solve_lower(factor: Numbers, vectors: Numbers, transpose: bool = False) -> Numbers:
    """L⁻¹ v, or L⁻ᵀ v, for vectors along the last axis. One L for all takes one solve."""
    size = factor.shape[-1]
    if factor.ndim == 2:
        shape, rows = vectors.shape, vectors.reshape(-1, size)
    else:
        shape = np.broadcast_shapes(factor.shape[:-1], vectors.shape)
        factor = jnp.broadcast_to(factor, (*shape, size))
        rows = jnp.broadcast_to(vectors, shape)[..., None, :]
    solved = jax.lax.linalg.triangular_solve(factor, rows, lower=True, transpose_a=not transpose)
    return solved.reshape(shape)


def cholesky(matrix: Numbers) -> Numbers:
    """The lower Cholesky factor, or NaN if there is none. A concrete one is taken in NumPy."""
    matrix = as_real(matrix)
    try:
        return get_namespace(matrix).linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return matrix * np.nan if matrix.ndim == 2 else np.stack([cholesky(one) for one in matrix])


def solve_lower_matrix(factor: Numbers, matrix: Numbers) -> Numbers:
    """L⁻¹ M."""
    return solve_lower(factor if factor.ndim == 2 else factor[..., None, :, :], matrix.mT).mT


def invert_lower(factor: Numbers) -> Numbers:
    """L⁻¹."""
    return solve_lower_matrix(factor, jnp.eye(factor.shape[-1], dtype=factor.dtype))


def inverse_from_factor(factor: Numbers) -> Numbers:
    """(L Lᵀ)⁻¹."""
    return outer_square(invert_lower(factor).mT)


def apply(matrix: Numbers, vectors: Numbers) -> Numbers:
    """M v, for vectors along the last axis."""
    if matrix.ndim == 2:
        return jnp.matmul(vectors, matrix.T, precision="highest")
    return jnp.sum(matrix * vectors[..., None, :], -1)
