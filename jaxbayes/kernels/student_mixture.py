"""A mixture of multivariate t distributions: the reference that tempering fits to a posterior."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes.arrays import Numbers, get_namespace
from jaxbayes.kernels.enumeration import sample_categorical
from jaxbayes.kernels.metrics import MAX_FUSED_LENGTH, DenseMetric, DiagonalMetric, Metric
from jaxbayes.pytree import Pytree, static
from jaxbayes.supports.scalars import wrap_angle
from jaxbayes.variates.standard import normal, streams

EXTRA_DEGREES_OF_FREEDOM = 4
"""Added to the dimension, so that the overlap with a normal does not shrink as that grows, while
the polynomial tails bound the importance weights of a light-tailed posterior."""


class StudentMixture(Pytree):
    """Component k is `centers[k] + factors[k] @ t`, where t is a standard multivariate t.

    The densities take NumPy arrays too, with positions along the last axis.

    Attributes:
        log_weights: Normalized, and −∞ for a component that is not in use.
        factors: Of shape (component, d, d), or (component, d) if they are diagonal.
        inverses: The inverse of each factor.
        log_determinants: log |det| of each factor.
        angle_indices: The coordinates in which the density has a period of 2π. In those, each
            component is truncated to ±π around its center, and is not renormalized.
    """

    log_weights: Numbers
    centers: Numbers
    factors: Numbers
    inverses: Numbers
    log_determinants: Numbers
    angle_indices: tuple[int, ...] = static(default=())

    @property
    def degrees_of_freedom(self) -> int:
        return self.centers.shape[1] + EXTRA_DEGREES_OF_FREEDOM

    @property
    def _is_angle(self) -> np.ndarray:
        return np.isin(np.arange(self.centers.shape[1]), self.angle_indices)

    def whiten(self, position: Numbers) -> Numbers:
        """Return `position` in the standard coordinates of each component: (..., component, d)."""
        offsets = position[..., None, :] - self.centers
        if self.angle_indices:
            offsets = get_namespace(offsets).where(self._is_angle, wrap_angle(offsets), offsets)
        if self.inverses.ndim == 2:
            return self.inverses * offsets
        if offsets.ndim == 3:  # Many rows on the host take one product for each component.
            return (offsets.swapaxes(0, 1) @ self.inverses.swapaxes(1, 2)).swapaxes(0, 1)
        if offsets.shape[-1] <= MAX_FUSED_LENGTH:
            return (self.inverses * offsets[:, None, :]).sum(-1)
        return get_namespace(offsets).einsum("kij,kj->ki", self.inverses, offsets)

    def compute_joint_log_probs(self, whitened: Numbers) -> Numbers:
        """Return the log of weight × density for each component, given the result of `whiten`."""
        xp, dimension, df = get_namespace(whitened), self.centers.shape[1], self.degrees_of_freedom
        constant = math.lgamma((df + dimension) / 2) - math.lgamma(df / 2)
        constant -= dimension / 2 * math.log(df * math.pi)
        log_kernels = -(df + dimension) / 2 * xp.log(1 + (whitened * whitened).sum(-1) / df)
        return log_kernels + (self.log_weights - self.log_determinants + constant)

    def log_prob(self, position: Numbers) -> Numbers:
        return compute_log_sum(self.compute_joint_log_probs(self.whiten(position)))

    def sample(self, key: Array) -> Array:
        """Return a draw, with NaN for an angle that falls outside its component's period."""
        component_key, normal_key = streams(key)
        index, dimension = (
            sample_categorical(component_key, self.log_weights),
            self.centers.shape[1],
        )
        z = normal(normal_key, (dimension + self.degrees_of_freedom,))
        t = z[:dimension] * jax.lax.rsqrt(jnp.mean(z[dimension:] ** 2))
        offset = self.get_metric(index, 1.0).colour(t)
        if self.angle_indices:
            offset = jnp.where(self._is_angle & (abs(offset) > math.pi), jnp.nan, offset)
        return jnp.asarray(self.centers)[index] + offset

    def get_metric(self, index: Array, scales: Numbers) -> Metric:
        """Return the factor of component `index`, with its columns multiplied by `scales`."""
        factor = jnp.asarray(self.factors)[index] * scales
        if factor.ndim == 1:
            return DiagonalMetric(factor)
        return DenseMetric(factor, (jnp.asarray(self.inverses)[index].T / scales).T)


def compute_log_sum(log_terms: Numbers) -> Numbers:
    """Return log Σ exp(`log_terms`) along the last axis, in NumPy or in JAX."""
    xp = get_namespace(log_terms)
    shift = log_terms.max(-1) if xp is not jnp else jax.lax.stop_gradient(log_terms).max(-1)
    return shift + xp.log(xp.exp(log_terms - shift[..., None]).sum(-1))
