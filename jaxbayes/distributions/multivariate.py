"""The multivariate normal and t."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import special, supports
from jaxbayes.arrays import Numbers, Shape, as_real, get_namespace
from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.real import (
    POSITIVE_OR_INFINITE,
    Normal,
    StudentT,
    finite,
    spherical_t_log_prob,
    t_variance,
)
from jaxbayes.errors import InputError
from jaxbayes.supports import Support
from jaxbayes.variates import standard

type Indices = int | Sequence[int] | np.ndarray


class Elliptical(Distribution):
    """X = loc + L Z, where Z is spherical and L Lᵀ is the scale matrix."""

    loc: Numbers

    _self_checking: ClassVar[tuple[str, ...]] = ("loc", "cov", "precision", "scale")
    has_prefix_conditional: ClassVar[bool] = True

    @property
    def support(self) -> Support:
        return supports.real_vector

    @property
    def event_shape(self) -> Shape:
        return self.loc.shape[-1:]

    def marginal(self, indices: Indices) -> Distribution:
        """The distribution of some elements, in the order given. One integer gives a scalar."""
        chosen, _ = split_indices(indices, self.event_shape[0])
        loc, matrix = self.loc[..., chosen], _block(self._matrix(), chosen, chosen)
        if np.ndim(indices):
            law = self._vector(loc, matrix)
        else:
            law = self._scalar(loc[..., 0], matrix[..., 0, 0] ** 0.5)
        return law.replace(expanded=self.expanded)

    def condition(self, indices: Indices, values: Numbers) -> Distribution:
        """The distribution of the other elements, in their own order, given the values of some."""
        given, rest = split_indices(indices, self.event_shape[0])
        values = as_real(values) if np.ndim(indices) else as_real(values)[..., None]
        if values.shape[-1:] != given.shape or not rest.size:
            raise InputError(
                f"condition needs one value for each index, and an element left over. It got "
                f"{given.size} of {self.event_shape[0]} indices and values of shape {values.shape}."
            )
        # With the given elements first, the Cholesky factor holds the regression and its residual.
        order, n = np.concatenate([given, rest]), given.size
        factor = special.cholesky(_block(self._matrix(), order, order))
        z = special.solve_lower(factor[..., :n, :n], values - self.loc[..., given])
        loc = self.loc[..., rest] + special.apply(factor[..., n:, :n], z)
        law = self._given(loc, special.outer_square(factor[..., n:, n:]), z)
        return law.replace(expanded=self.expanded)

    def marginalize_to_prefix(self, count: int) -> Distribution:
        self._check_prefix_length(count, 1)
        return self.marginal(np.arange(count))

    def condition_on_prefix(self, prefix: Numbers) -> Distribution:
        prefix, count = self._validate_prefix(prefix, 1)
        return self.condition(np.arange(count), prefix)

    def _matrix(self) -> Numbers:
        """The scale matrix."""
        raise NotImplementedError

    def _scalar(self, loc: Numbers, scale: Numbers) -> Distribution:
        raise NotImplementedError

    def _vector(self, loc: Numbers, matrix: Numbers) -> Distribution:
        raise NotImplementedError

    def _given(self, loc: Numbers, matrix: Numbers, z: Numbers) -> Distribution:
        """The conditional, from its location, the Schur complement, and the whitened values."""
        return self._vector(loc, matrix)

    def _set_with_matrix(self, loc: Numbers, matrix: Numbers, **parameters: Any) -> None:
        """Store the parameters, with a scalar `loc` spread over the matrix's side."""
        loc, side = as_real(loc), as_real(matrix).shape[-1:]
        if side and loc.shape[-1:] in ((), (1,)):
            loc = get_namespace(loc).broadcast_to(loc, loc.shape[:-1] + side)
        if side and loc.shape[-1:] != side:
            raise InputError(
                f"{self._name}: loc has shape {loc.shape}, but the matrix is {side[0]} × {side[0]}."
            )
        self._set(loc=loc, **parameters)


class MultivariateNormal(Elliptical):
    """The multivariate normal: exp(−(x − loc)ᵀ Σ⁻¹ (x − loc) / 2) / √det(2πΣ).

    Args:
        loc: The mean vector.
        cov: The covariance matrix Σ.
        precision: Σ⁻¹, in place of `cov`.
        chol: The lower Cholesky factor of Σ, in place of `cov`.
    """

    cov: Numbers
    precision: Numbers
    chol: Numbers

    _domains: ClassVar[dict[str, Support]] = {
        "loc": supports.real_vector,
        "cov": supports.positive_definite,
        "precision": supports.positive_definite,
        "chol": supports.cholesky_factor,
    }
    _optional: ClassVar[tuple[str, ...]] = ("cov", "precision", "chol")

    def __init__(
        self, loc: Numbers, cov: Numbers = None, *, precision: Numbers = None, chol: Numbers = None
    ) -> None:
        self._exactly_one(cov=cov, precision=precision, chol=chol)
        matrix = next(form for form in (cov, precision, chol) if form is not None)
        self._set_with_matrix(loc, matrix, cov=cov, precision=precision, chol=chol)

    def covariance(self) -> jax.Array:
        """The covariance matrix, whichever form was given."""
        if self.precision is not None:
            return special.inverse_from_factor(special.cholesky(self.precision))
        return jnp.asarray(self.cov) if self.chol is None else special.outer_square(self.chol)

    def _matrix(self) -> Numbers:
        return self.covariance()

    def _scalar(self, loc: Numbers, scale: Numbers) -> Distribution:
        return Normal(loc, scale)

    def _vector(self, loc: Numbers, matrix: Numbers) -> Distribution:
        return MultivariateNormal(loc, matrix)

    def _factor(self) -> Numbers:
        return special.cholesky(self.cov) if self.chol is None else self.chol

    def _log_prob(self, x: Numbers) -> Numbers:
        if self.precision is None:
            factor = self._factor()
            z, log_det = special.solve_lower(factor, x - self.loc), special.log_det_factor(factor)
        else:
            factor = special.cholesky(self.precision)
            z, log_det = special.apply(factor.mT, x - self.loc), -special.log_det_factor(factor)
        return -0.5 * jnp.sum(z * z, -1) - (log_det + x.shape[-1] * special.HALF_LOG_2PI)

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        z = standard.normal(key, shape + self.event_shape)
        if self.precision is None:
            return self.loc + special.apply(self._factor(), z)
        return self.loc + special.solve_lower(special.cholesky(self.precision), z, transpose=True)

    def _mean(self) -> Numbers:
        return self.loc

    def _variance(self) -> Numbers:
        return special.diagonal(self.covariance())


class MultivariateStudentT(Elliptical):
    """The multivariate t: ∝ (1 + (x − loc)ᵀ scale⁻¹ (x − loc) / df)^(−(df + p)/2).

    `scale` is a p × p positive definite matrix. The covariance is scale · df / (df − 2).
    """

    df: Numbers
    scale: Numbers

    _domains: ClassVar[dict[str, Support]] = {
        "df": POSITIVE_OR_INFINITE,
        "loc": supports.real_vector,
        "scale": supports.positive_definite,
    }

    def __init__(self, df: Numbers, loc: Numbers, scale: Numbers) -> None:
        self._set_with_matrix(loc, scale, df=df, scale=scale)

    def _matrix(self) -> Numbers:
        return self.scale

    def _scalar(self, loc: Numbers, scale: Numbers) -> Distribution:
        return StudentT(self.df, loc, scale)

    def _vector(self, loc: Numbers, matrix: Numbers) -> Distribution:
        return MultivariateStudentT(self.df, loc, matrix)

    def _given(self, loc: Numbers, matrix: Numbers, z: Numbers) -> Distribution:
        df, count = finite(self.df), z.shape[-1]
        stretch = (df + jnp.sum(z * z, -1)) / (df + count)
        return MultivariateStudentT(self.df + count, loc, stretch[..., None, None] * matrix)

    def _log_prob(self, x: Numbers) -> Numbers:
        factor = special.cholesky(self.scale)
        z = special.solve_lower(factor, x - self.loc)
        spherical = spherical_t_log_prob(jnp.sum(z * z, -1), finite(self.df), x.shape[-1])
        return spherical - special.log_det_factor(factor)

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        normal_key, spread_key = standard.streams(key)
        z = standard.normal(normal_key, shape + self.event_shape)
        spread = standard.chi_squared_factor(spread_key, finite(self.df), shape)
        return self.loc + spread[..., None] * special.apply(special.cholesky(self.scale), z)

    def _mean(self) -> Numbers:
        return jnp.where(self.df[..., None] > 1, self.loc, np.nan)

    def _variance(self) -> Numbers:
        return t_variance(self.df)[..., None] * special.diagonal(self.scale)


def split_indices(indices: Indices, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The chosen positions in a vector, and the others. Negative ones count from the end."""
    chosen = np.atleast_1d(np.asarray(indices))
    is_valid = chosen.ndim == 1 and chosen.size and np.issubdtype(chosen.dtype, np.integer)
    is_valid = is_valid and -size <= chosen.min() and chosen.max() < size
    if not is_valid or len(set(chosen % size)) < chosen.size:
        raise InputError(f"indices must be distinct integers from 0 to {size - 1}, not {indices}.")
    return chosen % size, np.setdiff1d(np.arange(size), chosen % size)


def _block(matrix: Numbers, rows: np.ndarray, columns: np.ndarray) -> Numbers:
    return matrix[..., rows[:, None], columns]
