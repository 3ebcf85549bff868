"""Hamiltonian Monte Carlo for many chains that all take the same number of steps."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.blocked_loop import repeat_in_blocks
from jaxbayes.arrays import Numbers
from jaxbayes.kernels.base import Info, LogDensityFunction, select
from jaxbayes.kernels.hmc import HMC
from jaxbayes.kernels.integrators import MAX_ENERGY_ERROR, GradientState, sample_momentum

GOLDEN_INCREMENT = np.uint32(0x9E3779B9)
"""2³² over the golden ratio, whose multiples fill an interval more evenly than random numbers."""


class LockStepHMC(HMC):
    """Vectorized HMC, whose jitter depends on the transition's index, so that no chain waits.

    Transition n is `kernel.scheduled(n).step(...)`. It never retries a trajectory.

    Attributes:
        direction: The whitened unit vector along which `adaptation.SNAPERAdapter` measures a
            trajectory.
    """

    direction: Numbers = 0.0

    def scheduled(self, number: Array) -> "LockStepHMC":
        fraction = (jnp.asarray(number, jnp.uint32) * GOLDEN_INCREMENT >> 9) / 2**23 + 2**-24
        return self.replace(length=self.length * (1 + self.jitter * (2 * fraction - 1)), jitter=0.0)

    def step(
        self, key: Array, log_density: LogDensityFunction, state: GradientState
    ) -> tuple[GradientState, Info]:
        p, (u,) = sample_momentum(key, state.position.shape, uniform_count=1)
        duration = jnp.minimum(self.length, self.max_steps * self.step_size)
        steps = jnp.ceil(duration / self.step_size).astype(int)
        start, compute_force = self.whitened(log_density, state, p)
        (_, final_p, _), proposal = self.trajectory(compute_force, start, duration / steps, steps)

        # Difference the kinetic and potential energies separately, so that a large `log_density`
        # does not absorb the kinetic term.
        error = jnp.sum(final_p**2 - p**2) / 2 - (proposal.log_density - state.log_density)
        error = jnp.where(jnp.isfinite(error), error, jnp.inf)
        probability = jnp.exp(jnp.minimum(-error, 0.0))
        is_accepted = u < probability
        return select(is_accepted, proposal, state), {
            "acceptance_rate": probability,
            "diverging": error > MAX_ENERGY_ERROR,
            "energy": jnp.sum(p**2) / 2 - state.log_density + jnp.where(is_accepted, error, 0.0),
            "n_steps": steps,
            "step_size": duration / steps,
            "_projection": jnp.sum(
                self.direction * self.metric.whiten(proposal.position - self.centre)
            ),
            "_slope": jnp.sum(self.direction * final_p) * duration,
        }

    def _repeat_step[T](self, count: Numbers, take_step: Callable[[T], T], initial: T) -> T:
        return repeat_in_blocks(count, take_step, initial)
