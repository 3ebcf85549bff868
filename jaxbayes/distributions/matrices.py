"""Families on covariance and correlation matrices."""

import math
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import special, supports
from jaxbayes.arrays import Numbers, Shape
from jaxbayes.distributions.base import Distribution
from jaxbayes.errors import validate_integer
from jaxbayes.pytree import static
from jaxbayes.supports import Support
from jaxbayes.supports.matrices import has_unit_diagonal, is_symmetric
from jaxbayes.variates import standard


class WishartForm(Distribution):
    """What the Wishart distribution and its inverse share."""

    df: Numbers
    scale: Numbers

    _domains: ClassVar[dict[str, Support]] = {
        "df": supports.positive,
        "scale": supports.positive_definite,
    }
    _self_checking: ClassVar[tuple[str, ...]] = ("scale",)

    @property
    def support(self) -> Support:
        return supports.positive_definite

    @property
    def event_shape(self) -> Shape:
        return self.scale.shape[-2:]

    @property
    def parameter_supports(self) -> dict[str, Support]:
        return {**self._domains, "df": supports.above(self.scale.shape[-1] - 1)}

    def _formula_domain(self) -> None:
        return None

    def _log_prob(self, x: Numbers) -> Numbers:
        return _with_factor(x, self._of_factor)

    def _log_prob_at(self, u: Numbers, x: Numbers) -> Numbers:
        return self._of_factor(supports.positive_definite.factor(u))

    def _of_factor(self, factor: Numbers) -> Numbers:
        return self._kernel_at(factor) - (factor.shape[-1] + 1) * special.log_det_factor(factor)

    def _kernel_at(self, factor: Numbers) -> Numbers:
        """The density with respect to the invariant measure det(X)^(−(p + 1)/2) dX."""
        raise NotImplementedError

    def _kernel(self, top: Numbers, bottom: Numbers) -> Numbers:
        """log of det(R)^(df/2) exp(−tr R / 2) / (2^(df·p/2) Γₚ(df/2)), where R = bottom⁻¹ top.

        Both matrices are given by their Cholesky factors.
        """
        side = top.shape[-1]
        root = special.solve_lower_matrix(bottom, top)
        log_det = special.log_det_factor(top) - special.log_det_factor(bottom)
        log_gammas = special.log_gamma((self.df[..., None] - np.arange(side)) / 2).sum(-1)
        constant = log_gammas + side * (side - 1) / 4 * math.log(math.pi)
        trace = jnp.sum(root * root, (-2, -1))
        return self.df * (log_det - side / 2 * math.log(2)) - trace / 2 - constant


class Wishart(WishartForm):
    """The Wishart distribution: ∝ det(X)^((df − p − 1)/2) exp(−tr(scale⁻¹ X) / 2).

    Its mean is df · scale, and df must exceed p − 1 for p × p matrices.
    """

    def __init__(self, df: Numbers, scale: Numbers) -> None:
        self._set(df=df, scale=scale)

    def _kernel_at(self, factor: Numbers) -> Numbers:
        return self._kernel(factor, special.cholesky(self.scale))

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        root = _bartlett(key, self.df, shape, self.scale.shape[-1])
        factor = jnp.matmul(special.cholesky(self.scale), root, precision="highest")
        return special.outer_square(factor)

    def _mean(self) -> Numbers:
        return self.df[..., None, None] * self.scale

    def _variance(self) -> Numbers:
        return self.df[..., None, None] * (self.scale**2 + _diagonal_products(self.scale))


class InverseWishart(WishartForm):
    """The inverse Wishart: ∝ det(X)^(−(df + p + 1)/2) exp(−tr(scale X⁻¹) / 2).

    Its mean is scale / (df − p − 1), and df must exceed p − 1 for p × p matrices.
    """

    def __init__(self, df: Numbers, scale: Numbers) -> None:
        self._set(df=df, scale=scale)

    def _kernel_at(self, factor: Numbers) -> Numbers:
        return self._kernel(special.cholesky(self.scale), factor)

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        root = _bartlett(key, self.df, shape, self.scale.shape[-1])
        factor = special.solve_lower_matrix(root, special.cholesky(self.scale).mT).mT
        return special.outer_square(factor)

    def _mean(self) -> Numbers:
        spare = self._spare_df()
        diverged = np.where(np.eye(self.scale.shape[-1]), np.inf, np.nan)
        return jnp.where(spare > 1, self.scale / (spare - 1), diverged)

    def _variance(self) -> Numbers:
        spare = self._spare_df()
        top = (spare + 1) * self.scale**2 + (spare - 1) * _diagonal_products(self.scale)
        return jnp.where(spare > 3, top / (spare * (spare - 1) ** 2 * (spare - 3)), np.inf)

    def _spare_df(self) -> Numbers:
        return self.df[..., None, None] - self.scale.shape[-1]


class LKJForm(Distribution):
    """What the two forms of Lewandowski, Kurowicka and Joe's (2009) distribution share."""

    dim: int = static()
    concentration: Numbers

    _domains: ClassVar[dict[str, Support]] = {
        "dim": supports.integer_interval(1),
        "concentration": supports.positive,
    }

    @property
    def parameters(self) -> dict[str, Numbers]:
        return {"dim": np.int64(self.dim), "concentration": self.concentration}

    @property
    def event_shape(self) -> Shape:
        return (self.dim, self.dim)

    def _log_prob_at(self, u: Numbers, x: Numbers) -> Numbers:
        return self._formula(supports.correlation_cholesky.log_diagonal(u))

    def _formula(self, log_diagonal: Numbers) -> Numbers:
        """The log density, from the diagonal of the Cholesky factor."""
        raise NotImplementedError

    def _row_shapes(self) -> Numbers:
        """Row i of the factor is i normals and the root of a χ² on twice this, normalised."""
        return self.concentration[..., None] + (self.dim - 1 - np.arange(self.dim)) / 2

    def _log_normaliser(self) -> Numbers:
        halves = np.arange(self.dim) / 2
        log_volumes = halves * math.log(math.pi) - special.log_rising(self._row_shapes(), halves)
        return log_volumes.sum(-1)

    def _sample_factor(self, key: jax.Array, shape: Shape) -> Numbers:
        rows = _triangular_draw(key, self._row_shapes(), shape)
        rows = jnp.where(np.arange(self.dim)[:, None] == 0, np.eye(self.dim), rows)
        return rows * jax.lax.rsqrt(jnp.sum(rows * rows, -1, keepdims=True))


class LKJ(LKJForm):
    """Correlation matrices R of side `dim`, with density ∝ det(R)^(concentration − 1)."""

    def __init__(self, dim: int, concentration: Numbers = 1.0) -> None:
        self._assign(dim=validate_integer("dim", dim))
        self._set(concentration=concentration)

    @property
    def support(self) -> Support:
        return supports.correlation

    def _formula_domain(self) -> None:
        return None

    def _log_prob(self, x: Numbers) -> Numbers:
        value = _with_factor(x, lambda factor: self._formula(jnp.log(special.diagonal(factor))))
        return jnp.where(has_unit_diagonal(x), value, -np.inf)

    def _formula(self, log_diagonal: Numbers) -> Numbers:
        return 2 * (self.concentration - 1) * log_diagonal.sum(-1) - self._log_normaliser()

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        matrix = special.outer_square(self._sample_factor(key, shape))
        return jnp.where(np.eye(self.dim, dtype=bool), 1.0, matrix)

    def _mean(self) -> Numbers:
        return np.eye(self.dim)

    def _variance(self) -> Numbers:
        return (1 - np.eye(self.dim)) / (2 * self.concentration[..., None, None] + self.dim - 1)


class LKJCholesky(LKJForm):
    """The lower Cholesky factor of an `LKJ(dim, concentration)` matrix."""

    _is_finite_outside: ClassVar[bool] = True

    def __init__(self, dim: int, concentration: Numbers = 1.0) -> None:
        self._assign(dim=validate_integer("dim", dim))
        self._set(concentration=concentration)

    @property
    def support(self) -> Support:
        return supports.correlation_cholesky

    def _log_prob(self, x: Numbers) -> Numbers:
        return self._formula(special.log0(special.diagonal(x)))

    def _formula(self, log_diagonal: Numbers) -> Numbers:
        return ((2 * self._row_shapes() - 2) * log_diagonal).sum(-1) - self._log_normaliser()

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        return self._sample_factor(key, shape)

    def _mean(self) -> Numbers:
        # The square of diagonal element i is Beta(a, i/2), and every row has the same a + i/2.
        a = self._row_shapes()
        log_means = special.log_rising(a, 0.5) - special.log_rising(a[..., :1], 0.5)
        return jnp.exp(log_means)[..., None] * np.eye(self.dim)

    def _variance(self) -> Numbers:
        a = self._row_shapes()[..., None]
        squares = (a * np.eye(self.dim) + np.tri(self.dim, k=-1) / 2) / a[..., :1, :]
        return squares - self._mean() ** 2


def _with_factor(x: Numbers, formula: Callable[[Numbers], Numbers]) -> Numbers:
    """A formula in the Cholesky factor of x, whose failure shows that x is outside the support."""
    factor = jnp.linalg.cholesky(x)
    inside = is_symmetric(x) & (special.diagonal(factor) > 0).all(-1)
    safe = jnp.where(inside[..., None, None], factor, np.eye(x.shape[-1]))
    return jnp.where(inside, formula(safe), -np.inf)


def _triangular_draw(key: jax.Array, shapes: Numbers, batch: Shape) -> Numbers:
    """Standard normals below the diagonal, and on it the roots of χ² draws on 2 · shapes."""
    side = shapes.shape[-1]
    normal_key, gamma_key = standard.streams(key)
    normals = standard.normal(normal_key, (*batch, side * (side - 1) // 2))
    roots = jnp.sqrt(2 * standard.gamma(gamma_key, shapes, (*batch, side)))
    below = supports.correlation.triangle(normals)
    return jnp.where(np.eye(side, dtype=bool), roots[..., None], below)


def _bartlett(key: jax.Array, df: Numbers, batch: Shape, side: int) -> Numbers:
    """The Cholesky factor of a Wishart(df, I) draw."""
    return _triangular_draw(key, (df[..., None] - np.arange(side)) / 2, batch)


def _diagonal_products(matrix: Numbers) -> Numbers:
    diagonal = special.diagonal(matrix)
    return diagonal[..., :, None] * diagonal[..., None, :]
