"""The moments that a linear model implies. The same code runs in NumPy and under JAX."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxbayes.arrays import Numbers, get_namespace
from jaxbayes.structural.ram.table import Table
from jaxbayes.structural.syntax.parser import SCALE, THRESHOLD


class Moments(NamedTuple):
    """A mean and a covariance matrix."""

    mean: Numbers
    covariance: Numbers

    @staticmethod
    def from_rows(rows: np.ndarray) -> "Moments":
        """Those of a sample, with the divisor n."""
        mean = rows.mean(0)
        centered = rows - mean
        return Moments(mean, centered.T @ centered / len(rows))

    def select(self, which: Any) -> "Moments":
        """The moments of some of the variables."""
        return Moments(self.mean[which], self.covariance[which][:, which])


class ImpliedModel(NamedTuple):
    """What one group's parameters imply for all variables, observed and latent."""

    paths: Numbers
    """A, the direct effects."""
    effects: Numbers
    """T = (I − A)⁻¹, the total effect of each disturbance on each variable."""
    disturbances: Numbers
    """S, the covariance of the disturbances."""
    moments: Moments
    """T m and T S Tᵀ."""


def compute_implied(table: Table, values: Numbers, group: int = 0) -> ImpliedModel:
    """The moments of v = m + A v + e, where Cov(e) = S.

    Few variables have paths leading from them, so T = I + B E, where E picks those variables
    and B is narrow. That leaves no product of two full matrices.
    """
    matrix_index, size = table.matrix_indices[group], len(table.variables)
    (paths, covariances, intercepts), (causes, column) = matrix_index, table.causes[group]
    direct = scatter_values(values[paths.rows], paths.i, column, (size, len(causes)))
    total = _compute_total_effects(direct, causes, table.max_path_length)

    identity = np.eye(size)
    half = scatter_values(values[covariances.rows], covariances.i, covariances.j, (size, size))
    disturbances = half + half.T * (1 - identity)
    partial_product = disturbances + total @ disturbances[causes]
    covariance = partial_product + partial_product[:, causes] @ total.T
    mean = scatter_values(values[intercepts.rows], intercepts.i, 0, (size, 1))[:, 0]
    moments = Moments(mean + total @ mean[causes], covariance)
    selectors = identity[causes]
    return ImpliedModel(direct @ selectors, identity + total @ selectors, disturbances, moments)


def compute_observed_moments(table: Table, values: Numbers, group: int = 0) -> Moments:
    """The implied mean and covariance of the observed variables."""
    return compute_implied(table, values, group).moments.select(slice(len(table.observed)))


def compute_rescaling(table: Table, scales: Numbers) -> Numbers:
    """The factor of each matrix row, when each group's variables are multiplied by `scales`."""
    factors = np.array([float(row.op in (THRESHOLD, SCALE)) for row in table.rows])
    for scale, index in zip(scales, table.matrix_indices, strict=True):
        paths, covariances, intercepts = index
        parts = [scale[paths.i] / scale[paths.j], scale[covariances.i] * scale[covariances.j]]
        product = get_namespace(scale).concatenate([*parts, scale[intercepts.i]])
        factors = factors + scatter_values(product, index.rows, 0, (len(factors), 1))[:, 0]
    return factors


def compute_matrix_root(covariance: np.ndarray) -> np.ndarray:
    """R with R Rᵀ = Σ, even where Σ is singular or its variables have very unequal units."""
    variances = covariance.diagonal()
    units = np.sqrt(np.where(variances > 0, variances, 1.0))
    roots, vectors = np.linalg.eigh(covariance / np.outer(units, units))
    return units[:, None] * vectors * np.sqrt(roots.clip(min=0))


def _compute_total_effects(
    direct: Numbers, causes: np.ndarray, max_path_length: int | None
) -> Numbers:
    """A + A² + ..., in the columns of the causes. Without loops the series ends."""
    among = direct[causes]
    if max_path_length is None:
        return get_namespace(direct).linalg.solve(np.eye(len(causes)) - among.T, direct.T).T
    total = direct
    for _ in range(max_path_length - 1):
        total = direct + total @ among
    return total


def scatter_values(values: Numbers, i: np.ndarray, j: Any, shape: tuple[int, int]) -> Numbers:
    """A matrix with `values` at [i, j]. Values for the same element are summed."""
    if isinstance(values, np.ndarray):
        return np.bincount(i * shape[1] + j, values, shape[0] * shape[1]).reshape(shape)
    return jnp.zeros(shape).at[i, j].add(values)
