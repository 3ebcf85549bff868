"""Hamiltonian dynamics in whitened coordinates, where the kinetic energy is |p|²/2."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbayes.arrays import Numbers, Shape
from jaxbayes.kernels.base import LogDensityFunction
from jaxbayes.variates.standard import box_muller, uniform

MAX_ENERGY_ERROR = 1000.0
"""A larger energy error is a divergence. The threshold is that of Hoffman and Gelman (2014)."""


class GradientState(NamedTuple):
    """A position, with the log density and its gradient there."""

    position: Numbers
    log_density: Numbers
    gradient: Numbers

    @staticmethod
    def from_position(log_density: LogDensityFunction, position: Array) -> "GradientState":
        return GradientState(position, *jax.value_and_grad(log_density)(position))


class PhasePoint(NamedTuple):
    """A point of phase space, and the force there: the gradient of the log density in z."""

    z: Array
    p: Array
    force: Array


type ForceFunction[T] = Callable[[Array], tuple[Array, T]]
"""Returns the force at z, and an auxiliary result."""


def sample_momentum(key: Array, shape: Shape, uniform_count: int) -> tuple[Array, Array]:
    """Return a standard normal momentum, and the uniform draws that a transition needs."""
    size = math.prod(shape)
    u = lax.optimization_barrier(uniform(key, (2 * size + uniform_count,)))
    return box_muller(u[:size], u[size : 2 * size]).reshape(shape), u[2 * size :]


def compute_energy(log_density: Array, p: Array) -> Array:
    """Return the Hamiltonian, or infinity where the log density is not finite."""
    total = jnp.sum(p * p) / 2 - log_density
    return jnp.where(jnp.isfinite(total), total, jnp.inf)


def take_leapfrog_step[T](
    compute_force: ForceFunction[T], start: PhasePoint, step: Numbers
) -> tuple[PhasePoint, T]:
    """Update the momentum by a half step, the position by a step, and the momentum again."""
    p = start.p + step / 2 * start.force
    z = start.z + step * p
    force, auxiliary = compute_force(z)
    return PhasePoint(z, p + step / 2 * force, force), auxiliary


def take_split_step[T](
    compute_force: ForceFunction[T],
    start: PhasePoint,
    step: Numbers,
    stiffness: Numbers,
    rotation: tuple[Array, Array],
) -> tuple[PhasePoint, T]:
    """Integrate the potential stiffness · |z|²/2 exactly, and the remainder as the leapfrog does.

    With stiffness 1 a standard normal is integrated without error at any step size (Shahbaba, Lan,
    Johnson and Neal 2014). With stiffness 0 this is the leapfrog. `rotation` is the result of
    `compute_rotation`, which is constant along a trajectory.
    """
    cos, sin = rotation
    p = start.p + step / 2 * (start.force + stiffness * start.z)
    z, p = cos * start.z + sin * p, cos * p - stiffness * sin * start.z
    force, auxiliary = compute_force(z)
    return PhasePoint(z, p + step / 2 * (force + stiffness * z), force), auxiliary


def compute_rotation(step: Numbers, stiffness: Numbers) -> tuple[Array, Array]:
    """Return cos(ω step) and sin(ω step) / ω, for the frequency ω = √stiffness."""
    frequency = jnp.sqrt(stiffness)
    angle = frequency * step
    return lax.optimization_barrier(
        (jnp.cos(angle), jnp.where(frequency > 0, jnp.sin(angle) / frequency, step))
    )
