"""Cross-chain adaptation of step size and trajectory length (Sountsov and Hoffman 2021)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes.adaptation.trajectory import QUARTER_PERIOD
from jaxbayes.arrays import Numbers
from jaxbayes.kernels.base import Info
from jaxbayes.kernels.integrators import GradientState
from jaxbayes.kernels.lockstep import LockStepHMC
from jaxbayes.pytree import Pytree

STEP_SIZE_RATE, LENGTH_RATE, DIRECTION_RATE = 1.5, 0.4, 3.0
"""Learning rates, each divided by √(transitions + 2). With many chains the gradients have little
noise, so a window of 8 transitions can change the step size and the length severalfold."""
MIN_ACCEPTANCE_RATE = 0.02
"""Bounds the weight of one stuck chain in the harmonic mean."""
EXACT_ACCEPTANCE_RATE = 0.99
"""A trajectory that leaves the support diverges at any step size. The step size stops shrinking
once the other trajectories are accepted at this rate."""
MAX_DIVERGENCE_RATE, DIVERGENCE_STEP_FACTOR = 1 / 4000, 0.85
"""Over one divergence in the draws of a default run caps the step size at this share of itself."""
CRITERION_MEMORY = 10
"""The transitions in the moving average that normalizes the criterion's gradient."""
MAX_LOG_GRADIENT = 2.0
"""Clips the normalized gradient. That of the criterion lies in (−1, 3) below its optimum."""
MIN_LENGTH_GROWTH, DIVERGENCE_LENGTH_FACTOR = 1.05, 0.8
"""A length below a quarter period grows by the first, unless most trajectories diverge."""
MIN_STEP_SIZE, MIN_LENGTH = 1e-10, 1e-3
"""Bounds that keep the multiplicative updates away from zero."""


class SNAPERState(NamedTuple):
    """The state of a `SNAPERAdapter`.

    Attributes:
        max_step_size: The cap that divergences have put on the step size.
        criterion: A moving average of the SNAPER criterion.
        transition_count: The number of updates so far, which sets the learning rates.
    """

    max_step_size: Numbers
    criterion: Numbers
    transition_count: Numbers


class SNAPERAdapter(Pytree):
    """Tunes `kernels.LockStepHMC` after each transition of many chains, on the device.

    Attributes:
        target_accept: The harmonic mean of the chains' acceptance rates to reach.
        max_length: The cap on the integration time.
    """

    target_accept: Numbers = 0.75
    max_length: Numbers = np.inf

    def init_state(self, transition_count: float = 0.0) -> SNAPERState:
        """Return the first state. A positive `transition_count` lowers the learning rates."""
        return SNAPERState(np.inf, 0.0, transition_count)

    def update_state(
        self,
        state: SNAPERState,
        kernel: LockStepHMC,
        before: GradientState,
        after: GradientState,
        info: Info,
    ) -> tuple[SNAPERState, LockStepHMC]:
        """Return the next state and kernel, given all chains `before` and `after` a transition."""
        rate = (state.transition_count + 2) ** -0.5
        step_size, max_step_size = self._update_step_size(state, kernel, info, rate)
        length, criterion = self._update_length(state, kernel, before, info, rate)
        kernel = kernel.replace(
            step_size=jnp.clip(step_size, MIN_STEP_SIZE, length * (1 + kernel.jitter)),
            length=length,
            direction=_update_principal_component(kernel, after, rate),
        )
        return SNAPERState(max_step_size, criterion, state.transition_count + 1), kernel

    def _update_step_size(
        self, state: SNAPERState, kernel: LockStepHMC, info: Info, rate: Array
    ) -> tuple[Array, Array]:
        """The harmonic mean responds to a few stuck chains (Hoffman, Radul and Sountsov 2021)."""
        acceptance, diverging = info["acceptance_rate"], info["diverging"]
        error = 1 / jnp.mean(1 / jnp.maximum(acceptance, MIN_ACCEPTANCE_RATE)) - self.target_accept
        can_shrink = acceptance.sum() / jnp.maximum(jnp.sum(~diverging), 1) < EXACT_ACCEPTANCE_RATE
        is_unstable = can_shrink & (jnp.mean(diverging) > MAX_DIVERGENCE_RATE)
        cap = jnp.where(is_unstable, DIVERGENCE_STEP_FACTOR * kernel.step_size, state.max_step_size)
        change = STEP_SIZE_RATE * rate * jnp.where(can_shrink, error, jnp.maximum(error, 0))
        return jnp.minimum(kernel.step_size * jnp.exp(change), cap), cap

    def _update_length(
        self,
        state: SNAPERState,
        kernel: LockStepHMC,
        before: GradientState,
        info: Info,
        rate: Array,
    ) -> tuple[Array, Array]:
        """Ascend E (z'² − z²)² / length, for the projection z on the principal component."""
        weight = info["acceptance_rate"]
        end, slope = (jnp.where(weight > 0, info[k], 0) for k in ("_projection", "_slope"))
        jump = end**2 - (_whiten_positions(kernel, before) @ kernel.direction) ** 2
        value, derivative = jnp.mean(weight * jump**2), jnp.mean(weight * 4 * jump * end * slope)
        memory = jnp.minimum(state.transition_count + 1, CRITERION_MEMORY)
        criterion = state.criterion + (value - state.criterion) / memory
        gradient = jnp.nan_to_num((derivative - value) / criterion)
        change = LENGTH_RATE * rate * jnp.clip(gradient, -MAX_LOG_GRADIENT, MAX_LOG_GRADIENT)
        minimum = jnp.minimum(kernel.length * MIN_LENGTH_GROWTH, QUARTER_PERIOD)
        length = jnp.where(
            jnp.mean(info["diverging"]) > 0.5,
            DIVERGENCE_LENGTH_FACTOR * kernel.length,
            jnp.maximum(kernel.length * jnp.exp(change), minimum),
        )
        maximum = jnp.minimum(self.max_length, kernel.max_steps * kernel.step_size)
        return jnp.clip(length, MIN_LENGTH, maximum), criterion


def _update_principal_component(kernel: LockStepHMC, states: GradientState, rate: Array) -> Array:
    """Take one step of Oja's rule on the whitened positions."""
    z = _whiten_positions(kernel, states)
    z -= z.mean(axis=0)
    product = (z @ kernel.direction) @ z
    step = DIRECTION_RATE * rate * jnp.nan_to_num(product / jnp.linalg.norm(product))
    return (kernel.direction + step) / jnp.linalg.norm(kernel.direction + step)


def _whiten_positions(kernel: LockStepHMC, states: GradientState) -> Array:
    return jax.vmap(kernel.metric.whiten)(states.position - kernel.centre)
