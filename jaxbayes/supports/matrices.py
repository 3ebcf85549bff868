"""Sets of square matrices, which lie along the last two axes."""

import math
from typing import ClassVar

import jax.numpy as jnp
import numpy as np

from jaxbayes.arrays import Numbers, Shape, as_real, get_namespace, get_real_dtype
from jaxbayes.special import cholesky, diagonal, outer_square, softplus
from jaxbayes.supports.base import Support, tolerance


class Triangular(Support):
    """Matrices that are fixed by their lower triangle, which is read row by row."""

    event_ndim: ClassVar[int] = 2
    has_free_diagonal: ClassVar[bool] = True

    def free_shape(self, shape: Shape) -> Shape:
        side = shape[-1] - (not self.has_free_diagonal)
        return (*shape[:-2], side * (side + 1) // 2)

    def free_elements(self, x: Numbers) -> Numbers:
        side, extra = x.shape[-1], int(self.has_free_diagonal)
        return get_namespace(x).concatenate([x[..., i, : i + extra] for i in range(side)], -1)

    def interior_point(self, event_shape: Shape = ()) -> Numbers:
        return np.eye(event_shape[-1], dtype=get_real_dtype())

    def triangle(self, free: Numbers) -> Numbers:
        """The lower triangular matrix with these free elements, and zeros elsewhere."""
        side = math.isqrt(2 * free.shape[-1]) + (not self.has_free_diagonal)
        is_free = np.tri(side, k=self.has_free_diagonal - 1, dtype=bool)
        xp = get_namespace(free)
        if not is_free.any():
            return xp.zeros((*free.shape[:-1], side, side), get_real_dtype())
        position = np.maximum(np.cumsum(is_free) - 1, 0).reshape(side, side)
        return xp.where(is_free, free[..., position], 0.0)


class CholeskyFactor(Triangular):
    """Lower triangular matrices with a positive diagonal.

    The coordinates are the log of the diagonal, and the other elements as multiples of their
    column's diagonal element. So a singular matrix lies at the end of a straight line.
    """

    def __str__(self) -> str:
        return "a lower triangular matrix with a positive diagonal"

    def contains(self, x: Numbers) -> Numbers:
        xp = get_namespace(x)
        x = as_real(x)
        is_right = xp.where(np.tri(x.shape[-1], dtype=bool), xp.isfinite(x), x == 0)
        return (is_right & ((x > 0) | ~_identity(x))).all((-2, -1))

    def constrain(self, u: Numbers) -> tuple[Numbers, Numbers]:
        factor, log_diagonal = _factor(self.triangle(u))
        return factor, jnp.sum(log_diagonal * _column_lengths(factor))

    def unconstrain(self, x: Numbers) -> Numbers:
        xp = get_namespace(x)
        x = as_real(x)
        scales = diagonal(x)[..., None, :]
        return self.free_elements(xp.where(_identity(x), xp.log(scales), x / scales))

    def from_free_elements(self, free: Numbers) -> Numbers:
        return self.triangle(free)


class PositiveDefinite(Triangular):
    """Symmetric positive definite matrices, in the coordinates of their Cholesky factor."""

    def __str__(self) -> str:
        return "a symmetric positive definite matrix"

    def contains(self, x: Numbers) -> Numbers:
        x = as_real(x)
        return is_symmetric(x) & (diagonal(cholesky(x)) > 0).all(-1)

    def constrain(self, u: Numbers) -> tuple[Numbers, Numbers]:
        factor, log_diagonal = _factor(self.triangle(u))
        # A column of length n adds Lⱼⱼⁿ on the way to L, and 2 Lⱼⱼⁿ on the way to L Lᵀ.
        powers = jnp.sum(log_diagonal * (2 * _column_lengths(factor)))
        return outer_square(factor), powers + log_diagonal.size * math.log(2)

    def factor(self, u: Numbers) -> Numbers:
        """The Cholesky factor of the constrained value."""
        return _factor(self.triangle(u))[0]

    def unconstrain(self, x: Numbers) -> Numbers:
        return CholeskyFactor().unconstrain(cholesky(x))

    def from_free_elements(self, free: Numbers) -> Numbers:
        lower = self.triangle(free)
        return get_namespace(free).where(_identity(lower), lower, lower + lower.mT)


class CorrelationCholesky(Triangular):
    """Cholesky factors of correlation matrices.

    The coordinates are the inverse hyperbolic tangents of the partial correlations
    (Lewandowski, Kurowicka and Joe 2009).
    """

    has_free_diagonal: ClassVar[bool] = False

    def __str__(self) -> str:
        return "the Cholesky factor of a correlation matrix"

    def contains(self, x: Numbers) -> Numbers:
        x, xp = as_real(x), get_namespace(x)
        # A row of unit length is finite, so only the signs and zeros are left to check.
        is_right = xp.where(_identity(x), x > 0, np.tri(x.shape[-1], dtype=bool) | (x == 0))
        lengths = xp.where(is_right, x * x, np.inf).sum(-1)
        return (abs(lengths - 1) <= tolerance()).all(-1)

    def constrain(self, u: Numbers) -> tuple[Numbers, Numbers]:
        factor, _, log_jacobian = _correlation_factor(self.triangle(u))
        return factor, log_jacobian

    def log_diagonal(self, u: Numbers) -> Numbers:
        """The log of the constrained value's diagonal, which does not underflow."""
        return _correlation_factor(self.triangle(u))[1]

    def unconstrain(self, x: Numbers) -> Numbers:
        xp = get_namespace(x)
        x = as_real(x)
        below = np.tri(x.shape[-1], k=-1, dtype=bool)
        squares_to_right = (x * x) @ below.astype(x.dtype)
        return self.free_elements(xp.arcsinh(x / xp.sqrt(xp.where(below, squares_to_right, 1.0))))

    def from_free_elements(self, free: Numbers) -> Numbers:
        xp, lower = get_namespace(free), self.triangle(free)
        rest = 1 - (lower * lower).sum(-1, keepdims=True)
        return xp.where(_identity(lower), xp.sqrt(rest), lower)


class Correlation(Triangular):
    """Correlation matrices, in the coordinates of their Cholesky factor."""

    has_free_diagonal: ClassVar[bool] = False

    def __str__(self) -> str:
        return "a positive definite correlation matrix"

    def contains(self, x: Numbers) -> Numbers:
        x = as_real(x)
        return PositiveDefinite().contains(x) & has_unit_diagonal(x)

    def constrain(self, u: Numbers) -> tuple[Numbers, Numbers]:
        factor, log_diagonal, log_jacobian = _correlation_factor(self.triangle(u))
        powers = np.arange(factor.shape[-1] - 1.0, -1, -1)
        matrix = jnp.where(_identity(factor), 1.0, outer_square(factor))
        return matrix, log_jacobian + jnp.sum(powers * log_diagonal)

    def unconstrain(self, x: Numbers) -> Numbers:
        return CorrelationCholesky().unconstrain(cholesky(x))

    def from_free_elements(self, free: Numbers) -> Numbers:
        lower = self.triangle(free)
        return lower + lower.mT + _identity(lower)


def has_unit_diagonal(x: Numbers) -> Numbers:
    """Whether each matrix has ones on its diagonal."""
    return (abs(diagonal(x) - 1) <= tolerance()).all(-1)


def is_symmetric(x: Numbers) -> Numbers:
    """Whether each matrix is symmetric, on the scale of its correlations."""
    with np.errstate(all="ignore"):
        scales = get_namespace(x).sqrt(diagonal(x))
        allowed = tolerance() * scales[..., :, None] * scales[..., None, :]
        return (abs(x - x.mT) <= allowed).all((-2, -1))


def _identity(x: Numbers) -> np.ndarray:
    return np.eye(x.shape[-1], dtype=bool)


def _column_lengths(triangle: Numbers) -> np.ndarray:
    return np.arange(triangle.shape[-1], 0.0, -1)


def _factor(triangle: Numbers) -> tuple[Numbers, Numbers]:
    log_diagonal = diagonal(triangle)
    unit = jnp.where(_identity(triangle), 1.0, triangle)
    return unit * jnp.exp(log_diagonal)[..., None, :], log_diagonal


def _correlation_factor(triangle: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """Each element takes the share tanh(u) of the length that is left in its row."""
    log_sech = math.log(2) + triangle - softplus(2 * triangle)
    below = np.tri(triangle.shape[-1], k=-1, dtype=bool)
    log_length = jnp.matmul(log_sech, below.T.astype(get_real_dtype()), precision="highest")
    factor = jnp.where(_identity(triangle), 1.0, jnp.tanh(triangle)) * jnp.exp(log_length)
    log_jacobian = jnp.sum(jnp.where(below, 2 * log_sech + log_length, 0.0))
    return factor, diagonal(log_length), log_jacobian
