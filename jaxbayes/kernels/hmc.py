"""Hamiltonian Monte Carlo with trajectories of a jittered length."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbayes.arrays import Numbers
from jaxbayes.kernels.base import Info, Kernel, LogDensityFunction, select
from jaxbayes.kernels.integrators import (
    MAX_ENERGY_ERROR,
    ForceFunction,
    GradientState,
    PhasePoint,
    compute_energy,
    compute_rotation,
    sample_momentum,
    take_split_step,
)
from jaxbayes.kernels.metrics import DiagonalMetric, Metric
from jaxbayes.pytree import static

RETRY_EXPONENT = 4
"""A retry costs six trajectories, so it is reserved for errors well above 1."""


class HMC(Kernel[GradientState]):
    """Hamiltonian Monte Carlo with a jittered integration time and delayed rejection.

    Attributes:
        step_size: The maximum leapfrog step. A trajectory is divided into equal steps.
        length: The mean integration time. π/2 gives independent draws of a normal that the metric
            fits.
        metric: L, where L Lᵀ is the inverse mass matrix.
        jitter: The integration time is uniform within this fraction of `length`, which prevents
            resonance.
        centre: The mean of the normal that the integrator follows exactly.
        stiffness: 1 to follow that normal exactly, 0 for the plain leapfrog.
        max_steps: The maximum number of steps in one trajectory.
        refinement: A trajectory with a large energy error is retried with this many times the
            steps (delayed rejection; Modi, Barnett and Carpenter 2024), so that a chain can enter
            regions of high curvature. 1 disables the retry.
        skips_density: Whether all steps but the last compute the gradient alone. The gradient is
            then compiled twice.
    """

    step_size: Numbers
    length: Numbers
    metric: Metric = DiagonalMetric()
    jitter: Numbers = 0.5
    centre: Numbers = 0.0
    stiffness: Numbers = 0.0
    max_steps: Numbers = 1024
    refinement: Numbers = 5
    skips_density: bool = static(default=True)

    def init(self, log_density: LogDensityFunction, position: Array) -> GradientState:
        return GradientState.from_position(log_density, position)

    def step(
        self, key: Array, log_density: LogDensityFunction, state: GradientState
    ) -> tuple[GradientState, Info]:
        p, (u, v, w) = sample_momentum(key, state.position.shape, uniform_count=3)
        duration = self.length * (1 + self.jitter * (2 * w - 1))
        duration = jnp.minimum(duration, self.max_steps * self.step_size)
        steps = jnp.ceil(duration / self.step_size).astype(int)

        start, compute_force = self.whitened(log_density, state, p)
        start_energy = compute_energy(state.log_density, p)

        # Up to three trajectories, in one loop so that they are compiled once: the first attempt,
        # a retry with finer steps, and a first attempt backwards from the end of the retry.
        def run_attempt(carry: tuple[Array, PhasePoint, GradientState, Array]) -> Any:
            attempt, end, proposal, errors = carry
            begin = select(attempt == 2, end._replace(p=-end.p), start)
            count = jnp.where(attempt == 1, self.refinement * steps, steps)
            end, new_state = self.trajectory(compute_force, begin, duration / count, count)
            error = compute_energy(new_state.log_density, end.p) - start_energy
            errors = jnp.where(np.arange(3) == attempt, error, errors)
            return attempt + 1, end, select(attempt == 2, proposal, new_state), errors

        def should_continue(carry: tuple[Array, PhasePoint, GradientState, Array]) -> Array:
            attempt, *_, errors = carry
            retries = (self.refinement > 1) & (u > 1 - _compute_retry_probability(errors[0]))
            return (
                (attempt == 0)
                | (attempt == 1) & retries
                | (attempt == 2) & (errors[1] < MAX_ENERGY_ERROR)
            )

        initial: Any = np.zeros((), int), start, state, np.zeros(3, p.dtype)
        attempts, _, proposal, (first, second, back) = lax.while_loop(
            should_continue, run_attempt, initial
        )

        probability = jnp.exp(jnp.minimum(-first, 0.0))
        ratio = (
            jnp.exp(-second)
            * _compute_retry_probability(back - second)
            / _compute_retry_probability(first)
        )
        is_accepted = lax.optimization_barrier(jnp.where(attempts == 1, u < probability, v < ratio))
        error = jnp.where(attempts == 1, first, second)
        return select(is_accepted, proposal, state), {
            "acceptance_rate": probability,
            "diverging": error > MAX_ENERGY_ERROR,
            "energy": start_energy + jnp.where(is_accepted, error, 0.0),
            "n_steps": steps * (attempts + (attempts > 1) * (self.refinement - 1)),
        }

    def count_gradients(self, info: Info) -> Numbers:
        return info["n_steps"]

    def whitened(
        self, log_density: LogDensityFunction, state: GradientState, p: Array
    ) -> tuple[PhasePoint, ForceFunction[GradientState]]:
        """Return the whitened phase point of `state` and `p`, and the force function around it."""
        metric = self.metric
        origin = (self.stiffness > 0) * metric.whiten(state.position - self.centre)

        def compute_force(z: Array) -> tuple[Array, GradientState]:
            new_state = GradientState.from_position(
                log_density, state.position + metric.colour(z - origin)
            )
            return metric.pull(new_state.gradient), new_state

        return PhasePoint(origin, p, metric.pull(state.gradient)), compute_force

    def trajectory(
        self,
        compute_force: ForceFunction[GradientState],
        start: PhasePoint,
        step: Numbers,
        steps: Numbers,
    ) -> tuple[PhasePoint, GradientState]:
        """Integrate for `steps` ≥ 1 steps, and return the final phase point and state."""
        rotation = compute_rotation(step, self.stiffness)

        def take_step(phase: PhasePoint) -> tuple[PhasePoint, GradientState]:
            return take_split_step(compute_force, phase, step, self.stiffness, rotation)

        if self.skips_density:
            return take_step(self._repeat_step(steps - 1, lambda phase: take_step(phase)[0], start))
        placeholder = GradientState(start.z, start.z.dtype.type(0), start.z)
        return self._repeat_step(steps, lambda last: take_step(last[0]), (start, placeholder))

    def _repeat_step[T](self, count: Numbers, take_step: Callable[[T], T], initial: T) -> T:
        return lax.fori_loop(0, count, lambda _, carry: take_step(carry), initial)


def _compute_retry_probability(error: Array) -> Array:
    """Return the probability of a second attempt after the energy error `error`."""
    return (1 - jnp.exp(jnp.minimum(-error, 0.0))) ** RETRY_EXPONENT
