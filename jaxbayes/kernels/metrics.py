"""Metrics: linear maps x = L z under which a posterior looks like a standard normal in z.

The inverse mass matrix of Hamiltonian Monte Carlo is L Lᵀ. The methods use only arithmetic, so they
take NumPy arrays as well as JAX's, with vectors along the last axis.
"""

from abc import ABC, abstractmethod
from typing import Self

from jaxbayes.arrays import Numbers
from jaxbayes.pytree import Pytree

MAX_FUSED_LENGTH = 13
"""A product with a vector this short is quicker as a sum, which XLA fuses with its neighbours."""


class Metric(Pytree, ABC):
    """An invertible linear map L, where L Lᵀ is the inverse mass matrix."""

    @abstractmethod
    def colour(self, z: Numbers) -> Numbers:
        """L z: a whitened displacement on the scale of the position."""

    @abstractmethod
    def whiten(self, x: Numbers) -> Numbers:
        """L⁻¹ x."""

    @abstractmethod
    def pull(self, gradient: Numbers) -> Numbers:
        """Lᵀ g: a gradient with respect to x, as one with respect to z."""

    def scaled(self, factor: Numbers) -> Self:
        """The metric whose L is `factor` times this one's."""
        return self.replace(scale=factor * self.scale)  # type: ignore[attr-defined]


class DiagonalMetric(Metric):
    """L = diag(scale)."""

    scale: Numbers = 1.0

    def colour(self, z: Numbers) -> Numbers:
        return self.scale * z

    def whiten(self, x: Numbers) -> Numbers:
        return x / self.scale

    def pull(self, gradient: Numbers) -> Numbers:
        return self.scale * gradient


class DenseMetric(Metric):
    """L = factor, any square root of the covariance, given along with its inverse."""

    factor: Numbers
    inverse: Numbers

    def colour(self, z: Numbers) -> Numbers:
        return _multiply(self.factor, z)

    def whiten(self, x: Numbers) -> Numbers:
        return _multiply(self.inverse, x)

    def pull(self, gradient: Numbers) -> Numbers:
        if gradient.ndim == 1 and len(gradient) <= MAX_FUSED_LENGTH:
            return (self.factor * gradient[:, None]).sum(0)
        return gradient @ self.factor

    def scaled(self, factor: Numbers) -> Self:
        return self.replace(factor=factor * self.factor, inverse=self.inverse / factor)


class LowRankMetric(Metric):
    """L = diag(scale) (I + Uᵀ diag(stretch − 1) U), where U = `directions` has orthonormal rows."""

    scale: Numbers
    directions: Numbers
    stretch: Numbers

    def colour(self, z: Numbers) -> Numbers:
        return self.scale * self._stretch_vector(z, self.stretch)

    def whiten(self, x: Numbers) -> Numbers:
        return self._stretch_vector(x / self.scale, 1 / self.stretch)

    def pull(self, gradient: Numbers) -> Numbers:
        return self._stretch_vector(self.scale * gradient, self.stretch)

    def _stretch_vector(self, v: Numbers, stretch: Numbers) -> Numbers:
        return v + ((stretch - 1) * _multiply(self.directions, v)) @ self.directions


def _multiply(matrix: Numbers, v: Numbers) -> Numbers:
    """M v. For one vector, `v @ M.T` would make XLA transpose the matrix at every step."""
    if v.ndim == 1 and len(v) <= MAX_FUSED_LENGTH:
        return (matrix * v).sum(1)
    return matrix @ v if v.ndim == 1 else v @ matrix.T
